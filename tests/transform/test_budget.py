"""`memory=`: the same results from less memory."""

import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import mpjax
from mpjax._transform.storage.budget import as_budget
from tests.transform.helpers import error, normal, products

LAYERS, WIDTH = 4, 32
PARAMS = {name: normal(i, LAYERS, WIDTH, WIDTH, scale=0.15) for i, name in enumerate(("q", "k", "up", "down"))}
X = normal(9, 8, 64, WIDTH)


def block(x, layer):
    w, key = layer
    h = jax.nn.standardize(x)
    x = x + jax.nn.softmax(h @ w["q"] @ (h @ w["k"]).swapaxes(1, 2) / 8) @ h
    h = jax.nn.gelu(jax.nn.standardize(x) @ w["up"]) @ w["down"]
    return x + jnp.where(jax.random.bernoulli(key, 0.9, h.shape), h, 0)


def unrolled(params, x, block=block):
    for i, key in enumerate(jax.random.split(jax.random.key(0), LAYERS)):
        x = block(x, ({name: w[i] for name, w in params.items()}, key))
    return jnp.mean(x**2)


def scanned(params, x):
    keys = jax.random.split(jax.random.key(0), LAYERS)
    return jnp.mean(jax.lax.scan(lambda x, layer: (block(x, layer), None), x, (params, keys))[0] ** 2)


def called(params, x):
    return unrolled(params, x, jax.jit(block))


def state_of(params=PARAMS, tx=optax.adam(1e-3)):  # noqa: B008
    return mpjax.initialize(TrainState.create(apply_fn=None, params=params, tx=tx))


def least(call):
    with pytest.raises(ValueError, match="cannot be met") as raised:
        call()
    return re.search(r"The least that can is (\S+ \w+)", str(raised.value))[1]


@pytest.mark.parametrize("loss", [unrolled, scanned, called])
def test_the_least_budget_changes_no_result(loss):
    memory = least(lambda: jax.eval_shape(mpjax.value_and_grad(loss, memory="1KiB"), PARAMS, X))
    lean, fast = mpjax.value_and_grad(loss, memory=memory), mpjax.value_and_grad(loss)
    assert len(products(lean, PARAMS, X)) > len(products(fast, PARAMS, X)) / (1 if loss is not called else LAYERS)
    (value, grads), (expected, expected_grads) = jax.jit(lean)(PARAMS, X), jax.jit(fast)(PARAMS, X)
    np.testing.assert_allclose(value, expected, rtol=1e-6)
    assert error(grads, expected_grads) < 1e-4


@pytest.mark.parametrize("loss", [unrolled, scanned])
def test_a_larger_budget_adds_less_arithmetic(loss):
    def report(memory):
        return mpjax.explain(mpjax.train_step(loss, donate=True, memory=memory))(state_of(), X)

    most, lowest = report(None), report(least(lambda: report("1KiB")))
    middle = report((most.peak_bytes + lowest.peak_bytes) // 2)
    assert lowest.peak_bytes <= middle.peak_bytes <= middle.budget_bytes < most.peak_bytes
    assert lowest.added_flops >= middle.added_flops >= most.added_flops == 0
    assert lowest.added_flops > 0


def test_the_report_splits_the_peak_and_draws_it():
    step, shapes = mpjax.train_step(scanned, memory="1GiB"), jax.eval_shape(lambda: (state_of(), X))
    report, weights = mpjax.explain(step)(*shapes), sum(w.nbytes for w in PARAMS.values())
    parts = [value for name, value in report.to_dict().items() if name.endswith("_bytes")][1:-1]
    assert (report.weights_bytes, report.optimizer_bytes) == (weights, 2 * weights + 4)
    assert sum(parts) == report.peak_bytes and report.saved_bytes > X.nbytes
    assert "budget of 1 GiB" in str(report)
    assert [line.get_label() for line in report.plot().axes[0].lines][-1] == "budget"


def test_one_device_of_a_mesh():
    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:4])
    state = jax.device_put(state_of(), jax.NamedSharding(mesh, jax.P()))
    explain = mpjax.explain(mpjax.train_step(scanned))
    whole, part = explain(state_of(), X), explain(state, jax.device_put(X, jax.NamedSharding(mesh, jax.P("d"))))
    assert part.weights_bytes == whole.weights_bytes
    assert part.saved_bytes == pytest.approx(whole.saved_bytes / 4, rel=0.1)


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
def test_a_budget_on_a_mesh_with_a_carried_key(kind):
    def loss(params, x):
        def layer(carry, w):
            key, own = jax.random.split(carry[1])
            h = jax.nn.gelu(jax.nn.standardize(carry[0]) @ w["up"]) @ w["down"]
            return (carry[0] + h * jax.random.bernoulli(own, 0.9, h.shape[1:]), key), None

        return jnp.mean(jax.lax.scan(layer, (x, jax.random.key(0)), params)[0][0] ** 2)

    specs, types = (jax.P(), jax.P("d")), (getattr(jax.sharding.AxisType, kind.replace("Manual", "Auto")),)
    mapped = jax.shard_map(lambda *args: jax.lax.pmean(loss(*args), "d"), in_specs=specs, out_specs=jax.P())
    with jax.set_mesh(jax.make_mesh((4,), ("d",), types, devices=jax.devices("cpu")[:4])):
        args = jax.device_put(({name: PARAMS[name] for name in ("up", "down")}, X), specs)

        def gradient(memory):
            return jax.jit(mpjax.grad(mapped if kind == "Manual" else loss, memory=memory))(*args)

        assert error(gradient(least(lambda: gradient("1KiB"))), gradient(None)) < 1e-4


