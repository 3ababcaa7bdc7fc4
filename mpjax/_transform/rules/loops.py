"""Rewrites that span a scan's rounds: work on its weights moves out of the loop, and a cotangent passes in half."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from mpjax._transform.analysis.facts import Fact
from mpjax._transform.analysis.streams import norm_inputs
from mpjax._transform.ir.axes import only_moves_axes
from mpjax._transform.ir.graph import Graph, Rewrite, Step, evaluate, variables
from mpjax._transform.ir.subsets import pick
from mpjax._transform.ops.halves import differentiated_as, half_cotangent
from mpjax._transform.rules.norms import HALF_COTANGENT
from mpjax._transform.rules.plan import Plan, Site
from mpjax._transform.rules.precision import rounding_of


def hoisted_scan(eqn: Step, plan: Plan, emit: Callable[..., Any], args: Sequence[Any]) -> list[Any] | None:
    """The results of a scan whose body has `plan`, or None if nothing is to be moved."""
    graph, site = plan.graph, plan.site
    fixed, sliced = site.fixed, site.fixed + (site.carried or 0)
    before = _joined_weights(graph, fixed)
    # Weights stored in half arrive widened, and XLA can cancel that against a rounding only outside the loop.
    stored = [
        i
        for i in range(sliced, len(args))
        if site.policy.param == site.policy.half and _is_only_rounded(plan, graph.inputs[i])
    ]
    if (not before.outputs and not stored) or site.policy.disables("loop hoisting"):
        return None

    joined = evaluate(before, args[:fixed])
    narrow = [jax.lax.stop_gradient(x).astype(site.policy.half) for x in pick(args, stored)]
    inner = _with_inputs(plan, before, stored)

    def body(carry: Sequence[Any], xs: Sequence[Any]) -> tuple[Any, Any]:
        results = emit(inner, *joined, *args[:fixed], *carry, *xs)
        return results[: len(carry)], results[len(carry) :]

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    carry, ys = jax.lax.scan(body, list(args[fixed:sliced]), [*args[sliced:], *narrow], **options)
    return [*carry, *ys]


def with_half_carries(graph: Graph, written: Graph, site: Site) -> Graph:
    """A scan's body in which a normalised stream's cotangent is rounded between rounds, as it is inside one.

    It stays float32 if the body does not round it, since a solver's many small steps would be swallowed.
    """
    inputs, outputs, before, after = list(graph.inputs), list(graph.outputs), [], []

    def rounding(x: Var, result: Var, like: Step) -> Step:
        return Rewrite(lambda x: [half_cotangent(site.policy.half, x)], [x], [result], like.source_info, like.ctx)

    for i in range(site.carried or 0):
        first, last = graph.inputs[site.fixed + i], graph.outputs[i]
        step = graph.producer(last, "add")
        rules = [getattr(graph.producer(x), "rule", "") for x in step.invars] if step else []
        if step and HALF_COTANGENT.name in rules and first in norm_inputs(written):
            inputs[site.fixed + i], outputs[i] = Var(first.aval), Var(last.aval)
            before.append(rounding(inputs[site.fixed + i], first, step))
            after.append(rounding(last, outputs[i], step))
    return Graph(inputs, [*before, *graph.steps, *after], outputs, graph.constants) if before else graph


def _joined_weights(graph: Graph, fixed: int) -> Graph:
    """The concatenations of values that never change, as of an LSTM's gates. Their gradient is then one sum."""
    invariant, steps = set(graph.inputs[:fixed]), []
    for step in graph.steps:
        operands = variables(step.invars)
        if (
            operands
            and invariant.issuperset(operands)
            and (step.primitive.name == "concatenate" or only_moves_axes(step))
        ):
            invariant.update(step.outvars)
            steps.append(step)
    joined = [step.outvars[0] for step in steps if step.primitive.name == "concatenate"]
    return Graph(graph.inputs[:fixed], steps, joined, {}).pruned()


def _is_only_rounded(plan: Plan, var: Var) -> bool:
    def rounds(step: Step) -> bool:
        return bool(rounding_of(step)) or (only_moves_axes(step) and _is_only_rounded(plan, step.outvars[0]))

    readers = plan.graph.consumers(var)
    return (
        getattr(var.aval, "dtype", None) == jnp.float32
        and var not in plan.graph.returned
        and bool(readers)
        and all(map(rounds, readers))
    )


def _with_inputs(plan: Plan, before: Graph, stored: Sequence[int]) -> Plan:
    """The body's plan with the outputs of `before` as first inputs, and half copies of `stored` as last ones."""
    graph, site = plan.graph, plan.site
    joined, inputs, copies, steps = variables(before.outputs), list(graph.inputs), [], []
    for i in stored:
        var, reader = inputs[i], graph.consumers(inputs[i])[0]
        inputs[i] = Var(var.aval)
        copies.append(Var(var.aval.update(dtype=site.policy.half)))
        steps.append(Rewrite(_widened, [inputs[i], copies[-1]], [var], reader.source_info, reader.ctx))
    steps += [step for step in graph.steps if not any(var in joined for var in step.outvars)]
    facts = (*[Fact()] * len(joined), *site.inputs, *[Fact()] * len(copies))
    storage, weights = plan.storage, {*joined, *copies, *pick(inputs, stored)}
    return dataclasses.replace(
        plan,
        graph=Graph([*joined, *inputs, *copies], steps, graph.outputs, graph.constants).pruned(),
        site=site._replace(inputs=facts, fixed=site.fixed + len(joined)),
        storage=storage._replace(held=storage.held | weights, fixed=storage.fixed.union(joined)),
    )


def _widened(wide: Any, narrow: Any) -> list[Any]:
    return [differentiated_as(wide, narrow.astype(wide.dtype))]
