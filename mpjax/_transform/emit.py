"""Runs a plan, under whatever transformations the caller has applied."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from mpjax._base.internals import closed_like
from mpjax._transform import custom_derivatives
from mpjax._transform.ir import nested
from mpjax._transform.ir.graph import Step, as_written, evaluate
from mpjax._transform.ops.product import rounded_product, stock_of
from mpjax._transform.ops.rounding import Stock
from mpjax._transform.rules import loops
from mpjax._transform.rules.plan import Plan
from mpjax._transform.rules.precision import rounding_of
from mpjax._transform.storage.split import with_chosen_storage


def emit(plan: Plan, *args: Any) -> list[Any]:
    """Computes the outputs of the planned program."""
    run = functools.partial(run_step, plan)
    if observer := plan.site.observer:
        return evaluate(plan.graph, args, lambda step, operands: observer(plan, step, operands, run))
    compute = functools.partial(evaluate, plan.graph, run=run)
    if plan.rounds and not plan.site.checkpointed:
        return with_chosen_storage(compute, plan.graph, plan.site, args)
    return compute(args)


def run_step(plan: Plan, step: Step, args: Sequence[Any]) -> Sequence[Any]:
    """Runs one step of a plan."""
    if rounding := rounding_of(step):
        result = rounded_product(Stock.of(step), rounding, *args)
        return [result.astype(step.outvars[0].aval.dtype)]
    children = plan.children.get(step, [])
    if not any(child.is_emitted for child in children) or not nested.bodies(step):
        return as_written(step, args)
    name, params = step.primitive.name, step.params
    if name == "custom_jvp_call":
        return custom_derivatives.with_jvp(step, children[0], emit)(*args)
    if name == "custom_vjp_call":
        return custom_derivatives.with_vjp(step, children[0], emit)(*args)
    if name == "shard_map":
        return jax.shard_map(
            lambda *shards: tuple(emit(children[0], *shards)),
            mesh=params["mesh"],
            in_specs=tuple(params["in_specs"]),
            out_specs=tuple(params["out_specs"]),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )(*args)
    if name == "scan" and (results := loops.hoisted_scan(step, children[0], emit, args)) is not None:
        return results
    return as_written(step.replace(params=_with_bodies(step, children)), args)


def _with_bodies(eqn: Step, children: Sequence[Plan]) -> dict[str, Any]:
    """The equation's parameters with only its programs replaced. Their signatures do not change."""
    params, bodies = dict(eqn.params), nested.bodies(eqn)
    jaxprs = [closed_like(_traced(c), b.jaxpr) if c.is_emitted else b.jaxpr for b, c in zip(bodies, children)]
    if "branches" in params:
        params["branches"] = tuple(jaxprs)
    else:
        params.update({body.param: jaxpr for body, jaxpr in zip(bodies, jaxprs)})
    if params.get("policy"):
        params["policy"] = _SeesStockProducts(params["policy"])
    return params


def _traced(plan: Plan) -> Any:
    if not plan.jaxpr:
        plan.jaxpr = jax.make_jaxpr(functools.partial(emit, plan))(*(var.aval for var in plan.graph.inputs))
    return plan.jaxpr


@dataclasses.dataclass(frozen=True)
class _SeesStockProducts:
    """A checkpoint policy, such as `dots_saveable`, that is shown each rounded product as the stock one."""

    policy: Callable[..., Any]

    def __call__(self, primitive: Any, *avals: Any, **params: Any) -> Any:
        if stock := stock_of(primitive, params):
            return self.policy(stock.primitive, *avals, **dict(stock.params))
        return self.policy(primitive, *avals, **params)
