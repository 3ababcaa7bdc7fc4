"""Tells whether a whole tree is finite, in a program that compiles quickly."""

import cmath
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._base.cast import by_placement, chunks
from mpjax._base.devices import in_host_memory
from mpjax._base.flat import Flat

# Leaves of up to this many elements are joined and share a kernel. Larger ones are read where they lie.
_SMALL = 2**14
_OPERANDS = 256
_LEAVES_PER_PROGRAM = 2048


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
            flags += [_finite(*part) for part in chunks(group, _LEAVES_PER_PROGRAM)]
    if not on_host or not flags:
        return jnp.asarray(on_host)
    if len(flags) > 1 and not any(isinstance(flag, jax.core.Tracer) for flag in flags):
        flags = jax.device_put(flags, flags[0].sharding)  # the groups may be on different devices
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
    parts: list[jax.Array] = []
    small: dict[Any, list[jax.Array]] = {}
    for leaf in leaves:
        # The type tells that a leaf is on a mesh, but not whether the compiler will split it. Joining would gather it.
        mesh = jax.typeof(leaf).sharding.mesh
        if leaf.size > _SMALL or any(size > 1 and name not in mesh.manual_axes for name, size in mesh.shape.items()):
            parts.append(leaf)
        else:
            small.setdefault(leaf.dtype, []).append(lax.reshape(leaf, (leaf.size,)))
    parts += [lax.concatenate(part, 0) for group in small.values() for part in chunks(group, _OPERANDS)]
    flags = [_all(part) for part in parts]
    while len(flags) > 1:
        flags = [_conjunction(part) for part in chunks(flags, _OPERANDS)]
    return flags[0]


def _all(x: jax.Array) -> jax.Array:
    finite = jnp.isfinite(x) if jnp.iscomplexobj(x) else lax.is_finite(x)
    return lax.reduce_and(finite, range(x.ndim))


def _conjunction(flags: Sequence[jax.Array]) -> jax.Array:
    # Without the barrier XLA tries to fuse every reduction with the others, in time quadratic in their number.
    return lax.reduce_and(
        lax.concatenate([lax.reshape(flag, (1,)) for flag in lax.optimization_barrier(flags)], 0), (0,)
    )
