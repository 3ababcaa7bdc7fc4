"""Puts a Keras model's `fit`, `evaluate` and `predict` on the mixed-precision path.

Only methods of the instance are replaced, and the loss scale lives in Keras's own `LossScaleOptimizer`. So a saved
model is a plain Keras file, which holds the scale and opens without mpjax.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask

from mpjax._base.dtypes import F32
from mpjax._base.paths import is_floating
from mpjax._base.policy import Policy
from mpjax._training.gradients import batch_gradients
from mpjax._training.loss_scale import LossScale
from mpjax._training.options import Options
from mpjax._training.record import Record, new_record
from mpjax._training.update import guarded_update, without_loss
from mpjax._transform.api.autocast import autocast

_WHOLE_BATCH = Options(parts=1, weight=None, axes=(), separate=None)


def initialize_model(model: Any, policy: Policy, loss_scale: Any) -> None:
    """Changes `model` in place."""
    if keras.config.backend() != "jax" or not isinstance(model, keras.Model):
        raise TypeError(
            f"initialize takes a keras.Model on the JAX backend, but got a {type(model).__name__} on "
            f"{keras.config.backend()!r}. Set KERAS_BACKEND=jax before importing Keras; for a layer use mpjax.autocast."
        )
    if policy.param != F32:
        raise ValueError(f"initialize: Keras keeps its weights in float32, but got {policy!r}. Leave param= out.")
    cls = type(model)
    scale = new_record(policy, loss_scale).loss_scale
    is_standard = cls.train_step is keras.Model.train_step
    if scale is not None and not is_standard:
        raise TypeError(
            f"initialize: {cls.__name__} has its own train_step, into which no loss scale can be put. Use the 'bf16' "
            "policy, or override compute_loss in its place."
        )

    @functools.wraps(cls.compile)
    def compile_with_scale(*args: Any, **kwargs: Any) -> None:
        cls.compile(model, *args, **kwargs)
        _give_scale(model, scale, restart=False)

    internal = dataclasses.replace(policy, output=None)  # It would round the state and the metrics.
    train = functools.partial(_train_step, scale=scale) if is_standard else _own_train_step
    model.compile = compile_with_scale
    model.train_step = lambda state, data: train(model, internal, state, data)
    model.test_step = functools.partial(_in_mixed_precision, model, cls.test_step, internal)
    model.predict_step = lambda state, data: _predict_step(model, policy, state, data)
    model.train_function = model.test_function = model.predict_function = None
    _give_scale(model, scale, restart=loss_scale is not None)


def _give_scale(model: Any, scale: LossScale | None, *, restart: bool) -> None:
    """Wraps the model's optimizer in one that holds `scale`. One that holds a scale keeps it, unless `restart`."""
    optimizer = getattr(model, "optimizer", None)
    if scale is None or optimizer is None:
        return
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        if not restart:
            return
        optimizer = optimizer.inner_optimizer
    model.optimizer = keras.optimizers.LossScaleOptimizer(optimizer, float(scale.value), int(scale.growth_interval))
    model._compile_config.config["optimizer"] = model.optimizer
    if optimizer.built:
        model.optimizer.build(model.trainable_variables)


def _named(variables: Sequence[Any], values: Sequence[Any]) -> dict[str, Any]:
    """The values by their variables' paths, which `keep` is written against. Keras lets paths repeat."""
    named: dict[str, Any] = {}
    for i, (variable, value) in enumerate(zip(variables, values, strict=True)):
        named[f"{variable.path}#{i}" if variable.path in named else variable.path] = value
    return named


def _in_mixed_precision(model: Any, step: Callable[..., Any], policy: Policy, state: Any, data: Any) -> Any:
    """Runs a step function of the model's class, whose state starts with the trainable and the other variables."""
    groups = list(map(_named, (model.trainable_variables, model.non_trainable_variables), state))

    def run(trainable: Any, others: Any, rest: Any, data: Any) -> Any:
        ordered = ([values[name] for name in group] for values, group in zip((trainable, others), groups))
        return step(model, (*ordered, *rest), data)

    return autocast(run, policy)(*groups, state[2:], data)


def _predict_step(model: Any, policy: Policy, state: Any, data: Any) -> Any:
    internal = dataclasses.replace(policy, output=None)
    outputs, others = _in_mixed_precision(model, type(model).predict_step, internal, state, data)
    return policy.cast_to_output(outputs), others


