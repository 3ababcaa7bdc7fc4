"""Small models and states for the training tests."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

import mpjax


def make_state(params, tx=None, policy="bf16", **options):
    state = TrainState.create(apply_fn=None, params=params, tx=tx or optax.sgd(1.0))
    return mpjax.initialize(state, policy, **options)


def linear_loss(params, gradient):
    """A loss whose gradient is the batch itself."""
    return (params["w"] * gradient).sum()


def mlp_params(seed=0):
    first, second = jax.random.split(jax.random.key(seed))
    return {
        "hidden": {"kernel": jax.random.normal(first, (16, 32)) / 4, "bias": jnp.zeros(32)},
        "out": {"kernel": jax.random.normal(second, (32, 8)) / 6, "bias": jnp.zeros(8)},
    }


def mlp_errors(params, batch):
    hidden = jnp.tanh(batch["x"] @ params["hidden"]["kernel"] + params["hidden"]["bias"])
    return jnp.square(hidden @ params["out"]["kernel"] + params["out"]["bias"] - batch["y"]).mean(-1)


def mlp_loss(params, batch):
    return mlp_errors(params, batch).mean()


def masked_loss(params, batch):
    return (mlp_errors(params, batch) * batch["mask"]).sum() / batch["mask"].sum()


def real_rows(part):
    return part["mask"].sum()


def mlp_batch(seed=0, rows=32):
    x = np.random.default_rng(seed).normal(size=(rows, 16)).astype(np.float32)
    return {"x": x, "y": np.sin(x[:, :8] + x[:, 8:])}


def spoiled(batch, kind, rows=slice(1)):
    """`batch` with rows that overflow a scaled float16 gradient, or that hold inf or NaN."""
    field, value = {"overflow": ("y", 1e5), "inf": ("y", np.inf), "nan": ("x", np.nan)}[kind]
    bad = batch[field].copy()
    bad[rows] = value
    return batch | {field: bad}


class NormState(TrainState):
    batch_stats: Any


class NormNet(nn.Module):
    axis_name: str | None = None

    @nn.compact
    def __call__(self, x, train=True):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9, axis_name=self.axis_name)(nn.Dense(32)(x))
        return nn.Dense(8)(jnp.tanh(x))


def norm_state(tx=None):
    variables = NormNet().init(jax.random.key(0), jnp.ones((2, 16)))
    return NormState.create(apply_fn=None, tx=tx or optax.adam(1e-2), **variables)


def norm_loss(params, batch_stats, batch, axis_name=None):
    variables = {"params": params, "batch_stats": batch_stats}
    y, updates = NormNet(axis_name).apply(variables, batch["x"], mutable="batch_stats")
    return jnp.square(y - batch["y"]).mean(), updates["batch_stats"]


def assert_identical(found, expected):
    """The same dtypes and the same bits, leaf by leaf."""
    for (path, a), b in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()), jax.tree_util.keystr(path)


def relative_error(found, expected):
    found, expected = (
        np.concatenate([np.ravel(x).astype(np.float64) for x in jax.tree.leaves(tree)]) for tree in (found, expected)
    )
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def moved(before, after):
    """The gradient that SGD at rate 1 applied."""
    return jax.tree.map(lambda a, b: np.asarray(a) - np.asarray(b), before.params, after.params)
