"""JAX's own ODE solver, whose derivative is a custom rule that indexes its residuals."""

import jax
import jax.numpy as jnp
from jax.experimental.ode import odeint

import mpjax
from tests.ecosystem.helpers import run
from tests.transform.helpers import error, normal


def test_solve_at_constant_times_keeps_its_tolerance():
    def loss(w, start):
        path = odeint(lambda y, t, w: jnp.tanh(y @ w), start, jnp.array([0.0, 1.0]), w, rtol=1e-5, atol=1e-5)
        return (path**2).sum()

    args = normal(0, 8, 8, scale=0.3), normal(1, 8)
    for found, expected in zip(run(mpjax.value_and_grad(loss), *args), run(jax.value_and_grad(loss), *args)):
        assert error(found, expected) < 1e-4