def test_the_nnx_step_with_micro_batches():
    def loss(model, x):
        return scanned({name: w[...] for name, w in model.items()}, x)

    def run(memory):
        model = nnx.Dict({name: nnx.Param(w) for name, w in PARAMS.items()})
        optimizer = mpjax.nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param)
        step = mpjax.nnx.train_step(loss, accumulate=2, weight="equal", memory=memory)
        added = mpjax.explain(step)(model, optimizer, X).added_flops
        step(model, optimizer, X)
        return added, {name: w[...] - PARAMS[name] for name, w in model.items()}

    (added, found), (_, expected) = run(least(lambda: run("1KiB"))), run(None)
    assert added > 0 and error(found, expected) < 1e-4


def test_a_step_fits_itself_to_the_card(monkeypatch):
    peak = mpjax.explain(mpjax.train_step(scanned))(state_of(), X).peak_bytes
    card = types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": int(0.9 * peak)})
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    with pytest.warns(UserWarning, match="recomputes part of its forward pass"):
        assert mpjax.explain(mpjax.train_step(scanned))(state_of(), X).peak_bytes <= 0.9 * peak
    assert as_budget("step", " 50 % ").limit == int(0.9 * peak) // 2


def test_a_budget_that_cannot_be_met_says_what_would_help():
    with pytest.raises(ValueError, match=r"least that can is .* donate=True.*accumulate=.*bf16.*shard"):
        mpjax.train_step(scanned, memory="10KiB").trace(state_of(), X)
    with pytest.raises(ValueError, match="reports no memory limit"):
        mpjax.train_step(scanned, memory="80%").trace(state_of(), X)


@pytest.mark.parametrize(
    ("memory", "expected"),
    [
        ("21GiB", 21 * 2**30),
        (" 21 GB", 21 * 10**9),
        ("21gib", 21 * 2**30),
        ("1.5G", 15 * 10**8),
        ("512MiB", 2**29),
        ("2,048 mib", 2**31),
        ("16Gi", 2**34),
        (2**33, 2**33),
        (2e10, 2 * 10**10),
        (np.int64(4096), 4096),
        ("4096 bytes", 4096),
    ],
)
def test_sizes(memory, expected):
    assert as_budget("step", memory).limit == expected


@pytest.mark.parametrize("memory", ["lots", "", "-1GiB", "0GiB", "120%", "2,5GiB", 21, 0.8, float("nan"), True, [1]])
def test_bad_sizes(memory):
    with pytest.raises((TypeError, ValueError), match="train_step: memory"):
        mpjax.train_step(scanned, memory=memory)
