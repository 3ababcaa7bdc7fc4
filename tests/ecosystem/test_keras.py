"""Keras 3 models on the JAX backend: their stateless calls, `autocast` around them, and `fit`."""

import os
from unittest import mock

import jax
import numpy as np
import pytest

import mpjax
from tests.ecosystem.helpers import assert_like_float32, nudged
from tests.transform.helpers import TOLERANCE, error, normal, products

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


# Keras hands its variables to NumPy in a way that NumPy 2 warns about.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
X, Y = np.asarray(normal(1, 16, 16)), np.asarray(normal(2, 16, 8))


def small(cls=keras.Model):
    keras.utils.set_random_seed(0)
    x = keras.Input((16,))
    hidden = layers.BatchNormalization()(layers.Dense(32, activity_regularizer="l2", name="hidden")(x))
    return cls(x, layers.Dense(8, name="head")(layers.Dropout(0.25)(hidden)))


def compiled(model, **options):
    model.compile(keras.optimizers.SGD(0.1, momentum=0.5), "mse", **options)
    return model


def values(variables):
    return [np.asarray(variable.value) for variable in variables]


def as_arrays(run):
    return {name: np.array(values) for name, values in run.history.items()}


def fit(model, y=Y):
    return as_arrays(model.fit(X, y, batch_size=8, shuffle=False, verbose=0))


@pytest.mark.parametrize("policy", ["bf16", "f16"])
def test_fit_evaluate_and_predict(policy):
    plain, model = compiled(small(), metrics=["mae"]), compiled(mpjax.initialize(small(), policy), metrics=["mae"])
    assert 0 < error(model.predict(X, verbose=0), plain.predict(X, verbose=0)) < TOLERANCE[policy]
    assert 0 < error(*(np.array(m.evaluate(X, Y, verbose=0)) for m in (model, plain))) < TOLERANCE[policy]
    assert error(fit(model), fit(plain)) < TOLERANCE[policy]
    assert 0 < error(model.layers[1].kernel.value, plain.layers[1].kernel.value) < TOLERANCE[policy]
    assert error(values(model.non_trainable_variables), values(plain.non_trainable_variables)) < TOLERANCE[policy]


def test_a_bad_step_is_skipped_and_a_saved_model_resumes(tmp_path):
    model = mpjax.initialize(compiled(small()), "f16", loss_scale=1024)
    fit(model)
    before = values(model.weights)
    assert np.isfinite(fit(model, Y * 1e6)["loss"])
    assert np.isnan(fit(model, Y * np.nan)["loss"])
    jax.tree.map(np.testing.assert_array_equal, values(model.weights), before)
    assert (model.optimizer.dynamic_scale.value, model.optimizer.iterations.value) == (256, 2)
    assert model.layers[3].seed_generator.state.value[1] == 6

    model.save(tmp_path / "model.keras")
    loaded = mpjax.initialize(keras.saving.load_model(tmp_path / "model.keras"), "f16")
    jax.tree.map(np.testing.assert_array_equal, *(values(m.weights + m.optimizer.variables) for m in (loaded, model)))
    assert np.isfinite(fit(loaded)["loss"])
    assert (loaded.optimizer.dynamic_scale.value, loaded.optimizer.iterations.value) == (256, 4)


def test_metrics_see_masks():
    def history(policy):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([layers.Embedding(4, 8, mask_zero=True), layers.Dense(8)])
        model = mpjax.initialize(model, policy) if policy else model
        return compiled(model, weighted_metrics=["mae"]).fit(
            np.eye(4, dtype=np.int32), np.ones((4, 4, 8)).cumsum(0), verbose=0
        )

    assert error(as_arrays(history("bf16")), as_arrays(history(None))) < TOLERANCE["bf16"]


def test_a_train_step_of_one_s_own_is_guarded():
    class Own(keras.Model):
        def train_step(self, state, data):
            return super().train_step(state, data)

    model = compiled(mpjax.initialize(small(Own)))
    assert np.isfinite(fit(model)["loss"])
    before = values(model.weights)
    fit(model, Y * np.nan)
    jax.tree.map(np.testing.assert_array_equal, values(model.weights), before)
    with pytest.raises(TypeError, match="its own train_step"):
        mpjax.initialize(model, "f16")


@pytest.mark.parametrize("part", [lambda m: m, lambda m: m.call, lambda m: lambda *a, **k: m(*a, **k)])
def test_autocast_keeps_statistics_and_seeds(part):
    model, plain = small(), small()
    for _ in range(2):
        assert (
            0 < error(mpjax.autocast(part(model))(X, training=True), part(plain)(X, training=True)) < TOLERANCE["bf16"]
        )
    assert error(values(model.non_trainable_variables), values(plain.non_trainable_variables)) < TOLERANCE["bf16"]


def test_layers_go_by_their_names():
    model = small()
    assert products(mpjax.autocast(model, mpjax.Policy(keep="^head/kernel")), X) == ["bf16", "f32"]
    grads = mpjax.grad(lambda model: model(X).sum())(model)
    assert [grad.shape for grad in grads] == [variable.shape for variable in model.trainable_variables]
    with pytest.raises(AttributeError, match=r"mpjax\.initialize\(model"):
        mpjax.autocast(model).compile()
