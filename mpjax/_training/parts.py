"""Cutting a batch into micro-batches, and joining what they return."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mpjax._base.paths import is_floating
from mpjax._training.options import Options
from mpjax._trees.batches import check_batch_sizes


def split(batch: Any, parts: int) -> tuple[Callable[[Any], Any], int]:
    """Returns a function from a traced index to that part of the batch, and the rows in a part.

    Part `i` takes every `parts`-th row from row `i` on, so that on a sharded batch no row changes device.
    Scalars go to every part.
    """
    if parts == 1:
        return lambda _: batch, 0
    try:
        rows = check_batch_sizes(batch, shards=parts * max(map(_shards, jax.tree.leaves(batch)), default=1)) // parts
    except ValueError as error:
        error.add_note(f"train_step cuts each shard into accumulate={parts} parts. Later arguments are passed whole.")
        raise
    dealt = jax.tree.map(lambda x: x.reshape(rows, parts, *x.shape[1:]) if x.ndim else x, batch)
    return lambda i: jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, i, 1, False) if x.ndim else x, dealt), rows


def relative_weights(options: Options, part_at: Callable[[Any], Any]) -> tuple[jax.Array | None, Any]:
    """Each part's weight over the mean of all parts on all shards (`None` if equal), and whether they make sense."""
    if (weight := options.weight) is None:
        return None, True
    weights = lax.map(lambda i: jnp.asarray(weight(part_at(i)), jnp.float32), jnp.arange(options.parts))
    if weights.ndim != 1:
        raise ValueError(
            f"train_step: weight must give one number for a part, but gave shape {weights.shape[1:]}. Sum it."
        )
    mean = lax.pmean(jnp.where(weights >= 0, weights, jnp.nan).mean(), options.axes)
    usable = (mean > 0) & (mean < math.inf)
    return jnp.where(usable, weights / mean, 0), usable


def weighted(x: jax.Array, weight: jax.Array | None) -> jax.Array:
    """`x` times its weight. A part of weight zero adds nothing, though its own masked mean is 0 / 0."""
    return x if weight is None else jnp.where(weight > 0, x * weight, 0)


def join(stacked: Any, weights: jax.Array | None, rows: int, whole: Callable[[], Any]) -> Any:
    """Turns the parts' auxiliary outputs into what the whole batch would have given.

    Args:
        stacked: The outputs, with a leading axis of parts.
        weights: From `relative_weights`.
        rows: The rows in a part.
        whole: Gives the outputs' shapes for the whole batch, which tell a result per row from one that merely has
            that length. Called only if needed, since it traces the loss again.
    """

    def one(x: jax.Array, full: Any) -> jax.Array:
        parts = len(x)
        if x.shape[1:] != full.shape and x.shape[1:2] == (rows,) and full.shape == (rows * parts, *x.shape[2:]):
            return x.swapaxes(0, 1).reshape(full.shape)
        if x.shape[1:] != full.shape or jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return x
        if x.dtype == bool:
            return x.any(0)
        if jnp.issubdtype(x.dtype, jnp.integer):
            return x.sum(0)
        own = None if weights is None else (weights / jnp.maximum(weights.mean(), 1e-30)).reshape(-1, *[1] * full.ndim)
        return weighted(x, own).mean(0).astype(x.dtype)

    scalars = all(x.ndim == 1 for x in jax.tree.leaves(stacked))
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((), x.dtype), stacked) if scalars else whole()
    return jax.tree.map(one, stacked, shapes)


def shard_mean(x: Any, weight: jax.Array | None, axes: tuple[Any, ...]) -> Any:
    """The weighted mean of a floating `x` over the shards, summed in float32."""
    if not (axes and is_floating(x)):
        return x
    wide = weighted(x.astype(jnp.promote_types(x.dtype, jnp.float32)), weight)
    total = lax.pmean(wide, axes)
    return (total if weight is None else total / lax.pmean(weight, axes)).astype(x.dtype)


def _shards(x: jax.Array) -> int:
    """How many pieces explicit mesh axes cut the rows of `x` into."""
    sharding = jax.typeof(x).sharding
    return math.prod(sharding.mesh.shape[axis] for axis in jax.tree.leaves(sharding.spec[0] if x.ndim else None))
