"""Oracles and probes for the transform's tests."""

import re

import jax
import jax.numpy as jnp
import numpy as np

import mpjax
from mpjax._transform.api.arguments import Call
from mpjax._transform.api.program import plan_call

HALVES = ["bf16", "f16"]
TOLERANCE = {"bf16": 2e-2, "f16": 3e-3}


def normal(seed, *shape, scale=1.0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape) * scale, jnp.float32)


def error(found, expected):
    """The relative error of a whole tree, after checking its structure, shapes and dtypes."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    pairs = list(zip(jax.tree.leaves(found), jax.tree.leaves(expected)))
    assert [(a.shape, a.dtype) for a, _ in pairs] == [(b.shape, b.dtype) for _, b in pairs]
    a, b = (np.concatenate([np.asarray(x, np.float64).ravel() for x in side]) for side in zip(*pairs))
    return np.linalg.norm(a - b) / max(np.linalg.norm(b), 1e-30)


def products(fun, *args):
    """The operand type of each matmul and convolution that is handed to XLA."""
    text = jax.jit(fun).lower(*args).as_text()
    return re.findall(r"stablehlo\.(?:dot_general|convolution).*: \(tensor<(?:\d+x)*(\w+)>", text)


def tuned(fun, policy="bf16", **options):
    """`mpjax.value_and_grad`, jitted, with a loss scale where one is needed."""
    scale = 1024.0 if policy == "f16" else None
    return jax.jit(lambda *args: mpjax.value_and_grad(fun, policy, **options)(*args, loss_scale=scale))


def assert_matches_float32(fun, *args, policy="bf16", **options):
    value, grads = tuned(fun, policy, **options)(*args)
    expected_value, expected_grads = jax.jit(jax.value_and_grad(fun, **options))(*args)
    assert error(value, expected_value) < TOLERANCE[policy]
    assert error(grads, expected_grads) < TOLERANCE[policy]


def plans(fun, *args, policy="bf16"):
    """The plan of `fun` on the tuned path, and those nested in it."""
    call = Call(fun, args, {})
    found = [plan_call(call, call.arrays, call.paths, mpjax.Policy(policy)).plan]
    for plan in found:
        found.extend(child for children in plan.children.values() for child in children)
    return found


def fusions(fun, *args):
    return [step.detail for plan in plans(fun, *args) for step in plan.graph.steps if getattr(step, "detail", "")]


def misses(fun, *args):
    return [miss.why for plan in plans(fun, *args) for miss in plan.misses]


def saved_bytes(fun, *args):
    """What the backward pass keeps, beyond the arguments themselves."""
    jaxpr = jax.make_jaxpr(lambda *args: jax.vjp(fun, *args)[1])(*args).jaxpr
    kept = {id(var): var.aval for var in jaxpr.outvars if var not in jaxpr.invars}
    return sum(aval.size * aval.dtype.itemsize for aval in kept.values())
