"""Adds a policy to a Flax `TrainState`, and takes it away again."""

import dataclasses
import functools
import importlib
from typing import Any

import jax
import numpy as np
from flax import struct

from mpjax._base.dtypes import BF16, F32
from mpjax._base.policy import Policy, as_policy
from mpjax._training.direct import apply_gradients
from mpjax._training.inputs import check_optimizer
from mpjax._training.loss_scale import LossScale
from mpjax._training.record import Record, new_record, place_like
from mpjax._training.storage import store, widen_copies
from mpjax._training.weights import check_master_weights
from mpjax._transform.api.keras_state import is_layer
from mpjax._transform.api.nnx_state import is_nnx


def initialize[State](
    state: State, policy: Policy | str = "bf16", *, loss_scale: LossScale | float | None = None, model: Any = None
) -> State:
    """Returns `state` with the policy, the loss scale and the skip counters in one more field, `mpjax`.

    The result is an instance of a subclass of `type(state)`, so ordinary checkpoints hold the new field, and the
    optimizer's state carries on. A state that was initialized before keeps its counters, and its scale too unless the
    compute dtype changes. Its `apply_gradients` takes unscaled gradients, and is guarded as the train step is.

    Args:
        state: A `flax.training.train_state.TrainState`, of any subclass. An `mpjax.nnx.Optimizer` is changed in
            place, and so is a `keras.Model`, whose `fit`, `evaluate` and `predict` then run under the policy.
        policy: A `Policy`, or its name. With `param="bf16"`, the weights and the optimizer's moments are narrowed.
        loss_scale: A `LossScale`, or a number for a dynamic one to start from. By default `"f16"` gets `LossScale()`
            and other policies none.
        model: With an NNX optimizer, the module that it trains. Needed only to change the policy's `param`.

    Raises:
        CheckError: If the optimizer trains weights that are neither float32 nor the policy's `param` dtype.

    Example:
        >>> import jax.numpy as jnp, mpjax, optax
        >>> from flax.training.train_state import TrainState
        >>> state = TrainState.create(apply_fn=None, params={"w": jnp.ones(8)}, tx=optax.adam(1e-3))
        >>> state = mpjax.initialize(state, "f16")
        >>> isinstance(state, TrainState), float(state.mpjax.loss_scale.value)
        (True, 65536.0)
    """
    if is_layer(state):  # Keras is optional, and slow to import.
        importlib.import_module("mpjax._training.keras_model").initialize_model(state, as_policy(policy), loss_scale)
        return state
    if is_nnx(state) and hasattr(state, "_initialize"):
        state._initialize(model, as_policy(policy), loss_scale)
        return state
    _check_state("initialize", state)
    if model is not None:
        raise TypeError("initialize: model= goes with an mpjax.nnx.Optimizer, but got a TrainState. Leave it out.")
    if getattr(state, "tx", None) is not None:
        check_optimizer("initialize", state.tx)  # type: ignore[attr-defined]
    settled, previous = as_policy(policy), getattr(state, "mpjax", None)
    record = new_record(settled, loss_scale, previous)
    if previous is not None and previous.policy.param != settled.param:
        state = to_plain_state(state)
    fields = _fields(state)
    check_master_weights(fields["params"], fields.get("tx"), settled, also=F32)
    if settled.param == BF16:
        fields |= _stored(fields, BF16)
        fields |= _with_wide_copies(fields, fields["params"])
    # An array from the start, or the second step would be compiled anew.
    step = np.int32(fields["step"]) if isinstance(fields["step"], int) else fields["step"]
    fields["step"], fields["mpjax"] = place_like((step, record), step, fields["params"])
    return _build(_plain_class(type(state)), fields)


def to_plain_state[State](state: State) -> State:
    """Undoes `initialize`: returns the state in its own class, with float32 weights and moments.

    Example:
        >>> import jax.numpy as jnp, mpjax, optax
        >>> from flax.training.train_state import TrainState
        >>> state = TrainState.create(apply_fn=None, params={"w": jnp.ones(8)}, tx=optax.adam(1e-3))
        >>> plain = mpjax.to_plain_state(mpjax.initialize(state, mpjax.Policy(param="bf16")))
        >>> type(plain) is TrainState, plain.params["w"].dtype
        (True, dtype('float32'))
    """
    _check_state("to_plain_state", state)
    fields = _fields(state)
    record = fields.pop("mpjax", None)
    if record is not None and record.policy.param == BF16:
        fields |= _stored(fields, F32)
    return _plain_class(type(state))(**fields)


def _check_state(caller: str, state: Any) -> None:
    missing = [name for name in ("step", "params", "apply_gradients") if not hasattr(state, name)]
    if missing or isinstance(state, type) or not dataclasses.is_dataclass(state) or jax.tree_util.all_leaves([state]):
        raise TypeError(
            f"{caller} takes a Flax TrainState, but got a {type(state).__name__}. Make one with "
            "TrainState.create(apply_fn=model.apply, params=params, tx=tx), or use mpjax.nnx.Optimizer for NNX."
        )


def _fields(state: Any) -> dict[str, Any]:
    return {field.name: getattr(state, field.name) for field in dataclasses.fields(state) if field.init}


def _stored(fields: dict[str, Any], dtype: np.dtype) -> dict[str, Any]:
    stored = zip(("params", "opt_state"), store(fields["params"], fields.get("opt_state"), dtype))
    return {name: value for name, value in stored if name in fields}


def _plain_class(cls: type) -> Any:
    return vars(cls).get("_without_mpjax", cls)


def _build(plain: type, fields: dict[str, Any]) -> Any:
    return _subclass(plain)(**fields)


@functools.cache
def _subclass(plain: type) -> Any:
    """Cached, since JAX tells pytrees apart by their class and would otherwise compile for each state."""
    namespace = {
        "apply_gradients": apply_gradients,
        "__annotations__": {"mpjax": Any},
        "mpjax": dataclasses.field(default=None, kw_only=True),
        "_without_mpjax": plain,
        "__reduce__": lambda self: (_build, (plain, _fields(self))),  # pickle cannot find this class by name
    }
    cls: Any = struct.dataclass(type(plain)(plain.__name__, (plain,), namespace))  # type: ignore[misc]
    cls.replace = _replace
    return cls


def _replace(self: Any, **updates: Any) -> Any:
    """Returns the state with these fields replaced. Copies of weights stored in bfloat16 are kept in float32."""
    if isinstance(self.mpjax, Record) and self.mpjax.policy.param == BF16:
        updates |= _with_wide_copies(updates, self.params)
    return dataclasses.replace(self, **updates)


def _with_wide_copies(fields: dict[str, Any], params: Any) -> dict[str, Any]:
    return {name: widen_copies(params, x) for name, x in fields.items() if name not in ("params", "opt_state")}
