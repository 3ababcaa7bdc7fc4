import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mpjax
from mpjax._transform.ir.flatten import flatten
from mpjax._transform.rules.pooling import indexed_max_pool
from tests.transform.helpers import HALVES, assert_matches_float32, error, normal, products, saved_bytes, tuned

W, X = normal(0, 4, 64, 64, scale=0.15), normal(1, 256, 64)


def block(x, w):
    return x + nn.gelu(jax.nn.standardize(x) @ w) @ w.T


def unrolled(ws, x, block=block):
    for w in ws:
        x = block(x, w)
    return (jax.nn.standardize(x) ** 3).mean()


def scanned(ws, x, block=block):
    return (jax.nn.standardize(lax.scan(lambda x, w: (block(x, w), None), x, ws)[0]) ** 3).mean()


@pytest.mark.parametrize("fun", [unrolled, scanned])
def test_two_half_values_are_stored_a_block(fun):
    grown = saved_bytes(mpjax.autocast(fun), jnp.concatenate([W, W]), X) - saved_bytes(mpjax.autocast(fun), W, X)
    assert grown / len(W) < 2.3 * X.size * 2


def centred_twice(x):
    """Keras's layer norm: the mean and the variance each sum the row."""
    mean, inverse = x.mean(-1, keepdims=True), lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
    return x * inverse - mean * inverse


@pytest.mark.parametrize("norm", [centred_twice, lambda x: x * lax.rsqrt(jnp.power(x, 2.0).mean(-1, keepdims=True))])
def test_the_input_of_a_norm_is_packed_in_other_spellings(norm):
    def loss(ws, x):
        return unrolled(ws, x, lambda x, w: x + nn.gelu(norm(x) @ w) @ w.T)

    assert (
        saved_bytes(mpjax.autocast(loss), W, X)
        < saved_bytes(mpjax.autocast(loss, mpjax.Policy(disable="packing")), W, X) - X.size * 2
    )
    assert_matches_float32(loss, W, X)


@pytest.mark.parametrize(("blocks", "carried"), [(1, jnp.float32), (2, jnp.bfloat16)])
def test_a_scan_carries_a_cotangent_in_half_only_if_its_body_rounds_it(blocks, carried):
    def loss(ws, x):
        return scanned(ws, x, lambda x, w: block(block(x, w), w.T) if blocks == 2 else block(x, w))

    traced = flatten(jax.make_jaxpr(mpjax.grad(loss, argnums=(0, 1)))(W, X))
    backward = [step for step in traced.steps if step.primitive.name == "scan"][-1]
    assert (backward.outvars[0].aval.shape, backward.outvars[0].aval.dtype) == (X.shape, carried)
    assert_matches_float32(loss, W / 2, X, argnums=(0, 1))


def test_a_users_checkpoint_is_respected():
    def stored(policy):
        return saved_bytes(mpjax.autocast(lambda ws, x: scanned(ws, x, jax.checkpoint(block, policy=policy))), W, X)

    def recomputed(policy):
        return len(products(tuned(lambda ws, x: scanned(ws, x, jax.checkpoint(block, policy=policy))), W, X))

    dots = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
    assert stored(None) < stored(dots)
    assert recomputed(None) == recomputed(dots) + 1 == len(products(tuned(scanned), W, X)) + 1


@pytest.mark.parametrize("policy", HALVES)
@pytest.mark.parametrize(("offset", "gain"), [(0, 1), (3000, 1), (0, 1e6)])
def test_a_packed_stream_survives_offsets_and_magnitudes(policy, offset, gain):
    def loss(ws, x):
        x = x * gain + offset
        for w in ws:
            x = x + jnp.tanh(
                nn.LayerNorm(use_fast_variance=False).apply({"params": {"scale": w[0] + 1, "bias": w[1]}}, x) @ w
            )
        return (jax.nn.standardize(x, algorithm="stable") @ ws[0]).var()

    assert_matches_float32(loss, W, X, policy=policy)


def test_a_value_that_feeds_an_angle_is_not_packed():
    def loss(w, x):
        stream = x * 1000 + lax.stop_gradient(x @ jnp.zeros_like(w)) + w[0]
        return (jnp.sin(stream) / jnp.sqrt((stream**2).mean(-1, keepdims=True))).sum()

    assert error(tuned(loss)(W[0], X), jax.value_and_grad(loss)(W[0], X)) < 1e-3


