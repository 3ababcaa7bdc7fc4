"""The guarded update: apply the gradients, or keep the old state and say why.

A skip is a select on each leaf, not a branch. XLA fuses it into the optimizer's arithmetic, so weights and moments are
read and written once, in place.
"""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import Var

from mpjax._base.dtypes import BF16, F32
from mpjax._base.internals import varying_axes
from mpjax._base.paths import is_floating
from mpjax._training.axes import largest, ordered
from mpjax._training.gradients import Gradients
from mpjax._training.info import Reason, StepInfo
from mpjax._training.layout import keep_sharding
from mpjax._training.norm import global_norm
from mpjax._training.record import Record, policy_mark
from mpjax._training.storage import round_stochastically, rounding_seed, widen
from mpjax._trees.finite import all_finite

T = TypeVar("T")


def guarded_update(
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
    stored_half = record.policy.param == BF16

    @jax.jit
    def propose(grads: Any) -> list[Any]:
        before = widen(old) if stored_half else old
        proposed = apply(structure.unflatten(before), grads)
        try:
            after = structure.flatten_up_to(proposed)
        except ValueError as error:
            error.add_note(
                "train_step: the update changed the state's structure, so a skip could not restore it. Give each "
                "field that the update sets an array from the start, not None."
            )
            raise
        return [None if new is same else new for new, same in zip(after, before)]

    norm, finite, square_fits = global_norm(_read_by(propose, result.grads), apart=varying_axes(result.loss))
    has_moments = any(map(is_floating, jax.tree.leaves(opt_state)))
    reason = _reason(record, result, variables, finite, square_fits | (not has_moments))
    applied, seed = reason == Reason.NONE, rounding_seed(step)

    def choose(new: Any, old: Any) -> Any:
        if new is None:
            return old
        if stored_half and is_floating(new) and (new.dtype, jax.typeof(old).dtype) == (F32, BF16):
            new = round_stochastically(new, seed)
        return jnp.where(applied, keep_sharding(new, old), old)

    state = structure.unflatten(map(choose, propose(result.grads), old))
    curable = applied | (reason == Reason.OVERFLOW)
    info = StepInfo(
        loss=jnp.where(curable, result.loss, jnp.nan),
        aux=result.aux,
        skipped=~applied,
        reason=reason,
        loss_scale=jnp.asarray(1 if record.loss_scale is None else record.loss_scale.value, jnp.float32),
        grad_norm=norm,
    )
    return state, _advance(record, applied, curable), info


def with_loss(tx: Any, loss: jax.Array) -> Any:
    """`tx`, given the loss as `value=`, which transformations such as `reduce_on_plateau` ask for."""

    def update(*args: Any, **kwargs: Any) -> Any:
        return tx.update(*args, **{"value": loss, **kwargs})

    if type(tx) is optax.MultiSteps:
        given = copy.copy(tx)
        vars(given)["update"] = update
        return given
    return type(tx)(tx.init, update) if type(tx) is optax.GradientTransformationExtraArgs else tx


def _read_by(propose: Any, grads: Any) -> list[jax.Array]:
    """The gradients that the update reads. Checking those of frozen weights would force XLA to compute them."""
    jaxpr, leaves = propose.trace(grads).jaxpr, jax.tree.leaves(grads)
    read = {
        atom for atoms in (jaxpr.outvars, *(e.invars for e in jaxpr.eqns)) for atom in atoms if isinstance(atom, Var)
    }
    return [leaf for leaf, var in zip(leaves, jaxpr.invars[-len(leaves) :]) if var in read]


def _reason(record: Record, result: Gradients, variables: dict[str, Any], finite: Any, moderate: Any) -> jax.Array:
    scale = record.loss_scale
    # The first that holds is reported, so causes come before their effects.
    faults = {
        Reason.CHECKPOINT_MISMATCH: record.mark != policy_mark(record.policy),
        Reason.NO_WEIGHT: jnp.logical_not(result.has_weight),
        Reason.NONFINITE_LOSS: ~jnp.isfinite(result.loss),
        Reason.NONFINITE_STATE: ~_stays_finite(result, variables),
        Reason.OVERFLOW: ~finite & (scale is not None and scale.value > scale.minimum),
        Reason.NONFINITE_GRADIENT: ~finite,
        Reason.HUGE_GRADIENT: ~moderate,
    }
    reason = jnp.int32(Reason.NONE)
    for cause, holds in reversed(faults.items()):
        reason = jnp.where(holds, jnp.int32(cause), reason)
    return reason


def _stays_finite(result: Gradients, variables: dict[str, Any]) -> jax.Array:
    """Whether no variable turned non-finite. One that was so already, such as a mask of -inf, may stay so."""
    pairs = (
        pair for name, new in result.changed.items() for pair in zip(*map(jax.tree.leaves, (new, variables[name])))
    )
    finite = all_finite([jnp.where((new == old) | jnp.isnan(old), 0, new) for new, old in pairs if is_floating(new)])
    return ~largest(~finite, ordered(varying_axes(finite) - varying_axes(result.loss)))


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
