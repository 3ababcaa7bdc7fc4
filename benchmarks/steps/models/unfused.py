"""Decoders whose attention `jax.nn.dot_product_attention` cannot express, so that the expert's is the one by hand."""

import functools

import flax.linen as nn
import jax.numpy as jnp

from benchmarks.steps.models.common import Form, Workload, cross_entropy, language_model
from benchmarks.steps.models.llama import rotary


class DropoutGPT(nn.Module):
    vocab: int
    width: int
    depth: int
    heads: int
    form: Form

    @nn.compact
    def __call__(self, tokens):
        (batch, length), dtype = tokens.shape, self.form.dtype
        dense = functools.partial(nn.Dense, dtype=dtype)
        dropout = nn.Dropout(0.1, deterministic=False)
        embed = nn.Embed(self.vocab, self.width, dtype=dtype)
        x = dropout(embed(tokens) + nn.Embed(length, self.width, dtype=dtype)(jnp.arange(length)))
        for _ in range(self.form.layers(self.depth)):
            qkv = jnp.split(dense(3 * self.width)(nn.LayerNorm(dtype=dtype)(x)), 3, axis=-1)
            q, k, v = (part.reshape(batch, length, self.heads, -1).swapaxes(1, 2) for part in qkv)
            scores = (q @ k.swapaxes(-2, -1)) * q.shape[-1] ** -0.5
            scores = jnp.where(jnp.tri(length) == 0, -jnp.inf, scores)
            a = (dropout(nn.softmax(scores)) @ v).swapaxes(1, 2).reshape(x.shape)
            x = x + dropout(dense(self.width)(a))
            h = nn.gelu(dense(4 * self.width)(nn.LayerNorm(dtype=dtype)(x)))
            x = x + dropout(dense(self.width)(h))
        return embed.attend(nn.LayerNorm(dtype=dtype)(x))


class CappedGPT(nn.Module):
    vocab: int
    width: int
    depth: int
    heads: int
    form: Form

    @nn.compact
    def __call__(self, tokens):
        length, size = tokens.shape[1], self.width // self.heads
        dense = functools.partial(nn.DenseGeneral, use_bias=False, dtype=self.form.dtype)
        norm = functools.partial(nn.RMSNorm, dtype=self.form.dtype)
        embed = nn.Embed(self.vocab, self.width, dtype=self.form.dtype)
        behind = jnp.arange(length)[:, None] - jnp.arange(length)
        x = embed(tokens) * self.width**0.5
        for layer in range(self.form.layers(self.depth)):
            h = norm()(x)
            q, k, v = (dense((self.heads, size))(h) for _ in range(3))
            scores = jnp.einsum("BTNH,BSNH->BTNS", rotary(q) * size**-0.5, rotary(k))
            visible = (behind >= 0) & (behind < (length if layer % 2 else length // 2))
            weights = nn.softmax(jnp.where(visible[:, None], 50 * jnp.tanh(scores / 50), -2.3819763e38))
            x = x + norm()(dense(self.width, axis=(-2, -1))(jnp.einsum("BTNS,BSNH->BTNH", weights, v)))
            h = norm()(x)
            x = x + norm()(dense(self.width)(nn.gelu(dense(4 * self.width)(h)) * dense(4 * self.width)(h)))
        return 30 * jnp.tanh(embed.attend(norm()(x)) / 30)


def dropout(form):
    """GPT-2 124M, 16 x 1024 tokens, with dropout on the attention weights and the residual branches."""
    shape, size, length = ((512, 128, 2, 2), 4, 64) if form.small else ((50304, 768, 12, 12), 16, 1024)
    model = DropoutGPT(*shape, form)
    text = language_model(model, size, length)

    def loss(params, batch):
        tokens, key = batch
        return cross_entropy(model.apply({"params": params}, tokens[:, :-1], rngs={"dropout": key}), tokens[:, 1:])

    return Workload(text.init, lambda key: (text.batch(key), key), loss)


def softcap(form):
    """A decoder in Gemma 2's style, 8 x 1024 tokens: soft caps on scores and logits, alternating windows."""
    if form.small:
        return language_model(CappedGPT(512, 128, 2, 2, form), 4, 64)
    return language_model(CappedGPT(64000, 1024, 12, 8, form), 8, 1024)
