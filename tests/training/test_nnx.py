import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import mpjax
from mpjax import Reason
from tests.training.helpers import assert_identical, mlp_batch, relative_error, spoiled


class Net(nnx.Module):
    def __init__(self, rate=0.25):
        rngs = nnx.Rngs(params=0, dropout=1)
        self.hidden, self.out = nnx.Linear(16, 32, rngs=rngs), nnx.Linear(32, 8, rngs=rngs)
        self.norm, self.drop = nnx.BatchNorm(32, momentum=0.9, rngs=rngs), nnx.Dropout(rate, rngs=rngs)
        self.mask, self.calls = nnx.Variable(jnp.array([0, -jnp.inf])), jnp.int32(0)

    def __call__(self, x):
        self.calls += 1
        return self.out(self.drop(jnp.tanh(self.norm(self.hidden(x)))))


def loss_fn(model, batch):
    return jnp.square(model(batch["x"]) - batch["y"]).mean()


def setup(policy="bf16", tx=None, wrt=nnx.Param, model=None):
    model = model or Net()
    return model, mpjax.nnx.Optimizer(model, tx or optax.adam(1e-2), wrt=wrt, policy=policy)


def snapshot(node, *filters):
    return jax.tree.map(np.array, nnx.as_pure(nnx.state(node, *(filters or [nnx.Not(nnx.RngKey)]))))


@pytest.mark.parametrize("donate", [False, True])
def test_matches_plain_nnx(donate):
    @nnx.jit
    def plain_step(model, optimizer, batch):
        optimizer.update(model, nnx.grad(loss_fn)(model, batch))

    tx, plain = optax.sgd(0.1, momentum=0.9), Net()
    plain_optimizer = nnx.Optimizer(plain, tx, wrt=nnx.Param)
    (model, optimizer), step = setup("f32", tx), mpjax.nnx.train_step(loss_fn, donate=donate)
    for seed in range(3):
        plain_step(plain, plain_optimizer, mlp_batch(seed))
        step(model, optimizer, mlp_batch(seed))
    for kind in (nnx.Param, nnx.BatchStat, nnx.RngCount):
        assert relative_error(snapshot(model, kind), snapshot(plain, kind)) < 1e-5
    assert relative_error(snapshot(optimizer.opt_state), snapshot(plain_optimizer.opt_state)) < 1e-5
    assert (model.mask[...].tolist(), model.calls) == ([0, -np.inf], 3)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_overflow_changes_nothing_but_the_step_and_the_random_streams(accumulate):
    model, optimizer = setup("f16")
    step = mpjax.nnx.train_step(loss_fn, accumulate=accumulate, weight="equal")
    assert not step(model, optimizer, mlp_batch()).skipped
    before = snapshot(model, nnx.Param, nnx.BatchStat), snapshot(optimizer.opt_state)
    assert step(model, optimizer, spoiled(mlp_batch(), "overflow")).reason == Reason.OVERFLOW
    assert_identical((snapshot(model, nnx.Param, nnx.BatchStat), snapshot(optimizer.opt_state)), before)
    assert (optimizer.step[...], model.drop.rngs.count[...]) == (2, 2 * accumulate)
    info = step(model, optimizer, mlp_batch())
    assert (bool(info.skipped), info.loss_scale, optimizer.mpjax.skipped[...]) == (False, 2**15, 1)
    assert optimizer.opt_state[0].count[...] == 2


def test_traces_once_follows_eval_mode_and_runs_inside_nnx_jit():
    traces = []
    step = mpjax.nnx.train_step(lambda model, batch: (traces.append(1), loss_fn(model, batch))[1])
    model, optimizer = setup()
    for _ in range(3):
        step(model, optimizer, mlp_batch())
    assert len(traces) == 1
    model.eval()
    stats, weights = snapshot(model, nnx.BatchStat), snapshot(model, nnx.Param)
    nnx.jit(step)(model, optimizer, mlp_batch())
    assert_identical(snapshot(model, nnx.BatchStat), stats)
    assert optimizer.step[...] == 4
    assert relative_error(snapshot(model, nnx.Param), weights) > 0


