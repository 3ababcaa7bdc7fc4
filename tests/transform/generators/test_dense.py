"""Biases, activations, shared operands and normalised streams around matmuls."""

import jax.numpy as jnp

from tests.transform.generators import layers
from tests.transform.generators.contract import assert_contract, either_way, seeds

WIDTH = 32


def matmul(rng):
    return rng.choice([jnp.matmul, lambda x, w: jnp.einsum("oi,...i->...o", w.T, x), lambda x, w: jnp.dot(x, w)])


def parameters(rng, *matrices):
    rows = rng.choice([(96,), (4, 24)])
    weights = {name: layers.weight(rng, WIDTH, WIDTH) for name in matrices}
    vectors = {"bias": layers.vector(rng, WIDTH), "gain": layers.vector(rng, WIDTH, 1.0)}
    return weights | vectors | {"x": layers.hostile(rng, *rows, WIDTH)}


@seeds(3)
def test_activation(rng):
    activation, add = rng.choice(layers.SMOOTH + layers.KINKED), either_way(rng, jnp.add)
    has_bias, dot = rng.random() < 0.7, matmul(rng)

    def fun(p):
        h = dot(p["x"], p["up"])
        return activation(add(h, p["bias"]) if has_bias else h) @ p["down"]

    assert_contract(fun, parameters(rng, "up", "down"), rule="activation", policy=layers.policy(rng), order=2)


@seeds(2)
def test_bias(rng):
    add, activation = either_way(rng, jnp.add), rng.choice(layers.SMOOTH[:4])
    then = rng.choice([lambda h, x: h * x, lambda h, x: activation(h) * x, lambda h, x: jnp.flip(h, 0) + x])

    def fun(p):
        return then(add(p["x"] @ p["up"], p["bias"]), p["x"]) @ p["down"]

    assert_contract(fun, parameters(rng, "up", "down"), rule="bias", policy=layers.policy(rng), order=2)


@seeds(2)
def test_shared_operand(rng):
    activation, times, dot = rng.choice(layers.SMOOTH), either_way(rng, jnp.multiply), matmul(rng)

    def fun(p):
        h = jnp.tanh(p["x"] @ p["in"]) * p["gain"]
        return times(activation(dot(h, p["gate"])), h @ p["up"]) @ p["down"]

    params = parameters(rng, "in", "gate", "up", "down")
    assert_contract(fun, params, rule="shared operand", policy=layers.policy(rng), order=2)


@seeds(2)
def test_a_normalised_stream(rng):
    norm, add, activation = layers.norm(rng), either_way(rng, jnp.add), rng.choice(layers.SMOOTH[:4])

    def fun(p):
        x = p["x"] @ p["in"]
        for _ in range(2):
            x = add(x, activation(norm(x, p["gain"], p["bias"]) @ p["up"]) @ p["down"])
        return norm(x, p["gain"], p["bias"]) @ p["in"]

    params = parameters(rng, "in", "up", "down")
    assert_contract(fun, params, rule="half cotangent", policy=layers.policy(rng), order=2)
