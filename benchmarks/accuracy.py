"""Gradient error against float32 on the small workloads: mpjax beside bf16 by hand, over twelve seeds.

python -m benchmarks.accuracy
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import mpjax
from benchmarks.steps.models import WORKLOADS, Form


def errors(name):
    """For each seed, the error by hand and mpjax's."""
    plain, hand = WORKLOADS[name](Form(small=True)), WORKLOADS[name](Form(small=True, dtype=jnp.bfloat16))
    init, exact = jax.jit(plain.init), jax.jit(jax.grad(plain.fun))
    rivals = jax.jit(jax.value_and_grad(hand.fun)), jax.jit(mpjax.value_and_grad(plain.fun))
    for key in map(jax.random.key, range(12)):
        args = init(key), plain.batch(key)
        with jax.default_matmul_precision("highest"):  # a GPU's default for float32 is TF32
            true = exact(*args)
        yield [optax.tree.norm(optax.tree.sub(rival(*args)[1], true)) / optax.tree.norm(true) for rival in rivals]


if __name__ == "__main__":
    for name in ("gpt2", "llama", "vit", "resnet"):
        hand, ours = np.array(list(errors(name))).T
        print(
            f"{name:7} by hand {hand.mean():.4f}  mpjax {ours.mean():.4f}  smaller on {(ours < hand).sum()} of 12 seeds"
        )
