"""Weights and optimizer state stored in bfloat16, and updated in float32.

Rounding to nearest drops every change below 2**-9 of a value: most late weight updates, and all of the decay of Adam's
second moment at b2=0.999. Stochastic rounding keeps them on average, and needs no extra state.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._base.dtypes import BF16, F32
from mpjax._base.paths import is_floating, path_name
from mpjax._trees.move import to


def store[T](params: T, opt_state: Any, dtype: np.dtype) -> tuple[T, Any]:
    """Moves the weights, and the optimizer's moments of them, between float32 and bfloat16."""
    source = F32 if dtype == BF16 else BF16
    shapes = {path_name(path): np.shape(leaf) for path, leaf in jax.tree.leaves_with_path(params)}

    def is_source(_: str, leaf: Any) -> bool:
        return jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True) == source

    def is_moment(path: str, leaf: Any) -> bool:
        # Hyperparameters, factored statistics and the gradient sum of optax.MultiSteps stay float32.
        parts = path.split("/")
        is_like_a_weight = any(shapes.get("/".join(parts[i:])) == leaf.shape for i in range(len(parts) + 1))
        return is_source(path, leaf) and is_like_a_weight and "acc_grads" not in parts

    return to(params, dtype, where=is_source), to(opt_state, dtype, where=is_moment)


def widen_copies[T](params: Any, tree: T) -> T:
    """`tree` with its bfloat16 copies of weights in float32. A moving average in bfloat16 soon stops moving."""
    if not any(is_floating(leaf) and leaf.dtype == BF16 for leaf in jax.tree.leaves(tree)):
        return tree
    shapes = set(map(np.shape, jax.tree.leaves(params)))  # not paths: the copy may be of any part, in any container
    return to(tree, F32, where=lambda _, leaf: leaf.dtype == BF16 and leaf.shape in shapes)


def widen[T](tree: T) -> T:
    """The float32 view of the bfloat16 leaves, inside a traced step."""
    return jax.tree.map(lambda x: x.astype(F32) if is_floating(x) and x.dtype == BF16 else x, tree)


def rounding_seed(step: Any) -> jax.Array:
    """The seed that all of a step's rounding shares."""
    return lax.optimization_barrier(_mix(jnp.asarray(step).astype(jnp.uint32)))  # or each kernel repeats the hash


@jax.jit
def round_stochastically(x: jax.Array, seed: jax.Array) -> jax.Array:
    """Rounds float32 to one of its two bfloat16 neighbours, so that the expected result is `x`.

    The noise is a hash of the seed and of each element's index and value. It is the same on every replica and after a
    restart, and unlike jax.random it is cheap enough to fuse into the optimizer's update. The value is what tells
    leaves apart: a number for each would keep XLA from compiling one kernel for all the leaves of a shape.
    """
    key = bits = lax.bitcast_convert_type(x, jnp.uint32)
    for axis in range(x.ndim):
        stride = np.uint32(math.prod(x.shape[axis + 1 :]) * 0x9E3779B9 % 2**32)
        key = key + lax.broadcasted_iota(jnp.uint32, x.shape, axis) * stride
    bits = (bits + (_mix(key ^ seed) >> 16)) >> 16
    rounded = lax.bitcast_convert_type(bits.astype(jnp.uint16), BF16)
    # Beyond the largest bfloat16 the noise would carry into inf, and a NaN into the sign.
    return jnp.where(jnp.abs(x) < float(jnp.finfo(BF16).max), rounded, x.astype(BF16))


def _mix(h: jax.Array) -> jax.Array:
    """MurmurHash3's 32-bit finalizer."""
    h = (h ^ (h >> 16)) * np.uint32(0x85EBCA6B)
    h = (h ^ (h >> 13)) * np.uint32(0xC2B2AE35)
    return h ^ (h >> 16)
