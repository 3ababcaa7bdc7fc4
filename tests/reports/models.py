"""Small models and helpers that the tests of the reports share."""

import pathlib

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def line_of(file, ending):
    lines = pathlib.Path(file).read_text().splitlines()
    return next(i for i, line in enumerate(lines, start=1) if line.endswith(ending))


def weights(*names):
    return {name: normal(seed, 16, 16) / 4 for seed, name in enumerate(names, start=1)}


def mlp_loss(params, x):
    for w in params.values():
        x = jnp.tanh(x @ w)
    return (x**2).mean()


class Stateful(nnx.Module):
    def __init__(self, rngs):
        self.hidden, self.head = nnx.Linear(8, 16, rngs=rngs), nnx.Linear(16, 8, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(16, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(self.norm(self.hidden(x))))


def snapshot(model):
    leaves = jax.tree.leaves(nnx.state(model))
    is_key = [jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) for leaf in leaves]
    return [(jax.random.key_data(leaf) if key else leaf).tolist() for leaf, key in zip(leaves, is_key)]
