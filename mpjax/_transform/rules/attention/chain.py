"""Reads the steps between attention's two dots: the softmax, and what is done before and after it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mpjax._base.dtypes import F32
from mpjax._transform.analysis.constants import value_of
from mpjax._transform.analysis.facts import Facts
from mpjax._transform.ir import axes
from mpjax._transform.ir.axes import Axis, View, leaves
from mpjax._transform.ir.formula import portable
from mpjax._transform.ir.graph import Atom, Graph, Step
from mpjax._transform.ir.match import Mismatch, matches
from mpjax._transform.ir.primitives import ELEMENTWISE, FUSIBLE, size
from mpjax._transform.ops.attention.terms import Term


class Operand(NamedTuple):
    atom: Atom
    view: View


class Link(NamedTuple):
    """A step that changes the scores or the weights, which are its operand at `position`, with the given view."""

    step: Step
    position: int
    view: View


class Softmax(NamedTuple):
    """What a softmax reads.

    Attributes:
        scores: Its input, before any maximum is subtracted.
        axis: The axis that it normalises.
        sink: The score of one more exponential in the denominator, if there is one. A score of None is zero.
        summed: The mask of the exponentials that the denominator sums, if it has one.
    """

    scores: Operand
    axis: Axis
    sink: tuple[Operand | None] | None = None
    summed: Operand | None = None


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


def read_softmax(graph: Graph, facts: Facts, weights: Operand, total: Operand) -> Softmax:
    """The softmax whose exponentials are `weights`, and whose denominator is `total`."""
    total = Operand(*axes.source(graph, *total, broadcasts=True))
    options = [(total, None)] + [
        (beside(total.view, m["sum"]), m["more"]) for m in matches(graph, total.atom, ("add", "sum", "more"))
    ]
    found = next(((x, more) for summed, more in options if (x := _summed(graph, facts, weights, summed))), None)
    if found is None:
        raise Mismatch("its weights are not a plain softmax")
    (axis, mask), more = found
    exponent = Operand(graph.producer(weights.atom).invars[0], weights.view)  # type: ignore[union-attr]
    scores, shifts = _unshifted(graph, exponent, axis)
    if more is None:
        return Softmax(scores, axis, None, mask)
    atom, view = axes.source(graph, *beside(total.view, more), broadcasts=True)
    if not shifts and number_of(graph, facts, atom) == 1:
        return Softmax(scores, axis, (None,), mask)
    for pattern in (("exp", ("sub", "sink", "shift")), ("exp", ("neg", "shift"))):
        for m in matches(graph, atom, pattern):
            if len(shifts) == 1 and _same(_origin(graph, beside(view, m["shift"])), shifts[0]):
                return Softmax(scores, axis, (beside(view, m["sink"]) if "sink" in m else None,), mask)
    raise Mismatch("its weights are not a plain softmax")


def _unshifted(graph: Graph, scores: Operand, axis: Axis) -> tuple[Operand, list[Operand]]:
    """The scores before maxima were subtracted, and those. Any number that a whole row shares cancels."""
    scores = Operand(*axes.source(graph, *scores))
    step = graph.producer(scores.atom, "sub")
    if step and size(step.invars[0]) == size(scores.atom):
        shift = _origin(graph, beside(scores.view, step.invars[1]))
        small = graph.upstream(
            [shift.atom], lambda var: graph.producer(var, *FUSIBLE) and size(var) <= size(shift.atom)
        )
        if set(leaves(axis)).isdisjoint(leaves(*shift.view)) and any(graph.producer(x, "reduce_max") for x in small):
            scores, earlier = _unshifted(graph, Operand(step.invars[0], scores.view), axis)
            return scores, [shift, *earlier]
    return scores, []


def _origin(graph: Graph, operand: Operand) -> Operand:
    atom, view = axes.source(graph, *operand, broadcasts=True)
    step = graph.producer(atom, "stop_gradient")
    return _origin(graph, Operand(step.invars[0], view)) if step else Operand(atom, view)


def _same(a: Operand, b: Operand) -> bool:
    return a.atom is b.atom and axes.same(a.view, b.view)


def without_sink(graph: Graph, softmax: Softmax, weights: Operand) -> tuple[Softmax, Operand]:
    """If a score is joined to each row and its weight is sliced off again, the softmax and weights without it."""
    joined, cut = graph.producer(softmax.scores.atom, "concatenate"), graph.only_consumer(weights.atom)
    if not joined or len(joined.invars) != 2 or softmax.sink or not cut or cut.primitive.name != "slice":
        return softmax, weights
    view, at = softmax.scores.view, joined.params["dimension"]
    is_first = joined.invars[0].aval.shape[at] == 1
    scores, sink = joined.invars[::-1] if is_first else joined.invars
    starts = tuple(int(is_first and i == at) for i in range(len(view)))
    takes_rest = cut.outvars[0].aval.shape == scores.aval.shape and tuple(cut.params["start_indices"]) == starts
    if not (
        takes_rest and sink.aval.shape[at] == 1 and axes.same(view, weights.view) and leaves(view[at]) == softmax.axis
    ):
        return softmax, weights
    view = (*view[:at], *axes.fresh([scores.aval.shape[at]]), *view[at + 1 :])
    return Softmax(Operand(scores, view), view[at], (beside(view, sink),), softmax.summed), Operand(
        cut.outvars[0], view
    )


def beside(view: View, atom: Atom) -> Operand:
    """An operand of an elementwise step whose result has `view`."""
    return Operand(atom, axes.of_operand(view, atom))


def _summed(graph: Graph, facts: Facts, whole: Operand, part: Operand) -> tuple[Axis, Operand | None] | None:
    """The axis along which `part` is the sum of `whole`, broadcast back; and the sum's `where=`, if it has one."""
    atom, view = axes.source(graph, *part, broadcasts=True)
    if not (step := graph.producer(atom, "reduce_sum")):
        return None
    select = graph.producer(step.invars[0], "select_n")
    if select and (len(select.invars) != 3 or number_of(graph, facts, select.invars[1]) != 0):
        return None
    reduced = view_of(graph, select.invars[2] if select else step.invars[0], whole)
    if not reduced or not axes.same(tuple(a for i, a in enumerate(reduced) if i not in step.params["axes"]), view):
        return None
    return leaves(*(reduced[i] for i in step.params["axes"])), beside(reduced, select.invars[0]) if select else None


