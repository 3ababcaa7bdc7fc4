"""Traces a call and plans it: the one entry to the transform, for `autocast`, gradients and reports."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from mpjax._base.dtypes import F32
from mpjax._base.policy import Policy
from mpjax._transform.analysis.demands import Demand
from mpjax._transform.analysis.facts import Fact
from mpjax._transform.api import eager
from mpjax._transform.api.arguments import Template, separate
from mpjax._transform.api.checks import check_keep
from mpjax._transform.emit import emit
from mpjax._transform.ir.flatten import flatten, step_contents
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
        compiled: For an eager call whose plan is kept, the jitted functions of that plan.
    """

    plan: Plan
    closed_over: Sequence[Any]
    results: Template
    compiled: dict[Any, Any] | None = None

    def __call__(self, *arrays: Any) -> Any:
        """Runs the program in mixed precision."""
        return self.results.fill(self.apply(run_plan, arrays))

    def apply(self, fun: Callable[..., Any], arrays: Sequence[Any], *options: Hashable) -> Any:
        """`fun(plan, inputs, *options)`, where the inputs end in `arrays`. An eager call compiles it, once."""
        plan, inputs = self.plan, (*self.closed_over, *arrays)
        if self.compiled is None:
            return fun(plan, inputs, *options)
        return self.compiled.setdefault((fun, options), jax.jit(lambda inputs: fun(plan, inputs, *options)))(inputs)


def run_plan(plan: Plan, inputs: Sequence[Any]) -> list[Any]:
    """The arrays among the planned function's results."""
    with jax.named_scope(AUTOCAST_SCOPE):
        return emit(plan, *inputs)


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

    jaxpr = jax.make_jaxpr(traced)(*arrays)

    def planned(graph: Graph) -> tuple[Plan, list[Any], dict[Any, Any]]:
        site = Site(policy, (), tuple(demands), scheduled=scheduled, observer=observer, shared=shared)
        return *_plan(graph, paths, site, named or bool(policy.keep)), {}

    options = (policy, tuple(paths), tuple(demands), scheduled)
    kept = None if named or observer or shared is not None else eager.remembered(jaxpr, options, planned)
    plan, closed_over, compiled = kept or planned(flatten(jaxpr))
    check_keep(plan, jaxpr, paths, fun)
    return Program(plan, closed_over, templates[0], compiled if kept else None)


def _plan(graph: Graph, paths: Sequence[str], site: Site, named: bool) -> tuple[Plan, list[Any]]:
    """The plan of a traced function, and the tracers that it closed over."""
    tracers = {var: value for var, value in graph.constants.items() if isinstance(value, jax.core.Tracer)}
    concrete = {var: value for var, value in graph.constants.items() if var not in tracers}
    graph = Graph([*tracers, *graph.inputs], graph.steps, graph.outputs, concrete)

    inputs = [Fact()] * len(tracers) + [Fact(paths=frozenset([path] if named and path else [])) for path in paths]
    frozen = Reason.OFF if site.policy.compute == F32 else None
    is_scalar = [atom.aval.shape for atom, to in zip(graph.outputs, site.outputs) if to is Demand.OUTPUT] == [()]
    # A function with no backward pass is no train step, so its results are taken for the terms of a loss.
    is_loss = is_scalar or not any(step_contents(step).backward for step in graph.steps)
    site = site._replace(inputs=tuple(inputs), scope="" if named else None, frozen=frozen, is_loss=is_loss)
    return make_plan(graph, site), list(tracers.values())
