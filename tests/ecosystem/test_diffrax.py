"""A neural ODE, whose solver is made of nested loops, custom derivatives and error checks."""

import jax
import jax.numpy as jnp
import pytest

import mpjax
from tests.ecosystem.helpers import assert_like_float32, run
from tests.transform.helpers import TOLERANCE, error, normal

diffrax = pytest.importorskip("diffrax")

PARAMS, START = (normal(0, 8, 16, scale=0.3), normal(1, 16, 8, scale=0.3)), normal(2, 6, 8)


def solve(params, start, solver, step=0.25, **options):
    term = diffrax.ODETerm(lambda t, y, params: jnp.tanh(y @ params[0]) @ params[1])
    return diffrax.diffeqsolve(term, solver, 0.0, 1.0, step, start, params, max_steps=64, **options)


@pytest.mark.parametrize("adjoint", ["RecursiveCheckpointAdjoint", "BacksolveAdjoint"])
def test_fixed_steps(adjoint):
    def forward(params, start):
        return solve(params, start, diffrax.Euler(), adjoint=getattr(diffrax, adjoint)()).ys

    assert_like_float32(forward, PARAMS, START)


def test_adaptive_steps_meet_their_tolerance_in_as_many_steps():
    def loss(params, start):
        solution = solve(params, start, diffrax.Tsit5(), None, stepsize_controller=diffrax.PIDController(1e-6, 1e-6))
        return (solution.ys**2).sum(), (solution.ys, solution.stats["num_steps"])

    (value, (end, steps)), grads = run(mpjax.value_and_grad(loss, has_aux=True), PARAMS, START)
    expected = run(jax.value_and_grad(loss, has_aux=True), PARAMS, START)
    (expected_value, (expected_end, expected_steps)), expected_grads = expected
    assert steps == expected_steps
    assert error((value, end), (expected_value, expected_end)) < 1e-5
    assert error(grads, expected_grads) < TOLERANCE["bf16"]
    assert error(run(mpjax.autocast(loss), PARAMS, START)[1][0], expected_end) < 1e-5
