"""Every layer of `equinox.nn`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from equinox import nn

from tests.ecosystem.helpers import assert_layer_like_float32, layer_classes, nudged

KEY = jax.random.key(0)
VECTOR = (32,)


def plain(layer, x):
    return layer(x)


def batch_norm(layer, x):
    return jax.vmap(layer, (0, None), (0, None), axis_name="batch")(x, nn.State(layer))


def tied(shared, x):
    embedding, head = shared()
    return head(x + embedding(jnp.array(3)))


def case(make, shape=VECTOR, call=plain, **options):
    return make, shape, call, options


def spatial(n):
    """The layers that exist once for each number of spatial axes."""
    shape = (6, *[4] * n)
    return {
        f"Conv{n}d": case(lambda c: c(6, 6, 3, padding=1, key=KEY), shape),
        f"ConvTranspose{n}d": case(lambda c: c(6, 6, 2, stride=2, key=KEY), shape),
        f"AvgPool{n}d": case(lambda c: c(2, 2), shape),
        f"MaxPool{n}d": case(lambda c: c(2, 2), shape),
        f"AdaptiveAvgPool{n}d": case(lambda c: c(3), shape),
        f"AdaptiveMaxPool{n}d": case(lambda c: c(2), shape),
    }


CASES = {
    **spatial(1),
    **spatial(2),
    **spatial(3),
    "AdaptivePool": case(lambda c: c(3, 1, jax.nn.logsumexp), (4, 12)),
    "BatchNorm": case(lambda c: c(8, "batch", mode="batch"), (6, 8, 6), batch_norm),
    "Conv": case(
        lambda c: c(1, 6, 6, 3, padding="SAME", dilation=2, groups=2, padding_mode="REFLECT", key=KEY), (6, 8)
    ),
    "ConvTranspose": case(lambda c: c(1, 6, 6, 3, stride=2, output_padding=1, groups=2, key=KEY), (6, 8)),
    "Dropout": case(lambda c: c(0.3), call=lambda layer, x: layer(x, key=KEY)),
    "Embedding": case(lambda c: c(5, 32, key=KEY), call=lambda layer, x: x * layer(jnp.array(2))),
    "GRUCell": case(lambda c: c(32, 32, key=KEY), call=lambda cell, x: cell(x, jnp.tanh(x))),
    "GroupNorm": case(lambda c: c(2, 8), (8, 8)),
    "Identity": case(lambda c: c()),
    "LSTMCell": case(lambda c: c(32, 32, key=KEY), call=lambda cell, x: cell(x, (jnp.tanh(x), jnp.tanh(-x)))),
    "Lambda": case(lambda c: c(jax.nn.silu)),
    "LayerNorm": case(lambda c: c(32)),
    "Linear": case(lambda c: c(32, 8, key=KEY)),
    "MLP": case(lambda c: c(32, "scalar", 8, 2, jax.nn.gelu, key=KEY)),
    "MultiheadAttention": case(
        lambda c: c(2, 16, key=KEY), (6, 16), lambda layer, x: layer(x, x, x, mask=jnp.tri(6, dtype=bool))
    ),
    "PReLU": case(lambda c: c()),
    "Pool": case(lambda c: c(0.0, jax.lax.add, 1, 3, padding=1, use_ceil=True), (4, 8)),
    "RMSNorm": case(lambda c: c(32)),
    "RotaryPositionalEmbedding": case(lambda c: c(8), (6, 8)),
    "Sequential": case(lambda c: c([nn.Linear(32, 8, key=KEY), nn.Lambda(jnp.tanh), nn.Linear(8, 8, key=KEY)])),
    "Shared": case(
        lambda c: c(
            (nn.Embedding(5, 32, key=KEY), nn.Linear(32, 5, key=KEY)), lambda m: m[1].weight, lambda m: m[0].weight
        ),
        call=tied,
    ),
    "SpectralNorm": case(
        lambda c: c(nn.Linear(32, 8, key=KEY), "weight", key=KEY), call=lambda layer, x: layer(x, nn.State(layer))
    ),
    "WeightNorm": case(lambda c: c(nn.Linear(32, 8, key=KEY))),
}

LEFT_OUT = {"StatefulLayer": "a base class", "StateIndex": "a key into the state, which BatchNorm uses"}


def test_every_layer_is_covered():
    assert layer_classes(nn, eqx.Module) <= CASES.keys() | LEFT_OUT.keys()


@pytest.mark.parametrize(
    ("name", "policy"), [(name, "bf16") for name in CASES] + [("MultiheadAttention", "f16"), ("BatchNorm", "f16")]
)
def test_layer(name, policy):
    make, shape, call, options = CASES[name]
    weights, rest = eqx.partition(
        make(getattr(nn, name)), eqx.is_inexact_array, is_leaf=lambda node: isinstance(node, nn.StateIndex)
    )

    def apply(weights, x):
        return call(eqx.combine(weights, rest), x)

    assert_layer_like_float32(apply, nudged(weights), shape, policy=policy, **options)
