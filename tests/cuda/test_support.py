"""cuDNN's own support check accepts every attention call in the programs that mpjax lowers for each card."""

import functools
import importlib.metadata
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import mpjax
from benchmarks.steps import cards, h100
from mpjax._check.attention import ATTENTION, attention_program
from mpjax._check.cases import gradients

pytestmark = [pytest.mark.cuda, pytest.mark.cudnn]
CARDS = [name for name, card in cards.CARDS.items() if card.capability >= (8, 0)]
KINDS = "causal", "windowed", "padded", "learned_bias", "grouped", "cross", "dropout"
SHAPES = [
    {"length": 77, "size": 20},
    {"length": 192, "size": 128},
    {"size": 136},
    {"size": 256},
    {"size": 264},
    {"length": 2, "batch": 2},
]
PROGRAMS = [
    *((name, "bf16", {}) for name in ATTENTION),
    *((name, "f16", {}) for name in KINDS),
    *((name, "bf16", sizes) for name in KINDS for sizes in SHAPES),
    *((name, "inference", sizes) for name in ("causal", "padded") for sizes in ({}, {"length": 1}, {"size": 256})),
    *((name, "bf16", {"length": 515, "size": size}) for name in ATTENTION if "dropout" in name for size in (64, 120)),
    ("unmasked", "bf16", {"length": 1}),
    ("causal", "bf16", {"heads": 65536, "length": 16, "width": 8, "size": 8, "batch": 2}),
    ("causal", "bf16", {"batch": 65536, "length": 16, "width": 8, "size": 8}),
]


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    """cuDNN's objections to some calls. It only looks for the driver's functions, so each may say that it is a stub."""
    folder = tmp_path_factory.mktemp("driver")
    (library,) = (file for file in importlib.metadata.files("nvidia-cudnn-cu13") if "runtime_compiled" in file.name)
    names = set(re.findall(rb"\0(cu[A-Z]\w+)(?=\0)", library.read_binary()))
    source = b"".join(b"int %s(void) { return 34; }\n" % name for name in names)
    subprocess.run(["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libcuda.so.1"], input=source, check=True)

    def ask(card, calls):
        question = json.dumps({"card": cards.CARDS[card]._asdict(), "calls": calls})
        command = [sys.executable, Path(__file__).with_name("support.py")]
        answer = subprocess.check_output(
            command, input=question, env=os.environ | {"LD_LIBRARY_PATH": str(folder)}, text=True
        )
        return json.loads(answer)

    return ask


def calls_in(text):
    """The attention calls of a lowered program."""
    for name, line in re.findall(r"custom_call @\"?__cudnn\$fmha(\w+)(.*)", text):
        escaped = re.search(r'backend_config = "(.*?)"', line)[1]
        config = json.loads(escaped.replace("\\22", '"'))["cudnn_fmha_backend_config"]
        assert config["max_seg_per_batch"] == 1 and not config["dropout_rate"], "support.py cannot ask about these yet"
        operands, results = (
            re.findall(r"tensor<([\dx]*)(\w+)>", part) for part in line.rpartition(" : ")[2].split("->")
        )
        shapes = [[int(dim) for dim in dims.split("x") if dim] for dims, _ in operands]
        backward = name.endswith("Backward")
        numbers = config["bmm2_grad_gemm2_dot_dimension_numbers" if backward else "bmm1_dot_dimension_numbers"]
        yield dict(zip("qkv", shapes)) | {
            "dtype": operands[0][1],
            "head_axis": int(numbers["lhs_batch_dimensions"][1]),
            "bias": shapes[5 if backward else 3] if "Bias" in name else None,
            "scale": config["fmha_scale"],
            "mask": config["mask_type"],
            "window": config["sliding_window_length"],
            "backward": backward,
            "trains": len(results) > 2,
            "bias_gradient": backward and len(results) > 4,
        }


def calls_by_card(name, policy, sizes):
    loss, args = attention_program(name, **sizes)
    inference = mpjax.autocast(loss, mpjax.Policy(fuse=True))
    fun = jax.jit(inference if policy == "inference" else functools.partial(gradients, loss, policy))
    for card in CARDS:
        device = jax.sharding.make_single_device_sharding(cards.devices(card)[0])
        yield card, list(calls_in(fun.lower(*h100.place(args, lambda _, device=device: device)).as_text()))


def test_every_call_is_supported(ask):
    found = {card: {} for card in CARDS}
    for program in PROGRAMS:
        for card, calls in calls_by_card(*program):
            found[card] |= {repr(call): call for call in calls}
    for card, calls in found.items():
        assert len(calls) > 50
        assert any(call["bias_gradient"] for call in calls.values())
        assert {call: why for call, why in zip(calls, ask(card, list(calls.values()))) if why} == {}, card


def test_the_check_refuses_what_only_some_cards_take(ask):
    calls = [dict(calls_by_card(name, "bf16", {"size": 256}))["h100"] for name in ("causal", "learned_bias")]
    backward = [
        next(call for call in some if call["backward"] and call["bias_gradient"] == bool(i))
        for i, some in enumerate(calls)
    ]
    taken = {card: [why is None for why in ask(card, backward)] for card in ("h100", "b200", "rtx6000")}
    assert taken == {"h100": [True, True], "b200": [True, False], "rtx6000": [False, False]}
