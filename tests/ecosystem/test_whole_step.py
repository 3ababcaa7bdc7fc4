"""Train steps written for float32, wrapped in `autocast` as they are."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training import train_state

import mpjax
from tests.transform.helpers import TOLERANCE, error, normal, products

BATCH = {"image": normal(0, 8, 4, 4, 6), "label": jnp.arange(8) % 6}


class State(train_state.TrainState):
    batch_stats: Any
    key: jax.Array


class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.gelu(nn.BatchNorm(use_running_average=False)(nn.Conv(8, (3, 3))(x)))
        return nn.Dense(6)(nn.Dropout(0.2, deterministic=False)(x.reshape(len(x), -1)))


@jax.jit
def linen_step(state, batch):
    def loss_fn(params):
        variables = {"params": params, "batch_stats": state.batch_stats}
        rngs = {"dropout": jax.random.fold_in(state.key, state.step)}
        logits, updates = state.apply_fn(variables, batch["image"], rngs=rngs, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean(), updates

    (loss, updates), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads, **updates), loss


@pytest.fixture(scope="module")
def state():
    key = jax.random.key(0)
    variables = jax.jit(Network().init)(key, BATCH["image"])
    return State.create(apply_fn=Network().apply, tx=optax.sgd(0.02, 0.9), key=key, **variables)


def change(after, before):
    return jax.tree.map(jnp.subtract, after, before)


def test_linen_step(state):
    mixed, found, expected = jax.jit(mpjax.autocast(linen_step)), state, state
    for _ in range(3):
        (found, loss), (expected, expected_loss) = mixed(found, BATCH), linen_step(expected, BATCH)
        assert error(loss, expected_loss) < TOLERANCE["bf16"]
    assert found.step == 3
    assert error(found.opt_state, expected.opt_state) < TOLERANCE["bf16"]
    for field in ("params", "batch_stats"):
        start = getattr(state, field)
        assert error(change(getattr(found, field), start), change(getattr(expected, field), start)) < TOLERANCE["bf16"]
    assert set(products(mixed, state, BATCH)) == {"bf16"}


def test_float16_step_says_what_to_use(state):
    with pytest.raises(ValueError, match=r"mpjax\.train_step"):
        mpjax.autocast(linen_step, "f16")(state, BATCH)


@pytest.mark.parametrize("jitted", [False, True])
def test_nnx_step(jitted):
    def step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda model: ((model(x) - x) ** 2).mean())(model)
        optimizer.update(model, grads)
        return loss

    def train(step):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(8, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.2, rngs=rngs))
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        before = jax.device_get(nnx.state(model, nnx.Any(nnx.Param, nnx.BatchStat)))
        losses = [step(model, optimizer, normal(i, 16, 8)) for i in range(2)]
        assert optimizer.step[...] == 2
        return losses, change(nnx.state(model, nnx.Any(nnx.Param, nnx.BatchStat)), before)

    mixed = mpjax.autocast(nnx.jit(step)) if jitted else nnx.jit(mpjax.autocast(step))
    for found, expected in zip(train(mixed), train(nnx.jit(step))):
        assert 0 < error(found, expected) < TOLERANCE["bf16"]
