"""Keeps float32 values and cotangents around norms out of memory."""

import functools
from collections.abc import Sequence

from mpjax._transform.analysis.streams import is_deviation, norm_inputs, residual_sums, squared, totals
from mpjax._transform.ir.graph import Atom, Graph, Rewrite, Step
from mpjax._transform.ir.match import matches
from mpjax._transform.ir.primitives import size
from mpjax._transform.ops import halves
from mpjax._transform.rules.epilogues import widening, with_half_cotangent
from mpjax._transform.rules.rule import Context, Rule

# With fewer values in each sum, the sample's own kernels cost more than the pass that they save.
_MIN_ROWS = 4096


def _batch_norm(context: Context, step: Step) -> Sequence[Step]:
    pattern = "add", ("mul", ("sub", "x", "mean"), "scale"), "bias"
    for found in matches(context.graph, step.outvars[0], pattern):
        x, *statistics = parts = [found[name] for name in ("x", "mean", "scale", "bias")]
        is_norm = is_deviation(context.graph, found["scale"]) and context.is_inner_activation(step.outvars[0])
        if is_norm and len({atom.aval.shape for atom in statistics}) == 1 and size(statistics[0]) < size(x):
            return widening(step, halves.standardised, parts)
    return ()


def _variance(context: Context, step: Step) -> Sequence[Step]:
    graph, axes = context.graph, tuple(step.params["axes"])
    centred = squared(graph, step.invars[0])
    for found in matches(graph, centred, ("sub", "x", "mean")) if centred and 0 in axes else ():
        x, rows = found["x"], size(step.invars[0]) // max(size(step.outvars[0]), 1)
        is_large = rows >= _MIN_ROWS and all(isinstance(n, int) for n in x.aval.shape)
        is_plain = context.is_inner_activation(x) and not any(x.aval.sharding.spec[i] for i in axes[1:] or axes)
        if is_large and is_plain and _is_mean(graph, found["mean"], x, axes, rows):
            sums = [graph.producer(total) for total in totals(graph, x, axes)]
            means = [Rewrite.of(total, lambda x: [halves.shifted_sum(axes, x)]) for total in sums if total]
            return [*means, *widening(step, functools.partial(halves.squared_deviations, axes), [x])]
    return ()


def _is_mean(graph: Graph, mean: Atom, x: Atom, axes: tuple[int, ...], rows: int) -> bool:
    """Whether `mean` is the sum of `x` over `axes`, with those axes kept, divided by the number of terms."""
    shape, divisors = tuple(1 if i in axes else n for i, n in enumerate(x.aval.shape)), list[Atom]()
    if mean.aval.shape != shape:
        return False
    while step := graph.producer(mean, "broadcast_in_dim", "reshape", "squeeze", "div"):
        order = step.params.get("broadcast_dimensions") or step.params.get("dimensions") or ()
        if list(order) != sorted(order):
            return False
        mean, divisors = step.invars[0], [*divisors, *step.invars[1:]]
    total = graph.producer(mean, "reduce_sum")
    is_divided = [getattr(divisor, "val", None) for divisor in divisors] == [rows]
    return bool(total and total.invars[0] is x and tuple(total.params["axes"]) == axes and is_divided)


def _half_cotangent(context: Context, step: Step) -> Sequence[Step]:
    graph, result = context.graph, step.outvars[0]
    if not context.is_inner_activation(result):
        return ()
    # Only a stream that is normalised: in one that takes many small steps, rounding would swallow them.
    is_stream = result in residual_sums(context.written) and result in norm_inputs(context.written)
    is_stream = is_stream and all(context.facts.of(x).activation for x in step.invars)
    # Not a batch norm, whose gradient XLA computes again in each of its two passes, and does not store.
    ends_norm = any(
        is_deviation(graph, found["scale"])
        and size(found["bias"]) < size(result)
        and found["scale"].aval.shape[:1] == result.aval.shape[:1]
        for found in matches(graph, result, ("add", ("mul", "x", "scale"), "bias"))
    )
    is_activated = ends_norm and any(r.primitive.name in ("logistic", "mul") for r in graph.consumers(result))
    return with_half_cotangent(context, step) if is_stream or is_activated else ()


BATCH_NORM = Rule("batch norm", "a batch norm's gradient takes two sums, not three", {"add"}, _batch_norm)
VARIANCE = Rule("variance", "a batch's mean and variance take one pass", {"reduce_sum"}, _variance)
HALF_COTANGENT = Rule(
    "half cotangent", "the cotangent of a normalised stream is stored in half", {"add"}, _half_cotangent
)
