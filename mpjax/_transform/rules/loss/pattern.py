"""Recognises a vocabulary projection whose logits are only ever reduced row by row, as by a cross-entropy.

No particular loss is matched. Whatever is done to each row is lifted into a formula that can run on a few rows at a
time, so label smoothing, soft caps, z-losses and accuracy come along.
"""

import functools
from collections.abc import Sequence

import numpy as np

from mpjax._base.dtypes import F32
from mpjax._base.internals import scopes
from mpjax._transform.ir.axes import Layout, extent
from mpjax._transform.ir.graph import Graph, Rewrite, Step
from mpjax._transform.ir.match import Mismatch
from mpjax._transform.ir.primitives import FUSIBLE, size
from mpjax._transform.ops.scaling import SCALE_SCOPE
from mpjax._transform.rules.loss import chunked
from mpjax._transform.rules.loss.region import Region
from mpjax._transform.rules.loss.weighted_sum import find_weighted_sum
from mpjax._transform.rules.rule import Context, Rule

# With fewer classes or logits than these, the plain path is as good.
_MIN_CLASSES = 1024
_MIN_LOGITS = 2**18
# How many classes may be there only to round the vocabulary up, and be sliced off.
_MAX_PADDING = 1024


def _class_axis(graph: Graph, dot: Step) -> int | None:
    """The operand that is the output matrix, if the logits reach an exponential."""
    steps = list(graph.consumers(dot.outvars[0]))
    for step in steps:
        if step.primitive.name in FUSIBLE and len(steps) < 100:
            steps.extend(s for s in graph.consumers(step.outvars[0]) if s not in steps)
    sums = [s for e in steps if e.primitive.name == "exp" for s in graph.consumers(e.outvars[0])]
    reduced = {s.invars[0].aval.shape[i] for s in sums if s.primitive.name == "reduce_sum" for i in s.params["axes"]}
    for side, classes in ((1, dot.outvars[0].aval.shape[-1]), (0, dot.outvars[0].aval.shape[0])):
        is_matrix = dot.invars[side].aval.ndim == 2 and isinstance(classes, int)
        if is_matrix and any(isinstance(n, int) and 0 <= classes - n <= min(_MAX_PADDING, n / 8) for n in reduced):
            return side if classes >= _MIN_CLASSES else None
    return None


def _match(context: Context, dot: Step) -> Sequence[Step]:
    """The chunked form of `dot` and the row-wise work after it."""
    graph, facts, rounding = context.graph, context.facts, dot.rounding
    (summed, _), (batch, _) = dot.params["dimension_numbers"]
    side = _class_axis(graph, dot) if size(dot.outvars[0]) >= _MIN_LOGITS and len(summed) == 1 and not batch else None
    if side is None:
        return ()
    if rounding is None or dot.outvars[0].aval.dtype != F32:
        raise Mismatch(f"the projection stays as written: {dot.reason.value}")
    region = Region(graph, facts, dot, side, rounding.half)
    row_axes = tuple(axis for axis in region.rows if axis)
    if not all(isinstance(extent(axis), int) for axis in row_axes):
        raise Mismatch("its shapes are symbolic")
    formula, extra = region.builder.finish((*row_axes, region.classes))
    if any(facts.of(atom).activation and size(atom) >= size(dot.outvars[0]) / 2 for atom in extra):
        # Those would be stored whole, and rounded in another way, so that equal logits would seem to differ.
        raise Mismatch("its logits are compared with other logits")
    results = list(region.results)

    hidden, matrix = dot.invars[1 - side], dot.invars[side]
    contracted = dot.params["dimension_numbers"][0]
    matrix_axis = contracted[side][0]
    if transposed := graph.producer(matrix, "transpose"):  # a tied embedding
        matrix, matrix_axis = transposed.invars[0], transposed.params["permutation"][matrix_axis]
    chunks = chunked.choose_chunks([extent(axis) for axis in row_axes], hidden.aval.shape[contracted[1 - side][0]])
    spec = chunked.Spec(
        formula=formula,
        results=tuple(op for op, _, _ in region.results.values()),
        layouts=tuple(
            (Layout.between((*row_axes, ()), view, full=True), summed) for _, view, summed in region.results.values()
        ),
        half=rounding.half,
        hidden_axis=contracted[1 - side][0],
        matrix_axis=matrix_axis,
        slices=tuple(region.slices),
        rows=tuple(map(extent, row_axes)),
        classes=extent(region.classes),
        chunks=chunks,
    )
    tail = find_weighted_sum(graph, results, region.smooth, region.tainted)
    if tail and rounding.half == np.float16 and not any(SCALE_SCOPE in scopes(step) for step in tail.steps):
        tail = None  # the weights would lack the loss scale, which only the backward pass then knows
    others, total = (tail.inputs[len(results) :], tail.outputs) if tail else ((), ())
    apply = functools.partial(chunked.reduce_rows, spec, tail)
    detail = f"{chunks[1]} chunk{'s' * (chunks[1] > 1)}, " + ("one pass" if tail else "recomputed in the backward pass")
    return [Rewrite(apply, [hidden, matrix, *extra, *others], [*results, *total], dot.source_info, dot.ctx, detail)]


CROSS_ENTROPY = Rule(
    "cross-entropy",
    "logits are made and reduced in chunks of rows",
    {"dot_general"},
    _match,
    is_kernel=True,
    overlaps=True,
)
