"""NVIDIA cards that XLA can compile for on a machine that has none."""

import functools
from typing import Any, NamedTuple

from jax.experimental import topologies


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    cores: int
    threads_per_core: int
    shared_kib: int  # the most that one block may ask for
    l2_mib: int
    memory_gib: float
    gb_per_s: float
    ghz: float


CARDS = {
    "t4": Card("Tesla T4", (7, 5), 40, 1024, 64, 4, 15, 320, 1.59),
    "a100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 108, 2048, 163, 40, 79, 2039, 1.41),
    "l40s": Card("NVIDIA L40S", (8, 9), 142, 1536, 99, 96, 44, 864, 2.52),
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 2048, 227, 50, 84942979072 / 2**30, 3352.32, 1.98),
    "b200": Card("NVIDIA B200", (10, 0), 148, 2048, 227, 126, 178, 7672, 1.965),
    "rtx6000": Card("NVIDIA RTX PRO 6000 Blackwell", (12, 0), 188, 1536, 99, 128, 96, 1792, 2.6),
}


@functools.cache
def devices(card: str = "h100", hosts: int = 1, per_host: int = 1) -> list[Any]:
    """Compile-only cards of one kind in `CARDS`, for a Mesh or a SingleDeviceSharding."""
    shape = f"1x{hosts}x{per_host}"
    return topologies.get_topology_desc(platform="cuda", target_config=_config(CARDS[card]), topology=shape).devices


def _config(card: Card) -> str:
    major, minor = card.capability
    return f"""
gpu_device_info {{
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: {card.threads_per_core}
  shared_memory_per_block: 49152 shared_memory_per_core: {(card.shared_kib + (major >= 8)) * 1024}
  shared_memory_per_block_optin: {card.shared_kib * 1024} core_count: {card.cores}
  fpus_per_core: {128 if card.capability > (8, 0) else 64}
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  memory_bandwidth: {round(card.gb_per_s * 1e9)} l2_cache_size: {card.l2_mib * 2**20} clock_rate_ghz: {card.ghz}
  device_memory_size: {round(card.memory_gib * 2**30)}
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability {{
    major: {major} minor: {minor} feature_extension: {"ACCELERATED_FEATURES" if major in (9, 10) else "NONE"}
  }}
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.13.0" cub_version: "3.1.2"
}}
platform_name: "CUDA"
dnn_version_info {{ major: 9 minor: 13 }}
runtime_version {{ major: 13 minor: 0 patch: 0 }}
device_description_str: "{card.name}"
"""
