"""The forward and backward attention primitives: cuDNN where it can run, and the same arithmetic in XLA elsewhere.

Their operands are `q`, `k` and `v`; perhaps a `bias`, and `lengths`, the number of keys that each example has; and
for the backward pass `out`, its cotangent `pull`, and `normaliser`, each row's log-sum-exp. With `lengths`, that
pass may be told the number of `queries` in each example, after which all cotangents are zero and no results are read.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mpjax._transform.ir.formula import vary_alike
from mpjax._transform.ops.attention import cudnn
from mpjax._transform.ops.attention.layout import (
    by_query_blocks,
    floor,
    like_queries,
    over_keys,
    over_queries,
    row_dots,
    scores_of,
    summed_like,
)
from mpjax._transform.ops.define import define
from mpjax._transform.ops.kernel import Arrays
from mpjax._transform.ops.sharded import PerShard, per_shard
from mpjax._transform.ops.target import Target

_BLOCK = 256  # queries whose scores XLA holds at once


class Config(NamedTuple):
    """What is fixed about one call. With `window`, a query sees that many keys, up to its own."""

    scale: float
    causal: bool = False
    window: int | None = None
    bias_gradient: bool = False


def forward(config: Config, q: Any, **others: Any) -> Sequence[jax.Array]:
    """The output and the normaliser. Operands that are None are left out."""
    return _bind(_forward_p, config, {"q": q} | others)


def backward(config: Config, q: Any, **others: Any) -> Arrays:
    """The gradients of `q`, `k`, `v` and, if the config asks, `bias`."""
    return dict(zip(("q", "k", "v", "bias"), _bind(_backward_p, config, {"q": q} | others)))


def _bind(primitive: Any, config: Config, operands: Arrays) -> Sequence[jax.Array]:
    given = {name: x for name, x in operands.items() if x is not None}
    return primitive.bind(*vary_alike(*given.values()), config=config, names=tuple(given))


def band(config: Config, positions: Any, keys: int) -> jax.Array:
    """Which keys a causal kernel shows to the queries at `positions`, which are laid out like the scores."""
    behind = positions - along(-1, keys, positions.ndim)
    return (behind >= 0) & (behind < (config.window or keys))


def along(axis: int, length: int, rank: int) -> jax.Array:
    """The positions along one axis of the scores."""
    return jax.lax.broadcasted_iota(jnp.int32, [length if i == axis % rank else 1 for i in range(rank)], axis % rank)


def _scores(config: Config, q: Any, k: Any, masks: Arrays) -> jax.Array:
    scores = scores_of(q, k) * config.scale
    if "bias" in masks:
        scores += masks["bias"].astype(k.dtype).astype(jnp.float32)
    if "lengths" in masks:
        scores = jnp.where(along(-1, k.shape[-3], q.ndim) < masks["lengths"], scores, -jnp.inf)
    return jnp.where(band(config, masks["positions"], k.shape[-3]), scores, -jnp.inf) if config.causal else scores


def plain_forward(config: Config, q: Any, k: Any, v: Any, **masks: Any) -> list[jax.Array]:
    """`forward` in XLA. Like cuDNN it rounds the exponentials, and divides by their float32 sum last."""

    def block(q: Any, masks: Arrays) -> Any:
        scores = _scores(config, q, k, masks)
        top = jax.lax.stop_gradient(scores.max(-1, keepdims=True))
        exponentials = jnp.exp(scores - top)
        total = exponentials.sum(-1, keepdims=True)
        return (over_keys(exponentials, v) / like_queries(total)).astype(q.dtype), top + jnp.log(total), ()

    return list(by_query_blocks(block, _BLOCK, q, masks | {"positions": along(-2, q.shape[-4], q.ndim)})[:2])


def plain_backward(config: Config, q: Any, k: Any, v: Any, out: Any, pull: Any, **masks: Any) -> list[jax.Array]:
    """`backward` in XLA. Like cuDNN it takes each row's mean cotangent from the rounded output."""

    def block(rows: Any, masks: Arrays) -> Any:
        q, out, pull = rows
        weights = jnp.exp(_scores(config, q, k, masks) - masks["normaliser"])
        dscores = weights * (scores_of(pull, v) - row_dots(pull, out))
        dbias = [summed_like(dscores, masks["bias"])] if config.bias_gradient else []
        dscores *= config.scale
        return over_keys(dscores, k), dbias, (over_queries(dscores, q), over_queries(weights, pull))

    masks |= {"positions": along(-2, q.shape[-4], q.ndim)}
    dq, dbias, (dk, dv) = by_query_blocks(block, _BLOCK, (q, out, pull), masks)
    return [*(x.astype(q.dtype) for x in (dq, dk, dv)), *dbias]


