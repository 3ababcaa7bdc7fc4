"""Finds the device to check, and describes it for a bug report."""

import importlib.metadata
import os
import platform
import shutil
import subprocess
from typing import Any

import jax

from mpjax._transform.ops.target import Target


def find_device(kind: str) -> Any:
    """The first local device of a platform. Raises `LookupError` with the likely cause if there is none."""
    try:
        return jax.local_devices(backend=kind)[0]
    except RuntimeError as error:
        chosen = jax.config.jax_platforms
        if chosen and not any(name in chosen for name in (kind, *["cuda", "rocm"] * (kind == "gpu"))):
            advice = f"JAX_PLATFORMS={chosen} hides it; unset that."
        else:
            advice = 'An NVIDIA card needs its driver and JAX\'s plugin: pip install "jax[cuda13]", or cuda12.'
        raise LookupError(f"found no {kind.upper()}. {advice} JAX says: {error}") from error


def target_of(device: Any) -> Target:
    """What a program for this device alone is lowered for."""
    is_cuda = getattr(device, "compute_capability", "")[:1].isdigit()  # ROCm's are like "gfx942"
    return Target.of_cards([device], "cuda" if is_cuda else "cpu" if device.platform == "cpu" else None)


def describe(device: Any) -> dict[str, str]:
    """The card, the driver, the versions and the flags."""
    target, facts = target_of(device), {"Device": device.device_kind}
    if target.is_cuda:
        facts["Device"] += f", compute capability {device.compute_capability}"
        cudnn = ".".join(map(str, target.cudnn)) or "not found"
        facts["Driver"] = f"{_driver()}; {device.client.platform_version.splitlines()[-1]}; cuDNN {cudnn}"
    facts["Versions"] = ", ".join(f"{name} {_version(name)}" for name in ("mpjax", "jax", "jaxlib", "flax", "optax"))
    facts["System"] = f"Python {platform.python_version()}, {platform.platform()}"
    return facts | {"XLA_FLAGS": os.environ.get("XLA_FLAGS") or "none"}


def _driver() -> str:
    if not shutil.which("nvidia-smi"):
        return "unknown, without nvidia-smi"
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    return subprocess.run(query, capture_output=True, text=True, check=False).stdout.partition("\n")[0] or "unknown"


def _version(name: str) -> str:
    return next((found.version for found in importlib.metadata.distributions(name=name)), "(not installed)")
