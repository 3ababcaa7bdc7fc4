"""Derivatives inside a float16 loss, whose values the loss scale does not reach."""

import jax
import jax.numpy as jnp
import pytest

import mpjax
from tests.transform.helpers import TOLERANCE, error, normal, products

W, X = normal(0, 32, 32) / 10, normal(2, 64, 32)


def net(w, x):
    return jnp.tanh(x @ w) @ w


def scanned(w, x):
    return jax.lax.scan(lambda x, _: (jax.checkpoint(net)(w, x), None), x, length=2)[0]


DERIVATIVES = {
    "grad": lambda w, size: jax.grad(lambda x: size * jnp.square(net(w, x)).sum())(X),
    "grad of a scan, jitted": lambda w, size: jax.jit(jax.grad(lambda x: size * jnp.square(scanned(w, x)).sum()))(X),
    "jvp": lambda w, size: jax.jvp(lambda x: jax.jit(net)(w, x), (X,), (size * X,))[1],
    "hessian": lambda w, size: jax.vmap(jax.hessian(lambda x: size * net(w, x).sum()))(X[:2]),
}


@pytest.mark.parametrize("derivative", DERIVATIVES.values(), ids=DERIVATIVES)
def test_neither_vanishes_nor_overflows(derivative):
    def loss(w, size):
        return jnp.square(derivative(w, size) / size).mean() + jnp.square(net(w, X)).mean()

    mixed = jax.jit(lambda *args: mpjax.value_and_grad(loss, "f16")(*args, loss_scale=1024))
    plain = jax.jit(jax.value_and_grad(loss))
    for size in (1e-9, 1e6):
        assert error(mixed(W, size), plain(W, size)) < TOLERANCE["f16"]
    assert set(products(mixed, W, 1.0)) == {"f16", "f32"}


def test_tangents_that_autocast_returns_for_a_loss_outside_it():
    tangents = DERIVATIVES["jvp"]
    assert error(jax.jit(mpjax.autocast(tangents, "f16"))(W, 1e-9), jax.jit(tangents)(W, 1e-9)) < TOLERANCE["f16"]
