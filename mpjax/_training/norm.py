"""The gradients' global norm and their finiteness, from one read."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from mpjax._base.cast import chunks
from mpjax._base.internals import varying_axes
from mpjax._training.axes import ordered
from mpjax._transform.ir.graph import Atom, Graph, Step
from mpjax._transform.ops.define import define

_SHRINK = 2.0**-88  # Times this, every finite float32 has a square that can be summed.
_SMALL = 2**14  # Leaves of up to this many elements are joined, and share a kernel.
_OPERANDS = 40  # Into a wider join XLA does not fuse the unscaling.
_ROW = 2**12  # A row of this length takes XLA one kernel to sum; a whole leaf takes three.


def global_norm(grads: Sequence[jax.Array], apart: frozenset[Hashable]) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the norm, whether every element is finite, and whether the norm's square is.

    Args:
        grads: The leaves.
        apart: The `shard_map` axes that hold separate models. Leaves that are sharded along any other are summed.
    """
    groups: dict[frozenset[Hashable], list[jax.Array]] = {}
    for grad in lax.stop_gradient(grads):
        groups.setdefault(varying_axes(grad), []).append(jnp.abs(grad) if jnp.iscomplexobj(grad) else grad)
    sums = (lax.psum(_squares.bind(*leaves), ordered(axes - apart)) for axes, leaves in groups.items())
    plain, shrunk = sum(sums, jnp.zeros(2, jnp.float32))
    fits = jnp.isfinite(plain)
    return jnp.where(fits, jnp.sqrt(plain), jnp.sqrt(shrunk) / _SHRINK), jnp.isfinite(shrunk), fits


def sums_of_squares(graph: Graph, grads: Sequence[Atom]) -> set[Step]:
    """The steps of `graph` that give the squared global norm of `grads`, as in `optax.clip_by_global_norm`."""

    def is_zero(atom: Atom) -> bool:
        step = graph.producer(atom, "broadcast_in_dim", "square")  # such as the imaginary part of a real array
        return is_zero(step.invars[0]) if step else isinstance(atom, Literal) and bool(atom.val == 0)

    def squared(total: Atom) -> list[Atom | None]:
        """What `total` is the sum of squares of, with None for any other term."""
        pending, found = [total], list[Atom | None]()
        while pending:
            if is_zero(atom := pending.pop()):
                continue
            step = graph.producer(atom, "add", "copy", "reduce_sum")
            if step and len({x.aval.shape for x in step.invars}) == 1:
                pending += step.invars
            else:
                step = graph.producer(atom, "mul", "square")
                found.append(step.invars[0] if step and step.invars[0] is step.invars[-1] else None)
        return found

    roots = (step for step in graph.steps if step.primitive.name == "sqrt" and not step.outvars[0].aval.shape)
    totals = (step.invars[0] for step in roots if sorted(map(id, squared(step.invars[0]))) == sorted(map(id, grads)))
    return set(map(graph.producer, totals))


def _sum_squares(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    x = x.astype(jnp.float32)
    return jnp.square(x).sum(), jnp.square(x * _SHRINK).sum()


def _leaf_by_leaf(*leaves: jax.Array) -> jax.Array:
    """Moves no element between devices, whatever the leaves' shardings."""
    return _total([jax.jit(_sum_squares)(leaf) for leaf in leaves])


def _in_few_kernels(*leaves: jax.Array) -> jax.Array:
    """One kernel for each large leaf, and a handful for all the rest."""
    small = [leaf.astype(jnp.float32) for leaf in leaves if leaf.size <= _SMALL]
    sums = [_sum_squares(_join(part)) for part in chunks(small, _OPERANDS)]
    # XLA would otherwise sum a frozen weight's gradient of zeros while it compiles, which is very slow.
    shrink = lax.optimization_barrier(jnp.float32(_SHRINK))
    return _total(sums + [_by_rows(leaf, shrink) for leaf in leaves if leaf.size > _SMALL])


@jax.jit
def _by_rows(x: jax.Array, shrink: jax.Array) -> tuple[jax.Array, jax.Array]:
    row = math.gcd(x.size, _ROW)
    x = (x.reshape(-1, row) if row >= 256 else x.reshape(1, -1)).astype(jnp.float32)
    # One reduction of two operands. XLA does not always join two of one, and would then read the leaf twice.
    zeros = (np.float32(0), np.float32(0))
    return lax.reduce((jnp.square(x), jnp.square(x * shrink)), zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), (1,))


def _total(pairs: Sequence[tuple[jax.Array, jax.Array]]) -> jax.Array:
    # Without the barrier XLA tries to fuse every reduction with the others, in time quadratic in their number.
    return jnp.stack([_join(column).sum() for column in zip(*lax.optimization_barrier(pairs))])


def _join(arrays: Sequence[jax.Array]) -> jax.Array:
    # Without the barrier XLA turns a sum of the result back into a sum of each piece.
    return lax.optimization_barrier(jnp.concatenate([x.ravel() for x in arrays]))


def _result_type(first: Any, *_: Any) -> Any:
    return first.update(shape=(2,), dtype=jnp.float32, weak_type=False, sharding=first.sharding.update(spec=jax.P()))


# The sum of squares, and that of the shrunk squares. A primitive, because whether a program will be split among
# devices is known only when it is lowered.
_squares = define(
    "sum_of_squares",
    _leaf_by_leaf,
    _result_type,
    backend=lambda target, *_: None if target.partitioned else _in_few_kernels,
    batch=lambda leaves, dims: (jax.vmap(_leaf_by_leaf, tuple(dims))(*leaves), 0),
)
