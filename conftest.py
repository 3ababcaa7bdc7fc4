"""Eight virtual CPU devices for every test, and skips for tests whose hardware or plugin is absent."""

import importlib.util

import jax
import pytest

from benchmarks.steps import h100

jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(autouse=True)
def wide_terminal(monkeypatch):
    """Reports wrap to the terminal's width."""
    monkeypatch.setenv("COLUMNS", "240")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs an NVIDIA card")
    if item.get_closest_marker("cuda") and not importlib.util.find_spec("jax_cuda13_plugin"):
        pytest.skip("needs jax[cuda13]")
    if item.get_closest_marker("h100") and not h100.is_available():
        pytest.skip("needs jax[cuda13]==0.11.2")
