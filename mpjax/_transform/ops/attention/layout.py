"""The layouts that all attention kernels share, and their products.

Queries and outputs are `[*batch, T, K, G, H]`, keys and values `[*batch, S, K, H]`, and anything like the scores
`[*batch, K, G, T, S]`, for `K` key heads of size `H`, each shared by `G` query heads. A mask may have size 1 on any
axis.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from mpjax._transform.ir.formula import vary_alike
from mpjax._transform.ir.subsets import put
from mpjax._transform.ops.product import rounded_einsum

# Scores that are multiplied by this weigh all keys alike. Only bfloat16 has the range for their gradients.
SHRINK = 2.0**-30


def floor(half: Any) -> float:
    """The bias that hides a key. cuDNN needs a finite one, and below -2**23 its exponentials are suspected of NaN."""
    return -6e4 if half == jnp.float16 else -(2.0**22)


def dropping(kept: Any, bias: Any, q: Any, k: Any) -> jax.Array:
    """A bias that also hides the keys whose weights dropout does not keep."""
    bias = jnp.where(kept, bias, floor(q.dtype))
    return jnp.broadcast_to(bias, (*bias.shape[:-2], q.shape[-4], k.shape[-3]))


def like_queries(x: Any) -> jax.Array:
    """From `[*batch, K, G, T, 1]` to `[*batch, T, K, G, 1]`."""
    return jnp.moveaxis(x, -2, -4)


def like_scores(x: Any) -> jax.Array:
    """The inverse of `like_queries`."""
    return jnp.moveaxis(x, -4, -2)


def like_keys(x: Any) -> jax.Array:
    """From `[*batch, K, 1, 1, S]` to `[*batch, S, K, 1]`."""
    return jnp.moveaxis(x[..., 0, :], -1, -3)


def scores_of(q: Any, k: Any, result: Any = jnp.float32) -> jax.Array:
    """Each query times each key, in the keys' type."""
    return rounded_einsum("...tkgh,...skh->...kgts", q, k, k.dtype, result)


def over_keys(weights: Any, v: Any, result: Any = jnp.float32) -> jax.Array:
    """For each query, the weighted sum of values or keys, in their type."""
    return rounded_einsum("...kgts,...skh->...tkgh", weights, v, v.dtype, result)


def over_queries(weights: Any, q: Any, result: Any = jnp.float32) -> jax.Array:
    """For each key, the weighted sum of queries or cotangents, in their type."""
    if weights.shape[-3] != q.shape[-2]:  # einsum would first sum the group's queries, in half
        return rounded_einsum("...kgts,...tkgh->...skgh", weights, q, q.dtype, jnp.float32).sum(-2).astype(result)
    return rounded_einsum("...kgts,...tkgh->...skh", weights, q, q.dtype, result)


def row_dots(a: Any, b: Any) -> jax.Array:
    """The float32 dot product of each query's vectors, laid out like the scores."""
    return like_scores((a.astype(jnp.float32) * b.astype(jnp.float32)).sum(-1, keepdims=True))


def summed_like(x: Any, mask: Any) -> jax.Array:
    """The gradient of `mask`, from that of the array to which it was broadcast."""
    return x.sum([i for i, dim in enumerate(mask.shape) if dim == 1], keepdims=True)


def padded(x: Any, axis: int, length: int, fill: Any = 0) -> jax.Array:
    """`x`, filled up to `length` along `axis`."""
    padding = put([(0, 0)] * x.ndim, [axis % x.ndim], [(0, length - x.shape[axis])])
    return x if x.shape[axis] == length else jnp.pad(x, padding, constant_values=fill)


def by_query_blocks(fun: Callable[..., Any], rows: int, queries: Any, masks: Any) -> Any:
    """Runs `fun(queries, masks)` on that many queries at a time, so that no more scores than theirs exist at once.

    It takes trees that are laid out like queries and like scores. It returns two more, and a tree to be summed over
    the blocks. The last block is filled up with zeros.
    """
    length = jax.tree.leaves(queries)[0].shape[-4]
    if length <= rows:
        return fun(queries, masks)
    count = -(-length // rows)
    rows = -(-length // count)

    def run(block: Any) -> Any:
        def part(axis: int, tree: Any) -> Any:
            def cut(x: Any) -> Any:
                return jax.lax.dynamic_slice_in_dim(padded(x, axis, count * rows), block * rows, rows, x.ndim + axis)

            return jax.tree.map(lambda x: x if x.shape[axis] == 1 else cut(x), tree)

        return fun(part(-4, queries), part(-2, masks))

    def step(totals: Any, block: Any) -> Any:
        *own, sums = run(block)
        return jax.tree.map(jnp.add, totals, sums), own

    def joined(axis: int, tree: Any) -> Any:
        def join(x: Any) -> Any:
            x = jax.lax.collapse(jnp.moveaxis(x, 0, axis - 1), x.ndim + axis - 1, x.ndim + axis + 1)
            return jax.lax.slice_in_dim(x, 0, length, axis=axis)

        return jax.tree.map(join, tree)

    like = jax.tree.leaves(queries)[0]
    zeros = jax.tree.map(lambda x: vary_alike(jnp.zeros(x.shape, x.dtype), like)[0], jax.eval_shape(run, 0)[2])
    totals, (per_query, per_score) = jax.lax.scan(step, zeros, jnp.arange(count))
    return joined(-4, per_query), joined(-2, per_score), totals
