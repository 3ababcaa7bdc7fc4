"""The vocabulary projection and its loss run in chunks, on one card and on many."""

import jax
import jax.numpy as jnp
import pytest
from jax import P

import mpjax
from benchmarks.steps import h100
from mpjax._check.programs import loss_inputs
from tests.gpu import helpers
from tests.gpu.programs import LOSSES, WEIGHTED_SUMS, projected
from tests.h100.reading import GATHERS, SUMS, elements, largest_result, mesh_of, plan_on, traffic, transfers

pytestmark = pytest.mark.h100
BATCH, LENGTH, WIDTH, VOCAB = 16, 1024, 256, 32000
LOGITS = BATCH * LENGTH * VOCAB
PROJECTION_FLOPS = 2 * LOGITS * WIDTH
SHIFT_FLOPS = 2 * LOGITS * 16  # of the columns that subtract each label's logit


def shapes():
    return jax.eval_shape(lambda: loss_inputs(BATCH, LENGTH, WIDTH, VOCAB))


def assert_no_full_logits(plan, cards=1):
    assert largest_result(plan) <= LOGITS / cards / 4
    assert plan.working_gib * 2**30 < 2 * LOGITS / cards, "there is room for all the logits in half"


@pytest.mark.parametrize(("name", "policy"), [*((name, "bf16") for name in LOSSES), ("masked", "f16")])
def test_logits_never_exist_and_weighted_sums_repeat_no_matmul(name, policy):
    plan = h100.plan(helpers.value_and_grad(projected(LOSSES[name]), policy), *shapes())
    assert_no_full_logits(plan)
    passes = 3 if name in WEIGHTED_SUMS else 4
    assert plan.flops("matmul") == plan.flops(f"matmul {policy}")
    assert plan.flops("matmul") in (passes * PROJECTION_FLOPS, passes * PROJECTION_FLOPS + SHIFT_FLOPS)


def test_accuracy_needs_no_full_logits_either():
    def with_accuracy(logits, labels):
        return LOSSES["optax"](logits, labels), jnp.mean(logits.argmax(-1) == labels)

    plan = h100.plan(mpjax.value_and_grad(projected(with_accuracy), has_aux=True), *shapes())
    assert_no_full_logits(plan)
    assert plan.flops("matmul") == pytest.approx(3 * PROJECTION_FLOPS + SHIFT_FLOPS)


def test_an_unaligned_vocabulary_is_not_copied_for_each_chunk():
    aligned, odd = (
        h100.plan(
            mpjax.value_and_grad(projected(LOSSES["optax"])), *jax.eval_shape(lambda v=v: loss_inputs(4, 1024, 768, v))
        )
        for v in (50264, 50257)
    )
    assert sum(k.bytes for k in odd.kernels) < 1.3 * sum(k.bytes for k in aligned.kernels)


# The mesh, and the placement of the rows and of the table.
LAYOUTS = {
    "data": ({"data": 8}, P("data"), P()),
    "fully_sharded": ({"data": 8}, P("data"), P("data")),
    "tensor": ({"data": 4, "model": 2}, P("data"), P("model")),
    "sequence": ({"data": 4, "time": 2}, P("data", "time"), P()),
}


@pytest.mark.parametrize("explicit", [False, True], ids=["automatic", "explicit"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_meshes(layout, explicit):
    sizes, rows, table = LAYOUTS[layout]
    mesh, specs = mesh_of(explicit, **sizes), ({"hidden": rows, "table": table}, rows)

    def loss(weights, labels):
        spec = P("data", None, "model") if layout == "tensor" else rows
        logits = jnp.einsum("btd,vd->btv", weights["hidden"], weights["table"], out_sharding=spec if explicit else None)
        return LOSSES["one_hot"](logits, labels)

    plan, plain = (plan_on(mesh, grad(loss), shapes(), specs) for grad in (mpjax.value_and_grad, jax.value_and_grad))
    assert_no_full_logits(plan, cards=8)
    assert plan.flops("matmul") == pytest.approx(3 * PROJECTION_FLOPS / 8)
    assert traffic(transfers(plan, GATHERS)) <= traffic(transfers(plain, GATHERS))
    per_row = 3 * shapes()[1].size  # the picked logit, and what all classes share, with its gradient
    assert elements(transfers(plan, SUMS)) <= elements(transfers(plain, SUMS)) + per_row, "each chunk is summed apart"
