"""The contract of every rule: the same function as float32, and no less exact than plain casts.

A generator makes a program and hostile inputs from a seed. `MPJAX_SEEDS=500 pytest tests/transform/generators` is a
long run.
"""

import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mpjax
from mpjax._transform.ir.flatten import flatten
from mpjax._transform.ir.graph import as_written, evaluate
from mpjax._transform.ir.primitives import PRODUCTS, depth
from tests.transform.helpers import plans

# Two runs of equal precision differ by chance, and plain casts may happen to be exact.
CHANCE = 2.0
ROUNDINGS = {"bf16": 4 * 2.0**-8, "f16": 4 * 2.0**-11}


def seeds(quick):
    """Runs a test with `rng`, a seeded `random.Random`, that many times, or MPJAX_SEEDS times."""
    count = int(os.environ.get("MPJAX_SEEDS", quick))
    return pytest.mark.parametrize("rng", [pytest.param(random.Random(i), id=f"seed{i}") for i in range(count)])


def either_way(rng, operation):
    """A commutative operation, with its operands in a random but fixed order."""
    return rng.choice([operation, lambda a, b: operation(b, a)])


def plain_casts(fun, policy):
    """`fun` with the operands and results of its products, and their cotangents, rounded. Loops are not entered."""
    half = mpjax.Policy(policy).half

    def rounded(x):
        return jax.lax.optimization_barrier(x.astype(half)).astype(jnp.float32)

    def run(step, args):
        if step.primitive.name not in PRODUCTS or step.outvars[0].aval.dtype != jnp.float32 or depth(step) <= 4:
            return as_written(step, args)
        return [rounded(as_written(step, [*map(rounded, args[:2]), *args[2:]])[0])]

    def cast(*args):
        closed, shapes = jax.make_jaxpr(fun, return_shape=True)(*args)
        return jax.tree.unflatten(jax.tree.structure(shapes), evaluate(flatten(closed), jax.tree.leaves(args), run))

    return cast


def noise_like(tree, seed):
    leaves, structure = jax.tree.flatten(tree)
    draw = np.random.default_rng(seed).standard_normal
    return structure.unflatten([draw(x.shape, np.float32).astype(x.dtype) for x in leaves])


def derivatives(fun, order):
    """From `(params, *rest)` to the value; a gradient and a tangent; and the gradient of a gradient."""

    def run(params, *rest):
        def of_params(params):
            return fun(params, *rest)

        def gradient(params):
            value, pullback = jax.vjp(of_params, params)
            return pullback(noise_like(value, 1))[0]

        direction = noise_like(params, 2)
        value, tangent = jax.jvp(of_params, (params,), (direction,))
        if getattr(value, "size", 0) == 1:  # one sum may cancel by chance, so several directions are judged together
            several = jax.tree.map(lambda *xs: jnp.stack(xs), *(noise_like(params, seed) for seed in range(2, 10)))
            tangent = jax.vmap(lambda direction: jax.jvp(of_params, (params,), (direction,))[1])(several)
        found = {"value": value, "tangent": tangent, "gradient": gradient(params)}
        if order > 1:
            found["second"] = jax.vjp(gradient, params)[1](direction)[0]
        return found

    return jax.jit(run)


def assert_contract(fun, params, *rest, rule, policy="bf16", order=1):
    """Checks that `rule` applies to `fun(params, *rest)`, and compares each leaf of its derivatives by itself."""
    mixed = mpjax.autocast(fun, policy, scaled=True)
    assert rule in rules_applied(fun, params, *rest, policy=policy)
    runs = (derivatives(f, order)(params, *rest) for f in (fun, plain_casts(fun, policy), mixed))
    assert_as_exact(*runs, policy)


def assert_as_exact(exact, plain, found, policy):
    """Compares three trees of results: those of float32, of plain casts and of mpjax."""
    for (path, true), cast, got in zip(jax.tree.leaves_with_path(exact), *map(jax.tree.leaves, (plain, found))):
        where = jax.tree_util.keystr(path)
        assert (got.shape, got.dtype) == (true.shape, true.dtype), where
        true, cast, got = (np.asarray(x, np.float64) for x in (true, cast, got))
        counts = np.isfinite(true) & np.isfinite(cast)
        assert np.isfinite(got[counts]).all(), where
        error, by_casts, norm = (
            np.linalg.norm(x) for x in (got[counts] - true[counts], cast[counts] - true[counts], true[counts])
        )
        assert error <= max(CHANCE * by_casts, ROUNDINGS[policy] * norm), (where, error / norm, by_casts / norm)


def rules_applied(fun, *args, policy="bf16"):
    return {getattr(step, "rule", None) for plan in plans(fun, *args, policy=policy) for step in plan.graph.steps}
