"""One AdamW step of a workload, as each rival and as mpjax would write it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState

import mpjax
from benchmarks.steps.models import Form, Workload

RIVALS = ("f32", "jmp", "hand", "expert", "specialist")
POLICIES = {
    "bf16": mpjax.Policy("bf16"),
    "f16": mpjax.Policy("f16"),
    "fp8": mpjax.Policy("fp8"),
    "bf16-weights": mpjax.Policy("bf16", param="bf16"),
}


class Program(NamedTuple):
    state: Callable[[jax.Array], Any]  # key -> state
    batch: Callable[[jax.Array], Any]  # key -> batch
    step: Callable[[Any, Any], Any]  # state, batch -> state, the loss or the predictions

    def shapes(self):
        """The arguments of `step`, without their values."""
        return jax.eval_shape(lambda key: (self.state(key), self.batch(key)), jax.random.key(0))


def rival(workload: Callable[[Form], Workload], variant: str, form: Form, kernel: str = "cudnn"):
    """The workload's function as one of `RIVALS` writes it."""
    edits = {"hand": {}, "expert": {"kernel": kernel}, "specialist": {"kernel": kernel, "chunks": 8}}
    if variant in edits:
        return workload(form._replace(dtype=jnp.bfloat16, **edits[variant])).fun
    fun = workload(form).fun
    return {"f32": fun, "jmp": lambda *args: fun(*jax.tree.map(_cast_like_jmp, args))}[variant]


def _cast_like_jmp(x):
    return x.astype(jnp.bfloat16) if jnp.issubdtype(x.dtype, jnp.floating) else x


def program(workload: Callable[[Form], Workload], variant: str, form: Form, kernel: str = "cudnn") -> Program:
    """The step of one of `RIVALS` or `POLICIES`. The expert's attention calls `kernel`."""
    plain, policy = workload(form), POLICIES.get(variant)
    if not plain.trains:
        if policy:
            fun = mpjax.autocast(plain.fun, dataclasses.replace(policy, fuse=True))
        else:
            fun = rival(workload, variant, form, kernel)
        init = (lambda key: policy.cast_to_param(plain.init(key))) if policy else plain.init
        return Program(init, plain.batch, lambda params, batch: (params, fun(params, batch)))

    tx = optax.adamw(1e-3)

    def create(key):
        state = TrainState.create(apply_fn=None, params=plain.init(key), tx=tx)
        return mpjax.initialize(state, policy) if policy else state

    if policy:
        train_step = mpjax.train_step(plain.fun)
        return Program(create, plain.batch, lambda state, batch: train_step(state, batch))

    loss = rival(workload, variant, form, kernel)

    def step(state, batch):
        value, grads = jax.value_and_grad(loss)(state.params, batch)
        return state.apply_gradients(grads=grads), value

    return Program(create, plain.batch, step)
