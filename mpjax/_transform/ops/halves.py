"""Operations with a derivative of their own, mostly to hold a value or its cotangent in half precision.

Barriers stop XLA from undoing the casts.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from mpjax._base.dtypes import F32
from mpjax._base.internals import batched_in_front, define_batching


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


def widened(x: Any) -> jax.Array:
    """A cast from half to float32 that XLA can fuse, unlike one behind a barrier, but cannot see through."""
    return _widened.bind(x)


def _widen(x: Any) -> jax.Array:
    negated = jax.lax.bitcast_convert_type(x, jnp.uint16) ^ jnp.uint16(0x8000)
    return -jax.lax.bitcast_convert_type(negated, x.dtype).astype(jnp.float32)


def sum_of_tangents(half: Any, dx: Any, *terms: Any) -> jax.Array:
    """Their sum, in half. A smaller term's gradient is summed in float32, by the kernel that rounds the whole."""
    total = dx.astype(half)
    for term in terms:
        is_whole = term.shape == dx.shape
        total = total + term.astype(half) if is_whole else _plus_wide.bind(*jnp.broadcast_arrays(total, term))
    return total


def _linear(name: str, fun: Callable[..., Any], dtype: Any, transpose: Callable[..., Any]) -> Primitive:
    """An elementwise linear primitive whose result has `dtype`, or if that is None its first operand's."""
    primitive = Primitive(name)
    primitive.def_impl(fun)
    primitive.def_abstract_eval(lambda x, *_: x.update(dtype=dtype or x.dtype, weak_type=False))
    ad.deflinear2(primitive, lambda ct, *xs: [None] * len(xs) if isinstance(ct, ad.Zero) else transpose(ct, *xs))
    define_batching(primitive, lambda args, dims: (primitive.bind(*batched_in_front(args, dims)), 0))
    mlir.register_lowering(primitive, mlir.lower_fun(fun, multiple_results=False))
    return primitive


_widened = _linear("widened", _widen, F32, lambda ct, x: [ct.astype(x.aval.dtype)])
# One primitive of both terms, so that `vmap` spreads the float32 one before it is rounded.
_plus_wide = _linear("plus_wide", lambda x, y: x + y.astype(x.dtype), None, lambda ct, *_: [ct, widened(ct)])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def plus_bias(half: Any, x: jax.Array, bias: jax.Array) -> jax.Array:
    """A float32 sum with a half cotangent."""
    return x + bias


@plus_bias.defjvp
def _plus_bias_jvp(half: Any, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return plus_bias(half, *primals), sum_of_tangents(half, *tangents).astype(jnp.float32)


def copies(half: Any, count: int, x: Any) -> list[jax.Array]:
    """One rounded copy for several products, chained so that each backward kernel adds to the last one's result."""
    chain = [x.astype(half)]
    while len(chain) < count:
        chain.append(half_cotangent(half, chain[-1]))
    return chain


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


@jax.custom_jvp
def with_slope(x: jax.Array, value: jax.Array, slope: Any) -> jax.Array:
    """`value`, differentiated as `slope * x`."""
    return value


with_slope.defjvps(lambda tangent, _, x, value, slope: tangent * slope, None, None)
