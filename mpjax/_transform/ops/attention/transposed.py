"""For each key, a sum over the queries under the attention's weights, from the forward kernel with the roles swapped.

Dropout needs such a sum, and a backward call would make it with five matmuls in the place of two.
"""

from typing import Any

import jax
import jax.numpy as jnp

from mpjax._transform.ops.attention import flash
from mpjax._transform.ops.attention.layout import like_keys, like_queries, padded
from mpjax._transform.ops.kernel import Arrays

# With fewer keys, preparing the operands takes longer than the three matmuls.
_MIN_KEYS = 512
# Heads are widened by this much, to carry each row's log-sum-exp in three parts. Every card takes heads up to 128.
_EXTRA, _MAX_HEAD_SIZE = 8, 128


def gains(config: flash.Config, q: Any, k: Any) -> bool:
    """Whether `over_queries` applies and is faster. float16 lacks the range for it."""
    queries, keys = q.shape[-4], k.shape[-3]
    fits = q.dtype == jnp.bfloat16 and q.shape[-1] + _EXTRA <= _MAX_HEAD_SIZE
    return fits and min(queries, keys) >= _MIN_KEYS and (queries == keys or not config.causal)


def over_queries(config: flash.Config, operands: Arrays, normaliser: Any, x: Any) -> jax.Array:
    """The float32 sum of `weight * x` for each key, where `x` is laid out like the queries."""
    q, k = operands["q"], operands["k"]
    heads, size, half = q.shape[-3:-1], q.shape[-1], q.dtype

    def in_order(x: Any, *axes: int) -> Any:
        """Read backwards, the queries that see a key come before it, as a causal kernel expects."""
        return jnp.flip(x, axes) if config.causal else x

    def as_keys(x: Any, fill: float = 0) -> jax.Array:
        x = padded(x.astype(half), -1, size + _EXTRA, fill)
        return in_order(x, -4).reshape(*x.shape[:-3], -1, size + _EXTRA)

    # A score then includes its row's normaliser, so that its exponential is the weight.
    rest, widened = like_queries(normaliser) / -config.scale, padded(q, -1, size + _EXTRA)
    for column in range(size, size + 3):
        part = jax.lax.reduce_precision(rest, 8, 7)
        rest, widened = (
            rest - part,
            jnp.where(flash.along(-1, size + _EXTRA, q.ndim) == column, part.astype(half), widened),
        )
    keys = as_keys(jnp.broadcast_to(k[..., None, :], (*k.shape[:-1], heads[1], size)), fill=1)
    if (bias := operands.get("bias")) is not None:
        if bias.shape[-4:-2] != (1, 1):
            bias = jnp.broadcast_to(bias, (*bias.shape[:-4], *heads, *bias.shape[-2:]))
        bias = in_order(bias, -2, -1).mT.reshape(*bias.shape[:-4], -1, 1, *bias.shape[:-3:-1])
    mean, total = flash.forward(config, keys[..., None, :], k=as_keys(widened), v=as_keys(x), bias=bias)
    sums = in_order(mean[..., :size].astype(jnp.float32) * like_queries(jnp.exp(total)), -4)
    sums = sums.reshape(*k.shape[:-1], -1, size).sum(-2)
    if "lengths" in operands:
        return jnp.where(like_keys(flash.along(-1, k.shape[-3], q.ndim) < operands["lengths"]), sums, 0)
    return sums