def view_of(graph: Graph, atom: Atom, origin: Operand) -> View | None:
    """The view of `atom`, if it is a rearrangement of `origin`."""
    if atom is origin.atom:
        return origin.view
    step = graph.producer(atom)
    before = step and axes.only_moves_axes(step) and view_of(graph, step.invars[0], origin)
    return axes.after(step, before) if before else None


def before_softmax(graph: Graph, facts: Facts, scores: Operand) -> tuple[Step, View, list[Link]]:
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
                return dot, dot_view, [*chain, Link(step, i, view)]
            except Mismatch as mismatch:
                why = mismatch
    raise why


def as_terms(
    graph: Graph, facts: Facts, chain: Sequence[Link], on_weights: bool
) -> Iterator[tuple[Term, Operand | None]]:
    """What a chain of steps does to the scores or the weights. Each term comes with its operand, and without an op."""
    for step, position, view in chain:
        name = step.primitive.name
        if len(step.invars) == 1:
            yield Term("apply", function=(step.primitive, portable(step.params))), None
            continue
        other = step.invars[3 - position if name == "select_n" else 1 - position]
        number = number_of(graph, facts, other)
        if name == "select_n":
            if number is None or step.invars[0].aval.dtype != bool:
                raise Mismatch("masked scores are replaced by something other than a constant")
            condition = beside(view, step.invars[0])
            for part in conjuncts(graph, facts, condition) if position == 2 else [condition]:
                yield Term("keep" if position == 2 else "drop", number=number), part
        elif name == "dot_general":
            paired = dict(zip(*step.params["dimension_numbers"][1][:: 1 if position else -1]))
            yield Term("mul"), Operand(other, tuple(view[paired[i]] for i in range(other.aval.ndim)))
        elif name in ("mul", "div") and number is not None and 0 < number < np.inf:
            yield Term("scale", number=number if name == "mul" else 1 / number), None
        elif name == "mul" and on_weights:
            yield from _factors(graph, facts, beside(view, other))
        else:
            yield Term(name), beside(view, other)


