"""An activation between two matmuls costs one pass over memory, and its derivative runs inside a matmul."""

import math
import re

import pytest
from jax import P

import mpjax
from benchmarks.steps import h100
from tests.gpu import helpers
from tests.gpu.programs import feed_forward, residual_convolutions
from tests.h100.reading import GATHERS, mesh_of, plan_on, transfers

pytestmark = pytest.mark.h100


def epilogues(plan):
    return set(re.findall(r'"epilogue":"(\w+)"', plan.hlo)) - {"DEFAULT"}


@pytest.mark.parametrize(
    ("name", "policy"),
    [("gelu", "bf16"), ("gelu", "f16"), ("gelu_by_hand", "bf16"), ("relu", "bf16"), ("gelu_exact", "bf16")],
)
def test_training(name, policy):
    rows, width = (16, 1024), 384
    loss, arrays = feed_forward(name, rows, width)
    plan = h100.plan(helpers.value_and_grad(loss, policy), arrays)
    hidden = math.prod(rows) * 4 * width
    assert plan.flops("matmul") == pytest.approx(6 * 2 * hidden * width)
    passes = [
        k for k in plan.kernels if k.kind == "memory" and any(dims[-1:] == (4 * width,) for _, dims in k.op.shapes)
    ]
    # The sum for the bias's gradient, and the activation unless it is a ReLU, which runs in the matmul.
    assert sum(k.bytes >= 2 * hidden for k in passes) == (1 if name == "relu" else 2)
    assert not any(dtype == "f32" and math.prod(dims) == hidden for k in plan.kernels for dtype, dims in k.op.shapes)


def test_cublaslt_takes_in_a_bias_and_a_relu():
    loss, arrays = feed_forward("relu")
    assert epilogues(h100.plan(mpjax.value_and_grad(loss), arrays, flags="tuned")) == {"BIAS_RELU"}


@pytest.mark.parametrize(("rows", "width"), [((3, 197), 128), ((4, 64), 125)])
def test_unaligned_sides_repeat_no_matmul(rows, width):
    loss, arrays = feed_forward("gelu", rows, width)
    plan = h100.plan(mpjax.value_and_grad(loss), arrays)
    assert sum(k.kind.startswith("matmul") for k in plan.kernels) == 6


def test_a_sharded_sequence_is_not_gathered():
    loss, arrays = feed_forward("gelu")
    specs = dict.fromkeys(arrays, P()) | {"x": P("data", "time")}
    plan = plan_on(mesh_of(data=4, time=2), mpjax.value_and_grad(loss), (arrays,), (specs,))
    assert not transfers(plan, GATHERS)
    assert sum(k.kind.startswith("matmul") for k in plan.kernels) == 6


def test_sums_run_in_convolutions():
    loss, arrays = residual_convolutions()
    plan = h100.plan(mpjax.value_and_grad(loss), arrays)
    assert plan.hlo.count('custom_call_target="__cudnn$convBiasActivationForward"') == 2
