"""What the models share: the form that one is built in, its tasks, and the expert's attention."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

# What each layer keeps for the backward pass, under `jax.checkpoint`.
SAVED = {
    "everything": None,
    "matmuls": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    "inputs": jax.checkpoint_policies.nothing_saveable,
}


class Form(NamedTuple):
    """How a model is built. The default is the float32 program, the only form that mpjax is given."""

    dtype: Any = None  # Flax's `dtype=`, threaded through every layer by hand
    kernel: str | None = None  # attention rewritten by hand to call this `implementation`
    small: bool = False  # a size that runs on a CPU in a second
    depth: float = 1  # a factor on the number of layers
    saved: str = "everything"  # a key of `SAVED`
    chunks: int = 0  # the loss rewritten by hand to make the logits in this many parts

    def checkpointed(self, layer, **options):
        return layer if SAVED[self.saved] is None else nn.remat(layer, policy=SAVED[self.saved], **options)

    def logits(self, embed, x):
        return Unprojected(x, embed.embedding, self.chunks) if self.chunks else embed.attend(x)

    def layers(self, usual):
        return max(1, round(usual * self.depth))

    def attention(self, q, k, v, **options):
        return jax.nn.dot_product_attention(q, k, v, implementation=self.kernel, **options)


class Workload(NamedTuple):
    init: Callable[[jax.Array], Any]  # key -> params
    batch: Callable[[jax.Array], Any]  # key -> batch
    fun: Callable[[Any, Any], jax.Array]  # params, batch -> the loss, or without `trains` the predictions
    trains: bool = True


class Unprojected(NamedTuple):
    """Logits that the loss is left to make, a part at a time."""

    hidden: jax.Array
    table: jax.Array
    chunks: int


def cross_entropy(logits, labels):
    if isinstance(logits, Unprojected):
        hidden, table, chunks = logits
        one = jax.checkpoint(lambda part: cross_entropy(part[0] @ table.astype(hidden.dtype).T, part[1]))
        return jax.lax.map(one, (hidden.reshape(chunks, -1, hidden.shape[-1]), labels.reshape(chunks, -1))).mean()
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels).mean()


def language_model(model, batch_size, length):
    def batch(key):
        return jax.random.randint(key, (batch_size, length + 1), 0, model.vocab)

    def loss(params, tokens):
        return cross_entropy(model.apply({"params": params}, tokens[:, :-1]), tokens[:, 1:])

    return Workload(lambda key: model.init(key, batch(key)[:, :-1])["params"], batch, loss)


def classifier(model, batch_size, *shape, classes=1000):
    def batch(key):
        return jax.random.normal(key, (batch_size, *shape)), jax.random.randint(key, (batch_size,), 0, classes)

    def loss(params, batch):
        logits, _ = model.apply({"params": params}, batch[0], mutable=["batch_stats"])
        return cross_entropy(logits, batch[1])

    return Workload(lambda key: model.init(key, batch(key)[0])["params"], batch, loss)


def padded_tokens(key, batch_size, length, vocab):
    """Rows of half to all of `length` tokens, padded on the right with zeros."""
    lengths = jax.random.randint(jax.random.fold_in(key, 1), (batch_size, 1), length // 2, length + 1)
    return jnp.where(jnp.arange(length) < lengths, jax.random.randint(key, (batch_size, length), 1, vocab), 0)