def _factors(graph: Graph, facts: Facts, factor: Operand) -> Iterator[tuple[Term, Operand | None]]:
    """A factor on the weights as terms. Dropout's is a boolean mask times a number."""
    atom, view = axes.source(graph, *factor, broadcasts=True)
    for name in ("mul", "div"):
        for m in matches(graph, atom, (name, "x", "number")):
            if atom.aval.dtype == F32 and 0 < (number := number_of(graph, facts, m["number"]) or 0) < np.inf:
                yield Term("scale", number=number if name == "mul" else 1 / number), None
                yield from _factors(graph, facts, beside(view, m["x"]))
                return
    cast = graph.producer(atom, "convert_element_type")
    if cast and cast.invars[0].aval.dtype == bool:
        yield Term("keep"), beside(view, cast.invars[0])
    else:
        yield Term("mul"), Operand(atom, view)


def conjuncts(graph: Graph, facts: Facts, mask: Operand) -> list[Operand]:
    """The masks that `mask` is the conjunction of, so that a causal one is seen beside a padding mask."""
    atom, view = axes.source(graph, *mask, broadcasts=True)
    inner, inner_view = atom, view
    # Flax stores masks as floats, which `where` compares with zero.
    while step := graph.producer(inner, "convert_element_type", "ne"):
        if step.primitive.name == "ne" and number_of(graph, facts, step.invars[1]) != 0:
            break
        operand = step.invars[0]
        inner, inner_view = axes.source(graph, operand, axes.of_operand(inner_view, operand), broadcasts=True)
    both = graph.producer(inner, "and")
    if both is None or inner.aval.dtype != bool:
        return [Operand(atom, view)]
    return [part for x in both.invars for part in conjuncts(graph, facts, beside(inner_view, x))]


def number_of(graph: Graph, facts: Facts, atom: Atom) -> float | None:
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
        number = number_of(graph, facts, step.invars[1]) or 0.0
        scale = number if step.primitive.name == "mul" or not number else 1 / number
        if 1 / 16 <= scale <= 1:
            return Operand(step.invars[0], view), scale
    return operand, 1.0


def _only_scales(dot: Step, weights: Atom) -> bool:
    """Whether a dot sums nothing and adds no axis, as an einsum with a mask of heads does."""
    (summed, _), (batch, _) = dot.params["dimension_numbers"]
    return not summed and all(x is weights or x.aval.ndim == len(batch) for x in dot.invars)


def after_softmax(graph: Graph, weights: Operand) -> tuple[Operand, list[Link]]:
    """The weights that the second dot reads, and the steps since the softmax with their position in each."""
    (atom, view), chain = weights, []
    while (step := graph.only_consumer(atom)) and (step.primitive.name != "dot_general" or _only_scales(step, atom)):
        positions = [i for i, operand in enumerate(step.invars) if operand is atom]
        linear = {"mul": ([0], [1]), "div": ([0],), "select_n": ([1], [2]), "dot_general": ([0], [1])}.get(
            step.primitive.name, ()
        )
        if axes.only_moves_axes(step):
            view = axes.after(step, view)
        elif positions in linear and size(step.outvars[0]) == size(atom) and len(step.invars) <= 3:
            chain.append(Link(step, positions[0], view))
            if step.primitive.name == "dot_general":
                batch = step.params["dimension_numbers"][1][positions[0]]
                view = (*(view[i] for i in batch), *(axis for i, axis in enumerate(view) if i not in batch))
        else:
            raise Mismatch(f"its weights pass through {step.primitive.name}")
        atom = step.outvars[0]
    if step is None:
        raise Mismatch("its weights are used elsewhere too")
    return Operand(atom, view), chain
