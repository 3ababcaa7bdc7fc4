"""Recognises scaled dot-product attention by its data flow: a dot, scales and masks, a softmax, a dot."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from mpjax._base.dtypes import F32
from mpjax._transform.ir import axes
from mpjax._transform.ir.axes import Axis, Layout, View, extent, leaves
from mpjax._transform.ir.graph import Graph, Rewrite, Step
from mpjax._transform.ir.match import Mismatch, matches
from mpjax._transform.ir.primitives import FUSIBLE, size
from mpjax._transform.ops.attention.terms import Term
from mpjax._transform.rules.attention import chain
from mpjax._transform.rules.attention.chain import Operand
from mpjax._transform.rules.attention.choice import Chooser, Roles
from mpjax._transform.rules.attention.prepare import Attention
from mpjax._transform.rules.rule import Context, Rule


def _match(context: Context, division: Step) -> Sequence[Step]:
    """The fused form of the attention around a softmax."""
    graph, facts = context.graph, context.facts
    exp = chain.exponential(graph, division)
    if exp is None or not _is_between_dots(graph, exp):
        return ()
    exponentials = Operand(exp.outvars[0], axes.fresh(exp.outvars[0].aval.shape))
    numerator, total = division.invars
    divides_late = numerator is not exponentials.atom
    if numerator.aval.shape != division.outvars[0].aval.shape:
        raise Mismatch("its weights are not a plain softmax")
    if divides_late:
        (weights, second), after = chain.multiplied(graph, exponentials, numerator), list[Any]()
        value, result_view, width, summed = _weighted_sum(second, weights)
        result_view = chain.view_of(graph, numerator, Operand(second.outvars[0], result_view)) or ()
        softmax = chain.read_softmax(graph, facts, exponentials, chain.beside(result_view, total))
    else:
        softmax = chain.read_softmax(graph, facts, exponentials, chain.beside(exponentials.view, total))
        softmax, weights = chain.without_sink(graph, softmax, Operand(division.outvars[0], exponentials.view))
        weights, after = chain.after_softmax(graph, weights)
        (second,) = graph.consumers(weights.atom)
        value, result_view, width, summed = _weighted_sum(second, weights)
    keys_axis = softmax.axis
    if set(leaves(summed)) != set(leaves(keys_axis)):
        raise Mismatch("the softmax and the sum run over different axes")
    first, scores_view, before = chain.before_softmax(graph, facts, softmax.scores)
    query, key, shared, query_axes, depth = _dot_operands(first, scores_view, keys_axis)
    if not shared and extent(depth) != extent(width):  # a gate between two weights, whose gradients stay float32
        raise Mismatch("its keys and values differ in size, and it has neither heads nor a batch")
    for dot in (first, second):
        if dot.rounding is None:
            raise Mismatch(f"one of its products stays as written: {dot.reason.value}")
        if dot.outvars[0].aval.dtype != F32:
            raise Mismatch("the program casts its results itself")
        if not size(dot.outvars[0]):
            raise Mismatch("it is empty")

    query, of_queries = chain.without_scale(graph, facts, query)
    key, of_keys = chain.without_scale(graph, facts, Operand(*axes.source(graph, *key, broadcasts=True)))
    value = Operand(*axes.source(graph, *value, broadcasts=True))
    on_scores = [(Term("scale", number=of_queries * of_keys), None), *chain.as_terms(graph, facts, before, False)]
    chooser = Chooser(context, softmax, on_scores, list(chain.as_terms(graph, facts, after, True)))

    batch, length, heads, group = _roles(shared, query_axes, query, {*leaves(*key.view, *value.view)}, keys_axis)
    per_query, per_key = (*batch, length, heads, group), (*batch, keys_axis, heads)
    layouts = (
        Layout.between(query.view, (*per_query, depth), full=True),
        Layout.between(key.view, (*per_key, depth), full=True),
        Layout.between(value.view, (*per_key, width), full=True),
        Layout.between((*per_query, width), result_view, full=True),
    )
    roles = Roles(batch, heads, group, length, keys_axis)
    apply, extra, detail = chooser.choose(layouts, roles, max(extent(depth), extent(width)))
    detail += f", {extent(group)} queries a key" if extent(group) > 1 else ""
    last = division if divides_late else second
    for found in matches(graph, key.atom, ("add", "x", "bias")) if apply.ignores_key_bias else ():
        is_shared = set(leaves(*axes.of_operand(key.view, found["bias"]))).isdisjoint(leaves(keys_axis))
        if is_shared and found["x"].aval == key.atom.aval:
            operands = [query.atom, found["x"], value.atom, found["bias"], *extra]
            return [Rewrite.of(last, functools.partial(_with_key_bias, apply), operands, detail)]
    return [Rewrite.of(last, apply, [query.atom, key.atom, value.atom, *extra], detail)]


def _with_key_bias(attention: Attention, q: Any, k: Any, v: Any, bias: Any, *others: Any) -> list[jax.Array]:
    """The softmax cancels what is added to every key, so its gradient is zero. Summing it would give only noise."""
    return attention(q, k + jax.lax.stop_gradient(bias), v, *others)


ATTENTION = Rule("attention", "attention runs as one kernel", {"div"}, _match, is_kernel=True)


def _is_between_dots(graph: Graph, step: Step) -> bool:
    before = graph.upstream(
        step.invars, lambda var: graph.producer(var, *FUSIBLE) and size(var) >= size(step.outvars[0]) / 2
    )
    after = graph.downstream(step.outvars, lambda reader: reader.primitive.name in FUSIBLE)
    return any(graph.producer(var, "dot_general") for var in before) and any(
        reader.primitive.name == "dot_general" for var in after for reader in graph.consumers(var)
    )


def _weighted_sum(step: Step, weights: Operand) -> tuple[Operand, View, Axis, Axis]:
    """Of the second dot: its values, the view of its result, the axis of one head, and the axis that it sums."""
    atom, view = weights
    side = 0 if step.invars[0] is atom else 1
    contracted, batch = step.params["dimension_numbers"]
    value = step.invars[1 - side]
    paired = dict(zip((*contracted[1 - side], *batch[1 - side]), (*contracted[side], *batch[side])))
    value_view = tuple(view[paired[i]] if i in paired else axis for i, axis in enumerate(axes.fresh(value.aval.shape)))
    if value is atom:
        raise Mismatch("its weights are its values too")
    free = [tuple(axis for i, axis in enumerate(view) if i not in paired.values())]
    free.insert(1 - side, tuple(axis for i, axis in enumerate(value_view) if i not in paired))
    result = (*(view[i] for i in batch[side]), *free[0], *free[1])
    return Operand(value, value_view), result, leaves(*free[1 - side]), leaves(*(view[i] for i in contracted[side]))


def _dot_operands(dot: Step, view: View, keys_axis: Axis) -> tuple[Operand, Operand, View, View, Axis]:
    """The queries and keys of the first dot, their shared axes, the queries' own, and the summed one."""
    contracted, batch = dot.params["dimension_numbers"]
    shared, rest = view[: len(batch[0])], list(view[len(batch[0]) :])
    if len(contracted[0]) != 1:
        raise Mismatch("its scores are not summed over one axis")
    (depth,) = axes.fresh([dot.invars[0].aval.shape[contracted[0][0]]])
    operands, free = [], []
    for side, atom in enumerate(dot.invars):
        known = {contracted[side][0]: depth, **dict(zip(batch[side], shared))}
        free.append(tuple(rest.pop(0) for i in range(atom.aval.ndim) if i not in known))
        own = iter(free[side])
        operands.append(Operand(atom, tuple(known[i] if i in known else next(own) for i in range(atom.aval.ndim))))
    for side in (1, 0):
        if set(leaves(*free[side])) == set(leaves(keys_axis)):
            return operands[1 - side], operands[side], shared, free[1 - side], depth
    raise Mismatch("the softmax does not run over all the axes that only the keys have")


def _roles(
    shared: View, own: View, query: Operand, in_keys: set[Any], keys_axis: Axis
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
