"""Recognises scaled dot-product attention by its data flow: a dot, scales and masks, a softmax, a dot."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpjax._transform.constants import value_of
from mpjax._transform.decisions import Decision
from mpjax._transform.facts import Facts
from mpjax._transform.graph import Atom, Graph, Rewrite, Step
from mpjax._transform.kernels import axes
from mpjax._transform.kernels.attention import blocked, fused, masks
from mpjax._transform.kernels.attention.masks import Term
from mpjax._transform.kernels.axes import Axis, Layout, Mismatch, View, extent, leaves
from mpjax._transform.kernels.formula import Builder, Formula, portable
from mpjax._transform.primitives import ELEMENTWISE, FUSIBLE, size
from mpjax._transform.product import F32


class _Operand(NamedTuple):
    atom: Atom
    view: View


def candidates(graph: Graph, decisions: dict[Step, Decision]) -> Iterator[tuple[Step, Sequence[Step]]]:
    """The divisions that end a softmax between two dots."""
    for step in graph.steps:
        if step.primitive.name == "div" and graph.producer(step.invars[0], "exp"):
            first = _nearest_dot(step, lambda s: [graph.producer(x) for x in s.invars if size(x) == size(s.outvars[0])])
            second = _nearest_dot(step, lambda s: graph.consumers(s.outvars[0]))
            if first in decisions and second in decisions:
                yield step, (first, second)


def _nearest_dot(start: Step, neighbours: Any) -> Step | None:
    steps = [start]
    for step in steps:
        if step.primitive.name == "dot_general":
            return step
        if step.primitive.name in FUSIBLE and len(steps) < 100:
            steps.extend(s for s in neighbours(step) if s is not None and s.outvars and s not in steps)
    return None


def match(
    graph: Graph, facts: Facts, decisions: dict[Step, Decision], division: Step
) -> tuple[Rewrite, Sequence[Step], str]:
    """The fused form of the attention around a softmax."""
    weights = _Operand(division.outvars[0], axes.fresh(division.outvars[0].aval.shape))
    scores, keys_axis = _softmax_input(graph, facts, division, weights.view)
    first, scores_view, chain = _scores(graph, facts, scores)
    weights, after = _weights(graph, weights)
    second, value, result_view, width = _weighted_sum(graph, weights, keys_axis)
    query, key, shared, query_axes = _dot_operands(first, scores_view, keys_axis, width)
    for dot in (first, second):
        if decisions[dot].rounding is None:
            raise Mismatch(f"one of its products stays as written: {decisions[dot].reason.value}")
        if dot.outvars[0].aval.dtype != F32:
            raise Mismatch("the program casts its results itself")

    query, before = _unscaled(graph, facts, query)
    key, also_before = _unscaled(graph, facts, _Operand(*axes.source(graph, *key, broadcasts=True)))
    value = _Operand(*axes.source(graph, *value, broadcasts=True))
    builder = Builder(graph)
    on_scores = (Term("scale", number=before * also_before), *_terms(graph, facts, builder, chain))
    on_weights = tuple(_terms(graph, facts, builder, after))
    if any(term.kind in ("keep", "drop") and term.number for term in on_weights):
        raise Mismatch("some of its weights are replaced by a constant")

    batch, length, heads, group = _roles(shared, query_axes, query, {*leaves(*key.view, *value.view)}, keys_axis)
    formula, extra = builder.finish((*batch, heads, group, length, keys_axis))
    query_view, key_view = (*batch, length, heads, group, width), (*batch, keys_axis, heads, width)
    layouts = (
        Layout.between(query.view, query_view, full=True),
        Layout.between(key.view, key_view, full=True),
        Layout.between(value.view, key_view, full=True),
        Layout.between(query_view, result_view, full=True),
    )
    known = [facts.of(atom).constant for atom in extra]
    sizes = extent(length), extent(keys_axis), extent(width)
    kernel, spec, detail = _choose_kernel(formula, on_scores, on_weights, known, sizes)
    apply = functools.partial(kernel, layouts, spec, decisions[first].rounding.half)  # type: ignore[union-attr]
    rewrite = Rewrite(apply, [query.atom, key.atom, value.atom, *extra], second.outvars, second.source_info, second.ctx)
    return rewrite, (first, second), detail + (f", {extent(group)} queries a key" if extent(group) > 1 else "")


def _choose_kernel(
    formula: Formula,
    on_scores: tuple[Term, ...],
    on_weights: tuple[Term, ...],
    known: Sequence[Any],
    sizes: Sequence[int],
) -> tuple[Any, Any, str]:
    """cuDNN if it computes this function, else blocks if it is long enough; with the settings and a description."""
    queries, keys, width = sizes
    try:
        if on_weights:
            raise Mismatch("its weights are changed after the softmax, as by dropout")
        if width % 8 or width > 256:
            raise Mismatch(f"cuDNN takes head sizes that are multiples of 8 up to 256, not {width}")
        if min(queries, keys) == 1:
            raise Mismatch("there is only one query or one key")
        mask = masks.classify(formula, on_scores, known, (queries, keys))
        return fused.attend, mask, str(mask)
    except Mismatch as why:
        if min(queries, keys) < blocked.MIN_LENGTH:
            raise
        blocks = blocked.choose_blocks(queries, keys, *masks.band(formula, on_scores, known, (queries, keys)))
        return blocked.attend, blocked.Spec(formula, on_scores, on_weights, blocks), f"in XLA, as {why}"


def _softmax_input(graph: Graph, facts: Facts, division: Step, view: View) -> tuple[_Operand, Axis]:
    """The scores, and the axis along which they are normalised."""
    exponentials, total = division.invars
    normalised = _reduced(graph, facts, _Operand(exponentials, view), total, "reduce_sum")
    if normalised is None:
        raise Mismatch("its weights are not a plain softmax")
    scores = _Operand(*axes.source(graph, graph.producer(exponentials).invars[0], view))  # type: ignore[union-attr]
    if shift := graph.producer(scores.atom, "sub"):
        unshifted = _Operand(shift.invars[0], scores.view)
        if (axis := _reduced(graph, facts, unshifted, shift.invars[1], "reduce_max")) and leaves(axis) == leaves(
            normalised
        ):
            scores = unshifted
    return scores, normalised


def _reduced(graph: Graph, facts: Facts, whole: _Operand, atom: Atom, reduction: str) -> Axis | None:
    """The axis along which `atom` is the `reduction` of `whole`, broadcast back."""
    atom, view = axes.source(graph, atom, axes.of_operand(whole.view, atom), broadcasts=True)
    while reduction == "reduce_max" and (step := graph.producer(atom, "stop_gradient", "max")):
        operands = [x for x in step.invars if _number(graph, facts, x) != -np.inf]
        if len(operands) != 1:
            return None
        atom, view = axes.source(graph, operands[0], view, broadcasts=True)
    step = graph.producer(atom, reduction)
    reduced = step and _view_of(graph, step.invars[0], _Operand(*axes.source(graph, *whole)))
    if not step or not reduced:
        return None
    kept = tuple(axis for i, axis in enumerate(reduced) if i not in step.params["axes"])
    return leaves(*(reduced[i] for i in step.params["axes"])) if axes.same(kept, view) else None


def _view_of(graph: Graph, atom: Atom, origin: _Operand) -> View | None:
    """The view of `atom`, if it is a rearrangement of `origin`."""
    if atom is origin.atom:
        return origin.view
    step = graph.producer(atom)
    before = step and axes.only_moves_axes(step) and _view_of(graph, step.invars[0], origin)
    return axes.after(step, before) if before else None


def _scores(graph: Graph, facts: Facts, scores: _Operand) -> tuple[Step, View, list[tuple[Step, int, View]]]:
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
                dot, dot_view, chain = _scores(graph, facts, _Operand(step.invars[i], view))
                return dot, dot_view, [*chain, (step, i, view)]
            except Mismatch as mismatch:
                why = mismatch
    raise why


def _terms(graph: Graph, facts: Facts, builder: Builder, chain: Sequence[Any]) -> Iterator[Term]:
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
            condition = _Operand(step.invars[0], axes.of_operand(view, step.invars[0]))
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


def _conjuncts(graph: Graph, facts: Facts, mask: _Operand) -> list[_Operand]:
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
        return [_Operand(atom, view)]
    return [part for x in both.invars for part in _conjuncts(graph, facts, _Operand(x, axes.of_operand(inner_view, x)))]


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


def _unscaled(graph: Graph, facts: Facts, operand: _Operand) -> tuple[_Operand, float]:
    """Queries or keys before they are scaled down, which the kernel does at no cost, and that scale."""
    atom, view = axes.source(graph, *operand)
    step = graph.producer(atom, "mul", "div")
    if step and atom.aval.dtype == F32 and size(step.invars[0]) == size(atom):
        number = _number(graph, facts, step.invars[1]) or 0.0
        scale = number if step.primitive.name == "mul" or not number else 1 / number
        if 1 / 16 <= scale <= 1:
            return _Operand(step.invars[0], view), scale
    return operand, 1.0


def _weights(graph: Graph, weights: _Operand) -> tuple[_Operand, list[tuple[Step, int, View]]]:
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
    return _Operand(atom, view), chain


def _weighted_sum(graph: Graph, weights: _Operand, keys_axis: Axis) -> tuple[Step, _Operand, View, Axis]:
    """The second dot, its values, the view of its result, and the axis of one head."""
    atom, view = weights
    (step,) = graph.consumers(atom)  # type: ignore[arg-type]
    side = 0 if step.invars[0] is atom else 1
    contracted, batch = step.params["dimension_numbers"]
    value = step.invars[1 - side]
    paired = dict(zip((*contracted[1 - side], *batch[1 - side]), (*contracted[side], *batch[side])))
    value_view = tuple(view[paired[i]] if i in paired else axis for i, axis in enumerate(axes.fresh(value.aval.shape)))
    if value is atom or set(leaves(*(view[i] for i in contracted[side]))) != set(leaves(keys_axis)):
        raise Mismatch("the softmax and the sum run over different axes")
    free = [tuple(axis for i, axis in enumerate(view) if i not in paired.values())]
    free.insert(1 - side, tuple(axis for i, axis in enumerate(value_view) if i not in paired))
    result = (*(view[i] for i in batch[side]), *free[0], *free[1])
    return step, _Operand(value, value_view), result, leaves(*free[1 - side])


def _dot_operands(dot: Step, view: View, keys_axis: Axis, width: Axis) -> tuple[_Operand, _Operand, View, View]:
    """The queries and keys of the first dot, the axes that they share, and those that only the queries have."""
    contracted, batch = dot.params["dimension_numbers"]
    shared, rest = view[: len(batch[0])], list(view[len(batch[0]) :])
    if len(contracted[0]) != 1 or dot.invars[0].aval.shape[contracted[0][0]] != extent(width):
        raise Mismatch("its keys and values differ in head size")
    operands, free = [], []
    for side, atom in enumerate(dot.invars):
        known = {contracted[side][0]: width, **dict(zip(batch[side], shared))}
        free.append(tuple(rest.pop(0) for i in range(atom.aval.ndim) if i not in known))
        own = iter(free[side])
        operands.append(_Operand(atom, tuple(known[i] if i in known else next(own) for i in range(atom.aval.ndim))))
    for side in (1, 0):
        if set(leaves(*free[side])) == set(leaves(keys_axis)):
            return operands[1 - side], operands[side], shared, free[1 - side]
    raise Mismatch("the softmax does not run over the keys")


def _roles(
    shared: View, own: View, query: _Operand, in_keys: set[Any], keys_axis: Axis
) -> tuple[View, Axis, Axis, Axis]:
    """Sorts the axes into batch, query position, key head, and queries that share a key head."""
    lengths = [axis for axis in own if in_keys.isdisjoint(leaves(axis))]
    length = max(lengths, key=lambda axis: (extent(axis) == extent(keys_axis), extent(axis)), default=())
    order = leaves(*query.view)
    batch = sorted(filter(None, shared), key=lambda axis: order.index(leaves(axis)[0]))
    # Which is which changes only the transposes around the kernel.
    has_heads = len(shared) > 1 or (
        batch and length and order.index(leaves(length)[0]) < order.index(leaves(batch[0])[0])
    )
    others = leaves(batch.pop() if batch and has_heads else (), *(axis for axis in own if axis is not length))
    heads, group = (tuple(f for f in others if (f in in_keys) == wanted) for wanted in (True, False))
    return tuple(batch), length, heads, group
