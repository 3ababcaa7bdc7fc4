"""Traces a gradient whole, and runs it after the passes that need to see its backward half."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from mpjax._base.internals import has_side_effects, scopes
from mpjax._base.policy import Policy
from mpjax._transform.ir import nested
from mpjax._transform.ir.flatten import flatten, is_plain_call, step_contents
from mpjax._transform.ir.graph import Graph, Step, evaluate, renamed, variables
from mpjax._transform.ir.loop import Loop
from mpjax._transform.ir.primitives import LAYOUT
from mpjax._transform.storage.budget import NO_LIMIT, SEED, Budget, Search, fitted
from mpjax._transform.storage.carries import with_narrow_carries
from mpjax._transform.storage.in_place import with_updates


def scheduled_gradient(
    objective: Callable[[Sequence[Any]], tuple[Any, Any]],
    arrays: Sequence[Any],
    policy: Policy,
    budget: Budget = NO_LIMIT,
) -> tuple[Any, Any]:
    """`jax.grad(objective, has_aux=True)(arrays)`, within a budget."""

    def gradient(arrays: Sequence[Any]) -> tuple[Any, Any]:
        loss, pull, aux = jax.vjp(objective, arrays, has_aux=True)
        return pull(checkpoint_name(jnp.ones_like(loss), SEED))[0], aux

    closed, shapes = jax.make_jaxpr(gradient, return_shape=True)(arrays)
    traced, updates = flatten(closed), not policy.disables("update in place")

    def search() -> Search:
        return Search(_opened(traced, updates), len(arrays), budget)

    def fastest() -> Graph:
        return with_narrow_carries(_updated(nested.inlined(traced, nested.is_spent), {})) if updates else traced

    graph = fitted(search, budget) or fastest()
    return jax.tree.unflatten(jax.tree.structure(shapes), evaluate(graph, arrays))


def _updated(graph: Graph, done: dict[Any, Any]) -> Graph:
    """`with_updates` at any depth. `done` has the new form of each nested program, or None if it needs none."""

    def enter(step: Step) -> Step:
        if step.primitive.name not in ("jit", "remat2", "scan") or not step_contents(step).products:
            return step
        (body,) = nested.bodies(step)
        if body.jaxpr not in done:
            before = nested.inlined(body.graph, nested.is_spent)
            after = _updated(before, done)
            run = functools.partial(evaluate, after)
            done[body.jaxpr] = None if after is before else jax.make_jaxpr(run)([x.aval for x in after.inputs])
        return nested.with_bodies(step, [done[body.jaxpr]]) if done[body.jaxpr] else step

    steps = [enter(step) for step in graph.steps]
    is_same = all(new is old for new, old in zip(steps, graph.steps))
    return with_updates(graph if is_same else dataclasses.replace(graph, steps=steps))


def _opened(graph: Graph, updates: bool) -> Graph:
    """`graph` as XLA will see it: calls inlined, equal casts merged, and rebuilt values next to their first use."""
    graph = nested.inlined(graph, lambda step: nested.is_spent(step) or is_plain_call(step))
    steps = []
    for step in _lazily(_merged(graph)):
        if step.primitive.name == "scan" and not has_side_effects(step):
            loop = Loop.of_scan(step)
            step = dataclasses.replace(loop, body=_opened(loop.body, updates))
        steps.append(step)
    graph = dataclasses.replace(graph, steps=steps)
    return with_narrow_carries(_updated(graph, {})) if updates else graph


def _merged(graph: Graph) -> list[Step]:
    """The steps of `graph`, with a cast or a reshaping of a weight done once for both passes."""
    weights, known, names, steps = {*graph.inputs, *graph.constants}, dict[Any, Any](), dict[Any, Any](), []
    for step in graph.steps:
        step = renamed(step, names)
        is_view = step.primitive.name in LAYOUT | {"convert_element_type"} and step.outvars[0] not in graph.returned
        if is_view and len(step.invars) == 1 and weights.intersection(variables(step.invars)):
            first = known.setdefault((step.primitive, step.invars[0], str(step.params)), step.outvars[0])
            weights.add(first)
            if first is not step.outvars[0]:
                names[step.outvars[0]] = first
                continue
        steps.append(step)
    return steps


def _lazily(steps: Sequence[Step]) -> list[Step]:
    """JAX puts all that a checkpoint rebuilds at its start. XLA computes each value only when it is needed."""
    rebuilt = Graph([], [s for s in steps if "rematted_computation" in scopes(s) and not has_side_effects(s)], [], {})
    waiting, ordered = set(rebuilt.steps), []
    for step in (step for step in steps if not rebuilt.producer(step.outvars[0] if step.outvars else None)):
        due = rebuilt.producers(rebuilt.upstream(step.invars, lambda var: rebuilt.producer(var) in waiting))
        ordered += [*filter(waiting.__contains__, due), step]
        waiting.difference_update(due)
    return [*ordered, *filter(waiting.__contains__, rebuilt.steps)]
