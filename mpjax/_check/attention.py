"""Float32 attention layers, with masks and biases in the spellings that models use."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from mpjax._check.programs import Program, normal

# From queries, keys, values, the rows' lengths and the layer's weights.
Attend = Callable[..., jax.Array]
LOWEST = float(np.finfo(np.float32).min)


def attention(mask: Callable[..., Any] | None = None, bias: Callable[..., Any] | None = None) -> Attend:
    """Hand-written attention. `mask(rows, columns, lengths)` and `bias(the same, weights)` broadcast to the scores."""

    def attend(q: Any, k: Any, v: Any, lengths: Any, weights: Any) -> jax.Array:
        where = jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1]), lengths[:, None, None, None]
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
        if bias:
            scores += bias(*where, weights)
        if mask:
            scores = jnp.where(mask(*where), scores, -1e9)
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)

    return attend


causal = attention(lambda i, j, _: j <= i)


def _flax(q: Any, k: Any, v: Any, lengths: Any, _: Any, **options: Any) -> jax.Array:
    real = jnp.arange(q.shape[1]) < lengths[:, None]
    mask = nn.combine_masks(nn.make_causal_mask(real), nn.make_attention_mask(real, real))
    return nn.dot_product_attention(q, k, v, mask=mask, **options)


def _dropout(q: Any, k: Any, v: Any, lengths: Any, _: Any) -> jax.Array:
    """Flax shares one dropout mask among rows and heads."""
    key, mask = jax.random.key(lengths[-1]), nn.make_causal_mask(q[:1, :, 0, 0])
    return nn.dot_product_attention(q, k, v, mask=mask, dropout_rng=key, dropout_rate=0.1)


def _dropout_by_head(q: Any, k: Any, v: Any, lengths: Any, _: Any) -> jax.Array:
    key = jax.random.key(lengths[-1])
    return nn.dot_product_attention(q, k, v, dropout_rng=key, dropout_rate=0.1, broadcast_dropout=False)


def _dropout_added(q: Any, k: Any, v: Any, lengths: Any, _: Any) -> jax.Array:
    """Hugging Face's GPT-2 adds its mask, so the rows that left padding hides fully still have a gradient."""
    real = jnp.arange(q.shape[1]) >= q.shape[1] - lengths[:, None, None, None]
    bias = jnp.where(real & (nn.make_causal_mask(q[:1, :, 0, 0]) > 0), 0, LOWEST)
    return nn.dot_product_attention(q, k, v, bias=bias, dropout_rng=jax.random.key(lengths[-1]), dropout_rate=0.1)


def _offset(q: Any, k: Any, v: Any, *rest: Any) -> jax.Array:
    """Softmax cancels what all keys share, and its gradient what all values share. Rounding must not undo that."""
    return causal(q, k + 3, v + 3, *rest)


ATTENTION: dict[str, Attend] = {
    "unmasked": attention(),
    "causal": causal,
    "windowed": attention(lambda i, j, _: (j <= i) & (i - j < 32)),
    "padded": attention(lambda i, j, n: j < n),
    "padded_additively": attention(bias=lambda i, j, n, _: (1.0 - (j < n)) * -1e9),
    "padded_queries": attention(lambda i, j, n: (i < n) & (j < n)),
    "padded_on_the_left": attention(lambda i, j, n: (j <= i) & (j >= len(j) - n)),
    "causal_padded_flax": _flax,
    "causal_padded_added": attention(bias=lambda i, j, n, _: (j > i) * -1e9 + (j >= jnp.maximum(n, 1)) * -1e9),
    "causal_padded_minimum": attention(bias=lambda i, j, n, _: jnp.minimum((j > i) * LOWEST, (j >= n) * LOWEST)),
    "causal_padded_multiplied": attention(lambda i, j, n: (1.0 * (j <= i)) * (1.0 * (j < n)) > 0),
    "packed": attention(lambda i, j, n: (j <= i) & ((i < n) == (j < n))),
    "distance_bias": attention(lambda i, j, _: j <= i, lambda i, j, *_: 0.1 * (j - i)),
    "learned_bias": attention(bias=lambda i, j, n, weights: weights["bias"]),
    "relative_bias": attention(bias=lambda i, j, n, weights: weights["bias"][:, 0].T[abs(i - j)].transpose(2, 0, 1)),
    "cross": lambda q, k, v, *rest: attention()(q, k[:, ::2], v[:, ::2], *rest),
    "grouped": lambda q, k, v, *_: jax.nn.dot_product_attention(q, k, v, is_causal=True),
    "narrow_values": lambda q, k, v, *rest: jnp.tile(causal(q, k, v[..., ::2], *rest), 2),
    "offset": _offset,
    "dropout": _dropout,
    "dropout_by_head": _dropout_by_head,
    "dropout_added": _dropout_added,
    "dropout_padded": lambda *args: _flax(*args, dropout_rng=jax.random.key(args[3][-1]), dropout_rate=0.1),
}
LEARNS_BIAS = ("learned_bias", "relative_bias")


def attention_inputs(
    name: str, *, batch: int = 8, length: int = 128, width: int = 128, heads: int = 4, size: int = 64
) -> tuple[dict[str, Any], Any, Any]:
    """The weights of a layer, its input, and the rows' lengths, of which the first is zero: fully masked."""
    shared = heads // 2 if name == "grouped" else heads
    shapes = {"q": (width, heads, size), "k": (width, shared, size), "v": (width, shared, size)}
    weights = normal(shapes | {"out": (heads, size, width)}, width**-0.5)
    others = normal({"bias": (heads, length, length), "x": (batch, length, width)}, seed=1)
    lengths = np.random.default_rng(0).integers(1, length + 1, batch, np.int32) * (np.arange(batch) > 0)
    return weights | {"bias": others["bias"]}, others["x"], lengths


def layer(attend: Attend, weights: Any, x: Any, lengths: Any, out_sharding: Any = None) -> jax.Array:
    """`attend` between its projections."""
    q, k, v = (jnp.einsum("btd,dhk->bthk", x, weights[name]) for name in "qkv")
    return jnp.einsum("bthk,hkd->btd", attend(q, k, v, lengths, weights), weights["out"], out_sharding=out_sharding)


def attention_program(name: str, **sizes: int) -> Program:
    """A loss through one of `ATTENTION`. The fully masked row is an array of its own, so that it is judged alone."""
    weights, x, lengths = attention_inputs(name, **sizes)

    def loss(arrays: Any, lengths: Any) -> tuple[jax.Array, Any]:
        x = jnp.concatenate([arrays["first_row"], arrays["other_rows"]])
        out = layer(ATTENTION[name], arrays, x, lengths)
        target = jax.lax.stop_gradient(x[:, ::-1])  # or its gradient would drown that through the layer
        return jnp.mean((out - target) ** 2), {"first_row": out[0], "other_rows": out[1:]}

    return Program(loss, (weights | {"first_row": x[:1], "other_rows": x[1:]}, lengths))
