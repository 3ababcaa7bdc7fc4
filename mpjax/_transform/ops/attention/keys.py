"""Prepares keys and values for rounding: what they share is taken out, and what is hidden is made harmless."""

from typing import Any

import jax
import jax.numpy as jnp

from mpjax._transform.ir.formula import vary_alike
from mpjax._transform.ops.attention.layout import floor
from mpjax._transform.ops.centring import if_harmless
from mpjax._transform.ops.define import define
from mpjax._transform.ops.halves import differentiated_as

_SAMPLES = 16
# The centre is the mean of two keys, but at most this many times the smaller, in case the other is an outlier.
_NEAR = 1.25
# They share something if, by weight, their signs agree this many times as often as not.
_AGREEMENT = 3.0


def centre_of(x: Any, seen: Any, half: Any, *, every: bool = False, alike: bool = False) -> jax.Array:
    """What the keys or values share. Left in, it costs them their digits, and the queries' gradient far more.

    It is what the first two that are `seen` have in common: one alone may be an outlier, and later ones must not
    reach earlier rows under a causal mask. It is zero if they have little in common, or if it would make a sample of
    the others, or with `every` any of them, more than twice as large. If all rows see the keys `alike`, the sample
    gives a closer one.
    """
    x, keys = jax.lax.stop_gradient(x), x.shape[-3]
    if seen is None:
        leading, sample = x, x[..., :: -(-keys // _SAMPLES), :, :]
    else:
        counts = jnp.cumsum(seen, -3)
        total = counts[..., -1:, :, :]
        steps = jax.lax.broadcast_to_rank(jax.lax.iota(jnp.int32, _SAMPLES + 2)[:, None, None] - 1, x.ndim)
        ranks = jnp.minimum(jnp.maximum(steps * total // _SAMPLES, jnp.minimum(steps + 2, 2)), total)
        places = (counts[..., None, :, :, :] < ranks[..., None, :, :]).sum(-3)
        leading = sample = jnp.where(total > 0, jnp.take_along_axis(x, places, -3, mode="clip"), 0)
    first, second = leading[..., :1, :, :], leading[..., 1:2, :, :]
    size = jnp.fmin(abs(first + second) / 2, _NEAR * jnp.fmin(abs(first), abs(second)))
    agrees, weight = jnp.sign(first) == jnp.sign(second), jnp.fmin(abs(first), abs(second)) ** 2
    centre = jnp.where(agrees, jnp.sign(first) * size, 0)
    # Two unrelated keys agree in half their signs. Such a centre would be far larger than an average of many keys.
    is_shared = jnp.where(agrees, weight, -_AGREEMENT * weight).sum(-1, keepdims=True) > 0
    if alike:  # by these weights an outlier counts for little
        sizes = abs(sample).sum(-1, keepdims=True)
        weights = jnp.where(sizes > 0, sizes**-2, 0)
        centre = (weights * sample).sum(-3, keepdims=True) / weights.sum(-3, keepdims=True)
    centre = jnp.where(is_shared, centre, 0)
    others = (x if seen is None else jnp.where(seen, x, 0)) if every else sample
    return if_harmless(centre, others, half, -3, -1)


def without_junk(x: Any, counts: Any, limit: float, half: Any) -> jax.Array:
    """`x` with zeros for NaN and for what is beyond `limit`, in the rows for which `counts` does not hold.

    Its derivative is that of `x`, as in float32, so the backward pass needs no record of what was replaced. Not in
    float16, where the junk's tangent would overflow as the junk does.
    """
    cleaned = jnp.where(counts | (abs(x) < limit), x, 0)
    return cleaned if half == jnp.float16 else differentiated_as(x, cleaned)


def junk_limit(half: Any) -> float:
    """The largest element of a hidden key, or of a fully masked query, whose score a bias still hides."""
    return -floor(half) / 2**9


def hideable(k: Any, q: Any, scale: float, half: Any) -> jax.Array:
    """Keys that some queries see and others do not, made small enough for a bias to hide them. NaN becomes zero.

    An element is cut only if, with the smallest query, it could give a score of many thousands.
    """
    sizes = abs(jax.lax.stop_gradient(q)).sum(-1)
    smallest = jnp.where(sizes > 0, sizes, jnp.inf).min((-3, -1))[..., None, :, None]
    limit = -floor(half) / (8 * scale) / jnp.where(smallest < jnp.inf, smallest, 0)
    return jnp.where(abs(k) <= limit, k, jnp.where(jnp.isnan(k), 0, jnp.sign(k) * limit))


def permuted(x: Any, order: Any, inverse: Any) -> jax.Array:
    """The keys or values in another order. Its transpose is a gather too, where JAX's would be a scatter."""
    return _permuted_p.bind(*vary_alike(x, order, inverse))


_permuted_p = define(
    "permuted",
    lambda x, order, _: jnp.take_along_axis(x, order, -3, mode="promise_in_bounds"),
    lambda x, *_: x,
    jvp=lambda primals, tangents: (permuted(*primals), permuted(tangents[0], *primals[1:])),
    transpose=lambda cotangent, _, order, inverse: [permuted(cotangent, inverse, order), None, None],
)
