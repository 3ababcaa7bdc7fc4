"""`peak_bytes` and `memory=` beside XLA's own plan."""

import jax
import optax
import pytest
from flax.training.train_state import TrainState

import mpjax
from benchmarks.steps import h100
from benchmarks.steps.models import WORKLOADS, Form
from tests.h100.reading import step_plan

pytestmark = pytest.mark.h100


def step_of(name, depth, memory=None):
    workload, key = WORKLOADS[name](Form(depth=depth)), jax.random.key(0)

    def create():
        return mpjax.initialize(TrainState.create(apply_fn=None, params=workload.init(key), tx=optax.adamw(1e-3)))

    return mpjax.train_step(workload.fun, donate=True, memory=memory), jax.eval_shape(
        lambda: (create(), workload.batch(key))
    )


@pytest.mark.parametrize("name", ["gpt2", "llama", "vit", "resnet"])
def test_the_foreseen_peak_errs_on_the_high_side(name):
    step, args = step_of(name, 1)
    assert 1 <= mpjax.explain(step)(*args).peak_bytes / 2**30 / step_plan(name, "bf16", 1).peak_gib <= 1.15


@pytest.mark.parametrize(("name", "depth", "gib"), [("llama", 1, 20.5), ("vit", 1 / 4, 1.8)])
def test_a_budget_is_kept(name, depth, gib):
    step, args = step_of(name, depth, f"{gib}GiB")
    assert 0.85 * gib <= h100.plan(lambda *args: step(*args), *args, donate_argnums=0).peak_gib <= gib
