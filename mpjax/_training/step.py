"""The train step for a Flax `TrainState`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from mpjax._base.paths import path_name
from mpjax._training.gradients import batch_gradients
from mpjax._training.info import StepInfo
from mpjax._training.inputs import check_params_form, fold
from mpjax._training.loss_scale import is_inexact
from mpjax._training.options import step_options, unpack
from mpjax._training.record import Record
from mpjax._training.update import guarded_update, with_loss
from mpjax._training.weights import check_master_weights


def train_step(
    loss_fn: Callable[..., Any],
    *,
    has_aux: bool = False,
    mutable: str | Sequence[str] | None = None,
    accumulate: int = 1,
    weight: str | Callable[[Any], Any] | None = None,
    axis_name: Any = None,
    donate: bool = False,
) -> Any:
    """Builds a jitted mixed-precision step, `step(state, batch, *rest, rng=None) -> (state, info)`.

    The state comes from `initialize`, and holds the policy. The update goes through `state.apply_gradients` with
    unscaled float32 gradients. A step that is not finite changes only `state.step` and `state.mpjax`, and `info` (a
    `StepInfo`) says why. A key given as `rng=` reaches `loss_fn` as `rng=`, folded with the step, the shard and the
    micro-batch.

    Args:
        loss_fn: `loss_fn(params, batch, *rest) -> loss`, written in float32.
        has_aux: Whether `loss_fn` returns `(loss, aux)`.
        mutable: A field of the state that the loss updates, such as `"batch_stats"`. Then it is
            `loss_fn(params, batch_stats, batch, *rest) -> (loss, new_batch_stats)`, or with `has_aux`,
            `(loss, (new_batch_stats, aux))`. Several fields are passed one after another and returned as a tuple.
        accumulate: How many micro-batches to cut the batch into. Part `i` has the rows `i::accumulate`.
        weight: What each micro-batch and shard counts for: `"equal"`, or a function of a part, such as its number of
            real tokens. Required with `accumulate`.
        axis_name: The `shard_map` or `pmap` axis, or axes, that the batch is spread over.
        donate: Whether to update the state in place, which invalidates the one passed in.

    Example:
        >>> import jax.numpy as jnp, mpjax, optax
        >>> from flax.training.train_state import TrainState
        >>> state = TrainState.create(apply_fn=None, params={"w": jnp.ones(8)}, tx=optax.sgd(0.5))
        >>> step = mpjax.train_step(lambda params, x: (x @ params["w"]).mean())
        >>> state, info = step(mpjax.initialize(state, "bf16"), jnp.ones((2, 8)))
        >>> float(info.loss), bool(info.skipped), float(state.params["w"][0])
        (8.0, False, 0.5)
    """
    options = step_options(loss_fn, accumulate, weight, axis_name)
    fields = _field_names(mutable)

    def objective(params: Any, variables: dict[str, Any], batch: Any, rest: tuple[Any, ...], rng: Any) -> Any:
        keys = {} if rng is None else {"rng": rng}
        output = loss_fn(params, *(variables[name] for name in fields), batch, *rest, **keys)
        if not fields:
            loss, aux = unpack(output, 2, "(loss, aux)") if has_aux else (output, None)
            return loss, {}, aux
        names = ", ".join(f"new_{name}" for name in fields)
        names = f"({names})" if len(fields) > 1 else names
        form = f"(loss, ({names}, aux))" if has_aux else f"(loss, {names})"
        loss, extra = unpack(output, 2, form)
        new, aux = unpack(extra, 2, form) if has_aux else (extra, None)
        values = unpack(new, len(fields), form) if len(fields) > 1 else (new,)
        return loss, {name: _shaped_like(name, value, variables[name]) for name, value in zip(fields, values)}, aux

    def step(state: Any, batch: Any, *rest: Any, rng: Any = None) -> tuple[Any, StepInfo]:
        record, variables = _record_of(state), _variables_of(state, fields)
        tx = getattr(state, "tx", None)
        check_params_form(state.params, options, record)
        check_master_weights(state.params, tx, record.policy)
        rng = fold(rng, state.step)
        result = batch_gradients(objective, options, record, state.params, variables, batch, rest, rng)

        def apply(state: Any, grads: Any) -> Any:
            swap = {} if tx is None else {"tx": with_loss(tx, result.loss)}
            new = dataclasses.replace(state, **result.changed, **swap).apply_gradients(grads=grads)
            # Integers have no gradient, but weight decay would truncate them.
            params = jax.tree.map(lambda new, old: new if is_inexact(old) else old, new.params, state.params)
            return dataclasses.replace(new, params=params, **dict.fromkeys(swap, tx))

        opt_state = getattr(state, "opt_state", state)
        new, record, info = guarded_update(
            apply, state, record, result, variables=variables, opt_state=opt_state, step=state.step
        )
        return dataclasses.replace(new, step=state.step + 1, mpjax=record), info

    return jax.jit(step, donate_argnums=(0,) if donate else ())


def _field_names(mutable: Any) -> tuple[str, ...]:
    names = (mutable,) if isinstance(mutable, str) else mutable or ()
    if not isinstance(names, tuple | list) or not all(isinstance(name, str) for name in names):
        raise ValueError(
            f"train_step: mutable must name a field of the state, like 'batch_stats', but got {mutable!r}."
        )
    if taken := {"step", "params", "opt_state", "mpjax"}.intersection(names):
        raise ValueError(f"train_step: mutable cannot name {taken.pop()!r}, which the step updates itself.")
    return tuple(names)


def _record_of(state: Any) -> Record:
    if not isinstance(record := getattr(state, "mpjax", None), Record):
        raise TypeError(
            f"train_step: the state, a {type(state).__name__}, has no policy. "
            "Call state = mpjax.initialize(state, 'bf16') first."
        )
    if jax.numpy.ndim(state.step):
        raise ValueError(
            f"train_step: state.step has shape {state.step.shape}, as in a state replicated for pmap. "
            "Call the step inside jax.pmap, or unreplicate the state."
        )
    return record


def _variables_of(state: Any, names: tuple[str, ...]) -> dict[str, Any]:
    fields = [field.name for field in dataclasses.fields(state) if field.metadata.get("pytree_node", True)]
    if missing := [name for name in names if name not in fields]:
        raise ValueError(
            f"train_step: mutable names {missing[0]!r}, but the state's fields are {', '.join(fields)}. "
            "Subclass TrainState and add the field."
        )
    return {name: getattr(state, name) for name in names}


def _shaped_like(name: str, new: Any, old: Any) -> Any:
    """`new` in the containers of `old`, since Flax may return a dict for a FrozenDict."""
    found, expected = ({path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)} for tree in (new, old))
    for path in (*expected, *found):
        shapes = [jax.numpy.shape(side[path]) if path in side else "nothing" for side in (found, expected)]
        if shapes[0] != shapes[1]:
            wrapped = any(key.startswith(f"{name}/") for key in found)
            raise ValueError(
                f"train_step: the new {name} that loss_fn returned has {shapes[0]} at {path!r}, but state.{name} has "
                f"{shapes[1]}. " + (f"Return updates[{name!r}], not updates." if wrapped else "They must match.")
            )
    return jax.tree.unflatten(jax.tree.structure(old), [found[path] for path in expected])
