"""The output and the gradients of rows in which every key is masked.

Float32 rounds such a row's scores away beside the mask, so it averages the values of its least masked keys, which are
marked in `ties`. JAX still differentiates through a mask that was added, but not one that replaced the scores: `gate`
marks the first kind. Without `ties`, all keys count alike.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from mpjax._transform.ops.attention import flash
from mpjax._transform.ops.attention.layout import (
    SHRINK,
    by_query_blocks,
    dropping,
    like_queries,
    over_keys,
    over_queries,
    row_dots,
    scores_of,
    summed_like,
)
from mpjax._transform.ops.kernel import Arrays
from mpjax._transform.ops.product import rounded_einsum

_MAX_SCORES = 2**28  # that exist at once


def output(operands: Arrays) -> jax.Array:
    """The output that each row would have if it were fully masked."""
    v = operands["v"]
    if "ties" not in operands and "kept" not in operands:
        return v.mean(-3, jnp.float32, keepdims=True)[..., None, :]
    return over_keys(_weights(operands, v.shape[-3]) * operands.get("kept", True), v, v.dtype)


def _weights(masks: Arrays, keys: int) -> Any:
    return (
        masks["ties"] / jnp.maximum(masks["ties"].sum(-1, jnp.float32, keepdims=True), 1)
        if "ties" in masks
        else 1 / keys
    )


def gradients(operands: Arrays, out: Any, pull: Any, scale: float, gated: bool, of_bias: bool) -> Arrays:
    """What the rows marked in `masked` add to the gradients: to that of `v` alone, unless they are `gated`."""
    q, k, v = (operands[name] for name in "qkv")
    keys, pull = k.shape[-3], jnp.where(like_queries(operands["masked"]), pull, 0)
    masks = {name: operands[name] for name in ("ties", "gate", "kept") if name in operands}
    if not masks and not of_bias:
        dv = pull.sum((-4, -2), jnp.float32)[..., None, :, :] / keys
        return {"v": dv} | (_in_closed_form(q, k, v, pull, scale) if gated else {})
    if masks.keys() == {"kept"} and gated and not of_bias and q.dtype == jnp.bfloat16:
        return _under_dropout(operands, out, pull, scale)

    def block(rows: Any, masks: Arrays) -> Any:
        q, out, pull = rows
        weights, kept = _weights(masks, keys), masks.get("kept", True)
        dropped = jnp.asarray(weights * kept, jnp.float32)
        shape = jnp.broadcast_shapes(dropped.shape, (*[1] * (q.ndim - 2), q.shape[-4], keys))
        dropped = jnp.broadcast_to(dropped, shape)
        sums = {"v": over_queries(dropped, pull)}
        if not gated and not of_bias:
            return {}, {}, sums
        dscores = dropped * scores_of(pull, v, v.dtype).astype(jnp.float32) - weights * row_dots(pull, out)
        dbias = {"bias": summed_like(dscores, masks["bias"])} if of_bias else {}
        dscores = jnp.where(masks.get("gate", gated), dscores * scale, 0).astype(v.dtype)
        return {"q": over_keys(dscores, k, v.dtype)}, dbias, sums | {"k": over_queries(dscores, q)}

    rows = max(_MAX_SCORES * q.shape[-4] * q.shape[-1] // (q.size * keys), 128) if gated or of_bias else q.shape[-4]
    masks |= {"bias": operands["bias"]} if of_bias else {}
    per_query, per_score, sums = by_query_blocks(block, rows, (q, out, pull), masks)
    return per_query | per_score | sums


def _under_dropout(operands: Arrays, out: Any, pull: Any, scale: float) -> Arrays:
    """One more call of the kernel, on scores too small to count. It stops at each example's last masked row.

    It gives the kept keys' term of `(kept * pull @ value - pull @ out) / keys`. The other is alike for all keys.
    """
    (q, k, v), masked = (operands[name] for name in "qkv"), operands["masked"]
    queries, keys = q.shape[-4], k.shape[-3]
    last = jnp.where(masked, flash.along(-2, queries, q.ndim), 0).max((-4, -3, -2), keepdims=True)
    found = flash.backward(
        flash.Config(scale * SHRINK),
        q,
        k=k,
        v=v,
        bias=dropping(operands["kept"], jnp.float32(0), q, k),
        lengths=jnp.full_like(last, keys),
        queries=last + 1,
        out=jnp.zeros_like(out),
        pull=pull,
        normaliser=jnp.full_like(row_dots(pull, out), math.log(keys)),
    )
    dq, dk = (found[name].astype(jnp.float32) / SHRINK for name in "qk")
    mean = like_queries(row_dots(pull, out)) * (scale / keys)
    return {
        "q": jnp.where(like_queries(masked), dq, 0) - mean * k.sum(-3, jnp.float32, keepdims=True)[..., None, :],
        "k": dk - (mean * q.astype(jnp.float32)).sum((-4, -2))[..., None, :, :],
        "v": found["v"],
    }


def _in_closed_form(q: Any, k: Any, v: Any, pull: Any, scale: float) -> Arrays:
    """With equal weights, the sums over keys and over rows each leave one small matrix for each head."""

    def product(subscripts: str, a: Any, b: Any, result: Any = jnp.float32) -> jax.Array:
        return rounded_einsum(subscripts, a, b, v.dtype, result)

    keys = k.shape[-3]
    mean_v, mean_k = (x.mean(-3, jnp.float32) for x in (v, k))
    covariance = product("...skh,...skd->...khd", v, k) / keys - mean_v[..., None] * mean_k[..., None, :]
    pulled = product("...tkgh,...tkgd->...khd", pull, q) * (scale / keys)
    return {
        "q": product("...tkgh,...khd->...tkgd", pull, covariance * scale, v.dtype),
        "k": product("...skh,...khd->...skd", v, pulled, v.dtype).astype(jnp.float32)
        - (mean_v[..., None] * pulled).sum(-2)[..., None, :, :],
    }
