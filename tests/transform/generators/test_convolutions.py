"""Pools, batch norms, skip connections and sums around convolutions."""

import jax
import jax.numpy as jnp
from jax import lax

from tests.transform.generators import layers
from tests.transform.generators.contract import assert_contract, either_way, seeds

WIDTH, SPACE = 8, (0, 1, 2)


def conv(x, kernel):
    groups = x.shape[-1] // kernel.shape[-2]
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), groups)


def parameters(rng, *kernels):
    shapes = (3, 3, WIDTH, WIDTH), (1, 1, WIDTH, WIDTH), (3, 3, 1, WIDTH)
    weights = {name: layers.weight(rng, *rng.choice(shapes)) for name in kernels}
    vectors = {"bias": layers.vector(rng, WIDTH), "gain": layers.vector(rng, WIDTH, 1.0)}
    return weights | vectors | {"x": layers.hostile(rng, 4, 7, 6, WIDTH)}


def check(rng, fun, rule):
    assert_contract(fun, parameters(rng, "a", "b", "c"), rule=rule, policy=layers.policy(rng), order=2)


@seeds(2)
def test_max_pool(rng):
    window, strides = ((1, rng.randint(1, 3), rng.randint(low, 3), 1) for low in (2, 1))
    padding, before = rng.choice(["SAME", "VALID"]), rng.choice([jax.nn.relu, jnp.tanh, lambda x: x - 5])

    def fun(p):
        pooled = lax.reduce_window(before(conv(p["x"], p["a"])), -jnp.inf, lax.max, window, strides, padding)
        return conv(pooled, p["b"])

    check(rng, fun, "max pool")


@seeds(2)
def test_batch_norm(rng):
    add, times = either_way(rng, jnp.add), either_way(rng, jnp.multiply)
    activation = rng.choice(layers.SMOOTH[:3] + layers.KINKED[:2])

    def fun(p):
        x = conv(p["x"], p["a"])
        scale = times(lax.rsqrt(x.var(SPACE) + 1e-5), p["gain"])
        return conv(activation(add(times(x - x.mean(SPACE), scale), p["bias"])), p["b"])

    check(rng, fun, "batch norm")


@seeds(2)
def test_variance(rng):
    variance = rng.choice([lambda x: x.var(SPACE), lambda x: ((x - x.mean(SPACE)) ** 2).mean(SPACE)])
    offset, edge = rng.choice([0, 1000]), rng.choice([1, 300])

    def fun(p):
        x = conv(p["x"], p["a"]).at[:, :2].mul(edge) + offset
        return conv(jnp.tanh((x - x.mean(SPACE)) * lax.rsqrt(variance(x) + 1e-5)), p["b"])

    params = parameters(rng, "a", "b") | {"x": layers.hostile(rng, 4, 32, 32, WIDTH)}
    assert_contract(fun, params, rule="variance", order=2)


@seeds(2)
def test_skip_connection(rng):
    add, norm = either_way(rng, jnp.add), layers.norm(rng, SPACE, centres=True)

    def fun(p):
        x = jax.nn.relu(conv(p["x"], p["a"]) + p["bias"])
        return conv(jax.nn.silu(add(x, norm(conv(x, p["b"]), p["gain"], p["bias"]))), p["c"])

    check(rng, fun, "skip connection")


@seeds(2)
def test_convolution_sum(rng):
    add, activation, has_bias = either_way(rng, jnp.add), rng.choice(layers.SMOOTH[:4]), rng.random() < 0.5
    after = rng.choice([layers.norm(rng, (1, 2)), layers.norm(rng, SPACE), lambda x, *_: x])

    def fun(p):
        x = conv(p["x"], p["a"])
        branch = conv(activation(x), p["b"])
        return conv(after(add(add(branch, p["bias"]) if has_bias else branch, x), p["gain"], p["bias"]), p["c"])

    # Under float16 a sum that no norm follows stays in float32, for its range.
    assert_contract(fun, parameters(rng, "a", "b", "c"), rule="convolution sum", order=2)
