"""Each fused kernel against float32, on a card."""

import chex
import jax
import jax.numpy as jnp
import pytest

import mpjax
from mpjax._transform.ops.target import has_capability
from tests.gpu import helpers, programs
from tests.gpu.helpers import TOLERANCE, assert_close, in_float32

pytestmark = pytest.mark.gpu
halves = pytest.mark.parametrize("policy", ["bf16", "f16"])


def attention_loss(name):
    def loss(weights, x, lengths):
        out = programs.layer(programs.ATTENTION[name], weights, x, lengths)
        return jnp.mean((out - x[:, ::-1]) ** 2), out

    return loss


@halves
@pytest.mark.parametrize("name", programs.ATTENTION)
def test_attention(name, policy):
    loss, args = attention_loss(name), programs.attention_inputs(name)
    fast = helpers.value_and_grad(loss, policy, argnums=(0, 1), has_aux=True)
    found = jax.jit(fast)(*args)
    expected = in_float32(jax.value_and_grad(loss, (0, 1), has_aux=True), *args)
    assert_close(found, expected, TOLERANCE[policy])

    def fully_masked_row(result):
        (_, out), (_, of_x) = result
        return out[0], of_x[0]

    assert_close(fully_masked_row(found), fully_masked_row(expected), TOLERANCE[policy])
    if has_capability(8, 0):
        helpers.assert_cudnn_attention(policy, fast, *args)


@pytest.mark.parametrize("name", ["causal", "padded", "learned_bias", "unmasked", "cross"])
@pytest.mark.parametrize(("length", "size"), [(77, 64), (128, 20), (200, 72), (128, 256)])
def test_attention_of_awkward_shapes(name, length, size):
    loss, args = attention_loss(name), programs.attention_inputs(name, batch=3, length=length, size=size)
    found = jax.jit(mpjax.value_and_grad(loss, has_aux=True))(*args)
    assert_close(found, in_float32(jax.value_and_grad(loss, has_aux=True), *args), TOLERANCE["bf16"])


@pytest.mark.parametrize("name", ["causal", "padded_queries"])
def test_attention_for_inference(name):
    loss, args = attention_loss(name), programs.attention_inputs(name)
    fast = mpjax.autocast(loss, mpjax.Policy(fuse=True))
    assert_close(jax.jit(fast)(*args), in_float32(loss, *args), TOLERANCE["bf16"])
    if has_capability(8, 0):
        assert sum("cudnn$fmha" in call for call in helpers.library_calls(fast, *args)) == 1


@halves
@pytest.mark.parametrize("name", programs.LOSSES)
def test_chunked_loss(name, policy):
    loss, args = programs.projected(programs.LOSSES[name]), programs.loss_inputs(4, 250, 64, 4003)
    fast = helpers.value_and_grad(loss, policy)
    (value, grads), (true_value, true_grads) = jax.jit(fast)(*args), in_float32(jax.value_and_grad(loss), *args)
    chex.assert_trees_all_close(value, true_value, rtol=1e-3)
    assert_close(grads, true_grads, TOLERANCE[policy])
    text = helpers.compiled_text(fast, *args)
    assert not [shape for shape in ("[4,250,4003]", "[1000,4003]", "[4003,1000]") if shape in text]


@halves
@pytest.mark.parametrize("name", programs.ACTIVATIONS)
def test_activation_between_matmuls(name, policy):
    loss, arrays = programs.feed_forward(name, width=64)
    arrays = jax.tree.map(jnp.round, arrays)  # so that rounding switches no ReLU
    found = jax.jit(helpers.value_and_grad(loss, policy))(arrays)
    assert_close(found, in_float32(jax.value_and_grad(loss), arrays), TOLERANCE[policy])


@pytest.mark.parametrize("magnitude", [1e-6, 1.0, 1e4])
def test_fp8(magnitude):
    weights, x = programs.mlp_inputs(2048, 2048)
    # The hidden layer keeps its size. On huge values GELU is a ReLU, and the units that rounding switches dominate.
    weights["up"] /= magnitude
    fast, args = mpjax.value_and_grad(programs.mlp, "fp8"), (weights, x * magnitude)
    assert_close(jax.jit(fast)(*args), in_float32(jax.value_and_grad(programs.mlp), *args), TOLERANCE["fp8"])
    calls = [call for call in helpers.library_calls(fast, *args) if call.endswith("$f8")]
    assert len(calls) == (6 if has_capability(8, 9) else 0)


@halves
@pytest.mark.parametrize("name", programs.CONVOLUTIONS)
def test_convolution(name, policy):
    loss, arrays = programs.convolution(name)
    fast = helpers.value_and_grad(loss, policy)
    assert_close(jax.jit(fast)(arrays), in_float32(jax.value_and_grad(loss), arrays), TOLERANCE[policy])
    if has_capability(8, 0):
        calls = [call for call in helpers.library_calls(fast, arrays) if "cudnn$conv" in call]
        assert [call.split()[0] for call in calls] == [policy] * 3


@halves
def test_sums_after_convolutions(policy):
    loss, arrays = programs.residual_convolutions()
    found = jax.jit(helpers.value_and_grad(loss, policy))(arrays)
    assert_close(found[1], in_float32(jax.grad(loss), arrays), TOLERANCE[policy])
