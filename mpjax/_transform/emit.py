"""Runs a plan, under whatever transformations the caller has applied."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from mpjax._transform import custom_derivatives
from mpjax._transform.ir import nested
from mpjax._transform.ir.graph import Step, as_written, evaluate
from mpjax._transform.ops.product import rounded_product, written_product
from mpjax._transform.ops.rounding import WrittenProduct
from mpjax._transform.rules import loops
from mpjax._transform.rules.plan import Plan
from mpjax._transform.rules.precision import rounding_of
from mpjax._transform.storage.split import run_with_storage


def emit(plan: Plan, *args: Any) -> list[Any]:
    """Computes the outputs of the planned program."""
    plain, observer = functools.partial(run_step, plan), plan.site.observer

    def run(step: Step, operands: Sequence[Any]) -> Sequence[Any]:
        return observer(plan, step, operands, plain) if observer else plain(step, operands)

    if not plan.rounds:
        return evaluate(plan.graph, args, run)
    return run_with_storage(plan.graph, plan.storage, args, run, plan.site.observer is not None)


def run_step(plan: Plan, step: Step, args: Sequence[Any]) -> Sequence[Any]:
    """Runs one step of a plan."""
    if rounding := rounding_of(step):
        result = rounded_product(WrittenProduct.of(step), rounding, *args)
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
    step = nested.with_bodies(step, [_traced(child) if child.is_emitted else None for child in children])
    if params.get("policy"):
        step = step.replace(params=step.params | {"policy": _SeesWrittenProducts(params["policy"])})
    return as_written(step, args)


def _traced(plan: Plan) -> Any:
    if not plan.jaxpr:
        run, types = functools.partial(emit, plan), [var.aval for var in plan.graph.inputs]
        plan.jaxpr = jax.make_jaxpr(run)(*types)
        if plan.jaxpr.consts:  # a rewrite made an array, which the body of a checkpoint cannot hold but a call can
            plan.jaxpr = jax.make_jaxpr(jax.jit(run))(*types)
    return plan.jaxpr


@dataclasses.dataclass(frozen=True)
class _SeesWrittenProducts:
    """A checkpoint policy, such as `dots_saveable`, that is shown each rounded product as JAX's own."""

    policy: Callable[..., Any]

    def __call__(self, primitive: Any, *avals: Any, **params: Any) -> Any:
        if written := written_product(primitive, params):
            return self.policy(written.primitive, *avals, **dict(written.params))
        return self.policy(primitive, *avals, **params)
