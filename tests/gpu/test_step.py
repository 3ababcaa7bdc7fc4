"""Whole steps against float32, on a card."""

import chex
import jax
import jax.numpy as jnp
import optax
import pytest
from flax.training.train_state import TrainState
from jax.flatten_util import ravel_pytree

import mpjax
from benchmarks.steps.models import WORKLOADS, Form
from benchmarks.steps.variants import rival
from mpjax._check import cases, compare, evidence
from tests.gpu import helpers

pytestmark = pytest.mark.gpu
FORM = Form(small=True, depth=0.5)


def start(name, tx):
    workload = WORKLOADS[name](FORM)
    state = TrainState.create(apply_fn=None, params=jax.jit(workload.init)(jax.random.key(0)), tx=tx)
    return workload.fun, state, workload.batch(jax.random.key(1))


def test_the_steps_of_the_command(policy):
    helpers.assert_passes(cases.step(policy))


@pytest.mark.parametrize("name", [name for name in WORKLOADS if name != "inference"])
def test_a_step_is_as_close_to_float32_as_one_by_hand(name, policy):
    loss, plain, batch = start(name, optax.sgd(1.0))
    state, step = mpjax.initialize(plain, policy, loss_scale=1024 if policy == "f16" else None), mpjax.train_step(loss)
    new, info = step(state, batch)
    value, grads = helpers.in_float32(jax.value_and_grad(loss), plain.params, batch)
    by_hand = jax.jit(jax.grad(rival(WORKLOADS[name], "hand", FORM)))(plain.params, batch)

    assert not info.skipped
    chex.assert_trees_all_equal_shapes_and_dtypes(new, state)
    chex.assert_trees_all_close(info.loss, value, rtol=5e-3)
    before, after, grads, by_hand = (ravel_pytree(tree)[0] for tree in (plain.params, new.params, grads, by_hand))
    # Two runs of equal precision differ by chance, most where a rounding flips a ReLU or a choice of expert.
    allowed = max(compare.TOLERANCE[policy], 1.25 * compare.relative_error(by_hand, grads))
    assert compare.relative_error(before - after, grads) <= allowed
    if name in ("gpt2", "llama", "vit", "encoder", "bert", "moe") and helpers.target().takes_attention(64, False):
        text = step.lower(state, batch).compile().as_text()
        assert evidence.attention()(evidence.Compiled(text, helpers.target(), policy, [])).is_right


class TrainingTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_follows_float32_and_skips_an_overflow(self):
        loss, plain, batch = start("gpt2", optax.adamw(1e-3))
        state = mpjax.initialize(plain, "f16", loss_scale=1024)
        step = self.variant(mpjax.train_step(lambda params, batch, factor: factor * loss(params, batch)))

        def plain_step(state):
            value, grads = jax.value_and_grad(loss)(state.params, batch)
            return state.apply_gradients(grads=grads), value

        for _ in range(10):
            state, info = step(state, batch, 1.0)
            plain, value = helpers.in_float32(plain_step, plain)
            chex.assert_trees_all_close(info.loss, value, rtol=1e-2)

        after, info = step(state, batch, jnp.inf)
        assert info.skipped
        chex.assert_trees_all_equal((after.params, after.opt_state), (state.params, state.opt_state))
