"""Trains the demo's transformer under one policy."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax.training.train_state import TrainState

from mpjax._base.policy import Policy
from mpjax._demo.model import Transformer
from mpjax._demo.text import passages
from mpjax._training.state import initialize
from mpjax._training.step import train_step

STEPS = 500
BATCH, CONTEXT = 32, 32


class Result(NamedTuple):
    """How a run ended. `memory` is what XLA plans for one step: the state, the batch and the working space."""

    held_out_loss: float
    skipped: int
    seconds_per_step: float
    memory: int


def train(
    policy: Policy | str,
    *,
    steps: int = STEPS,
    seed: int = 0,
    model: Transformer | None = None,
    on_step: Callable[[float], object] = lambda _: None,
) -> Result:
    """Trains from `seed`, which fixes the weights and the batches, and calls `on_step` with each step's loss."""
    network = model or Transformer()
    training, held_out = passages(CONTEXT + 1)

    def loss_fn(params: Any, tokens: jax.Array) -> jax.Array:
        logits = network.apply({"params": params}, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    schedule = optax.warmup_cosine_decay_schedule(0, 4e-3, steps // 10, steps)
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    params = jax.jit(network.init)(jax.random.key(seed), training[:1, :-1])["params"]
    state = initialize(TrainState.create(apply_fn=network.apply, params=params, tx=tx), policy)
    step = train_step(loss_fn, donate=True).lower(state, training[:BATCH]).compile()

    seconds = []
    for rows in np.random.default_rng(seed).integers(len(training), size=(steps, BATCH)):
        start = time.perf_counter()
        state, info = step(state, training[rows])
        loss = float(info.loss)
        seconds.append(time.perf_counter() - start)
        on_step(loss)

    plan = step.memory_analysis()
    return Result(
        held_out_loss=float(jax.jit(loss_fn)(state.params, held_out)),
        skipped=int(state.mpjax.skipped),
        seconds_per_step=statistics.median(seconds),
        memory=plan.argument_size_in_bytes + plan.temp_size_in_bytes,
    )
