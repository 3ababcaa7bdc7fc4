"""Vocabulary projections and the row-wise work on their logits, a few rows at a time.

If the loss is a weighted sum of the rows' results, each chunk's gradients are computed while its logits exist, and
the backward pass only multiplies them by a scalar. Any other cotangent makes a second sweep.

The operands are named `(kind, number)`. For each head they are its `hidden` states, its `matrix` and perhaps an
`offset` for each row; then each `input` of the formula, and the `weight` of each result that the loss sums.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mpjax._transform.ir.formula import Formula, vary_alike
from mpjax._transform.ir.subsets import put
from mpjax._transform.ops import rows
from mpjax._transform.ops.attention.layout import padded
from mpjax._transform.ops.kernel import Arrays, pick
from mpjax._transform.ops.product import rounded_einsum

TOTAL = ("total", 0)
# The columns by which a matmul is widened to subtract a number from each row. Tensor cores take 16 at a time.
_EXTRA_COLUMNS = 16


class Head(NamedTuple):
    """One projection.

    Attributes:
        op: The formula's op for its logits.
        half: The type of its operands.
        stored: The type in which its logits leave the matmul.
        written: Their type in the program.
        matrix_axis: The contracted axis of its matrix.
        label: The op of each row's label, if the logits are to be stored in half, relative to the label's.
    """

    op: int
    half: Any
    stored: Any
    written: Any
    matrix_axis: int
    label: int | None = None


def choose_chunks(rows: Sequence[int], width: int) -> tuple[int, int]:
    """The axis to divide and the number of parts: one, if the logits are no larger than the matrix.

    Each chunk reads and writes the matrix's whole gradient, which 2048 rows of arithmetic hide. More than 16 chunks
    would leave each device too few rows when the batch is sharded.
    """
    total = math.prod(rows)
    wanted = math.ceil(total / max(total / 16, min(2048, max(total / 4, width))))
    axis = max(range(len(rows)), key=lambda i: (min(rows[i], wanted), i))
    exact = [n for n in range(wanted, 2 * wanted) if rows[axis] % n == 0]
    return axis, exact[0] if exact else min(wanted, rows[axis])


@dataclasses.dataclass(frozen=True)
class ChunkedRows:
    """A `kernel.Kernel` whose results are each `("result", op)` and, given weights, their weighted sum, `TOTAL`.

    Attributes:
        formula: The row-wise work, in the layout `[*rows, classes]`.
        heads: The projections.
        results: The ops that are returned.
        chunks: The axis of the rows that is divided, and into how many parts.
    """

    formula: Formula
    heads: tuple[Head, ...]
    results: tuple[int, ...]
    chunks: tuple[int, int]

    def reference(self, operands: Arrays) -> Arrays:
        """The results, in chunks that a derivative computes again."""
        return _with_total(self._sweep(operands, (), {}, is_reference=True)[0], operands)

    def forward(self, wanted: tuple[Any, ...], operands: Arrays) -> tuple[Arrays, Any]:
        """The results, and the gradients of their weighted sum."""
        weights = _weights(operands)
        values, gradients = self._sweep(operands, _swept(wanted) if weights else (), weights)
        return _with_total(values, operands), gradients

    def backward(self, wanted: tuple[Any, ...], operands: Arrays, results: Arrays, saved: Any, pulls: Arrays) -> Arrays:
        """The gradients."""
        factor, weights = pulls.get(TOTAL), _weights(operands) if TOTAL in pulls else {}
        if pulls.keys() == {TOTAL}:
            found = {name: gradient * factor for name, gradient in saved.items()}
        else:
            names = (pulls.keys() | weights.keys()) - {TOTAL}
            cotangents = {
                name: pulls.get(name, 0) + (weights[name] * factor if name in weights else 0) for name in names
            }
            found = self._sweep(
                operands, _swept(wanted), {n: x.astype(results[n].dtype) for n, x in cotangents.items()}
            )[1]
        for kind, op in wanted:
            if kind == "weight":
                found[kind, op] = _counted(results["result", op], operands[kind, op]) * pulls.get(TOTAL, 0)
        return found

    def _sweep(
        self, operands: Arrays, wanted: Sequence[Any], cotangents: Arrays, is_reference: bool = False
    ) -> tuple[Arrays, Arrays]:
        """The rows' results; and from their cotangents, the gradients of `wanted`."""
        (axis, count), operands = self.chunks, pick(operands, _swept(operands))
        length = operands["hidden", 0].shape[axis]
        if not is_reference:  # once, not for each chunk. The reference's gradients must not be rounded.
            operands |= {
                (kind, i): operands[kind, i].astype(head.half)
                for i, head in enumerate(self.heads)
                for kind in ("hidden", "matrix")
            }
            for i, head in enumerate(self.heads):
                operands |= {} if head.label is None else self._shifting(i, operands)
        per_row = [name for name, x in operands.items() if not name[0].endswith("matrix") and x.shape[axis] > 1]
        of_classes = [name for name in operands if name[0] == "input" and name not in per_row and not is_reference]

        def chunk(totals: Arrays, part: Any) -> tuple[Arrays, Any]:
            # Tied to the chunk, a mask of classes is not hoisted out of the loop at the size of the logits.
            shared, _ = jax.lax.optimization_barrier((pick(operands, of_classes), part[2]))
            values, found = self._chunk(operands | shared | part[0], wanted, part[1], is_reference)
            return {name: total + found.pop(name) for name, total in totals.items()}, (values, found)

        totals = {name: jnp.zeros_like(operands[name], jnp.float32) for name in wanted if name not in per_row}
        if count == 1:
            return self._chunk(operands, wanted, cotangents, is_reference)
        parts = {name: _divide(operands[name], axis, count, "edge") for name in per_row}
        weights = {name: _divide(x, axis, count, "constant") for name, x in cotangents.items()}
        totals, stacked = jax.lax.scan(
            jax.checkpoint(chunk) if is_reference else chunk, totals, (parts, weights, jnp.arange(count))
        )
        values, gradients = jax.tree.map(lambda x: _join(x, axis, length), stacked)
        return values, gradients | totals

    def _shifting(self, i: int, operands: Arrays) -> Arrays:
        """A `shift` for each row, and a `wide matrix` with which the matmul subtracts it before it rounds.

        The shift is about the label's logit. So the classes that compete with the label keep their digits in half,
        however peaked the logits are. A negative one would take the largest logits further from zero.
        """
        head, hidden, matrix = self.heads[i], operands["hidden", i], operands["matrix", i]
        assert head.label is not None
        (label,) = self.formula.run({op: x for (kind, op), x in operands.items() if kind == "input"}, [head.label])
        own = jnp.take(matrix if head.matrix_axis else matrix.T, label[..., 0].astype(jnp.int32), 0, mode="clip")
        shift = (hidden.astype(jnp.float32) * own.astype(jnp.float32)).sum(-1, keepdims=True).astype(head.half)
        wide = padded(matrix, head.matrix_axis, hidden.shape[-1] + _EXTRA_COLUMNS, 1)
        return {("shift", i): jnp.where(jnp.isfinite(shift) & (shift > 0), shift, 0), ("wide matrix", i): wide}

    def _chunk(
        self, given: Arrays, wanted: Sequence[Any], cotangents: Arrays, is_reference: bool
    ) -> tuple[Arrays, Arrays]:
        def product(i: int, subscripts: str, a: Any, b: Any, result: Any = jnp.float32) -> jax.Array:
            matrix = "vd" if self.heads[i].matrix_axis else "dv"
            return rounded_einsum(subscripts.replace("W", matrix), a, b, self.heads[i].half, result)

        def row_wise(logits: Arrays, changed: Arrays) -> tuple[Arrays, Arrays]:
            values = self._row_wise(logits, given | changed)
            return pick(values, cotangents), values

        def logits_of(i: int, head: Head) -> jax.Array:
            if ("shift", i) not in given:
                return product(i, "...d,W->...v", given["hidden", i], given["matrix", i], head.stored)
            wide = jnp.concatenate([given["hidden", i], padded(-given["shift", i], -1, _EXTRA_COLUMNS)], -1)
            return product(i, "...d,W->...v", wide, given["wide matrix", i], head.half)

        logits = {i: logits_of(i, head) for i, head in enumerate(self.heads)}
        if not wanted:
            return self._row_wise(logits, given, is_reference), {}
        others = pick(given, [name for name in wanted if name[0] not in ("hidden", "matrix")])
        _, pullback, values = jax.vjp(row_wise, logits, others, has_aux=True)
        dlogits, found = pullback(cotangents)
        for kind, i in wanted:
            if kind == "hidden":
                found[kind, i] = product(i, "...v,W->...d", dlogits[i].astype(self.heads[i].half), given["matrix", i])
            elif kind == "matrix":
                found[kind, i] = product(i, "...v,...d->W", dlogits[i].astype(self.heads[i].half), given["hidden", i])
        return values, found

    def _row_wise(self, logits: Arrays, given: Arrays, is_reference: bool = False) -> Arrays:
        """The formula's results. Reductions and gathers each read a copy of the work before them; see `rows`.

        The reference's do not, since the copies have no derivative if a scan drops the rules that supply it.
        """

        def start(logits: Arrays) -> dict[int, Any]:
            found = {op: x for (kind, op), x in given.items() if kind == "input"}
            for i, head in enumerate(self.heads):
                offsets = [given[kind, i].astype(head.written) for kind in ("shift", "offset") if (kind, i) in given]
                found[head.op] = sum(offsets, logits[i].astype(head.written))
            return found

        copies = jax.lax.optimization_barrier(jax.lax.stop_gradient([logits, logits]))
        values, summed, gathered = map(start, [logits, *copies])
        for i in sorted(self.formula.needs(self.results) - values.keys()):
            function, params, operands = self.formula.ops[i]
            assert function is not None
            if function in rows.REDUCTIONS:
                again = jax.lax.stop_gradient((gathered if function is rows.pick else summed)[operands[0]])
                again = values[operands[0]] if is_reference else again
                found = function(*params, *vary_alike(again, *(values[j] for j in operands)))
                values[i] = summed[i] = gathered[i] = found
            else:
                for known in (values, summed, gathered):
                    known[i] = function(*params, *vary_alike(*(known[j] for j in operands)))
        shape = logits[0].shape[:-1]
        return {("result", op): jnp.broadcast_to(values[op], (*shape, values[op].shape[-1])) for op in self.results}


