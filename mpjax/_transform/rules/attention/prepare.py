"""Turns a recognised attention's arrays into the operands of a kernel, and its output back."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mpjax._transform.analysis.diagonals import HIDES
from mpjax._transform.ir.axes import Layout
from mpjax._transform.ir.formula import Formula, vary_alike
from mpjax._transform.ops import kernel
from mpjax._transform.ops.attention import flash, keys
from mpjax._transform.ops.attention.blocked import BlockedAttention
from mpjax._transform.ops.attention.fused import FusedAttention
from mpjax._transform.ops.attention.layout import SHRINK, floor, like_keys, like_queries, like_scores, padded, row_dots
from mpjax._transform.ops.attention.terms import Term, replay
from mpjax._transform.ops.halves import differentiated_as
from mpjax._transform.ops.kernel import Arrays
from mpjax._transform.rules.attention.masks import Mask, final_offsets

# A key whose offset is this far below its row's largest has no weight worth having, and no say in the centre.
_NEGLIGIBLE = -30.0
# Under float16 XLA's scores are computed this many times too small, for the sake of range.
_F16_MARGIN = 16.0


@dataclasses.dataclass(frozen=True)
class Attention:
    """A recognised attention, with its terms sorted by where they can be applied.

    Attributes:
        layouts: Into the kernel's for queries, keys and values, and out of it for the output.
        formula: Computes the terms' operands.
        half: The type of rounded operands.
        scale: The constant factor on the scores.
        on_queries: Factors on the scores that move to the queries.
        on_keys: Those that move to the keys.
        on_values: Factors on the weights that move to the values.
        on_output: Those that move to the output.
        mask: The offsets to the scores, for the flash kernel.
        dropout: The terms that zero some weights, for that kernel.
        blocked: The kernel that runs in its place, if any.
        sink: The op of a score that has no value.
        length: The op of the number of keys in each example, if the mask is just that and a band.
        separable: Whether each row that is not fully masked sees the same keys.
        mixed: Whether a mask may hide a key from some queries and show it to others, beyond a causal one.
        zeroes_masked_rows: Whether the program sets the weights of a row whose scores were all replaced to zero.
        centres: Whether to take out what keys and values share.
    """

    layouts: tuple[Layout, ...]
    formula: Formula
    half: Any
    scale: float
    on_queries: tuple[Term, ...]
    on_keys: tuple[Term, ...]
    on_values: tuple[Term, ...]
    on_output: tuple[Term, ...]
    mask: Mask = Mask()  # noqa: RUF009 (a tuple)
    dropout: tuple[Term, ...] = ()
    blocked: BlockedAttention | None = None
    sink: int | None = None
    length: int | None = None
    separable: bool = False
    mixed: bool = False
    zeroes_masked_rows: bool = False
    centres: bool = True

    @property
    def ignores_key_bias(self) -> bool:
        """Whether a vector that is added to all keys shifts all the scores that count in a row alike."""
        return not (self.blocked or self.on_keys or self.sink is not None or (self.mask.gated and self.mask.ungated))

    def __call__(self, *args: Any) -> list[jax.Array]:
        """The output, from queries, keys, values and the formula's inputs in the program's own layouts."""
        q, k, v = (layout(x).astype(jnp.float32) for layout, x in zip(self.layouts, args[:3]))
        inputs = self.formula.arrange(args[3:])

        def on_rows(x: Any, terms: Sequence[Term]) -> Any:
            return like_queries(replay(self.formula, terms, inputs, like_scores(x))[0]) if terms else x

        def on_columns(x: Any, terms: Sequence[Term]) -> Any:
            return x * like_keys(replay(self.formula, terms, inputs, jnp.ones((1,) * q.ndim))[0]) if terms else x

        arrays = on_rows(q, self.on_queries), on_columns(k, self.on_keys), on_columns(v, self.on_values), inputs
        out = self._in_blocks(self.blocked, *arrays) if self.blocked else self._fused(*arrays)
        return [self.layouts[3](on_rows(out, self.on_output))]

    def _in_blocks(self, blocked: BlockedAttention, q: Any, k: Any, v: Any, inputs: Arrays) -> jax.Array:
        hiding, seen = final_offsets(blocked.on_scores), None
        if any(term.op >= 0 for term in hiding):
            offsets, gate = jax.lax.stop_gradient(replay(self.formula, hiding, inputs, jnp.zeros((1,) * q.ndim)))
            top = offsets.max(-1, keepdims=True)
            live = top > -HIDES
            seen = _for_keys(live & (offsets - top > _NEGLIGIBLE), k)
            gate = jnp.broadcast_to(gate, offsets.shape)
            k, q = jnp.where(_for_keys(gate, k), k, 0), jnp.where(like_queries(gate.any(-1, keepdims=True)), q, 0)
            k = keys.without_junk(
                k, _for_keys(live & (offsets - top > -HIDES / 2), k), keys.junk_limit(self.half), self.half
            )
            v = keys.without_junk(v, seen, _largest(self.half), self.half)
        margin = _F16_MARGIN if self.half == jnp.float16 else 1.0
        needed = self.formula.needs([term.op for term in (*blocked.on_scores, *blocked.on_weights) if term.op >= 0])
        q, operands = q * (self.scale / margin), {str(op): x for op, x in inputs.items() if op in needed}
        if self.centres:
            centre = keys.centre_of(k, seen, self.half, every=self.mixed)
            # The softmax cancels the centre's score, unless it meets scores that do not have it.
            fills = [term.number for term in hiding if term.replaces]
            k, offset = k - centre, row_dots(q, centre[..., None, :])
            if hiding != blocked.on_scores or max(fills, default=-HIDES) > -HIDES or self.sink is not None:
                operands["offset"] = offset
            elif fills and any(term.adds for term in hiding):
                operands["offset"] = jnp.where(live, 0, offset)
        if self.sink is not None:
            (operands["sink"],) = self.formula.run(inputs, [self.sink])
        if self.centres and not blocked.on_weights and self.sink is None:
            centre = keys.centre_of(v, seen, self.half, every=self.mixed)
        else:
            centre = jnp.zeros_like(v[..., :1, :, :])
        operands |= {"q": q.astype(self.half), "k": k.astype(self.half), "v": (v - centre).astype(self.half)}
        blocked = dataclasses.replace(blocked, on_scores=(Term("scale", number=margin), *blocked.on_scores))
        out = _call(blocked, operands) + centre[..., None, :]
        return jnp.where(like_queries(gate.any(-1, keepdims=True)), out, 0) if self.zeroes_masked_rows else out

    def _fused(self, q: Any, k: Any, v: Any, inputs: Arrays) -> jax.Array:
        mask, half = self.mask, self.half
        rows = _Rows(self, inputs, q, k) if mask.terms else None
        operands, seen = (rows.operands, rows.seen) if rows else ({}, None)
        if self.dropout:
            operands["kept"] = replay(self.formula, self.dropout, inputs, 1.0)[1]
        alike = not mask.causal and "bias" not in operands
        centre_of = functools.partial(keys.centre_of, seen=seen, half=half, every=self.mixed, alike=alike)
        shared = centre_of(k) if self.centres else jnp.zeros_like(k[..., :1, :, :])
        if rows and mask.gated and mask.ungated:
            shared = jnp.where(rows.partly_replaced, 0, shared)
        if self.sink is not None:
            sink = self.formula.run(inputs, [self.sink])[0] - self.scale * row_dots(q, shared[..., None, :])
            operands["sink"] = sink - rows.top if rows else sink
        # The values' centre can be added back only if the weights sum to one.
        has_centre = self.centres and not self.dropout and self.sink is None
        centre = centre_of(v) if has_centre else None
        k, v, width = k - shared, v if centre is None else v - centre, v.shape[-1]
        if rows:
            q, k, v = rows.made_safe(q, k, v)
        size = -(-max(k.shape[-1], width) // 8) * 8  # cuDNN takes one head size, a multiple of 8
        operands |= {name: padded(x.astype(half), -1, size) for name, x in zip("qkv", (q, k, v))}
        if rows and rows.order is not None:
            operands = _compacted(operands, rows.order)
        config = flash.Config(self.scale, mask.causal, mask.window)
        seldom = bool(rows and "ties" in operands and mask.gated and (rows.has_heads or not mask.causal))
        out = _call(FusedAttention(config, mask.gated, seldom and not self.dropout), operands)[..., :width]
        out = out if centre is None else out + centre[..., None, :]
        return rows.finished(out) if rows else out


class _Rows:
    """The flash kernel's mask operands. They depend on the mask alone, so XLA computes them once for all layers.

    Attributes:
        operands: Those of `ops.attention.fused`, apart from queries, keys and values.
        top: The largest offset of each row. The kernel's bias is relative to it, so that half precision suffices.
        seen: The keys that have weight in some row.
        partly_replaced: Whether a fully masked row has a derivative for only some keys. What all keys share then
            reaches its gradient.
        has_heads: Whether the mask differs from head to head.
        order: An order of the keys that has those which are seen first, so that a length can stand for the mask.
    """

    def __init__(self, attention: Attention, inputs: Arrays, q: Any, k: Any) -> None:
        mask, half, formula = attention.mask, attention.half, attention.formula
        self._attention, queries, count = attention, q.shape[-4], k.shape[-3]
        if attention.length is None:
            offsets, gate = replay(formula, mask.terms, inputs, jnp.zeros((1,) * q.ndim))
        else:  # only the keys' side is built, since the band is the kernel's
            gate = flash.along(-1, count, q.ndim) < formula.run(inputs, [attention.length])[0]
            offsets = jnp.where(gate, 0, jnp.float32(next(t.number for t in mask.terms if t.op >= 0)))
        offsets = jnp.broadcast_to(offsets, (*offsets.shape[:-1], count))
        fixed, gate = jax.lax.stop_gradient(offsets), jnp.broadcast_to(gate, offsets.shape)
        top = fixed.max(-1, keepdims=True)
        self._masked = masked = ~(abs(top) < HIDES) if mask.may_hide_rows else jnp.zeros_like(top, bool)
        self.top, self._replaced = jnp.where(masked, 0, top), ~gate.any(-1, keepdims=True)
        self._counts = _for_keys(~masked & (fixed - top > -HIDES / 2), k)
        self.seen = self._counts if mask.binary else _for_keys(~masked & (fixed - top > _NEGLIGIBLE), k)
        by_key, self.has_heads = offsets.shape[-2] == 1, offsets.shape[-4:-2] != (1, 1)
        ties = fixed == top
        self.partly_replaced = _for_keys(masked & ~self._replaced & (ties & ~gate).any(-1, keepdims=True), k)[
            ..., :1, :, :
        ]
        self._ungated_keys = _for_keys(gate, k) if mask.ungated else None
        self._poisoned = top - top  # NaN, as in float32, for a row of infinities
        if mask.assumed:
            outside = ~flash.band(flash.Config(1, True, mask.window), flash.along(-2, queries, q.ndim), count)
            self._poisoned += jnp.where(
                (outside & ~masked & (fixed - top > -HIDES / 2)).any(-1, keepdims=True), jnp.nan, 0
            )

        self.operands: Arrays = {}
        self.order = self._shrink = None
        if (by_key or attention.separable) and (mask.binary or attention.length is not None) and not self.has_heads:
            shown = ties.all(-2, keepdims=True)  # in a fully masked row every key ties
            self.operands["lengths"] = shown.sum(-1, jnp.int32, keepdims=True)
            self.order = None if attention.length is not None else jnp.argsort(~shown, stable=True).astype(jnp.int32)
        else:
            # A binary mask's bias is made from its inputs alone, and is then the same array in both passes.
            bias = jnp.maximum(offsets if mask.binary else offsets - top, floor(half))
            bias = jnp.where(masked & ~jnp.isfinite(top), 0, bias) if not mask.binary else bias
            self.operands["bias"] = jnp.broadcast_to(bias, (*bias.shape[:-2], queries, count))
        if not mask.may_hide_rows or attention.sink is not None:
            return
        if by_key and not mask.causal and offsets.shape[-3] == 1 and (half == jnp.bfloat16 or not mask.gated):
            # Whole examples are masked, so their queries can be made too small to score.
            self._shrink = jnp.where(masked, SHRINK if mask.gated else 0.0, 1.0)
            self.operands |= {"shrink": self._shrink} if mask.gated else {}
            if "bias" in self.operands and mask.binary:
                self.operands["bias"] = jnp.where(masked, 0, self.operands["bias"])
        elif mask.gated or not attention.zeroes_masked_rows:
            self.operands["masked"] = masked
            if not mask.binary or (mask.gated and mask.ungated):
                self.operands |= {"ties": ties, "gate": gate} if mask.gated and mask.ungated else {"ties": ties}

    def made_safe(self, q: Any, k: Any, v: Any) -> tuple[Any, Any, Any]:
        """Without junk where float32 would ignore it. A bias can hide only a moderate score."""
        attention, limit = self._attention, keys.junk_limit(self._attention.half)
        if attention.mask.gated:
            k = k if self._ungated_keys is None else jnp.where(self._ungated_keys, k, 0)
            k = keys.without_junk(k, self._counts, limit, attention.half)
            q = keys.without_junk(q, like_queries(~self._masked), limit, attention.half)
        else:
            k = jnp.where(self._counts, k, 0)
            if attention.mask.may_hide_rows:
                # The kernel gives masked rows no derivative, so no pass need zero it. It is not told of shrunk ones.
                cleaned = jnp.where(like_queries(self._masked), 0, q)
                q = differentiated_as(q, cleaned) if self._shrink is None else cleaned
        if attention.mixed and "bias" in self.operands:
            shown = self.operands["bias"] > floor(attention.half)
            is_nan = jnp.moveaxis(jnp.isnan(k).any(-1), -2, -1)[..., None, None, :]
            self._poisoned += jnp.where((shown & is_nan & ~self._masked).any(-1, keepdims=True), jnp.nan, 0)
            k = keys.hideable(k, q, attention.scale, attention.half)
        if self._shrink is not None:
            shrunk = q * like_queries(self._shrink)
            q = differentiated_as(q, shrunk) if attention.mask.gated else shrunk
        return q, k, keys.without_junk(v, self._counts, _largest(attention.half), attention.half)

    def finished(self, out: Any) -> jax.Array:
        """The program's output, from the kernel's."""
        out += like_queries(self._poisoned)
        if self._attention.sink is not None:  # it takes all the weight
            return jnp.where(like_queries(self._masked), 0, out)
        return jnp.where(like_queries(self._replaced), 0, out) if self._attention.zeroes_masked_rows else out


def _call(attention: Any, operands: Arrays) -> jax.Array:
    return kernel.call(attention, dict(zip(operands, vary_alike(*operands.values()))))["out"].astype(jnp.float32)


def _for_keys(flags: Any, k: Any) -> jax.Array:
    """Whether a flag on the scores holds for any query, laid out like the keys."""
    flags = like_keys(flags.any((-3, -2), keepdims=True))
    return jnp.broadcast_to(flags, (*flags.shape[:-3], k.shape[-3], *flags.shape[-2:]))


def _largest(half: Any) -> float:
    """The largest hidden value that cannot overflow, in half or when multiplied by a cotangent."""
    return min(float(jnp.finfo(half).max) / 2, 2.0**64)


def _compacted(operands: Arrays, order: Any) -> Arrays:
    there, back = like_keys(order), like_keys(jnp.argsort(order).astype(jnp.int32))
    moved = {name: keys.permuted(operands[name], there, back) for name in "kv"}
    if "kept" in operands:
        moved["kept"] = jnp.take_along_axis(operands["kept"], order, -1, mode="promise_in_bounds")
    return operands | moved
