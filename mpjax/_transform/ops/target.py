"""What a program is being lowered for, and every limit that depends on it."""

import dataclasses
from typing import Any

import jax

from mpjax._base import internals

# The widest attention head that cuDNN takes on any card, backward pass included.
MAX_HEAD_SIZE = 256


@dataclasses.dataclass(frozen=True)
class Target:
    """A platform, its card, and whether XLA will split the program among several devices.

    Attributes:
        platform: `"cpu"`, `"cuda"`, or None for any other.
        capability: The CUDA compute capability, such as `(9, 0)` for an H100.
        partitioned: Whether the program is split.
    """

    platform: str | None
    capability: tuple[int, ...] = (9, 0)
    partitioned: bool = False

    @classmethod
    def of(cls, context: Any, platform: str | None) -> "Target":
        """The target of a lowering rule. With no card here, the program is for another machine, taken for an H100."""
        cards = [device for device in jax.local_devices() if device.platform == "gpu" and platform == "cuda"]
        capability = min((tuple(map(int, card.compute_capability.split("."))) for card in cards), default=(9, 0))
        return cls(platform, capability, internals.is_partitioned(context))

    @property
    def is_cuda(self) -> bool:
        """Whether it is an NVIDIA card."""
        return self.platform == "cuda"

    @property
    def has_fp8(self) -> bool:
        """Cards from Ada on have FP8 tensor cores. Other platforms compute the same roundings slowly."""
        return not self.is_cuda or self.capability >= (8, 9)

    def takes_attention(self, head_size: int, bias_gradient: bool) -> bool:
        """Whether cuDNN has attention kernels, forward and backward, for such heads on this card."""
        widest = MAX_HEAD_SIZE if self.capability[0] == 9 else 128
        return self.is_cuda and self.capability >= (8, 0) and head_size <= widest


def has_capability(major: int, minor: int) -> bool:
    """Whether every card is this recent. With no card, a CUDA program is being compiled for another machine."""
    cards = [device for device in jax.local_devices() if device.platform == "gpu"]
    return all(tuple(map(int, card.compute_capability.split("."))) >= (major, minor) for card in cards)
