"""Stores little for the backward pass, and recomputes the cheap work in between.

JAX linearizes the program, which shows exactly the values that its derivative reads. `cut` chooses the cheapest set
from which those follow, and the linear part then runs under `jax.checkpoint`, behind the steps that rebuild them.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Var

from mpjax._base.internals import can_checkpoint, has_side_effects, is_relu
from mpjax._transform.analysis.streams import norm_inputs
from mpjax._transform.ir import nested
from mpjax._transform.ir.flatten import flatten
from mpjax._transform.ir.graph import Graph, Step, evaluate, variables
from mpjax._transform.ir.subsets import of_some, pick, put
from mpjax._transform.ops.epilogues import SLOPE
from mpjax._transform.rules.plan import Storage
from mpjax._transform.rules.precision import frozen_by_scope
from mpjax._transform.storage import packing
from mpjax._transform.storage.cut import choose_saved
from mpjax._transform.storage.in_place import is_worth_updating, with_updates

Run = Callable[[Step, Sequence[Any]], Sequence[Any]]


def run_with_storage(graph: Graph, storage: Storage, args: Sequence[Any], run: Run, adds_effects: bool) -> list[Any]:
    """`evaluate(graph, args, run)`, with the same derivative from fewer stored bytes. `run` may add effects."""
    if storage.why_not:
        return evaluate(graph, args, run)

    def may_be_split(step: Step) -> bool:
        """Under a second checkpoint, the effects inside a first would be repeated more often than JAX repeats them."""
        return can_checkpoint(step) and not ((adds_effects or has_side_effects(step)) and _holds_checkpoint(step))

    # A step with an effect that `jax.checkpoint` forbids runs as it is, between stretches that are treated apart.
    values: dict[Any, Any] = graph.constants | dict(zip(graph.inputs, args, strict=True))
    done = set[Step]()
    for is_plain, group in itertools.groupby(graph.steps, may_be_split):
        steps = list(group)
        done.update(steps)
        inputs = list(dict.fromkeys(x for step in steps for x in variables(step.invars) if x in values))
        results = [x for step in steps for x in step.outvars]
        outputs = [x for x in results if x in graph.returned or not done.issuperset(graph.consumers(x))]
        constants = {var: graph.constants[var] for var in inputs if var in graph.constants}
        part = Graph([var for var in inputs if var not in constants], steps, outputs, constants)
        compute, operands = functools.partial(evaluate, part, run=run), [values[var] for var in part.inputs]
        found = _with_own_derivative(compute, part.inputs, storage)(*operands) if is_plain else compute(operands)
        values.update(zip(outputs, found, strict=True))
    return [values[atom] if isinstance(atom, Var) else atom.val for atom in graph.outputs]


def _holds_checkpoint(step: Step) -> bool:
    inner = (step for body in nested.bodies(step) for step in body.graph.steps)
    return step.primitive.name == "remat2" or any(map(_holds_checkpoint, inner))


def _with_own_derivative(compute: Callable[..., list[Any]], inputs: Sequence[Var], storage: Storage) -> Any:
    def run(*args: Any) -> list[Any]:
        return compute(args)

    def run_alone(*args: Any) -> list[Any]:
        traced = flatten(jax.make_jaxpr(run)(*args))
        opened = nested.inlined(traced, lambda step: step.primitive.name == "custom_jvp_call" and not is_relu(step))
        return evaluate(with_updates(opened), args)

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        active = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def linearized(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
            results, linear = jax.linearize(of_some(run, primals, active), *pick(primals, active))
            return results, linear(*tangents)

        joint = flatten(jax.make_jaxpr(linearized)(primals, pick(tangents, active)))
        held, fixed = (
            frozenset(own for own, var in zip(joint.inputs, inputs) if var in kind)
            for kind in (storage.held, storage.fixed)
        )
        return _run_apart(joint, storage._replace(held=held, fixed=fixed), primals, pick(tangents, active))

    fun = jax.custom_jvp(run_alone if storage.updates else run)
    fun.defjvp(rule, symbolic_zeros=True)
    return fun


def _run_apart(
    joint: Graph, storage: Storage, primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """Runs a graph from primals and tangents to results and their tangents, in a forward and a linear part."""
    inputs, tangent_inputs = joint.inputs[: len(primals)], joint.inputs[len(primals) :]
    results, result_tangents = joint.outputs[: len(joint.outputs) // 2], joint.outputs[len(joint.outputs) // 2 :]

    is_linear = joint.downstream(tangent_inputs)
    is_known = {step: not any(var in is_linear for var in variables(step.invars)) for step in joint.steps}
    linear_steps = [step for step in joint.steps if not is_known[step]]
    read = dict.fromkeys(var for step in linear_steps for var in variables(step.invars) if var not in is_linear)
    forward = Graph(inputs, [step for step in joint.steps if is_known[step]], results, joint.constants)

    nonzero = [i for i, atom in enumerate(result_tangents) if isinstance(atom, Var) and atom in is_linear]
    slopes = {
        step
        for step in forward.steps
        if storage.keeps_slopes and step.params.get("name") == SLOPE and is_worth_updating(step.outvars[0])
    }
    packable = {
        var: norm
        for var, norm in norm_inputs(forward).items()
        if storage.packs and var not in storage.held and not any(map(frozen_by_scope, forward.consumers(var)))
    }
    while True:
        saved, rebuilt = choose_saved(forward, list(read), storage.held, storage.fixed, packable.keys(), slopes)
        steps = [*rebuilt, *linear_steps]
        linear = Graph([*saved, *tangent_inputs], steps, pick(result_tangents, nonzero), joint.constants)
        refused = [x for x in saved if x in packable and not packing.tolerates_packing(x, packable[x], forward, linear)]
        if not refused:
            break
        packable = {var: norm for var, norm in packable.items() if var not in refused}

    values, stored = packing.run_and_save(forward, primals, saved, packable)
    if not storage.in_loop:
        # Outside a loop XLA would merge the rebuilt values with the forward pass's, and so store them after all.
        own = [i for i, var in enumerate(saved) if var not in storage.held]
        stored = put(stored, own, jax.lax.optimization_barrier(pick(stored, own)))

    def run_linear(stored: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        return evaluate(linear, [*map(packing.restore, stored), *tangents])

    found = jax.checkpoint(run_linear, prevent_cse=False)(stored, tangents)
    return values, put([SymbolicZero(jax.typeof(value).to_tangent_aval()) for value in values], nonzero, found)
