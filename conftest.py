"""Eight virtual CPU devices for every test, and skips for tests whose hardware or plugin is absent."""

import gc
import importlib.util
import re
from pathlib import Path

import jax
import pytest

from benchmarks.steps import h100

jax.config.update("jax_num_cpu_devices", 8)
gc.set_threshold(50_000, 20, 100)  # JAX's caches make each collection slow


def pytest_addoption(parser):
    parser.addoption("--without-card", action="store_true", help="run tests/gpu on this machine's CPU")


@pytest.fixture(autouse=True)
def wide_terminal(monkeypatch):
    """Reports wrap to the terminal's width."""
    monkeypatch.setenv("COLUMNS", "240")


@pytest.fixture(autouse=True)
def quick_compiler(request):
    """Most tests compile for longer than they run, so only slow tests and those on a card are optimized."""
    is_long = any(request.node.get_closest_marker(name) for name in ("slow", "gpu"))
    jax.config.update("jax_disable_most_optimizations", not is_long)


def asks_for_a_card(config):
    """Whether the tests on a card were named, by their path, their marker or a keyword."""
    folder = config.rootpath / "tests" / "gpu"
    paths = [Path(config.invocation_params.dir, argument.partition("::")[0]).resolve() for argument in config.args]
    selection = f"{config.option.markexpr} {config.option.keyword}"
    return any(path.is_relative_to(folder) for path in paths) or re.search(r"(?<!not )\bgpu\b", selection)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu" and not item.config.option.without_card:
        if asks_for_a_card(item.config):
            pytest.fail("JAX finds no GPU, so nothing was checked. `python -m mpjax check` says why.", pytrace=False)
        pytest.skip("needs an NVIDIA card")
    if item.get_closest_marker("cudnn") and not importlib.util.find_spec("cudnn"):
        pytest.skip("needs nvidia-cudnn-frontend")
    if item.get_closest_marker("cuda") and not importlib.util.find_spec("jax_cuda13_plugin"):
        pytest.skip("needs jax[cuda13]")
    if item.get_closest_marker("h100") and not h100.is_available():
        pytest.skip("needs jax[cuda13]==0.11.2")
