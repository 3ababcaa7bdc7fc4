import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mpjax
from mpjax import Reason
from tests.training.helpers import (
    assert_identical,
    make_state,
    masked_loss,
    mlp_batch,
    mlp_errors,
    mlp_params,
    moved,
    norm_loss,
    norm_state,
    real_rows,
    relative_error,
    spoiled,
)


@pytest.mark.parametrize(("policy", "tolerance"), [("f32", 1e-5), ("f16", 2e-3)])
@pytest.mark.parametrize("parts", [2, 8])
def test_a_masked_mean_gives_the_whole_batch_s_loss_and_gradient(policy, tolerance, parts):
    state, step = (
        make_state(mlp_params(), policy=policy),
        mpjax.train_step(masked_loss, accumulate=parts, weight=real_rows),
    )
    masks = [np.random.default_rng(seed).random(32) < 0.4 for seed in range(4)]
    for mask in (*masks, np.arange(32) % 2 == 1, np.arange(32) == 5):  # The last two leave parts empty.
        batch = mlp_batch() | {"mask": mask}
        after, info = step(state, batch)
        loss, grads = jax.value_and_grad(masked_loss)(state.params, batch)
        np.testing.assert_allclose(info.loss, loss, rtol=tolerance)
        assert relative_error(moved(state, after), grads) < tolerance


def test_one_real_row_beside_four():
    def loss(params, batch):
        return (params["w"] * batch["x"] * batch["mask"]).sum() / batch["mask"].sum()

    batch = {"x": jnp.array([1.0, 9, 1, 0, 1, 0, 1, 0]), "mask": jnp.array([1, 1, 1, 0, 1, 0, 1, 0])}
    state, info = mpjax.train_step(loss, accumulate=2, weight=real_rows)(make_state({"w": jnp.ones(())}), batch)
    np.testing.assert_allclose([info.loss, 1 - state.params["w"]], 2.6, rtol=1e-6)


@pytest.mark.parametrize("mask", [np.zeros(32), np.r_[-9.0, np.ones(31)], np.r_[np.nan, np.ones(31)]])
def test_senseless_weights_skip_the_step(mask):
    state = make_state(mlp_params())
    after, info = mpjax.train_step(masked_loss, accumulate=4, weight=real_rows)(state, mlp_batch() | {"mask": mask})
    assert (info.reason, bool(np.isnan(info.loss))) == (Reason.NO_WEIGHT, True)
    assert_identical(after.params, state.params)


def test_gradients_are_summed_in_float32():
    step = mpjax.train_step(lambda params, x: (x @ params["w"]).sum(), accumulate=1024, weight=" Equal ")
    state, _ = step(make_state({"w": jnp.zeros((8, 8))}, policy="p=bf16,c=bf16"), jnp.ones((1024, 8)))
    assert (state.params["w"] == -1).all()


def test_statistics_pass_through_the_parts_and_one_bad_part_reverts_them_all():
    state = mpjax.initialize(norm_state(), "f32")
    step = mpjax.train_step(norm_loss, mutable="batch_stats", accumulate=4, weight=real_rows)
    batch, stats = mlp_batch() | {"mask": np.arange(32) % 4 != 2}, state.batch_stats
    for i in (0, 1, 3):
        _, stats = norm_loss(state.params, stats, {name: x[i::4] for name, x in batch.items()})
    assert relative_error(step(state, batch)[0].batch_stats, stats) < 1e-6
    assert_identical(step(state, spoiled(batch, "inf"))[0].batch_stats, state.batch_stats)


def test_aux_is_what_the_whole_batch_would_give():
    def loss(params, batch):
        errors, value = mlp_errors(params, batch) * batch["gain"], masked_loss(params, batch)
        # "fixed" is as long as a part has rows, by coincidence.
        aux = {"mean": value, "rows": errors, "count": real_rows(batch), "any": batch["mask"].any()}
        return value, aux | {"fixed": params["out"]["bias"] + 1}

    batch, state = (
        mlp_batch() | {"mask": np.arange(32) % 4 > np.arange(32) // 9, "gain": 2.0},
        make_state(mlp_params(), policy="f32"),
    )
    _, info = mpjax.train_step(loss, has_aux=True, accumulate=4, weight=real_rows)(state, batch)
    for name, expected in loss(state.params, jax.device_put(batch))[1].items():
        np.testing.assert_allclose(info.aux[name], expected, rtol=1e-5, strict=True)


def test_each_part_draws_its_own_random_numbers():
    def loss(params, x, rng):
        return params["w"].sum(), jax.random.uniform(rng, x.shape)

    step = mpjax.train_step(loss, has_aux=True, accumulate=4, weight="equal")
    _, info = step(make_state({"w": jnp.ones(1)}), jnp.ones(8), rng=jax.random.key(0))
    assert len(set(info.aux.tolist())) == 8


def test_bad_batches_and_weights_are_explained():
    state, batch = make_state(mlp_params()), mlp_batch(rows=10) | {"mask": np.ones(10)}
    with pytest.raises(mpjax.CheckError, match="8 or 12"):
        mpjax.train_step(masked_loss, accumulate=4, weight="equal")(state, batch)
    with pytest.raises(ValueError, match="one number for a part"):
        mpjax.train_step(masked_loss, accumulate=2, weight=lambda part: part["mask"])(state, batch)
