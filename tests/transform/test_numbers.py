"""Small inputs on which casting inputs, or a list of operations, goes wrong."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import mpjax
from tests.transform.helpers import HALVES, TOLERANCE, assert_matches_float32, error, normal, products, tuned

both = pytest.mark.parametrize("policy", HALVES)


def run(fun, policy, *args):
    assert policy in products(mpjax.autocast(fun, policy), *args)
    return jax.jit(mpjax.autocast(fun, policy))(*args)


def test_scores_beyond_float16_reach_the_softmax():
    q, k = jnp.full((1, 64), 40.0), jnp.full((4, 64), 40.0)
    np.testing.assert_array_equal(run(lambda q, k: jax.nn.softmax(q @ k.T / 8), "f16", q, k), np.full((1, 4), 0.25))


@pytest.mark.parametrize(("entry", "total"), [(25.0, 80000), (40.0, 142400)])
def test_a_residual_sum_passes_the_range_of_float16(entry, total):
    def fun(x, w, residual):
        stream = x @ w + residual
        return (stream / 1024) @ jnp.eye(8) * 1024

    found = run(fun, "f16", jnp.full((2, 64), entry), jnp.full((64, 8), entry), jnp.full((2, 8), 40000.0))
    np.testing.assert_allclose(found, total, rtol=1e-3)


@both
@pytest.mark.parametrize("masking", ["add", "where"])
def test_a_fully_masked_row(policy, masking):
    mask = jnp.tril(jnp.ones((8, 8))).at[3].set(0)

    def loss(qk, mask):
        scores = qk[0] @ qk[1].T / 4
        scores = scores + (1 - mask) * -1e9 if masking == "add" else jnp.where(mask, scores, -1e9)
        return (jax.nn.softmax(scores) * jnp.arange(8)).sum()

    assert_matches_float32(loss, normal(0, 2, 8, 16), mask, policy=policy)


def test_a_zero_row_divided_by_a_tiny_norm():
    def fun(x, w):
        y = x @ w
        return y / jnp.maximum(jnp.linalg.norm(y, axis=-1, keepdims=True), 1e-12)

    np.testing.assert_array_equal(run(fun, "f16", jnp.zeros((2, 8)), normal(0, 8, 8)), 0)


@both
def test_a_hand_written_layer_norm(policy):
    def fun(x, w):
        y = x @ w
        normalised = (y - y.mean()) * lax.rsqrt((y**2).mean() - y.mean() ** 2)
        return jnp.tile(normalised, 2) @ jnp.eye(8, 4)

    found = run(fun, policy, jnp.array([296.0, 304, 296, 304, 0, 0, 0, 0]), jnp.eye(8, 4))
    np.testing.assert_allclose(found, [-1, 1, -1, 1], atol=1e-3)


@both
@pytest.mark.parametrize("outer", [lambda p, f: jnp.einsum("i,j->ij", p, f), lambda p, f: p[:, None] @ f[None]])
def test_rotary_angles(policy, outer):
    args = jnp.arange(4096.0), 10000.0 ** -(jnp.arange(32) / 32)
    found = mpjax.autocast(lambda p, f: jnp.sin(outer(p, f)), policy)(*args)
    np.testing.assert_allclose(found, jnp.sin(outer(*args)), atol=1e-3)


@both
@pytest.mark.parametrize("rows", [2, 2048])
def test_equal_logits(policy, rows):
    def loss(w, x):
        return optax.softmax_cross_entropy_with_integer_labels(x @ w, jnp.zeros(rows, int)).mean()

    classes = 1000 if rows == 2 else 1024
    value, _ = tuned(loss, policy)(jnp.ones((16, classes)), jnp.ones((rows, 16)))
    np.testing.assert_allclose(value, np.log(classes), rtol=3e-6)


@both
def test_an_embedding_row_looked_up_many_times(policy):
    _, grad = tuned(lambda table: (table[jnp.zeros(5000, int)] @ jnp.eye(8)).sum() / 8, policy)(jnp.ones((4, 8)))
    np.testing.assert_array_equal(grad[0] * 8, 5000)


@both
def test_one_weight_in_each_of_many_scan_steps(policy):
    def loss(w, xs):
        return lax.scan(lambda total, x: (total + jnp.tanh(x @ w).mean(), None), 0.0, xs)[0]

    args = normal(0, 16, 16, scale=0.2), normal(1, 4096, 4, 16) + 1
    assert error(tuned(loss, policy)(*args)[1], jax.grad(loss)(*args)) < 3e-3


@pytest.mark.parametrize(
    "solver",
    [jnp.linalg.cholesky, lambda a: jnp.linalg.qr(a)[1], lambda a: jnp.linalg.solve(a, a[0] + 1), jnp.linalg.eigvalsh],
)
def test_a_gram_matrix_into_a_solver(solver):
    def fun(x):
        return solver(x.T @ x + 1e-3 * jnp.eye(16))

    x = normal(0, 20, 16)
    assert error(mpjax.autocast(fun)(x), fun(x)) < 1e-6


def test_only_the_nearest_product_before_a_solver_stays():
    def fun(x, w):
        h = jnp.tanh(x @ w)
        return jax.jit(jnp.linalg.cholesky)(h.T @ h)

    assert products(mpjax.autocast(fun), normal(0, 64, 16), normal(1, 16, 16)) == ["bf16", "f32"]


@both
def test_a_matmul_into_an_fft(policy):
    x, w = normal(0, 4, 16), normal(1, 16, 16)
    found = run(lambda x, w: abs(jnp.fft.rfft(x @ w)), policy, x, w)
    assert error(found, abs(jnp.fft.rfft(x @ w))) < TOLERANCE[policy]


@both
@pytest.mark.parametrize("layers", [1, 2])
def test_a_fixed_point_loop_meets_its_tolerance(policy, layers):
    def solve(w, b):
        def step(state):
            rounds, x, _ = state
            new = x
            for _ in range(layers):
                new = jnp.tanh(new @ w + b)
            return rounds + 1, new, abs(new - x).max() < 1e-5

        return lax.while_loop(lambda s: (s[0] < 500) & ~s[2], step, (0, b, False))[0]

    args = normal(0, 32, 32, scale=0.08), normal(1, 32)
    assert mpjax.autocast(solve, policy)(*args) == solve(*args) < 30


def test_loops_that_count_or_decode_are_lowered():
    def decode(w):
        return lax.while_loop(lambda s: (s[0] < 9) & (s[1] != 0), lambda s: (s[0] + 1, (w[s[1]] @ w).argmax()), (0, 1))

    assert products(mpjax.autocast(decode), normal(0, 8, 8)) == ["bf16"]


def test_highest_precision_stays():
    def fun(x):
        return jnp.dot(x, x, precision="highest") @ x

    assert products(mpjax.autocast(fun), normal(0, 8, 8)) == ["f32", "bf16"]


@both
def test_scalars_tables_and_embeddings_between_layers(policy):
    embed, table = nnx.Embed(8, 16, rngs=nnx.Rngs(0)), np.ones((4, 16), np.float32)

    def loss(w, tokens):
        x = (embed(tokens) @ w) * np.float32(0.5)
        x = (x @ w + table) @ w * np.sqrt(2.0)
        return nn.gelu(x @ w).sum()

    assert set(products(tuned(loss, policy), normal(0, 16, 16), jnp.arange(4))) == {policy}


def test_a_custom_rule_inside_a_scan():
    triple = jax.custom_vjp(lambda x, w: x @ w)
    triple.defvjp(lambda x, w: (x @ w, (x, w)), lambda r, g: (3 * g @ r[1].T, 3 * r[0].T @ g))

    def loss(w, x):
        return (lax.scan(lambda x, _: (jnp.tanh(triple(x, w)), None), x, length=3)[0] ** 2).sum()

    args = normal(0, 8, 8, scale=0.3), normal(1, 8, 8)
    assert_matches_float32(loss, *args)
    assert set(products(tuned(loss), *args)) == {"bf16"}


@pytest.mark.parametrize("taken", [True, False])
def test_a_matmul_in_one_branch(taken):
    def loss(w, flag):
        return (lax.cond(flag, lambda: w @ w, lambda: w) ** 2).sum()

    assert_matches_float32(loss, normal(0, 8, 8), jnp.bool_(taken))


def test_a_weight_gradient_beyond_float16():
    _, grad = mpjax.value_and_grad(lambda w, x: (x @ w).sum(), "f16")(
        jnp.zeros((8, 8)), jnp.full((4, 8), 30000.0), loss_scale=1
    )
    np.testing.assert_array_equal(grad, 120000)


def test_many_small_steps_are_not_rounded_away():
    def loss(x, w):
        for _ in range(200):
            x = x + 1e-3 * (x @ w)
        return x.sum()

    args = normal(0, 4, 8), jnp.eye(8)
    assert error(tuned(loss)(*args), jax.value_and_grad(loss)(*args)) < 2e-3


def test_positions_routed_through_a_matmul_stay_exact():
    route = mpjax.autocast(lambda i: (jax.nn.one_hot(i, 1000) @ jnp.arange(1000.0)).astype(jnp.int32))
    np.testing.assert_array_equal(route(jnp.array([777, 999])), [777, 999])


def test_a_long_sum_with_a_half_result_accumulates_in_float32():
    def fun(a, b):
        return (a @ b).swapaxes(1, 2) @ jnp.eye(32)

    args = abs(normal(0, 2, 32, 2048)), abs(normal(1, 2, 2048, 256))
    assert error(jax.jit(mpjax.autocast(fun))(*args), fun(*args)) < 2**-8
