"""Traces a call and plans it: the one entry to the transform, for `autocast`, gradients and reports."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from mpjax._base.dtypes import F32
from mpjax._base.policy import Policy
from mpjax._transform.analysis.demands import Demand
from mpjax._transform.analysis.facts import Fact
from mpjax._transform.api.arguments import Template, separate
from mpjax._transform.api.checks import check_keep
from mpjax._transform.emit import emit
from mpjax._transform.ir.flatten import flatten
from mpjax._transform.ir.graph import Graph
from mpjax._transform.pipeline import check_switches, make_plan
from mpjax._transform.rules.plan import Plan, SharedPlans, Site
from mpjax._transform.rules.precision import AUTOCAST_SCOPE, Reason


@dataclasses.dataclass(frozen=True)
class Program:
    """A planned call.

    Attributes:
        plan: The decisions.
        closed_over: The tracers that the function closed over, which are the plan's first inputs.
        results: The form of the function's results.
    """

    plan: Plan
    closed_over: Sequence[Any]
    results: Template

    def __call__(self, *arrays: Any) -> Any:
        """Runs the program in mixed precision."""
        with jax.named_scope(AUTOCAST_SCOPE):
            return self.results.fill(emit(self.plan, *self.closed_over, *arrays))


def plan_call(
    fun: Callable[..., tuple[Any, Any]],
    arrays: Sequence[Any],
    paths: Sequence[str],
    policy: Policy,
    *,
    named: bool = False,
    scheduled: bool = False,
    observer: Callable[..., Sequence[Any]] | None = None,
    shared: SharedPlans | None = None,
) -> Program:
    """Traces and plans `fun(*arrays)`.

    Args:
        fun: Returns its main result and an auxiliary one.
        arrays: Its arguments; only their types are used.
        paths: The name of each, for `keep`.
        policy: The policy.
        named: Whether decisions carry their scopes and paths even if `keep` is empty.
        scheduled: Whether the caller will take its gradient with `scheduled_gradient`.
        observer: Runs each step; see `Site`.
        shared: Holds the plans of nested programs, which otherwise later calls reuse.
    """
    check_switches(policy)
    templates, demands = list[Template](), list[Demand]()

    def traced(*arrays: Any) -> Sequence[Any]:
        main, auxiliary = fun(*arrays)
        results, template = separate((main, auxiliary), lambda leaf: isinstance(leaf, jax.Array))
        for leaf in template.leaves:
            if any(isinstance(x, jax.core.Tracer) for x in getattr(leaf, "__dict__", {}).values()):
                raise TypeError(
                    f"The function returned a {type(leaf).__name__} that holds arrays but is not a pytree. Return a "
                    "dict, or register the class, as with jax.tree_util.register_dataclass."
                )
        templates.append(template)
        demands.extend(Demand.OUTPUT if i < len(jax.tree.leaves(main)) else Demand.AUXILIARY for i in template.holes)
        return results

    as_traced = graph = flatten(jax.make_jaxpr(traced)(*arrays))
    tracers = {var: value for var, value in graph.constants.items() if isinstance(value, jax.core.Tracer)}
    concrete = {var: value for var, value in graph.constants.items() if var not in tracers}
    graph = Graph([*tracers, *graph.inputs], graph.steps, graph.outputs, concrete)

    named = named or bool(policy.keep)
    inputs = [Fact()] * len(tracers) + [Fact(paths=frozenset([path] if named and path else [])) for path in paths]
    frozen = Reason.OFF if policy.compute == F32 else None
    is_loss = [atom.aval.shape for atom, demand in zip(graph.outputs, demands) if demand is Demand.OUTPUT] == [()]
    site = Site(policy, tuple(inputs), tuple(demands), "" if named else None, frozen, is_loss=is_loss)
    plan = make_plan(graph, site._replace(scheduled=scheduled, observer=observer, shared=shared))
    check_keep(plan, as_traced, paths, fun)
    return Program(plan, list(tracers.values()), templates[0])
