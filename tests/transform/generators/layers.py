"""Activations, norms and inputs in their many spellings, for the generators of whole networks."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.transform.generators.contract import either_way
from tests.transform.helpers import normal

SMOOTH = (
    jax.nn.gelu,
    jax.nn.silu,
    jnp.tanh,
    jax.nn.sigmoid,
    jnp.square,
    lambda x: jax.nn.gelu(x, approximate=False),
    lambda x: jax.nn.sigmoid(1.702 * x) * x,
    lambda x: x / (1 + jnp.abs(x)),
)
KINKED = (jax.nn.relu, jax.nn.relu6, jax.nn.leaky_relu, lambda x: jnp.maximum(0, x), lambda x: jax.nn.relu(x) ** 2)


def policy(rng):
    return rng.choice(["bf16", "bf16", "f16"])


def weight(rng, *shape):
    """A matrix or a kernel that keeps the size of its input."""
    return normal(rng.randrange(10**6), *shape, scale=np.prod(shape[:-1]) ** -0.5)


def vector(rng, width, mean=0.0):
    return mean + normal(rng.randrange(10**6), width, scale=rng.choice([0, 0.3]))


def hostile(rng, *shape, extreme=1.0):
    """An input with an offset, an outlying channel, examples of zeros, or a small scale."""
    x = normal(rng.randrange(10**6), *shape)
    return rng.choice(
        [x, x + 3 * extreme, x.at[..., 0].mul(10 * extreme), x.at[: len(x) // 2].set(0), x / (10 * extreme)]
    )


def norm(rng, axes=(-1,), centres=None):
    """A function of a value, a gain and a bias."""
    centres = rng.random() < 0.5 if centres is None else centres
    square = rng.choice([jnp.square, lambda x: x**2, lambda x: x * x])
    inverse = rng.choice([jax.lax.rsqrt, lambda x: 1 / jnp.sqrt(x), lambda x: x**-0.5])
    add, times = either_way(rng, jnp.add), either_way(rng, jnp.multiply)
    folds_gain, divides = rng.random() < 0.5, rng.random() < 0.3

    def run(x, gain, bias):
        x = x - x.mean(axes, keepdims=True) if centres else x
        variance = square(x).mean(axes, keepdims=True) + 1e-5
        if folds_gain:
            return add(times(x, times(jax.lax.rsqrt(variance), gain)), bias)
        return add(times(x / jnp.sqrt(variance) if divides else times(x, inverse(variance)), gain), bias)

    return run
