"""Reads the arguments of `to`."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from mpjax._base.devices import Place, parse_device, sharding_of
from mpjax._base.dtypes import is_float_dtype, parse_dtype, parse_float
from mpjax._base.errors import Offender, refuse
from mpjax._base.flat import Flat
from mpjax._base.paths import is_array


def parse_targets(targets: Sequence[Any], dtype: Any, device: Any, like: Any) -> tuple[Any, Place | None, Any]:
    """Returns the dtype, the place and the matching tree that a call names, each None if it names none."""
    given = {"dtype": dtype, "device": device, "like": like}
    for target in targets:
        if target is None:
            continue
        kind = _kind(target)
        if given[kind] is not None:
            raise ValueError(f"to: got two {kind} targets, {target!r:.80} and {given[kind]!r:.80}. Pass one.")
        given[kind] = target
    dtype, device, like = given.values()
    if like is not None and (dtype is not None or device is not None):
        raise ValueError("to: like= sets both the dtype and the device. Pass it alone, or pass dtype= and device=.")
    if is_array(like):
        dtype, device, like = like.dtype, sharding_of(like), None
        if not is_float_dtype(dtype):
            raise ValueError(f"to: like= must be a floating array, but is {dtype}. To move only, pass its .sharding.")
    return None if dtype is None else _target_dtype(dtype), None if device is None else parse_device(device), like


def targets_like(
    flat: Flat, selected: Sequence[int], like: Any
) -> tuple[dict[np.dtype, Sequence[int]], dict[int, Place]]:
    """Returns the leaves to cast, by dtype, and each leaf's place, such that they match those of the tree `like`."""
    other = Flat(like)
    models = other.leaves
    if other.treedef != flat.treedef:  # the containers may differ, as a FrozenDict does from a dict
        by_path, ours = dict(zip(other.paths, other.leaves)), set(flat.paths)
        missing = [Offender(flat.paths[i], "size", "only in the tree", "in like too") for i in selected]
        extra = [Offender(other.paths[i], "size", "only in like", "in the tree too") for i in other.select(None)]
        refuse(
            "like= does not match the tree",
            [o for o in missing if o.path not in by_path] + [o for o in extra if o.path not in ours],
            "Pass one array, or a tree with the same paths.",
        )
        models = [by_path.get(path) for path in flat.paths]
    casts: dict[np.dtype, list[int]] = {}
    places, mismatched = {}, []
    for i in selected:
        model = models[i]
        if isinstance(model, jax.sharding.Sharding | jax.sharding.PartitionSpec | jax.Device):
            places[i] = parse_device(model)
        elif is_array(model):
            if (sharding := sharding_of(model)) is not None:
                places[i] = Place(sharding)
            if is_float_dtype(flat.dtypes[i]) and not is_float_dtype(model.dtype):
                mismatched.append(Offender(flat.paths[i], "dtype", f"{model.dtype} in like", "a floating dtype"))
            elif is_float_dtype(flat.dtypes[i]) and flat.dtypes[i] != model.dtype:
                casts.setdefault(model.dtype, []).append(i)
        elif not isinstance(model, int | float | None):  # a fresh train state counts its steps in a Python int
            mismatched.append(Offender(flat.paths[i], "dtype", f"{model!r:.40} in like", "an array or a sharding"))
    refuse("like= does not match the tree", mismatched, "Leave these out with where=.")
    return {_target_dtype(dtype): indices for dtype, indices in casts.items()}, places


def _kind(target: Any) -> str:
    if is_array(target):
        return "like"
    for kind, parse in (("dtype", parse_dtype), ("device", parse_device)):
        with contextlib.suppress(ValueError):
            parse(target)
            return kind
    if isinstance(target, jax.sharding.PartitionSpec):
        return "device"
    raise ValueError(
        f"to: {target!r:.80} is neither a dtype ('f32', 'bf16', 'f16') nor a device ('cpu', 'gpu', 'cuda:1', "
        "'pinned_host', a jax.Device, a Sharding). The tree comes first, and a tree to match goes in like=."
    )


def _target_dtype(x: Any) -> np.dtype:
    dtype = parse_float(x, "to: the target dtype")
    if dtype.itemsize > 4 and not jax.config.jax_enable_x64:
        raise ValueError(
            f"to: JAX would turn {dtype.name} into float32, since 64-bit types are off. "
            "Call jax.config.update('jax_enable_x64', True) first, or ask for 'f32'."
        )
    return dtype
