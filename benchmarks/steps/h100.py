"""Compiles a JAX function for an H100 on a machine with no GPU, and reads the result.

It needs the CUDA plugin, `jax[cuda13]==0.11.2`. Memory is XLA's own buffer assignment for that card plus cuDNN's
workspace, and time is the model in `cost`. Host callbacks, such as `jax.debug.print`, do not compile.

`flags="default"` is the compiler that users get. It takes nearly every matmul into a Triton fusion before cuBLASLt's
rewrites can see it. `flags="tuned"` turns that off, as large training runs often do. Under the defaults, a fusion that
Triton cannot tile fails with "No supported config found", since only a card can fall back to cuBLASLt.
"""

import collections
import dataclasses
import importlib.util
import time
from collections.abc import Callable
from typing import Any

import jax

from benchmarks.steps import cards, cost

CARD_GIB = cards.CARDS["h100"].memory_gib
_NO_CARD = {
    "xla_gpu_autotune_level": 0,
    # Left on, this one slows a program that nears the card's memory, and so flatters its rivals.
    "xla_disable_hlo_passes": "rematerialization",
    # Left on, a large sort or top_k asks a real card for its scratch size and fails to compile.
    "xla_gpu_enable_cub_radix_sort": False,
}
# These act after XLA has chosen kernels and buffers, so they change no figure but the time to compile.
QUICK = {"xla_backend_optimization_level": 0, "xla_gpu_disable_gpuasm_optimizations": True}
FLAGS = {
    "default": {},
    # With Triton off, dynamic-slice fusion runs a scanned cuBLASLt matmul twice when its result is also saved.
    "tuned": {"xla_gpu_enable_triton_gemm": False, "xla_gpu_enable_dynamic_slice_fusion": False},
}


@dataclasses.dataclass(frozen=True)
class Plan:
    held_gib: float  # arguments and results
    temp_gib: float  # XLA's own temporaries
    kernels: list[cost.Kernel]
    hlo: str
    compile_s: float  # processor time to trace and compile, which a busy machine disturbs less than wall time

    @property
    def working_gib(self) -> float:
        """Temporaries, and the largest workspace of a cuDNN call. A card may find room for that among them."""
        return self.temp_gib + max((k.workspace for k in self.kernels), default=0) / 2**30

    @property
    def peak_gib(self) -> float:
        return self.held_gib + self.working_gib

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


def devices(hosts: int = 1, per_host: int = 1) -> list[Any]:
    """Compile-only H100s, for a Mesh or a SingleDeviceSharding."""
    return cards.devices("h100", hosts, per_host)


def plan(fun: Callable[..., Any], *args: Any, card: str = "h100", **options: Any) -> Plan:
    """Compiles `fun` for one card. Of arrays in `args`, only the shapes and dtypes are used.

    Times are an H100's on any card. See `plan_placed` for the options.
    """
    sharding = jax.sharding.make_single_device_sharding(cards.devices(card)[0])
    options.setdefault("out_shardings", sharding)  # or a function of no arrays compiles for the CPU
    return plan_placed(fun, *place(args, lambda _: sharding), **options)


def place(tree: Any, sharding_of: Callable[[Any], Any]) -> Any:
    """The shapes and dtypes of the arrays in `tree`, each with the sharding that `sharding_of` gives it."""

    def placed(x: Any) -> Any:
        if not hasattr(x, "shape"):  # a Python scalar or a static argument
            return x
        aval = jax.typeof(x)
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding_of(x))

    return jax.tree.map(placed, tree)


def plan_placed(
    fun: Callable[..., Any], *args: Any, flags: str = "default", quick: bool = True, **jit_options: Any
) -> Plan:
    """Compiles `fun` for arguments that are already placed on `devices(...)`. The figures are for one card.

    `flags` is a key of `FLAGS`. Turn `quick` off when the time to compile matters.
    """
    start = time.process_time()
    # Under explicit mesh axes JAX would look for a running "gpu" backend, unless it is told the platform.
    lowered = jax.jit(fun, **jit_options).trace(*args).lower(lowering_platforms=("cuda",))
    compiled = compile_lowered(lowered, flags, quick)
    compile_s = time.process_time() - start
    memory, hlo = compiled.memory_analysis(), compiled.as_text()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Plan(held / 2**30, memory.temp_size_in_bytes / 2**30, cost.kernels(hlo), hlo, compile_s)


def compile_lowered(lowered: Any, flags: str = "default", quick: bool = True) -> Any:
    """Compiles a program that was lowered for compile-only cards."""
    return lowered.compile(_NO_CARD | FLAGS[flags] | (QUICK if quick else {}))
