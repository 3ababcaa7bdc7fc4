"""Functions with a custom derivative keep it; the products in the rule are rounded like any others."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.interpreters import ad

from mpjax._transform.analysis.demands import Demand
from mpjax._transform.analysis.facts import Fact
from mpjax._transform.ir.flatten import flatten
from mpjax._transform.ir.graph import Step, as_written
from mpjax._transform.ir.subsets import of_some, pick
from mpjax._transform.pipeline import make_plan
from mpjax._transform.rules.plan import Plan
from mpjax._transform.rules.precision import FOR_ACCURACY, Reason

Emit = Callable[..., Sequence[Any]]

# A backward rule's products cannot be paired with the function's, so if one of those was kept, they all stay.
_CONTAGIOUS = (Reason.KEEP, Reason.SOLVER, Reason.TOLERANCE, Reason.FULL_PRECISION)


def with_jvp(eqn: Step, plan: Plan, emit: Emit) -> Callable[..., Any]:
    """The planned form of a `custom_jvp` call."""
    fun = jax.custom_jvp(lambda *args: list(emit(plan, *args)))

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        active = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def written(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
            return jax.jvp(
                of_some(lambda *args: as_written(eqn, args), primals, active), pick(primals, active), tangents
            )

        facts = (*plan.site.inputs, *pick(plan.site.inputs, active))
        return _rounded(written, (primals, pick(tangents, active)), plan, emit, facts, plan.site.outputs * 2)

    fun.defjvp(rule, symbolic_zeros=True)
    return fun


def with_vjp(eqn: Step, plan: Plan, emit: Emit) -> Callable[..., Any]:
    """The planned form of a `custom_vjp` call."""
    fun = jax.custom_vjp(lambda *args: list(emit(plan, *args)))

    def forward(*args: Any) -> Any:
        active = [i for i, arg in enumerate(args) if arg.perturbed]

        def written(*primals: Any) -> Any:
            return jax.vjp(of_some(lambda *args: as_written(eqn, args), primals, active), *pick(primals, active))

        primals = custom_vjp_primal_tree_values(args)
        results, pullback = _rounded(written, primals, plan, emit, plan.site.inputs, plan.site.outputs)
        return results, {tuple(active): pullback}

    def backward(residuals: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        ((active, pullback),) = residuals.items()
        cotangents = [
            ad.instantiate_zeros(ad.Zero(ct.aval)) if isinstance(ct, SymbolicZero) else ct for ct in cotangents
        ]

        def written(*args: Any) -> Any:
            return args[0](args[1])

        reasons = [decision.reason for decision in plan.all_decisions()]
        kept = [reason for reason in reasons if reason in _CONTAGIOUS or set(reasons) <= set(FOR_ACCURACY)]
        around = dataclasses.replace(plan, site=plan.site._replace(frozen=next(iter(kept), plan.site.frozen)))
        gradients = _rounded(written, (pullback, cotangents), around, emit, (), (Demand.OUTPUT,) * len(active))
        by_position = dict(zip(active, gradients))
        return tuple(by_position.get(i) for i in range(len(eqn.invars)))

    fun.defvjp(forward, backward, symbolic_zeros=True)
    return fun


def _rounded(
    fun: Callable[..., Any], args: Any, plan: Plan, emit: Emit, facts: Sequence[Fact], demands: Sequence[Demand]
) -> Any:
    """`fun(*args)` at the site of `plan`. `facts` and `demands` describe the leading inputs and outputs."""
    closed, shapes = jax.make_jaxpr(fun, return_shape=True)(*args)
    graph = flatten(closed)
    # This is the loss's own derivative, which the loss scale covers.
    policy = dataclasses.replace(plan.site.policy, disable=(*plan.site.policy.disable, Reason.INNER_DERIVATIVE.rule))
    site = plan.site._replace(
        policy=policy,
        inputs=(*facts, *[Fact()] * (len(graph.inputs) - len(facts))),
        outputs=(*demands, *[Demand.NONE] * (len(graph.outputs) - len(demands))),
    )
    return jax.tree.unflatten(jax.tree.structure(shapes), emit(make_plan(graph, site), *jax.tree.leaves(args)))
