"""Recognises a vocabulary projection whose logits are only ever reduced row by row, as by a cross-entropy.

No particular loss is matched. Whatever is done to each row is lifted into a formula that can run on a few rows at a
time, so label smoothing, soft caps, z-losses, accuracy and comparisons with other logits come along.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from mpjax._base.dtypes import BF16, F32, HALVES
from mpjax._base.internals import scopes
from mpjax._transform.ir.axes import Layout, extent
from mpjax._transform.ir.formula import Op
from mpjax._transform.ir.graph import Atom, Graph, Rewrite, Step
from mpjax._transform.ir.match import Mismatch
from mpjax._transform.ir.primitives import FUSIBLE, is_on_mesh, size
from mpjax._transform.ops.centring import centred_classes
from mpjax._transform.ops.chunked import ChunkedRows, Head, choose_chunks
from mpjax._transform.ops.product import rounded_einsum
from mpjax._transform.ops.rows import add_bias
from mpjax._transform.ops.scaling import SCALE_SCOPE
from mpjax._transform.rules.loss.invariance import ignores_offset
from mpjax._transform.rules.loss.prepare import Loss, Source
from mpjax._transform.rules.loss.region import Projection, Region
from mpjax._transform.rules.loss.weighted_sum import find_weighted_sum
from mpjax._transform.rules.rule import Context, Rule

# With fewer classes or logits than these, the plain path is as good.
_MIN_CLASSES = 1024
_MIN_LOGITS = 2**18
# How many classes may be there only to round the vocabulary up, and be sliced off.
_MAX_PADDING = 1024


def _matrix_sides(dot: Step) -> list[tuple[int, int]]:
    """The operands of `dot` that may be a vocabulary's matrix, each with its number of classes."""
    (summed, _), (batch, _) = dot.params["dimension_numbers"]
    shape = dot.outvars[0].aval.shape
    sides = [(1, shape[-1]), (0, shape[0])] if len(summed) == 1 and not batch and shape else []
    return [(i, n) for i, n in sides if dot.invars[i].aval.ndim == 2 and isinstance(n, int) and n >= _MIN_CLASSES]


def _as_large(graph: Graph, dot: Step) -> dict[Atom, None]:
    """The logits, and what is made of them element by element."""
    least = size(dot.outvars[0]) / 2
    return graph.downstream(dot.outvars, lambda step: step.primitive.name in FUSIBLE and size(step.outvars[0]) >= least)


def _projection(graph: Graph, dot: Step) -> Projection | None:
    """`dot` as a projection onto classes, if its result reaches a softmax over them."""
    if not _matrix_sides(dot):
        return None
    readers = [step for var in _as_large(graph, dot) for step in graph.consumers(var)]
    sums = [step for exp in readers if exp.primitive.name == "exp" for step in graph.consumers(exp.outvars[0])]
    reduced = {s.invars[0].aval.shape[i] for s in sums if s.primitive.name == "reduce_sum" for i in s.params["axes"]}
    for side, classes in _matrix_sides(dot):
        if any(isinstance(n, int) and 0 <= classes - n <= min(_MAX_PADDING, n / 8) for n in reduced):
            return Projection(dot, side)
    return None


def _compared(graph: Graph, first: Projection) -> list[Projection]:
    """`first`, and the projections whose logits meet its own, as in distillation."""
    least, heads = size(first.dot.outvars[0]) / 2, [first]
    for head in heads:
        for var in graph.upstream(
            _as_large(graph, head.dot), lambda x: graph.producer(x, *FUSIBLE) and size(x) >= least
        ):
            dot = graph.producer(var, "dot_general")
            if dot and size(var) >= least and all(dot is not known.dot for known in heads):
                if dot.outvars[0].aval.shape != first.dot.outvars[0].aval.shape or first.side not in dict(
                    _matrix_sides(dot)
                ):
                    raise Mismatch("its logits are compared with other logits of another shape")
                heads.append(Projection(dot, first.side))
    return heads


def _centres(context: Context, dot: Step, side: int) -> bool:
    """Not if the matrix is half already, and so exact; nor if a mask hides classes, which may hold anything.

    Nor under a soft cap, where trained logits share little, and XLA would store their cotangent in float32 to sum it.
    """
    graph, least = context.graph, size(dot.outvars[0]) / 2
    stored: Any = graph.upstream(
        [dot.invars[side]], lambda var: graph.producer(var, "convert_element_type", "transpose")
    )
    if context.policy.disables("centring") or any(x.aval.dtype != F32 for x in (*stored, *dot.invars, *dot.outvars)):
        return False
    before_softmax = FUSIBLE - {"sub", "exp"}
    logits = graph.downstream(dot.outvars, lambda s: s.primitive.name in before_softmax and size(s.outvars[0]) >= least)
    return not any(graph.producer(var, "select_n", "tanh") for var in logits)


def _half_of(dot: Step) -> Any:
    dtypes = {atom.aval.dtype for atom in dot.invars}
    if dot.rounding is None and not (len(dtypes) == 1 and dtypes <= set(HALVES)):
        raise Mismatch(f"the projection stays as written: {dot.reason.value}")
    return dot.rounding.half if dot.rounding else dtypes.pop()


