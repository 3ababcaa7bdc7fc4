"""Programs lower for CUDA, with cuDNN's kernels in them, on every version of JAX."""

import re

import jax.numpy as jnp
import optax
import pytest
from flax.training.train_state import TrainState

import mpjax
from tests.gpu import programs

pytestmark = pytest.mark.cuda


def lowered(loss, weights, *batch, policy="bf16"):
    state = mpjax.initialize(TrainState.create(apply_fn=None, params=weights, tx=optax.adam(1e-3)), policy)
    step = mpjax.train_step(lambda weights, batch: loss(weights, *batch))
    return step.trace(state, batch).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("length", [128, 77])
@pytest.mark.parametrize("name", programs.ATTENTION)
def test_attention(name, length):
    def loss(*args):
        return jnp.mean(programs.layer(programs.ATTENTION[name], *args) ** 2)

    kernels = re.findall(r"__cudnn\$fmha\w+", lowered(loss, *programs.attention_inputs(name, length=length)))
    assert {kernel.endswith("Backward") for kernel in kernels} == {False, True}


@pytest.mark.parametrize("name", programs.CONVOLUTIONS)
def test_convolutions(name):
    operands = re.findall(r"stablehlo.convolution.*: \(tensor<[\dx]+(\w+)>", lowered(*programs.convolution(name)))
    assert operands == ["bf16"] * 3


@pytest.mark.parametrize(("policy", "dtype"), [("bf16", "bf16"), ("f16", "f16"), ("fp8", "f8E5M2")])
def test_matmuls(policy, dtype):
    weights, x = programs.mlp_inputs(2048, 2048)
    assert f"tensor<2048x2048x{dtype}>" in lowered(programs.mlp, weights, x, policy=policy)
