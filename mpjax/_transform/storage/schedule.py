"""Traces a gradient whole, and runs it after the passes that need to see its backward half."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from mpjax._base.policy import Policy
from mpjax._transform.ir import nested
from mpjax._transform.ir.flatten import flatten, step_contents
from mpjax._transform.ir.graph import Graph, Step, evaluate
from mpjax._transform.storage.in_place import with_updates

# Names the loss's cotangent, with which the backward pass starts.
SEED = "mpjax.seed"


def scheduled_gradient(
    objective: Callable[[Sequence[Any]], tuple[Any, Any]], arrays: Sequence[Any], policy: Policy
) -> tuple[Any, Any]:
    """`jax.grad(objective, has_aux=True)(arrays)`."""

    def gradient(arrays: Sequence[Any]) -> tuple[Any, Any]:
        loss, pull, aux = jax.vjp(objective, arrays, has_aux=True)
        return pull(checkpoint_name(jnp.ones_like(loss), SEED))[0], aux

    closed, shapes = jax.make_jaxpr(gradient, return_shape=True)(arrays)
    graph = nested.inlined(flatten(closed), _is_transparent)
    if not policy.disables("update in place"):
        graph = _updated(graph, {})
    return jax.tree.unflatten(jax.tree.structure(shapes), evaluate(graph, arrays))


def _is_transparent(step: Step) -> bool:
    """Whether `step` is a checkpoint that has done its work, and compiles to its body alone."""
    return step.primitive.name == "remat2" and step.params["differentiated"] and step.params["prevent_cse"] is False


def _updated(graph: Graph, done: dict[Any, Any]) -> Graph:
    """`with_updates` at any depth. `done` has the new form of each nested program, or None if it needs none."""

    def enter(step: Step) -> Step:
        if step.primitive.name not in ("jit", "remat2", "scan") or not step_contents(step).products:
            return step
        (body,) = nested.bodies(step)
        if body.jaxpr not in done:
            before = nested.inlined(body.graph, _is_transparent)
            after = _updated(before, done)
            run = functools.partial(evaluate, after)
            done[body.jaxpr] = None if after is before else jax.make_jaxpr(run)([x.aval for x in after.inputs])
        return nested.with_bodies(step, [done[body.jaxpr]]) if done[body.jaxpr] else step

    steps = [enter(step) for step in graph.steps]
    is_same = all(new is old for new, old in zip(steps, graph.steps))
    return with_updates(graph if is_same else Graph(graph.inputs, steps, graph.outputs, graph.constants))
