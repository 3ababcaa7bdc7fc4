"""Times an AdamW step of a small GPT-2 in float32, in plain half precision and through mpjax."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax
from flax.training.train_state import TrainState

from mpjax._base.policy import Policy
from mpjax._check.programs import Program, gpt2_program
from mpjax._demo.model import Transformer
from mpjax._training.state import initialize
from mpjax._training.step import train_step

WARM_UP, STEPS = 3, 10


class Timing(NamedTuple):
    """The median time of a step, XLA's plan for its working memory, and the loss after all the steps."""

    seconds: float
    working_bytes: int
    loss: float


def workload(on_cpu: bool) -> tuple[str, Program]:
    """A description and the program: GPT-2's width and vocabulary, or on a CPU something far smaller."""
    model, batch, length = (
        (Transformer(128, 2, 2, vocabulary=2048), 4, 128) if on_cpu else (Transformer(768, 4, 12, 50304), 4, 1024)
    )
    about = f"{model.depth} layers of width {model.width}, {model.vocabulary} words, {batch} x {length} tokens"
    return about, gpt2_program(model, batch, length)


def variants(program: Program, half: str) -> dict[str, Callable[[], Timing]]:
    """For each way to train, a function that times it."""
    params, tokens = program.args

    def loss(params: Any, tokens: Any) -> jax.Array:
        return program.loss(params, tokens)[0]

    def plain_step(dtype: Any, state: TrainState, tokens: Any) -> tuple[TrainState, jax.Array]:
        value, grads = jax.value_and_grad(lambda p: loss(jax.tree.map(lambda x: x.astype(dtype), p), tokens))(
            state.params
        )
        return state.apply_gradients(grads=grads), value

    def mixed_step(state: TrainState, tokens: Any) -> tuple[TrainState, jax.Array]:
        state, info = train_step(loss)(state, tokens)
        return state, info.loss

    def create() -> TrainState:
        return TrainState.create(apply_fn=None, params=jax.device_put(params), tx=optax.adamw(1e-4))

    return {
        "float32": lambda: _time(functools.partial(plain_step, "float32"), create(), tokens),
        f"plain {half}": lambda: _time(functools.partial(plain_step, Policy(half).half), create(), tokens),
        f"mpjax {half}": lambda: _time(mixed_step, initialize(create(), half), tokens),
    }


def _time(step: Callable[..., Any], state: Any, tokens: Any) -> Timing:
    tokens, laps = jax.device_put(tokens), []
    compiled = jax.jit(step, donate_argnums=0).lower(state, tokens).compile()
    for _ in range(WARM_UP + STEPS):
        start = time.perf_counter()
        state, loss = jax.block_until_ready(compiled(state, tokens))
        laps.append(time.perf_counter() - start)
    memory: Any = compiled.memory_analysis()
    return Timing(statistics.median(laps[WARM_UP:]), memory.temp_size_in_bytes, float(loss))
