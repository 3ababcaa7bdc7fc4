"""Operations along the last axis, of classes or keys, in forms that XLA runs in few passes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir

from mpjax._base.internals import define_batching, is_partitioned
from mpjax._transform.ops.halves import half_cotangent


def reduce(primitive: Any, params: Any, classes: int, x: jax.Array) -> jax.Array:
    """A reduction over the classes."""
    x = jnp.broadcast_to(x, (*x.shape[:-1], classes))
    if primitive.name == "reduce_max" and x.dtype == jnp.float32:
        return _largest(x)
    return primitive.bind(x, **(dict(params) | {"axes": (x.ndim - 1,)}))[..., None]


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


def _lower(context: Any, x: Any) -> Any:
    # XLA can sum or maximise along a sharded axis, but gathers the parts for any other reduction.
    return mlir.lower_fun(_in_two_passes if is_partitioned(context) else _in_one_pass)(context, x)


_statistics = Primitive("softmax_statistics")
_statistics.multiple_results = True
_statistics.def_impl(_in_two_passes)
_statistics.def_abstract_eval(lambda x: [x.update(shape=(*x.shape[:-1], 1))] * 2)
define_batching(_statistics, lambda xs, dims: (_statistics.bind(jnp.moveaxis(xs[0], dims[0], 0)), [0, 0]))
mlir.register_lowering(_statistics, _lower)


@jax.custom_jvp
def _largest(x: jax.Array) -> jax.Array:
    return softmax_statistics(x)[0]


@_largest.defjvp
def _largest_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _largest(*primals), jax.jvp(lambda x: x.max(-1, keepdims=True), primals, tangents)[1]


def sum_of_exponentials(classes: int, x: jax.Array, shift: jax.Array) -> jax.Array:
    """`exp(x - shift).sum(-1)` for one shift a row, in the pass that finds the maximum."""
    return _sum_of_exponentials(jnp.broadcast_to(x, (*x.shape[:-1], classes)), shift)


@jax.custom_jvp
def _sum_of_exponentials(x: jax.Array, shift: jax.Array) -> jax.Array:
    top, total = softmax_statistics(x)
    return total * jnp.exp(top - shift)


@_sum_of_exponentials.defjvp
def _sum_of_exponentials_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x, shift), total = primals, _sum_of_exponentials(*primals)
    return total, (jnp.exp(x - shift) * tangents[0]).sum(-1, keepdims=True) - total * tangents[1]


def pick(classes: int, fill: Any, x: jax.Array, label: jax.Array) -> jax.Array:
    """One class of each row. A label out of range gives `fill`, or if that is None the nearest class."""
    label = jnp.broadcast_to(label.astype(jnp.int32), (*x.shape[:-1], 1))
    within = jnp.clip(label, 0, classes - 1)
    picked = _take(jnp.broadcast_to(x, (*x.shape[:-1], classes)), within)
    return picked if fill is None else jnp.where(label == within, picked, fill)


@jax.custom_jvp
def _take(x: jax.Array, label: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, label, -1, mode="promise_in_bounds")


@_take.defjvp
def _take_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """A masked sum transposes to a select that fuses with the softmax's gradient; a gather, to a scatter."""
    x, label = primals
    is_label = jax.lax.broadcast_to_rank(jnp.arange(x.shape[-1]), x.ndim) == label
    return _take(x, label), jnp.where(is_label, tangents[0], 0).sum(-1, keepdims=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def add_bias(half: Any, x: jax.Array, bias: jax.Array) -> jax.Array:
    """A sum whose bias takes its gradient from the rounded cotangent, which is written to memory anyway."""
    return x + bias


@add_bias.defjvp
def _add_bias_jvp(half: Any, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return add_bias(half, *primals), tangents[0] + half_cotangent(half, jnp.broadcast_to(tangents[1], primals[0].shape))
