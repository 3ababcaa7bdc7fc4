"""What mpjax adds to a training state. Its leaves are a stored format: every later release must read them."""

import dataclasses
import functools
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

from mpjax._base.dtypes import F16, short_name
from mpjax._base.policy import Policy
from mpjax._training.loss_scale import LossScale
from mpjax._transform.api.nnx_state import is_nnx

FORMAT_VERSION = 1
_DTYPE_CODES = ("f32", "bf16", "f16", "fp8")  # Stored by position: append only.


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True)
class Record:
    """The policy, the loss scale and the skip counters of a run.

    Orbax restores a checkpoint of another policy without a word if the trees agree, and a traced step cannot see the
    mark's value. So flattening reads the mark, and puts one that is not the policy's into the tree's
    structure. That retraces any step that it is passed to, and `check` then raises.

    Attributes:
        policy: Static, and so not saved.
        mark: The format version and the policy as one uint32, which is saved. From the top: 8 bits of version, 4 of
            compute dtype, 4 of parameter dtype, and 16 of a checksum of `keep`. Each leaf costs host time on every
            step, so the two share one.
        loss_scale: `None` if the run needs none.
        skipped: Steps skipped so far.
        skipped_in_a_row: Steps skipped since the last one that was applied.
    """

    policy: Policy
    mark: Any
    loss_scale: LossScale | None
    skipped: Any
    skipped_in_a_row: Any

    replace = dataclasses.replace

    def check(self) -> None:
        """Raises if the record comes from a checkpoint of another policy or a later format."""
        if (mark := self._foreign_mark()) is not None:
            _check_mark(mark, self.policy)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], "_Structure"]:
        children, structure = self.tree_flatten()
        return list(zip(map(jax.tree_util.GetAttrKey, _LEAVES), children)), structure

    def tree_flatten(self) -> tuple[list[Any], "_Structure"]:
        structure = _Structure(self.policy, self._foreign_mark())
        return [getattr(self, name) for name in _LEAVES], structure

    @classmethod
    def tree_unflatten(cls, structure: "_Structure", children: Any) -> "Record":
        record = object.__new__(cls)
        vars(record).update(zip(_LEAVES, children), policy=structure.policy, _flattened_with=structure.foreign_mark)
        return record

    def _foreign_mark(self) -> int | None:
        mark = self.mark.get_raw_value() if is_nnx(self.mark) else self.mark
        if isinstance(mark, jax.core.Tracer):
            return vars(self).get("_flattened_with")
        if not isinstance(mark, jax.Array | np.ndarray | np.generic) or mark.dtype != np.uint32:
            return None
        # A restored mark is ready. One that a running step has yet to write is not, and must not be waited for.
        if isinstance(mark, jax.Array) and (mark.is_deleted() or not mark.is_ready()):  # type: ignore[attr-defined]
            return None
        stored = _stored_mark(mark)
        return stored if stored >> 24 and stored != policy_mark(self.policy) else None


_LEAVES = ("mark", "loss_scale", "skipped", "skipped_in_a_row")


@dataclasses.dataclass(frozen=True)
class _Structure:
    """The static part of a `Record`."""

    policy: Policy
    foreign_mark: int | None

    def __repr__(self) -> str:
        return f"{self.policy!r}{'' if self.foreign_mark is None else ', restored from a checkpoint of another policy'}"


@functools.cache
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
    local = mark.addressable_data(0) if isinstance(mark, jax.Array) and not mark.is_fully_replicated else mark
    with jax.transfer_guard_device_to_host("allow"):
        return int(np.asarray(local).flat[0])


def _check_version(mark: int) -> None:
    if mark >> 24 > FORMAT_VERSION:
        raise ValueError(
            f"The checkpoint has mpjax format {mark >> 24}, but this release reads up to {FORMAT_VERSION}. "
            "Upgrade mpjax."
        )


def _leaves(record: Record) -> dict[str, Any]:
    return {name: getattr(record, name) for name in _LEAVES}


def _check_mark(stored: int, policy: Policy) -> None:
    expected = int(policy_mark(policy))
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
    _check_mark(_stored_mark(stored["mark"]), template.policy)
    if (stored["loss_scale"] is None) != (template.loss_scale is None):
        # A scale is optional outside float16, and the checkpoint decides.
        template = Record(template.policy, 0, None if stored["loss_scale"] is None else LossScale(), 0, 0)
    return Record(template.policy, **serialization.from_state_dict(_leaves(template), stored))


serialization.register_serialization_state(
    Record, lambda record: serialization.to_state_dict(_leaves(record)), _restore, override=True
)
