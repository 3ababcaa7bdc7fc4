"""Sorts a recognised attention's terms by where they can be applied, and chooses its kernel."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from mpjax._transform.analysis.diagonals import ANYTHING, HIDES, Bounds, Diagonals
from mpjax._transform.ir.axes import Axis, Layout, View, extent, leaves
from mpjax._transform.ir.formula import Builder, Op
from mpjax._transform.ir.graph import Atom
from mpjax._transform.ir.match import Mismatch
from mpjax._transform.ops.attention.blocked import BlockedAttention, choose_blocks
from mpjax._transform.ops.attention.terms import Term
from mpjax._transform.ops.target import MAX_HEAD_SIZE
from mpjax._transform.rules.attention import masks
from mpjax._transform.rules.attention.chain import Operand, Softmax, conjuncts
from mpjax._transform.rules.attention.prepare import Attention
from mpjax._transform.rules.rule import Context

Terms = tuple[Term, ...]

_LOWEST = float(np.finfo(np.float32).min)
_COMPARISONS = ("eq", "ge", "gt", "le", "lt", "ne", "sub")


class Roles(NamedTuple):
    """The axes of the scores."""

    batch: View
    heads: Axis
    group: Axis
    queries: Axis
    keys: Axis


class Chooser:
    """Holds the terms of one attention, with a formula for their operands."""

    def __init__(self, context: Context, softmax: Softmax, *chains: Sequence[tuple[Term, Operand | None]]) -> None:
        self._context, self._builder, self._operands = context, Builder(context.graph), dict[int, Operand]()
        self._on_scores, self._on_weights = (tuple(self._with_op(*pair) for pair in chain) for chain in chains)
        if any(term.replaces and term.number for term in self._on_weights):
            raise Mismatch("some of its weights are replaced by a constant")
        parts = conjuncts(context.graph, context.facts, softmax.summed) if softmax.summed else ()
        self._summed = {self._builder.pull(*part) for part in parts}
        self._sink = None
        for sink in softmax.sink or ():
            self._sink = self._builder.pull(*sink) if sink else self._builder.add(Op(jnp.float32, (0.0,)))

    def _with_op(self, term: Term, operand: Operand | None) -> Term:
        if operand is None:
            return term
        op = self._builder.pull(*operand)
        self._operands[op] = operand
        return term._replace(op=op)

    def choose(self, layouts: tuple[Layout, ...], roles: Roles, width: int) -> tuple[Attention, list[Atom], str]:
        """The attention, the values that its formula takes, and a description. It is cuDNN's if that can compute it."""
        self._roles, sizes = roles, (extent(roles.queries), extent(roles.keys))
        if not all(isinstance(n, int) for n in sizes):
            raise Mismatch("its lengths are symbolic")
        if min(sizes) == 1:
            raise Mismatch("there is only one query or one key")
        self._diagonals = Diagonals(*sizes)
        self._known = {term.op: self._bounds(term.op) for term in self._on_scores if term.op >= 0}
        on_scores, on_weights, zeroes = self._without_repeated_mask()
        on_scores = tuple(t for t in on_scores if t.kind != "keep" or self._known[t.op].low.min() == 0)

        scales = math.prod(term.number for term in on_scores if term.kind == "scale")
        on_queries, on_keys, rest = self._by_side(on_scores, lambda term: term.kind == "scale" or term.multiplies)
        scale = math.prod(term.number for term in on_queries if term.kind == "scale")
        on_output, on_values, inner = self._by_side(on_weights, lambda _: True, commute=True)
        formula, extra = self._builder.finish((*roles.batch, *roles[1:]))
        moved = tuple(term for term in on_queries if term.kind != "scale"), on_keys, on_values, on_output
        centres = not self._context.policy.disables("centring")
        attention = Attention(
            layouts,
            formula,
            self._context.half,
            scale,
            *moved,
            sink=self._sink,
            zeroes_masked_rows=zeroes,
            centres=centres,
        )
        try:
            self._check_for_cudnn(rest, inner, width)
            mask = masks.classify(rest, self._known, self._diagonals)
        except Mismatch as why:
            blocked = self._blocked(formula, rest, inner, zeroes)
            mixed = self._is_mixed(masks.final_offsets(rest), blocked.blocks[0][1] != range(sizes[1]))
            return dataclasses.replace(attention, blocked=blocked, mixed=mixed), extra, f"in XLA, as {why}"
        attention = dataclasses.replace(attention, scale=scales, mask=mask, dropout=inner, length=self._length(mask))
        attention = dataclasses.replace(attention, separable=self._is_separable(mask))
        if inner:  # dropout's factor joins the values, so that the kernel's own output is the program's
            shared = [t for t in on_output if not t.replaces and not self._varies(t.op, roles.queries, roles.group)]
            own = tuple(term for term in on_output if term not in shared)
            attention = dataclasses.replace(attention, on_values=(*on_values, *shared), on_output=own)
        mixed = (mask.ungated or mask.binary) and self._is_mixed(mask.terms, mask.causal)
        extras = ["dropout"] * bool(inner) + ["a sink"] * (self._sink is not None)
        return dataclasses.replace(attention, mixed=mixed), extra, ", ".join([str(mask), *extras])

    def _bounds(self, op: int) -> Bounds:
        atom, view = self._operands[op]
        roles = {leaves(self._roles.queries): (False, 0), leaves(self._roles.keys): (True, 0)}
        index = tuple(roles.get(leaves(axis)) for axis in view)
        return self._diagonals.of(self._context.facts.of(atom).recipe, atom.aval.dtype, index)

    def _varies(self, op: int, *axes: Axis) -> bool:
        return op >= 0 and self._builder.varies_along(leaves(*axes), op)

    def _without_repeated_mask(self) -> tuple[Terms, Terms, bool]:
        """A mask that is applied to the weights again, as by `softmax(where=)`, matters only in fully masked rows."""
        hiding = [term for term in masks.final_offsets(self._on_scores) if term.replaces]
        again = {term.op for term in self._on_weights if term.kind == "keep"}
        lowest = -1e30 if any(term.adds for term in self._on_scores) else -HIDES
        repeated = {term.op for term in hiding if term.kind == "keep" and term.op in again and term.number <= lowest}
        if not hiding or any(term.op not in repeated for term in hiding):
            repeated = set()
        if not self._summed <= repeated:
            raise Mismatch("its softmax sums only some of the weights")
        on_scores = tuple(t._replace(number=max(t.number, _LOWEST)) if t.op in repeated else t for t in self._on_scores)
        return on_scores, tuple(t for t in self._on_weights if t.kind != "keep" or t.op not in repeated), bool(repeated)

    def _by_side(
        self, terms: Terms, is_factor: Callable[[Term], bool], commute: bool = False
    ) -> tuple[Terms, Terms, Terms]:
        """The factors that are alike for all keys, those that are alike for all queries, and the other terms."""
        sides: tuple[list[Term], ...] = [], [], []
        for term in terms:
            if not is_factor(term) or (sides[2] and not commute):
                sides[2].append(term)
            elif not self._varies(term.op, self._roles.keys):
                sides[0].append(term)
            else:
                sides[1 + self._varies(term.op, self._roles.queries, self._roles.group)].append(term)
        return tuple(sides[0]), tuple(sides[1]), tuple(sides[2])

    def _check_for_cudnn(self, on_scores: Terms, on_weights: Terms, width: int) -> None:
        if width > MAX_HEAD_SIZE:
            raise Mismatch(f"cuDNN takes head sizes up to {MAX_HEAD_SIZE}, not {width}")
        for term in on_scores:
            if term.kind == "apply":
                raise Mismatch(f"its scores pass through {term.function[0].name}")
            if term.multiplies:
                raise Mismatch("its scores are multiplied by an array that cannot move to the queries or the keys")
        if not all(term.replaces for term in on_weights):
            raise Mismatch("its weights are multiplied by an array that differs from query to query and key to key")
        if on_weights and any(self._varies(t.op, self._roles.heads, self._roles.group) for t in on_scores):
            raise Mismatch("it has dropout, and a bias or another mask for each head")

    def _blocked(self, formula: Any, on_scores: Terms, on_weights: Terms, zeroes: bool) -> BlockedAttention:
        """Blocks may skip keys whose score is one constant, or whose weight is zero."""
        diagonals, sizes = self._diagonals, (extent(self._roles.queries), extent(self._roles.keys))
        try:
            mask = masks.classify(masks.final_offsets(on_scores), self._known, diagonals)
            hides = mask.causal and not mask.assumed and (not mask.may_hide_rows or (zeroes and not mask.gated))
        except Mismatch:
            hides = False
        if hides:
            return BlockedAttention(formula, on_scores, on_weights, choose_blocks(*sizes, True, mask.window))
        low, high = masks.offsets(on_scores, self._known, diagonals, ANYTHING)
        fill = float(high[0, 0])
        causal, window = masks.band(((low == fill) & (high == fill)).all(0), diagonals)
        causal = causal and not on_weights and not diagonals.assumed
        return BlockedAttention(
            formula, on_scores, on_weights, choose_blocks(*sizes, causal, window), fill if causal else None
        )

    def _is_mixed(self, terms: Terms, causal: bool) -> bool:
        """Whether a mask relates queries to keys, as one of segments does. A product of two paddings does not."""
        builder, roles = self._builder, self._roles
        given = {op for op, atom, _ in builder.inputs if self._context.facts.of(atom).constant is None}

        def has_both(op: int) -> bool:
            return self._varies(op, roles.queries) and self._varies(op, roles.keys)

        def relates(op: int) -> bool:
            compared = [x for name in _COMPARISONS for x in builder.operands_of(op, name)]
            return has_both(op) and (
                builder.ops[op].function is None or (bool(compared) and not any(map(has_both, compared)))
            )

        ops = builder.needs(*(term.op for term in terms if term.replaces or (term.adds and self._hides(term))))
        return any(relates(op) and (not causal or not given.isdisjoint(builder.needs(op))) for op in ops)

    def _is_separable(self, mask: masks.Mask) -> bool:
        roles = self._roles
        return not mask.causal and all(
            term.kind == "keep" and not (self._varies(term.op, roles.queries) and self._varies(term.op, roles.keys))
            for term in mask.terms
        )

    def _hides(self, term: Term) -> bool:
        low, high = self._known[term.op]
        return bool(((low == high) & (abs(low) >= HIDES)).any())

    def _length(self, mask: masks.Mask) -> int | None:
        """The op of each example's number of keys, if the mask is no more than that and a causal band."""
        if mask.window or not mask.binary or any(term.kind != "keep" for term in mask.terms):
            return None
        inside = self._diagonals.behind >= 0 if mask.causal else np.s_[:]
        width = (1, len(self._diagonals.behind))
        others = [t for t in mask.terms if not (self._known[t.op].low * np.ones(width))[:, inside].all()]
        position, length = (len(others) == 1 and self._builder.operands_of(others[0].op, "lt")) or (-1, -1)
        counts = self._builder.counts(position, self._roles.keys)
        return length if counts and not self._varies(length, *self._roles[1:]) else None
