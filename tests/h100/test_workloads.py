"""The benchmark's workloads: what runs in half, and how much memory a step needs beside its rivals'."""

import pytest

from tests.h100.reading import attention_calls, step_plan

pytestmark = pytest.mark.h100


@pytest.mark.parametrize(("policy", "depth"), [("bf16", 1), ("f16", 1 / 6)])
@pytest.mark.parametrize("name", ["gpt2", "llama", "vit", "resnet"])
def test_products_are_half(name, policy, depth):
    plan = step_plan(name, policy, depth)
    assert plan.flops(f"matmul {policy}", f"conv {policy}") >= 0.99 * plan.flops("matmul", "conv") > 0


@pytest.mark.parametrize(
    ("name", "depth", "layers"),
    [("gpt2", 1, 12), ("llama", 1, 16), ("vit", 1, 12), ("encoder", 1 / 6, 2), ("bert", 1 / 6, 2), ("moe", 1 / 8, 1)],
)
def test_each_layer_calls_cudnn_once_each_way(name, depth, layers):
    assert attention_calls(step_plan(name, "bf16", depth)) == (layers, layers)


def test_inference_calls_cudnn():
    assert attention_calls(step_plan("inference", "bf16", 1 / 6)) == (2, 0)


@pytest.mark.parametrize("name", ["gpt2", "llama", "vit", "resnet"])
def test_no_product_is_done_twice(name):
    mine, experts = (step_plan(name, variant, 1).flops("matmul", "conv", "attention") for variant in ("bf16", "expert"))
    assert mine == pytest.approx(experts, rel=0.005)


@pytest.mark.parametrize(
    ("name", "policy", "rival", "ratio"),
    [
        ("llama", "bf16", "jmp", 0.25),
        ("gpt2", "bf16", "jmp", 0.50),
        ("llama", "bf16", "expert", 0.45),
        ("gpt2", "bf16", "expert", 0.50),
        ("vit", "bf16", "expert", 0.75),
        ("resnet", "bf16", "expert", 0.90),
        ("llama", "fp8", "expert", 0.50),
    ],
)
def test_working_memory(name, policy, rival, ratio):
    assert step_plan(name, policy, 1).working_gib <= ratio * step_plan(name, rival, 1).working_gib


@pytest.mark.parametrize(("name", "depth"), [("encoder", 1 / 2), ("bert", 1 / 6), ("moe", 1 / 4)])
def test_working_memory_of_other_transformers(name, depth):
    mine, experts = (step_plan(name, variant, depth, "tuned").working_gib for variant in ("bf16", "expert"))
    assert mine <= 0.80 * experts


@pytest.mark.parametrize("name", ["dropout", "softcap"])
def test_unfused_attention_needs_less_memory_than_casting(name):
    assert step_plan(name, "bf16", 1 / 4).working_gib < step_plan(name, "jmp", 1 / 4).working_gib


def test_the_layers_of_llama_run_in_fp8():
    plan, tokens, width = step_plan("llama", "fp8", 1), 4 * 2048, 2048
    weights = 16 * width**2 * (1 + 1 + 3 * 4)  # keys and values are too narrow to gain
    assert plan.flops("matmul f8") >= 0.99 * 3 * 2 * tokens * weights
