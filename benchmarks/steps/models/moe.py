"""A mixture of experts that sends each token to its top two, by one-hot dispatch with a fixed capacity."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks.steps.models.common import Form, language_model


class Experts(nn.Module):
    count: int
    form: Form

    @nn.compact
    def __call__(self, x):
        groups, length, width = x.shape
        capacity = 5 * 2 * length // (4 * self.count)
        # The router has no `dtype=`: people who convert by hand leave it in float32.
        gates, chosen = jax.lax.top_k(nn.softmax(nn.Dense(self.count, use_bias=False, name="router")(x)), 2)
        wanted = jax.nn.one_hot(chosen, self.count, dtype=jnp.int32)
        queue = jnp.cumsum(wanted.reshape(groups, -1, self.count), axis=1).reshape(wanted.shape)
        slots = jax.nn.one_hot(queue * wanted - 1, capacity, dtype=x.dtype)
        dispatch, combine = slots.sum(2), (slots * gates[..., None, None].astype(x.dtype)).sum(2)

        init = nn.initializers.lecun_normal(batch_axis=0)
        up = self.param("up", init, (self.count, width, 4 * width)).astype(x.dtype)
        down = self.param("down", init, (self.count, 4 * width, width)).astype(x.dtype)
        h = jnp.einsum("gsec,gsd->egcd", dispatch, x)
        h = jnp.einsum("egcf,efd->egcd", nn.gelu(jnp.einsum("egcd,edf->egcf", h, up)), down)
        return jnp.einsum("gsec,egcd->gsd", combine, h)


class MoE(nn.Module):
    vocab: int
    width: int
    depth: int
    heads: int
    form: Form

    @nn.compact
    def __call__(self, tokens):
        length, dtype = tokens.shape[1], self.form.dtype
        dense = functools.partial(nn.DenseGeneral, use_bias=False, dtype=dtype)
        x = nn.Embed(self.vocab, self.width, dtype=dtype)(tokens)
        x = x + nn.Embed(length, self.width, dtype=dtype)(jnp.arange(length))
        for _ in range(self.form.layers(self.depth)):
            h = nn.RMSNorm(dtype=dtype)(x)
            q, k, v = (dense((self.heads, self.width // self.heads))(h) for _ in range(3))
            x = x + dense(self.width, axis=(-2, -1))(self.form.attention(q, k, v, is_causal=True))
            x = x + Experts(8, self.form)(nn.RMSNorm(dtype=dtype)(x))
        return dense(self.vocab)(nn.RMSNorm(dtype=dtype)(x))


def moe(form):
    """A decoder with 8 experts a layer, 16 x 1024 tokens, on jax.nn.dot_product_attention."""
    if form.small:
        return language_model(MoE(512, 64, 2, 2, form), 4, 64)
    return language_model(MoE(32000, 768, 8, 12, form), 16, 1024)
