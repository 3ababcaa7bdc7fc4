"""`python -m mpjax check` passes what is right, and fails what is wrong."""

import re
import runpy
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mpjax._check import cases, cli, compare, evidence, machine, timing
from mpjax._check.programs import Program
from mpjax._transform.ops.target import Target

CPU = Target("cpu")
SMALL = cases.convolution("one_axis", "bf16")


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command on some cases, with a one-layer model to time. Returns its status and what it printed."""
    weights, x = np.full((64, 64), 0.01, np.float32), np.ones((64, 64), np.float32)
    program = Program(lambda weights, x: (jnp.mean(jnp.tanh(x @ weights["w"]) ** 2), ()), ({"w": weights}, x))
    monkeypatch.setattr(timing, "workload", lambda _: ("one layer", program))

    def run(*some_cases, argv=("check", "--device", "CPU")):
        monkeypatch.setattr(cli, "cases", lambda _: some_cases)
        monkeypatch.setattr(sys, "argv", ["mpjax", *argv])
        with pytest.raises(SystemExit) as exit:
            runpy.run_module("mpjax", run_name="__main__")
        return exit.value.code, "".join(capsys.readouterr())

    return run


def test_it_names_the_machine_and_prints_markdown(command):
    status, text = command(SMALL)
    assert status == 0
    assert f"jax {jax.__version__}" in text and "Device: cpu" in text and text.endswith("All checks passed.\n")
    assert re.search(r"^\| convolution, one axis \| bf16 +\| 0\.00\d\d \| 0\.02 +\| bf16 operands +\| ok", text, re.M)
    assert re.findall(r"^\| ([\w ]+?) +\| [\d.]+ +\|", text, re.M) == ["float32", "plain bf16", "mpjax bf16"]


def test_a_wrong_value_a_missing_kernel_and_an_error_each_fail_and_the_rest_still_run(command):
    def doubled(loss, policy, *args):
        results = cases.gradients(loss, policy, *args)
        return results | {"gradient": jax.tree.map(lambda x: x * (2 if policy else 1), results["gradient"]["x"])}

    def broken():
        raise RuntimeError("no [/engine] for\nthis")

    status, text = command(
        SMALL._replace(name="wrong", results=doubled),
        SMALL._replace(name="unfused", kernel=evidence.attention()),
        SMALL._replace(name="broken", program=broken),
    )
    assert status == 1
    assert text.splitlines()[-3:] == [
        "FAILED wrong (bf16): gradient is off by 1",
        "FAILED unfused (bf16): the kernel was not used (attention not recognised)",
        "FAILED broken (bf16): RuntimeError: no [/engine] for this",
    ]


def test_a_step_that_does_not_fit_is_no_failure_but_one_that_diverges_is(command, monkeypatch):
    def too_large():
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    variants = {"float32": too_large, "mpjax bf16": lambda: timing.Timing(1.0, 0, 2.0)}
    monkeypatch.setattr(timing, "variants", lambda *_: variants)
    status, text = command()
    assert status == 0 and "out of memory" in text
    variants["float32"] = lambda: timing.Timing(1.0, 0, 1.0)
    assert command()[0] == 1


def test_with_no_card_it_fails_and_says_what_to_do(command):
    if jax.default_backend() == "cpu":
        status, text = command(argv=["check"])
        assert status == 1 and "found no GPU" in text and "--device cpu" in text


@pytest.mark.slow
def test_the_tests_on_a_card_fail_when_they_are_named_and_there_is_none(pytestconfig):
    if jax.default_backend() == "cpu":
        command = [sys.executable, "-m", "pytest", "tests/gpu/test_kernels.py", "-x", "-p", "no:cacheprovider"]
        run = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
        assert run.returncode == 1 and "JAX finds no GPU" in run.stdout


def test_a_card_is_described():
    client = types.SimpleNamespace(platform_version="PJRT C API\ncuda 13000")
    facts = machine.describe(types.SimpleNamespace(device_kind="Tesla T4", compute_capability="7.5", client=client))
    assert facts["Device"] == "Tesla T4, compute capability 7.5"
    assert "; cuda 13000; cuDNN " in facts["Driver"]


def test_each_card_is_checked_under_the_policies_that_it_has():
    policies = [{case.policy for case in cases.cases(Target("cuda", card))} for card in ((7, 5), (8, 0), (8, 9))]
    assert policies == [{"f16"}, {"f16", "bf16"}, {"f16", "bf16", "fp8"}]


@pytest.mark.parametrize("wrong", [np.float32([np.nan, 1]), np.float32([np.inf, 1]), np.float16([1, 1]), np.float32(1)])
def test_nans_shapes_and_dtypes_are_mismatches(wrong):
    assert compare.relative_error(wrong, np.float32([1, 1])) == np.inf


def test_a_fully_masked_row_is_judged_alone():
    case = cases.attention("padded", "f16", batch=2, length=64)

    def spoiled(loss, policy, *args):
        results = cases.gradients(loss, policy, *args)
        results["output"]["first_row"] *= 1.01 if policy else 1
        return results

    assert compare.run(case._replace(results=spoiled), CPU).problems == ["output/first_row is off by 0.01"]
