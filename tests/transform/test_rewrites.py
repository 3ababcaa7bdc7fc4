"""Programs on which a rewrite outside attention and the loss could go wrong."""

import jax
import jax.experimental
import jax.numpy as jnp
import pytest

import mpjax
from tests.transform.helpers import error, normal, saved_bytes, tuned


def rms_norm(x):
    return x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-6)


def test_only_a_bias_through_an_outer_vmap_in_f16():
    def fun(bias, x):
        return (jax.nn.relu(x @ normal(0, 16, 16, scale=0.25) + bias) @ jnp.full((16, 16), 0.25)).sum()

    def gradient(fun):
        return jax.grad(lambda bias: 128 * jax.vmap(fun, (None, 0))(bias, normal(2, 256, 2, 16)).sum())(jnp.zeros(16))

    assert error(gradient(mpjax.autocast(fun, "f16", scaled=True)), gradient(fun)) < 0.02


@pytest.mark.parametrize("wrap", [lambda fun: fun, jax.checkpoint], ids=["plain", "checkpoint"])
def test_a_small_gradient_penalty_through_a_norm(wrap):
    def net(p, x):
        for _ in range(2):
            x = x + jnp.tanh(x @ p["a"]) @ p["b"]
        return ((rms_norm(x) @ p["b"]) ** 2 * normal(4, 64, 64)).mean()

    def penalty_gradient(fun):
        return jax.jit(jax.grad(lambda p: (jax.grad(fun, 1)(p, normal(3, 64, 64)) ** 2).mean()))(params)

    params = {"a": normal(0, 64, 64, scale=0.12), "b": normal(1, 64, 64, scale=0.12)}
    assert max(jax.tree.map(error, penalty_gradient(mpjax.autocast(wrap(net))), penalty_gradient(net)).values()) < 0.02


def test_an_outlier_channel_does_not_spoil_a_norms_other_gradients():
    def loss(gain, w, x):
        for _ in range(2):
            x = x + jnp.tanh(x[:, 1:] @ w[1:]) @ w
        return ((rms_norm(x) * gain) @ w * normal(5, 32, 64)).sum()

    args = jnp.ones(64), normal(0, 64, 64, scale=0.125), normal(3, 32, 64).at[:, 0].set(1e5)
    assert error(tuned(loss)(*args)[1][1:], jax.grad(loss)(*args)[1:]) < 0.03


def test_a_packed_value_keeps_the_digits_of_float16():
    def loss(gain, w, x):
        return (rms_norm(x + x @ w) * gain * normal(5, 32, 64)).sum()

    args = jnp.ones(64), jnp.zeros((64, 64)), normal(3, 32, 64)  # nothing but packing rounds the gain's gradient
    assert 1e-5 < error(tuned(loss)(*args)[1], jax.grad(loss)(*args)) < 2.0**-11


def test_forward_mode_through_an_affine_map_of_minus_infinity():
    def fun(x):
        return jax.nn.softmax((jnp.where(jnp.arange(32) > 3, x @ w, -jnp.inf) - 1.0) * 2.0 + 3.0) @ w

    w, x = normal(0, 32, 32, scale=0.2), normal(1, 8, 32)
    assert error(jax.jvp(mpjax.autocast(fun), (x,), (x,))[1], jax.jvp(fun, (x,), (x,))[1]) < 0.03


def test_strict_dtype_promotion():
    def loss(w):
        return (jax.nn.gelu(rms_norm(w + w @ w) @ w + w[0]) @ w).var()

    w = normal(0, 32, 32, scale=0.2)
    with jax.numpy_dtype_promotion("strict"):
        assert error(mpjax.autocast(loss)(w), loss(w)) < 0.02
        assert error(tuned(loss)(w)[1], jax.grad(loss)(w)) < 0.02


def test_a_max_pool_with_an_empty_result():
    def loss(kernel):
        def conv(x):
            return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))

        x = conv(normal(1, 2, 2, 2, 8))
        return conv(jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "VALID")).sum()

    assert tuned(loss)(normal(0, 3, 3, 8, 8))[0] == 0


def test_a_scope_of_the_users_named_autocast():
    layer = jax.named_scope("autocast")(lambda x: x @ x)
    assert mpjax.explain(layer)(normal(0, 8, 8)).products[0].dtype == "bf16"


def test_a_callback_does_not_turn_off_half_storage():
    def saved(logs):
        def loss(w, x):
            for _ in range(4):
                x = x + jax.nn.gelu(rms_norm(x) @ w) @ w
            if logs:
                jax.experimental.io_callback(lambda _: None, None, jax.lax.stop_gradient(x).mean())
            return x.mean()

        return saved_bytes(mpjax.autocast(loss), normal(0, 64, 64), normal(1, 256, 64))

    assert saved(True) < 1.1 * saved(False)
