"""Lifts all the row-wise work downstream of some logits into a formula."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from mpjax._base.dtypes import F32
from mpjax._transform.analysis.constants import value_of
from mpjax._transform.analysis.facts import Facts
from mpjax._transform.ir import axes
from mpjax._transform.ir.axes import Axis, Layout, View, extent, leaves
from mpjax._transform.ir.formula import Builder, Op, portable
from mpjax._transform.ir.graph import Atom, Graph, Step, variables
from mpjax._transform.ir.match import Mismatch
from mpjax._transform.ir.primitives import ELEMENTWISE, size
from mpjax._transform.ops import rows
from mpjax._transform.rules.loss.weighted_sum import is_auxiliary

_REDUCTIONS = ("argmax", "argmin", "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum")


class Projection:
    """A dot that makes logits, and the slices that the program takes of their rows before anything else.

    Attributes:
        dot: The dot.
        side: Which of its operands is the matrix.
        op: The formula's op for the logits.
        rows: The axes of their rows, after the slices.
        depth: The axis that the dot sums.
    """

    def __init__(self, dot: Step, side: int) -> None:
        self.dot, self.side, self.op, self.rows = dot, side, -1, tuple[Axis, ...]()
        self._at = dot.params["dimension_numbers"][0][1 - side][0]
        (self.depth,) = axes.fresh([dot.invars[1 - side].aval.shape[self._at]])
        self._slices: list[tuple[View, View, tuple[Any, ...]]] = []

    def slice(self, before: View, bounds: tuple[Any, ...], after: View) -> None:
        """Records that the rows are laid out as `before`, and then cut."""
        self._slices.append((self._hidden(), (*before, self.depth), bounds))
        self.rows = after

    def moves(self, rows: View) -> tuple[tuple[Layout, tuple[Any, ...]], ...]:
        """What makes the kernel's hidden states from the program's."""
        steps = [*self._slices, (self._hidden(), (*rows, self.depth), ())]
        return tuple((Layout.between(view, target, full=True), bounds) for view, target, bounds in steps)

    def _hidden(self) -> View:
        at = len(self.rows) if self._slices else self._at
        return (*self.rows[:at], self.depth, *self.rows[at:])


class Region:
    """All the row-wise work downstream of the logits of some projections, which have one shape.

    Attributes:
        results: For each value that is used outside: its op, its view, and the axes that are then summed.
        tainted: The values that depend on the logits.
        smooth: The values that have a derivative with respect to the logits.
        returns_logits: Whether one of the results is as large as they are.
    """

    def __init__(self, graph: Graph, facts: Facts, heads: Sequence[Projection], half: Any) -> None:
        self.graph, self.facts, self.builder, self._heads, self._half = graph, facts, Builder(graph), heads, half
        logits = [head.dot.outvars[0] for head in heads]
        whole = axes.fresh(logits[0].aval.shape)
        self.classes = whole[-1] if heads[0].side else whole[0]
        for head in heads:
            head.op, head.rows = self.builder.add(Op()), whole[:-1] if head.side else whole[1:]
        self._values: dict[Var, tuple[int, View]] = {var: (head.op, whole) for var, head in zip(logits, heads)}
        self._unbranched = {var: head for var, head in zip(logits, heads) if graph.only_consumer(var)}
        self._sliced: dict[Any, View] = {}
        self.results: dict[Var, tuple[int, View, tuple[int, ...]]] = {}
        self.tainted, self.smooth, self.returns_logits = graph.downstream(logits).keys(), set(logits), False

        for step in graph.producers(self.tainted):
            if inside := [var for var in variables(step.invars) if var in self._values]:
                self._visit(step, inside)
        for var in self._values:
            if var in graph.returned:
                self._expose(var, "its logits are returned")

    def rows(self) -> View:
        """The axes of the rows, which all the projections must share."""
        if len({frozenset(leaves(*head.rows)) for head in self._heads}) > 1:
            raise Mismatch("its logits are compared with other logits of another shape")
        return tuple(axis for axis in self._heads[0].rows if axis)

    def spans_classes(self, view: View) -> bool:
        """Whether an array varies along the classes."""
        return bool(self._class_axes(view))

    def has_gradient(self, head: Projection) -> bool:
        """Whether a result has a derivative with respect to those logits."""
        reached = self.graph.downstream(head.dot.outvars, lambda step: step.primitive.name != "stop_gradient")
        return not self.results.keys().isdisjoint(reached)

    def label_of_plain_loss(self, tail: Graph) -> int | None:
        """The op of the label, if each row's loss has one and is only summed, by `tail`.

        A log-probability that is returned, or made into a ratio, may be compared with one from another program.
        """
        builder, graph, summing = self.builder, self.graph, set(tail.steps)
        for var in graph.downstream(self.smooth & self.results.keys(), summing.__contains__):
            if size(var) > 1 and (var in graph.returned or not summing.issuperset(graph.consumers(var))):
                return None
        for var, (op, view) in self._values.items():
            if var in self.smooth and not self.spans_classes(view) and builder.operands_of(op, "exp"):
                return None
        labels = (op.operands[1] for op in builder.ops if op.function is rows.pick)
        return next((x for x in labels if builder.needs(x).isdisjoint(head.op for head in self._heads)), None)

    def _visit(self, step: Step, inside: Sequence[Var]) -> None:
        if is_auxiliary(step) and self.spans_classes(self._values[inside[0]][1]):
            self.results[step.outvars[0]], self.returns_logits = (*self._values[inside[0]], ()), True
            return
        mixes_rows = sum(var in self.tainted for var in variables(step.invars)) > len(inside)
        if mixes_rows or not self._absorb(step, inside):
            for var in inside:
                self._expose(var, f"its logits are also used by {step.primitive.name}")
            return
        result = step.outvars[0]
        is_floating = jnp.issubdtype(result.aval.dtype, jnp.floating)
        if step.primitive.name != "stop_gradient" and is_floating and not self.smooth.isdisjoint(inside):
            self.smooth.add(result)
        if len(inside) == 1 and inside[0] in self._unbranched and self.graph.only_consumer(result):
            self._unbranched[result] = self._unbranched[inside[0]]

    def _expose(self, var: Var, why: str) -> None:
        op, view = self._values[var]
        if self._class_axes(view):
            raise Mismatch(why)
        self.results[var] = op, view, ()

    def _class_axes(self, view: View) -> list[int]:
        return [i for i, axis in enumerate(view) if set(leaves(axis)) & set(leaves(self.classes))]

    def _absorb(self, step: Step, inside: Sequence[Var]) -> bool:
        """Adds `step` to the formula, if it treats each row by itself."""
        name, (op, view) = step.primitive.name, self._values[inside[0]]
        found: tuple[int, View | None] = op, None
        if axes.only_moves_axes(step) or self._takes_everything(step):
            found = op, axes.after(step, view)
        elif name == "broadcast_in_dim":
            placed = dict(zip(step.params["broadcast_dimensions"], view))
            found = op, self._widened([tuple(placed.get(i, ()) for i in range(step.outvars[0].aval.ndim))], step)
        elif name in ELEMENTWISE:
            if wide := self._widened([self._values[var][1] for var in inside], step):
                operands = [self._operand(atom, wide) for atom in step.invars]
                is_bias = (
                    name == "add"
                    and operands[0] == self._heads[0].op
                    and step.outvars[0].aval.dtype == F32
                    and step.invars[1] is not inside[-1]
                    and self.builder.varies_along(self.classes, operands[1])
                )
                bias = Op(rows.add_bias, (self._half,), tuple(operands))
                found = self.builder.add(bias) if is_bias else self.builder.elementwise(step, operands), wide
        elif name in _REDUCTIONS:
            return self._reduce(step, op, view)
        elif name == "gather" and inside == [step.invars[0]]:
            found = self._pick(step, op, view)
        elif name == "slice" and inside[0] in self._unbranched:
            found = op, self._slice(step, op, view)
        if found[1] is not None:
            self._values[step.outvars[0]] = found[0], found[1]
        return found[1] is not None

    def _takes_everything(self, step: Step) -> bool:
        """Whether `step` indexes away an axis of size 1, as `take(0, axis=-1)` does."""
        if step.primitive.name != "gather" or tuple(step.params["slice_sizes"]) != step.invars[0].aval.shape:
            return False
        start = (
            value_of(self.facts.of(step.invars[1]).constant) if size(step.outvars[0]) == size(step.invars[0]) else None
        )
        return start is not None and not start.any()

    def _operand(self, atom: Atom, view: View) -> int:
        if isinstance(atom, Var) and atom in self._values:
            return self._values[atom][0]
        return self.builder.pull(atom, axes.of_operand(view, atom))

    def _widened(self, views: Sequence[View], step: Step) -> View | None:
        """The view of an elementwise result. The only axis that it may gain is that of the classes."""
        wide = []
        for dim, options in zip(step.outvars[0].aval.shape, zip(*views)):
            distinct = {leaves(axis) for axis in options if axis} or {() if dim == 1 else leaves(self.classes)}
            wide.append(distinct.pop())
            if distinct or extent(wide[-1]) != dim:
                return None
        return tuple(wide) if len(set(leaves(*wide))) == len(leaves(*wide)) else None

    def _reduce(self, step: Step, op: int, view: View) -> bool:
        class_axes, reduced = self._class_axes(view), step.params["axes"]
        if len(class_axes) != 1 or leaves(view[class_axes[0]]) != leaves(self.classes) or class_axes[0] not in reduced:
            return False
        if len(reduced) > 1 and step.primitive.name != "reduce_sum":
            return False
        plain = Op(rows.reduce, (step.primitive, portable(step.params), extent(self.classes)), (op,))
        op = self.builder.add(self._softmax_denominator(step) or self._one_hot_sum(step, op) or plain)
        if len(reduced) > 1:
            self.results[step.outvars[0]] = op, tuple(() if i in class_axes else a for i, a in enumerate(view)), reduced
        else:
            self._values[step.outvars[0]] = op, tuple(axis for i, axis in enumerate(view) if i not in reduced)
        return True

    def _softmax_denominator(self, step: Step) -> Op | None:
        exponential = step.primitive.name == "reduce_sum" and self.graph.producer(step.invars[0], "exp")
        shifted = exponential and self.graph.producer(exponential.invars[0], "sub")
        if (
            not shifted
            or step.invars[0].aval.dtype != F32
            or not all(x in self._values for x in variables(shifted.invars))
        ):
            return None
        operands = [self._values[x] for x in variables(shifted.invars)]
        if [bool(self._class_axes(view)) for _, view in operands] != [True, False]:
            return None
        return Op(rows.sum_of_exponentials, (extent(self.classes),), tuple(op for op, _ in operands))

    def _one_hot_sum(self, step: Step, op: int) -> Op | None:
        """`(one_hot(label) * x).sum(-1)`, which need not read all of `x`."""
        operands_of = self.builder.operands_of
        factors = operands_of(op, "mul") if step.primitive.name == "reduce_sum" else ()
        for hot, x in zip(factors, factors[::-1]):
            compared = [
                i for converted in operands_of(hot, "convert_element_type") for i in operands_of(converted, "eq")
            ]
            for counter, label in zip(compared, compared[::-1]):
                per_row = not self.builder.varies_along(self.classes, label) and self.builder.needs(label).isdisjoint(
                    head.op for head in self._heads
                )
                if self.builder.counts(counter, self.classes) and per_row:
                    return Op(rows.pick, (extent(self.classes), 0.0, False), (x, label))
        return None

    def _pick(self, step: Step, op: int, view: View) -> tuple[int, View | None]:
        """A gather of one class from each row."""
        numbers, indices = step.params["dimension_numbers"], step.invars[1]
        joined = self.graph.producer(indices, "concatenate")
        parts = joined.invars if joined and joined.params["dimension"] == indices.aval.ndim - 1 else [indices]
        if set(step.params["slice_sizes"]) != {1} or len(parts) != len(numbers.start_index_map):
            return op, None
        index_of = dict(zip(numbers.start_index_map, parts))
        along = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims))
        column = None
        for i, part in index_of.items():
            if leaves(view[i]) == leaves(self.classes):
                column = part
            elif (counted := self._counted_axis(part, extent(view[i]))) is not None:  # as in logits[arange(n), labels]
                along[i] = counted
            else:
                return op, None
        placed = {j: view[i] for i, j in along.items() if view[i]}
        index_view = tuple(placed.get(j, ()) for j in range(indices.aval.ndim))
        covered = set(leaves(*index_view)) == set(leaves(*view)) - set(leaves(self.classes))
        if column is None or not covered or tuple(map(extent, index_view)) != column.aval.shape:
            return op, None
        fills = step.params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP
        clips = step.params["mode"] == jax.lax.GatherScatterMode.CLIP
        params = extent(self.classes), step.params["fill_value"] if fills else None, clips
        picked = self.builder.add(Op(rows.pick, params, (op, self.builder.pull(column, index_view))))
        rest = iter(index_view)
        return picked, tuple(() if i in numbers.offset_dims else next(rest) for i in range(step.outvars[0].aval.ndim))

    def _counted_axis(self, atom: Atom, length: int) -> int | None:
        """The axis along which a constant counts from 0 to `length`."""
        value = value_of(self.facts.of(atom).constant)
        if value is None:
            return None
        counts: Any = np.indices(value.shape, sparse=True)
        return next((i for i, count in enumerate(counts) if count.size == length and (value == count).all()), None)

    def _slice(self, step: Step, op: int, view: View) -> View | None:
        """A slice of the rows, as in `logits[:, :-1]`, or of the first classes, before anything varies along them."""
        head, shape, (at, *split) = (
            self._unbranched[step.invars[0]],
            step.outvars[0].aval.shape,
            self._class_axes(view) or [-1],
        )
        strides = step.params["strides"] or [1] * len(shape)
        bounds = list(zip(step.params["start_indices"], step.params["limit_indices"], strides))
        before = (*view[:at], *view[at + 1 :])
        if (
            at < 0
            or split
            or leaves(view[at]) != leaves(self.classes)
            or self.builder.varies_along(leaves(*before), op)
        ):
            return None
        cuts_classes = shape[at] != extent(self.classes)
        if cuts_classes and (
            bounds[at] != (0, shape[at], 1) or len(self._heads) > 1 or self.builder.varies_along(self.classes)
        ):
            return None
        # The same slice of another head's logits gets the same axes.
        after = self._sliced.setdefault((tuple(map(leaves, before)), tuple(bounds)), axes.fresh(shape))
        self.classes = after[at] if cuts_classes else self.classes
        head.slice(before, (*bounds[:at], *bounds[at + 1 :]), (*after[:at], *after[at + 1 :]))
        return (*after[:at], self.classes, *after[at + 1 :])
