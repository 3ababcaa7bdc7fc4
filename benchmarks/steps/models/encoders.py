"""Encoders of padded text: one on NNX's layers with a boolean mask, and a BERT with an additive one."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks.steps.models.common import Form, Workload, cross_entropy, padded_tokens


class EncoderLayer(nnx.Module):
    def __init__(self, width, heads, form, rngs):
        options = {"dtype": form.dtype, "rngs": rngs}

        def kernel(q, k, v, mask, **_):
            return form.attention(q, k, v, query_seq_lengths=mask, key_value_seq_lengths=mask)

        attend = kernel if form.kernel else nnx.dot_product_attention
        self.attention = nnx.MultiHeadAttention(heads, width, decode=False, attention_fn=attend, **options)
        self.norm1, self.norm2 = nnx.LayerNorm(width, **options), nnx.LayerNorm(width, **options)
        self.up, self.down = nnx.Linear(width, 4 * width, **options), nnx.Linear(4 * width, width, **options)

    def __call__(self, x, mask):
        x = x + self.attention(self.norm1(x), mask=mask)
        return x + self.down(nnx.relu(self.up(self.norm2(x))))


class Encoder(nnx.Module):
    def __init__(self, vocab, length, width, depth, heads, form, rngs):
        options = {"dtype": form.dtype, "rngs": rngs}
        self.wants_lengths = form.kernel is not None
        self.words, self.places = nnx.Embed(vocab, width, **options), nnx.Embed(length, width, **options)
        self.layers = nnx.List([EncoderLayer(width, heads, form, rngs) for _ in range(form.layers(depth))])
        self.norm, self.head = nnx.LayerNorm(width, **options), nnx.Linear(width, 16, **options)

    def __call__(self, tokens):
        real = tokens != 0
        mask = real.sum(1) if self.wants_lengths else nnx.make_attention_mask(real, real)
        x = self.words(tokens) + self.places(jnp.arange(tokens.shape[1]))
        for layer in self.layers:
            x = layer(x, mask)
        return self.head(jnp.mean(self.norm(x), axis=1, where=real[..., None]))


class BertLayer(nn.Module):
    heads: int
    form: Form

    @nn.compact
    def __call__(self, x, attention_mask):
        batch, length, width = x.shape
        dense = functools.partial(nn.Dense, dtype=self.form.dtype, kernel_init=nn.initializers.normal(0.02))
        norm = functools.partial(nn.LayerNorm, epsilon=1e-12, dtype=self.form.dtype)
        q, k, v = (dense(width)(x).reshape(batch, length, self.heads, -1) for _ in range(3))
        if self.form.kernel:
            context = self.form.attention(q, k, v, key_value_seq_lengths=attention_mask.sum(1))
        else:
            scores = jnp.matmul(q.transpose(0, 2, 1, 3), k.transpose(0, 2, 3, 1)) / q.shape[-1] ** 0.5
            scores += (1 - attention_mask[:, None, None, :].astype(scores.dtype)) * jnp.finfo(scores.dtype).min
            context = jnp.matmul(nn.softmax(scores), v.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3)
        x = norm()(x + dense(width)(context.reshape(x.shape)))
        return norm()(x + dense(width)(nn.gelu(dense(4 * width)(x), approximate=False)))


class Bert(nn.Module):
    vocab: int
    width: int
    depth: int
    heads: int
    form: Form

    @nn.compact
    def __call__(self, tokens):
        length, dtype = tokens.shape[1], self.form.dtype
        words = nn.Embed(self.vocab, self.width, dtype=dtype)
        x = nn.LayerNorm(dtype=dtype)(words(tokens) + nn.Embed(length, self.width, dtype=dtype)(jnp.arange(length)))
        for _ in range(self.form.layers(self.depth)):
            x = BertLayer(self.heads, self.form)(x, (tokens != 0).astype(jnp.int32))
        x = nn.LayerNorm(dtype=dtype)(nn.gelu(nn.Dense(self.width, dtype=dtype)(x), approximate=False))
        return words.attend(x) + self.param("bias", nn.initializers.zeros, (self.vocab,)).astype(x.dtype)


def encoder(form):
    """An NNX text classifier, 64 x 512 padded tokens: a boolean mask on queries and keys, then a masked mean."""
    size, vocab, length, *shape = (4, 512, 64, 128, 2, 2) if form.small else (64, 32000, 512, 768, 12, 12)

    def create(key):
        return Encoder(vocab, length, *shape, form, nnx.Rngs(key))

    def batch(key):
        return padded_tokens(key, size, length, vocab), jax.random.randint(key, (size,), 0, 16)

    graph, _ = nnx.split(nnx.eval_shape(lambda: create(0)))
    return Workload(
        lambda key: nnx.to_pure_dict(nnx.state(create(key))),
        batch,
        lambda params, batch: cross_entropy(nnx.merge(graph, params)(batch[0]), batch[1]),
    )


def bert(form):
    """BERT-base, 32 x 512 padded tokens: post-norm, an additive mask, and a one-hot loss on the hidden tokens."""
    model, size, length = (
        (Bert(512, 128, 2, 2, form), 4, 64) if form.small else (Bert(30528, 768, 12, 12, form), 32, 512)
    )

    def batch(key):
        labels = padded_tokens(key, size, length, model.vocab)
        hidden = jax.random.bernoulli(jax.random.fold_in(key, 2), 0.15, labels.shape) & (labels != 0)
        return jnp.where(hidden, 1, labels), labels, hidden

    def loss(params, batch):
        tokens, labels, hidden = batch
        logits = model.apply({"params": params}, tokens).astype(jnp.float32)
        losses = -jnp.sum(jax.nn.one_hot(labels, model.vocab) * nn.log_softmax(logits), axis=-1)
        return jnp.sum(losses * hidden) / jnp.sum(hidden)

    return Workload(lambda key: model.init(key, batch(key)[0])["params"], batch, loss)
