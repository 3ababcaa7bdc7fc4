"""Writes a rounded product in the form that each platform runs best."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from mpjax._base import internals
from mpjax._transform import fp8
from mpjax._transform.rounding import Rounding, Stock, headroom


def lower_product(context: Any, *args: Any, stock: Stock, rounding: Rounding, platform: str | None) -> Any:
    def compute(a: Any, b: Any, *rest: Any) -> jax.Array:
        if rounding.fp8 and fp8.is_available(platform == "cuda"):
            a, b = fp8.rounded(a, b, rest, rounding)
            if platform == "cuda":
                # The default precision selects fast accumulation, which is too coarse for gradients.
                precision = (jax.lax.Precision.HIGHEST,) * 2 if rounding.backward else None
                return stock(a, b, precision=precision, preferred_element_type=rounding.result)
        a, rest = a.astype(rounding.half), () if rounding.fp8 else rest
        if platform == "cuda":
            return _on_cuda(stock, rounding, internals.is_partitioned(context), a, b, *rest)
        if platform == "cpu" and stock.primitive.name == "dot_general" and rounding.result != rounding.half:
            return _wide_dot_on_cpu(stock, rounding.result, a, b.astype(rounding.half))
        return stock(a, b.astype(rounding.half), *rest, preferred_element_type=rounding.result)

    return mlir.lower_fun(compute, multiple_results=False)(context, *args)


def _wide_dot_on_cpu(stock: Stock, result: np.dtype, a: Any, b: Any) -> jax.Array:
    """XLA's CPU runtime can mix types only in the standard axis order, so no transpose may be folded into the dot."""
    (summed_a, summed_b), (batch_a, batch_b) = dict(stock.params)["dimension_numbers"]
    batch, depth = tuple(range(len(batch_a))), len(summed_a)
    summed = tuple(range(a.ndim - depth, a.ndim)), tuple(range(len(batch), len(batch) + depth))
    a = jnp.moveaxis(a, (*batch_a, *summed_a), (*batch, *summed[0]))
    b = jnp.moveaxis(b, (*batch_b, *summed_b), (*batch, *summed[1]))
    fence = jax.lax.optimization_barrier
    return fence(stock(*fence((a, b)), dimension_numbers=(summed, (batch, batch)), preferred_element_type=result))


def _on_cuda(stock: Stock, rounding: Rounding, partitioned: bool, a: Any, b: Any, *rest: Any) -> jax.Array:
    half, result = rounding.half, rounding.result
    if stock.primitive.name == "conv_general_dilated":
        # cuDNN has no float32 result for half operands: XLA would run the whole convolution in float32.
        room = headroom(half) if result != half and not rounding.backward else 1.0
        return stock(a / room, b.astype(half)).astype(result) * room
    # XLA would merge dots that share an operand, and then copy their results and cotangents apart and together.
    # On a mesh the barrier would cost more, since each dot would gather that operand for itself.
    b = b.astype(half)
    if stock.primitive.name == "dot_general" and not partitioned and not dict(stock.params)["dimension_numbers"][1][0]:
        a, b = jax.lax.optimization_barrier((a, b))
    # Under tensor parallelism a float32 result would double the traffic between cards.
    emitted = half if rounding.accumulates and partitioned else result
    return stock(a, b, *rest, preferred_element_type=emitted).astype(result)
