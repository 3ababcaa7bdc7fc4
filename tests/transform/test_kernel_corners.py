"""Inputs on which a fused attention or a chunked loss could differ from the program that it replaces."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mpjax
from tests.transform import helpers
from tests.transform.generators.contract import derivatives, plain_casts
from tests.transform.helpers import normal


def error(found, expected):
    """That of the worst leaf."""
    return np.max(jax.tree.leaves(jax.tree.map(helpers.error, found, expected)))


def gradient_error(loss, *args, policy="bf16"):
    """XLA would skip some roundings on the CPU that a card's kernels make."""
    mixed = jax.jit(mpjax.grad(loss, policy), compiler_options={"xla_allow_excess_precision": False})
    return error(mixed(*args), jax.jit(jax.grad(loss))(*args))


def test_left_padding_does_not_spoil_attention_with_dropout():
    real, kept = jnp.arange(256)[None] >= 20, np.random.default_rng(0).random((1, 256, 256)) < 0.9

    def loss(p, x, real):
        q, k, v = x @ p["q"], x @ p["k"], x @ p["v"]
        weights = jax.nn.softmax(jnp.where(real[:, None], q @ k.swapaxes(1, 2) / 4, -1e9))
        return jnp.where(real[..., None], jnp.where(kept, weights / 0.9, 0) @ v * normal(1, 1, 256, 16), 0).sum()

    params = {name: normal(i, 16, 16, scale=0.25) for i, name in enumerate("qkv")}
    assert gradient_error(loss, params, jnp.where(real[..., None], normal(9, 1, 256, 16), -999.0), real) < 0.04


@pytest.mark.parametrize(("compute", "junk"), [("bf16", np.nan), ("bf16", 1e20), ("f16", -9999.0)])
def test_keys_hidden_by_where_stay_hidden(compute, junk):
    def attend(q, k, v, real):
        return jax.nn.softmax(jnp.where(real, q @ k.swapaxes(1, 2), -1e9)) @ v

    q, k, v = (normal(i, 2, 8, 64) for i in range(3))
    args = q, k.at[:, 5:].set(junk), v, jnp.arange(8) < 5
    assert error(jax.jit(mpjax.autocast(attend, compute))(*args), attend(*args)) < 0.05


@pytest.mark.parametrize("fill", [-1e9, -1e20])
def test_a_masked_row_that_is_scaled_afterwards_with_dropout(fill):
    kept, real = np.random.default_rng(0).random((2, 256, 256)) < 0.9, jnp.array([[False], [True]]).repeat(256, 1)

    def attend(q, k, v, real):
        scores = (q @ k.swapaxes(1, 2) + (1.0 - real[:, None]) * fill) / 128**0.5
        return jnp.where(kept, jax.nn.softmax(scores) / 0.9, 0) @ v

    args = *(normal(i, 2, 256, 12) for i in range(3)), real
    assert error(jax.jit(mpjax.autocast(attend))(*args)[0], jax.jit(attend)(*args)[0]) < 0.02


def test_a_fully_masked_row_that_mixes_where_and_an_added_input():
    def loss(p, padding):
        scores = jnp.where(np.tri(8, dtype=bool), p["q"] @ p["k"].swapaxes(1, 2) / 4 + padding[:, None], -1e9)
        return (jax.nn.softmax(scores) @ p["v"] * normal(5, 2, 8, 16)).sum()

    padding = jnp.where(jnp.arange(8) >= jnp.array([[3], [0]]), 0.0, -1e9)
    assert gradient_error(loss, {name: normal(i, 2, 8, 16) for i, name in enumerate("qkv")}, padding) < 0.03


