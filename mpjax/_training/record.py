"""What mpjax adds to a training state. Its leaves are a stored format: every later release must read them."""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization, struct

from mpjax._base.dtypes import F16, short_name
from mpjax._base.policy import Policy
from mpjax._training.loss_scale import LossScale

FORMAT_VERSION = 1
_DTYPE_CODES = ("f32", "bf16", "f16", "fp8")  # Stored by position: append only.


@struct.dataclass
class Record:
    """The policy, the loss scale and the skip counters of a run.

    Attributes:
        policy: Static, and so not saved.
        mark: The format version and the policy as one uint32, which is saved. From the top: 8 bits of version, 4 of
            compute dtype, 4 of parameter dtype, and 16 of a checksum of `keep`. Each leaf costs host time on every
            step, so the two share one.
        loss_scale: `None` if the run needs none.
        skipped: Steps skipped so far.
        skipped_in_a_row: Steps skipped since the last one that was applied.
    """

    policy: Policy = struct.field(pytree_node=False)
    mark: Any
    loss_scale: LossScale | None
    skipped: Any
    skipped_in_a_row: Any


def policy_mark(policy: Policy) -> np.uint32:
    """The `Record.mark` that this release writes for `policy`."""
    compute, param = (_DTYPE_CODES.index(short_name(dtype)) for dtype in (policy.compute, policy.param))
    keep = zlib.crc32("\0".join(sorted(set(policy.keep))).encode()) & 0xFFFF
    return np.uint32(FORMAT_VERSION << 24 | compute << 20 | param << 16 | keep)


def new_record(policy: Policy, loss_scale: Any, previous: Record | None = None) -> Record:
    """A record for `policy`, which carries on the counters of `previous`, and its scale where that still applies."""
    scale = _as_loss_scale(loss_scale)
    if previous is not None:
        if not isinstance(previous.mark, jax.core.Tracer | jax.ShapeDtypeStruct):
            _check_version(_stored_mark(previous.mark))
        if scale is None and previous.policy.compute == policy.compute:
            scale = previous.loss_scale
    if scale is None and policy.compute == F16:
        scale = LossScale()
    counters = (np.int32(0), np.int32(0)) if previous is None else (previous.skipped, previous.skipped_in_a_row)
    return Record(policy, policy_mark(policy), scale, *counters)


def place_like(tree: Any, step: Any, params: Any) -> Any:
    """Copies the scalars of `tree` to where a step counter belongs: replicated wherever `params` live.

    Copies, because donating one state must not delete a scale that the caller or another state still holds.
    """
    shape = np.shape(step)  # One counter per device, if the state was replicated for pmap.
    homes = [step] if shape else jax.tree.leaves(params)
    sharding = next((x.sharding for x in homes if _is_placed(x)), None)
    if isinstance(sharding, jax.NamedSharding) and not shape:
        sharding = jax.NamedSharding(sharding.mesh, jax.P())
    elif sharding is not None:
        sharding = sharding.with_memory_kind("device")

    def place(x: Any) -> Any:
        if isinstance(step, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct(shape, x.dtype, sharding=sharding)
        return jax.device_put(jnp.array(jnp.broadcast_to(x, shape)), sharding)

    return jax.tree.map(place, tree)


def _is_placed(x: Any) -> bool:
    if isinstance(x, jax.ShapeDtypeStruct):
        return x.sharding is not None
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.committed


def _as_loss_scale(loss_scale: Any) -> LossScale | None:
    if loss_scale is None or isinstance(loss_scale, LossScale):
        return loss_scale
    if isinstance(loss_scale, str | bool) or not (np.isscalar(loss_scale) or hasattr(loss_scale, "shape")):
        raise ValueError(
            f"loss_scale must be an mpjax.LossScale or a number to start from, but got {loss_scale!r:.80}. "
            "Leave it out for a dynamic scale; LossScale(128, growth_interval=None) is a static one."
        )
    return LossScale(loss_scale)


def _stored_mark(mark: Any) -> int:
    return int(np.ravel(jax.device_get(mark.addressable_data(0)) if isinstance(mark, jax.Array) else mark)[0])


def _check_version(mark: int) -> None:
    if mark >> 24 > FORMAT_VERSION:
        raise ValueError(
            f"The checkpoint has mpjax format {mark >> 24}, but this release reads up to {FORMAT_VERSION}. "
            "Upgrade mpjax."
        )


def _leaves(record: Record) -> dict[str, Any]:
    return {name: value for name, value in vars(record).items() if name != "policy"}


def check_mark(mark: Any, policy: Policy) -> None:
    """Raises if `mark`, unless it is abstract, comes from a checkpoint of another policy or a later format."""
    if isinstance(mark, jax.core.Tracer | jax.ShapeDtypeStruct):
        return
    stored, expected = _stored_mark(mark), int(policy_mark(policy))
    _check_version(stored)
    if stored != expected:
        compute, param = _DTYPE_CODES[stored >> 20 & 0xF], _DTYPE_CODES[stored >> 16 & 0xF]
        keep = " and other keep= patterns" if (stored ^ expected) & 0xFFFF else ""
        raise ValueError(
            f"The checkpoint was written under Policy({compute!r}, param={param!r}){keep}, but is being restored into "
            f"a state with {policy!r}. Restore it under its own policy. Then mpjax.initialize(state, new_policy) "
            "switches, or in NNX, mpjax.initialize(optimizer, new_policy, model=model)."
        )


def _restore(template: Record, stored: dict[str, Any]) -> Record:
    check_mark(stored["mark"], template.policy)
    if (stored["loss_scale"] is None) != (template.loss_scale is None):
        # A scale is optional outside float16, and the checkpoint decides.
        template = Record(template.policy, 0, None if stored["loss_scale"] is None else LossScale(), 0, 0)
    return Record(template.policy, **serialization.from_state_dict(_leaves(template), stored))


serialization.register_serialization_state(
    Record, lambda record: serialization.to_state_dict(_leaves(record)), _restore, override=True
)
