"""Programs lower for CUDA, with cuDNN's kernels in them, on every version of JAX."""

import re

import optax
import pytest
from flax.training.train_state import TrainState

import mpjax
from mpjax._check import programs
from mpjax._check.attention import ATTENTION, attention_program

pytestmark = pytest.mark.cuda


def lowered(program, policy="bf16"):
    loss, (weights, *batch) = program
    state = mpjax.initialize(TrainState.create(apply_fn=None, params=weights, tx=optax.adam(1e-3)), policy)
    step = mpjax.train_step(lambda weights, batch: loss(weights, *batch)[0])
    return step.trace(state, batch).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(("name", "length"), [*((name, 128) for name in ATTENTION), ("causal", 77), ("padded", 77)])
def test_attention(name, length):
    kernels = re.findall(r"__cudnn\$fmha\w+", lowered(attention_program(name, length=length)))
    assert {kernel.endswith("Backward") for kernel in kernels} == {False, True}


@pytest.mark.parametrize("name", programs.CONVOLUTIONS)
def test_convolutions(name):
    operands = re.findall(
        r"stablehlo.convolution.*: \(tensor<[\dx]+(\w+)>", lowered(programs.convolution_program(name))
    )
    assert operands == ["bf16"] * 3


@pytest.mark.parametrize(("policy", "dtype"), [("bf16", "bf16"), ("f16", "f16"), ("fp8", "f8E5M2")])
def test_matmuls(policy, dtype):
    assert f"tensor<2048x2048x{dtype}>" in lowered(programs.mlp_program(2048, 2048), policy)
