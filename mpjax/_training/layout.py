"""Keeps a state's sharding through a step.

On automatic mesh axes XLA chooses the layout of a program's results, and may give a weight that of its gradient or its
moments. JAX cannot name an input's layout while tracing, but the partitioner can be told that two values share one.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from mpjax._base.internals import share_sharding
from mpjax._transform.ops.define import define


def keep_sharding(new: jax.Array, old: Any) -> jax.Array:
    """Returns `new`, laid out like `old`."""
    kind = jax.typeof(old)
    automatic = any(kind.sharding.mesh.shape[axis] > 1 for axis in kind.sharding.mesh.auto_axes)
    return _sharded_like.bind(new, old) if automatic and kind.shape and kind.shape == new.shape else new


def _lower(context: Any, new: Any, old: Any) -> Sequence[Any]:
    if jax.config.jax_use_shardy_partitioner:
        share_sharding(context, new, old)
    return [new]


_sharded_like: Any = define(
    "sharded_like",
    None,
    lambda new, _: new,
    jvp=lambda primals, tangents: (_sharded_like.bind(*primals), tangents[0]),
    batch=lambda args, dims: (args[0], dims[0]),
)
# Each use needs a group of its own, so JAX must not reuse the lowering.
mlir.register_lowering(_sharded_like, _lower, cacheable=False)
