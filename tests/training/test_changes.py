"""What the loss does to the objects that it is given reaches the caller."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import mpjax
from tests.training.helpers import linear_loss, make_state, relative_error
from tests.training.test_nnx import setup, snapshot

X, TX = jnp.ones((4, 8)), optax.adam(0.1)


class Counting(nnx.Module):
    def __init__(self):
        self.linear, self.frozen, self.calls = nnx.Linear(8, 8, rngs=nnx.Rngs(0)), nnx.Param(jnp.zeros(())), 0
        self.config = {"sizes": [8, 8]}  # not hashable

    def __call__(self, x):
        self.frozen[...] += 1
        self.linear.bias[...] += 1
        self.calls += 1
        return self.linear(x).mean()


@pytest.mark.parametrize("place", ["batch", "later", "keyword"])
@pytest.mark.parametrize("framework", ["linen", "nnx"])
def test_a_dropout_draws_the_masks_that_it_would_alone(framework, place):
    def loss(_, batch, *rest, **named):
        (dropout,) = (*batch[1:], *rest, *named.values())
        return batch[0].sum(), dropout(batch[0])

    def step():
        args = {"batch": [(X, dropout)], "later": [(X,), dropout], "keyword": [(X,)]}[place]
        result = built(*state, *args, **({"dropout": dropout} if place == "keyword" else {}))
        return (result[1] if framework == "linen" else result).aux

    dropout, alone = (nnx.Dropout(0.5, rngs=nnx.Rngs(0)) for _ in range(2))
    state = [make_state({"w": X})] if framework == "linen" else setup(model=nnx.Linear(1, 1, rngs=nnx.Rngs(0)))
    built = (mpjax if framework == "linen" else mpjax.nnx).train_step(loss, has_aux=True)
    np.testing.assert_array_equal([step(), step()], [alone(X), alone(X)])


def test_the_linen_step_reverts_statistics_on_a_skip():
    norm, state = nnx.BatchNorm(8, momentum=0.5, rngs=nnx.Rngs(0)), make_state({"w": X})
    step = mpjax.train_step(lambda params, x, norm: linear_loss(params, norm(x)))
    for x in (X, X * jnp.nan):
        step(state, x, norm)
        assert norm.mean[...].tolist() == [0.5] * 8


@pytest.mark.parametrize("accumulate", [1, 2])
def test_writes_to_parameters_and_python_attributes(accumulate):
    model, optimizer = setup(model=Counting(), tx=optax.sgd(8.0), wrt=nnx.All(nnx.Param, nnx.PathContains("linear")))
    step, kernel = mpjax.nnx.train_step(Counting.__call__, accumulate=accumulate, weight="equal"), model.linear.kernel
    for _ in range(2):
        step(model, optimizer, X)
    assert (model.frozen[...], model.linear.bias[0], model.calls) == (2 * accumulate, 2 * accumulate - 2, 2)
    assert model.linear.kernel is kernel
    assert (optimizer.step[...], optimizer.mpjax.skipped[...]) == (2, 0)


@pytest.mark.parametrize(("policy", "accumulate"), [("p=bf16,c=bf16", 1), ("bf16", 2)])
def test_writes_to_nnx_parameters_in_a_train_state(policy, accumulate):
    def loss(params, x):
        model = nnx.merge(definition, params)
        model.bias[...] += 1
        return model(x).mean()

    definition, params = nnx.split(nnx.Linear(8, 8, rngs=nnx.Rngs(0)))
    step, state = (
        mpjax.train_step(loss, accumulate=accumulate, weight="equal"),
        make_state(params, optax.sgd(0), policy),
    )
    assert [step(state, x)[0].params["bias"][0] for x in (X, X * jnp.nan)] == [accumulate, 0]


def test_weight_norm_trains_as_in_plain_nnx():
    def loss(model, x):
        return jnp.square(model(x) - 1).mean()

    model, plain = (nnx.WeightNorm(nnx.Linear(8, 8, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(1)) for _ in range(2))
    nnx.Optimizer(plain, optax.sgd(0.1), wrt=nnx.Param).update(plain, nnx.grad(loss)(plain, X))
    mpjax.nnx.train_step(loss)(*setup("f32", optax.sgd(0.1), model=model), X)
    assert relative_error(snapshot(model), snapshot(plain)) < 1e-6


def test_the_nnx_step_is_traced_lowered_and_compiled_like_a_jitted_function():
    def build():
        return setup(tx=TX, model=nnx.Linear(8, 8, rngs=nnx.Rngs(0)))

    step, found, expected = mpjax.nnx.train_step(lambda model, x: model(x).mean()), build(), build()
    assert "rounded_dot_general" in str(step.trace(*found, X).jaxpr)
    compiled = step.lower(*nnx.eval_shape(build), jax.ShapeDtypeStruct(X.shape, X.dtype)).compile()
    assert compiled.memory_analysis().argument_size_in_bytes > 0
    assert compiled(*found, X).loss == step(*expected, X).loss
    assert relative_error(snapshot(found), snapshot(expected)) == 0
