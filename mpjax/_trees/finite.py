"""Tells whether a whole tree is finite, in a program that compiles quickly."""

import cmath
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._base.cast import by_placement, chunks, programs, where_it_is
from mpjax._base.devices import in_host_memory
from mpjax._base.flat import Flat

# Leaves of up to this many elements are joined and share a kernel. Larger ones are read where they lie.
_SMALL = 2**14
_MANY = 256
_FLAGS = 64


def all_finite(tree: Any) -> jax.Array:
    """Returns a boolean scalar: whether no floating or complex leaf of `tree` holds an infinity or a NaN.

    Large leaves are not copied and sharded leaves are not gathered. Inside `shard_map` or `pmap` the answer is that
    of the local shard.

    Example:
        >>> import jax.numpy as jnp, mpjax
        >>> bool(mpjax.all_finite({"w": jnp.array([1.0, jnp.inf]), "step": 3}))
        False
    """
    flat = Flat(tree)
    flat.require_pytree("all_finite")
    flat.refuse_raw_bytes(range(len(flat.leaves)))
    present = set(flat.dtypes)
    inexact = set(filter(_is_inexact, present))
    leaves = flat.leaves
    on_host = True
    if len(inexact) < len(present):
        on_host = all(cmath.isfinite(leaf) for leaf in leaves if isinstance(leaf, float | complex))
        leaves = [leaf for leaf, dtype in zip(leaves, flat.dtypes) if dtype in inexact]

    flags = []
    for sharding, indices in by_placement(leaves):
        group = leaves if len(indices) == len(leaves) else [leaves[i] for i in indices]
        if sharding is None:
            # NumPy leaves are read on the host: no transfer, and no float64 value overflows on the way.
            on_host &= all(_finite_on_host(leaf) for leaf in group if not isinstance(leaf, jax.core.Tracer))
            if tracers := [leaf for leaf in group if isinstance(leaf, jax.core.Tracer)]:
                flags.append(_finite(*tracers))
        elif in_host_memory(sharding):
            flags += [_finite(jax.device_put(leaf, sharding.with_memory_kind("device"))) for leaf in group]
        else:
            with where_it_is(group[0]):
                flags += [_finite(*(group[i] for i in part)) for part in programs(group)]
    if not on_host or not flags:
        return jnp.asarray(on_host)
    if len(flags) == 1 or any(isinstance(flag, jax.core.Tracer) for flag in flags):
        return functools.reduce(jnp.logical_and, flags)
    widest = max(flags, key=lambda flag: (len(flag.sharding.device_set), flag.committed))
    if any(flag.committed and flag.sharding != widest.sharding for flag in flags):
        flags = jax.device_put(flags, widest.sharding)
    with where_it_is(widest):
        return functools.reduce(jnp.logical_and, flags)


@functools.cache
def _is_inexact(dtype: Any) -> bool:
    return dtype is not None and bool(jnp.issubdtype(dtype, jnp.inexact))


def _finite_on_host(leaf: Any) -> bool:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise TypeError("all_finite needs values, and a ShapeDtypeStruct has none. Call it under jax.eval_shape.")
    return bool(np.isfinite(leaf).all())


@jax.jit
def _finite(*leaves: jax.Array) -> jax.Array:
    joined = {i for i, leaf in enumerate(leaves) if leaf.size <= _SMALL and not _on_mesh(leaf)}
    # The types do not show `in_shardings`, so with several devices only the compile time of many leaves justifies it.
    if jax.device_count() > 1 and len(joined) <= _MANY:
        joined = set()
    by_dtype: dict[Any, list[jax.Array]] = {}
    for leaf in (leaves[i] for i in sorted(joined)):
        by_dtype.setdefault(leaf.dtype, []).append(lax.reshape(leaf, (leaf.size,)))
    parts = [leaf for i, leaf in enumerate(leaves) if i not in joined]
    parts += [lax.concatenate(part, 0) for group in by_dtype.values() for part in chunks(group, _MANY)]
    flags = [_all(part) for part in parts]
    while len(flags) > 1:
        flags = [_conjunction(part) for part in chunks(flags, _FLAGS)]
    return flags[0]


def _on_mesh(leaf: jax.Array) -> bool:
    """Tells whether the compiler may split this leaf among devices, in which case joining it would gather it."""
    sharding = jax.typeof(leaf).sharding
    return any(sharding.spec) or any(sharding.mesh.shape[name] > 1 for name in sharding.mesh.auto_axes)


def _all(x: jax.Array) -> jax.Array:
    axes = range(x.ndim)
    if x.dtype == jnp.float32 and jax.default_backend() == "cpu":
        # XLA's CPU backend would store a mask of the leaf's shape, but fuses this sum, which is either 0 or NaN.
        return lax.is_finite(lax.reduce_sum(lax.sub(x, x), axes))
    return lax.reduce_and(jnp.isfinite(x) if jnp.iscomplexobj(x) else lax.is_finite(x), axes)


def _conjunction(flags: Sequence[jax.Array]) -> jax.Array:
    # Without the barrier XLA tries to fuse every reduction with the others, in time quadratic in their number.
    flags = lax.optimization_barrier(flags)
    return lax.reduce_and(lax.concatenate([lax.reshape(flag, (1,)) for flag in flags], 0), (0,))
