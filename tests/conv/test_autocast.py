import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mpjax
from mpjax import conv

SPECS = {
    "plain": conv.Spec(16, 4, strides=2, padding="SAME_LOWER"),
    "grouped": conv.Spec(16, 3, dilation=2, groups=2, layout="NCHW"),
    "transposed": conv.Spec(16, 3, strides=2, groups=2, padding="SAME_LOWER", transposed=True),
}


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
@pytest.mark.parametrize(("policy", "tolerance"), [("bf16", 2**-7), ("f16", 2**-10)])
def test_the_convolution_runs_in_half_and_parameters_stay_float32(spec, policy, tolerance):
    x = jax.random.normal(jax.random.key(1), (4, 16, 16, 16))
    params = conv.init(jax.random.key(0), spec, x)

    def run(fun):
        y, pull_back = jax.vjp(lambda params, x: fun(spec, params, x), params, x)
        return y, pull_back(jnp.cos(jnp.arange(y.size, dtype=jnp.float32) ** 2).reshape(y.shape))

    fast = jax.jit(lambda: run(mpjax.autocast(conv.apply, policy, scaled=True)))
    operands = re.findall(r"stablehlo\.convolution.*: \(tensor<\S+x(\w+)>, tensor<\S+x(\w+)>\)", fast.lower().as_text())
    assert operands == [(policy, policy)] * 3
    for actual, expected in zip(*map(jax.tree.leaves, (fast(), jax.jit(lambda: run(conv.apply))()))):
        assert actual.dtype == jnp.float32
        assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)