def on_each_shard(kernel: Callable[..., Any], config: Config, types: Arrays) -> PerShard:
    """A forward or backward kernel that XLA may split by batch, by head and by query."""
    batch = [f"b{i}" for i in range(types["q"].ndim - 4)]
    q, k, rows = [*batch, "t", "k", "g", "h"], [*batch, "s", "k", "h"], [*batch, "k", "g", "t", "one_s"]
    labels = {"q": q, "k": k, "v": k, "out": q, "pull": q, "normaliser": rows}
    for name in types.keys() - labels.keys():
        labels[name] = [f"one_{x}" if dim == 1 else x for x, dim in zip([*rows[:-1], "s"], types[name].shape)]
    results = [q, k, k, *([labels["bias"]] if config.bias_gradient else [])] if "pull" in types else [q, rows]

    def on_shard(*args: Any, places: Any = ()) -> Any:
        operands = dict(zip(types, args))
        if "t" not in places or not config.causal:
            return kernel(config, **operands)
        # The kernel's own causal mask starts at the first query, so that of a later shard is written out.
        length, half = args[0].shape[-4], args[0].dtype
        visible = band(config, along(-2, length, args[0].ndim) + places["t"] * length, operands["k"].shape[-3])
        bias = jnp.where(visible, operands.get("bias", 0), floor(half)).astype(jnp.float32)
        return kernel(config._replace(causal=False, window=None), **operands | {"bias": bias})

    return per_shard(on_shard, [labels[name] for name in types], results, [*batch, "t", "k", "g"], {"t": "s"})


def _forward_types(q: Any, *_: Any, **__: Any) -> list[Any]:
    shape = (*q.shape[:-4], *q.shape[-3:-1], q.shape[-4], 1)
    return [q, q.update(shape=shape, dtype=jnp.dtype("float32"), sharding=q.sharding.update(spec=jax.P()))]


def _backward_types(*types: Any, config: Config, names: Sequence[str]) -> list[Any]:
    return [types[names.index(name)] for name in ("q", "k", "v", "bias")[: 3 + config.bias_gradient]]


def _define(name: str, types: Callable[..., Any], plain: Callable[..., Any], fused: Callable[..., Any]) -> Any:
    def backend(target: Target, *given: Any, config: Config, names: Sequence[str]) -> Any:
        def best(config: Config, **operands: Any) -> Any:  # a shard's shapes may not suit cuDNN
            return (fused if cudnn.can_run(target, config, operands["q"], operands["k"]) else plain)(config, **operands)

        operands = dict(zip(names, given))
        if target.partitioned and cudnn.can_run(target, config, operands["q"], operands["k"]):
            return on_each_shard(best, config, operands)
        return functools.partial(_by_name, best, config=config, names=names)

    return define(name, functools.partial(_by_name, plain), types, backend=backend, multiple_results=True)


def _by_name(fun: Callable[..., Any], *args: Any, config: Config, names: Sequence[str]) -> Any:
    return fun(config, **dict(zip(names, args)))


_forward_p = _define("fused_attention", _forward_types, plain_forward, cudnn.forward)
_backward_p = _define("fused_attention_backward", _backward_types, plain_backward, cudnn.backward)
