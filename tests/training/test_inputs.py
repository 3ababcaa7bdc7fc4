"""Unusual states and arguments: each trains as it would in Flax, or is refused with the fix."""

import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import mpjax
from tests.training.helpers import linear_loss, make_state

ONES = jnp.ones(8)
DROPPING_NAN = {
    "zero_nans": lambda tx: optax.chain(optax.zero_nans(), tx),
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 5),
    "apply_every": lambda tx: optax.chain(tx, optax.apply_every(2)),
    "skip_not_finite": lambda tx: optax.MultiSteps(tx, 2, should_skip_update_fn=optax.skip_not_finite),
}


@pytest.mark.parametrize("wrap", [*DROPPING_NAN.values(), lambda tx: optax.conditionally_mask(tx, lambda n: n >= 5)])
def test_half_weights_are_refused_whatever_the_optimizer_drops(wrap):
    with pytest.raises(mpjax.CheckError, match="w: bfloat16"):
        make_state({"w": ONES.astype(jnp.bfloat16)}, wrap(optax.sgd(optax.linear_schedule(0, 1, 10))))


@pytest.mark.parametrize("wrap", DROPPING_NAN.values(), ids=DROPPING_NAN)
def test_a_frozen_half_base_is_still_accepted(wrap):
    tx = optax.selective_transform(optax.adam(0.1), freeze_mask={"base": True, "w": False})
    assert make_state({"base": ONES.astype(jnp.bfloat16), "w": ONES}, wrap(tx)).params["base"].dtype == jnp.bfloat16


@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "weight": "equal"}])
def test_integer_parameters_never_change(options):
    state = make_state({"w": ONES, "codes": jnp.full(8, 100, jnp.int8)}, optax.adamw(0.5, weight_decay=0.5))
    step = mpjax.train_step(lambda p, x: (x * p["w"] * p["codes"]).mean(), **options)
    state, _ = step(state, jnp.ones((2, 8)))
    assert (state.params["codes"].dtype, state.params["codes"].tolist()) == (jnp.int8, [100] * 8)
    np.testing.assert_allclose(state.params["w"], 0.25, rtol=1e-4)


def test_a_frozen_nnx_teacher_can_be_a_later_argument():
    def loss(params, x, teacher):
        return linear_loss(params, nnx.jit(lambda teacher, x: teacher(x))(teacher, x))

    teacher = nnx.BatchNorm(8, use_running_average=True, rngs=nnx.Rngs(0))
    assert mpjax.train_step(loss)(make_state({"w": ONES}), ONES, teacher)[1].loss == pytest.approx(8, rel=1e-4)


def test_an_optimizer_inside_multisteps_gets_the_loss():
    tx = optax.MultiSteps(optax.chain(optax.sgd(1.0), optax.contrib.reduce_on_plateau()), 1)
    state, info = mpjax.train_step(linear_loss)(make_state({"w": ONES}, tx), ONES)
    assert state.opt_state.inner_opt_state[1].best_value == info.loss == 8


class Unset(TrainState):
    last: Any = None

    def apply_gradients(self, *, grads):
        return super().apply_gradients(grads=grads, last=grads)


def plain():
    return make_state({"w": ONES})


def noisy(params, x, rngs):
    return linear_loss(params, x + rngs.normal(x.shape))


def step_with_module():
    mpjax.train_step(lambda p, x: p["m"](x).sum())(make_state({"m": nnx.Linear(8, 8, rngs=nnx.Rngs(0))}), ONES)


def step_with_unset_field():
    state = Unset.create(apply_fn=None, params={"w": ONES}, tx=optax.sgd(1.0))
    mpjax.train_step(linear_loss)(mpjax.initialize(state), ONES)


def step_with_flax_fp8():
    state = make_state({"params": {"w": ONES}, "_overwrite_with_gradient": {"scale": ONES}}, policy="f16")
    mpjax.train_step(lambda p, x: linear_loss(p["params"], x))(state, ONES)


def step_with_labels_apart():
    step = mpjax.train_step(lambda p, x, y: (x @ p["w"] - y).mean(), accumulate=2, weight="equal")
    step(plain(), jnp.ones((4, 8)), jnp.ones(4))


