"""The step on one device."""

import subprocess
import sys
from typing import Any

import chex
import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import mpjax
from tests.training.helpers import (
    NormState,
    assert_identical,
    linear_loss,
    make_state,
    mlp_batch,
    mlp_loss,
    mlp_params,
    moved,
    norm_loss,
    norm_state,
    relative_error,
    spoiled,
)

SGD = optax.sgd(0.1)


@pytest.mark.parametrize(("policy", "low", "high"), [("f32", 0, 1e-6), ("f16", 1e-5, 2e-3), ("bf16", 1e-3, 1e-2)])
def test_applies_the_float32_gradient_to_within_rounding(policy, low, high):
    state = make_state(mlp_params(), policy=policy)
    after, info = mpjax.train_step(mlp_loss)(state, mlp_batch())
    loss, grads = jax.value_and_grad(mlp_loss)(state.params, mlp_batch())
    assert low <= relative_error(moved(state, after), grads) < high
    np.testing.assert_allclose([info.loss, info.grad_norm], [loss, optax.tree.norm(grads)], rtol=high)
    assert [x.dtype.name for x in jax.tree.leaves(info)] == ["float32", "bool", "int32", "float32", "float32"]
    assert jax.tree.map(jax.typeof, after) == jax.tree.map(jax.typeof, state)


@pytest.mark.parametrize("scale", [1, 2**15, 1000])
@pytest.mark.parametrize(("gradient", "expected"), [((0.3, 0.4), (-0.3, -0.4)), ((300, 300), (-(0.5**0.5),) * 2)])
def test_clipping_sees_unscaled_gradients(scale, gradient, expected):
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1.0))
    state = make_state({"w": jnp.zeros(2)}, tx, "f16", loss_scale=scale)
    state, info = mpjax.train_step(linear_loss)(state, jnp.array(gradient, jnp.float32))
    np.testing.assert_allclose(state.params["w"], expected, rtol=1e-6)
    np.testing.assert_allclose(info.grad_norm, np.hypot(*gradient), rtol=1e-6)


@pytest.mark.parametrize("scale", [None, 1024, np.float16(1024)])
def test_a_float16_loss_trains(scale):
    step = mpjax.train_step(lambda params, batch: mlp_loss(params, batch).astype(jnp.float16))
    state = make_state(mlp_params(), optax.sgd(0.5), "f16", loss_scale=scale)
    _, infos = jax.lax.scan(lambda state, _: step(state, mlp_batch()), state, length=20)
    assert infos.loss_scale.dtype == infos.loss.dtype == jnp.float32
    assert infos.skipped.sum() <= 1
    assert infos.loss[-1] < 0.6 * infos.loss[0]


@pytest.mark.parametrize(
    "tx",
    [
        optax.adamw(optax.warmup_cosine_decay_schedule(0, 1e-2, 2, 5), mu_dtype=jnp.bfloat16),
        optax.inject_hyperparams(optax.lion)(1e-2),
        optax.adafactor(1e-2, min_dim_size_to_factor=8),
        optax.apply_if_finite(optax.chain(optax.add_noise(0.1, 0.5, key=0), optax.sgd(0.1, momentum=0.9)), 3),
    ],
)
def test_matches_plain_flax_with_any_optimizer_and_ignores_skipped_batches(tx):
    plain = TrainState.create(apply_fn=None, params=mlp_params(), tx=tx)
    state, step = mpjax.initialize(plain, "f32"), mpjax.train_step(mlp_loss)
    plain_step = jax.jit(lambda state, batch: state.apply_gradients(grads=jax.grad(mlp_loss)(state.params, batch)))
    for seed in range(3):
        plain = plain_step(plain, mlp_batch(seed))
        state, _ = step(step(state, spoiled(mlp_batch(), "nan"))[0], mlp_batch(seed))
    assert relative_error(state.params, plain.params) < 1e-5


def test_an_optimizer_that_asks_for_the_loss_gets_it():
    tx = optax.chain(optax.sgd(1.0), optax.contrib.reduce_on_plateau())
    state, info = mpjax.train_step(mlp_loss)(make_state(mlp_params(), tx), mlp_batch())
    assert state.opt_state[1].best_value == info.loss
    assert state.tx is tx


class Averaged(TrainState):
    average: Any = None
    key: Any = None
    decay: float = flax.struct.field(pytree_node=False, default=0.5)

    def apply_gradients(self, *, grads):
        new = super().apply_gradients(grads=grads)
        average = optax.incremental_update(new.params, self.average, self.decay)
        return new.replace(average=average, key=jax.random.split(self.key)[0])


def test_a_subclass_override_runs_and_a_skip_reverts_its_fields():
    params, key = {"w": jnp.zeros(1)}, jax.random.key(0)
    state = Averaged.create(apply_fn=None, params=params, tx=optax.sgd(1.0), average=params, key=key, decay=0.25)
    step = mpjax.train_step(linear_loss)
    state, _ = step(mpjax.initialize(state), jnp.ones(1))
    state, _ = step(state, jnp.full(1, jnp.nan))
    assert isinstance(state, Averaged)
    assert (state.average["w"][0], state.step) == (-0.25, 2)
    assert state.key == jax.random.split(key)[0]


def test_aux_mutable_and_extra_arguments_together():
    def loss(params, batch_stats, batch, factor):
        value, new = norm_loss(params, batch_stats, batch)
        return value * factor, (flax.core.freeze(new), {"raw": value})

    state = mpjax.initialize(norm_state(), "p=f32,c=f32,o=bf16")
    after, info = mpjax.train_step(loss, mutable=["batch_stats"], has_aux=True)(state, mlp_batch(), 3.0)
    value, stats = norm_loss(state.params, state.batch_stats, mlp_batch())
    chex.assert_trees_all_close(after.batch_stats, stats, atol=1e-6)
    np.testing.assert_allclose(info.loss, 3 * value, rtol=1e-6)
    assert info.aux["raw"] == value.astype(jnp.bfloat16)


