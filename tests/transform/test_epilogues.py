"""Activations between two matmuls."""

import jax
import jax.numpy as jnp
import pytest

import mpjax
from tests.gpu.programs import ACTIVATIONS, feed_forward, residual_convolutions
from tests.transform.helpers import HALVES, TOLERANCE, assert_matches_float32, error, normal, plans, tuned


def is_rewritten(fun, *args):
    return any(getattr(step, "rule", "") == "activation" for plan in plans(fun, *args) for step in plan.graph.steps)


@pytest.mark.parametrize("policy", HALVES)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_values_and_gradients(name, policy):
    loss, arrays = feed_forward(name, width=32)
    assert_matches_float32(loss, arrays, policy=policy)
    assert is_rewritten(loss, arrays)


@pytest.mark.parametrize("name", ["gelu", "relu", "silu"])
def test_other_transformations(name):
    loss, arrays = feed_forward(name, (16,), 16)
    arrays = jax.tree.map(lambda x: jnp.round(2 * x) / 2, arrays)  # so that rounding switches no ReLU

    def of_bias(bias):
        return loss(arrays | {"bias": bias})

    def batched(fun):
        return lambda bias: jax.vmap(jax.grad(fun))(jnp.stack([bias, -bias]))

    for transform in (jax.hessian, lambda fun: jax.jacrev(jax.grad(fun)), jax.jacfwd, batched):
        found, expected = (jax.jit(transform(fun))(arrays["bias"]) for fun in (mpjax.autocast(of_bias), of_bias))
        assert error(found, expected) < TOLERANCE["bf16"]


def test_a_learned_slope_gets_its_gradient():
    def loss(slope, w, bias):
        x = w @ w + bias
        return jnp.square((x * jax.nn.sigmoid(slope * x)) @ w).mean()

    args = jnp.float32(0.5), normal(0, 32, 32, scale=0.2), normal(1, 32)
    assert is_rewritten(loss, *args)
    assert_matches_float32(loss, *args)


@pytest.mark.parametrize("name", ["gelu", "relu", "silu"])
def test_the_bias_gradient_is_summed_in_float32(name):
    def loss(bias, x):
        return (ACTIVATIONS[name](x @ jnp.zeros((8, 8)) + bias) @ jnp.eye(8)).sum()

    _, grad = tuned(loss, "f16")(jnp.full(8, 20.0), jnp.ones((5001, 8)))
    assert (grad.dtype, grad.tolist()) == (jnp.float32, [5001.0] * 8)


def test_a_value_that_is_read_elsewhere_or_marked_is_left_alone():
    w, bias = normal(0, 32, 32), normal(1, 32)
    assert not is_rewritten(lambda w: jax.nn.gelu(x := w @ w + bias) @ w @ w + x.sum(), w)
    assert not is_rewritten(lambda w: mpjax.full_precision(jax.nn.gelu)(w @ w + bias) @ w, w)


@pytest.mark.parametrize("policy", HALVES)
def test_sums_after_convolutions(policy):
    loss, arrays = residual_convolutions()
    assert error(tuned(loss, policy)(arrays)[1], jax.grad(loss)(arrays)) < TOLERANCE[policy]


def test_small_steps_of_a_convolution_are_not_rounded_away():
    def smooth(x, kernel):
        x = jax.lax.conv(x, kernel * 1000, (1,), "SAME")
        for _ in range(10):
            x = x + jax.lax.conv(x, kernel, (1,), "SAME")
        return jax.lax.conv(x - 1, kernel * 1000, (1,), "SAME")

    args = jnp.ones((2, 8, 4)), jnp.full((8, 8, 1), 1 / 8000)
    assert error(mpjax.autocast(smooth)(*args), smooth(*args)) < TOLERANCE["bf16"]


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
def test_on_a_mesh(kind):
    def loss(p, x):
        def conv(x):
            return jax.lax.conv_general_dilated(x, p["w"][None], (1,), "SAME", None, None, ("NHC", "HIO", "NHC"))

        x = jax.nn.gelu(x @ p["w"] + p["b"]) @ p["w"]
        x = jax.nn.silu(jax.nn.standardize(conv(x) + p["b"] + x.mean(1, keepdims=True)) @ p["w"] + p["b"]) @ p["w"]
        return jnp.mean((jnp.tanh((x @ p["w"] + p["b"]) * 0.5) @ p["w"]) ** 2)

    specs, types = (jax.P(), jax.P("d")), (getattr(jax.sharding.AxisType, kind.replace("Manual", "Auto")),)
    mapped = jax.shard_map(lambda *args: jax.lax.pmean(loss(*args), "d"), in_specs=specs, out_specs=jax.P())
    with jax.set_mesh(jax.make_mesh((4,), ("d",), types, devices=jax.devices("cpu")[:4])):
        args = jax.device_put(({"w": normal(0, 32, 32, scale=0.2), "b": normal(1, 32)}, normal(2, 8, 6, 32)), specs)
        assert_matches_float32(mapped if kind == "Manual" else loss, *args)


def test_a_result_that_the_program_asks_for_in_half():
    def fun(w, bias):
        x = jax.lax.dot(w, w, preferred_element_type=jnp.bfloat16) + bias.astype(jnp.bfloat16)
        return jax.nn.silu(x * 2).astype(jnp.float32) @ w

    args = normal(0, 32, 32), normal(1, 32)
    assert error(mpjax.autocast(fun)(*args), fun(*args)) < TOLERANCE["bf16"]


@pytest.mark.parametrize("wrap", [lambda fun: fun, jax.checkpoint], ids=["plain", "checkpoint"])
@pytest.mark.parametrize("activation", [jax.nn.gelu, jax.nn.relu, lambda x: jnp.tanh(x * 0) + x])
def test_the_bias_gradient_is_summed_in_float32_over_an_outer_vmap(activation, wrap):
    def fun(p, x):
        return (activation(x @ p["w"] + p["b"]) @ jnp.eye(8)).sum()

    batched = jax.vmap(mpjax.autocast(wrap(fun), "f16", scaled=True), (None, 0))
    params = {"w": jnp.zeros((8, 8)), "b": jnp.full(8, 20.0)}
    grads = jax.jit(jax.grad(lambda p: 1024 * batched(p, jnp.ones((64, 8, 8))).sum()))(params)
    assert grads["b"].tolist() == [2.0**19] * 8
