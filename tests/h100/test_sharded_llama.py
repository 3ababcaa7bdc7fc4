"""A fully sharded 8B Llama on 2 hosts of 8 H100s."""

import math

import pytest

from benchmarks.steps import h100
from benchmarks.steps.planning import SHARDED
from tests.h100.reading import GATHERS, SUMS, attention_calls, elements, step_plan, transfers

pytestmark = pytest.mark.h100
WIDTH, HIDDEN, VOCAB, LAYERS, CARDS = 4096, 14336, 128256, 32, 16
LAYER_WEIGHTS = LAYERS * WIDTH * (2.5 * WIDTH + 3 * HIDDEN)


@pytest.fixture
def plan():
    return step_plan(SHARDED, "bf16")


def matrices(some_transfers):
    """Leaves out the norms' scales, the tokens and scalars."""
    return [t for t in some_transfers if math.prod(t.shape) >= WIDTH * 32 and t.dtype != "s32"]


def test_it_fits_in_less_memory_than_the_experts(plan):
    state_gib = 12 * (LAYER_WEIGHTS + 2 * VOCAB * WIDTH) / CARDS / 2**30
    assert plan.held_gib == pytest.approx(state_gib, rel=0.01)
    assert plan.peak_gib < min(h100.CARD_GIB, step_plan(SHARDED, "expert").peak_gib)


def test_each_card_does_its_share_of_the_experts_work(plan):
    assert attention_calls(plan) == (LAYERS, LAYERS)
    assert plan.flops("matmul", "attention") <= 1.005 * step_plan(SHARDED, "expert").flops("matmul", "attention")


def test_weights_are_gathered_in_half(plan):
    gathered = [t for t in matrices(transfers(plan, "all-gather")) if t.shape[0] != CARDS]  # not the batch's rows
    assert [t for t in gathered if t.dtype != "bf16"] == []
    assert elements(gathered) >= LAYER_WEIGHTS


def test_gradients_are_summed_in_float32(plan):
    summed = matrices(transfers(plan, SUMS))
    assert [t for t in summed if t.dtype != "f32"] == []
    assert elements(summed) >= LAYER_WEIGHTS / CARDS


@pytest.mark.parametrize("opcodes", [GATHERS, SUMS], ids=["gathers", "sums"])
def test_no_more_crosses_between_cards_than_in_float32(plan, opcodes):
    assert elements(transfers(plan, opcodes)) <= 1.01 * elements(transfers(step_plan(SHARDED, "f32"), opcodes))
