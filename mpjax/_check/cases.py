"""What is checked: a program, a policy, and the kernel that the compiled program must hold."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax
from flax.training.train_state import TrainState
from jax.flatten_util import ravel_pytree

from mpjax._check import evidence, programs
from mpjax._check.attention import LEARNS_BIAS, attention_program
from mpjax._check.programs import Program
from mpjax._demo.model import Transformer
from mpjax._training.state import initialize
from mpjax._training.step import train_step
from mpjax._transform.api.gradients import value_and_grad
from mpjax._transform.ops.target import Target

LOSS_SCALE = 2.0**12  # for float16


def gradients(loss: Callable[..., Any], policy: str | None, *args: Any) -> dict[str, Any]:
    """The loss, its other results and its gradients, through mpjax or, with no policy, through JAX alone."""
    if policy is None:
        (value, output), grads = jax.value_and_grad(loss, has_aux=True)(*args)
    else:
        scale = LOSS_SCALE if policy == "f16" else None
        (value, output), grads = value_and_grad(loss, policy, has_aux=True)(*args, loss_scale=scale)
    return {"loss": value, "output": output, "gradient": grads}


def one_step(loss: Callable[..., Any], policy: str | None, params: Any, batch: Any) -> dict[str, Any]:
    """The loss of a training step, and how it changes the weights and the optimizer's state."""
    state = TrainState.create(apply_fn=None, params=params, tx=optax.sgd(1.0, momentum=0.9))
    if policy is None:
        value, grads = jax.value_and_grad(lambda params: loss(params, batch)[0])(params)
        state = state.apply_gradients(grads=grads)
    else:
        state = initialize(state, policy, loss_scale=LOSS_SCALE if policy == "f16" else None)
        state, info = train_step(lambda params, batch: loss(params, batch)[0])(state, batch)
        value = info.loss
    # Weights are judged together, since some, such as the keys' bias, have a gradient of nothing but rounding errors.
    before, after, momentum = (ravel_pytree(tree)[0] for tree in (params, state.params, state.opt_state))
    return {"loss": value, "update": after - before, "momentum": momentum}


class Case(NamedTuple):
    """One row of the table. `results(loss, policy, *args)` is compared with the same under no policy."""

    name: str
    policy: str
    program: Callable[[], Program]
    kernel: evidence.Reader
    results: Callable[..., Any] = gradients


def attention(name: str, policy: str, **sizes: int) -> Case:
    """One of `attention.ATTENTION`."""
    label = ", ".join(["attention", name.replace("_", " "), *(f"{key} {size}" for key, size in sizes.items())])
    kernel = evidence.attention(sizes.get("size", 64), name in LEARNS_BIAS)
    return Case(label, policy, functools.partial(attention_program, name, **sizes), kernel)


def chunked_loss(policy: str, loss: Callable[[Any, Any], jax.Array] = programs.cross_entropy) -> Case:
    """A loss over a vocabulary of an awkward size."""
    batch, length, vocab = 4, 250, 4003
    program = functools.partial(programs.loss_program, loss, batch, length, 64, vocab)
    return Case("chunked loss", policy, program, evidence.nothing_as_large_as("the logits", batch * length * vocab))


def fp8(magnitude: float = 1.0) -> Case:
    """Matmuls that are large enough for FP8, on inputs of some magnitude."""
    program = functools.partial(programs.mlp_program, 2048, 2048, magnitude)
    return Case("matmuls", "fp8", program, evidence.products("matmul", 6, fp8=True))


def experts(policy: str) -> Case:
    """`jax.lax.ragged_dot`, which XLA would compute for every row in every group."""
    rows, width, groups = 2048, 128, 16
    program = functools.partial(programs.experts_program, rows, width, groups)
    tiled = evidence.nothing_as_large_as("XLA's dense form", groups * rows * width)
    return Case("experts (ragged_dot)", policy, program, evidence.all_of(evidence.products("matmul", 6), tiled))


def convolution(name: str, policy: str) -> Case:
    """One of `programs.CONVOLUTIONS`."""
    program = functools.partial(programs.convolution_program, name)
    return Case(f"convolution, {name.replace('_', ' ')}", policy, program, evidence.products("convolution", 3))


def step(policy: str) -> Case:
    """A whole step of a small GPT-2."""
    program = functools.partial(programs.gpt2_program, Transformer(128, 2, 2, vocabulary=2048), 4, 128)
    return Case("training step", policy, program, evidence.attention(), one_step)


def cases(target: Target) -> list[Case]:
    """Each way in which mpjax calls a kernel, once, under the policies that suit the card."""
    half = "bf16" if target.has_bf16 else "f16"
    masks = "causal", "windowed", "grouped", "padded_additively", "causal_padded_flax", "packed", "learned_bias"
    found = [
        *(attention(name, half) for name in (*masks, "offset", "dropout")),
        attention("padded_queries", "f16"),
        attention("causal_padded_minimum", half, length=192),  # cuDNN has been seen to fail at 64 modulo 128
        attention("dropout_added", half, length=512, batch=3),
        attention("padded", half, length=77, size=20),
        attention("causal", half, size=256),
        chunked_loss(half),
        experts(half),
        *[fp8()] * target.has_fp8,
        *(convolution(name, half) for name in ("same_upper", "depthwise", "transposed")),
    ]
    return [*found, *map(step, dict.fromkeys([half, "f16"]))]
