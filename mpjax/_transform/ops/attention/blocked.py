"""Attention that cuDNN cannot take, such as with a soft cap or a dropout mask for each head, in XLA.

The program's own terms are replayed on a block of scores at a time. Under a causal mask each block of queries meets
only the keys that it can see. Nothing of the scores' size is kept: the backward pass computes them again.

The operands are `q`, `k` and `v`, the formula's inputs under their ops' numbers as strings, and perhaps `offset`, which
is added to each row's scores first, and a `sink`.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from mpjax._transform.ir.formula import Formula
from mpjax._transform.ops import rows
from mpjax._transform.ops.attention.layout import (
    like_queries,
    over_keys,
    over_queries,
    row_dots,
    scores_of,
    summed_like,
)
from mpjax._transform.ops.attention.terms import Term, replay
from mpjax._transform.ops.kernel import Arrays, pick

Block = tuple[range, range]

# Shorter blocks leave the card idle. More of them would skip more, but each is compiled apart.
_MIN_QUERIES = 256
_MAX_BLOCKS = 4


def choose_blocks(queries: int, keys: int, causal: bool, window: int | None) -> tuple[Block, ...]:
    """The ranges of queries, each with the range of keys that it can see."""
    step = max(_MIN_QUERIES * (1 if causal else 4), -(-queries // (_MAX_BLOCKS * 64)) * 64)
    ranges = [range(start, min(start + step, queries)) for start in range(0, queries, step)]
    if not causal:
        return tuple((block, range(keys)) for block in ranges)
    return tuple((block, range(max(block.start - (window or keys), 0) // 64 * 64, block.stop)) for block in ranges)


@dataclasses.dataclass(frozen=True)
class BlockedAttention:
    """A `kernel.Kernel` whose one result is `out`.

    Attributes:
        formula: Computes the terms' operands.
        on_scores: What happens before the softmax.
        on_weights: What happens after it. Each term is linear in the weights.
        blocks: What to compute.
        fill: The score of every key that the blocks skip, if those can have any weight.
    """

    formula: Formula
    on_scores: tuple[Term, ...]
    on_weights: tuple[Term, ...]
    blocks: tuple[Block, ...]
    fill: float | None = None

    def reference(self, operands: Arrays) -> Arrays:
        """The output, from all the scores at once."""
        scores = self._finished(operands, scores_of(operands["q"], operands["k"]))
        sink = [jnp.broadcast_to(operands["sink"], scores[..., :1].shape)] if "sink" in operands else []
        weights = jax.nn.softmax(jnp.concatenate([scores, *sink], -1))[..., : scores.shape[-1]]
        return {"out": over_keys(self._weighted(operands, weights), operands["v"], operands["v"].dtype)}

    def forward(self, wanted: tuple[str, ...], operands: Arrays) -> tuple[Arrays, Any]:
        """The output, and each row's largest score and sum of exponentials."""
        found, half = [], operands["q"].dtype
        for block in self.blocks:
            part = _part(operands, block)
            stored = scores_of(part["q"], part["k"], half)
            # Behind a barrier this pass repeats the arithmetic, which XLA would otherwise store in float32.
            top, total = rows.softmax_statistics(self._finished(part, jax.lax.optimization_barrier(stored)))
            skipped = operands["k"].shape[-3] - len(block[1]) if self.fill is not None else 0
            without_value: list[Any] = [(part["sink"], 1)] if "sink" in part else []
            for score, count in without_value + [(self.fill, skipped)] * bool(skipped):
                higher = jnp.maximum(top, score)
                top, total = higher, total * jnp.exp(top - higher) + count * jnp.exp(score - higher)
            out = over_keys(self._weighted(part, jnp.exp(self._finished(part, stored) - top) / total), part["v"], half)
            if skipped and self.fill is not None:
                values = _sum_outside(operands["v"], block[1])[..., None, :]
                out = (out.astype(jnp.float32) + like_queries(jnp.exp(self.fill - top) / total) * values).astype(half)
            found.append((out, top, total))
        out, top, total = (jnp.concatenate(x, axis) for x, axis in zip(zip(*found), (-4, -2, -2)))
        return {"out": out}, {"top": top, "total": total}

    def backward(self, wanted: tuple[str, ...], operands: Arrays, results: Arrays, saved: Any, pulls: Arrays) -> Arrays:
        """The gradients."""
        rows_of = saved | {"pull": pulls["out"], "mean": row_dots(pulls["out"], results["out"])}
        others, pieces = [name for name in wanted if name not in ("q", "k", "v")], []
        for block in self.blocks:
            part = _part(operands | rows_of, block)
            found = self._block_gradients(part, others)
            pieces.append({name: _spread(name, x, operands[name], block) for name, x in found.items()})
            if self.fill is not None and len(block[1]) < operands["k"].shape[-3]:
                share = like_queries(jnp.exp(self.fill - part["top"]) / part["total"])
                each = (share * part["pull"].astype(jnp.float32)).sum((-4, -2))[..., None, :, :]
                pieces[-1]["v"] += jnp.where(_outside(operands["v"], block[1]), each, 0)
        return {name: functools.reduce(jnp.add, (piece[name] for piece in pieces)) for name in wanted}

    def _block_gradients(self, part: Arrays, others: list[str]) -> Arrays:
        half = part["q"].dtype

        def weights_of(stored: Any, changed: Arrays) -> tuple[jax.Array, jax.Array]:
            given = part | changed
            weights = jnp.exp(self._finished(given, stored) - part["top"]) / part["total"]
            return self._weighted(given, weights), weights

        # Each row's mean cotangent is known from its output, so no sum over the scores is needed.
        (used, weights), pullback = jax.vjp(weights_of, scores_of(part["q"], part["k"], half), pick(part, others))
        pulled = scores_of(part["pull"], part["v"], half).astype(jnp.float32)
        dscores, found = pullback((pulled, jnp.broadcast_to(-part["mean"], weights.shape)))
        if "sink" in found:
            found["sink"] = summed_like(
                -part["mean"] * jnp.exp(part["sink"] - part["top"]) / part["total"], part["sink"]
            )
        return found | {
            "q": over_keys(dscores, part["k"], half),
            "k": over_queries(dscores, part["q"], half),
            "v": over_queries(used, part["pull"], half),
        }

    def _finished(self, operands: Arrays, scores: Any) -> jax.Array:
        scores = scores.astype(jnp.float32) + operands.get("offset", 0.0)
        return replay(self.formula, self.on_scores, _formula_inputs(operands), scores)[0]

    def _weighted(self, operands: Arrays, weights: Any) -> jax.Array:
        return replay(self.formula, self.on_weights, _formula_inputs(operands), weights)[0]


