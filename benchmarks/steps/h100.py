"""Compiles a JAX function for an H100 on a machine with no GPU, and reads the result.

It needs the CUDA plugin, `jax[cuda13]==0.11.2`. Memory is XLA's own buffer assignment for that card, and time is the
model in `cost`. Matmuls go to cuBLASLt, since choosing between it and Triton takes a real card. Host callbacks, such as
`jax.debug.print`, do not compile.
"""

import collections
import dataclasses
import functools
import importlib.util
import time
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import topologies

from benchmarks.steps import cost

CARD_GIB = 84942979072 / 2**30
TARGET = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_core: 233472
  shared_memory_per_block_optin: 232448 core_count: 132 fpus_per_core: 128
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98
  device_memory_size: 84942979072 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.13.0" cub_version: "3.1.2"
}
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 13 }
runtime_version { major: 13 minor: 0 patch: 0 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""
OPTIONS = {
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_autotune_level": 0,
    # Left on, this pass runs a scanned cuBLASLt matmul twice when its result is also saved.
    "xla_gpu_enable_dynamic_slice_fusion": False,
    # Left on, this one slows a program that nears the card's memory, and so flatters its rivals.
    "xla_disable_hlo_passes": "rematerialization",
    # Left on, a large sort or top_k asks a real card for its scratch size and fails to compile.
    "xla_gpu_enable_cub_radix_sort": False,
}


@dataclasses.dataclass(frozen=True)
class Plan:
    peak_gib: float
    temp_gib: float
    kernels: list[cost.Kernel]
    hlo: str
    compile_s: float  # processor time to trace and compile, which a busy machine disturbs less than wall time

    @property
    def ms(self) -> float:
        return 1e3 * sum(k.seconds for k in self.kernels)

    @property
    def by_kind(self) -> dict[str, float]:
        total: dict[str, float] = collections.defaultdict(float)
        for k in self.kernels:
            total[k.kind] += 1e3 * k.seconds
        return {kind: round(ms, 1) for kind, ms in sorted(total.items())}

    def slowest(self, n: int = 20) -> str:
        """The n costliest groups of like kernels, one a line."""
        total: dict[str, float] = collections.defaultdict(float)
        for k in self.kernels:
            total[f"{k.kind:12} {k.label}"] += 1e3 * k.seconds
        rows = sorted(total.items(), key=lambda row: -row[1])[:n]
        return "\n".join(f"{ms:8.2f} ms  {label}" for label, ms in rows)

    def flops(self, *kinds: str) -> float:
        """The FLOPs of the kernels whose kind starts with one of `kinds`, such as "matmul" or "conv bf16"."""
        return sum(k.flops for k in self.kernels if k.kind.startswith(kinds))


def is_available() -> bool:
    """Whether the CUDA plugin is installed, in a version that compiles cuDNN's attention without a card."""
    return importlib.util.find_spec("jax_cuda13_plugin") is not None and jax.__version_info__ < (0, 12)


@functools.cache
def devices(hosts: int = 1, per_host: int = 1) -> list[Any]:
    """Compile-only H100s, for a Mesh or a SingleDeviceSharding."""
    shape = f"1x{hosts}x{per_host}"
    return topologies.get_topology_desc(platform="cuda", target_config=TARGET, topology=shape).devices


def plan(fun: Callable[..., Any], *args: Any, **jit_options: Any) -> Plan:
    """Compiles `fun` for one H100. Of arrays in `args`, only the shapes and dtypes are used."""
    card = jax.sharding.SingleDeviceSharding(devices()[0])
    jit_options.setdefault("out_shardings", card)  # or a function of no arrays compiles for the CPU
    return plan_placed(fun, *place(args, lambda _: card), **jit_options)


def place(tree: Any, sharding_of: Callable[[Any], Any]) -> Any:
    """The shapes and dtypes of the arrays in `tree`, each with the sharding that `sharding_of` gives it."""

    def placed(x: Any) -> Any:
        if not hasattr(x, "shape"):  # a Python scalar or a static argument
            return x
        aval = jax.typeof(x)
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding_of(x))

    return jax.tree.map(placed, tree)


def plan_placed(fun: Callable[..., Any], *args: Any, **jit_options: Any) -> Plan:
    """Compiles `fun` for arguments that are already placed on `devices(...)`. The figures are for one card."""
    start = time.process_time()
    # Under explicit mesh axes JAX would look for a running "gpu" backend, unless it is told the platform.
    compiled = jax.jit(fun, **jit_options).trace(*args).lower(lowering_platforms=("cuda",)).compile(OPTIONS)
    compile_s = time.process_time() - start
    memory, hlo = compiled.memory_analysis(), compiled.as_text()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    temp = memory.temp_size_in_bytes
    return Plan((held + temp) / 2**30, temp / 2**30, cost.kernels(hlo), hlo, compile_s)
