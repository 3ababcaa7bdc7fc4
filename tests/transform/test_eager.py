"""Calls outside `jit` reuse compiled code, and never that of another program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mpjax
from tests.transform.helpers import normal

W, X = jnp.eye(8), jnp.ones((2, 8))


@pytest.fixture
def compiles():
    def listen(event, *_, **__):
        seen.extend([event] * ("backend_compile" in event))

    seen = []
    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


def test_attention_is_compiled_once_whatever_the_scale(compiles):
    def loss(q):
        return jax.nn.relu(jax.nn.dot_product_attention(q, q, q, is_causal=True)).sum()

    q = normal(0, 1, 128, 2, 64)
    for scale in (4, 8):
        compiles.clear()
        mpjax.autocast(loss)(q)
        mpjax.grad(loss, "f16")(q, loss_scale=scale)
    assert compiles == []


def test_what_python_changes_between_calls_is_seen(compiles):
    table, held = np.zeros(8, np.float32), {}
    fun = mpjax.autocast(lambda w: ((X @ w) * held["factor"] + table + held["array"]).mean())
    for i in range(8):
        table[:], held["factor"], held["array"] = i // 2, float(i % 2 + 1), jnp.full(8, i // 4, jnp.float32)
        compiles.clear()
        assert float(fun(W)) == i % 2 + 1 + i // 2 + i // 4
    assert compiles == []


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_a_derivative_rule_that_changed_is_used(kind):
    def reversed_by(factor):
        if kind == "jvp":
            fun = jax.custom_jvp(jax.nn.relu)
            fun.defjvps(lambda tangent, *_: factor * tangent)
        else:
            fun = jax.custom_vjp(lambda x: x)
            fun.defvjp(lambda x: (x, None), lambda _, cotangent: (factor * cotangent,))
        return mpjax.grad(lambda w: fun(X @ w).sum())(W)[0, 0]

    assert [reversed_by(factor) for factor in (-1, -2)] == [-2, -4]
