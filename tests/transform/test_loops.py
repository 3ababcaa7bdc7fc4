import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import mpjax
from tests.transform.helpers import HALVES, assert_matches_float32, error, normal, tuned


def scans(fun, *args):
    def walk(jaxpr):
        for eqn in jaxpr.eqns:
            if eqn.primitive.name == "scan":
                yield eqn
            for inner in jax.extend.core.jaxprs_in_params(eqn.params):
                yield from walk(inner)

    return list(walk(jax.make_jaxpr(fun)(*args).jaxpr))


@pytest.mark.parametrize("policy", HALVES)
def test_an_lstm_joins_its_gates_once(policy):
    model, x = nn.RNN(nn.OptimizedLSTMCell(16), reverse=True), normal(0, 8, 6, 16)
    params = model.init(jax.random.key(0), x)

    def loss(params, x):
        return (model.apply(params, x) ** 2).mean()

    assert_matches_float32(loss, params, x, policy=policy)
    assert "concatenate" not in str(scans(tuned(loss, policy), params, x)[0].params["jaxpr"])


def test_half_stored_weights_enter_a_scan_in_half():
    def loss(ws, x):
        return (jax.lax.scan(lambda x, w: (jnp.tanh(x @ w.T), None), x, ws)[0] ** 2).mean()

    args = normal(0, 3, 16, 16, scale=0.3), normal(1, 8, 16)
    stored = mpjax.value_and_grad(loss, mpjax.Policy(param="bf16"))
    assert error(stored(*args), mpjax.value_and_grad(loss)(*args)) < 1e-6
    for scan in scans(stored, *args):
        assert any((var.aval.shape, var.aval.dtype) == ((3, 16, 16), jnp.bfloat16) for var in scan.invars)
