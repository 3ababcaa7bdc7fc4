"""The tricks that spare a pass over memory, as XLA compiles them."""

import jax
import jax.numpy as jnp
import pytest

import mpjax
from benchmarks.steps import h100

pytestmark = pytest.mark.h100
ROWS, WIDTH = 16384, 512


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def gated(p, x):
    x = jnp.tanh(x) @ p["in"]
    h = jax.nn.standardize(x)
    return jax.nn.standardize(x + (jax.nn.silu(h @ p["gate"]) * (h @ p["up"])) @ p["down"]).var(0).sum()


def plan_of(fun, *args, disable=()):
    return h100.plan(mpjax.value_and_grad(fun, mpjax.Policy(disable=disable)), *args)


ARGS = dict.fromkeys(("in", "gate", "up", "down"), shaped(WIDTH, WIDTH)), shaped(ROWS, WIDTH)


def test_matmuls_that_share_an_operand_are_not_merged():
    assert f"[{ROWS},{2 * WIDTH}]" not in plan_of(gated, *ARGS).hlo


def test_a_batchs_variance_saves_a_pass():
    def loss(w, x):
        h = x @ w
        return (jnp.tanh((h - h.mean(0)) * jax.lax.rsqrt(h.var(0) + 1e-5)) @ w).sum()

    def passes(*disable):
        plan = plan_of(loss, shaped(WIDTH, WIDTH), shaped(16 * ROWS, WIDTH), disable=disable)
        return sum(k.bytes for k in plan.kernels) / (16 * ROWS * WIDTH * 2)

    assert passes() < passes("variance") - 0.9
