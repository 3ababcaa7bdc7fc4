"""The checks of `python -m mpjax check`, for more spellings, shapes and policies than the command has time for."""

import jax
import jax.numpy as jnp
import pytest

import mpjax
from mpjax._check import cases, evidence
from mpjax._check.attention import ATTENTION
from mpjax._check.cli import main
from mpjax._check.programs import CONVOLUTIONS, Program
from tests.gpu import programs
from tests.gpu.helpers import assert_passes, target

pytestmark = pytest.mark.gpu


def test_the_command():
    assert main(["--device", jax.default_backend()]) == 0


@pytest.mark.parametrize("name", ATTENTION)
def test_attention(name, policy):
    assert_passes(cases.attention(name, policy))


@pytest.mark.parametrize("name", ["causal", "padded", "learned_bias", "unmasked", "cross", "dropout"])
@pytest.mark.parametrize(("length", "size"), [(77, 64), (128, 20), (192, 64), (200, 72), (128, 256)])
def test_attention_of_awkward_shapes(name, length, size, half):
    assert_passes(cases.attention(name, half, batch=3, length=length, size=size))


@pytest.mark.parametrize("name", [name for name in ATTENTION if "dropout" in name])
def test_dropout_on_a_long_sequence(name, half):
    assert_passes(cases.attention(name, half, batch=3, length=512))


@pytest.mark.parametrize("name", ["causal", "padded_queries"])
def test_attention_for_inference(name, half):
    def forward(loss, policy, *args):
        return (mpjax.autocast(loss, mpjax.Policy(policy, fuse=True)) if policy else loss)(*args)

    assert_passes(cases.attention(name, half)._replace(results=forward, kernel=evidence.attention(trains=False)))


@pytest.mark.parametrize("name", programs.LOSSES)
def test_chunked_loss(name, policy):
    assert_passes(cases.chunked_loss(policy, programs.LOSSES[name]))


def test_experts(policy):
    assert_passes(cases.experts(policy))


@pytest.mark.parametrize("magnitude", [1e-6, 1.0, 1e4])
def test_fp8(magnitude):
    if not target().has_fp8:
        pytest.skip("the card has no FP8")
    assert_passes(cases.fp8(magnitude))


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name, policy):
    assert_passes(cases.convolution(name, policy))


def case_of(loss, arrays, policy, kernel):
    return cases.Case("", policy, lambda: Program(lambda arrays: (loss(arrays), ()), (arrays,)), kernel)


@pytest.mark.parametrize("name", programs.ACTIVATIONS)
def test_activation_between_matmuls(name, policy):
    loss, arrays = programs.feed_forward(name, width=64)
    arrays = jax.tree.map(jnp.round, arrays)  # so that rounding switches no ReLU
    assert_passes(case_of(loss, arrays, policy, evidence.products("matmul", 6)))


def test_sums_after_convolutions(policy):
    assert_passes(case_of(*programs.residual_convolutions(), policy, evidence.products("convolution", 6)))