def test_several_mutable_fields():
    class Counted(NormState):
        seen: Any

    state = Counted.create(apply_fn=None, params={"w": jnp.ones(1)}, tx=optax.sgd(1.0), batch_stats=jnp.ones(2), seen=0)
    step = mpjax.train_step(lambda p, a, b, x: (p["w"].sum(), (a * 2, b + len(x))), mutable=("batch_stats", "seen"))
    state, _ = step(mpjax.initialize(state), jnp.ones(5))
    assert (state.batch_stats.tolist(), state.seen) == ([2, 2], 5)


@pytest.mark.parametrize("key", [jax.random.key, jax.random.PRNGKey])
def test_random_numbers_differ_by_step_even_across_a_skip(key):
    step = mpjax.train_step(lambda p, x, rng: (linear_loss(p, x), jax.random.uniform(rng)), has_aux=True)
    state, batches = make_state({"w": jnp.ones(1)}), jnp.array([[1], [jnp.nan], [1.0]])
    runs = [jax.lax.scan(lambda s, x: step(s, x, rng=key(0)), state, batches)[1].aux.tolist() for _ in range(2)]
    assert runs[0] == runs[1]
    assert len(set(runs[0])) == 3


def test_compiles_once_and_donates_only_when_asked():
    scale, step = mpjax.LossScale(), mpjax.train_step(mlp_loss, donate=True)
    for _ in range(2):
        first = make_state(mlp_params(), SGD, "f16", loss_scale=scale)
        second, _ = step(first, mlp_batch())
        step(second, mlp_batch())
        assert first.params["out"]["kernel"].is_deleted()
    assert step._cache_size() == 1

    kept = make_state(mlp_params())
    mpjax.train_step(mlp_loss)(kept, mlp_batch())
    assert_identical(kept.params, mlp_params())


@pytest.mark.filterwarnings("ignore:mpjax runs none of this function's products in FP8")
@pytest.mark.parametrize("policy", ["f16", "fp8", mpjax.Policy(param="bf16")])
def test_works_from_shapes_alone(policy):
    plain = jax.eval_shape(lambda: TrainState.create(apply_fn=None, params=mlp_params(), tx=SGD))
    for state in (mpjax.initialize(plain, policy), jax.eval_shape(lambda s: mpjax.initialize(s, policy), plain)):
        after, _ = jax.eval_shape(mpjax.train_step(mlp_loss), state, mlp_batch())
        chex.assert_trees_all_equal_shapes_and_dtypes(after, state)


def test_each_member_of_a_vmapped_ensemble_skips_alone():
    states = jax.vmap(lambda w: make_state({"w": w}, policy="f16"))(jnp.zeros((2, 1)))
    states, info = jax.vmap(mpjax.train_step(linear_loss))(states, jnp.array([[1.0], [1e36]]))
    assert (info.skipped.tolist(), states.params["w"].tolist()) == ([False, True], [[-1], [0]])
    assert states.mpjax.loss_scale.value.tolist() == [2**16, 2**15]


def test_keep_matches_parameter_paths():
    state = make_state(mlp_params(), policy=mpjax.Policy(keep=("^hidden/kernel", "^out/kernel")))
    after, _ = mpjax.train_step(mlp_loss)(state, mlp_batch())
    assert relative_error(moved(state, after), jax.grad(mlp_loss)(state.params, mlp_batch())) < 1e-6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accumulate": 2}, "needs weight="),
        *[({"accumulate": bad}, "whole number") for bad in (0, 2.0, True)],
        ({"weight": "tokens"}, "not understood"),
        ({"mutable": True}, "must name a field"),
        ({"mutable": "params"}, "updates itself"),
    ],
)
def test_bad_options_fail_when_the_step_is_built(options, message):
    with pytest.raises(ValueError, match=message):
        mpjax.train_step(mlp_loss, **options)


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        (lambda p, b: (1.0, 2.0), {}, "has_aux=True"),
        (lambda p, b: b["y"], {}, r"float32\[32,8\]. Take the mean"),
        (lambda p, b: b["y"].sum(), {"has_aux": True}, r"must return \(loss, aux\)"),
        (lambda p, s, b: b["y"].sum(), {"mutable": "batch_stats"}, r"\(loss, new_batch_stats\)"),
        (norm_loss, {"mutable": "batch_stats", "has_aux": True}, r"\(loss, \(new_batch_stats, aux\)\)"),
        (lambda p, s, b: (1.0, {"batch_stats": s}), {"mutable": "batch_stats"}, r"updates\['batch_stats'\]"),
        (norm_loss, {"mutable": "stats"}, "fields are step, params, opt_state, batch_stats"),
        (mlp_loss, {"axis_name": "data"}, "not bound"),
    ],
)
def test_a_loss_of_the_wrong_form_is_explained(loss, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mpjax.train_step(loss, **options)(mpjax.initialize(norm_state()), mlp_batch())


def test_a_state_without_a_policy_is_refused():
    with pytest.raises(TypeError, match=r"mpjax\.initialize"):
        mpjax.train_step(mlp_loss)(norm_state(), mlp_batch())


def test_importing_starts_no_backend_and_loads_nnx_on_demand():
    program = (
        "import sys, jax, mpjax; assert 'flax.nnx' not in sys.modules; mpjax.nnx.Optimizer;"
        "jax.config.update('jax_num_cpu_devices', 3); assert len(jax.devices('cpu')) == 3"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