MISTAKES = {
    "0/default/count.*would be lost": lambda: jax.jit(mpjax.train_step(noisy))(plain(), ONES, nnx.Rngs(0)),
    r"Call it, as in optax.sgd\(": lambda: mpjax.initialize(TrainState(0, None, {"w": ONES}, optax.sgd, ())),
    r"Optimizer: tx must be": lambda: mpjax.nnx.Optimizer(nnx.Rngs(0), optax.sgd, wrt=nnx.Param),
    "unexpected keyword argument 'typo'": lambda: mpjax.train_step(linear_loss)(plain(), ONES, typo=1),
    "'log' is a Thread.*immutable": lambda: mpjax.train_step(linear_loss)(plain(), ONES, log=threading.Thread()),
    "'names' is a list.*hashable": lambda: mpjax.train_step(linear_loss)(plain(), ONES, names=["a"]),
    r"rng= takes a key.*int32": lambda: mpjax.train_step(linear_loss)(plain(), ONES, rng=0),
    r"functools\.partial": lambda: mpjax.train_step(lambda p, x, train: 1.0 if train else 0.0)(plain(), ONES, True),
    "params/m is an NNX module": step_with_module,
    "an array from the start": step_with_unset_field,
    "_overwrite_with_gradient": step_with_flax_fp8,
    "divides only the batch": step_with_labels_apart,
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_explained(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()


def test_everything_runs_without_rank_promotion():
    def loss(params, x):
        y = mpjax.conv.apply(spec, params, x)
        return mpjax.conv.avg_pool(y, 2).mean(), y.sum((1, 2, 3))

    spec, x = mpjax.conv.Spec(8, 3), jnp.ones((3, 6, 6, 8))
    with jax.numpy_rank_promotion("raise"):
        state = make_state(mpjax.conv.init(jax.random.key(0), spec, x), optax.adam(0.1), mpjax.Policy("f16", "bf16"))
        step = mpjax.train_step(loss, has_aux=True, accumulate=2, weight=len)
        _, info = step(state, mpjax.pad_batch(x, 4)[0])
    assert (int(info.reason), info.aux.shape) == (0, (4,))


def test_keywords_reach_the_loss_and_only_flags_recompile():
    def loss(params, x, *, factor, negate=False, reduce="sum"):
        traces.append(negate)
        return getattr(params["w"] * x, reduce)() * (-factor if negate else factor)

    traces, state, step = [], plain(), mpjax.train_step(loss)
    assert [float(step(state, ONES, factor=factor)[1].loss) for factor in (1.0, 2.0)] == [8, 16]
    assert step(state, ONES, factor=3.0, negate=True, reduce="mean")[1].loss == -3
    assert traces == [False, True]

    model = nnx.Linear(8, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    optimizer = mpjax.nnx.Optimizer(model, optax.sgd(0.0), wrt=nnx.Param)
    step = mpjax.nnx.train_step(lambda model, x, **named: loss({"w": model.kernel[:, 0]}, x, **named))
    assert step(model, optimizer, ONES, factor=2.0, negate=True).loss == -16


LABELS = jnp.arange(8)
PER_ROW = {
    "broadcast": lambda logits, y: jnp.square(logits[:, 0] - y).mean(),
    "indexed": lambda logits, y: logits[jnp.arange(len(y)), y].mean(),
    "sliced": lambda logits, y: (logits[:, 0] * y[: len(logits)]).mean(),
}


@pytest.mark.parametrize("accumulate", [2, 8])
@pytest.mark.parametrize("use", PER_ROW.values(), ids=PER_ROW)
def test_labels_outside_the_batch_are_refused_with_accumulate(use, accumulate):
    step = mpjax.train_step(lambda p, x, y: use(x * p["w"], y), accumulate=accumulate, weight="equal")
    with pytest.raises(ValueError, match="later argument 1 has 8 rows"):
        step(plain(), jnp.ones((8, 8)), LABELS)
    with pytest.raises(ValueError, match="keyword argument 'y' has 8 rows"):
        step(plain(), jnp.ones((8, 8)), y=LABELS)


def test_a_table_or_a_weight_may_have_the_batch_s_length():
    def loss(params, batch, table, teacher):
        return (table[batch["y"]] * (batch["x"] * params["w"] @ teacher).sum(1)).mean()

    args = {"x": jnp.eye(8), "y": LABELS}, jnp.arange(8.0), jnp.ones((8, 3))
    assert mpjax.train_step(loss, accumulate=2, weight="equal")(plain(), *args)[1].loss == loss(plain().params, *args)
