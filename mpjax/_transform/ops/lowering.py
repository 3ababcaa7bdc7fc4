"""Writes a rounded product in the form that each platform runs best."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mpjax._transform.ops import fp8
from mpjax._transform.ops.rounding import Rounding, WrittenProduct, range_margin
from mpjax._transform.ops.sharded import PerShard, per_shard
from mpjax._transform.ops.target import Target


def plain(a: Any, b: Any, *rest: Any, written: WrittenProduct, rounding: Rounding) -> jax.Array:
    """The product of half operands, for XLA to run as it likes."""
    a, b = a.astype(rounding.half), b.astype(rounding.half)
    return written(a, b, *rounding.own(rest), preferred_element_type=rounding.result)


def best(target: Target, a: Any, *_: Any, written: WrittenProduct, rounding: Rounding) -> Callable[..., Any] | None:
    """A better form than `plain`, if the target has one."""
    target.warn_if_unaccelerated(rounding.half, rounding.fp8)
    half = rounding.half
    if rounding.fp8 and target.has_fp8:
        return lambda a, b, *scales: fp8.dot(written, rounding, target, a.astype(half), b.astype(half), *scales)
    is_kernel_gradient = rounding.of_kernel and dict(written.params).get("feature_group_count") == 1
    if target.is_cuda and target.partitioned and is_kernel_gradient:
        return _kernel_gradient(written, rounding, a.ndim)
    if target.is_cuda:
        return lambda a, b, *rest: _on_cuda(
            written, rounding, target.partitioned, a.astype(half), b, *rounding.own(rest)
        )
    if target.platform == "cpu" and written.primitive.name == "dot_general":
        return lambda a, b, *_: _dot_on_cpu(written, rounding.result, a.astype(half), b.astype(half))
    return None


def _dot_on_cpu(written: WrittenProduct, result: np.dtype, a: Any, b: Any) -> jax.Array:
    """Nothing may be folded into the dot.

    XLA's CPU runtime can mix types only in the standard axis order, and a dot that it fuses sums in its result's type.
    It would also skip the rounding of a result that is widened again, except where the backward pass stores it.
    """
    (summed_a, summed_b), (batch_a, batch_b) = dict(written.params)["dimension_numbers"]
    batch, depth = tuple(range(len(batch_a))), len(summed_a)
    summed = tuple(range(a.ndim - depth, a.ndim)), tuple(range(len(batch), len(batch) + depth))
    a = jnp.moveaxis(a, (*batch_a, *summed_a), (*batch, *summed[0]))
    b = jnp.moveaxis(b, (*batch_b, *summed_b), (*batch, *summed[1]))
    fence = jax.lax.optimization_barrier
    wide = result if result.itemsize >= 4 else np.dtype(np.float32)
    total = written(*fence((a, b)), dimension_numbers=(summed, (batch, batch)), preferred_element_type=wide)
    return fence(total) if result == wide else fence(fence(total).astype(result))


def _on_cuda(written: WrittenProduct, rounding: Rounding, partitioned: bool, a: Any, b: Any, *rest: Any) -> jax.Array:
    half, result = rounding.half, rounding.result
    if written.primitive.name == "conv_general_dilated":
        # cuDNN has no float32 result for half operands: XLA would run the whole convolution in float32.
        room = range_margin(half) if result != half and not rounding.backward else 1.0
        return written(a / room, _as_cudnn_kernel(written, b.astype(half))).astype(result) * room
    # XLA would merge dots that share an operand, and then copy their results and cotangents apart and together.
    # On a mesh the barrier would cost more, since each dot would gather that operand for itself.
    b = b.astype(half)
    if (
        written.primitive.name == "dot_general"
        and not partitioned
        and not dict(written.params)["dimension_numbers"][1][0]
    ):
        a, b = jax.lax.optimization_barrier((a, b))
    # Under tensor parallelism a float32 result would double the traffic between cards.
    emitted = half if rounding.accumulates and partitioned else result
    return written(a, b, *rest, preferred_element_type=emitted).astype(result)


def _as_cudnn_kernel(written: WrittenProduct, kernel: Any) -> jax.Array:
    """XLA knows a transposed convolution by a reversal next to it. Otherwise it fills the input with zeros."""
    params = dict(written.params)
    if set(params["lhs_dilation"]) <= {1}:
        return kernel
    spatial = params["dimension_numbers"].rhs_spec[2:]
    return jax.lax.rev(jax.lax.optimization_barrier(jax.lax.rev(kernel, spatial)), spatial)


def _kernel_gradient(written: WrittenProduct, rounding: Rounding, rank: int) -> PerShard:
    """A convolution's weight gradient, made on each card's examples. XLA would sum cuDNN's half results in half."""

    def on_shard(a: Any, b: Any, places: Any = ()) -> list[jax.Array]:
        return [written(a.astype(rounding.half), b.astype(rounding.half)).astype(rounding.result)]

    specs = dict(written.params)["dimension_numbers"]
    labels = [["batch" if i == spec[1] else f"{name}{i}" for i in range(rank)] for name, spec in zip("ab", specs)]
    return per_shard(on_shard, labels, [[f"c{i}" for i in range(rank)]], ["batch"], {})
