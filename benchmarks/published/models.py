"""Published models as they are trained by default, with dropout on and padded batches. Weights are random.

Each maps a `Form` to a `Workload`, and hands `Form.dtype` to its library's own option for half precision.
"""

import functools
import os
from unittest import mock

import jax
import jax.numpy as jnp
import optax

from benchmarks.steps.models import Workload
from benchmarks.steps.models.common import padded_tokens

os.environ.update(KERAS_BACKEND="jax", TRANSFORMERS_VERBOSITY="error", DIFFUSERS_VERBOSITY="error")

LAYERS = 4  # of a transformer; its others would only repeat them
TINY = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}


def cross_entropy(logits, labels, weights=None):
    """With one-hot labels, as Hugging Face's and Flax's example scripts write it."""
    losses = optax.softmax_cross_entropy(logits.astype(jnp.float32), jax.nn.one_hot(labels, logits.shape[-1]))
    return losses.mean() if weights is None else (losses * weights).sum() / weights.sum()


def text(rows, length, vocab):
    def batch(key):
        tokens = padded_tokens(key, rows, length, vocab)
        return {"tokens": tokens, "mask": (tokens != 0).astype(jnp.int32), "key": key}

    return batch


def images(*shape, classes=1000):
    def batch(key):
        return {
            "images": jax.random.normal(key, shape),
            "labels": jax.random.randint(key, shape[:1], 0, classes),
            "key": key,
        }

    return batch


def clip(x, min=None, max=None, a_min=None, a_max=None, *, original=jnp.clip):
    """T5 calls `jnp.clip` by names that JAX has since dropped."""
    return original(x, a_min if min is None else min, a_max if max is None else max)


def from_transformers(name, form, batch, loss, **settings):
    """`loss(net, batch)` of the Flax model of this name, whose default configuration is changed by `settings`."""
    import transformers

    kind, patched = getattr(transformers, name), mock.patch.object(jnp, "clip", clip)
    with patched:
        net = kind(kind.config_class(**settings), dtype=form.dtype or jnp.float32, _do_init=False)

    def fun(params, batch):
        return loss(functools.partial(net, params=params, train=True, dropout_rng=batch["key"]), batch)

    return Workload(patched(lambda key: net.init_weights(key, net.input_shape)), batch, patched(fun))


def next_token(net, batch):
    logits = net(batch["tokens"], attention_mask=batch["mask"]).logits
    return cross_entropy(logits[:, :-1], batch["tokens"][:, 1:], batch["mask"][:, 1:])


def gpt2(form):
    """transformers' GPT-2, 16 x 1024 tokens."""
    tiny = {"n_embd": 128, "n_head": 2, "vocab_size": 2048} if form.small else {}
    batch = text(2, 256, 2048) if form.small else text(16, 1024, 50257)
    return from_transformers("FlaxGPT2LMHeadModel", form, batch, next_token, n_layer=form.layers(LAYERS), **tiny)


def llama(form):
    """transformers' Llama at TinyLlama's width, 8 x 2048 tokens."""
    full = {"hidden_size": 2048, "intermediate_size": 5632, "num_key_value_heads": 4}
    settings = TINY | {"num_key_value_heads": 1, "vocab_size": 2048} if form.small else full
    batch = text(2, 256, 2048) if form.small else text(8, 2048, 32000)
    return from_transformers(
        "FlaxLlamaForCausalLM", form, batch, next_token, num_hidden_layers=form.layers(LAYERS), **settings
    )


def bert(form):
    """transformers' BERT-base, filling in 32 x 512 tokens."""

    def loss(net, batch):
        hidden = batch["mask"] * jax.random.bernoulli(batch["key"], 0.15, batch["mask"].shape)
        return cross_entropy(net(jnp.where(hidden, 1, batch["tokens"]), batch["mask"]).logits, batch["tokens"], hidden)

    tiny = TINY | {"vocab_size": 2048} if form.small else {}
    batch = text(2, 256, 2048) if form.small else text(32, 512, 30522)
    return from_transformers("FlaxBertForMaskedLM", form, batch, loss, num_hidden_layers=form.layers(LAYERS), **tiny)


