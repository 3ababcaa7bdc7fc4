"""The step on eight virtual devices. SGD throughout where gradients are compared, since Adam hides a factor."""

import collections
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from jax import NamedSharding, P
from jax.sharding import AxisType

import mpjax
from mpjax import Reason
from mpjax._demo.model import Transformer
from tests.training.helpers import (
    NormState,
    assert_identical,
    make_state,
    masked_loss,
    mlp_batch,
    mlp_loss,
    mlp_params,
    moved,
    norm_loss,
    norm_state,
    real_rows,
    relative_error,
    spoiled,
)

BOTH = ("data", "model")
# The first kernel, the second, the biases and the batch.
LAYOUTS = {
    "data": (P(), P(), P(), P(BOTH)),
    "fully sharded": (P(BOTH), P(BOTH), P(BOTH), P(BOTH)),
    "tensor": (P(None, "model"), P("model"), P(), P("data")),
}
TX = optax.sgd(1.0, momentum=0.5)


def make_mesh(kind=AxisType.Auto):
    return jax.make_mesh((4, 2), BOTH, axis_types=(kind, kind))


def shardings(mesh, layout, tree):
    first, second, bias, _ = LAYOUTS[layout]
    specs = {(16, 32): first, (32, 8): second, (32,): bias, (8,): bias, (): P()}
    return jax.tree.map(lambda x: NamedSharding(mesh, specs[np.shape(x)]), tree)


def placed(mesh, layout, batch):
    state = TrainState.create(apply_fn=None, params=mlp_params(), tx=TX)
    state = jax.device_put(state, shardings(mesh, layout, state))
    return state, jax.device_put(batch, NamedSharding(mesh, LAYOUTS[layout][3]))


def explicit_loss(params, batch):
    rows = jax.typeof(batch["x"]).sharding.spec[0]
    columns = "model" if rows == "data" else None
    hidden = jnp.dot(batch["x"], params["hidden"]["kernel"], out_sharding=P(rows, columns))
    hidden = jnp.tanh(hidden + jax.reshard(params["hidden"]["bias"], P()))
    y = jnp.dot(hidden, params["out"]["kernel"], out_sharding=P(rows)) + jax.reshard(params["out"]["bias"], P())
    return jnp.square(y - batch["y"]).mean()


def assert_same_shardings(after, before):
    for (path, a), b in zip(jax.tree.leaves_with_path(after), jax.tree.leaves(before)):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim), jax.tree_util.keystr(path)


@functools.cache
def on_one_device(policy):
    state = make_state(mlp_params(), TX, policy)
    after, info = mpjax.train_step(mlp_loss)(state, mlp_batch())
    return moved(state, after), info


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_matches_one_device_keeps_its_sharding_and_skips_as_one(layout, kind, accumulate):
    mesh = make_mesh(kind)
    state, batch = placed(mesh, layout, mlp_batch())
    state = mpjax.initialize(state, "f16")
    step = mpjax.train_step(mlp_loss if kind == AxisType.Auto else explicit_loss, accumulate=accumulate, weight="equal")
    with jax.set_mesh(mesh if kind == AxisType.Explicit else None):
        after, info = step(state, batch)
        last, bad = step(after, jax.device_put(spoiled(mlp_batch(), "overflow"), batch["x"].sharding))
    grads, expected = on_one_device("f16")
    assert relative_error(moved(state, after), grads) < 5e-4  # One float16 rounding: partial sums may differ by it.
    np.testing.assert_allclose([info.loss, info.grad_norm], [expected.loss, expected.grad_norm], rtol=5e-4)
    assert_same_shardings(after, state)
    assert bad.reason == Reason.OVERFLOW
    assert_identical((last.params, last.opt_state), (after.params, after.opt_state))


@pytest.mark.parametrize("policy", ["bf16", "p=bf16,c=bf16"])
def test_replicated_weights_stay_so_beside_sharded_moments(policy):
    mesh = make_mesh()
    state, batch = placed(mesh, "fully sharded", mlp_batch())
    state = mpjax.initialize(state.replace(params=jax.device_put(state.params, NamedSharding(mesh, P()))), policy)
    assert_same_shardings(mpjax.train_step(mlp_loss)(state, batch)[0], state)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_stochastic_rounding_does_not_depend_on_the_layout(kind):
    step = mpjax.train_step(lambda params, _: sum(x.sum() for x in jax.tree.leaves(params)) / 1024)
    mesh = make_mesh(kind)
    expected, _ = step(make_state(mlp_params(), TX, "p=bf16,c=bf16"), None)
    state = mpjax.initialize(placed(mesh, "fully sharded", mlp_batch())[0], "p=bf16,c=bf16")
    with jax.set_mesh(mesh):
        assert_identical(step(state, None)[0].params, expected.params)


