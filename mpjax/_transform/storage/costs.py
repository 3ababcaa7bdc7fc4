"""Rough times of steps, which need only rank one choice of what to recompute against another."""

import math

from jax.extend.core import jaxprs_in_params

from mpjax._transform.ir import nested
from mpjax._transform.ir.graph import Step
from mpjax._transform.ir.loop import Loop
from mpjax._transform.ir.primitives import ATTENTION, PRODUCTS, count, flops, size
from mpjax._transform.ops.product import written_product
from mpjax._transform.storage.footprint import INLINE

# What a current card multiplies and adds in the time in which it moves one byte.
_FLOPS_PER_BYTE = 230
_ATTENTION_FLOPS_PER_BYTE = 120
# Bytes' worth of time for each element: of a step that fuses with others, a reduction, and any other kernel.
_FUSED, _REDUCED, _OTHER = 0.25, 2.0, 5.0


def arithmetic(step: Step) -> float:
    """The FLOPs of the matmuls, convolutions and attention in a step."""
    if isinstance(step, Loop):
        return step.length * sum(map(arithmetic, step.body.steps))
    if written := written_product(step.primitive, step.params):
        return flops(step.replace(primitive=written.primitive, params=dict(written.params)))
    if step.primitive.name in PRODUCTS:
        return flops(step)
    if step.primitive.name in ATTENTION:
        q, k = (step.invars[step.params["names"].index(name)] for name in "qk")
        keys, config = count(k.aval.shape[-3:-2]), step.params["config"]
        seen = min(config.window or keys, keys / 2) if config.causal else keys
        return 2 * ATTENTION[step.primitive.name] * size(q) * seen
    if step.primitive.name in ("product_update", "rewrite"):  # of an M x N array, by M x K and K x N operands
        return 2 * math.sqrt(math.prod(map(size, step.invars[:3])))
    return _repeats(step) * sum(map(arithmetic, _inner(step)))


def time_of(step: Step) -> float:
    """How long a step takes, in the time of moving one byte."""
    name = step.primitive.name
    if inner := _inner(step):
        return _repeats(step) * sum(map(time_of, inner))
    if name == "optimization_barrier":
        return 0.0
    if name in INLINE:
        return _FUSED * sum(map(size, step.outvars))
    elements = sum(map(size, [*step.invars, *step.outvars]))
    if work := arithmetic(step):
        return max(work / (_ATTENTION_FLOPS_PER_BYTE if name in ATTENTION else _FLOPS_PER_BYTE), 2.0 * elements)
    return (_REDUCED if name.startswith("reduce") else _OTHER) * elements


def _inner(step: Step) -> list[Step]:
    graphs = [step.body] if isinstance(step, Loop) else map(nested.graph_of, jaxprs_in_params(step.params))
    return [] if step.primitive.name.startswith("scatter") else [inner for graph in graphs for inner in graph.steps]


def _repeats(step: Step) -> int:
    return Loop.of_scan(step).length if step.primitive.name == "scan" else getattr(step, "length", 1)