def t5(form):
    """transformers' T5-small, 32 x 512 tokens in and 32 x 128 out."""

    def loss(net, batch):
        labels = batch["tokens"][:, ::4]
        logits = net(batch["tokens"], batch["mask"], decoder_input_ids=jnp.pad(labels[:, :-1], ((0, 0), (1, 0)))).logits
        return cross_entropy(logits, labels, batch["mask"][:, ::4])

    tiny = {"d_model": 128, "d_ff": 256, "num_heads": 2, "vocab_size": 2048} if form.small else {}
    batch = text(2, 256, 2048) if form.small else text(32, 512, 32128)
    return from_transformers(
        "FlaxT5ForConditionalGeneration", form, batch, loss, num_layers=form.layers(LAYERS), **tiny
    )


def vit(form):
    """transformers' ViT-B/16, 128 images of 224 x 224."""

    def loss(net, batch):
        return cross_entropy(net(batch["images"]).logits, batch["labels"])

    settings = {"num_labels": 1000, "num_hidden_layers": form.layers(LAYERS)} | (TINY if form.small else {})
    return from_transformers(
        "FlaxViTForImageClassification", form, images(2 if form.small else 128, 3, 224, 224), loss, **settings
    )


def unet(form):
    """diffusers' U-Net with the first two of Stable Diffusion's four levels, 16 latents of 64 x 64."""
    from diffusers import FlaxUNet2DConditionModel

    rows, side, widths, context = (2, 16, (32, 64), 32) if form.small else (16, 64, (320, 640), 768)
    net = FlaxUNet2DConditionModel(
        sample_size=side,
        down_block_types=("CrossAttnDownBlock2D",) * 2,
        up_block_types=("CrossAttnUpBlock2D",) * 2,
        block_out_channels=widths,
        layers_per_block=1,
        attention_head_dim=2 if form.small else 8,  # despite its name, the number of heads
        cross_attention_dim=context,
        dtype=form.dtype or jnp.float32,
    )

    def batch(key):
        latents, noise = jax.random.normal(key, (2, rows, 4, side, side))
        return (
            latents + noise,
            jax.random.randint(key, (rows,), 0, 1000),
            jax.random.normal(key, (rows, 77, context)),
            noise,
        )

    def loss(params, batch):
        return jnp.mean(
            (net.apply({"params": params}, *batch[:3], train=True).sample.astype(jnp.float32) - batch[3]) ** 2
        )

    return Workload(net.init_weights, batch, loss)


def from_keras(name, form):
    import keras

    rows, side = (8, 64) if form.small else (128, 224)
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy("mixed_bfloat16" if form.dtype else "float32")
    net = getattr(keras.applications, name)(input_shape=(side, side, 3), weights=None, classifier_activation=None)

    def batch(key):
        return images(rows, side, side, 3)(key) | {"state": [x.value for x in net.non_trainable_variables]}

    def loss(params, batch):
        logits, _ = net.stateless_call(params["weights"], batch["state"], batch["images"], training=True)
        return keras.losses.SparseCategoricalCrossentropy(from_logits=True, dtype="float32")(batch["labels"], logits)

    return Workload(lambda _: {"weights": [x.value for x in net.trainable_variables]}, batch, loss)


def mobilenet(form):
    """Keras's MobileNetV2, 128 images of 224 x 224."""
    return from_keras("MobileNetV2", form)


def convnext(form):
    """Keras's ConvNeXt-Tiny, 128 images of 224 x 224."""
    return from_keras("ConvNeXtTiny", form)


MODELS = {model.__name__: model for model in (gpt2, llama, bert, t5, vit, unet, mobilenet, convnext)}