def test_a_frozen_half_base_is_not_even_copied():
    model = Net()
    model.hidden = mpjax.to(model.hidden, "bf16")
    with pytest.raises(mpjax.CheckError, match="hidden/kernel"):
        setup(model=model)
    _, optimizer = setup(model=model, wrt=nnx.All(nnx.Param, nnx.PathContains("out")))
    base, head = model.hidden.kernel.get_value(), model.out.kernel[...]
    mpjax.nnx.train_step(loss_fn)(model, optimizer, mlp_batch())
    assert model.hidden.kernel.get_value() is base
    assert not np.array_equal(model.out.kernel[...], head)


def test_keep_matches_attribute_paths():
    losses = [
        float(mpjax.nnx.train_step(loss_fn)(*setup(policy), mlp_batch()).loss)
        for policy in ("f32", mpjax.Policy(keep=("^hidden/kernel$", "^out/")), "bf16")
    ]
    assert losses[1] == pytest.approx(losses[0], rel=1e-6)
    assert losses[2] != pytest.approx(losses[0], rel=1e-6)


def test_nnx_objects_among_the_arguments_are_updated_and_keys_are_folded():
    def loss(model, batch, rngs, factor, rng):
        return factor * loss_fn(model, batch), (rngs.normal(()), jax.random.normal(rng))

    step, rngs, (model, optimizer) = mpjax.nnx.train_step(loss, has_aux=True), nnx.Rngs(7), setup()
    draws = [step(model, optimizer, mlp_batch(), rngs, 2.0, rng=jax.random.key(0)).aux for _ in range(2)]
    assert len(set(np.ravel(draws))) == 4
    assert rngs.default.count[...] == 2


def test_scanned_layers_tied_weights_and_sown_values():
    class Deep(nnx.Module):
        def __init__(self):
            self.layers = nnx.vmap(lambda key: nnx.Linear(16, 16, rngs=nnx.Rngs(key)))(
                jax.random.split(jax.random.key(0))
            )
            self.first = self.last = nnx.Linear(16, 16, rngs=nnx.Rngs(1))

        def __call__(self, x):
            x = nnx.scan(lambda x, layer: jnp.tanh(layer(x)), out_axes=nnx.Carry)(self.first(x), self.layers)
            self.largest = nnx.Intermediate(x.max())
            return self.last(x)[:, :8]

    model, optimizer = setup("f32", optax.sgd(1.0), model=Deep())
    plain = Deep()
    expected = jax.tree.map(np.subtract, snapshot(plain), nnx.as_pure(nnx.grad(loss_fn)(plain, mlp_batch())))
    mpjax.nnx.train_step(loss_fn)(model, optimizer, mlp_batch())
    assert relative_error(snapshot(model, nnx.Param), expected) < 1e-5
    assert model.first is model.last
    assert 0 < nnx.pop(model, nnx.Intermediate)["largest"].get_value() < 1


