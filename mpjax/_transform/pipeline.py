"""The plan of a program: every decision about it, made before anything runs. Reports read the same plan."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import jaxprs_in_params

from mpjax._base.internals import scopes, transforms
from mpjax._base.policy import Policy
from mpjax._transform.analysis import demands, facts
from mpjax._transform.analysis.demands import Demand
from mpjax._transform.analysis.facts import Fact
from mpjax._transform.ir import nested
from mpjax._transform.ir.flatten import step_contents
from mpjax._transform.ir.graph import Graph, variables
from mpjax._transform.ir.primitives import PRODUCTS
from mpjax._transform.rules.driver import Fusion, Miss, fuse
from mpjax._transform.rules.narrowing import narrow
from mpjax._transform.rules.precision import Decision, Reason, decide, frozen_by_scope


class Site(NamedTuple):
    """Where a program stands. Uses of one program at equal sites share one plan.

    Attributes:
        policy: The policy, with `fuse` settled.
        inputs: Where its inputs come from.
        outputs: Where its outputs go.
        scope: The name scope around it; None if names are not needed, which lets more uses share.
        frozen: A reason to leave all its products alone.
        checkpointed: Whether the user has said what to store, with `jax.checkpoint` or a custom derivative.
        fixed: In a scan's body, the number of leading inputs that are the same in every round.
        carried: In a scan's body, the number of inputs after those that pass from round to round; else None.
        is_loss: Whether its main results go on to the function's loss. What they depend on is then no optimizer's.
        observer: Called as `observer(plan, step, args, run)` in place of each `run(step, args)`, for `audit`.
    """

    policy: Policy
    inputs: tuple[Fact, ...]
    outputs: tuple[Demand, ...]
    scope: str | None = None
    frozen: Reason | None = None
    checkpointed: bool = False
    fixed: int = 0
    carried: int | None = None
    is_loss: bool = False
    observer: Callable[..., Sequence[Any]] | None = None


@dataclasses.dataclass(eq=False)
class Plan:
    """A graph with its fused kernels in place, and what to do with each remaining step.

    Attributes:
        graph: The steps to run.
        site: Where the program stands.
        decisions: For each product, fused ones too.
        children: For each equation that holds products in nested programs, their plans.
        fusions: The kernels that replaced products.
        misses: The patterns that nearly matched a kernel.
        jaxpr: The emitted program, once a nested plan has been emitted.
    """

    graph: Graph
    site: Site
    decisions: dict[Any, Decision]
    children: dict[Any, list["Plan"]]
    fusions: Sequence[Fusion]
    misses: Sequence[Miss]
    jaxpr: Any = None

    @functools.cached_property
    def rounds(self) -> bool:
        """Whether anything in the program changes."""
        inner = (child for plans in self.children.values() for child in plans)
        return any(d.rounding for d in self.decisions.values()) or any(child.rounds for child in inner)

    @property
    def is_emitted(self) -> bool:
        """Whether the program is rebuilt, rather than called as it is."""
        return self.rounds or self.site.observer is not None

    def all_decisions(self) -> Iterator[Decision]:
        """The decisions at any depth, those of a shared plan once."""
        seen, pending = {self}, [self]
        while pending:
            plan = pending.pop()
            yield from plan.decisions.values()
            fresh = [child for plans in plan.children.values() for child in plans if child not in seen]
            seen.update(fresh)
            pending.extend(dict.fromkeys(fresh))


def make_plan(graph: Graph, site: Site) -> Plan:
    """Decides about each product of `graph` and of the programs nested in it."""
    origins = facts.find_facts(graph, site.inputs)
    needs = demands.find_demands(graph, site.outputs)
    decisions, children = {}, {}
    after_gradient, in_loss = False, _steps_of_loss(graph, site)
    for eqn in graph.steps:
        holds = step_contents(eqn)
        if not holds.products:
            continue
        scope = "/".join(filter(None, [site.scope, *scopes(eqn)]))
        frozen = site.frozen or frozen_by_scope(eqn)
        if after_gradient and not holds.backward and "jvp" not in transforms(eqn) and eqn not in in_loss:
            frozen = frozen or Reason.OPTIMIZER
        after_gradient |= holds.backward
        if eqn.primitive.name in PRODUCTS:
            decisions[eqn] = decide(eqn, site.policy, origins, needs[eqn.outvars[0]], scope, frozen)
        else:
            around = site._replace(scope=None if site.scope is None else scope, frozen=frozen, fixed=0, carried=None)
            around = around._replace(is_loss=eqn in in_loss)
            operands = [origins.of(atom) for atom in eqn.invars]
            children[eqn] = _plan_bodies(eqn, around, operands, [needs[var] for var in eqn.outvars])
    fused, fusions, misses = fuse(graph, origins, decisions, enabled=bool(site.policy.fuse))
    fused = narrow(fused, decisions, origins, {fusion.rewrite for fusion in fusions if fusion.kernel == "attention"})
    return Plan(fused, site, decisions, children, fusions, misses)


def _steps_of_loss(graph: Graph, site: Site) -> set[Any]:
    main = [x for x, to in zip(graph.outputs, site.outputs) if Demand.OUTPUT in to or Demand.AUXILIARY not in to]
    needed, steps = set(variables(main)), set()
    for step in reversed(graph.steps) if site.is_loss else ():
        if not needed.isdisjoint(step.outvars):
            steps.add(step)
            needed.update(variables(step.invars))
    return steps


def _plan_bodies(eqn: Any, site: Site, operands: Sequence[Fact], results: Sequence[Demand]) -> list[Plan]:
    bodies = nested.bodies(eqn)
    if not bodies:  # nothing changes in here, but reports list its products
        site = site._replace(frozen=site.frozen or Reason.OPAQUE)
        graphs = {jaxpr: nested.graph_of(jaxpr) for jaxpr in jaxprs_in_params(eqn.params)}
        return [
            _shared_plan(
                jaxpr, site._replace(inputs=(Fact(),) * len(g.inputs), outputs=(Demand.NONE,) * len(g.outputs))
            )
            for jaxpr, g in graphs.items()
        ]
    if eqn.primitive.name in ("remat2", "custom_jvp_call", "custom_vjp_call", "while"):
        site = site._replace(checkpointed=True)
    if eqn.primitive.name == "scan":
        site = site._replace(fixed=nested.carried(eqn).start, carried=len(nested.carried(eqn)))
    inside, _ = facts.through_bodies(eqn, operands)
    _, demanded = demands.through_bodies(eqn, results)
    return [
        _shared_plan(body.jaxpr, site._replace(inputs=tuple(inside[i] for i in body.operands), outputs=outputs))
        for body, outputs in zip(bodies, demanded)
    ]


_plans: weakref.WeakKeyDictionary[Any, dict[Site, Plan]] = weakref.WeakKeyDictionary()


def _shared_plan(jaxpr: Any, site: Site) -> Plan:
    plans = _plans.setdefault(jaxpr, {})
    if site not in plans:
        plans[site] = make_plan(nested.graph_of(jaxpr), site)
    return plans[site]