def test_a_table_that_hides_a_whole_row():
    def loss(p, table):
        scores = p["q"] @ p["k"].swapaxes(1, 2) / 4 + table[np.arange(8)[:, None] - np.arange(8) + 7]
        return (jax.nn.softmax(scores) @ p["v"] * normal(5, 2, 8, 16)).sum()

    table = jnp.where(jnp.arange(15) > 7, 0.0, -1e9)  # each query sees only earlier keys, and the first sees none
    assert gradient_error(loss, {name: normal(i, 2, 8, 16) for i, name in enumerate("qkv")}, table) < 0.03


def test_peaked_logits():
    h, w = normal(0, 256, 32), normal(1, 32, 1024, scale=50 / 32**0.5)
    labels = np.argmax(h @ w, -1)

    def loss(w):
        return optax.softmax_cross_entropy_with_integer_labels(h @ w, labels).mean()

    assert error(mpjax.value_and_grad(loss, mpjax.Policy(fuse=False))(w)[0], loss(w)) < 0.02
    assert error(mpjax.value_and_grad(loss)(w)[0], loss(w)) < 0.02


def test_an_out_of_range_index_label_has_the_gradient_that_jax_gives():
    def loss(w, h, labels):
        return -jax.nn.log_softmax(h @ w)[jnp.arange(256), labels].mean()

    labels = jnp.arange(256).at[::3].set(1024)
    assert gradient_error(loss, normal(1, 16, 1024, scale=0.25), normal(0, 256, 16), labels) < 0.02


def test_a_long_causal_mask_is_traced_without_building_it():
    code = """if True:
        import resource; resource.setrlimit(resource.RLIMIT_DATA, (6 << 30, 6 << 30))
        import jax, jax.numpy as jnp, mpjax
        T = 131072
        def loss(q):
            scores = jnp.where(jnp.tril(jnp.ones((T, T), bool)), q @ q.swapaxes(1, 2) / 8, -1e9)
            return (jax.nn.softmax(scores) @ q).sum()
        jax.eval_shape(jax.grad(loss), q := jax.ShapeDtypeStruct((2, T, 64), jnp.float32))
        jax.eval_shape(mpjax.value_and_grad(loss), q)
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, [line for line in done.stderr.splitlines() if "Error" in line]


def test_keys_that_share_a_large_bias():
    def loss(p, x, bias):
        scores = jnp.where(jnp.tri(128, dtype=bool), (x @ p["q"]) @ (x @ p["k"] + bias).T / 32**0.5, -1e9)
        return jnp.square(jax.nn.softmax(scores) @ (x @ p["v"]) - normal(5, 128, 32)).mean()

    params = {name: normal(i, 32, 32, scale=32**-0.5) for i, name in enumerate("qkv")}
    assert gradient_error(loss, params, normal(3, 128, 32), normal(4, 32, scale=300 / 32**0.5)) < 0.03


def test_sampling_and_training_give_the_same_log_probabilities():
    def log_probs(p, x, tokens):
        h = jax.nn.standardize(x + jax.nn.gelu(x @ p["up"]) @ p["down"])
        return jnp.take_along_axis(jax.nn.log_softmax(h @ p["head"]), tokens[:, None], -1)[:, 0]

    def loss(p, x, tokens, old):
        ratio = jnp.exp(log_probs(p, x, tokens) - old)
        return -jnp.clip(ratio, 0.8, 1.2).mean(), ratio

    head = normal(2, 64, 2048, scale=0.5) + normal(3, 64, 1)
    args = (
        {"up": normal(0, 64, 128, scale=0.12), "down": normal(1, 128, 64, scale=0.09), "head": head},
        normal(4, 512, 64),
        jnp.arange(512),
    )
    old = jax.jit(mpjax.autocast(log_probs))(*args)
    assert abs(jax.jit(mpjax.value_and_grad(loss, has_aux=True))(*args, old)[0][1] - 1).max() < 0.002


@pytest.mark.parametrize("offset", [3, 10])
def test_keys_and_values_that_share_an_offset(offset):
    """cuDNN's backward pass sums the cotangent times the rounded output, which magnifies what is shared."""

    def loss(p):
        return (jax.nn.softmax(p["q"] @ p["k"].swapaxes(1, 2) / 8) @ p["v"] * normal(3, 2, 128, 64)).sum()

    arrays = {name: normal(i, 2, 128, 64) + offset * (name != "q") for i, name in enumerate("qkv")}
    assert gradient_error(loss, arrays) < helpers.TOLERANCE["bf16"]
    assert gradient_error(loss, arrays, policy=mpjax.Policy(disable="centring")) > 0.03


