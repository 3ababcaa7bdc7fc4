"""Compares a card's results with float32's, and reads the programs that it compiles."""

import functools
import re

import chex
import jax
import numpy as np

import mpjax

# Relative errors in norm: about five roundings of each format, and for FP8 two of e5m2's.
TOLERANCE = {"bf16": 2e-2, "f16": 2.5e-3, "fp8": 0.15}


def value_and_grad(fun, policy, **options):
    scale = 2.0**12 if policy == "f16" else None
    return functools.partial(mpjax.value_and_grad(fun, policy, **options), loss_scale=scale)


def in_float32(fun, *args):
    """Without this precision, a card would use TF32, which is no finer than float16."""
    with jax.default_matmul_precision("highest"):
        return jax.jit(fun)(*args)


def relative_error(found, expected):
    found, expected = (np.asarray(x, np.float64) for x in (found, expected))
    return np.linalg.norm(found - expected) / max(np.linalg.norm(expected), 1e-30)


def assert_close(found, expected, tolerance):
    chex.assert_trees_all_equal_shapes_and_dtypes(found, expected)
    chex.assert_tree_all_finite(found)
    chex.assert_trees_all_equal_comparator(
        lambda a, b: relative_error(a, b) <= tolerance,
        lambda a, b: f"relative error {relative_error(a, b):.2g}, above {tolerance}",
        found,
        expected,
    )


def compiled_text(fun, *args):
    """The program for the default device, with cuBLASLt for every matmul, so that its types can be read."""
    return jax.jit(fun).lower(*args).compile({"xla_gpu_enable_triton_gemm": False}).as_text()


def library_calls(fun, *args):
    """The result's dtype and the target of each cuDNN or cuBLASLt call, as in "bf16 __cudnn$convForward"."""
    calls = re.findall(r'= \(?(\w+)\[.* custom-call\(.*custom_call_target="([^"]+)"', compiled_text(fun, *args))
    return [" ".join(call) for call in calls]


def assert_cudnn_attention(dtype, fun, *args):
    calls = [call for call in library_calls(fun, *args) if "cudnn$fmha" in call]
    assert {(call.split()[0], "Backward" in call) for call in calls} == {(dtype, False), (dtype, True)}
