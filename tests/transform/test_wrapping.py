"""`autocast` and `full_precision` around, and inside, modules."""

import inspect

import equinox as eqx
import flax.linen as nn
import jax
import pytest
from flax import nnx

import mpjax
from tests.transform.helpers import TOLERANCE, error, normal, products

X = normal(0, 4, 32)
wrappers = pytest.mark.parametrize("wrap", [mpjax.full_precision, mpjax.autocast])


@wrappers
def test_a_wrapped_nnx_layer_still_trains(wrap):
    def build(wrap):
        return nnx.Sequential(nnx.Linear(32, 32, rngs=nnx.Rngs(0)), wrap(nnx.Linear(32, 8, rngs=nnx.Rngs(1))))

    def loss(model):
        return (model(X) ** 2).mean()

    found, expected = mpjax.value_and_grad(loss)(build(wrap))[1], nnx.grad(loss)(build(lambda layer: layer))
    assert error(jax.tree.leaves(found), jax.tree.leaves(expected)) < TOLERANCE["bf16"]
    assert nnx.graphdef(build(wrap)) == nnx.graphdef(build(wrap))


@pytest.mark.parametrize(("wrap", "runs_in"), [(mpjax.full_precision, "f32"), (mpjax.autocast, "bf16")])
def test_a_wrapped_equinox_layer_keeps_its_weights_and_signature(wrap, runs_in):
    layer = eqx.nn.Linear(32, 8, key=jax.random.key(0))
    assert error(jax.tree.leaves(wrap(layer)), jax.tree.leaves(layer)) == 0
    assert inspect.signature(wrap(layer)) == inspect.signature(layer)
    assert products(mpjax.autocast(lambda layer: layer(X[0]), "f16"), wrap(layer)) == [runs_in]


@pytest.mark.parametrize(("wrap", "runs_in"), [(mpjax.full_precision, "f32"), (mpjax.autocast, "bf16")])
def test_inside_a_linen_module(wrap, runs_in):
    class Decorated(nn.Module):
        @wrap
        @nn.compact
        def __call__(self, x):
            return nn.Dense(8)(x)

    class Around(nn.Module):
        @nn.compact
        def __call__(self, x):
            return wrap(nn.Dense(8))(x)

    for model in (Decorated(), Around()):
        variables = model.init(jax.random.key(0), X)
        expected = X @ variables["params"]["Dense_0"]["kernel"]
        assert error(model.apply(variables, X), expected) < TOLERANCE["bf16"]
        assert products(model.apply, variables, X) == [runs_in]


def test_linen_updates_that_would_be_lost_are_refused():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return mpjax.autocast(nn.BatchNorm(use_running_average=False))(x)

    with pytest.raises(TypeError, match=r"BatchNorm.*mutable='batch_stats'.*Wrap the whole model\.apply"):
        Model().apply(Model().init(jax.random.key(0), X), X, mutable="batch_stats")