def _swept(names: Any) -> list[Any]:
    return [name for name in names if name[0] != "weight"]


def _weights(operands: Arrays) -> Arrays:
    return {("result", op): x for (kind, op), x in operands.items() if kind == "weight"}


def _counted(value: Any, weight: Any) -> jax.Array:
    """A row that a `where` leaves out of the loss may hold anything."""
    return jnp.where((weight != 0) | jnp.isfinite(value), value, 0)


def _with_total(values: Arrays, operands: Arrays) -> Arrays:
    terms = [
        (_counted(values[name], weight) * weight).sum(dtype=jnp.float32) for name, weight in _weights(operands).items()
    ]
    return values | ({TOTAL: sum(terms)} if terms else {})


def _divide(x: jax.Array, axis: int, count: int, padding: str) -> jax.Array:
    """Deals the rows out in turn, so that every chunk is spread over the devices as the whole is."""
    if short := -x.shape[axis] % count:
        x = jnp.pad(x, put([(0, 0)] * x.ndim, [axis], [(0, short)]), padding)
    return jnp.moveaxis(x.reshape(*x.shape[:axis], -1, count, *x.shape[axis + 1 :]), axis + 1, 0)


def _join(x: jax.Array, axis: int, length: int) -> jax.Array:
    x = jnp.moveaxis(x, 0, axis + 1)
    return jax.lax.slice_in_dim(x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :]), 0, length, axis=axis)