def test_weights_stored_in_bfloat16_and_an_overridden_update():
    class Doubling(mpjax.nnx.Optimizer):
        def update(self, model, grads):
            return super().update(model, jax.tree.map(lambda g: 2 * g, grads))

    model = nnx.Linear(64, 64, use_bias=False, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    optimizer = Doubling(model, optax.sgd(5e-4, momentum=0.0), wrt=nnx.Param, policy=mpjax.Policy(param="bf16"))
    step = mpjax.nnx.train_step(lambda model, x: model(x).sum())
    for _ in range(100):
        step(model, optimizer, np.ones((1, 64), np.float32))
    assert model.kernel.dtype == optimizer.opt_state[0].trace["kernel"].dtype == jnp.bfloat16
    assert np.asarray(model.kernel[...], np.float64).mean() == pytest.approx(0.9, abs=1e-3)


def test_restores_its_own_state_and_a_plain_optimizer_s():
    step, (model, optimizer) = mpjax.nnx.train_step(loss_fn), setup("f16")
    step(model, optimizer, mlp_batch())
    step(model, optimizer, spoiled(mlp_batch(), "overflow"))
    saved = nnx.to_pure_dict(nnx.state(optimizer))
    _, fresh = setup("f16")
    nnx.update(fresh, saved)
    assert_identical(snapshot(fresh), snapshot(optimizer))
    _, other = setup("bf16")
    nnx.update(other, {name: saved[name] for name in ("step", "opt_state")})
    assert (bool(step(model, other, mlp_batch()).skipped), other.opt_state[0].count[...]) == (False, 2)


def test_under_shard_map_replicas_agree_and_drop_different_units():
    def loss(model, batch):
        return loss_fn(model, batch), model.drop(jnp.ones((1, 64)))

    mesh = jax.make_mesh((4,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    step, (model, optimizer) = mpjax.nnx.train_step(loss, has_aux=True, axis_name="data"), setup("f16")

    @nnx.jit
    @nnx.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P(), jax.P("data")), out_specs=(jax.P(), jax.P("data")))
    def sharded(model, optimizer, batch):
        info = step(model, optimizer, batch)
        return info.skipped, info.aux

    skipped, masks = sharded(model, optimizer, mlp_batch())
    assert (bool(skipped), len(np.unique(masks, axis=0))) == (False, 4)
    assert sharded(model, optimizer, spoiled(mlp_batch(), "overflow"))[0]


def test_a_plain_optimizer_is_refused():
    model = Net()
    with pytest.raises(TypeError, match=r"mpjax\.nnx\.Optimizer"):
        mpjax.nnx.train_step(loss_fn)(model, nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param), mlp_batch())


def linear_with_optimizer(key):
    model = nnx.Linear(8, 8, rngs=nnx.Rngs(key))
    return model, mpjax.nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)


def test_a_variable_that_the_loss_pops_is_gone():
    model, optimizer = linear_with_optimizer(0)
    model.penalty = nnx.Intermediate(jnp.float32(100))
    step = mpjax.nnx.train_step(lambda m, x: m(x).mean() + sum(jax.tree.leaves(nnx.pop(m, nnx.Intermediate))))
    assert [float(step(model, optimizer, jnp.zeros((2, 8))).loss) > 50 for _ in range(2)] == [True, False]


def test_an_ensemble_trains_under_nnx_vmap():
    keys, x = jax.random.split(jax.random.key(0), 2), jnp.ones((2, 4, 8))
    step = mpjax.nnx.train_step(lambda model, x: jnp.square(model(x)).mean())
    ensemble, one = nnx.vmap(linear_with_optimizer)(keys), linear_with_optimizer(keys[1])
    nnx.vmap(step)(*ensemble, x)
    step(*one, x[1])
    np.testing.assert_allclose(ensemble[0].kernel[1], one[0].kernel[...], atol=1e-6)


@pytest.mark.parametrize(("reset", "count"), [(False, 12), (True, 6)])
def test_an_average_counts_every_shard(reset, count):
    def loss(model, batch, metric):
        if reset:
            metric.reset()
        metric.update(values=batch[:, 0], mask=batch[:, 0] < 6)
        return model(batch).mean()

    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:4])
    specs, metric = (jax.P(), jax.P(), jax.P("d"), jax.P()), nnx.metrics.Average()
    step = nnx.shard_map(mpjax.nnx.train_step(loss, axis_name="d"), mesh=mesh, in_specs=specs, out_specs=jax.P())
    for _ in range(2):
        step(*linear_with_optimizer(0), jnp.arange(16.0)[:, None] * jnp.ones(8), metric)
    assert (metric.compute(), metric.count[...]) == (2.5, count)
