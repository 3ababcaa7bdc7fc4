"""Reads the steps between attention's two dots: the softmax, and what is done before and after it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpjax._base.dtypes import F32
from mpjax._transform.analysis.constants import value_of
from mpjax._transform.analysis.facts import Facts
from mpjax._transform.ir import axes
from mpjax._transform.ir.axes import Axis, View, leaves
from mpjax._transform.ir.formula import Builder, portable
from mpjax._transform.ir.graph import Atom, Graph, Step
from mpjax._transform.ir.match import Mismatch
from mpjax._transform.ir.primitives import ELEMENTWISE, size
from mpjax._transform.rules.attention.masks import Term


class Operand(NamedTuple):
    atom: Atom
    view: View


def exponential(graph: Graph, division: Step) -> Step | None:
    """The `exp` that `division` divides, or whose product with the values it does."""
    dot = _moved_from(graph, division.invars[0], "dot_general")
    late = (_moved_from(graph, operand, "exp") for operand in dot.invars) if dot else ()
    return graph.producer(division.invars[0], "exp") or next(filter(None, late), None)


def multiplied(graph: Graph, exponentials: Operand, product: Atom) -> tuple[Operand, Step]:
    """`exponentials` as the dot behind `product` reads them, and that dot."""
    dot = _moved_from(graph, product, "dot_general")
    assert dot is not None
    return next(Operand(x, view) for x in dot.invars if (view := view_of(graph, x, exponentials))), dot


def _moved_from(graph: Graph, atom: Atom, name: str) -> Step | None:
    """The step of that name whose result `atom` is a rearrangement of."""
    while (step := graph.producer(atom)) and axes.only_moves_axes(step):
        atom = step.invars[0]
    return graph.producer(atom, name)


def softmax_input(graph: Graph, facts: Facts, weights: Operand, total: Operand) -> tuple[Operand, Axis]:
    """The scores whose exponentials are `weights`, and the axis along which `total` sums those."""
    exponentials, view = weights
    normalised = _reduced(graph, facts, weights, total, "reduce_sum")
    if normalised is None:
        raise Mismatch("its weights are not a plain softmax")
    scores = Operand(*axes.source(graph, graph.producer(exponentials).invars[0], view))  # type: ignore[union-attr]
    if shift := graph.producer(scores.atom, "sub"):
        unshifted = Operand(shift.invars[0], scores.view)
        axis = _reduced(graph, facts, unshifted, beside(scores.view, shift.invars[1]), "reduce_max")
        if axis and leaves(axis) == leaves(normalised):
            scores = unshifted
    return scores, normalised


def beside(view: View, atom: Atom) -> Operand:
    """An operand of an elementwise step whose result has `view`."""
    return Operand(atom, axes.of_operand(view, atom))


def _reduced(graph: Graph, facts: Facts, whole: Operand, part: Operand, reduction: str) -> Axis | None:
    """The axis along which `part` is the `reduction` of `whole`, broadcast back."""
    atom, view = axes.source(graph, *part, broadcasts=True)
    while reduction == "reduce_max" and (step := graph.producer(atom, "stop_gradient", "max")):
        operands = [x for x in step.invars if _number(graph, facts, x) != -np.inf]
        if len(operands) != 1:
            return None
        atom, view = axes.source(graph, operands[0], view, broadcasts=True)
    step = graph.producer(atom, reduction)
    reduced = step and view_of(graph, step.invars[0], Operand(*axes.source(graph, *whole)))
    if not step or not reduced:
        return None
    kept = tuple(axis for i, axis in enumerate(reduced) if i not in step.params["axes"])
    return leaves(*(reduced[i] for i in step.params["axes"])) if axes.same(kept, view) else None


def view_of(graph: Graph, atom: Atom, origin: Operand) -> View | None:
    """The view of `atom`, if it is a rearrangement of `origin`."""
    if atom is origin.atom:
        return origin.view
    step = graph.producer(atom)
    before = step and axes.only_moves_axes(step) and view_of(graph, step.invars[0], origin)
    return axes.after(step, before) if before else None


def before_softmax(graph: Graph, facts: Facts, scores: Operand) -> tuple[Step, View, list[tuple[Step, int, View]]]:
    """The first dot, the view of its result, and the steps after it with the position of the scores in each."""
    atom, view = axes.source(graph, *scores)
    step = graph.producer(atom)
    if step is None or atom.aval.dtype != F32:
        raise Mismatch("its scores are not a float32 dot")
    if step.primitive.name == "dot_general":
        return step, view, []
    positions = {"add": (0, 1), "mul": (0, 1), "sub": (0,), "div": (0,), "select_n": (1, 2)}.get(step.primitive.name)
    if step.primitive.name in ELEMENTWISE and len(step.invars) == 1:
        positions = (0,)
    if positions is None or len(step.invars) > 3:
        raise Mismatch(f"its scores pass through {step.primitive.name}")
    why = Mismatch("its scores are not a dot")
    for i in positions:
        if size(step.invars[i]) == size(atom) and facts.of(step.invars[i]).activation:
            try:
                dot, dot_view, chain = before_softmax(graph, facts, Operand(step.invars[i], view))
                return dot, dot_view, [*chain, (step, i, view)]
            except Mismatch as mismatch:
                why = mismatch
    raise why


def as_terms(graph: Graph, facts: Facts, builder: Builder, chain: Sequence[Any]) -> Iterator[Term]:
    """What a chain of steps does to the scores or the weights."""
    for step, position, view in chain:
        name = step.primitive.name
        if len(step.invars) == 1:
            yield Term("apply", function=(step.primitive, portable(step.params)))
            continue
        other = step.invars[3 - position if name == "select_n" else 1 - position]
        number = _number(graph, facts, other)
        if name == "select_n":
            if number is None or step.invars[0].aval.dtype != bool:
                raise Mismatch("masked scores are replaced by something other than a constant")
            condition = beside(view, step.invars[0])
            for part in _conjuncts(graph, facts, condition) if position == 2 else [condition]:
                yield Term("keep" if position == 2 else "drop", builder.pull(*part), number)
        elif name in ("mul", "div") and number is not None and 0 < number < np.inf:
            yield Term("scale", number=number if name == "mul" else 1 / number)
        else:
            operand = axes.source(graph, other, axes.of_operand(view, other), broadcasts=True)
            yield Term(
                name, builder.pull(*operand), learned=name == "add" and _is_table_lookup(graph, facts, operand[0])
            )


def _is_table_lookup(graph: Graph, facts: Facts, atom: Atom) -> bool:
    """Whether `atom` repeats the entries of a table of weights, as opposed to one of constants or of masks."""
    gather = graph.producer(atom, "gather")
    if gather is None or facts.of(gather.invars[0]).constant or not facts.of(gather.invars[1]).constant:
        return False
    return size(gather.invars[0]) < size(atom) and set(gather.params["slice_sizes"][:-1]) <= {1}


def _conjuncts(graph: Graph, facts: Facts, mask: Operand) -> list[Operand]:
    """The masks that `mask` is the conjunction of, so that a causal one is seen beside a padding mask."""
    atom, view = axes.source(graph, *mask, broadcasts=True)
    inner, inner_view = atom, view
    # Flax stores masks as floats, which `where` compares with zero.
    while step := graph.producer(inner, "convert_element_type", "ne"):
        if step.primitive.name == "ne" and _number(graph, facts, step.invars[1]) != 0:
            break
        operand = step.invars[0]
        inner, inner_view = axes.source(graph, operand, axes.of_operand(inner_view, operand), broadcasts=True)
    both = graph.producer(inner, "and")
    if both is None or inner.aval.dtype != bool:
        return [Operand(atom, view)]
    return [part for x in both.invars for part in _conjuncts(graph, facts, beside(inner_view, x))]


def _number(graph: Graph, facts: Facts, atom: Atom) -> float | None:
    """The value of an array that repeats one constant."""
    while size(atom) > 1 and (
        step := graph.producer(atom, "broadcast_in_dim", "convert_element_type", "pvary", "transpose", "reshard")
    ):
        if step.primitive.name == "convert_element_type" and not axes.only_moves_axes(step):
            break
        atom = step.invars[0]
    value = value_of(facts.of(atom).constant) if size(atom) == 1 else None
    return None if value is None else float(value.item())


def without_scale(graph: Graph, facts: Facts, operand: Operand) -> tuple[Operand, float]:
    """Queries or keys before they are scaled down, which the kernel does at no cost, and that scale."""
    atom, view = axes.source(graph, *operand)
    step = graph.producer(atom, "mul", "div")
    if step and atom.aval.dtype == F32 and size(step.invars[0]) == size(atom):
        number = _number(graph, facts, step.invars[1]) or 0.0
        scale = number if step.primitive.name == "mul" or not number else 1 / number
        if 1 / 16 <= scale <= 1:
            return Operand(step.invars[0], view), scale
    return operand, 1.0


def after_softmax(graph: Graph, weights: Operand) -> tuple[Operand, list[tuple[Step, int, View]]]:
    """The weights that the second dot reads, and the steps since the softmax with their position in each."""
    (atom, view), chain = weights, []
    while (step := graph.only_consumer(atom)) and step.primitive.name != "dot_general":  # type: ignore[arg-type]
        positions = [i for i, operand in enumerate(step.invars) if operand is atom]
        linear = {"mul": ([0], [1]), "div": ([0],), "select_n": ([1], [2])}.get(step.primitive.name, ())
        if axes.only_moves_axes(step):
            view = axes.after(step, view)
        elif positions in linear and size(step.outvars[0]) == size(atom) and len(step.invars) <= 3:
            chain.append((step, positions[0], view))
        else:
            raise Mismatch(f"its weights pass through {step.primitive.name}")
        atom = step.outvars[0]
    if step is None:
        raise Mismatch("its weights are used elsewhere too")
    return Operand(atom, view), chain
