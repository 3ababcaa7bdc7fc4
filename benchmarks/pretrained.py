"""Gradient error of mixed precision on a pretrained language model, beside jmp's casts.

    python benchmarks/pretrained.py [--batches 4] [--rows 2] [--length 128]

The model is `distilbert/distilgpt2`, as a plain float32 Flax GPT-2; the text is Python's own reference manual. The
error is the norm of the difference from float32's gradient over the norm of that gradient, all leaves together.
Needs `huggingface_hub`, `safetensors`, `tokenizers>=1` and `jmp`. The fine-tuning notebook imports the model from here.
"""

import argparse
import functools
import json
import pathlib
from pydoc_data.topics import topics

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import mpjax

NAME = "distilbert/distilgpt2"
TARGET = 0.70


class Attention(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x):
        qkv = nn.Dense(3 * x.shape[-1], name="c_attn")(x)
        q, k, v = (part.reshape(*x.shape[:-1], self.heads, -1) for part in jnp.split(qkv, 3, axis=-1))
        mixed = nn.dot_product_attention(q, k, v, mask=nn.make_causal_mask(x[..., 0], dtype=bool))
        return nn.Dense(x.shape[-1], name="c_proj")(mixed.reshape(x.shape))


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x):
        hidden = nn.gelu(nn.Dense(4 * x.shape[-1], name="c_fc")(x))
        return nn.Dense(x.shape[-1], name="c_proj")(hidden)


class Block(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x):
        x += Attention(self.heads, name="attn")(nn.LayerNorm(1e-5, name="ln_1")(x))
        return x + MLP(name="mlp")(nn.LayerNorm(1e-5, name="ln_2")(x))


class GPT2(nn.Module):
    vocabulary: int
    positions: int
    width: int
    heads: int
    layers: int

    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(self.vocabulary, self.width, name="wte")
        x = embed(tokens) + nn.Embed(self.positions, self.width, name="wpe")(jnp.arange(tokens.shape[-1]))
        for i in range(self.layers):
            x = Block(self.heads, name=f"h_{i}")(x)
        return embed.attend(nn.LayerNorm(1e-5, name="ln_f")(x))

    @nn.nowrap
    def loss(self, params, tokens):
        """The mean cross-entropy of each token given those before it."""
        logits = self.apply({"params": params}, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def load(layers=None):
    """The model and its pretrained float32 parameters; with `layers`, only the first few blocks."""
    config = json.loads(pathlib.Path(hf_hub_download(NAME, "config.json")).read_text())
    sizes = [config[key] for key in ("vocab_size", "n_positions", "n_embd", "n_head")]
    model = GPT2(*sizes, layers or config["n_layer"])
    weights = load_file(hf_hub_download(NAME, "model.safetensors"))

    def pretrained(path, _):
        *modules, leaf = (key.key.replace("h_", "h.") for key in path)
        return jnp.asarray(weights[".".join(["transformer", *modules, "bias" if leaf == "bias" else "weight"])])

    shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 2), int))["params"]
    return model, jax.tree.map_with_path(pretrained, shapes)


@functools.cache
def tokenizer():
    return Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json")).compile()


def text_batches(count, rows, length, seed=0):
    """`count` batches of `rows` passages that do not overlap, each of `length + 1` tokens."""
    text = " ".join(" ".join(dict.fromkeys(topics.values())).split())
    tokens = np.array(tokenizer().encode(text).ids, np.int32)
    passages = tokens[: len(tokens) // (length + 1) * (length + 1)].reshape(-1, length + 1)
    return np.random.default_rng(seed).permutation(passages)[: count * rows].reshape(count, rows, -1)


def with_jmp(model):
    """jmp's recipe: parameters cast to bfloat16, logits cast back for the loss."""
    import jmp

    policy = jmp.get_policy("p=f32,c=bf16,o=f32")

    def loss(params, tokens):
        logits = policy.cast_to_output(model.apply({"params": policy.cast_to_compute(params)}, tokens[:, :-1]))
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    return jax.value_and_grad(loss)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"batches": 4, "rows": 2, "length": 128}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()

    model, params = load()
    exact = jax.jit(jax.value_and_grad(model.loss))
    rivals = {"jmp": jax.jit(with_jmp(model)), "mpjax": jax.jit(mpjax.value_and_grad(model.loss, "bf16"))}
    errors = {name: [] for name in rivals}
    for tokens in text_batches(options.batches, options.rows, options.length):
        with jax.default_matmul_precision("highest"):  # a GPU's default for float32 is TF32
            true_loss, true_grads = exact(params, tokens)
        for name, rival in rivals.items():
            loss, grads = rival(params, tokens)
            error = optax.tree.norm(optax.tree.sub(grads, true_grads)) / optax.tree.norm(true_grads)
            errors[name].append((float(error), abs(float(loss - true_loss))))

    shape = f"{options.batches} batches of {options.rows} x {options.length} tokens"
    print(f"{NAME} in bf16 on {jax.devices()[0].device_kind}, {shape}\n{'':8}gradient error (range)     loss error")
    for name, rows in errors.items():
        gradient, loss = np.array(rows).T
        print(f"{name:8}{gradient.mean():.4f} ({gradient.min():.4f} to {gradient.max():.4f})  {loss.mean():.5f}")
    ratio = np.mean(errors["mpjax"], axis=0)[0] / np.mean(errors["jmp"], axis=0)[0]
    print(f"mpjax / jmp: {ratio:.2f} (target: at most {TARGET:.2f})")


if __name__ == "__main__":
    main()
