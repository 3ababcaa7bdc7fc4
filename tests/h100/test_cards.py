"""What `python -m mpjax check` would run compiles for each kind of card, and holds the kernels that it looks for."""

import functools

import jax
import pytest

import mpjax
from benchmarks.steps import cards, h100
from mpjax._check import cases, compare, machine
from mpjax._transform.ops.target import Target

pytestmark = pytest.mark.h100
# An H100 compiles every case. For the others, these are the ones that depend on the card.
BY_CARD = ("learned bias", "size 256", "dropout", "matmuls", "experts", "transposed", "training step")


def target(card):
    return machine.target_of(cards.devices(card)[0])


def found(case, card):
    program = case.program()
    plan = h100.plan(functools.partial(case.results, program.loss, case.policy), *program.args, card=card)
    return compare.read(case, program, plan.hlo, target(card))


@pytest.mark.parametrize(
    ("card", "case"),
    [
        pytest.param(name, case, id=f"{name}-{case.name}-{case.policy}")
        for name, card in cards.CARDS.items()
        for case in cases.cases(Target("cuda", card.capability))
        if name == "h100" or any(word in case.name for word in BY_CARD)
    ],
)
def test_the_kernel_is_in_the_compiled_program(card, case):
    kernel = found(case, card)
    assert kernel.is_right, kernel.found
    if "attention" in kernel.found:
        is_wide = "size 256" in case.name
        assert kernel.found.startswith("cuDNN") == (card in ("h100", "b200") if is_wide else card != "t4")


@pytest.mark.parametrize(
    "case",
    [cases.attention("causal", "bf16"), cases.chunked_loss("bf16"), cases.fp8(), cases.convolution("grouped", "bf16")],
    ids=lambda case: case.name,
)
def test_the_kernel_is_missed_in_a_program_without_mpjax(case):
    assert not found(case._replace(results=lambda loss, _, *args: cases.gradients(loss, None, *args)), "h100").is_right


def test_experts_in_half_that_are_not_tiled_are_missed():
    def cast(loss, _, arrays, sizes):
        return cases.gradients(loss, None, mpjax.to(arrays, "bf16"), sizes)

    assert not found(cases.experts("bf16")._replace(results=cast), "h100").is_right


@pytest.mark.parametrize(
    ("card", "case", "advice"),
    [("t4", cases.convolution("grouped", "bf16"), '"f16"'), ("t4", cases.fp8(), '"f16"'), ("a100", cases.fp8(), "FP8")],
)
def test_a_policy_that_the_card_lacks_warns(card, case, advice):
    program, device = case.program(), jax.sharding.make_single_device_sharding(cards.devices(card)[0])
    with pytest.warns(UserWarning, match=advice):
        jax.jit(functools.partial(case.results, program.loss, case.policy)).lower(
            *h100.place(program.args, lambda _: device)
        )
