"""Matmuls on 8-bit operands, each scaled by its own largest magnitude."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mpjax._transform.ir.primitives import count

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


def magnitude(x: Any) -> jax.Array:
    """The largest magnitude in `x`."""
    return jnp.max(jnp.abs(jax.lax.stop_gradient(x))).astype(jnp.float32)


def rounded(a: Any, b: Any, magnitudes: Sequence[Any], rounding: Any) -> list[jax.Array]:
    """Each operand as an 8-bit array times a scalar. XLA turns a dot of two such into one cuBLASLt call."""
    operands, steps = [], []
    for x, dtype, largest, measured in zip((a, b), rounding.fp8, magnitudes, rounding.measured):
        limit = float(jnp.finfo(dtype).max)
        steps.append(_power_of_two((largest if measured else magnitude(x)) / limit))
        # Out of range, e4m3 is NaN. A value that was rebuilt for the backward pass may be a little over its maximum.
        operands.append(jnp.clip(x.astype(jnp.float32) * (1 / steps[-1]), -limit, limit).astype(dtype))
    # Without the barrier XLA merges dots that share an operand, and the merged one silently runs in half.
    steps = jax.lax.optimization_barrier([step.astype(rounding.half) for step in steps])
    return [x.astype(rounding.half) * step for x, step in zip(operands, steps)]


def _power_of_two(x: jax.Array) -> jax.Array:
    """The next power of two, by which scaling is exact. For infinity it is NaN, so that an overflow is not hidden."""
    exponent = jax.lax.bitcast_convert_type(jnp.maximum(x, 2.0**-100), jnp.uint32) & 0x7F800000
    return 2 * jax.lax.bitcast_convert_type(exponent, jnp.float32) + 0 * x
