"""The guarded update: apply the gradients, or keep the old state and say why.

A skip is a select on each leaf, not a branch. XLA fuses it into the optimizer's arithmetic, so weights and moments are
read and written once, in place.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import Literal

from mpjax._base.dtypes import BF16, F32
from mpjax._base.internals import varying_axes
from mpjax._base.paths import is_floating
from mpjax._base.policy import Policy
from mpjax._training.axes import ordered
from mpjax._training.bounds import Proof
from mpjax._training.gradients import Gradients
from mpjax._training.info import Reason, StepInfo
from mpjax._training.layout import keep_sharding
from mpjax._training.loss_scale import is_inexact
from mpjax._training.norm import global_norm, sums_of_squares
from mpjax._training.record import Record, policy_mark
from mpjax._training.storage import round_stochastically, rounding_seed, widen
from mpjax._transform.ir.flatten import flatten, is_plain_call
from mpjax._transform.ir.graph import Graph, Step, as_written, evaluate
from mpjax._transform.ir.nested import inlined
from mpjax._transform.ir.subsets import pick, put

# A state of up to this many elements costs next to nothing to read, so nothing is assumed about it.
_SMALL = 2**18
# To update a leaf of up to this many takes less time than to launch the kernel.
_TINY = 2**14


def guarded_update[T](
    apply: Callable[[T, Any], T],
    state: T,
    record: Record,
    result: Gradients,
    *,
    variables: dict[str, Any],
    opt_state: Any,
    step: jax.Array,
) -> tuple[T, Record, StepInfo]:
    """Returns `apply(state, result.grads)`, or `state` if the step is bad, with the next record and the report.

    Leaves that `apply` leaves alone come back as the same objects.

    Args:
        apply: The optimizer's update.
        state: Everything that a skip must keep.
        record: The policy, the scale and the counters before the step.
        result: What the batch gave.
        variables: The old values of `result.changed`.
        opt_state: The optimizer's state, to tell whether it has moments to protect.
        step: The number of this batch, which seeds stochastic rounding.
    """
    structure: Any
    old, structure = jax.tree.flatten(state)
    stored_half, grads = record.policy.param == BF16, jax.tree.leaves(result.grads)
    graph, updated = _traced(apply, structure, old, result.grads, stored_half)
    of_state, of_grads = graph.inputs[: len(old)], graph.inputs[len(old) :]

    # Checking the gradients of frozen weights, which the update does not read, would force XLA to compute them.
    read = {var: grad for grad, var in zip(grads, of_grads) if graph.consumers(var) or var in graph.returned}
    apart = varying_axes(result.loss) | varying_axes(record.skipped)
    norm, finite, square_fits = global_norm(list(read.values()), apart)
    has_moments = any(map(is_floating, jax.tree.leaves(opt_state)))

    proof = Proof(graph, pick(of_state, updated), of_grads) if sum(map(jnp.size, pick(old, updated))) > _SMALL else None
    outputs = [*graph.outputs, *(proof.scalars if proof else ())]
    totals = sums_of_squares(graph, list(read))

    def run(step: Step, args: Sequence[Any]) -> Sequence[Any]:
        # The optimizer's own norm would read every gradient again. It stays for its derivative, which ours lacks.
        if step in totals and jax.typeof(norm) == step.outvars[0].aval:
            return [_in_place_of(as_written(step, args)[0], jnp.where(square_fits, norm * norm, jnp.inf))]
        return as_written(step, args)

    results = evaluate(dataclasses.replace(graph, outputs=outputs), [*old, *grads], run)
    proposed, scalars = results[: len(updated)], results[len(updated) :]
    unproved = [i for i in range(len(updated)) if not proof or i not in proof.bounded]
    sound = _stay_finite(pick(proposed, unproved), pick(old, pick(updated, unproved)), apart)
    if proof:
        holds = jnp.asarray(proof.holds(scalars, norm))
        sound &= ~jax.lax.pmax(~holds, ordered(varying_axes(holds) - apart))

    written = (jax.tree.leaves([values[name] for name in result.changed]) for values in (result.changed, variables))
    scale = record.loss_scale
    # The first that holds is reported, so causes come before their effects.
    reason = _first(
        {
            Reason.CHECKPOINT_MISMATCH: record.mark != policy_mark(record.policy),
            Reason.NO_WEIGHT: jnp.logical_not(result.has_weight),
            Reason.NONFINITE_LOSS: ~jnp.isfinite(result.loss),
            Reason.NONFINITE_STATE: ~_stay_finite(next(written), next(written), apart),
            Reason.OVERFLOW: ~finite & (scale is not None and scale.value > scale.minimum),
            Reason.NONFINITE_GRADIENT: ~finite,
            Reason.HUGE_GRADIENT: ~square_fits & has_moments,
            Reason.NONFINITE_UPDATE: ~sound,
        }
    )
    applied, seed = reason == Reason.NONE, rounding_seed(step)

    @functools.cache
    def flags(shape: tuple[int, ...]) -> jax.Array:
        """XLA updates several leaves in one kernel only if they read an array in common."""
        return jax.lax.optimization_barrier(jnp.broadcast_to(applied, shape))

    def choose(new: Any, old: Any) -> Any:
        if stored_half and is_floating(new) and (new.dtype, jax.typeof(old).dtype) == (F32, BF16):
            new = round_stochastically(new, seed)
        shape, is_alone = jnp.shape(old), jax.typeof(old).sharding.mesh.empty
        return _select(
            flags(shape) if is_alone and 1 < jnp.size(old) <= _TINY else applied, keep_sharding(new, old), old
        )

    state = structure.unflatten(put(old, updated, map(choose, proposed, pick(old, updated))))
    curable = applied | (reason == Reason.OVERFLOW)
    info = StepInfo(
        loss=jnp.where(curable, result.loss, jnp.nan),
        aux=result.aux,
        skipped=~applied,
        reason=reason,
        loss_scale=jnp.asarray(1 if scale is None else scale.value, jnp.float32),
        grad_norm=norm,
    )
    return state, _advance(record, applied, curable), info


def without_loss(grads: Any, policy: Policy) -> Gradients:
    """The gradients that a user hands to an update, as a batch's result."""
    return Gradients(jnp.float32(0), widen(grads) if policy.param == BF16 else grads, {}, None, True)


