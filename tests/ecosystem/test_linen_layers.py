"""Every layer of `flax.linen`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

from tests.ecosystem.helpers import assert_layer_like_float32, layer_classes, nudged, run

ROWS, SEQUENCE, IMAGE = (6, 8), (2, 5, 8), (2, 4, 4, 8)
KEY = jax.random.key(0)


def plain(layer, x):
    return layer(x)


def one_step(cell, x):
    return cell((jnp.tanh(x), jnp.tanh(-x)) if "LSTM" in type(cell).__name__ else jnp.tanh(x), x)


def causal(layer, x):
    return layer(x, mask=nn.make_causal_mask(x[..., 0]))


def updating(layer, x):
    return layer(x, update_stats=True)


def case(layer, shape=ROWS, call=plain, **options):
    return layer, shape, call, options


CASES = {
    "BatchNorm": case(nn.BatchNorm(use_running_average=False), IMAGE),
    "Bidirectional": case(nn.Bidirectional(nn.RNN(nn.GRUCell(8)), nn.RNN(nn.SimpleCell(8))), SEQUENCE),
    "Conv": case(nn.Conv(8, (3, 3), strides=2, feature_group_count=2, padding="CIRCULAR"), IMAGE),
    "ConvLSTMCell": case(nn.ConvLSTMCell(8, (2, 2)), IMAGE, one_step),
    "ConvLocal": case(nn.ConvLocal(8, (3,)), SEQUENCE, kept=1),  # patches are cut by a convolution of three terms
    "ConvTranspose": case(nn.ConvTranspose(8, (3, 3), strides=(2, 2), transpose_kernel=True), IMAGE),
    "Dense": case(nn.Dense(8)),
    "DenseGeneral": case(nn.DenseGeneral((2, 4), axis=(-2, -1)), SEQUENCE),
    "Dropout": case(nn.Dropout(0.3, deterministic=False)),
    "Einsum": case(nn.Einsum((8, 2, 4), "bd,dhk->bhk")),
    "Embed": case(nn.Embed(7, 8), call=lambda layer, x: layer.attend(x + layer(jnp.arange(6) % 4))),
    "GRUCell": case(nn.GRUCell(8), call=one_step),
    "GroupNorm": case(nn.GroupNorm(2), IMAGE),
    "InstanceNorm": case(nn.InstanceNorm(), IMAGE),
    "LSTMCell": case(nn.LSTMCell(8), call=one_step),
    "LayerNorm": case(nn.LayerNorm(), (6, 32)),
    "MGUCell": case(nn.MGUCell(8), call=one_step),
    "MultiHeadAttention": case(nn.MultiHeadAttention(2, dropout_rate=0.2, deterministic=False), (2, 6, 16)),
    "MultiHeadDotProductAttention": case(nn.MultiHeadDotProductAttention(2, normalize_qk=True), (2, 6, 16), causal),
    "OptimizedLSTMCell": case(nn.OptimizedLSTMCell(8), call=one_step),
    "PReLU": case(nn.PReLU()),
    "RMSNorm": case(nn.RMSNorm(), (6, 32)),
    "RNN": case(
        nn.RNN(nn.OptimizedLSTMCell(8), return_carry=True, reverse=True),
        SEQUENCE,
        lambda layer, x: layer(x, seq_lengths=jnp.array([3, 5])),
    ),
    "Sequential": case(nn.Sequential([nn.Dense(8), nn.gelu, nn.Dense(8)])),
    "SimpleCell": case(nn.SimpleCell(8, residual=True), call=one_step),
    "SpectralNorm": case(nn.SpectralNorm(nn.Dense(8)), call=updating),
    "WeightNorm": case(nn.WeightNorm(nn.Dense(8))),
}

LEFT_OUT = {
    "Module": "a base class",
    "RNNCellBase": "a base class",
    "SelfAttention": "a deprecated name of MultiHeadDotProductAttention",
    **dict.fromkeys(
        ["Fp8DirectDotGeneralOp", "Fp8DotGeneral", "Fp8DotGeneralOp", "Fp8Einsum", "NANOOFp8DotGeneralOp"],
        "it rounds to FP8 itself, so it has no float32 form",
    ),
}


def test_every_layer_is_covered():
    assert layer_classes(nn, nn.Module) <= CASES.keys() | LEFT_OUT.keys()
    assert all(type(layer) is getattr(nn, name) for name, (layer, *_) in CASES.items())


@pytest.mark.parametrize(
    ("name", "policy"),
    [(name, "bf16") for name in CASES] + [(name, "f16") for name in ("Conv", "MultiHeadDotProductAttention", "RNN")],
)
def test_layer(name, policy):
    layer, shape, call, options = CASES[name]
    rest = run(lambda: layer.init({"params": KEY, "dropout": KEY}, jnp.ones(shape), method=call))
    weights = nudged(rest.pop("params", {}))

    def apply(weights, x):
        return layer.apply({"params": weights, **rest}, x, method=call, mutable=list(rest), rngs={"dropout": KEY})

    assert_layer_like_float32(apply, weights, shape, policy=policy, **options)
