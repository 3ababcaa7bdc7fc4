"""Bad steps change nothing, and say why."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mpjax
from mpjax import LossScale, Reason
from tests.training.helpers import (
    NormState,
    assert_identical,
    linear_loss,
    make_state,
    mlp_batch,
    norm_loss,
    norm_state,
    spoiled,
)


@pytest.mark.parametrize(
    ("policy", "kind", "reason"),
    [
        ("f16", "overflow", Reason.OVERFLOW),
        ("f16", "nan", Reason.NONFINITE_LOSS),
        ("bf16", "inf", Reason.NONFINITE_LOSS),
        ("p=bf16,c=bf16", "nan", Reason.NONFINITE_LOSS),
    ],
)
def test_a_bad_batch_between_two_good_ones(policy, kind, reason):
    step = mpjax.train_step(norm_loss, mutable="batch_stats")
    before, info = step(mpjax.initialize(norm_state(), policy), mlp_batch(0))
    assert (bool(info.skipped), info.reason) == (False, Reason.NONE)

    after, info = step(before, spoiled(mlp_batch(1), kind))
    assert (bool(info.skipped), info.reason) == (True, reason)
    assert np.isfinite(info.loss) == (reason == Reason.OVERFLOW)
    for field in ("params", "opt_state", "batch_stats"):
        assert_identical(getattr(after, field), getattr(before, field))
    assert (after.step, after.mpjax.skipped, after.mpjax.skipped_in_a_row) == (2, 1, 1)

    last, next_info = step(after, mlp_batch(2))
    assert not next_info.skipped
    assert next_info.loss_scale == info.loss_scale / (2 if reason == Reason.OVERFLOW else 1)
    assert (last.step, last.opt_state[0].count, last.mpjax.skipped, last.mpjax.skipped_in_a_row) == (3, 2, 1, 0)
    assert not np.array_equal(last.batch_stats["BatchNorm_0"]["mean"], after.batch_stats["BatchNorm_0"]["mean"])


def test_200_nan_batches_do_not_cost_the_next_small_gradient():
    step = mpjax.train_step(lambda params, x: (x @ params["w"]).sum() * 1e-3)
    state = make_state({"w": jnp.zeros((8, 8))}, policy="f16")
    state, infos = jax.lax.scan(step, state, jnp.full((200, 1, 8), jnp.nan))
    assert infos.skipped.all()
    state, info = step(state, jnp.ones((1, 8)))
    assert info.loss_scale == 2**16
    np.testing.assert_allclose(state.params["w"], -1e-3, rtol=1e-3)


@pytest.mark.parametrize(("policy", "tries"), [("bf16", 0), ("f16", 16)])
def test_nan_gradients_under_a_finite_loss_show_in_the_loss(policy, tries):
    step = mpjax.train_step(lambda params, _: jnp.linalg.norm(params["w"]))
    state, infos = jax.lax.scan(step, make_state({"w": jnp.zeros(4)}, policy=policy), length=20)
    assert infos.reason.tolist() == [Reason.OVERFLOW] * tries + [Reason.NONFINITE_GRADIENT] * (20 - tries)
    assert np.isnan(infos.loss).tolist() == [False] * tries + [True] * (20 - tries)
    assert (state.mpjax.skipped_in_a_row, infos.loss_scale[-1]) == (20, 1)


def test_a_static_scale_cannot_cure_an_overflow():
    state = make_state({"w": jnp.zeros(1)}, policy="f16", loss_scale=LossScale(2**20, growth_interval=None))
    _, info = mpjax.train_step(linear_loss)(state, jnp.full(1, 1e36))
    assert (info.reason, bool(np.isnan(info.loss))) == (Reason.NONFINITE_GRADIENT, True)


def test_a_step_never_waits_for_the_host():
    step, state = mpjax.train_step(norm_loss, mutable="batch_stats"), mpjax.initialize(norm_state(), "f16")
    batch = jax.device_put(mlp_batch())
    assert "callback" not in step.lower(state, batch).as_text()
    step(state, batch)
    with jax.transfer_guard("disallow"):
        step(state, batch)


def test_multi_steps_carries_on_past_an_inf():
    state = make_state({"w": jnp.zeros(1)}, optax.MultiSteps(optax.sgd(1.0), 2), "f16")
    step, seen = mpjax.train_step(linear_loss), []
    for gradient in (1, np.inf, 1, 1, 1, 1):
        state, _ = step(state, jnp.full(1, gradient, jnp.float32))
        seen.append((float(state.params["w"][0]), float(state.opt_state.acc_grads["w"][0])))
    assert seen == [(0, 1), (0, 1), (-1, 0), (-1, 1), (-2, 0), (-2, 1)]


@pytest.mark.parametrize("hides", [optax.clip(1.0), optax.zero_nans()])
def test_the_check_comes_before_the_optimizer(hides):
    state = make_state({"w": jnp.array([0.0, 1.0])}, optax.chain(hides, optax.sgd(1.0)))
    after, info = mpjax.train_step(lambda params, _: jnp.sqrt(params["w"]).sum())(state, None)
    assert info.reason == Reason.NONFINITE_GRADIENT
    assert_identical(after.params, state.params)


def test_a_gradient_too_large_to_square():
    step, gradient = mpjax.train_step(linear_loss), jnp.array([3e30, 4e30])
    state, info = step(make_state({"w": jnp.zeros(2)}, optax.sgd(1e-30)), gradient)
    np.testing.assert_allclose([*state.params["w"], info.grad_norm], [-3, -4, 5e30], rtol=1e-6)

    before = make_state({"w": jnp.zeros(2)}, optax.adam(1e-3))
    after, info = step(before, gradient)
    assert info.reason == Reason.HUGE_GRADIENT
    assert_identical(after.opt_state, before.opt_state)


@pytest.mark.parametrize("shape", [(3,), (64, 512), (17, 1031)])
def test_one_bad_element_is_found_in_a_leaf_of_any_shape(shape):
    step = mpjax.train_step(lambda params, x: jnp.sqrt(params["w"] + x).sum() + sum(params["rest"]))
    state = make_state({"w": jnp.ones(shape), "rest": [jnp.ones(())] * 50})
    x = np.zeros(shape, np.float32)
    np.testing.assert_allclose(step(state, x)[1].grad_norm, np.sqrt(x.size / 4 + 50), rtol=1e-6)
    x.flat[-1] = -1
    assert step(state, x)[1].reason == Reason.NONFINITE_GRADIENT


def test_statistics_that_turn_infinite_skip_the_step_but_those_that_were_do_not():
    def loss(params, stats, x):
        return params["w"].sum(), {"most": jnp.maximum(stats["most"], x), "mask": stats["mask"] + 0}

    stats = {"most": jnp.float32(-jnp.inf), "mask": jnp.array([0, -jnp.inf])}
    state = NormState.create(apply_fn=None, params={"w": jnp.ones(1)}, tx=optax.sgd(1.0), batch_stats=stats)
    step = mpjax.train_step(loss, mutable="batch_stats")
    state, infos = jax.lax.scan(step, mpjax.initialize(state), jnp.array([jnp.nan, 2, jnp.inf]))
    assert infos.reason.tolist() == [Reason.NONFINITE_STATE, Reason.NONE, Reason.NONFINITE_STATE]
    assert (state.batch_stats["most"], state.params["w"][0]) == (2, 0)
