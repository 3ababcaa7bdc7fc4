import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mpjax
from tests.trees.helpers import cpu, dtypes, mixed_tree, train_state


def test_only_float32_goes_down_and_only_half_comes_up():
    tree = {**mixed_tree(), "f16": jnp.ones(1, jnp.float16), "f64": np.ones(1), "fp8": jnp.ones(1, jnp.float8_e5m2)}
    down = mpjax.to_reduced_precision(tree)
    changed = {name for name in tree if down[name] is not tree[name]}
    assert changed == {"float", "numpy", "numpy_scalar"}
    assert dtypes([down[name] for name in changed]) == {"bfloat16"}
    up = mpjax.to_full_precision(down)
    assert {name for name in tree if up[name] is not down[name]} == changed | {"f16"}
    assert dtypes([up[name] for name in changed | {"f16"}]) == {"float32"}


def test_the_platform_chooses():
    x = jax.device_put(jnp.ones(2), cpu(1))
    for off in ({"gpu": "f16", "cpu": None}, {"CUDA": "f16"}, None):
        assert mpjax.to_reduced_precision(x, off) is x
    half = mpjax.to_reduced_precision(x, {"gpu": "bf16", " CPU": "half"})
    assert (half.dtype, half.devices()) == (jnp.float16, {cpu(1)})
    for off in ("gpu", ["tpu", "cuda"], (), {"gpu": "f16", "cpu": None}):
        assert mpjax.to_full_precision(half, off) is half
    assert mpjax.to_full_precision(half, "cpu").dtype == jnp.float32


def test_tracers_are_on_the_default_backend():
    def f(x):
        return mpjax.to_reduced_precision(x, {jax.default_backend(): "f16"})

    assert jax.jit(jax.vmap(f))(jnp.ones(2)).dtype == jnp.float16
    gradient = jax.grad(lambda x: mpjax.to_full_precision(f(x)) ** 2)(3.0)
    assert (gradient, gradient.dtype) == (6, jnp.float32)


def test_an_optimizer_state_stays_float32():
    out = mpjax.to_reduced_precision(train_state())
    assert (dtypes(out.params), dtypes(out.opt_state)) == ({"bfloat16"}, {"float32"})


@pytest.mark.parametrize(
    ("dtype", "message"),
    [("f32", "must be 'bf16'"), ({"gpus": "f16"}, "not a platform"), ({"gpu": "f16", "cuda": "bf16"}, "twice")],
)
def test_bad_arguments(dtype, message):
    with pytest.raises(ValueError, match=message):
        mpjax.to_reduced_precision({}, dtype)
