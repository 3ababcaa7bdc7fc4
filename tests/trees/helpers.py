"""Trees and placements that the tree tests share."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding


def cpu(index):
    return jax.devices("cpu")[index]


def sharding(*spec):
    return NamedSharding(Mesh(np.array(jax.devices("cpu")[:4]), ("x",)), jax.P(*spec))


def dtypes(tree):
    return {leaf.dtype.name for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating)}


def mixed_tree():
    return {
        "float": jnp.full(3, 1.5),
        "numpy": np.full(3, 1.5, np.float32),
        "numpy_scalar": np.float32(1.5),
        "step": jnp.array(257),
        "bool": jnp.array([True]),
        "complex": jnp.array([1j]),
        "key": jax.random.key(0),
        "old_key": jax.random.PRNGKey(0),
        "none": None,
        "string": "relu",
        "function": jax.nn.relu,
        "python_float": 0.1,
    }


def train_state():
    params = {"dense": {"kernel": jnp.ones((2, 2))}, "norm": {"scale": jnp.ones(2)}}
    return TrainState.create(apply_fn=None, params=params, tx=optax.adam(1e-3))


def reloaded_bfloat16():
    file = io.BytesIO()
    np.save(file, np.ones(2, jnp.bfloat16))
    file.seek(0)
    return np.load(file)
