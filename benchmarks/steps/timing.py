"""Times real steps: warm, synchronised, on random data."""

import concurrent.futures
import multiprocessing
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.steps import h100
from benchmarks.steps.models import Form, Workload
from benchmarks.steps.variants import program

WARM_UP = 3


class Timing(NamedTuple):
    ms: float  # the median
    spread_ms: float  # between the quartiles
    host_ms: float  # the median time until the call returns, before its work is done
    first_s: float  # the first call, which traces and compiles
    peak_gib: float | None  # None where the backend keeps no count, as on a CPU


def clock(launch: Callable[[], Any], wait: Callable[[Any], Any], peak_bytes: Callable[[], Any], steps: int) -> Timing:
    """Times `wait(launch())`, `steps` times after warming up."""
    laps = []
    for _ in range(WARM_UP + steps):
        start = time.perf_counter()
        result = launch()
        returned = time.perf_counter()
        wait(result)
        laps.append((time.perf_counter() - start, returned - start))
    whole, host = 1e3 * np.array(laps[WARM_UP:]).T
    low, median, high = np.percentile(whole, [25, 50, 75]).tolist()
    peak = peak_bytes()
    return Timing(median, high - low, float(np.median(host)), laps[0][0], peak and peak / 2**30)


def measure(workload: Callable[[Form], Workload], variant: str, form: Form, flags: str, steps: int) -> Timing:
    """Times a workload on the default device. A CPU has no cuDNN, so there the expert's attention is XLA's."""
    device = jax.devices()[0]
    built = program(workload, variant, form, "cudnn" if device.platform == "gpu" else "xla")
    state, batch = jax.jit(built.state)(jax.random.key(0)), jax.jit(built.batch)(jax.random.key(1))
    step = jax.jit(built.step, donate_argnums=0, compiler_options=h100.FLAGS[flags])

    def launch():
        nonlocal state
        state, result = step(state, batch)
        return state, result

    return clock(launch, jax.block_until_ready, lambda: (device.memory_stats() or {}).get("peak_bytes_in_use"), steps)


def default_device() -> tuple[str, str]:
    """Its platform and its name."""
    device = jax.devices()[0]
    return device.platform, device.device_kind


def in_fresh_process(fun: Callable[..., Any], *args: Any) -> Any:
    """`fun(*args)` with the card to itself, since a process's peak memory cannot be reset."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, initializer=_use_the_whole_card) as pool:
        return pool.submit(fun, *args).result()


def _use_the_whole_card():
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
