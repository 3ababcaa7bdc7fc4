"""Max pooling that remembers where each maximum was.

JAX's derivative keeps the whole input and scatters into zeros. This one keeps a byte for each result, and its
transpose is elementwise, so XLA fuses it. Values and gradients are the same, ties included.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mpjax._transform.ir.graph import Step
from mpjax._transform.ir.primitives import size
from mpjax._transform.ops.halves import half_cotangent
from mpjax._transform.rules.copies import is_convolved
from mpjax._transform.rules.epilogues import widening
from mpjax._transform.rules.rule import Context, Rule

_MAX_WINDOW = 9


def _match(context: Context, step: Step) -> Sequence[Step]:
    result, half = step.outvars[0], context.half
    applies = size(result) and context.is_inner_activation(result) and is_convolved(context.graph, result)
    pool = indexed_max_pool(step) if applies else None
    return widening(step, lambda x: half_cotangent(half, pool(half_cotangent(half, x)))) if pool else ()


MAX_POOL = Rule("max pool", "a max pool stores indices, and its cotangents in half", {"reduce_window_max"}, _match)


def indexed_max_pool(step: Step) -> Callable[[Any], jax.Array] | None:
    """The replacement for a `reduce_window_max` with a small window."""
    params, aval = step.params, step.invars[0].aval
    dilated = any(d != 1 for d in (*params["base_dilation"], *params["window_dilation"]))
    if dilated or math.prod(params["window_dimensions"]) > _MAX_WINDOW or any(aval.sharding.spec):
        return None
    padding = tuple((low, high, 0) for low, high in params["padding"])
    strides, shape = params["window_strides"], step.outvars[0].aval.shape
    windows = tuple(
        (start, tuple(s + (n - 1) * stride + 1 for s, n, stride in zip(start, shape, strides)), strides)
        for start in itertools.product(*map(range, params["window_dimensions"]))
    )
    return functools.partial(_pool, padding, windows)


def _candidates(padding: Any, windows: Any, x: jax.Array, fill: float) -> list[jax.Array]:
    padded = jax.lax.pad(x, jnp.asarray(fill, x.dtype), padding)
    return [jax.lax.slice(padded, *window) for window in windows]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _pool(padding: Any, windows: Any, x: jax.Array) -> jax.Array:
    return functools.reduce(jnp.maximum, _candidates(padding, windows, x, -jnp.inf))


@_pool.defjvp
def _pool_jvp(padding: Any, windows: Any, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    best, *others = _candidates(padding, windows, primals[0], -jnp.inf)
    index = jnp.zeros_like(best, jnp.uint8)
    for i, candidate in enumerate(others, start=1):
        # Not `maximum`, which would split a second derivative between equal candidates.
        wins = (candidate > best) | jnp.isnan(candidate)
        best, index = jnp.where(wins, candidate, best), jnp.where(wins, jnp.uint8(i), index)
    index = jax.lax.optimization_barrier(index)  # stored, not rebuilt
    terms = [jnp.where(index == i, t, 0) for i, t in enumerate(_candidates(padding, windows, tangents[0], 0))]
    return best, functools.reduce(jnp.add, terms)
