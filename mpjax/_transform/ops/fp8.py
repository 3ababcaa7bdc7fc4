"""Matmuls on 8-bit operands. Each row of the first and each column of the second has its own scale."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint

from mpjax._transform.ir.primitives import count
from mpjax._transform.ops.rounding import Rounding, WrittenProduct
from mpjax._transform.ops.target import Target

FORWARD = np.dtype(jnp.float8_e4m3fn)
GRADIENT = np.dtype(jnp.float8_e5m2)

# Multiplications for each element of the operands and the result. Below this, scaling costs more than it gains.
MIN_RATIO = 650


def gains(eqn: Any) -> bool:
    """Whether cuBLASLt takes this product in FP8, and the faster matmul outweighs scaling its operands."""
    if eqn.primitive.name != "dot_general":
        return False
    contracted, (batch, _) = eqn.params["dimension_numbers"]
    depth = count(eqn.invars[0].aval.shape[axis] for axis in contracted[0])
    sides = [depth, *(count(atom.aval.shape) // max(depth, 1) for atom in eqn.invars)]
    return (
        not batch
        and all(side and side % 16 == 0 for side in sides)
        and sum(1 / side for side in sides) <= 1 / MIN_RATIO
    )


def scales_of(written: WrittenProduct, side: int, x: Any) -> jax.Array:
    """The scales of a forward product's first (0) or second (1) operand, along the axes that are not summed."""
    summed, _ = dict(written.params)["dimension_numbers"]
    return _scales(abs(x).astype(jnp.float32).max(summed[side]), FORWARD)


def dot(written: WrittenProduct, rounding: Rounding, target: Target, a: Any, b: Any, saved: Any = None) -> jax.Array:
    """The product of two half operands in 8 bits. In the backward pass the first is a cotangent.

    The second is then scaled as it was in the forward pass, which is along the axis that is now summed. Its scales
    move into the cotangent. So a padding row, whose cotangent is zero, sets no other row's scale in either pass.
    They are found again unless they were `saved`.
    """
    summed, _ = dict(written.params)["dimension_numbers"]
    if rounding.backward:
        others = [axis for axis in range(b.ndim) if axis not in summed[1]]
        b_scales = _scales(abs(b).astype(jnp.float32).max(others), FORWARD) if saved is None else saved
        b_scales = b_scales.transpose(np.argsort(np.argsort(summed[1])))
    else:
        a_scales, b_scales = scales_of(written, 0, a), scales_of(written, 1, b)
    if target.is_cuda and not rounding.backward:  # or XLA transposes the float32 weights, not their 8-bit copy
        b = with_layout_constraint(b, Layout(tuple(range(b.ndim))))
    last = tuple(range(-len(summed[0]), 0))
    a, b = (jnp.moveaxis(x, axes, last).astype(jnp.float32) for x, axes in zip((a, b), summed))
    if rounding.backward:
        # A weight's gradient has one scale. Taking the maximum in this order needs no pass of its own.
        rows = tuple(range(a.ndim - len(last)))
        largest = (abs(a).max(rows) * b_scales).max() if rounding.of_kernel else _by(abs(a), b_scales).max(last)
        a_scales = _scales(largest, GRADIENT)
        a, b = (_by(a, b_scales) * _spread(1 / a_scales, a)).astype(GRADIENT), _by(b, 1 / b_scales).astype(FORWARD)
    else:
        a, b = ((x * _spread(1 / scales, x)).astype(FORWARD) for x, scales in ((a, a_scales), (b, b_scales)))
    # Without the barrier XLA merges dots that share an operand, or takes the casts into a kernel that runs in half.
    a, b = jax.lax.optimization_barrier((a, b) if target.is_cuda else (a.astype(jnp.float32), b.astype(jnp.float32)))
    # Half loses nothing beside 8-bit operands, but devices must sum a weight's gradient in float32.
    emitted = jnp.float32 if rounding.of_kernel and target.partitioned else rounding.half
    total = written(
        a,
        b,
        dimension_numbers=(tuple(tuple(x.ndim + i for i in last) for x in (a, b)), ((), ())),
        # The default precision selects fast accumulation, which is too coarse for gradients.
        precision=(jax.lax.Precision.HIGHEST,) * 2 if rounding.backward else None,
        preferred_element_type=emitted if target.is_cuda else jnp.float32,
    )
    total = total.astype(emitted).astype(jnp.float32) * _spread(a_scales, total)
    return (total if rounding.backward else _by(total, b_scales)).astype(rounding.result)


def _by(x: jax.Array, scales: jax.Array) -> jax.Array:
    """`x` times scales for its last axes."""
    return x * jax.lax.broadcast_to_rank(scales, x.ndim)


def _spread(scales: jax.Array, x: jax.Array) -> jax.Array:
    """Scales for the first axes of `x`, ready to multiply it."""
    return jnp.expand_dims(scales, range(scales.ndim, x.ndim))


def _scales(largest: jax.Array, dtype: np.dtype) -> jax.Array:
    """Powers of two, by which scaling is exact. For infinity it is NaN, so that an overflow is not hidden."""
    least = largest / float(jnp.finfo(dtype).max)
    exponent = jax.lax.bitcast_convert_type(jnp.maximum(least, 2.0**-100), jnp.uint32) & 0x7F800000
    return 2 * jax.lax.bitcast_convert_type(exponent, jnp.float32) + 0 * least
