"""Further spellings of what `python -m mpjax check` runs. They are run on a card here, and compiled in tests/h100."""

import jax
import jax.numpy as jnp
import optax

from mpjax import conv


def _gathered(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1)[..., 0]


def _masked(logits, labels):
    real = labels % 4 != 0
    return (_gathered(logits, labels) * real).sum() / real.sum()


def _smoothed(logits, labels):
    return optax.softmax_cross_entropy(
        logits, optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1]), 0.1)
    ).mean()


_integer = optax.softmax_cross_entropy_with_integer_labels

WEIGHTED_SUMS = {
    "optax": lambda logits, labels: _integer(logits, labels).mean(),
    "gather": lambda logits, labels: _gathered(logits, labels).mean(),
    "one_hot": lambda logits, labels: (
        -(jax.nn.one_hot(labels, logits.shape[-1]) * jax.nn.log_softmax(logits)).sum(-1).mean()
    ),
    "masked": _masked,
    "smoothed": _smoothed,
    "z_loss": lambda logits, labels: (_integer(logits, labels) + 1e-4 * jax.nn.logsumexp(logits, -1) ** 2).mean(),
    "soft_cap": lambda logits, labels: _integer(30 * jnp.tanh(logits / 30), labels).mean(),
}
LOSSES = WEIGHTED_SUMS | {
    "softmax_over_sequences": lambda logits, labels: jax.nn.logsumexp(_integer(logits, labels).mean(1)),
}


def projected(loss):
    """`loss` of the logits that `weights["table"]` gives for `weights["hidden"]`."""
    return lambda weights, labels: loss(weights["hidden"] @ weights["table"].T, labels)


ACTIVATIONS = {
    "gelu": jax.nn.gelu,
    "gelu_by_hand": lambda x: 0.5 * x * (1.0 + jnp.tanh(jnp.sqrt(2.0 / jnp.pi) * (x + 0.044715 * jnp.power(x, 3.0)))),
    "gelu_factored": lambda x: x * (jnp.tanh(0.7978845608 * x * (1 + 0.044715 * x * x)) + 1) / 2,
    "relu": jax.nn.relu,
    "gelu_exact": lambda x: jax.nn.gelu(x, approximate=False),
    "nearly_gelu": lambda x: 0.5 * x * (1 + jnp.tanh(0.7978845608 * (x + 0.04 * x**3))),
    "silu": jax.nn.silu,
}


def feed_forward(name, rows=(4, 64), width=128):
    """A loss through a biased matmul, an activation and another matmul, and its argument."""
    shapes = {"x": (*rows, width), "up": (width, 4 * width), "bias": (4 * width,), "down": (4 * width, width)}
    keys = jax.random.split(jax.random.key(0), 4)
    arrays = {name: jax.random.normal(key, shape) for key, (name, shape) in zip(keys, shapes.items())}

    def loss(arrays):
        hidden = arrays["x"] * width**-0.5 @ arrays["up"] + arrays["bias"]
        return jnp.mean((ACTIVATIONS[name](hidden) @ arrays["down"]) ** 2) / width

    return loss, arrays


def residual_convolutions():
    """A loss through a U-Net's block, whose sums run in its convolutions, and its argument."""
    spec, keys = conv.Spec(32, (3, 3)), jax.random.split(jax.random.key(0), 4)
    x, time = jax.random.normal(keys[0], (8, 16, 16, 32)), jax.random.normal(keys[1], (8, 32))
    layers = [conv.init(key, spec, x) | {"bias": jax.random.normal(key, (32,))} for key in keys[2:]]

    def activate(x):
        return jax.nn.silu(jax.nn.standardize(x.reshape(8, -1, 4, 8), (1, 3))).reshape(x.shape)

    def loss(arrays):
        first, second = arrays["layers"]
        x = conv.apply(spec, first, arrays["x"]) + (arrays["time"] @ first["kernel"][0, 0])[:, None, None]
        x = x + conv.apply(spec, second, activate(x))
        return jnp.mean((activate(x) @ second["kernel"][0, 0]) ** 2)

    return loss, {"x": x, "time": time, "layers": layers}
