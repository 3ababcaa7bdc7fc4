"""What a program is being lowered for, and every limit that depends on it."""

import dataclasses
import warnings
from typing import Any

import jax.numpy as jnp

from mpjax._base import internals

# The widest attention head that cuDNN takes on any card, backward pass included.
MAX_HEAD_SIZE = 256

# Compute capabilities. Tensor cores came with the first, bfloat16 with the second and FP8 with the third.
VOLTA, AMPERE, ADA, HOPPER = (7, 0), (8, 0), (8, 9), (9, 0)


@dataclasses.dataclass(frozen=True)
class Target:
    """A platform, its card, and whether XLA will split the program among several devices.

    Attributes:
        platform: `"cpu"`, `"cuda"`, or None for any other.
        capability: The CUDA compute capability, such as `(9, 0)` for an H100.
        partitioned: Whether the program is split.
        cudnn: The installed cuDNN's version, such as `(9, 23, 0)`, or `()` if there is none.
    """

    platform: str | None
    capability: tuple[int, ...] = HOPPER
    partitioned: bool = False
    cudnn: tuple[int, ...] = (9, 23, 0)

    @classmethod
    def of(cls, context: Any, platform: str | None) -> "Target":
        """The target of a lowering rule."""
        return cls.of_cards(internals.lowering_devices(context), platform, internals.is_partitioned(context))

    @classmethod
    def of_cards(cls, devices: Any, platform: str | None, partitioned: bool = False) -> "Target":
        """The target of these devices. With no card among them, the program is for another machine with an H100."""
        if platform != "cuda":
            return cls(platform, partitioned=partitioned)
        names = {getattr(device, "compute_capability", "") for device in devices}  # ROCm's are like "gfx942"
        kinds = {tuple(map(int, name.split("."))) for name in names if name[:1].isdigit()} or {HOPPER}
        # After Ada a newer card is not always the more able, so a mixture gets only what all of them can do.
        capability = min(kinds) if len(kinds) == 1 else min(*kinds, ADA)
        return cls(platform, capability, partitioned, internals.cudnn_version())

    @property
    def is_cuda(self) -> bool:
        """Whether it is an NVIDIA card."""
        return self.platform == "cuda"

    @property
    def has_bf16(self) -> bool:
        """Before Ampere, XLA widens bfloat16 operands and multiplies them in float32."""
        return not self.is_cuda or self.capability >= AMPERE

    @property
    def has_fp8(self) -> bool:
        """Cards from Ada on have FP8 tensor cores. Other platforms compute the same roundings slowly."""
        return not self.is_cuda or self.capability >= ADA

    def takes_attention(self, head_size: int, bias_gradient: bool) -> bool:
        """Whether cuDNN has attention kernels, forward and backward, for such heads on this card."""
        # cuDNN withdrew the backward kernels of these two versions, and 10.3 is unknown to those before 9.11.
        oldest = (9, 11) if self.capability == (10, 3) else (9,)
        if not self.is_cuda or self.capability < AMPERE or self.cudnn < oldest or (9, 10) <= self.cudnn < (9, 10, 2):
            return False
        if self.capability[0] == 10 and head_size == MAX_HEAD_SIZE:
            return self.cudnn >= (9, 23) and not bias_gradient
        return head_size <= (MAX_HEAD_SIZE if self.capability[0] == 9 else 128)

    def warn_if_unaccelerated(self, half: Any, fp8: bool) -> None:
        """Warns if the card has no tensor cores for a product's type, and names the policy that suits it."""
        card = f"This card (compute capability {'.'.join(map(str, self.capability))})"
        if self.is_cuda and self.capability < VOLTA:
            problem = 'has no tensor cores, so half precision saves memory but no time. "f32" is the fastest policy'
        elif half == jnp.bfloat16 and not self.has_bf16:
            problem = (
                f"has no bfloat16 {'or FP8 ' * fp8}tensor cores, so its matmuls run in float32, more slowly than "
                'without mpjax. Use the policy "f16"'
            )
        elif fp8 and not self.has_fp8:
            problem = 'has no FP8 tensor cores, which need 8.9, so "fp8" runs its matmuls in bfloat16. Use "bf16"'
        else:
            return
        warnings.warn(f"mpjax: {card} {problem}.", stacklevel=1)  # a lowering has no frame of the user's to blame
