"""Master weights, frozen weights, and weights stored in bfloat16."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import mpjax
from tests.training.helpers import assert_identical, linear_loss, make_state, mlp_batch, mlp_loss, mlp_params

STORED = mpjax.Policy(param="bf16")


def train_only_out(tx):
    return optax.partition({"train": tx, "freeze": optax.set_to_zero()}, {"hidden": "freeze", "out": "train"})


def repeat(step, state, batch, times):
    return jax.lax.scan(lambda state, _: (step(state, batch)[0], None), state, length=times)[0]


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
@pytest.mark.parametrize("tx", [optax.sgd(optax.linear_schedule(0, 1, 10)), optax.MultiSteps(optax.adam(1e-3), 4)])
def test_half_trainable_weights_are_refused_by_path(dtype, tx):
    with pytest.raises(mpjax.CheckError, match=r"(?s)hidden/kernel: b?float16.*mpjax\.to\(params, 'f32'\)") as error:
        make_state(mpjax.to(mlp_params(), dtype), tx)
    assert len(error.value.offenders) == 4


def test_only_the_trained_offenders_are_named():
    with pytest.raises(mpjax.CheckError) as error:
        jax.eval_shape(lambda: make_state(mpjax.to(mlp_params(), "bf16"), train_only_out(optax.adam(1e-3))))
    assert [offender.path for offender in error.value.offenders] == ["out/bias", "out/kernel"]


def test_weights_narrowed_after_initialize_are_refused_by_the_step():
    with pytest.raises(mpjax.CheckError, match="out/kernel"):
        mpjax.train_step(mlp_loss)(mpjax.to(make_state(mlp_params()), "bf16"), mlp_batch())


def test_things_that_cannot_be_trained():
    with pytest.raises(TypeError, match="TrainState"):
        mpjax.initialize(mlp_params())
    with pytest.raises(ValueError, match="nothing to train"):
        make_state({})
    with pytest.raises(ValueError, match="growth_interval=None"):
        make_state(mlp_params(), loss_scale="dynamic")


@pytest.mark.parametrize(("dtype", "accumulate"), [("bf16", 1), ("f16", 2)])
def test_a_frozen_half_base_is_accepted_and_untouched(dtype, accumulate):
    params = mpjax.to(mlp_params(), dtype, where="hidden")
    state = make_state(params, train_only_out(optax.adamw(1e-2)), dtype)
    after = repeat(mpjax.train_step(mlp_loss, accumulate=accumulate, weight="equal"), state, mlp_batch(), 20)
    assert_identical(after.params["hidden"], params["hidden"])
    assert mlp_loss(after.params, mlp_batch()) < 0.7 * mlp_loss(params, mlp_batch())


def test_the_gradients_of_frozen_weights_are_not_computed():
    def matmuls(tx):
        return (
            mpjax.train_step(mlp_loss)
            .lower(make_state(mlp_params(), tx), mlp_batch())
            .compile()
            .as_text()
            .count(" dot(")
        )

    assert (matmuls(optax.sgd(1.0)), matmuls(train_only_out(optax.sgd(1.0)))) == (5, 3)


def test_adamw_is_stored_in_six_bytes_a_parameter():
    state, _ = mpjax.train_step(mlp_loss)(make_state(mlp_params(), optax.adamw(1e-3), STORED), mlp_batch())
    arrays = [x for x in jax.tree.leaves(state) if x.ndim]
    assert {x.dtype.name for x in arrays} == {"bfloat16"}
    assert sum(x.nbytes for x in arrays) == 6 * sum(x.size for x in jax.tree.leaves(state.params))


def test_numpy_weights_are_stored_like_any_others():
    state, _ = mpjax.train_step(linear_loss)(make_state({"w": np.ones(3)}, policy=STORED), 0.5)
    assert_identical(state.params["w"], jnp.full(3, 0.5, jnp.bfloat16))


def test_hyperparameters_and_gradient_sums_stay_float32():
    tx = optax.MultiSteps(optax.inject_hyperparams(optax.adam)(1e-3), 2)
    state = repeat(mpjax.train_step(mlp_loss), make_state(mlp_params(), tx, STORED), mlp_batch(), 3)
    inner = state.opt_state.inner_opt_state
    assert inner.hyperparams["b2"].dtype == state.opt_state.acc_grads["out"]["kernel"].dtype == jnp.float32
    assert inner.inner_state[0].nu["out"]["kernel"].dtype == jnp.bfloat16


@pytest.mark.parametrize("shape", [(4096,), (64, 64)])
@pytest.mark.parametrize("sign", [1, -1])
def test_updates_below_the_rounding_step_add_up(shape, sign):
    state = make_state({"w": jnp.full(shape, sign, jnp.bfloat16)}, optax.sgd(1e-3), STORED)
    weights = sign * np.asarray(repeat(mpjax.train_step(linear_loss), state, sign * 1.0, 100).params["w"], np.float64)
    # Independent roundings make the count of steps down binomial.
    spread = 2**-8 * np.sqrt(100 * 0.256 * 0.744)
    assert abs(weights.mean() - 0.9) < 4 * spread / 64
    assert weights.std() == pytest.approx(spread, rel=0.1)


def test_adam_s_second_moment_rises_and_decays():
    step, state = mpjax.train_step(linear_loss), make_state({"w": jnp.zeros(1024)}, optax.adam(1e-6), STORED)
    for gradient, expected in [(1.0, 1 - 0.999**2000), (0.0, (1 - 0.999**2000) * 0.999**2000)]:
        state = repeat(step, state, gradient, 2000)
        assert np.asarray(state.opt_state[0].nu["w"], np.float64).mean() == pytest.approx(expected, rel=0.02)


def test_a_zero_update_changes_no_bit():
    weights = jnp.array([0, 1.5, -3e-20, jnp.finfo(jnp.bfloat16).max], jnp.bfloat16)
    state = repeat(mpjax.train_step(linear_loss), make_state({"w": weights}, policy=STORED), 0.0, 50)
    assert state.mpjax.skipped == 0
    assert_identical(state.params["w"], weights)


def test_the_optimizer_sees_float32_gradients_that_were_never_rounded():
    class Spy(TrainState):
        seen: jax.Array

        def apply_gradients(self, *, grads):
            return super().apply_gradients(grads=grads, seen=grads["w"])

    state = Spy.create(apply_fn=None, params={"w": jnp.ones((8, 8))}, tx=optax.sgd(0.0), seen=jnp.zeros((8, 8)))
    state, _ = mpjax.train_step(lambda p, x: (x @ p["w"]).sum())(mpjax.initialize(state, STORED), jnp.ones((257, 8)))
    assert (state.seen == 257).all()


@pytest.mark.parametrize("where", ["field", "override"])
def test_an_average_of_stored_weights_keeps_moving(where):
    class Averaged(TrainState):
        average: dict

        def averaged(self):
            return self.replace(average=optax.incremental_update(self.params["net"], self.average, 2**-10))

        def apply_gradients(self, *, grads):
            new = super().apply_gradients(grads=grads)
            return new.averaged() if where == "override" else new

    def step(state, batch):
        state, info = mpjax.train_step(lambda params, x: linear_loss(params["net"], x))(state, batch)
        return state.averaged() if where == "field" else state, info

    state = Averaged.create(apply_fn=None, params={"net": {"w": jnp.ones(8)}}, tx=optax.sgd(0.0), average=None)
    state = mpjax.initialize(state, STORED)
    state = repeat(step, state.replace(average=jax.tree.map(lambda w: 2 * w, state.params["net"])), 0.0, 100)
    np.testing.assert_allclose(state.average["w"], 1 + (1 - 2**-10) ** 100, rtol=1e-5)
