"""Applies rules to a graph, and records those that nearly matched."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import InconclusiveDimensionOperation

from mpjax._transform.ir.graph import Graph, Rewrite, Step, variables
from mpjax._transform.ir.match import Mismatch
from mpjax._transform.ir.primitives import is_product
from mpjax._transform.rules.rule import Context, Rule


class Miss(NamedTuple):
    """A rule that did not apply, why, and the step that it was tried on."""

    rule: str
    why: str
    step: Step


def apply_rules(context: Context, rules: Sequence[Rule]) -> tuple[Graph, list[Miss]]:
    """The graph after each rule in turn, and the near misses."""
    misses: list[Miss] = []
    for rule in rules:
        is_off = context.policy.disables(rule.name) or (rule.is_kernel and context.policy.fuse is False)
        if is_off and not rule.is_kernel:
            continue
        anchors = [s for s in context.graph.steps if rule.anchors is None or s.primitive.name in rule.anchors]
        for group in [[step] for step in anchors] if rule.overlaps else [anchors]:
            found = {}
            for step in group:
                try:
                    if steps := rule.match(context, step):
                        if is_off:
                            raise Mismatch("the policy turns it off")
                        found[step] = [_stamped(rule, context.graph, new) for new in steps]
                except Mismatch as why:
                    misses.append(Miss(rule.name, str(why), step))
                except InconclusiveDimensionOperation:
                    misses.append(Miss(rule.name, "its shapes are symbolic", step))
            if found:
                graph, refused = _place(context.graph, found)
                context = dataclasses.replace(context, graph=graph)
                misses += [Miss(rule.name, "its intermediate values are used elsewhere", step) for step in refused]
    return context.graph, misses


def _stamped(rule: Rule, graph: Graph, step: Step) -> Step:
    """A rewrite with its rule's name, and the steps that it stands for."""
    if not isinstance(step, Rewrite):
        return step
    operands = set(variables(step.invars))
    replaced = graph.producers(graph.upstream(step.outvars, lambda var: var not in operands).keys() - operands)
    apply = _on_any_mesh(step) if rule.is_kernel else step.apply
    return dataclasses.replace(step, apply=apply, rule=rule.name, replaced=replaced)


def _place(graph: Graph, found: dict[Step, list[Step]]) -> tuple[Graph, list[Step]]:
    """A product that outlives its rewrite has other readers and would be computed twice, so that one is refused."""
    placed = graph.rewritten(step for steps in found.values() for step in steps)
    alive = set(filter(is_product, placed.steps))
    refused = [
        anchor
        for anchor, steps in found.items()
        if any(isinstance(step, Rewrite) and not alive.isdisjoint(step.replaced) for step in steps)
    ]
    if refused:
        placed = graph.rewritten(step for anchor, steps in found.items() if anchor not in refused for step in steps)
    return placed, refused


def _on_any_mesh(rewrite: Rewrite) -> Any:
    """Kernels reshape freely, which explicit mesh axes forbid, so inside them XLA places the arrays."""
    mesh = rewrite.outvars[0].aval.sharding.mesh

    def apply(*args: Any) -> Sequence[Any]:
        shardings = [var.aval.sharding.spec for var in rewrite.outvars]
        with jax.sharding.use_abstract_mesh(mesh):
            run = jax.sharding.auto_axes(jax.jit(lambda *args: list(rewrite.apply(*args))), axes=mesh.explicit_axes)
            return run(*map(jax.numpy.asarray, args), out_sharding=shardings)

    return apply if mesh.explicit_axes else rewrite.apply
