"""Casts many leaves at once, each staying where it is."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from mpjax._base.devices import first_device, in_host_memory, runs_eagerly
from mpjax._base.dtypes import is_float_dtype
from mpjax._base.flat import Flat, is_concrete_type

# One dispatch serves this many leaves. XLA's compile time grows faster than the program, so programs are capped.
_LEAVES_PER_PROGRAM = 2048


def cast_tree(tree: Any, dtype: np.dtype) -> Any:
    """Casts the real floating leaves of `tree`, without narrowing an optimizer state or a loss scale in it."""
    flat = Flat(tree)
    flat.refuse_raw_bytes(range(len(flat.leaves)))
    indices = to_cast(flat, None, dtype, flat.guarded())
    return flat.rebuild(cast_leaves(flat.leaves, indices, dtype)) if indices else tree


def to_cast(flat: Flat, selected: Sequence[int] | None, dtype: np.dtype, guarded: Collection[int]) -> Sequence[int]:
    """Returns the indices among `selected` (None for all) of the floating leaves that are not yet in `dtype`."""
    dtypes = flat.dtypes
    present = set(dtypes)
    wrong = {d for d in present if d is not None and is_float_dtype(d) and d != dtype}
    if not wrong:
        return ()
    indices: Sequence[int] = range(len(dtypes)) if selected is None else selected
    if len(wrong) < len(present):
        indices = [i for i in indices if dtypes[i] in wrong]
    return [i for i in indices if i not in guarded or dtypes[i].itemsize < dtype.itemsize] if guarded else indices


def cast_leaves(leaves: Sequence[Any], indices: Sequence[int], dtype: np.dtype) -> list[Any]:
    """Returns `leaves` with those at `indices` cast. An object that occurs twice is cast once."""
    whole = len(indices) == len(leaves)
    sources = leaves if whole else [leaves[i] for i in indices]
    if len(set(map(id, sources))) == len(sources):
        results = _cast_distinct(sources, dtype)
    else:
        distinct = dict(zip(map(id, sources), sources))
        by_id = dict(zip(distinct, _cast_distinct(list(distinct.values()), dtype)))
        results = [by_id[id(leaf)] for leaf in sources]
    return results if whole else replaced(leaves, indices, results)


def replaced(leaves: Sequence[Any], indices: Sequence[int], values: Sequence[Any]) -> list[Any]:
    """Returns a copy of `leaves` with `values` at `indices`."""
    result = list(leaves)
    for i, value in zip(indices, values):
        result[i] = value
    return result


def by_placement(leaves: Sequence[Any]) -> list[tuple[Any, Sequence[int]]]:
    """Groups indices of leaves that one program can take without moving or committing any of them.

    Returns:
        Pairs of a sharding and indices. The sharding is None for leaves that are not concrete JAX arrays.
    """
    if len(leaves) > 0 and all(map(is_concrete_type, set(map(type, leaves)))):
        shardings, committed = [leaf.sharding for leaf in leaves], {leaf.committed for leaf in leaves}
        if len(committed) == 1 and shardings.count(shardings[0]) == len(leaves):
            return [(shardings[0], range(len(leaves)))]
    groups: dict[tuple[Any, bool], list[int]] = {}
    for i, leaf in enumerate(leaves):
        key = (leaf.sharding, leaf.committed) if is_concrete_type(type(leaf)) else (None, False)
        groups.setdefault(key, []).append(i)
    return [(sharding, indices) for (sharding, _), indices in groups.items()]


@contextlib.contextmanager
def where_it_is(leaf: jax.Array) -> Iterator[None]:
    """Runs eager operations on the devices of `leaf`, whatever the default device and the current mesh are."""
    with contextlib.ExitStack() as stack:
        if not jax.sharding.get_abstract_mesh().empty and runs_eagerly():
            stack.enter_context(jax.set_mesh(None))
        if not leaf.committed:
            stack.enter_context(jax.default_device(first_device(leaf.sharding)))
        yield


def chunks(items: Sequence[Any], size: int) -> Iterator[Sequence[Any]]:
    """Yields consecutive parts of at most `size` items."""
    return (items[start : start + size] for start in range(0, len(items), size))


def programs(leaves: Sequence[Any]) -> list[Sequence[int]]:
    """Deals the indices of `leaves` to calls of bounded size, most of which have one signature and so compile once."""
    calls = -(-len(leaves) // _LEAVES_PER_PROGRAM)
    if calls == 1:
        return [range(len(leaves))]
    by_type: dict[Any, list[int]] = {}
    for i, leaf in enumerate(leaves):
        by_type.setdefault((leaf.shape, leaf.dtype), []).append(i)
    even = [i for indices in by_type.values() for i in indices[len(indices) % calls :]]
    rest = [i for indices in by_type.values() for i in indices[: len(indices) % calls]]
    return [*(even[call::calls] for call in range(calls) if even), *chunks(rest, _LEAVES_PER_PROGRAM)]


def _cast_distinct(leaves: Sequence[Any], dtype: np.dtype) -> list[Any]:
    results = list(leaves)
    for sharding, indices in by_placement(leaves):
        if len(indices) == len(leaves):
            return _cast_group(leaves, sharding, dtype)
        for i, result in zip(indices, _cast_group([leaves[i] for i in indices], sharding, dtype)):
            results[i] = result
    return results


def _cast_group(leaves: Sequence[Any], sharding: Any, dtype: np.dtype) -> list[Any]:
    if sharding is None:
        return [_cast_one(leaf, dtype) for leaf in leaves]
    with where_it_is(leaves[0]):
        if in_host_memory(sharding):  # one at a time, since an offloaded tree may not fit its device
            on_device = sharding.with_memory_kind("device")
            return [jax.device_put(jax.device_put(leaf, on_device).astype(dtype), sharding) for leaf in leaves]
        if len(leaves) <= _LEAVES_PER_PROGRAM:
            results = _convert(dtype)(*leaves)
        else:
            parts = programs(leaves)
            cast = [x for part in parts for x in _convert(dtype)(*(leaves[i] for i in part))]
            results = replaced(leaves, [i for part in parts for i in part], cast)
        if len(sharding.device_set) == 1:
            return results
        return [x if x.size else jax.device_put(x, sharding) for x in results]  # XLA replicates empty arrays


def _cast_one(leaf: Any, dtype: np.dtype) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.update(dtype=dtype, weak_type=False)
    if isinstance(leaf, np.ndarray | np.generic):
        with np.errstate(over="ignore"):  # inf, as for a JAX array
            return leaf.astype(dtype)
    return lax.convert_element_type(leaf, dtype)


@functools.cache
def _convert(dtype: np.dtype) -> Any:
    def cast(*leaves: jax.Array) -> list[jax.Array]:
        return [lax.convert_element_type(leaf, dtype) for leaf in leaves]

    return jax.jit(cast, inline=True)
