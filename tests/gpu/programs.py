"""Float32 programs that hold each fused kernel. They are run on a card here, and compiled for one in tests/h100."""

import jax
import jax.numpy as jnp
import optax

from mpjax import conv


def attention(mask=None, bias=None):
    """Hand-written attention. `mask(rows, columns, lengths)` and `bias(the same, weights)` broadcast to the scores."""

    def attend(q, k, v, lengths, weights):
        where = jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1]), lengths[:, None, None, None]
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
        if bias:
            scores += bias(*where, weights)
        if mask:
            scores = jnp.where(mask(*where), scores, -1e9)
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)

    return attend


causal = attention(lambda i, j, _: j <= i)


def grouped(q, k, v, *_):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


ATTENTION = {
    "unmasked": attention(),
    "causal": causal,
    "windowed": attention(lambda i, j, _: (j <= i) & (i - j < 32)),
    "padded": attention(lambda i, j, n: j < n),
    "padded_additively": attention(bias=lambda i, j, n, _: (1.0 - (j < n)) * -1e9),
    "padded_queries": attention(lambda i, j, n: (i < n) & (j < n)),
    "padded_on_the_left": attention(lambda i, j, n: (j <= i) & (j >= len(j) - n)),
    "packed": attention(lambda i, j, n: (j <= i) & ((i < n) == (j < n))),
    "distance_bias": attention(lambda i, j, _: j <= i, lambda i, j, *_: 0.1 * (j - i)),
    "learned_bias": attention(bias=lambda i, j, n, weights: weights["bias"]),
    "relative_bias": attention(bias=lambda i, j, n, weights: weights["bias"][:, 0].T[abs(i - j)].transpose(2, 0, 1)),
    "cross": lambda q, k, v, *rest: attention()(q, k[:, ::2], v[:, ::2], *rest),
    "grouped": grouped,
    "narrow_values": lambda q, k, v, *rest: jnp.tile(causal(q, k, v[..., ::2], *rest), 2),
}


def attention_inputs(name, *, batch=8, length=128, width=128, heads=4, size=64):
    """The weights of a layer, its input, and the rows' lengths, of which the first is zero: fully masked."""
    shared = heads // 2 if name == "grouped" else heads
    shapes = {"q": (width, heads, size), "k": (width, shared, size), "v": (width, shared, size)}
    shapes |= {"out": (heads, size, width), "bias": (heads, length, length)}
    keys = iter(jax.random.split(jax.random.key(0), 7))
    weights = {key: jax.random.normal(next(keys), shape) * width**-0.5 for key, shape in shapes.items()}
    weights["bias"] *= width**0.5
    lengths = jax.random.randint(next(keys), (batch,), 1, length + 1).at[0].set(0)
    return weights, jax.random.normal(next(keys), (batch, length, width)), lengths


def layer(attend, weights, x, lengths, out_sharding=None):
    q, k, v = (jnp.einsum("btd,dhk->bthk", x, weights[name]) for name in "qkv")
    return jnp.einsum("bthk,hkd->btd", attend(q, k, v, lengths, weights), weights["out"], out_sharding=out_sharding)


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


def loss_inputs(batch, length, width, vocab):
    keys = jax.random.split(jax.random.key(0), 3)
    hidden, table = jax.random.normal(keys[0], (batch, length, width)), jax.random.normal(keys[1], (vocab, width))
    return {"hidden": hidden, "table": table * width**-0.5}, jax.random.randint(keys[2], (batch, length), 0, vocab)


def mlp(weights, x):
    """Two large matmuls, each with all three passes, and then a head, since a loss is never fed by FP8."""
    hidden = jax.nn.gelu((x + weights["shift"]) @ weights["up"]) @ weights["down"]
    return jnp.mean((hidden @ weights["head"]) ** 2)


def mlp_inputs(rows, width):
    shapes = {"up": (width, width), "down": (width, width), "head": (width, 64)}
    first, *keys = jax.random.split(jax.random.key(0), 4)
    weights = {name: jax.random.normal(key, shape) * width**-0.5 for key, (name, shape) in zip(keys, shapes.items())}
    return weights | {"shift": jnp.zeros(width)}, jax.random.normal(first, (rows, width))


# Each with the shape of its input.
CONVOLUTIONS = {
    "same_upper": (conv.Spec(32, (3, 3)), (8, 16, 16, 32)),
    "same_lower_strided": (conv.Spec(32, (4, 3), strides=2, padding="SAME_LOWER"), (8, 15, 16, 32)),
    "dilated_nchw": (conv.Spec(32, (3, 3), dilation=2, layout="NCHW"), (8, 32, 16, 16)),
    "grouped": (conv.Spec(32, (3, 3), groups=4), (8, 16, 16, 32)),
    "depthwise": (conv.Spec(32, (3, 3), groups=32), (8, 16, 16, 32)),
    "transposed": (conv.Spec(32, (3, 3), strides=2, transposed=True), (8, 8, 8, 32)),
    "one_axis": (conv.Spec(32, (5,), padding="VALID"), (8, 64, 32)),
    "three_axes": (conv.Spec(32, (3, 3, 3)), (4, 8, 8, 8, 32)),
}


def convolution(name):
    """A loss through one convolution, and its argument, which holds the input beside the weights."""
    spec, shape = CONVOLUTIONS[name]
    x = jax.random.normal(jax.random.key(0), shape)
    arrays = {"weights": conv.init(jax.random.key(1), spec, x), "x": x}
    return lambda arrays: jax.nn.softplus(conv.apply(spec, arrays["weights"], arrays["x"])).mean(), arrays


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
