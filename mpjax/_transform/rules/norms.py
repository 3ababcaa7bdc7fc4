"""Keeps float32 values and cotangents around norms out of memory."""

from collections.abc import Sequence

from mpjax._transform.analysis.streams import is_deviation, norm_inputs, residual_sums
from mpjax._transform.ir.graph import Step
from mpjax._transform.ir.match import matches
from mpjax._transform.ir.primitives import size
from mpjax._transform.ops import halves
from mpjax._transform.rules.epilogues import widening, with_half_cotangent
from mpjax._transform.rules.rule import Context, Rule


def _batch_norm(context: Context, step: Step) -> Sequence[Step]:
    pattern = "add", ("mul", ("sub", "x", "mean"), "scale"), "bias"
    for found in matches(context.graph, step.outvars[0], pattern):
        x, *statistics = parts = [found[name] for name in ("x", "mean", "scale", "bias")]
        is_norm = is_deviation(context.graph, found["scale"]) and context.is_inner_activation(step.outvars[0])
        if is_norm and len({atom.aval.shape for atom in statistics}) == 1 and size(statistics[0]) < size(x):
            return widening(step, halves.standardised, parts)
    return ()


def _half_cotangent(context: Context, step: Step) -> Sequence[Step]:
    graph, result = context.graph, step.outvars[0]
    if not context.is_inner_activation(result):
        return ()
    # Only a stream that is normalised: in one that takes many small steps, rounding would swallow them.
    is_stream = result in residual_sums(context.written) and result in norm_inputs(context.written)
    is_stream = is_stream and all(context.facts.of(x).activation for x in step.invars)
    ends_norm = any(
        is_deviation(graph, found["scale"]) and size(found["bias"]) < size(result)
        for found in matches(graph, result, ("add", ("mul", "x", "scale"), "bias"))
    )
    is_activated = ends_norm and any(r.primitive.name in ("logistic", "mul") for r in graph.consumers(result))
    return with_half_cotangent(context, step) if is_stream or is_activated else ()


BATCH_NORM = Rule("batch norm", "a batch norm's gradient takes two sums, not three", {"add"}, _batch_norm)
HALF_COTANGENT = Rule(
    "half cotangent", "the cotangent of a normalised stream is stored in half", {"add"}, _half_cotangent
)
