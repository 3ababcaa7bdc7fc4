"""Attention that cuDNN cannot take, such as with dropout or a soft cap, written so that XLA moves few bytes.

Under a causal mask each block of queries meets only the keys that it can see. Weights are normalised after the
second dot, so the backward pass needs no sum over the scores.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mpjax._transform.ir.axes import Layout
from mpjax._transform.ir.formula import Formula, vary_alike
from mpjax._transform.ops import rows
from mpjax._transform.ops.halves import with_slope
from mpjax._transform.ops.product import rounded_einsum
from mpjax._transform.ops.rounding import headroom
from mpjax._transform.rules.attention.masks import Term, replay

# Shorter attention gains nothing from this form. More blocks would skip more, but each is compiled apart.
MIN_LENGTH = 256
_MAX_BLOCKS = 4


class Spec(NamedTuple):
    """What is fixed about one call.

    Attributes:
        formula: Computes the terms' operands.
        on_scores: What happens before the softmax.
        on_weights: What happens after it. Each term is linear in the weights.
        blocks: The ranges of queries, each with the range of keys that it can see.
    """

    formula: Formula
    on_scores: tuple[Term, ...]
    on_weights: tuple[Term, ...]
    blocks: tuple[tuple[range, range], ...]


def choose_blocks(queries: int, keys: int, causal: bool, window: int | None) -> tuple[tuple[range, range], ...]:
    """The ranges of queries and keys to compute."""
    if not causal:
        return ((range(queries), range(keys)),)
    step = max(MIN_LENGTH, -(-queries // (_MAX_BLOCKS * 64)) * 64)
    ranges = [range(start, min(start + step, queries)) for start in range(0, queries, step)]
    return tuple((block, range(max(block.start - (window or keys), 0) // 64 * 64, block.stop)) for block in ranges)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def attend(layouts: Sequence[Layout], spec: Spec, half: Any, *args: Any) -> list[jax.Array]:
    """Attention on queries, keys, values and the terms' inputs, in the program's own layouts."""
    q, k, v = vary_alike(*(layout(x).astype(jnp.float32) for layout, x in zip(layouts, args[:3])))
    q, k, v = jnp.moveaxis(q, -4, -2), jnp.moveaxis(k, -3, -2), jnp.moveaxis(v, -3, -2)
    inputs = spec.formula.arrange(args[3:])

    # What all keys share is scored apart, in float32, so that the rest can be stored in half. It is taken to be what
    # the first two share: one alone may be an outlier, and later ones would leak through a causal mask.
    first, second = jax.lax.stop_gradient((k[..., :1, :], k[..., 1:2, :]))
    centre = jnp.clip(first, jnp.minimum(second, 0), jnp.maximum(second, 0))
    offsets = jax.lax.stop_gradient(q * centre[..., None, :, :]).sum(-1, keepdims=True)

    def block(queries: range, keys: range) -> jax.Array:
        def part(x: Any, *ranges: range) -> jax.Array:
            for axis, taken in zip((-2, -1), ranges):
                x = x if x.shape[axis] == 1 else jax.lax.slice_in_dim(x, taken.start, taken.stop, axis=axis)
            return x

        given = {op: part(x, queries, keys) for op, x in inputs.items()}
        stored = _scores(half, part(q, queries), part(k, keys), centre)

        def finish(stored: Any) -> jax.Array:
            scores = stored.astype(jnp.float32) * headroom(half) + part(offsets, queries)
            return replay(spec.formula, spec.on_scores, given, scores)[0]

        # Behind a barrier this pass repeats the arithmetic, which XLA would otherwise store in float32.
        top, total = rows.softmax_statistics(jax.lax.stop_gradient(finish(jax.lax.optimization_barrier(stored))))
        exponentials = jnp.exp(finish(stored) - top)
        weights, _ = replay(spec.formula, spec.on_weights, given, exponentials)
        weights, values = vary_alike(weights.astype(half), part(v, keys).astype(half))
        weighted = rounded_einsum("...gts,...sh->...gth", weights, values, half, jnp.float32)
        return weighted / with_slope(exponentials.sum(-1, keepdims=True), total, 1.0)

    out = jnp.concatenate([block(*ranges) for ranges in spec.blocks], -2)
    return [layouts[3](jnp.moveaxis(out, -2, -4))]


def _dot(half: Any, q: jax.Array, k: jax.Array) -> jax.Array:
    return rounded_einsum("...gth,...sh->...gts", (q / headroom(half)).astype(half), k.astype(half), half, half)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _scores(half: Any, q: jax.Array, k: jax.Array, centre: jax.Array) -> jax.Array:
    """The scores against the keys less `centre`, with the derivative of the whole scores."""
    return _dot(half, q, k - centre)


@_scores.defjvp
def _scores_jvp(half: Any, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (q, k, _), (dq, dk, _) = primals, tangents
    return _scores(half, *primals), _dot(half, dq, k) + _dot(half, q, dk)
