"""GPT-2 and ViT, on Flax's own attention layer."""

import flax.linen as nn
import jax.numpy as jnp

from benchmarks.steps.models.common import Form, classifier, language_model


class Block(nn.Module):
    heads: int
    causal: bool
    form: Form

    @nn.compact
    def __call__(self, x):
        width, dtype = x.shape[-1], self.form.dtype
        mask = nn.make_causal_mask(x[:1, :, 0]) if self.causal else None

        def kernel(q, k, v, **_):
            return self.form.attention(q, k, v, is_causal=self.causal)

        attend = kernel if self.form.kernel else nn.dot_product_attention
        attention = nn.MultiHeadDotProductAttention(self.heads, dtype=dtype, attention_fn=attend)
        x = x + attention(nn.LayerNorm(dtype=dtype)(x), mask=mask)
        h = nn.Dense(4 * width, dtype=dtype)(nn.LayerNorm(dtype=dtype)(x))
        return x + nn.Dense(width, dtype=dtype)(nn.gelu(h))


class GPT2(nn.Module):
    vocab: int
    width: int
    depth: int
    heads: int
    form: Form
    last_only: bool = False

    @nn.compact
    def __call__(self, tokens):
        length, dtype = tokens.shape[1], self.form.dtype
        embed = nn.Embed(self.vocab, self.width, dtype=dtype)
        x = embed(tokens) + nn.Embed(length, self.width, dtype=dtype)(jnp.arange(length))
        for _ in range(self.form.layers(self.depth)):
            x = self.form.checkpointed(Block)(self.heads, True, self.form)(x)
        return self.form.logits(embed, nn.LayerNorm(dtype=dtype)(x[:, -1] if self.last_only else x))


class ViT(nn.Module):
    width: int
    depth: int
    heads: int
    form: Form

    @nn.compact
    def __call__(self, images):
        dtype = self.form.dtype
        x = nn.Conv(self.width, (16, 16), (16, 16), dtype=dtype)(images)
        x = x.reshape(len(x), -1, self.width)
        x = x + self.param("position", nn.initializers.normal(0.02), x.shape[1:]).astype(x.dtype)
        for _ in range(self.form.layers(self.depth)):
            x = self.form.checkpointed(Block)(self.heads, False, self.form)(x)
        return nn.Dense(1000, dtype=dtype)(nn.LayerNorm(dtype=dtype)(x).mean(1))


def gpt2_size(form):
    """The model, the batch size and the length."""
    return (GPT2(512, 128, 4, 2, form), 4, 128) if form.small else (GPT2(50304, 768, 12, 12, form), 16, 1024)


def gpt2(form):
    """GPT-2 124M, 16 x 1024 tokens, on Flax's own attention layer."""
    return language_model(*gpt2_size(form))


def inference(form):
    """GPT-2 124M reads 16 prompts of 1024 tokens and scores the next one, through autocast with fuse=True."""
    model, *_ = gpt2_size(form)

    def predict(params, tokens):
        return model.clone(last_only=True).apply({"params": params}, tokens[:, :-1]).astype(jnp.float32)

    return gpt2(form)._replace(fun=predict, trains=False)


def vit(form):
    """ViT-B/16, 128 images of 256 x 256."""
    if form.small:
        return classifier(ViT(128, 4, 2, form), 8, 64, 64, 3)
    return classifier(ViT(768, 12, 12, form), 128, 256, 256, 3)
