"""What the tests on a card share with those that compile for one."""

import functools

import jax

import mpjax
from mpjax._check import compare, machine
from mpjax._check.cases import LOSS_SCALE


def value_and_grad(fun, policy, **options):
    scale = LOSS_SCALE if policy == "f16" else None
    return functools.partial(mpjax.value_and_grad(fun, policy, **options), loss_scale=scale)


def in_float32(fun, *args):
    """Without this precision, a card would use TF32, which is no finer than float16."""
    with jax.default_matmul_precision("highest"):
        return jax.jit(fun)(*args)


def target():
    return machine.target_of(jax.devices()[0])


def assert_passes(case):
    assert compare.run(case, target()).problems == []
