"""Operations with a derivative of their own, mostly to hold a value or its cotangent in half precision.

Barriers stop XLA from undoing the casts.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from mpjax._base.dtypes import F32
from mpjax._transform.ops.define import define


def half_cotangent(half: Any, x: Any) -> jax.Array:
    """The identity, on values and on tangents, whose transpose rounds."""
    return _half_cotangent.bind(x, half=half)


_half_cotangent = define(
    "half_cotangent",
    None,
    lambda x, *, half: x,
    jvp=lambda xs, tangents, *, half: (xs[0], half_cotangent(half, tangents[0])),
    transpose=lambda ct, _, *, half: [jax.lax.optimization_barrier(ct.astype(half)).astype(ct.dtype)],
    batch=lambda xs, dims, *, half: (half_cotangent(half, xs[0]), dims[0]),
)


def widened(x: Any) -> jax.Array:
    """A cast from half to float32 that XLA can fuse, unlike one behind a barrier, but cannot see through."""
    return _widened.bind(x)


def _widen(x: Any) -> jax.Array:
    negated = jax.lax.bitcast_convert_type(x, jnp.uint16) ^ jnp.uint16(0x8000)
    return -jax.lax.bitcast_convert_type(negated, x.dtype).astype(F32)


_widened = define(
    "widened", _widen, lambda x: x.update(dtype=F32, weak_type=False), transpose=lambda ct, x: [ct.astype(x.aval.dtype)]
)
# One primitive of both terms, so that `vmap` spreads the float32 one before it is rounded.
_plus_wide = define(
    "plus_wide",
    lambda x, y: x + y.astype(x.dtype),
    lambda x, _: x.update(weak_type=False),
    transpose=lambda ct, *xs: [part if ad.is_undefined_primal(x) else None for part, x in zip((ct, widened(ct)), xs)],
)


def sum_of_tangents(half: Any, dx: Any, *terms: Any) -> jax.Array:
    """Their sum, in half. A smaller term's gradient is summed in float32, by the kernel that rounds the whole.

    With no term of the full size it is float32, since a `vmap` may yet spread it and its transpose then sums again.
    """
    given = [term for term in (dx, *terms) if not isinstance(term, SymbolicZero)]
    whole = [term.astype(half) for term in given if term.shape == dx.shape]
    small = [
        _spread(term.astype(F32), dx.aval if isinstance(dx, SymbolicZero) else jax.typeof(dx))
        for term in given
        if term.shape != dx.shape
    ]
    if not whole:
        return functools.reduce(jnp.add, small)
    return functools.reduce(_plus_wide.bind, small, functools.reduce(jnp.add, whole))


def plus_rounded(x: Any, term: Any) -> jax.Array:
    """A sum in the type of `x`. The gradient of a smaller `term` is summed in its own type."""
    return x + _spread(term, jax.typeof(x)).astype(x.dtype)


def _spread(x: Any, aval: Any) -> jax.Array:
    """`x` in the shape of `aval`, and on explicit mesh axes in its sharding."""
    return jnp.broadcast_to(x, aval.shape, out_sharding=aval.sharding if any(aval.sharding.spec) else None)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def relu(half: Any, x: jax.Array) -> jax.Array:
    """A ReLU whose derivative is read off its rounded result, so that nothing else need be stored."""
    return jax.lax.optimization_barrier(jax.nn.relu(x.astype(half)))


@relu.defjvp
def _relu_jvp(half: Any, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    result = relu.fun(half, *primals)
    return result, jnp.where(result > 0, tangents[0], 0).astype(half)


@jax.custom_jvp
def standardised(x: jax.Array, mean: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    """The end of a batch norm. Its transpose sums twice, not thrice, so XLA stores nothing large for the sums."""
    return (x - mean) * scale + bias


def _standardised_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    (x, mean, scale, _), (dx, dmean, dscale, dbias) = primals, tangents
    result = standardised(*primals)
    # A tangent that is known to be zero is left out, since zero times an infinite `x` would be NaN.
    has_x, has_mean, has_scale, has_bias = (not isinstance(tangent, SymbolicZero) for tangent in tangents)
    shift = [*([dbias] if has_bias else []), *([-dmean * scale] if has_mean else [])]
    terms = [*([dx * scale] if has_x else []), *([(x - mean) * dscale] if has_scale else [])]
    terms += [functools.reduce(jnp.add, shift)] if shift else []
    return result, _spread(functools.reduce(jnp.add, terms), jax.typeof(result))


standardised.defjvp(_standardised_jvp, symbolic_zeros=True)


def _shifted(axes: tuple[int, ...], x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`x` less the mean of a sixteenth of its values, which is within four deviations of the true mean; and that."""
    axis = max(axes[1:] or axes, key=lambda axis: x.shape[axis])  # not the batch, which may be sharded
    shift = jax.lax.slice_in_dim(x, 0, -(-x.shape[axis] // 16), axis=axis).mean(axes, keepdims=True)
    return x - shift, shift.squeeze(axes)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def shifted_sum(axes: tuple[int, ...], x: jax.Array) -> jax.Array:
    """The sum of `x` over `axes`, from the pass that `squared_deviations` makes."""
    shifted, shift = _shifted(axes, x)
    return jnp.where(jnp.isfinite(shift), shifted.sum(axes), 0) + shift * (x.size // shift.size)


shifted_sum.defjvp(lambda axes, primals, tangents: (shifted_sum(axes, *primals), tangents[0].sum(axes)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def squared_deviations(axes: tuple[int, ...], x: jax.Array) -> jax.Array:
    """The sum of `(x - mean)**2` over `axes`, from one pass over `x`. The subtraction loses at most four bits."""
    shifted, _ = _shifted(axes, x)
    total = shifted.sum(axes)
    return jnp.maximum(jnp.square(shifted).sum(axes) - total * (total / (x.size // total.size)), 0)


@squared_deviations.defjvp
def _squared_deviations_jvp(axes: tuple[int, ...], primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """The mean's tangent is left out, since it is multiplied by the sum of the deviations, which is zero."""
    (x,), (dx,) = primals, tangents
    total = shifted_sum(axes, x)
    mean = jnp.expand_dims(total / (x.size // total.size), axes)
    return squared_deviations(axes, x), 2 * ((x - mean) * dx).sum(axes)


def differentiated_as(x: Any, value: Any) -> jax.Array:
    """`value`, with the tangent of `x`. JAX would drop a `custom_jvp` from a scan before its second derivative."""
    return _differentiated_as.bind(jax.lax.stop_gradient(value), x)


def _differentiated_as_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    result = _differentiated_as.bind(*primals)
    is_zero = isinstance(tangents[1], ad.Zero)
    return result, ad.Zero(jax.typeof(result).to_tangent_aval()) if is_zero else tangents[1].astype(result.dtype)


_differentiated_as = define("differentiated_as", None, lambda value, _: value, jvp=_differentiated_as_jvp)