def _formula_inputs(operands: Arrays) -> dict[int, Any]:
    return {int(name): x for name, x in operands.items() if name.isdigit()}


def _ranges(name: str, block: Block) -> dict[int, range]:
    """The axes of an operand that a block cuts."""
    if name in ("k", "v"):
        return {-3: block[1]}
    return {-4: block[0]} if name in ("q", "pull") else {-2: block[0], -1: block[1]}


def _part(operands: Arrays, block: Block) -> Arrays:
    def cut(name: str, x: Any) -> Any:
        for axis, taken in _ranges(name, block).items():
            x = x if x.shape[axis] == 1 else jax.lax.slice_in_dim(x, taken.start, taken.stop, axis=axis)
        return x

    return {name: cut(name, x) for name, x in operands.items()}


def _spread(name: str, x: Any, whole: Any, block: Block) -> jax.Array:
    """The float32 gradient of an operand, from that of its part."""
    padding = [(0, 0)] * x.ndim
    for axis, taken in _ranges(name, block).items():
        padding[axis] = (0, 0) if whole.shape[axis] == 1 else (taken.start, whole.shape[axis] - taken.stop)
    return jnp.pad(x, padding).astype(jnp.float32)


def _outside(v: Any, keys: range) -> jax.Array:
    positions = jax.lax.broadcasted_iota(jnp.int32, (*[1] * (v.ndim - 3), v.shape[-3], 1, 1), v.ndim - 3)
    return (positions < keys.start) | (positions >= keys.stop)


def _sum_outside(v: Any, keys: range) -> Any:
    return sum(x.sum(-3, jnp.float32, keepdims=True) for x in (v[..., : keys.start, :, :], v[..., keys.stop :, :, :]))