def _chunked(context: Context, dot: Step) -> Sequence[Step]:
    graph = context.graph
    is_candidate = size(dot.outvars[0]) >= _MIN_LOGITS and graph.producer(dot.outvars[0]) is dot
    first = _projection(graph, dot) if is_candidate else None
    if first is None:
        return ()
    projections = _compared(graph, first)
    halves = [_half_of(projection.dot) for projection in projections]
    region = Region(graph, context.facts, projections, halves[0])
    row_axes = region.rows()
    if not all(isinstance(extent(axis), int) for axis in row_axes):
        raise Mismatch("its shapes are symbolic")
    formula, extra = region.builder.finish((*row_axes, region.classes))

    results = list(region.results)
    tail = find_weighted_sum(graph, results, region.smooth, region.tainted)
    if tail and np.float16 in halves and not any(SCALE_SCOPE in scopes(step) for step in tail.steps):
        tail = None  # the weights would lack the loss scale, which only the backward pass then knows
    sizes = [extent(axis) for axis in row_axes]
    # Storing the logits in half takes a second copy of the matrix, which few rows would not repay. It also reads
    # the labels' classes from the matrix, which on a mesh would pass between devices.
    repays = halves == [BF16] and math.prod(sizes) >= 2 * extent(first.depth) and not is_on_mesh(dot.outvars[0])
    label = region.label_of_plain_loss(tail) if tail and repays else None

    returned = tuple(dict.fromkeys(op for op, *_ in region.results.values()))
    heads, sources, operands = [], [], []
    for found, half in zip(projections, halves):
        matrix, written = found.dot.invars[found.side], found.dot.outvars[0].aval.dtype
        matrix_axis = found.dot.params["dimension_numbers"][0][found.side][0]
        if transposed := graph.producer(matrix, "transpose"):  # a tied embedding
            matrix, matrix_axis = transposed.invars[0], transposed.params["permutation"][matrix_axis]
        # Logits that are returned have to exist all at once, and are stored as plain casts would store them.
        stored = half if region.returns_logits and half != np.float16 else written
        heads.append(Head(found.op, half, stored, written, matrix_axis, label if stored == F32 else None))
        centres, is_constant = _centres(context, found.dot, found.side), not region.has_gradient(found)
        moves_results = centres and not ignores_offset(formula, found.op, returned)
        sources.append(Source(found.moves(row_axes), centres, moves_results, is_constant))
        operands += [found.dot.invars[1 - found.side], matrix]
    if not region.tainted.isdisjoint(atom for atom in operands if graph.producer(atom)):
        raise Mismatch("its logits are compared with other logits that follow from them")

    chunks = (0, 1) if region.returns_logits else choose_chunks(sizes, extent(first.depth))
    back: list[Any] = [
        (
            op,
            Layout.between((*row_axes, region.classes if region.spans_classes(view) else ()), view, full=True),
            summed,
            var.aval.dtype,  # type: ignore[attr-defined]
        )
        for var, (op, view, summed) in region.results.items()
    ]
    if not any(source.moves_results for source in sources):
        # With no sum over each row, the kernel that writes the logits' cotangent can sum it for the bias.
        plain = (Op(jnp.add, (), op.operands) if op.function is add_bias else op for op in formula.ops)
        formula = formula._replace(ops=tuple(plain))
    rows = ChunkedRows(formula, tuple(heads), returned, chunks)
    others, total = (tail.inputs[len(results) :], tail.outputs) if tail else ((), ())
    detail = f"{chunks[1]} chunk{'s' * (chunks[1] > 1)}, " + ("one pass" if tail else "recomputed in the backward pass")
    detail += ", as its logits are returned" * region.returns_logits
    detail += f", {len(heads)} sets of logits" * (len(heads) > 1)
    apply = Loss(rows, tuple(sources), extent(region.classes), tuple(back), tail)
    outvars = [*(Var(var.aval) if var in total else var for var in results), *total]
    return [Rewrite(apply, [*operands, *extra, *others], outvars, dot.source_info, dot.ctx, detail)]


def _centred(context: Context, dot: Step) -> Sequence[Step]:
    """Logits that are not chunked, as in sampling, must round as they do in training."""
    graph, rounding = context.graph, dot.rounding
    if not rounding or rounding.fp8 or rounding.accumulates or rounding.result != F32 or not _matrix_sides(dot):
        return ()
    found = _projection(graph, dot)
    is_returned = not graph.returned.isdisjoint(_as_large(graph, dot))
    weights = [
        side
        for side, _ in _matrix_sides(dot)
        if context.facts.of(dot.invars[1 - side]).activation > context.facts.of(dot.invars[side]).activation
    ]
    side = found.side if found else weights[0] if weights and is_returned else None
    if side is None or not _centres(context, dot, side) or dot.outvars[0].aval.sharding.mesh.explicit_axes:
        return ()
    summed = dot.params["dimension_numbers"][0]

    def project(*operands: Any) -> list[Any]:
        hidden, axis = jnp.moveaxis(operands[1 - side], summed[1 - side][0], -1), summed[side][0]
        matrix, offset = centred_classes(hidden, operands[side], axis, rounding.half)
        logits = rounded_einsum(f"...d,{'vd' if axis else 'dv'}->...v", hidden, matrix, rounding.half, F32) + offset
        return [logits if side else jnp.moveaxis(logits, -1, 0)]

    return [Rewrite.of(dot, project)]


CROSS_ENTROPY = Rule(
    "cross-entropy",
    "logits are made and reduced a chunk of rows at a time",
    {"dot_general"},
    _chunked,
    is_kernel=True,
    overlaps=True,
)
CENTRED_LOGITS = Rule("centred logits", "what all classes share is kept apart, in float32", {"dot_general"}, _centred)
