"""An ordinary float32 Flax transformer. Nothing here knows about mixed precision."""

import flax.linen as nn
import jax
import jax.numpy as jnp

VOCABULARY = 128  # ASCII


class Transformer(nn.Module):
    """Predicts each next character."""

    width: int = 64
    depth: int = 2
    heads: int = 4
    vocabulary: int = VOCABULARY

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        length = tokens.shape[1]
        x = nn.Embed(self.vocabulary, self.width)(tokens) + nn.Embed(length, self.width)(jnp.arange(length))
        mask = nn.make_causal_mask(tokens[:1])
        for _ in range(self.depth):
            x = x + nn.MultiHeadDotProductAttention(self.heads)(nn.LayerNorm()(x), mask=mask)
            hidden = nn.Dense(4 * self.width)(nn.LayerNorm()(x))
            x = x + nn.Dense(self.width)(nn.gelu(hidden))
        return nn.Dense(self.vocabulary)(nn.LayerNorm()(x))
