"""Operations along the last axis, of classes or keys, in forms that XLA runs in few passes.

The reductions take the number of `classes`. A row may be longer, with copies of its last class for alignment. They
also take each operand twice: `x` to differentiate, and `again` to compute from. XLA would otherwise store costly
work that both passes share, such as a soft cap, in float32.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from mpjax._transform.ops.define import define
from mpjax._transform.ops.halves import half_cotangent


def softmax_statistics(x: jax.Array) -> tuple[jax.Array, ...]:
    """The maximum, and the sum of the exponentials relative to it, which XLA computes once for all callers."""
    return tuple(_statistics.bind(x))


def _in_two_passes(x: jax.Array) -> list[jax.Array]:
    top = x.max(-1, keepdims=True)
    return [top, jnp.where(x == top, 1, jnp.exp(x - top)).sum(-1, keepdims=True)]


def _in_one_pass(x: jax.Array) -> list[jax.Array]:
    def merge(a: Any, b: Any) -> tuple[jax.Array, jax.Array]:
        shrink = jnp.where(a[0] == b[0], 1.0, jnp.exp(-abs(a[0] - b[0])))
        return jnp.maximum(a[0], b[0]), jnp.where(a[0] > b[0], a[1] + b[1] * shrink, a[1] * shrink + b[1])

    start = jnp.float32(-jnp.inf), jnp.float32(0)
    top, total = jax.lax.reduce((x, jnp.ones_like(x)), start, merge, (x.ndim - 1,))
    return [top[..., None], total[..., None]]


_statistics = define(
    "softmax_statistics",
    _in_two_passes,
    lambda x: [x.update(shape=(*x.shape[:-1], 1))] * 2,
    # XLA can sum or maximise along a sharded axis, but gathers the parts for any other reduction.
    backend=lambda target, _: None if target.partitioned else _in_one_pass,
    multiple_results=True,
)


def _only(classes: int, fill: Any, x: Any) -> jax.Array:
    """`x` with a value for each class, and `fill` for the copies."""
    if x.shape[-1] <= classes:
        return jnp.broadcast_to(x, (*x.shape[:-1], classes))
    return jnp.where(_is_class(classes, x), x, jnp.asarray(fill, x.dtype))


def _is_class(classes: int, x: Any) -> jax.Array:
    """XLA folds the zero away. Without it, JAX would hoist this mask out of a loop, at the size of the logits."""
    return _counting(x) < classes + 0 * jax.lax.stop_gradient(x[..., :1]).astype(jnp.int32)


def _counting(x: Any) -> jax.Array:
    return jax.lax.broadcast_to_rank(jnp.arange(x.shape[-1]), x.ndim)


def reduce(primitive: Any, params: Any, classes: int, again: Any, x: Any) -> jax.Array:
    """Any reduction over the classes."""

    def plain(x: Any) -> jax.Array:
        fill = {"reduce_sum": 0, "reduce_max": -jnp.inf, "reduce_min": jnp.inf}.get(primitive.name)
        if x.shape[-1] == 1 or fill == 0 or (fill and jnp.issubdtype(x.dtype, jnp.floating)):
            x = _only(classes, fill, x)
        return primitive.bind(x, **(dict(params) | {"axes": (x.ndim - 1,)}))[..., None]

    if primitive.name == "reduce_max" and x.dtype == jnp.float32:
        top, total = softmax_statistics(_only(classes, -jnp.inf, again))
        # If the sum went unread, XLA would make this a reduction of its own, and store what the two share.
        return _differentiated_as(plain, x, jnp.where(total > 0, top, jnp.nan))
    value = plain(again)
    return _differentiated_as(plain, x, value) if jnp.issubdtype(value.dtype, jnp.floating) else value


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiated_as(fun: Any, x: Any, value: Any) -> jax.Array:
    return value


@_differentiated_as.defjvp
def _differentiated_as_jvp(fun: Any, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _differentiated_as(fun, *primals), jax.jvp(fun, primals[:1], tangents[:1])[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def sum_of_exponentials(classes: int, again: Any, x: Any, shift: Any) -> jax.Array:
    """`exp(x - shift).sum(-1)` for one shift a row, in the pass that finds the maximum."""
    top, total = softmax_statistics(_only(classes, -jnp.inf, again))
    return jnp.where(top == -jnp.inf, 0, total) * jnp.exp(top - shift)


@sum_of_exponentials.defjvp
def _sum_of_exponentials_jvp(classes: int, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (_, x, shift), total = primals, sum_of_exponentials(classes, *primals)
    return total, (_only(classes, 0, jnp.exp(x - shift)) * tangents[1]).sum(-1, keepdims=True) - total * tangents[2]


def pick(classes: int, fill: Any, clips: bool, again: Any, x: Any, label: Any) -> jax.Array:
    """One class of each row. A label out of range gives `fill`, or if that is None the nearest class.

    As in JAX, that class gets the gradient only if the gather `clips`.
    """
    label = jnp.broadcast_to(label.astype(jnp.int32), (*x.shape[:-1], 1))
    within = jnp.clip(label, 0, classes - 1)
    again, x = (_only(classes, 0, y) if y.shape[-1] == 1 else y for y in (again, x))
    picked = jnp.take_along_axis(again, within, -1, mode="promise_in_bounds")
    picked = _picked(x, within if clips else jnp.where(label == within, label, -1), picked)
    return picked if fill is None else jnp.where(label == within, picked, jnp.asarray(fill, picked.dtype))


@jax.custom_jvp
def _picked(x: Any, label: Any, value: Any) -> jax.Array:
    return value


@_picked.defjvp
def _picked_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """A masked sum transposes to a select that fuses with the softmax's gradient; a gather, to a scatter."""
    x, label, _ = primals
    return _picked(*primals), jnp.where(_counting(x) == label, tangents[0], 0).sum(-1, keepdims=True)


REDUCTIONS = (reduce, sum_of_exponentials, pick)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def add_bias(half: Any, x: jax.Array, bias: jax.Array) -> jax.Array:
    """A sum whose bias takes its gradient from the rounded cotangent, which is written to memory anyway."""
    return x + bias


@add_bias.defjvp
def _add_bias_jvp(half: Any, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return add_bias(half, *primals), tangents[0] + half_cotangent(half, jnp.broadcast_to(tangents[1], primals[0].shape))
