"""A BatchNorm CNN on scikit-learn's digits: quality, and a long run through bad data."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mpjax
from mpjax import Reason
from tests.training.helpers import NormState

pytestmark = pytest.mark.slow


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        for features in (8, 16):
            x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(nn.Conv(features, (3, 3), 2)(x)))
        return nn.Dense(10)(nn.Dropout(0.1, deterministic=not train)(x.reshape(len(x), -1)))


def loss_fn(params, batch_stats, batch, rng):
    variables = {"params": params, "batch_stats": batch_stats}
    logits, updates = CNN().apply(variables, batch["x"], True, mutable="batch_stats", rngs=rng)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()
    return loss * batch["gain"], updates["batch_stats"]


@functools.cache
def digits():
    data = pytest.importorskip("sklearn.datasets").load_digits()
    order = np.random.default_rng(0).permutation(len(data.target))
    x, y = (data.images[order, ..., None] / 16).astype(np.float32), data.target[order].astype(np.int32)
    return (x[400:], y[400:]), (x[:400], y[:400])


def make_batches(steps, seed):
    (x, y), _ = digits()
    rows = np.random.default_rng(seed).integers(len(y), size=(steps, 32))
    return {"x": x[rows], "y": y[rows], "gain": np.ones(steps, np.float32)}


@functools.cache
def trainer(steps):
    step = mpjax.train_step(loss_fn, mutable="batch_stats")
    run = jax.jit(lambda state, batches, key: jax.lax.scan(functools.partial(step, rng=key), state, batches))
    return run, optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(1e-2, steps)))


def train(policy, batches, seed=0, **options):
    """The last state, each step's report, and the held-out loss and accuracy."""
    (run, tx), (x, y), key = trainer(len(batches["y"])), digits()[1], jax.random.key(seed)
    state = NormState.create(apply_fn=None, tx=tx, **CNN().init(key, x[:1], False))
    state, infos = run(mpjax.initialize(state, policy, **options), batches, key)
    logits = CNN().apply({"params": state.params, "batch_stats": state.batch_stats}, x, False)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
    return state, infos, np.array([loss, (logits.argmax(-1) == y).mean()])


@functools.cache
def scores(policy):
    return np.array([train(policy, make_batches(400, seed), seed)[2] for seed in range(4)])


@pytest.mark.parametrize("policy", ["bf16", "f16"])
def test_half_precision_is_within_the_spread_between_seeds(policy):
    assert scores(policy)[:, 1].min() > 0.95
    assert (abs(scores(policy).mean(0) - scores("f32").mean(0)) <= np.ptp(scores("f32"), axis=0) / 2).all()


def test_2000_float16_steps_with_nans_infs_and_spikes():
    options = {"loss_scale": mpjax.LossScale(growth_interval=50)}
    _, _, clean = train("f16", make_batches(2000, 0), **options)

    batches, kinds = make_batches(2000, 0), np.random.default_rng(1).integers(100, size=2000)
    batches["x"][kinds == 0, 3, 4, 4] = np.nan
    batches["x"][kinds == 1, 5] = np.inf
    batches["gain"][kinds == 2] = 1e3
    batches["gain"][kinds == 3] = 1e8
    state, infos, faulty = train("f16", batches, **options)

    assert all(jnp.isfinite(x).all() for x in jax.tree.leaves(state))
    np.testing.assert_array_equal(infos.reason == Reason.NONFINITE_LOSS, kinds < 2)
    assert infos.skipped[kinds == 3].all()
    assert state.mpjax.skipped == infos.skipped.sum() < (kinds < 4).sum() + 40
    assert state.opt_state[1][0].count == 2000 - state.mpjax.skipped
    np.testing.assert_allclose(faulty, clean, atol=0.02)


def test_the_default_scale_survives_them_too():
    batches, kinds = make_batches(2000, 0), np.random.default_rng(2).integers(100, size=2000)
    _, _, clean = train("f16", batches)
    batches["x"][kinds == 0] = np.nan
    batches["x"][kinds == 1] = np.inf
    batches["gain"][kinds == 2] = 1e6
    state, _, faulty = train("f16", batches)
    assert all(jnp.isfinite(x).all() for x in jax.tree.leaves(state))
    np.testing.assert_allclose(faulty, clean, atol=0.02)
