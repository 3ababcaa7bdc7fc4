"""In a traced gradient, lets a scan carry in half what it widens only to round again. No value changes."""

import dataclasses

from jax.extend.core import Var

from mpjax._base.dtypes import HALVES
from mpjax._base.internals import has_side_effects
from mpjax._transform.ir import nested
from mpjax._transform.ir.graph import Graph, Step
from mpjax._transform.ir.loop import Loop


def with_narrow_carries(graph: Graph) -> Graph:
    """`graph` with each such scan changed."""
    steps = []
    for step in graph.steps:
        loop = Loop.of_scan(step) if step.primitive.name == "scan" and not has_side_effects(step) else step
        steps += (_narrowed(loop) if isinstance(loop, Loop) else []) or [step]
    return graph if len(steps) == len(graph.steps) else dataclasses.replace(graph, steps=steps)


def _narrowed(loop: Loop) -> list[Step]:
    body, before, inside, after = nested.inlined(loop.body, nested.is_spent), [], [], []
    invars, outvars, inputs, outputs = map(list, (loop.invars, loop.outvars, body.inputs, body.outputs))
    for i, j in enumerate(range(loop.fixed, loop.fixed + loop.carried)):
        widening, reader = body.producer(outputs[i], "convert_element_type"), body.only_consumer(inputs[j])
        if not widening or not reader or reader.primitive is not widening.primitive:
            continue
        half = widening.invars[0].aval
        if half.dtype in HALVES and reader.outvars[0].aval == half:
            invars[j], outvars[i], inputs[j], outputs[i] = Var(half), Var(half), Var(half), widening.invars[0]
            before.append(reader.replace(invars=[loop.invars[j]], outvars=[invars[j]]))
            inside.append(reader.replace(invars=[inputs[j]]))
            after.append(widening.replace(invars=[outvars[i]], outvars=[loop.outvars[i]]))
    if not before:
        return []
    body = dataclasses.replace(body, inputs=inputs, outputs=outputs).rewritten(inside)
    return [*before, dataclasses.replace(loop, invars=invars, outvars=outvars, body=body), *after]
