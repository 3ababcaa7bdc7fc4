"""Llama: scanned layers, grouped queries and hand-written attention."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks.steps.models.common import Form, language_model


def rotary(x):
    half = x.shape[-1] // 2
    angle = jnp.arange(x.shape[1])[:, None] * 500000.0 ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angle)[:, None], jnp.sin(angle)[:, None]
    a, b = x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


class LlamaLayer(nn.Module):
    heads: int
    hidden: int
    form: Form
    constrain: Callable

    @nn.compact
    def __call__(self, x, _):
        batch, length, width = x.shape
        dense = functools.partial(nn.Dense, use_bias=False, dtype=self.form.dtype)
        size = width // self.heads
        h = nn.RMSNorm(dtype=self.form.dtype)(x)
        q = rotary(dense(width)(h).reshape(batch, length, -1, size))
        k = rotary(dense(width // 4)(h).reshape(batch, length, -1, size))
        v = dense(width // 4)(h).reshape(batch, length, -1, size)
        if self.form.kernel:
            a = self.form.attention(q, k, v, is_causal=True)
        else:
            k, v = jnp.repeat(k, 4, axis=2), jnp.repeat(v, 4, axis=2)
            scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / size**0.5
            scores = jnp.where(jnp.tril(jnp.ones((length, length), bool)), scores, -1e9)
            a = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)
        x = self.constrain(x + dense(width)(a.reshape(x.shape)))
        h = nn.RMSNorm(dtype=self.form.dtype)(x)
        return self.constrain(x + dense(width)(nn.silu(dense(self.hidden)(h)) * dense(self.hidden)(h))), None


class Llama(nn.Module):
    vocab: int
    width: int
    depth: int
    heads: int
    hidden: int
    form: Form
    tied: bool = True
    constrain: Callable = lambda x: x  # places the residual stream on a mesh

    @nn.compact
    def __call__(self, tokens):
        dtype, depth = self.form.dtype, self.form.layers(self.depth)
        embed = nn.Embed(self.vocab, self.width, dtype=dtype)
        layer = self.form.checkpointed(LlamaLayer, prevent_cse=False)
        stack = nn.scan(layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=depth)
        x, _ = stack(self.heads, self.hidden, self.form, self.constrain)(self.constrain(embed(tokens)), None)
        x = nn.RMSNorm(dtype=dtype)(x)
        return self.form.logits(embed, x) if self.tied else nn.Dense(self.vocab, use_bias=False, dtype=dtype)(x)


def llama(form):
    """Llama 1.2B, 4 x 2048 tokens: scanned layers, grouped queries, hand-written attention."""
    if form.small:
        return language_model(Llama(512, 128, 4, 4, 512, form), 4, 128)
    return language_model(Llama(128256, 2048, 16, 32, 8192, form), 4, 2048)