def with_loss(tx: Any, loss: jax.Array) -> Any:
    """`tx`, given the loss as `value=`, which transformations such as `reduce_on_plateau` ask for."""

    def update(*args: Any, **kwargs: Any) -> Any:
        return tx.update(*args, **{"value": loss, **kwargs})

    if type(tx) is optax.MultiSteps:
        given = copy.copy(tx)
        vars(given)["update"] = update
        return given
    return type(tx)(tx.init, update) if type(tx) is optax.GradientTransformationExtraArgs else tx


def _traced(
    apply: Callable[[Any, Any], Any], structure: Any, old: list[Any], grads: Any, stored_half: bool
) -> tuple[Graph, list[int]]:
    """The update as a graph from the state's leaves and the gradients to the leaves that change, and their places."""

    def propose(old: list[Any], grads: Any) -> dict[int, Any]:
        before = widen(old) if stored_half else old
        proposed = apply(structure.unflatten(before), grads)
        try:
            after = structure.flatten_up_to(proposed)
        except ValueError as error:
            error.add_note(
                "mpjax: the update changed the state's structure, so a skip could not restore it. Give each "
                "field that the update sets an array from the start, not None."
            )
            raise
        return {i: jnp.asarray(new) for i, (new, same) in enumerate(zip(after, before)) if new is not same}

    jaxpr, shapes = jax.make_jaxpr(propose, return_shape=True)(old, grads)
    graph = inlined(flatten(jaxpr), is_plain_call)  # so that a `Proof` sees Adam's bias correction, however large
    if any(step.primitive.name == "cond" for step in graph.steps):
        inputs = (var.aval for var in graph.inputs)
        jaxpr = jax.make_jaxpr(lambda *args: evaluate(graph, args, _past_fixed_branches))(*inputs)
        graph = inlined(flatten(jaxpr), is_plain_call)
    return graph, list(shapes)


def _past_fixed_branches(step: Step, args: Sequence[Any]) -> Sequence[Any]:
    """Runs a step. A branch that is always taken, as in `optax.MultiSteps`, is inlined so that it can be bounded."""
    if step.primitive.name == "cond" and isinstance(step.invars[0], Literal):
        return evaluate(flatten(step.params["branches"][int(args[0])]), args[1:])
    return as_written(step, args)


@jax.custom_jvp
def _in_place_of(written: jax.Array, value: jax.Array) -> jax.Array:
    return value


_in_place_of.defjvp(lambda primals, tangents: (primals[1], tangents[0]))


def _first(faults: dict[Reason, Any]) -> jax.Array:
    reason = jnp.int32(Reason.NONE)
    for cause, holds in reversed(faults.items()):
        reason = jnp.where(holds, jnp.int32(cause), reason)
    return reason


def _stay_finite(new: Sequence[Any], old: Sequence[Any], apart: frozenset[Any]) -> jax.Array:
    """Whether no element turned non-finite. One that was so already, as in a mask of -inf, may stay so."""
    return global_norm([_changes(a, b) for a, b in zip(new, old) if is_inexact(a)], apart)[1]


@jax.jit
def _changes(new: jax.Array, old: jax.Array) -> jax.Array:
    return jnp.where((new == old) | jnp.isnan(old), 0, new)


@jax.jit
def _select(applied: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    # A `Proof` takes the old values to be of a sane size. Where one is not, this keeps inf and NaN out all the same.
    return jnp.where(applied & jnp.isfinite(new) if is_floating(new) else applied, new, old)


def _advance(record: Record, applied: jax.Array, curable: jax.Array) -> Record:
    scale = record.loss_scale
    if scale is not None:
        # Only an overflow says that the scale is too high. Lowering it for bad data would cost small gradients later.
        adjusted = scale.adjust(applied)
        scale = jax.tree.map(lambda new, old: old if new is old else jnp.where(curable, new, old), adjusted, scale)
    return dataclasses.replace(
        record,
        loss_scale=scale,
        skipped=jnp.where(applied, record.skipped, record.skipped + 1),
        skipped_in_a_row=jnp.where(applied, 0, record.skipped_in_a_row + 1),
    )
