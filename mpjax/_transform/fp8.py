"""Matmuls on 8-bit operands, each scaled by its own largest magnitude."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mpjax._transform.cards import has_capability
from mpjax._transform.primitives import count

FORWARD = np.dtype(jnp.float8_e4m3fn)
GRADIENT = np.dtype(jnp.float8_e5m2)


def is_available(cuda: bool) -> bool:
    """Cards from Ada on have FP8 tensor cores. Other platforms compute the same roundings slowly."""
    return not cuda or has_capability(8, 9)


def gains(eqn: Any) -> bool:
    """Whether cuBLASLt takes this product in FP8, and the faster matmul outweighs scaling its operands."""
    if eqn.primitive.name != "dot_general":
        return False
    contracted, (batch, _) = eqn.params["dimension_numbers"]
    depth = count(eqn.invars[0].aval.shape[axis] for axis in contracted[0])
    sides = [depth, *(count(atom.aval.shape) // max(depth, 1) for atom in eqn.invars)]
    return not batch and all(side % 16 == 0 and side >= 512 for side in sides)


def magnitude(x: Any) -> jax.Array:
    """The largest magnitude in `x`."""
    return jnp.max(jnp.abs(jax.lax.stop_gradient(x))).astype(jnp.float32)


def matmul(stock: Any, a: Any, b: Any, magnitudes: Sequence[Any], rounding: Any) -> jax.Array:
    """Writes `dot(a8, b8) * scalar`, the form that XLA turns into one cuBLASLt call."""
    operands, scale = [], jnp.float32(1)
    for x, dtype, largest, measured in zip((a, b), rounding.fp8, magnitudes, rounding.measured):
        x = x.astype(rounding.half)
        limit = float(jnp.finfo(dtype).max)
        step = jnp.maximum((largest if measured else magnitude(x)) / limit, 2.0**-60)
        operands.append(jnp.clip(x.astype(jnp.float32) * (1 / step), -limit, limit).astype(dtype))
        scale = scale * step
    # The default precision selects fast accumulation, which is too coarse for gradients.
    precision = (jax.lax.Precision.HIGHEST,) * 2 if rounding.backward else None
    return (stock(*operands, precision=precision, preferred_element_type=np.dtype("float32")) * scale).astype(
        rounding.result
    )
