"""FP8 matmuls reach cuBLASLt, and convolutions reach cuDNN in half."""

import collections
import re

import jax
import jax.numpy as jnp
import pytest

import mpjax
from benchmarks.steps import h100
from mpjax._check import programs
from tests.gpu import helpers
from tests.h100.reading import GATHERS, SUMS, mesh_of, plan_on, transfers

pytestmark = pytest.mark.h100


def fp8_plan(rows, width, flags="default"):
    loss, args = programs.mlp_program(rows, width)
    return h100.plan(mpjax.value_and_grad(loss, "fp8", has_aux=True), *args, flags=flags)


@pytest.mark.parametrize("flags", h100.FLAGS)
def test_all_three_passes_run_in_fp8(flags):
    rows, width = 8192, 2048
    plan = fp8_plan(rows, width, flags)
    assert plan.flops("matmul f8") == pytest.approx(6 * 2 * rows * width**2)

    dtypes = dict(re.findall(r"%(\S+) = (f8\w+)\[", plan.hlo))
    passes = collections.Counter(
        (*sorted(dtypes[name] for name in k.op.operands[:2]), "rows" if rows in k.op.shapes[0][1] else "weights")
        for k in plan.kernels
        if k.kind == "matmul f8"
    )
    assert passes == {
        ("f8e4m3fn", "f8e4m3fn", "rows"): 2,
        ("f8e4m3fn", "f8e5m2", "rows"): 2,
        ("f8e4m3fn", "f8e5m2", "weights"): 2,
    }


@pytest.mark.parametrize(("rows", "width"), [(64, 128), (8192, 2001)])
def test_small_or_unaligned_matmuls_run_in_bf16_under_fp8(rows, width):
    with pytest.warns(UserWarning, match="none of this function's products in FP8"):
        plan = fp8_plan(rows, width)
    assert plan.flops("matmul bf16") == plan.flops("matmul") > 0


@pytest.mark.parametrize(
    ("name", "policy"), [*((name, "bf16") for name in programs.CONVOLUTIONS), ("transposed", "f16")]
)
def test_convolutions_reach_cudnn_in_half(name, policy):
    loss, args = programs.convolution_program(name)
    plan = h100.plan(helpers.value_and_grad(loss, policy, has_aux=True), *args)
    assert [k.kind for k in plan.kernels if k.kind.startswith("conv")] == [f"conv {policy}"] * 3


def test_a_transposed_convolution_does_not_multiply_by_zeros():
    args = jax.ShapeDtypeStruct((8, 16, 16, 64), "float32"), jax.ShapeDtypeStruct((4, 4, 64, 64), "float32")
    plan = h100.plan(mpjax.autocast(lambda x, kernel: jax.lax.conv_transpose(x, kernel, (2, 2), "SAME")), *args)
    assert plan.flops("conv") == pytest.approx(2 * args[0].size * 4 * 4 * 64)


@pytest.mark.parametrize("explicit", [False, True], ids=["automatic", "explicit"])
@pytest.mark.parametrize("groups", [1, 64], ids=["dense", "depthwise"])
def test_convolutions_sum_their_weight_gradients_across_cards_in_float32(explicit, groups):
    def loss(kernel, x):
        for _ in range(2):
            layout = ("NHWC", "HWIO", "NHWC")
            x = jnp.tanh(jax.lax.conv_general_dilated(x, kernel, (2, 2), "SAME", None, None, layout, groups))
        return x.mean()

    args = jax.ShapeDtypeStruct((3, 3, 64 // groups, 64), "float32"), jax.ShapeDtypeStruct((16, 32, 32, 64), "float32")
    plan = plan_on(mesh_of(explicit, data=8), mpjax.value_and_grad(loss), args, (jax.P(), jax.P("data")))
    assert {transfer.dtype for transfer in transfers(plan, SUMS)} == {"f32"}
    assert not transfers(plan, GATHERS)
    assert plan.flops("conv bf16") == plan.flops("conv") > 0