@pytest.mark.parametrize("told", ["by the arrays", "by jit"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_check_and_accumulation_gather_nothing_more_than_float32(layout, told):
    def plain_step(state, batch):
        state = state.apply_gradients(grads=jax.grad(mlp_loss)(state.params, batch))
        return jax.lax.with_sharding_constraint(state, shardings(mesh, layout, state))

    def gathers(step, state):
        if told == "by jit":
            layouts = (shardings(mesh, layout, state), batch["x"].sharding)
            lowered = jax.jit(step, in_shardings=layouts).lower(jax.device_get(state), mlp_batch(rows=128))
        else:
            lowered = jax.jit(step).lower(state, batch)
        found = re.findall(
            r"= \(?\w+\[([\d,]*)\]\S* (all-gather|all-to-all|collective-permute)\(", lowered.compile().as_text()
        )
        return collections.Counter(found)

    mesh = make_mesh()
    state, batch = placed(mesh, layout, mlp_batch(rows=128))
    plain = gathers(plain_step, state)
    for accumulate in (1, 2):
        step = mpjax.train_step(mlp_loss, accumulate=accumulate, weight="equal")
        assert not gathers(step, mpjax.initialize(state, "f32", loss_scale=8)) - plain


def test_shards_too_small_to_cut_are_explained():
    state, batch = placed(make_mesh(AxisType.Explicit), "data", mlp_batch(rows=8))
    with pytest.raises(mpjax.CheckError, match="16 rows"):
        mpjax.train_step(explicit_loss, accumulate=2, weight="equal")(mpjax.initialize(state), batch)


def spread(how, step):
    """`step` over four devices. It takes one state and the whole batch, and gives every replica's results."""
    if how == "pmap":
        mapped = jax.pmap(step, axis_name="data", in_axes=(None, 0), devices=jax.devices()[:4])
        return lambda state, batch: mapped(state, jax.tree.map(lambda x: x.reshape(4, -1, *x.shape[1:]), batch))

    def stacked(state, batch):
        results = step(state, batch)
        assert not any(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(results))
        return jax.tree.map(lambda x: x[None], results)

    mesh = jax.make_mesh((4,), ("data",), axis_types=(AxisType.Auto,))
    options = {"in_specs": (P(), P("data")), "out_specs": P("data"), "check_vma": how == "shard_map"}
    return jax.jit(jax.shard_map(stacked, mesh=mesh, **options))


def agreed(results):
    replicas = [jax.tree.map(lambda x, i=i: x[i], jax.device_get(results)) for i in range(4)]
    for replica in replicas[1:]:
        assert_identical(replica, replicas[0])
    return replicas[0]


manual = pytest.mark.parametrize("how", ["shard_map", "unchecked shard_map", "pmap"])


@manual
@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_gradient_is_that_of_the_mean_and_one_shard_s_overflow_skips_all(how, accumulate):
    step = spread(how, mpjax.train_step(mlp_loss, axis_name="data", accumulate=accumulate, weight="equal"))
    state = make_state(mlp_params(), TX, "f16")
    after, info = agreed(step(state, mlp_batch()))
    grads, expected = on_one_device("f16")
    assert relative_error(moved(state, after), grads) < 1e-4
    np.testing.assert_allclose([info.loss, info.grad_norm], [expected.loss, expected.grad_norm], rtol=1e-4)

    last, info = agreed(step(after, spoiled(mlp_batch(), "overflow")))
    assert (info.reason, last.mpjax.loss_scale.value) == (Reason.OVERFLOW, 2**15)
    assert_identical((last.params, last.opt_state), (after.params, after.opt_state))


@manual
def test_a_loss_that_averages_over_the_shards_itself(how):
    step = mpjax.train_step(lambda params, batch: jax.lax.pmean(mlp_loss(params, batch), "data"), axis_name="data")
    state = make_state(mlp_params(), TX, "f32")
    assert (
        relative_error(moved(state, agreed(spread(how, step)(state, mlp_batch()))[0]), on_one_device("f32")[0]) < 1e-5
    )


@manual
@pytest.mark.parametrize("accumulate", [1, 2])
def test_shards_count_by_their_weight_and_an_empty_one_for_nothing(how, accumulate):
    def loss(params, batch):
        return (masked_loss(params, batch),) * 2

    step = mpjax.train_step(loss, has_aux=True, axis_name="data", accumulate=accumulate, weight=real_rows)
    state, batch = make_state(mlp_params(), policy="f32"), mlp_batch() | {"mask": np.arange(32) < 17}
    after, info = agreed(spread(how, step)(state, batch))
    value, grads = jax.value_and_grad(masked_loss)(state.params, batch)
    assert relative_error(moved(state, after), grads) < 1e-5
    np.testing.assert_allclose([info.loss, info.aux], value, rtol=1e-5)


@manual
def test_batch_statistics_agree_and_match_one_device_when_synchronised(how):
    state = mpjax.initialize(norm_state(optax.sgd(1.0)), "f32")
    expected, _ = mpjax.train_step(norm_loss, mutable="batch_stats")(state, mlp_batch())
    for axis_name in (None, "data"):
        step = mpjax.train_step(
            functools.partial(norm_loss, axis_name=axis_name), mutable="batch_stats", axis_name="data"
        )
        after, _ = agreed(spread(how, step)(state, mlp_batch()))
        assert (
            relative_error(after.batch_stats["BatchNorm_0"]["mean"], expected.batch_stats["BatchNorm_0"]["mean"]) < 1e-5
        )
    assert relative_error(moved(state, after), moved(state, expected)) < 1e-5


@pytest.mark.parametrize("how", ["jit", "shard_map", "pmap"])
def test_four_float16_gradients_of_30000_are_summed_in_float32(how):
    def loss(params, x):  # Under a named axis the shards are averaged, so each gives four times its part.
        return (x @ params["w"]).sum() * (1 if how == "jit" else 4)

    state, x = make_state({"w": jnp.zeros((8, 8))}, policy="f16", loss_scale=1), jnp.full((4 * 30, 8), 1000.0)
    if how == "jit":
        after, _ = mpjax.train_step(loss)(state, jax.device_put(x, NamedSharding(make_mesh(), P("data"))))
    else:
        after, _ = agreed(spread(how, mpjax.train_step(loss, axis_name="data"))(state, x))
    assert (after.params["w"] == -120000).all()


def test_each_shard_draws_its_own_random_numbers():
    step = mpjax.train_step(lambda p, x, rng: (x.sum(), jax.random.uniform(rng, (1,))), has_aux=True, axis_name="data")
    run = spread("pmap", lambda state, x: step(state, x, rng=jax.random.key(0))[1].aux)
    assert len(np.unique(run(make_state({"w": jnp.ones(1)}), jnp.ones(4)))) == 4


def test_weights_sharded_by_hand_over_two_axes():
    def loss(params, batch):
        gather = functools.partial(jax.lax.all_gather, axis_name="model", tiled=True)
        return mlp_loss(jax.tree.map(lambda x: gather(x) if x.ndim == 2 else x, params), batch)

    state = make_state(mlp_params(), TX, "f32")
    specs = jax.tree.map(lambda x: P("model") if x.ndim == 2 else P(), state)
    step = jax.shard_map(
        mpjax.train_step(loss, axis_name=BOTH), mesh=make_mesh(), in_specs=(specs, P(BOTH)), out_specs=(specs, P())
    )
    (after, info), (grads, expected) = step(state, mlp_batch()), on_one_device("f32")
    assert relative_error(moved(state, after), grads) < 1e-5
    np.testing.assert_allclose(info.grad_norm, expected.grad_norm, rtol=1e-5)


def test_a_forgotten_axis_name_is_an_error_and_not_a_larger_gradient():
    with pytest.raises(ValueError, match=r"axis_name=\('data',\)"):
        spread("shard_map", mpjax.train_step(mlp_loss))(make_state(mlp_params()), mlp_batch())


@pytest.mark.parametrize("how", ["unchecked shard_map", "pmap"])
def test_so_it_is_where_jax_does_not_track_what_varies(how):
    with pytest.raises(ValueError, match=r"replica of its own.*axis_name=\('data',\)"):
        spread(how, mpjax.train_step(mlp_loss))(make_state(mlp_params()), mlp_batch())


@pytest.mark.parametrize("check_vma", [False, True])
@pytest.mark.parametrize("options", [{"axis_name": ()}, {"axis_name": "data", "separate": "model"}])
def test_separate_replicas_on_request(options, check_vma):
    def run(x):
        state, _ = mpjax.train_step(lambda p, x: (p["w"] * x).sum(), **options)(make_state({"w": jnp.zeros((1, 1))}), x)
        return state.params["w"]

    x = jnp.arange(8.0).reshape(4, 2).at[0, 1].set(jnp.nan)
    found = jax.jit(jax.shard_map(run, mesh=make_mesh(), in_specs=P(*BOTH), out_specs=P(*BOTH), check_vma=check_vma))(x)
    shared = jnp.broadcast_to(x.mean(0), x.shape) if options["axis_name"] else x
    np.testing.assert_array_equal(found, -np.nan_to_num(shared))


def test_a_state_that_is_already_replicated_for_pmap():
    plain = TrainState.create(apply_fn=None, params=mlp_params(), tx=TX)
    state = mpjax.initialize(jax.pmap(lambda _: plain)(jnp.arange(8)), "f16")
    step, batch = mpjax.train_step(mlp_loss, axis_name="data"), jax.tree.map(lambda x: x.reshape(8, 4, -1), mlp_batch())
    _, info = jax.pmap(step, axis_name="data")(state, batch)
    np.testing.assert_allclose(info.loss, on_one_device("f16")[1].loss, rtol=1e-5)
    with pytest.raises(ValueError, match="unreplicate"):
        step(state, batch)


@pytest.mark.parametrize("how", ["fully sharded", "explicit", "shard_map", "pmap"])
def test_a_transformer_with_its_fused_kernels(how):
    def loss(params, tokens):
        logits = model.apply(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    model, tokens = Transformer(width=32, depth=1, heads=2), np.random.default_rng(0).integers(128, size=(16, 17))
    state = make_state(model.init(jax.random.key(0), tokens[:, :-1]), policy="f16")
    options = {"accumulate": 2, "weight": "equal"}
    if how == "fully sharded":
        rows = NamedSharding(make_mesh(), P("data"))
        layout = jax.tree.map(lambda x: rows if x.ndim and len(x) % 4 == 0 else rows.update(spec=P()), state)
        after, _ = mpjax.train_step(loss, **options)(jax.device_put(state, layout), jax.device_put(tokens, rows))
    elif how == "explicit":
        with jax.set_mesh(make_mesh(AxisType.Explicit)):
            step = mpjax.train_step(jax.sharding.auto_axes(loss, out_sharding=P()), **options)
            after, _ = step(jax.device_put(state, P()), jax.device_put(tokens, P("data")))
    else:
        after, _ = agreed(spread(how, mpjax.train_step(loss, axis_name="data", **options))(state, tokens))
    assert relative_error(moved(state, after), jax.jit(jax.grad(loss))(state.params, tokens)) < 2e-3


@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "weight": "equal"}])
def test_statistics_keep_their_sharding_after_a_tensor_parallel_layer(options):
    def loss(params, stats, x):
        hidden = x @ params["w"]
        return jnp.square(hidden).mean(), {"mean": 0.5 * (stats["mean"] + hidden.mean(0))}

    def run(place):
        fields = {"params": {"w": place(jnp.eye(16), P(None, "m"))}, "batch_stats": {"mean": place(jnp.ones(16), P())}}
        state = mpjax.initialize(NormState.create(apply_fn=None, tx=optax.sgd(1.0), **fields))
        step = mpjax.train_step(loss, mutable="batch_stats", **options)
        return step(state, place(mlp_batch()["x"], P("d")))[0].batch_stats["mean"]

    with jax.set_mesh(jax.make_mesh((4, 2), ("d", "m"), (jax.sharding.AxisType.Explicit,) * 2)):
        found = run(jax.device_put)
    assert found.sharding.is_fully_replicated
    np.testing.assert_allclose(found, run(lambda x, _: x), atol=1e-6)
