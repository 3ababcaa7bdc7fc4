"""Every layer of `flax.nnx`, passed as the mutable object that it is."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import mpjax
from tests.ecosystem.helpers import WIDTH, layer_classes, nudged, run, score
from tests.transform.helpers import TOLERANCE, error, normal, products

ROWS, SEQUENCE, IMAGE = (6, 8), (2, 5, 8), (2, 4, 4, 8)


class Projected(nnx.Module):
    """A layer behind a projection, so that one with no product of its own meets one."""

    def __init__(self, layer, width):
        self.projection = nnx.Param(normal(1, WIDTH, width, scale=WIDTH**-0.5))
        self.layer = layer


def plain(layer, x):
    return layer(x)


def one_step(cell, x):
    return cell((jnp.tanh(x), jnp.tanh(-x)) if "LSTM" in type(cell).__name__ else jnp.tanh(x), x)


def case(*args, shape=ROWS, call=plain, **kwargs):
    """A layer whose constructor takes these arguments and `rngs`."""
    return lambda c, rngs: c(*args, **kwargs, rngs=rngs), shape, call


def linear(rngs):
    return nnx.Linear(8, 8, rngs=rngs)


def rnn(cell, rngs):
    return nnx.RNN(cell(8, 8, rngs=rngs), rngs=rngs)


CASES = {
    "BatchNorm": case(8, shape=IMAGE),
    "Bidirectional": (lambda c, r: c(rnn(nnx.GRUCell, r), rnn(nnx.SimpleCell, r), rngs=r), SEQUENCE, plain),
    "Conv": case(8, 8, (3, 3), padding="REFLECT", shape=IMAGE),
    "ConvTranspose": case(8, 8, (3,), (2,), padding="CIRCULAR", shape=SEQUENCE),
    "Dict": (lambda c, r: c(a=linear(r)), ROWS, lambda layers, x: layers["a"](x)),
    "Dropout": case(0.3),
    "Einsum": case("bd,dhk->bhk", (8, 2, 4), (2, 4)),
    "Embed": case(7, 8, call=lambda layer, x: layer.attend(x + layer(jnp.arange(6) % 4))),
    "GRUCell": case(8, 8, call=one_step),
    "GroupNorm": case(8, 2, shape=IMAGE),
    "InstanceNorm": case(8, shape=IMAGE),
    "LSTMCell": case(8, 8, call=one_step),
    "LayerNorm": case(32, shape=(6, 32)),
    "Linear": case(8, 8),
    "LinearGeneral": case((5, 8), (2, 4), axis=(-2, -1), shape=SEQUENCE),
    "List": (lambda c, r: c([linear(r)] * 2), ROWS, lambda layers, x: layers[1](layers[0](x))),
    "LoRA": case(8, 6, 8),
    "LoRALinear": case(8, 8, lora_rank=6),
    "MultiHeadAttention": case(
        2, 16, decode=False, shape=(2, 6, 16), call=lambda layer, x: layer(x, mask=nnx.make_causal_mask(x[..., 0]))
    ),
    "OptimizedLSTMCell": case(8, 8, call=one_step),
    "PReLU": (lambda c, r: c(), ROWS, plain),
    "RMSNorm": case(32, shape=(6, 32)),
    "RNN": (lambda c, r: rnn(nnx.LSTMCell, r), SEQUENCE, plain),
    "RoPE": (lambda c, r: c(embedding_size=8, max_seq_len=6), ROWS, plain),
    "Sequential": (lambda c, r: c(linear(r), nnx.gelu, linear(r)), ROWS, plain),
    "SimpleCell": case(8, 8, call=one_step),
    "SpectralNorm": (lambda c, r: c(linear(r), rngs=r), ROWS, plain),
    "WeightNorm": (lambda c, r: c(linear(r), rngs=r), ROWS, plain),
}

LEFT_OUT = {"Module": "a base class", "RNNCellBase": "a base class"}


def numbers(model):
    """All that a call may change, with the counters of random streams."""
    return nnx.state(model, nnx.Not(nnx.RngKey))


def test_every_layer_is_covered():
    assert layer_classes(nnx, nnx.Module) <= CASES.keys() | LEFT_OUT.keys()


@pytest.mark.parametrize("name", [name for name in CASES if hasattr(nnx, name)])
def test_layer(name):
    make, shape, call = CASES[name]
    model = Projected(make(getattr(nnx, name), nnx.Rngs(0)), shape[-1])
    nnx.update(model, jax.tree.map(jnp.asarray, nudged(nnx.state(model, nnx.Param))))
    definition, state = nnx.split(model)

    def forward(model, x):
        return call(model.layer, x @ model.projection[...])

    def both_passes(cast, value_and_grad):
        def program(state, x):
            first, second = (nnx.merge(definition, state, copy=True) for _ in range(2))
            value, grads = value_and_grad(lambda *args: score(forward(*args)))(second, x)
            return cast(forward)(first, x), value, grads, numbers(first), numbers(second)

        return program

    args = state, normal(2, *shape[:-1], WIDTH)
    mixed = both_passes(mpjax.autocast, mpjax.value_and_grad)
    for found, expected in zip(run(mixed, *args), run(both_passes(lambda fun: fun, nnx.value_and_grad), *args)):
        assert error(found, expected) < TOLERANCE["bf16"]
    assert set(products(mixed, *args)) == {"bf16"}
