"""One comparison with float32, for programs from any library."""

import inspect

import jax
import jax.numpy as jnp

import mpjax
from tests.transform.helpers import TOLERANCE, error, normal, products

WIDTH = 8


def run(fun, *args):
    """`fun(*args)`, compiled quickly, and with every rounding that the program asks for."""
    options = {"xla_backend_optimization_level": 0, "xla_allow_excess_precision": False}
    return jax.jit(fun, compiler_options=options)(*args)


def score(outputs):
    """A smooth scalar to which every floating output contributes, with no cancellation."""
    floats = [x for x in jax.tree.leaves(outputs) if jnp.issubdtype(x.dtype, jnp.floating)]
    return sum(jnp.mean((x - normal(9, *x.shape)) ** 2) for x in floats)


def assert_like_float32(forward, params, *args, policy="bf16", kept=None):
    """Outputs and gradients are float32's, in float32's dtypes, and every product is half.

    If the rules leave some products in float32, `kept` is their number in the forward pass.
    """

    def loss(params, *args):
        return score(forward(params, *args))

    def mixed(*args):
        value, grads = mpjax.value_and_grad(loss, policy)(*args, loss_scale=256.0 if policy == "f16" else None)
        return mpjax.autocast(forward, policy)(*args), value, grads

    expected = run(lambda *args: (forward(*args), *jax.value_and_grad(loss)(*args)), params, *args)
    found = run(mixed, params, *args)
    for part, reference in zip(found, expected):
        assert error(part, reference) < TOLERANCE[policy]
    assert error(found[2], expected[2]) > 0
    types = products(mixed if kept is None else mpjax.autocast(forward, policy), params, *args)
    assert policy in types
    assert [name for name in types if name != policy] == ["f32"] * (kept or 0)


def assert_layer_like_float32(apply, weights, shape, **options):
    """The same for `apply(weights, x)` behind a projection, so that layers with no product of their own meet one."""

    def forward(params, x):
        return apply(params["layer"], x @ params["projection"])

    params = {"layer": weights, "projection": normal(1, WIDTH, shape[-1], scale=WIDTH**-0.5)}
    assert_like_float32(forward, params, normal(2, *shape[:-1], WIDTH), **options)


def nudged(weights):
    """Weights away from the zeros and ones that they start at, which would hide a term."""
    return jax.tree.map(lambda x: jax.device_get(x) + jax.device_get(normal(3, *x.shape, scale=0.05)), weights)


def layer_classes(namespace, base):
    return {name for name, value in vars(namespace).items() if inspect.isclass(value) and issubclass(value, base)}
