"""`autocast` around one layer of a Haiku model."""

import jax
import numpy as np
import pytest

import mpjax
from tests.transform.helpers import TOLERANCE, error, normal, products

hk = pytest.importorskip("haiku")
X, KEY = normal(0, 16, 32), jax.random.key(0)


def model(wrap):
    def block(x):
        x = hk.BatchNorm(True, True, 0.9)(hk.Linear(32, w_init=hk.initializers.Orthogonal())(x), is_training=True)
        return hk.dropout(hk.next_rng_key(), 0.5, x)

    return hk.transform_with_state(lambda x: hk.dropout(hk.next_rng_key(), 0.5, wrap(hk.Linear(8))(wrap(block)(x))))


@pytest.mark.parametrize("outer", [lambda fun: fun, jax.jit], ids=["eager", "jit"])
def test_weights_state_and_random_keys_are_those_of_the_plain_model(outer):
    mixed, plain = model(mpjax.autocast), model(lambda fun: fun)
    variables = outer(plain.init)(KEY, X)
    jax.tree.map(np.testing.assert_array_equal, outer(mixed.init)(KEY, X), variables)
    assert 0 < error(outer(mixed.apply)(*variables, KEY, X), plain.apply(*variables, KEY, X)) < TOLERANCE["bf16"]
    assert products(mixed.apply, *variables, KEY, X) == ["bf16", "bf16"]
