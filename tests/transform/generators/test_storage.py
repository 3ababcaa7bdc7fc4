"""What is stored, packed, updated in place, hoisted or recomputed, on the path that training takes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mpjax
from mpjax._transform.ops import update
from tests.transform.generators import layers
from tests.transform.generators.contract import assert_as_exact, either_way, noise_like, plain_casts, seeds

DEPTH, WIDTH = 2, 32


def network(rng, is_scanned, joins=False):
    """A loss, the same one unrolled, and its parameters."""
    norm, add, activation = layers.norm(rng), either_way(rng, jnp.add), rng.choice(layers.SMOOTH)
    is_gated, has_bias, reverse = (rng.random() < 0.5 for _ in range(3))
    x = layers.hostile(rng, 2, 32, WIDTH, extreme=rng.choice([1, 30]))

    def block(p, x, w):
        h = norm(x, p["gain"], p["bias"])
        up = h @ (jnp.concatenate([p["left"], p["right"]], 1) if joins else w["up"])
        out = (activation(up) * (h @ w["gate"]) if is_gated else activation(up)) @ w["down"]
        return add(x, add(out, p["bias"]) if has_bias else out)

    def loss(p, is_scanned=is_scanned):
        h = p["x"] + jnp.tanh(p["x"]) @ p["in"]
        if is_scanned:
            h = jax.lax.scan(lambda h, w: (block(p, h, w), None), h, p["layers"], reverse=reverse)[0]
        for i in () if is_scanned else range(DEPTH)[:: -1 if reverse else 1]:
            h = block(p, h, {name: w[i] for name, w in p["layers"].items()})
        return (jnp.tanh(norm(h, p["gain"], p["bias"]) @ p["in"]) * noise_like(x, 3)).sum()

    stacks = {n: jnp.stack([layers.weight(rng, WIDTH, WIDTH) for _ in range(DEPTH)]) for n in ("up", "gate", "down")}
    params = {"x": x, "layers": stacks, "gain": layers.vector(rng, WIDTH, 1.0), "bias": layers.vector(rng, WIDTH)}
    params |= {"in": layers.weight(rng, WIDTH, WIDTH)}
    params |= {name: layers.weight(rng, WIDTH, WIDTH // 2) for name in ("left", "right")}
    return loss, lambda p: loss(p, False), params


def orders(gradient, params):
    """A gradient, and the gradient of that."""

    def run(p):
        first, pull = jax.vjp(gradient, p)
        return {"first": first, "second": pull(noise_like(p, 2))[0]}

    return jax.jit(run)(params)


@seeds(2)
def test_a_bias_and_a_relu_run_in_their_matmul(rng, monkeypatch):
    monkeypatch.setattr(update, "MIN_SIZE", 2**10)
    add, policy = either_way(rng, jnp.add), layers.policy(rng)
    params = {name: layers.weight(rng, WIDTH, WIDTH) for name in ("up", "down")}
    params |= {"x": layers.hostile(rng, 2, 32, WIDTH), "bias": layers.vector(rng, WIDTH)}

    def loss(p):
        h = jax.nn.relu(add(p["x"] @ p["up"], p["bias"])) @ p["down"]
        return (jnp.tanh(h) * noise_like(h, 3)).sum()

    def gradient(p):
        return mpjax.grad(loss, policy)(p, loss_scale=1)

    forward, apart = (mpjax.autocast(loss, mpjax.Policy(policy, disable=off)) for off in ((), "update in place"))
    assert all("product_update" in str(jax.make_jaxpr(fun)(params)) for fun in (forward, gradient))
    np.testing.assert_allclose(jax.jit(forward)(params), jax.jit(apart)(params), rtol=1e-5, strict=True)
    assert_as_exact(
        *(orders(f, params) for f in (jax.grad(loss), jax.grad(plain_casts(loss, policy)), gradient)), policy
    )


@seeds(1)
@pytest.mark.parametrize("switch", ["recompute", "packing", "update in place", "loop hoisting"])
def test_each_switch(rng, switch, monkeypatch):
    monkeypatch.setattr(update, "MIN_SIZE", 2**10 if switch == "update in place" else update.MIN_SIZE)
    rng.seed(f"{switch}{rng.random()}")
    joins, policy = switch == "loop hoisting", layers.policy(rng)
    loss, unrolled, params = network(rng, joins or rng.random() < 0.5, joins)

    def gradient(*disable):
        return lambda p: mpjax.grad(loss, mpjax.Policy(policy, disable=disable))(p, loss_scale=1)

    assert str(jax.make_jaxpr(gradient())(params)) != str(jax.make_jaxpr(gradient(switch))(params))
    gradients = jax.grad(unrolled), jax.grad(plain_casts(unrolled, policy)), gradient()
    assert_as_exact(*(orders(fun, params) for fun in gradients), policy)
