"""Elementwise and row-wise work lifted out of a graph, so that it can run in another layout or on a part."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mpjax._base.internals import varying_axes
from mpjax._transform.ir import axes
from mpjax._transform.ir.axes import Layout, View
from mpjax._transform.ir.graph import Atom, Graph, Step
from mpjax._transform.ir.primitives import ANNOTATIONS, ELEMENTWISE, LAYOUT, size

# How far upstream a mask or a one-hot label is followed, in search of the small arrays that it is made from.
_DEPTH = 12


class Op(NamedTuple):
    """`function(*params, *operands)`, the operands being earlier ops. With no function it is an input."""

    function: Callable[..., Any] | None = None
    params: tuple[Any, ...] = ()
    operands: tuple[int, ...] = ()


class Formula(NamedTuple):
    """A hashable program whose values all have the same axes, of full size or of size 1.

    Attributes:
        ops: The steps.
        inputs: For each input that comes from the graph: its op, type and way into the common layout.
        counters: The same for each `iota`.
    """

    ops: tuple[Op, ...]
    inputs: tuple[tuple[int, Any, Layout], ...]
    counters: tuple[tuple[int, Any, Layout], ...]

    def arrange(self, args: Sequence[Any]) -> dict[int, Any]:
        """The values of the input ops. Arguments that are None are left out."""
        given = zip(self.inputs, args, strict=True)
        values = {op: layout(jnp.asarray(x, dtype)) for (op, dtype, layout), x in given if x is not None}
        for op, dtype, layout in self.counters:
            values[op] = layout(jnp.arange(math.prod(layout.split)).astype(dtype))
        return values

    def needs(self, results: Sequence[int]) -> set[int]:
        """The ops on which `results` depend."""
        needed = set(results)
        for i in reversed(range(len(self.ops))):
            if i in needed:
                needed.update(self.ops[i].operands)
        return needed

    def run(self, inputs: Mapping[int, Any], results: Sequence[int]) -> list[Any]:
        """The values of the ops in `results`."""
        values = dict(inputs)
        for i in sorted(self.needs(results) - values.keys()):
            function, params, operands = self.ops[i]
            assert function is not None
            values[i] = function(*params, *vary_alike(*(values[j] for j in operands)))
        return [values[i] for i in results]


class Builder:
    """Collects a formula. Layouts are settled last, since a later reshape may still cut a factor."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.ops: list[Op] = []
        self.inputs: list[tuple[int, Atom, View]] = []
        self._counters: list[tuple[int, Atom, View]] = []
        self._costs: dict[int, int] = {}
        self._pulled: dict[tuple[int, View], int] = {}

    def add(self, op: Op) -> int:
        """Appends an op."""
        self.ops.append(op)
        return len(self.ops) - 1

    def elementwise(self, step: Step, operands: Sequence[int]) -> int:
        """Appends the op for an elementwise step."""
        return self.add(Op(_elementwise, (step.primitive, portable(step.params)), tuple(operands)))

    def pull(self, atom: Atom, view: View, depth: int = _DEPTH) -> int:
        """The op for a value of the graph, made from its smallest ingredients."""
        atom, view = axes.source(self.graph, atom, view, broadcasts=True)
        if (id(atom), view) not in self._pulled:
            step = self.graph.producer(atom)
            if (
                step
                and step.primitive.name in ELEMENTWISE
                and depth
                and self._cost(step.invars, depth - 1) <= _bytes(atom)
            ):
                op = self.elementwise(step, [self.pull(x, axes.of_operand(view, x), depth - 1) for x in step.invars])
            elif step and step.primitive.name == "iota":
                op = self.add(Op())
                self._counters.append((op, atom, (view[step.params["dimension"]],)))
            else:
                op = self.add(Op())
                self.inputs.append((op, atom, view))
            self._pulled[id(atom), view] = op
        return self._pulled[id(atom), view]

    def _cost(self, atoms: Sequence[Atom], depth: int) -> int:
        """The bytes of the smallest arrays that `atoms` can be made from. Random bits are larger than their mask."""
        for atom in atoms:
            if id(atom) not in self._costs:
                step = self.graph.producer(atom, "iota", *ELEMENTWISE, *LAYOUT, *ANNOTATIONS) if depth else None
                less = step.primitive.name in ELEMENTWISE if step else 0
                self._costs[id(atom)] = min(
                    _bytes(atom), self._cost(step.invars, depth - less) if step else _bytes(atom)
                )
        return sum(self._costs[id(atom)] for atom in atoms)

    def operands_of(self, op: int, name: str) -> tuple[int, ...]:
        """The operands of `op`, if it is the elementwise primitive `name`."""
        function, params, operands = self.ops[op]
        return operands if function is _elementwise and params[0].name == name else ()

    def needs(self, *results: int) -> set[int]:
        """The ops on which `results` depend."""
        return Formula(tuple(self.ops), (), ()).needs(results)

    def counts(self, op: int, axis: axes.Axis) -> bool:
        """Whether `op` is the integers from zero along `axis`."""
        return any(
            i == op and axes.same(view, (axis,)) and atom.aval.dtype == jnp.int32 for i, atom, view in self._counters
        )

    def varies_along(self, factors: axes.Axis, op: int | None = None) -> bool:
        """Whether any input, or any input of `op`, varies along one of `factors`."""
        needed = range(len(self.ops)) if op is None else self.needs(op)
        views = [view for i, _, view in (*self.inputs, *self._counters) if i in needed]
        return any(set(axes.leaves(*view)) & set(axes.leaves(factors)) for view in views)

    def finish(self, target: View) -> tuple[Formula, list[Atom]]:
        """The formula in the layout `target`, and the values that it takes."""
        inputs, counters = (
            tuple((op, atom.aval.dtype, Layout.between(view, target)) for op, atom, view in kind)
            for kind in (self.inputs, self._counters)
        )
        return Formula(tuple(self.ops), inputs, counters), [atom for _, atom, _ in self.inputs]


def _bytes(atom: Atom) -> int:
    return size(atom) * atom.aval.dtype.itemsize if size(atom) > 1 else 0


def portable(params: Mapping[str, Any]) -> tuple[tuple[str, Any], ...]:
    """A step's parameters without the shardings, which name axes by position."""
    return tuple((name, None if name.endswith("sharding") else value) for name, value in params.items())


def vary_alike(*arrays: Any) -> list[Any]:
    """Inside `shard_map`, marks each array as varying along all the mesh axes that any of them does."""
    every = frozenset().union(*map(varying_axes, arrays))
    return [jax.lax.pcast(x, tuple(more), to="varying") if (more := every - varying_axes(x)) else x for x in arrays]


def _elementwise(primitive: Any, params: Any, *operands: Any) -> jax.Array:
    return primitive.bind(*jnp.broadcast_arrays(*operands), **dict(params))
