"""The one device parser, and the question whether an array is already in a given place."""

import re
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding, make_single_device_sharding

_PLATFORMS = {"cpu": "cpu", "gpu": "gpu", "cuda": "gpu", "rocm": "gpu", "tpu": "tpu"}
_MEMORIES = {"pinned_host": "pinned_host", "pinned": "pinned_host", "unpinned_host": "unpinned_host"}
_DEVICE_NAME = re.compile(r"/?(?:device:)?([a-z]+)(?:\s*:\s*(\d+))?")


class Place(NamedTuple):
    """Where arrays should be: a sharding, a platform or one of its devices, or a kind of host memory.

    Names stay unresolved, so that a check can ask about a platform that this machine lacks.
    """

    sharding: Sharding | None = None
    platform: str | None = None
    number: int | None = None
    memory: str | None = None

    def __str__(self) -> str:
        if self.sharding is not None:
            return describe_sharding(self.sharding)
        return self.memory or (str(self.platform) if self.number is None else f"{self.platform}:{self.number}")

    def holds(self, sharding: Sharding, ndim: int) -> bool:
        """Tells whether an array of rank `ndim` with `sharding` is here. Any devices of a bare platform will do."""
        if self.sharding is not None:
            return same_sharding(sharding, self.sharding, ndim)
        if self.memory is not None:
            return sharding.memory_kind == self.memory
        if in_host_memory(sharding) or platform_of(sharding) != self.platform:
            return False
        return self.number is None or sharding.device_set == set(
            jax.local_devices(backend=self.platform)[self.number : self.number + 1]
        )

    def destination(self, current: Sharding | None) -> Sharding:
        """Returns the sharding that brings an array here. A bare platform stands for its first local device."""
        if self.sharding is not None:
            return self.sharding
        if self.memory is not None:
            return (current or make_single_device_sharding(jax.local_devices()[0])).with_memory_kind(self.memory)
        try:
            devices = jax.local_devices(backend=self.platform)
        except RuntimeError as error:
            raise ValueError(
                f"There is no {self.platform} device: JAX runs on {jax.default_backend()} here. "
                "For an NVIDIA card, install jax[cuda12] or jax[cuda13]."
            ) from error
        if (self.number or 0) >= len(devices):
            raise ValueError(f"There is no device {self}: the last one is {self.platform}:{len(devices) - 1}.")
        return make_single_device_sharding(devices[self.number or 0])


def parse_device(x: Any) -> Place:
    """Returns the place that a name, a `Device`, a `Sharding`, a `Mesh` or a `PartitionSpec` stands for.

    Raises:
        ValueError: If `x` names no place.

    Example:
        >>> print(parse_device(" CUDA:1 "))
        gpu:1
    """
    if isinstance(x, Sharding):
        return Place(x)
    if isinstance(x, jax.Device):
        return Place(make_single_device_sharding(x))
    if isinstance(x, Mesh):
        return Place(NamedSharding(x, PartitionSpec()))
    if isinstance(x, PartitionSpec):
        mesh = jax.sharding.get_abstract_mesh()
        if mesh.empty:
            raise ValueError(f"{x} needs a mesh. Pass NamedSharding(mesh, {x}), or call this under jax.set_mesh(mesh).")
        return Place(NamedSharding(jax.sharding.get_mesh() if runs_eagerly() else mesh, x))
    if x is jax.memory.Space.Host:
        return Place(memory="pinned_host")
    if isinstance(x, str) or type(x).__name__ == "device":  # the latter is torch's
        name = str(x).strip().lower()
        if memory := _MEMORIES.get(re.sub(r"[ -]", "_", name)):
            return Place(memory=memory)
        if (match := _DEVICE_NAME.fullmatch(name)) and match[1] in _PLATFORMS:
            return Place(platform=_PLATFORMS[match[1]], number=int(match[2]) if match[2] else None)
    raise ValueError(
        f"{x!r:.80} is not a device. Use a name such as 'cpu', 'gpu', 'cuda:1' or 'pinned_host', "
        "a jax.Device or a Sharding."
    )


def parse_platform(x: Any) -> str:
    """Returns `"cpu"`, `"gpu"` or `"tpu"` for the name of a platform."""
    platform = _PLATFORMS.get(x.strip().lower()) if isinstance(x, str) else None
    if platform is None:
        raise ValueError(f"{x!r:.80} is not a platform. Use 'cpu', 'gpu' (or 'cuda') or 'tpu'.")
    return platform


def runs_eagerly() -> bool:
    """Tells whether operations on concrete arrays run at once, as they do outside `jit`."""
    return not isinstance(jax.device_put(0), jax.core.Tracer)


def sharding_of(leaf: Any) -> Sharding | None:
    """Returns the leaf's devices and layout, or None for NumPy arrays, tracers and abstract leaves that name none."""
    sharding = None if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)
    return sharding if sharding is not None and has_devices(sharding) else None


def has_devices(sharding: Sharding) -> bool:
    """Tells whether the sharding names devices, which one on an abstract mesh does not."""
    return not isinstance(getattr(sharding, "mesh", None), AbstractMesh)


def first_device(sharding: Sharding) -> Any:
    """Returns one of the sharding's devices."""
    return next(iter(sharding.device_set))


def platform_of(sharding: Sharding) -> str:
    """Returns the platform of the sharding's devices."""
    platform = first_device(sharding).platform
    return _PLATFORMS.get(platform, platform)


def in_host_memory(sharding: Sharding) -> bool:
    """Tells whether arrays with this sharding are offloaded from their devices' own memory."""
    return sharding.memory_kind in _MEMORIES


def same_sharding(a: Sharding, b: Sharding, ndim: int) -> bool:
    """Tells whether two shardings put the same parts of an array of rank `ndim` in the same memory."""
    return a == b or (len(getattr(b, "spec", ())) <= ndim and a.is_equivalent_to(b, ndim))


def describe_sharding(sharding: Sharding) -> str:
    """Returns a few words such as `cpu:1` or `P('data',) on 8 cpu devices`."""
    if isinstance(sharding, NamedSharding) and not has_devices(sharding):
        return str(sharding.spec)
    devices = sharding.device_set
    if len(devices) == 1:
        text = f"{platform_of(sharding)}:{first_device(sharding).id}"
    else:
        text = f"{getattr(sharding, 'spec', 'shards')} on {len(devices)} {platform_of(sharding)} devices"
    return f"{text} ({sharding.memory_kind})" if in_host_memory(sharding) else text
