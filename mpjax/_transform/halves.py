"""Operations with a derivative of their own, mostly to hold a value or its cotangent in half precision.

Barriers stop XLA from undoing the casts.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def half_cotangent(half: Any, x: Any) -> jax.Array:
    """The identity, on values and on tangents, whose transpose rounds."""
    return _half_cotangent.bind(x, half=half)


def _transpose(cotangent: Any, _: Any, *, half: Any) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None]
    return [jax.lax.optimization_barrier(cotangent.astype(half)).astype(cotangent.dtype)]


_half_cotangent = Primitive("half_cotangent")
_half_cotangent.def_impl(lambda x, *, half: x)
_half_cotangent.def_abstract_eval(lambda x, *, half: x)
ad.primitive_jvps[_half_cotangent] = lambda xs, ts, *, half: (xs[0], half_cotangent(half, ts[0]))
ad.primitive_transposes[_half_cotangent] = _transpose
batching.defvectorized(_half_cotangent)
mlir.register_lowering(_half_cotangent, lambda _, x, *, half: [x])


def copies(half: Any, count: int, x: Any) -> list[jax.Array]:
    """One rounded copy for several products, chained so that each backward kernel adds to the last one's result."""
    chain = [x.astype(half)]
    while len(chain) < count:
        chain.append(half_cotangent(half, chain[-1]))
    return chain


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def biased(half: Any, x: jax.Array, bias: jax.Array) -> jax.Array:
    """A sum in the form that cuBLASLt adds before it rounds. The bias's gradient is still summed in float32."""
    return (x.astype(half).reshape(-1, bias.size) + bias.astype(half).reshape(1, -1)).reshape(x.shape)


@biased.defjvp
def _biased_jvp(half: Any, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return biased(half, *primals), (tangents[0] + tangents[1]).astype(half)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def relu(half: Any, x: jax.Array) -> jax.Array:
    """A ReLU whose derivative is read off its rounded result, so that nothing else need be stored."""
    return jax.lax.optimization_barrier(jnp.maximum(x, 0).astype(half))


@relu.defjvp
def _relu_jvp(half: Any, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    result = relu(half, *primals)
    return result, jnp.where(result > 0, half_cotangent(half, tangents[0]).astype(half), 0)


@jax.custom_jvp
def standardised(x: jax.Array, mean: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    """The end of a batch norm. Its transpose sums twice, not thrice, so XLA stores nothing large for the sums."""
    return (x - mean) * scale + bias


@standardised.defjvp
def _standardised_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x, mean, scale, _), (dx, dmean, dscale, dbias) = primals, tangents
    return standardised(*primals), dx * scale + (x - mean) * dscale + (dbias - dmean * scale)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def flipped(half: Any, axes: tuple[int, ...], kernel: jax.Array) -> jax.Array:
    """A kernel rounded before it is reversed: XLA knows a transposed convolution by the reversal next to it."""
    return jax.lax.rev(kernel.astype(half), axes).astype(kernel.dtype)


@flipped.defjvp
def _flipped_jvp(half: Any, axes: tuple[int, ...], primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return flipped(half, axes, *primals), jax.lax.rev(tangents[0], axes)


@jax.custom_jvp
def with_slope(x: jax.Array, value: jax.Array, slope: Any) -> jax.Array:
    """`value`, differentiated as `slope * x`."""
    return value


with_slope.defjvps(lambda tangent, _, x, value, slope: tangent * slope, None, None)
