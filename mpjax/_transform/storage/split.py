"""Stores little for the backward pass, and recomputes the cheap work in between.

JAX linearizes the program, which shows exactly the values that its derivative reads. `cut` chooses the cheapest set
from which those follow, and the linear part then runs under `jax.checkpoint`, behind the steps that rebuild them.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Var

from mpjax._base.internals import can_checkpoint, varying_axes
from mpjax._transform.analysis.streams import norm_inputs
from mpjax._transform.ir.flatten import flatten
from mpjax._transform.ir.graph import Graph, evaluate, variables
from mpjax._transform.ir.subsets import of_some, pick, put
from mpjax._transform.ops.epilogues import apart_from_matmul
from mpjax._transform.rules.plan import Site
from mpjax._transform.rules.precision import frozen_by_scope
from mpjax._transform.storage import packing
from mpjax._transform.storage.cut import choose_saved


def with_chosen_storage(
    compute: Callable[[Sequence[Any]], list[Any]], graph: Graph, site: Site, args: Sequence[Any]
) -> list[Any]:
    """`compute(args)`, the emitted form of `graph`, with the same derivative from fewer stored bytes."""
    if not all(map(can_checkpoint, graph.steps)):
        return compute(args)

    def run(*args: Any) -> list[Any]:
        return compute(args)

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        active = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def linearized(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
            results, linear = jax.linearize(of_some(run, primals, active), *pick(primals, active))
            return results, linear(*tangents)

        joint = flatten(jax.make_jaxpr(linearized)(primals, pick(tangents, active)))
        return _run_apart(joint, site, primals, pick(tangents, active))

    fun = jax.custom_jvp(run)
    fun.defjvp(rule, symbolic_zeros=True)
    return fun(*args)


def _run_apart(
    joint: Graph, site: Site, primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """Runs a graph from primals and tangents to results and their tangents, in a forward and a linear part."""
    inputs, tangent_inputs = joint.inputs[: len(primals)], joint.inputs[len(primals) :]
    results, result_tangents = joint.outputs[: len(joint.outputs) // 2], joint.outputs[len(joint.outputs) // 2 :]

    is_linear, known_steps, linear_steps = set(tangent_inputs), [], []
    for step in joint.steps:
        if is_linear.isdisjoint(variables(step.invars)):
            known_steps.append(step)
        else:
            linear_steps.append(step)
            is_linear.update(step.outvars)
    read = dict.fromkeys(var for step in linear_steps for var in variables(step.invars) if var not in is_linear)
    forward = Graph(inputs, known_steps, results, joint.constants)

    carried = range(site.fixed, site.fixed + (site.carried or 0))
    held = {var for i, var in enumerate(inputs) if i < site.fixed or not (i in carried or site.inputs[i].activation)}
    nonzero = [i for i, atom in enumerate(result_tangents) if isinstance(atom, Var) and atom in is_linear]
    packable = {
        var: axes
        for var, axes in norm_inputs(forward).items()
        if var not in held and not any(map(frozen_by_scope, forward.consumers(var)))
    }
    while True:
        saved, rebuilt = choose_saved(forward, list(read), held, set(inputs[: site.fixed]), packable.keys())
        steps = [*map(apart_from_matmul, rebuilt), *linear_steps]
        linear = Graph([*saved, *tangent_inputs], steps, pick(result_tangents, nonzero), joint.constants)
        refused = [var for var in saved if var in packable and not packing.tolerates_packing(var, forward, linear)]
        if not refused:
            break
        packable = {var: axes for var, axes in packable.items() if var not in refused}

    values, stored = packing.run_and_save(forward, primals, saved, packable)
    if site.carried is None:
        # Outside a loop XLA would merge the rebuilt values with the forward pass's, and so store them after all.
        # In a `shard_map`, jax 0.10 makes all the operands of one barrier vary alike.
        groups = defaultdict(list)
        for i, var in enumerate(saved):
            if var not in held:
                groups[varying_axes(jax.tree.leaves(stored[i])[0])].append(i)
        for fenced in groups.values():
            stored = put(stored, fenced, jax.lax.optimization_barrier(pick(stored, fenced)))

    def run_linear(stored: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        return evaluate(linear, [*map(packing.restore, stored), *tangents])

    found = jax.checkpoint(run_linear, prevent_cse=False)(stored, tangents)
    return values, put([SymbolicZero(jax.typeof(value).to_tangent_aval()) for value in values], nonzero, found)