@pytest.mark.parametrize(
    ("window", "strides", "padding"), [(3, 2, "SAME"), (2, 2, "VALID"), (3, 1, "SAME"), (2, 3, "VALID")]
)
def test_max_pool_matches_jax_at_ties(window, strides, padding):
    def pool(x):
        return nn.max_pool(x, (window, window), (strides, strides), padding)

    x = jnp.round(normal(0, 2, 9, 8, 3))
    indexed = indexed_max_pool(jax.make_jaxpr(pool)(x).eqns[0])
    (found, pull), (expected, expected_pull) = jax.vjp(indexed, x), jax.vjp(pool, x)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_allclose(pull(jnp.cos(found))[0], expected_pull(jnp.cos(found))[0], atol=1e-6)

    # JAX's own second derivative breaks ties in two ways, so the oracle is built from its first.
    chosen, direction = jax.jacrev(pool)(x).reshape(-1, x.size), normal(1, *x.shape)
    second = jax.grad(lambda x: (jax.grad(lambda x: jnp.sin(indexed(x)).sum())(x) * direction).sum())(x)
    np.testing.assert_allclose(
        second.ravel(), -jnp.sin(expected).ravel() * (chosen @ direction.ravel()) @ chosen, atol=1e-5
    )


def test_a_residual_convolutional_net():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.max_pool(nn.relu(nn.Conv(8, (3, 3))(x)), (2, 2), (2, 2))
            for _ in range(3):
                x = nn.relu(x + nn.BatchNorm(False)(nn.Conv(8, (3, 3), use_bias=False)(x)))
            return (x**2).mean()

    x = normal(0, 4, 8, 8, 3)
    params = Net().init(jax.random.key(0), x)["params"]

    def loss(params, x):
        return Net().apply({"params": params}, x, mutable="batch_stats")[0]

    assert_matches_float32(loss, params, x, policy="f16")
    assert saved_bytes(mpjax.autocast(loss), params, x) < 0.3 * saved_bytes(loss, params, x)


def test_a_constant_row_into_a_norm():
    def loss(p, x):
        h = jnp.full((6, 96), 0.1) + x @ p[0]
        return (jnp.tanh(h * lax.rsqrt((h * h).mean(-1, keepdims=True) + 1e-6) @ p[1]) ** 2).sum()

    assert_matches_float32(loss, (jnp.zeros((8, 96)), normal(0, 96, 8, scale=0.1)), normal(1, 6, 8))


def test_a_stored_value_that_is_the_same_on_every_shard():
    def loss(w, x):
        gain = jnp.sin(jnp.cumsum(w[0]))
        return lax.pmean((jnp.tanh(x @ w * gain) ** 2).mean(), "d")

    specs = jax.P(), jax.P("d")
    with jax.set_mesh(jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:4])):
        assert_matches_float32(jax.shard_map(loss, in_specs=specs, out_specs=jax.P()), W[0], X)


# Not softplus and its like: what feeds an exponential stays float32.
ACTIVATIONS = "celu elu hard_sigmoid hard_silu hard_tanh leaky_relu relu6 selu sigmoid silu soft_sign squareplus tanh"


@pytest.mark.parametrize(
    "activation",
    [*(getattr(jax.nn, name) for name in ACTIVATIONS.split()), lambda x: nn.gelu(x, False)],
)
def test_an_activation_stores_one_half_value(activation):
    def fun(w, x):
        return (activation(x @ w) @ w).sum()

    assert saved_bytes(mpjax.autocast(fun), W[0], X) <= X.size * 2


def test_a_callback_in_a_checkpoint_runs_as_often_as_in_jax():
    def calls(grad):
        seen = []

        def cell(h, i):
            jax.debug.callback(lambda i: seen.append(int(i)), i)
            return jnp.tanh(h @ W[0]), None

        jax.jit(grad(lambda x: jax.lax.scan(jax.checkpoint(cell), x, jnp.arange(2))[0].sum()))(X).block_until_ready()
        jax.effects_barrier()
        return sorted(seen)

    assert calls(mpjax.grad) == calls(jax.grad)
