"""Keras 3 models on the JAX backend, through their stateless calls."""

import os
from unittest import mock

import pytest

from tests.ecosystem.helpers import assert_like_float32, nudged
from tests.transform.helpers import normal

with mock.patch.dict(os.environ, KERAS_BACKEND="jax"):
    keras = pytest.importorskip("keras")
layers = keras.layers


def convolutional(x):
    x = layers.BatchNormalization()(layers.Conv2D(8, 3, padding="same")(x))
    x = layers.SeparableConv2D(8, 3, padding="same", activation="gelu")(layers.AveragePooling2D(2)(x))
    return layers.Dense(6, activation="softmax")(layers.Dropout(0.2)(layers.Flatten()(x)))


def transformer(x):
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 8)(x, x, use_causal_mask=True))
    return layers.Dense(6)(x)


def recurrent(x):
    return layers.GRU(8)(layers.LSTM(8, return_sequences=True)(x))


@pytest.mark.parametrize(
    ("body", "shape", "policy"),
    [
        (convolutional, (4, 4, 6), "bf16"),
        (transformer, (6, 16), "bf16"),
        (transformer, (6, 16), "f16"),
        (recurrent, (5, 8), "bf16"),
    ],
)
def test_model(body, shape, policy):
    keras.utils.set_random_seed(0)
    inputs = keras.Input(shape)
    model = keras.Model(inputs, body(inputs))
    weights, rest = ([v.value for v in vs] for vs in (model.trainable_variables, model.non_trainable_variables))

    def forward(weights, x):
        outputs, state = model.stateless_call(weights, rest, x, training=True)
        return outputs, [value for value in state if value.dtype == "float32"]

    assert_like_float32(forward, nudged(weights), normal(0, 4, *shape), policy=policy)
