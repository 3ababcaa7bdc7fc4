"""Random programs with nested control flow keep their structure, types, values and gradients."""

import random

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import mpjax
from tests.transform.helpers import TOLERANCE, error, normal, products

LEAVES = [
    lambda p, x: jnp.tanh(x @ p["a"]),
    lambda p, x: x + jax.nn.gelu(jax.nn.standardize(x) @ p["a"] + p["bias"]) @ p["b"],
    lambda p, x: jax.nn.softmax(x @ p["a"] @ x.T / 6) @ x + x,
    lambda p, x: jnp.einsum("ij,kj->ik", jnp.sin(x), p["b"]),
    lambda p, x: lax.conv_general_dilated(x.T[None], p["a"][..., None], (1,), "SAME")[0].T,
    lambda p, x: jax.nn.silu(x @ p["b"]) * (x @ p["a"]) + x[::-1],
]


def halved_cotangent(f):
    g = jax.custom_vjp(f)
    g.defvjp(lambda *args: jax.vjp(f, *args), lambda pull, ct: pull(ct / 2))
    return g


def halved_tangent(f):
    g = jax.custom_jvp(f)
    g.defjvp(lambda primals, tangents: (f(*primals), jax.jvp(f, primals, tangents)[1] / 2))
    return g


def counted(f):
    def fun(p, x):
        p, start = lax.stop_gradient((p, x))
        return x + lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, jnp.tanh(f(p, s[1]))), (0, start))[1]

    return fun


def program(rng, depth):
    if not depth:
        return rng.choice(LEAVES)
    f, g, branch = program(rng, depth - 1), program(rng, rng.randrange(depth)), rng.randrange(2)
    shared = jax.jit(f)
    return rng.choice(
        [
            lambda p, x: g(p, f(p, x)),
            lambda p, x: shared(p, jnp.tanh(shared(p, x))),
            lambda p, x: lax.scan(lambda c, _: (jnp.tanh(f(p, c)), c), x, length=2)[1].mean(0),
            lambda p, x: lax.cond(p["bias"][0] * 0 + branch > 0, f, g, p, x),
            lambda p, x: jax.vmap(f, (None, 0))(p, jnp.stack([x, -x / 2])).sum(0),
            jax.checkpoint(f),
            halved_cotangent(f) if depth > 2 else halved_tangent(f),
            counted(f),
        ]
    )


@pytest.mark.parametrize("seed", range(24))
def test_random_program(seed):
    body, policy = program(random.Random(seed), 3), ["bf16", "f16"][seed % 2]

    def fun(p, x):
        y = body(p, x)
        return (y**2).mean(), {"y": y, "half": y.astype(jnp.float16), "rows": jnp.isfinite(y).sum()}

    args = (
        {"a": normal(seed, 32, 32, scale=0.15), "b": normal(99, 32, 32, scale=0.15), "bias": normal(7, 32)},
        normal(8, 8, 32),
    )
    expected = jax.jit(jax.value_and_grad(fun, (0, 1), has_aux=True))(*args)
    mixed = mpjax.autocast(fun, policy, scaled=True)
    tuned = mpjax.value_and_grad(fun, policy, argnums=(0, 1), has_aux=True)
    found = jax.jit(
        jax.value_and_grad(mixed, (0, 1), has_aux=True) if seed % 4 < 2 else lambda *a: tuned(*a, loss_scale=64)
    )(*args)
    assert error(found[0][1]["y"], expected[0][1]["y"]) < TOLERANCE[policy]
    assert error(found[0], expected[0]) < TOLERANCE[policy]
    assert error(found[1], expected[1]) < 2 * TOLERANCE[policy]
    assert set(products(mixed, *args)) == {policy}


@pytest.mark.parametrize("seed", range(16))
def test_random_einsum(seed):
    rng = random.Random(seed)
    batch, left, right, summed = map(rng.choice, (["", "b", "bc"], ["", "i", "il"], ["", "j"], ["k", "km"]))
    a, b, out = (
        "".join(rng.sample(axes, len(axes)))
        for axes in (batch + left + summed, batch + right + summed, batch + left + right)
    )
    sizes = {axis: rng.choice([1, 2, 3] if axis in "bclm" else [5, 16, 64]) for axis in "bcijklm"}

    def loss(x, y):
        return (jnp.einsum(f"{a},{b}->{out}", x, y) ** 2).mean()

    args = normal(0, *map(sizes.get, a)) + 1, normal(1, *map(sizes.get, b)) + 1
    expected = jax.grad(loss, (0, 1))(*args)
    assert error(jax.jit(jax.grad(mpjax.autocast(loss), (0, 1)))(*args), expected) < TOLERANCE["bf16"]
    assert error(jax.jit(mpjax.autocast(jax.grad(loss, (0, 1))))(*args), expected) < TOLERANCE["bf16"]
