import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import mpjax
from tests.transform.helpers import TOLERANCE, error, normal, products

W, X = normal(0, 16, 16, scale=0.3), normal(1, 8, 16)


def loss(w, x, gain=1.0):
    return (jnp.tanh(x @ w) ** 2).mean() * gain


@pytest.mark.parametrize("argnums", [0, -1, (1, 0), (2,)])
def test_argnums_are_those_of_jax(argnums):
    found = mpjax.value_and_grad(loss, argnums=argnums)(W, X, 2.0)
    assert error(found, jax.value_and_grad(loss, argnums)(W, X, 2.0)) < TOLERANCE["bf16"]


def test_auxiliary_results_and_keywords():
    def fun(w, x, *, name):
        return loss(w, x), {"name": name, "rows": len(x), "out": x @ w}

    (value, aux), grad = mpjax.value_and_grad(fun, has_aux=True)(W, X, name="train")
    assert (aux["name"], aux["rows"]) == ("train", 8)
    assert error((value, aux["out"], grad), (loss(W, X), X @ W, jax.grad(loss)(W, X))) < TOLERANCE["bf16"]


@pytest.mark.parametrize("scale", [2**20, 2.0**20, jnp.float32(2**20), mpjax.LossScale(2**20)])
def test_a_scale_saves_small_gradients(scale):
    value, grad = mpjax.value_and_grad(loss, "f16")(W, X, 1e-6, loss_scale=scale)
    assert error(value, loss(W, X, 1e-6)) < TOLERANCE["f16"]
    assert error(grad, jax.grad(loss)(W, X, 1e-6)) < TOLERANCE["f16"]


def test_float32_policy_is_plain_jax():
    assert set(products(mpjax.value_and_grad(loss, "f32"), W, X)) == {"f32"}
    assert error(mpjax.value_and_grad(loss, "f32")(W, X), jax.value_and_grad(loss)(W, X)) < 1e-6


def test_modules_get_their_frameworks_gradients():
    mlp = eqx.nn.MLP(16, 4, 16, 1, jnp.tanh, key=jax.random.key(0))

    def fun(model, x):
        return (jax.vmap(model)(x) ** 2).mean()

    assert error(mpjax.value_and_grad(fun)(mlp, X), eqx.filter_value_and_grad(fun)(mlp, X)) < TOLERANCE["bf16"]
    linear = nnx.Linear(16, 4, rngs=nnx.Rngs(0))
    assert error(mpjax.value_and_grad(fun)(linear, X), nnx.value_and_grad(fun)(linear, X)) < TOLERANCE["bf16"]


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: mpjax.value_and_grad(loss, "f16")(W, X), ValueError, "needs a loss scale.*loss_scale="),
        (lambda: mpjax.value_and_grad(loss)(W, X, loss_scale=0), ValueError, "positive number"),
        (lambda: mpjax.value_and_grad(loss)(W, X, loss_scale=np.ones(2)), ValueError, "positive number"),
        (lambda: mpjax.value_and_grad(jnp.dot)(X, W), TypeError, r"float32\[8,16\].*mean"),
        (lambda: mpjax.value_and_grad(lambda w: (w.sum(), 1))(W), TypeError, "has_aux=True"),
        (lambda: mpjax.value_and_grad(loss, has_aux=True)(W, X), TypeError, r"must return \(loss, aux\)"),
        (lambda: mpjax.value_and_grad(loss, argnums=2)(W, X), TypeError, "argnums=2"),
        (lambda: mpjax.value_and_grad(loss, argnums=2)(W, X, 2), TypeError, "int"),
    ],
)
def test_bad_calls(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


@pytest.mark.parametrize("scale", [None, 64.0])
def test_the_loss_and_auxiliary_results_can_be_differentiated_again(scale):
    def outer(inner):
        return jax.grad(lambda w: sum(inner(w)[0]))(W)

    def fun(w):
        return loss(w, X), (X @ w).std()

    found = outer(lambda w: mpjax.value_and_grad(fun, has_aux=True)(w, loss_scale=scale))
    assert error(found, outer(jax.value_and_grad(fun, has_aux=True))) < TOLERANCE["bf16"]


def test_an_auxiliary_result_that_has_no_reverse_derivative():
    def fun(w):
        return loss(w, X), jax.lax.while_loop(lambda y: y.max() > 1, lambda y: y / 2, jnp.tanh(X @ w) @ w * 9).max()

    assert error(mpjax.value_and_grad(fun, has_aux=True)(W)[1], jax.grad(loss)(W, X)) < TOLERANCE["bf16"]


def test_products_after_an_inner_gradient_are_rounded():
    def meta_loss(w, x):
        return loss(w - 0.1 * jax.grad(loss)(w, x), x)

    assert set(products(mpjax.value_and_grad(meta_loss), W, X)) == {"bf16"}


def test_an_optimizer_that_updates_in_place_stays_in_float32():
    def step(weight, x):
        value, grad = jax.value_and_grad(loss)(weight[...], x)
        weight[...] -= grad @ grad.T @ grad
        return value

    assert [product.dtype for product in mpjax.explain(step)(nnx.Param(W), X).products] == ["bf16"] * 2 + ["f32"] * 2
