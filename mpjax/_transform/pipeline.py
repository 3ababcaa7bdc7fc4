"""The passes that turn a graph into a plan: analyse it, decide about each product, and apply the rules."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax.extend.core import jaxprs_in_params

from mpjax._base.dtypes import F16
from mpjax._base.internals import scopes, transforms
from mpjax._base.policy import Policy
from mpjax._transform.analysis import demands, facts
from mpjax._transform.analysis.demands import Demand
from mpjax._transform.analysis.facts import Fact
from mpjax._transform.ir import nested
from mpjax._transform.ir.flatten import step_contents
from mpjax._transform.ir.graph import Graph
from mpjax._transform.ir.primitives import PRODUCTS
from mpjax._transform.rules import copies, epilogues, loops, norms, pooling
from mpjax._transform.rules.attention.pattern import ATTENTION
from mpjax._transform.rules.driver import apply_rules
from mpjax._transform.rules.experts import EXPERTS
from mpjax._transform.rules.loss.pattern import CENTRED_LOGITS, CROSS_ENTROPY
from mpjax._transform.rules.plan import Plan, SharedPlans, Site
from mpjax._transform.rules.precision import SWITCHABLE, Reason, decide, frozen_by_scope
from mpjax._transform.rules.rule import Context
from mpjax._transform.rules.sensitive import Sensitivity, find_marks, marks_inside
from mpjax._transform.storage import settings

# In the order in which they apply. Larger patterns come first, since a rewrite hides its steps from later rules.
KERNELS = (ATTENTION, CROSS_ENTROPY, EXPERTS)
RULES = (
    *KERNELS,
    CENTRED_LOGITS,
    pooling.MAX_POOL,
    epilogues.ACTIVATION,
    epilogues.CONVOLUTION_SUM,
    copies.SKIP_CONNECTION,
    norms.BATCH_NORM,
    norms.VARIANCE,
    epilogues.BIAS,
    norms.HALF_COTANGENT,
    copies.SHARED_OPERAND,
)
# Everything that `Policy(disable=...)` can turn off, with what it does.
SWITCHES = (
    {"centring": "what all keys, values or classes share is kept apart, in float32"}
    | {rule.name: rule.about for rule in RULES}
    | {reason.rule: reason.value for reason in SWITCHABLE}
    | settings.SWITCHES
)


def check_switches(policy: Policy) -> None:
    """Raises if the policy turns off a rule that does not exist."""
    if unknown := [name for name in policy.disable if name not in {known.replace("-", " ") for known in SWITCHES}]:
        raise ValueError(
            f"Policy: disable={unknown[0]!r} is not the name of a rule. Use any of {', '.join(map(repr, SWITCHES))}; "
            "mpjax.explain shows which of them apply."
        )


def make_plan(graph: Graph, site: Site) -> Plan:
    """Decides about each product of `graph` and of the programs nested in it."""
    origins = facts.find_facts(graph, site.inputs)
    needs = demands.find_demands(graph, site.outputs)
    marks = frozenset() if site.frozen else find_marks(graph, site.inputs, site.marks)
    sensitivity = Sensitivity(graph, origins, needs, marks, site.policy).of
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
        is_derivative = {"jvp", "transpose"} & transforms(eqn) or (holds.backward and eqn not in in_loss)
        if is_derivative and site.is_loss and site.policy.half == F16 and not site.policy.disables("inner derivative"):
            frozen = frozen or Reason.INNER_DERIVATIVE
        after_gradient |= holds.backward
        if eqn.primitive.name in PRODUCTS:
            decisions[eqn] = decide(eqn, site.policy, origins, needs[eqn.outvars[0]], scope, frozen, sensitivity)
        else:
            around = site._replace(scope=None if site.scope is None else scope, frozen=frozen, fixed=0, carried=None)
            around = around._replace(is_loss=eqn in in_loss, marks=marks_inside(marks, eqn))
            operands = [origins.of(atom) for atom in eqn.invars]
            children[eqn] = _plan_bodies(eqn, around, operands, [needs[var] for var in eqn.outvars])
    decided = dataclasses.replace(graph, steps=[decisions.get(step, step) for step in graph.steps])
    rounds = any(decision.rounding for decision in decisions.values())
    rules = RULES if rounds else KERNELS if decisions else ()
    rewritten, misses = apply_rules(Context(decided, graph, origins, site.policy), rules)
    rewritten = loops.with_half_carries(rewritten, graph, site) if rounds else rewritten
    return Plan(rewritten, site, children, misses, settings.storage_of(rewritten, site))


def _steps_of_loss(graph: Graph, site: Site) -> set[Any]:
    main = [x for x, to in zip(graph.outputs, site.outputs) if Demand.OUTPUT in to or Demand.AUXILIARY not in to]
    return set(graph.producers(graph.upstream(main))) if site.is_loss else set()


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
        site = site._replace(fixed=nested.carried(eqn).start, carried=len(nested.carried(eqn)), scheduled=False)
    inside, _ = facts.through_bodies(eqn, operands)
    _, demanded = demands.through_bodies(eqn, results)
    return [
        _shared_plan(body.jaxpr, site._replace(inputs=tuple(inside[i] for i in body.operands), outputs=outputs))
        for body, outputs in zip(bodies, demanded)
    ]


_plans = SharedPlans()


def _shared_plan(jaxpr: Any, site: Site) -> Plan:
    plans = (site.shared or _plans).of.setdefault(jaxpr, {})
    if site not in plans:
        plans[site] = make_plan(nested.graph_of(jaxpr), site)
    return plans[site]