def _own_train_step(model: Any, policy: Policy, state: Any, data: Any) -> Any:
    """A subclass's step, undone if its results are not finite."""
    logs, new = _in_mixed_precision(model, type(model).train_step, policy, state, data)
    record, nothing = new_record(policy, None), without_loss([], policy)
    old, proposed = list(map(list, state[:3])), list(map(list, new[:3]))
    kept, _, _ = guarded_update(
        lambda *_: proposed, old, record, nothing, variables={}, opt_state=(), step=jnp.int32(0)
    )
    return logs, (kept[0], _with_streams(kept[1], new[1]), kept[2], *new[3:])


def _train_step(model: Any, policy: Policy, state: Any, data: Any, *, scale: LossScale | None) -> Any:
    """Keras's own step, with mpjax's gradients and guard."""
    trainable, others, slots, metrics = state
    params, variables = _named(model.trainable_variables, trainable), _named(model.non_trainable_variables, others)
    weight_names, other_names = list(params), list(variables)

    def objective(params: Any, variables: Any, batch: Any, rest: Any, _: Any) -> Any:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        given = [params[name] for name in weight_names], [variables[name] for name in other_names], rest
        _, (loss, y_pred, after, totals) = model.compute_loss_and_updates(
            *given, x, y, sample_weight, training=True, optimizer_variables=slots
        )
        # The metrics are computed in here because they need the masks, which Keras attaches to the traced values.
        y_pred = keras.tree.map_structure(_without_gradient, y_pred)
        report = model._update_metrics_variables(totals, jax.lax.stop_gradient(loss), x, y, y_pred, sample_weight)
        return loss, {name: new for name, new in zip(other_names, after) if new is not variables[name]}, report

    inner = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    record, positions = _record(model.optimizer, policy, scale, slots)
    result = batch_gradients(objective, _WHOLE_BATCH, record, params, variables, data, list(metrics), None)
    after = [result.changed.get(name, value) for name, value in variables.items()]
    start = len(slots) - len(inner.variables)

    def apply(before: Any, grads: Any) -> Any:
        factor = inner.loss_scale_factor or 1  # which the optimizer divides by
        weights, moments = inner.stateless_apply(before[2], [grads[name] * factor for name in weight_names], before[0])
        written = [result.changed.get(name, value) for name, value in zip(other_names, before[1])]
        return [list(weights), written, list(moments)]

    before = [list(trainable), list(others), list(slots[start:])]
    (trainable, others, moments), record, info = guarded_update(
        apply, before, record, result, variables=variables, opt_state=before[2], step=jnp.int32(0)
    )
    slots = [*slots[:start], *moments]
    for field, i in positions.items():
        slots[i] = getattr(record.loss_scale, field)

    # As in a `StepInfo`, a skip that no lower scale cures shows as a NaN loss.
    logs, metrics = result.aux
    total = _position(model._loss_tracker.total, model.metrics_variables)
    metrics[total] += 0 * info.loss
    logs = {name: value + 0 * info.loss if name == "loss" else value for name, value in logs.items()}
    return logs, (trainable, _with_streams(others, after), slots, metrics)


def _record(optimizer: Any, policy: Policy, scale: Any, slots: Sequence[Any]) -> tuple[Record, dict[str, int]]:
    """The step's record, and where among the optimizer's variables each changing field of its scale is."""
    if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return new_record(policy, None), {}
    fields = {"value": optimizer.dynamic_scale, "good_steps": optimizer.step_counter}
    positions = {field: _position(variable, optimizer.variables) for field, variable in fields.items()}
    settings = LossScale(optimizer.initial_scale, growth_interval=optimizer.dynamic_growth_steps or None)
    if scale is not None and int(scale.growth_interval) == optimizer.dynamic_growth_steps:
        settings = scale  # Keras has no place for its bounds.
    current = dataclasses.replace(settings, **{field: slots[i] for field, i in positions.items()})
    return new_record(policy, current), positions


def _position(variable: Any, variables: Sequence[Any]) -> int:
    return list(map(id, variables)).index(id(variable))


def _without_gradient(y: Any) -> Any:
    if y is None:
        return None
    stopped = jax.lax.stop_gradient(y)
    set_keras_mask(stopped, get_keras_mask(y))
    return stopped


def _with_streams(kept: Sequence[Any], proposed: Sequence[Any]) -> list[Any]:
    """The variables after a step. The states of seed generators advance even on a skip."""
    return [new if not is_floating(new) and new.dtype == jnp.uint32 else old for old, new in zip(kept, proposed)]
