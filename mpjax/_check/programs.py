"""Float32 programs that hold each kernel other than attention."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from mpjax import conv
from mpjax._demo.model import Transformer


class Program(NamedTuple):
    """`loss(*args)` gives a loss and further values to compare. Its first argument is differentiated."""

    loss: Callable[..., tuple[jax.Array, Any]]
    args: tuple[Any, ...]


def normal(shapes: Mapping[str, tuple[int, ...]], scale: float = 1.0, seed: int = 0) -> dict[str, Any]:
    """Random arrays, made on the host so that nothing is compiled for them."""
    random = np.random.default_rng(seed)
    return {name: scale * random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def cross_entropy(logits: Any, labels: Any) -> jax.Array:
    """The mean over all tokens."""
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels).mean()


def loss_inputs(batch: int, length: int, width: int, vocab: int) -> tuple[dict[str, Any], Any]:
    """Hidden states and a table of words, and labels."""
    arrays = normal({"hidden": (batch, length, width)}) | normal({"table": (vocab, width)}, width**-0.5, seed=1)
    return arrays, np.random.default_rng(2).integers(vocab, size=(batch, length), dtype=np.int32)


def loss_program(loss: Callable[[Any, Any], jax.Array], *sizes: int) -> Program:
    """`loss(logits, labels)` after the projection to a vocabulary."""
    return Program(lambda arrays, labels: (loss(arrays["hidden"] @ arrays["table"].T, labels), ()), loss_inputs(*sizes))


def mlp_program(rows: int, width: int, magnitude: float = 1.0) -> Program:
    """Two large matmuls, each with all three passes, and then a head, since a loss is never fed by FP8."""

    def loss(weights: Any, x: Any) -> tuple[jax.Array, Any]:
        hidden = jax.nn.gelu((x + weights["shift"]) @ weights["up"]) @ weights["down"]
        return jnp.mean((hidden @ weights["head"]) ** 2), ()

    weights = normal({"up": (width, width), "down": (width, width), "head": (width, 64)}, width**-0.5)
    # The hidden layer keeps its size. On huge values GELU is a ReLU, and the units that rounding switches dominate.
    weights |= {"up": weights["up"] / magnitude, "shift": np.zeros(width, np.float32)}
    return Program(loss, (weights, normal({"x": (rows, width)}, magnitude, seed=1)["x"]))


def experts_program(rows: int, width: int, groups: int) -> Program:
    """Two layers of experts. One group is empty, one has half the rows, and the last rows belong to none."""

    def loss(arrays: Any, sizes: Any) -> tuple[jax.Array, Any]:
        out = jax.lax.ragged_dot(
            jax.nn.silu(jax.lax.ragged_dot(arrays["x"], arrays["up"], sizes)), arrays["down"], sizes
        )
        return jnp.mean(jnp.tanh(out + 1) ** 2), out

    others = np.random.default_rng(0).multinomial(rows // 2 - 5, np.full(groups - 2, 1 / (groups - 2)))
    weights = normal(dict.fromkeys(("up", "down"), (groups, width, width)), width**-0.5)
    return Program(loss, (weights | normal({"x": (rows, width)}, seed=1), np.array([0, rows // 2, *others], np.int32)))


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


def convolution_program(name: str) -> Program:
    """A loss through one of `CONVOLUTIONS`."""
    spec, shape = CONVOLUTIONS[name]
    x = normal({"x": shape})["x"]

    def loss(arrays: Any) -> tuple[jax.Array, Any]:
        return jax.nn.softplus(conv.apply(spec, arrays["weights"], arrays["x"])).mean(), ()

    return Program(loss, ({"weights": _weights(lambda key: conv.init(key, spec, x)), "x": x},))


def gpt2_program(model: Transformer, batch: int, length: int) -> Program:
    """A language model's loss on random tokens."""
    tokens = np.random.default_rng(0).integers(model.vocabulary, size=(batch, length + 1), dtype=np.int32)

    def loss(params: Any, tokens: Any) -> tuple[jax.Array, Any]:
        return cross_entropy(model.apply(params, tokens[:, :-1]), tokens[:, 1:]), ()

    return Program(loss, (_weights(lambda key: model.init(key, tokens[:, :-1])), tokens))


def _weights(init: Callable[[jax.Array], Any]) -> Any:
    """Weights of the shapes that `init` gives: one for a norm's scale, and else small and random."""
    random = np.random.default_rng(1)

    def draw(path: Any, x: Any) -> Any:
        return 0.04 * random.standard_normal(x.shape, np.float32) + np.float32(path[-1].key == "scale")

    return jax.tree.map_with_path(draw, jax.eval_shape(lambda: init(jax.random.key(0))))
