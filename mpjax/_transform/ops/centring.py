"""Finds what many vectors share, so that it can be kept in float32 while only the rest is rounded."""

from typing import Any

import jax
import jax.numpy as jnp

_CLASSES_SAMPLED = 256
# Classes that centring does not shrink to this share of their size are rounded just as plain casts round them.
_WORTHWHILE = 0.95


def if_harmless(centre: Any, vectors: Any, half: Any, among: int, along: int) -> jax.Array:
    """`centre` rounded to `half`; or zero, if subtracting it would more than double one of `vectors` that is not zero.

    They are counted by the axis `among`, and extend `along` another.
    """
    info = jnp.finfo(half)
    centre, size = jax.lax.reduce_precision(centre, info.nexp, info.nmant), abs(vectors).sum(along, keepdims=True)
    harms = (size > 0) & (abs(vectors - centre).sum(along, keepdims=True) > 2 * size)
    return jnp.where(harms.any(among, keepdims=True) | ~jnp.isfinite(centre), 0, centre)


def centred_classes(hidden: Any, matrix: Any, matrix_axis: int, half: Any) -> tuple[jax.Array, jax.Array]:
    """An output matrix less what its classes share, and the logit that this shared part gives to each row.

    On pretrained models it is most of every logit. `hidden` is contracted on its last axis.
    """
    among = 1 - matrix_axis
    stride = -(-matrix.shape[among] // _CLASSES_SAMPLED)
    sample = jax.lax.slice_in_dim(jax.lax.stop_gradient(matrix), 0, None, stride, among)
    centre = if_harmless(sample.mean(among, keepdims=True), sample, half, among, matrix_axis)
    centre = jnp.where(abs(sample - centre).sum() < _WORTHWHILE * abs(sample).sum(), centre, 0)
    return matrix - centre, (hidden * jax.lax.broadcast_to_rank(centre.ravel(), hidden.ndim)).sum(-1, keepdims=True)
