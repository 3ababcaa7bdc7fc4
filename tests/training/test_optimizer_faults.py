"""An optimizer that makes inf or NaN of finite gradients. Small states are read, and large ones are bounded."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mpjax
from mpjax import Reason
from mpjax._training import update
from mpjax._training.bounds import Proof
from mpjax._transform.ir.flatten import flatten
from mpjax._transform.ir.graph import evaluate
from tests.training.helpers import assert_identical, linear_loss, make_state

LARGE = 2**18 + 1
# Each with the last element of a gradient that is otherwise 1.
FAULTS = {
    "schedule": (optax.adam(lambda count: 1e-3 * count**-0.5), 1),
    "no epsilon": (optax.adam(1e-3, eps=0), 0),
    "injected epsilon": (optax.inject_hyperparams(optax.adam)(1e-3, eps=0.0), 0),
    "overflow": (optax.sgd(lambda count: 1e30 * (count + 1)), 1e10),
    "only a moment": (optax.chain(optax.scale(1e10), optax.adam(1e-3)), 1e15),
}


@pytest.mark.parametrize(("fault", "size"), [("schedule", 8), ("no epsilon", 8), *((name, LARGE) for name in FAULTS)])
def test_is_a_skip_with_its_own_reason(fault, size):
    tx, last = FAULTS[fault]
    before = make_state({"w": jnp.ones(size)}, tx, "f16", loss_scale=8)
    after, info = mpjax.train_step(linear_loss)(before, jnp.ones(size).at[-1].set(last))
    assert (info.reason, bool(np.isnan(info.loss)), after.mpjax.loss_scale.value) == (Reason.NONFINITE_UPDATE, True, 8)
    assert_identical((after.params, after.opt_state), (before.params, before.opt_state))


@pytest.mark.parametrize("name", ["adamw", "lamb", "lion", "radam", "adagrad"])
def test_sound_updates_of_a_large_state_are_applied(name):
    tx = optax.chain(optax.clip_by_global_norm(1e3), getattr(optax, name)(optax.linear_schedule(0, 1, 2)))
    sizes = jnp.array([0, 1e-30, 1e15, 1])
    step = mpjax.train_step(lambda params, size: linear_loss(params, size * (jnp.arange(LARGE) % 2)))
    assert not jax.lax.scan(step, make_state({"w": jnp.zeros(LARGE)}, tx), sizes)[1].skipped.any()


def test_an_update_of_many_leaves_is_bounded_and_not_read(monkeypatch):
    read = []
    monkeypatch.setattr(update, "_changes", lambda new, _: read.append(new) or new)
    state = jax.eval_shape(lambda: make_state([jnp.ones(2048)] * 256, optax.adamw(1e-3)))
    jax.eval_shape(mpjax.train_step(lambda params, x: (jnp.stack(params) * x).sum()), state, 1.0)
    assert not read


def test_an_element_too_large_for_the_bounds_stays_finite():
    state, _ = mpjax.train_step(lambda p, x: p["w"][0] * 0 + (p["w"] - jax.lax.stop_gradient(p["w"]))[1] * x)(
        make_state({"w": jnp.full(LARGE, 3e38)}, optax.sgd(lambda count: count + 1.0), "f32"), -1e38
    )
    assert mpjax.all_finite(state.params)


@pytest.mark.parametrize("seed", range(40))
def test_random_formulas_are_finite_where_the_bounds_say_so(seed):
    rng = np.random.default_rng(seed)
    unary, binary = [jnp.square, jnp.sqrt, jnp.abs, jax.lax.rsqrt], [jnp.add, jnp.subtract, jnp.multiply, jnp.divide]

    def update(w, g, rate):
        values = [w, g, jnp.abs(w) + 1e-3, rate]
        for _ in range(3):
            a, b = (values[i] for i in rng.integers(len(values), size=2))
            values.append(unary[rng.integers(4)](a) if rng.random() < 0.3 else binary[rng.integers(4)](a, b))
        return w - values[-1]

    elements = np.float32([0, 1e-30, -1e-3, 1, -1, 1e12])
    w, g = map(np.ravel, np.meshgrid(elements, elements))
    jaxpr = jax.make_jaxpr(update)(w, g, 1.0)
    graph = flatten(jaxpr)
    proof = Proof(graph, graph.inputs[:1], graph.inputs[1:2])
    for rate in np.float32([0, -2, 1e30]) if proof.bounded else ():
        new, *scalars = evaluate(dataclasses.replace(graph, outputs=[*graph.outputs, *proof.scalars]), [w, g, rate])
        assert np.isfinite(new).all() or not proof.holds(scalars, jnp.float32(1e12))