@pytest.mark.parametrize(("causal", "offset"), [(False, 0), (True, 0), (False, 1), (False, 10)])
def test_centring_costs_no_accuracy_where_many_keys_are_averaged(causal, offset):
    """A centre that the values do not share would be far larger than their average, and take its digits."""

    def attend(p):
        scores = p["q"] @ p["k"].swapaxes(1, 2) / 8
        return jax.nn.softmax(jnp.where(np.tri(1024, dtype=bool), scores, -1e9) if causal else scores) @ p["v"]

    arrays = {name: normal(i, 2, 1024, 64) + offset * (name != "q") for i, name in enumerate("qkv")}
    exact, plain, found = (
        derivatives(f, 1)(arrays) for f in (attend, plain_casts(attend, "bf16"), mpjax.autocast(attend))
    )
    for name in ("value", "gradient"):
        for true, cast, got in zip(*(jax.tree.leaves(run[name]) for run in (exact, plain, found))):
            assert error(got, true) < error(cast, true), name


def scanned_attention(p):
    def layer(q, _):
        scores = q @ p["k"].swapaxes(1, 2) / 4 + jnp.where(np.tri(12, dtype=bool) & (jnp.arange(12) >= 4), 0, -1e9)
        return jnp.tanh(jax.nn.softmax(scores) @ p["v"]), None

    return jax.lax.scan(layer, p["q"], length=2)[0]


def scanned_loss(p):
    def add(total, h):
        return total + (optax.softmax_cross_entropy_with_integer_labels(h @ p["w"], jnp.arange(256)) ** 2).sum(), None

    return jax.lax.scan(add, 0.0, p["h"])[0]


@pytest.mark.parametrize(
    ("fun", "shapes"),
    [(scanned_attention, dict.fromkeys("qkv", (2, 12, 16))), (scanned_loss, {"h": (2, 256, 32), "w": (32, 1024)})],
)
def test_a_second_derivative_through_a_scan(fun, shapes):
    """JAX drops a `custom_jvp` from a scan's body once it has differentiated it."""
    params = {name: normal(i, *shape, scale=0.5) for i, (name, shape) in enumerate(shapes.items())}
    assert helpers.fusions(fun, params)
    assert error(derivatives(mpjax.autocast(fun), 2)(params), derivatives(fun, 2)(params)) < helpers.TOLERANCE["bf16"]


@pytest.mark.parametrize(("name", "junk", "policy"), [("v", 1e6, "f16"), ("q", np.nan, "bf16")])
def test_the_tangent_of_junk_reaches_no_result(name, junk, policy):
    """The last four keys are padding, and so is the whole second example."""
    real = jnp.arange(12) < jnp.array([8, 0])[:, None]

    def attend(p, real):
        scores = jnp.where(real[:, None], p["q"] @ p["k"].swapaxes(1, 2) / 4, -1e9)
        return jax.nn.softmax(scores) @ p["v"]

    arrays = {name: normal(i, 2, 12, 16) for i, name in enumerate("qkv")}
    arrays[name] = arrays[name].at[np.s_[0, 8:] if name == "v" else 1].set(junk)
    found, expected = (
        jax.jit(lambda p, real, fun=fun: jax.jvp(lambda p: fun(p, real), (p,), (p,)))(arrays, real)
        for fun in (mpjax.autocast(attend, policy), attend)
    )
    assert error(found, expected) < helpers.TOLERANCE[policy]
