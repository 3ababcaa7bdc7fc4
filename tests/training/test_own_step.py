"""A step of one's own: `value_and_grad`, and then the framework's usual call."""

from typing import Any

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import mpjax
from tests.training.helpers import assert_identical, make_state, mlp_batch, mlp_loss, mlp_params, spoiled
from tests.training.test_nnx import loss_fn, setup, snapshot

BATCHES = [mlp_batch(0), spoiled(mlp_batch(1), "overflow"), mlp_batch(2)]
policies = pytest.mark.parametrize("policy", ["f16", "p=bf16,c=f16"])


def assert_close(found, expected):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(np.float64(a), np.float64(b), rtol=1e-5, atol=1e-7)


@policies
def test_apply_gradients_does_what_the_step_does(policy):
    @jax.jit
    def own_step(state, batch):
        grads = mpjax.grad(mlp_loss, state.mpjax.policy)(state.params, batch, loss_scale=state.mpjax.loss_scale)
        return state.apply_gradients(grads=grads)

    found = expected = make_state(mlp_params(), optax.adam(1e-2), policy)
    step = mpjax.train_step(mlp_loss)
    for batch in BATCHES:
        found, (expected, _) = own_step(found, batch), step(expected, batch)
    assert (found.step, found.mpjax.skipped, found.mpjax.loss_scale.value) == (3, 1, 2**15)
    assert_close(found, expected)


@policies
def test_the_nnx_update_does_what_the_step_does(policy):
    @nnx.jit
    def own_step(model, optimizer, batch):
        grads = mpjax.grad(loss, policy)(model, batch, loss_scale=optimizer.mpjax.loss_scale)
        return optimizer.update(model, grads)

    def loss(model, batch):
        return jnp.square(model(batch["x"]) - batch["y"]).mean()

    found, expected = (setup(policy, model=nnx.Linear(16, 8, rngs=nnx.Rngs(0))) for _ in range(2))
    step, moved = mpjax.nnx.train_step(loss), []
    for batch in BATCHES:
        moved.append(bool(own_step(*found, batch)["kernel"].any()))
        step(*expected, batch)
    assert (moved, found[1].mpjax.skipped[...]) == ([True, False, True], 1)
    assert_close(snapshot(found), snapshot(expected))


def test_a_nan_batch_spoils_no_nnx_statistic():
    model, optimizer = setup()
    before = snapshot(model, nnx.Param, nnx.BatchStat)
    optimizer.update(model, nnx.jit(mpjax.grad(loss_fn))(model, spoiled(mlp_batch(), "nan")))
    assert_identical(snapshot(model, nnx.Param, nnx.BatchStat), before)


def test_eager_updates_compile_once_and_add_up_in_bfloat16():
    traces = []
    tx = optax.stateless(lambda grads, _: (traces.append(1), jax.tree.map(lambda g: -1e-3 * g, grads))[1])
    state = make_state({"w": jnp.ones(1024), "codes": jnp.ones(2, jnp.int8)}, tx, "p=bf16,c=bf16")
    for _ in range(100):
        state = state.apply_gradients(grads={"w": jnp.ones(1024), "codes": None})
    assert np.asarray(state.params["w"], np.float64).mean() == pytest.approx(0.9, abs=0.003)
    assert (len(traces), state.params["codes"].tolist()) == (1, [1, 1])


def test_a_skip_reverts_fields_passed_by_keyword_but_not_keys_or_new_ones():
    class State(TrainState):
        stats: Any
        key: Any
        later: Any = None
        phase: str = flax.struct.field(pytree_node=False, default="warm-up")

    state = State.create(apply_fn=None, params={"w": jnp.ones(2)}, tx=optax.sgd(1.0), stats=0.0, key=jax.random.key(0))
    fields = {"stats": 1.0, "key": jax.random.key(1), "later": jnp.ones(3), "phase": "main"}
    for gradient, stats in [(jnp.inf, 0), (1.0, 1)]:
        new = mpjax.initialize(state).apply_gradients(grads={"w": jnp.full(2, gradient)}, **fields)
        assert (new.stats, new.key, new.later.shape, new.phase) == (stats, fields["key"], (3,), "main")


@pytest.mark.parametrize("clipped", [{"a": True, "b": True}, {"a": True, "b": False}])
def test_a_clipped_update_and_its_derivative_are_optax_s(clipped):
    def moved(grads, prepare):
        tx = optax.chain(optax.masked(optax.clip_by_global_norm(1.0), clipped), optax.sgd(1.0))
        state = prepare(TrainState.create(apply_fn=None, params=jax.tree.map(jnp.zeros_like, grads), tx=tx))
        return state.apply_gradients(grads=grads).params["a"][0]

    grads = {"a": jnp.array([3.0, 4.0]), "b": jnp.array(12.0)}
    assert_close(*(jax.value_and_grad(moved)(grads, prepare) for prepare in (mpjax.initialize, lambda state: state)))
