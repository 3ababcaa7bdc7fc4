"""The description of one convolution."""

import dataclasses
from typing import Any

import jax

from mpjax.conv._layout import parse_layout
from mpjax.conv._padding import Ints, Padding, is_count, is_sequence, parse_mode, parse_padding, per_axis, rank_of


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Spec:
    """Everything about a convolution but its input and its weights. Frozen, hashable, and static under `jit`.

    Wherever sizes are taken, one integer serves every spatial axis. If all are integers, the input tells how many
    axes there are, and must have exactly one batch axis.

    Attributes:
        features: The number of output channels.
        kernel_size: The kernel's size along each of 1 to 3 spatial axes.
        strides: The steps between windows; when transposed, the upsampling factors.
        dilation: The steps between the kernel's taps.
        groups: Into how many independent groups the input and output channels divide.
        padding: `"SAME_UPPER"` (or `"SAME"`), `"SAME_LOWER"`, `"VALID"`, an integer, or for each axis an integer or
            a `(low, high)` pair. When transposed, it is what is cropped from the output, as in ONNX and torch.
        layout: `"NHWC"`, with Flax's kernel layout, or `"NCHW"`, with ONNX's.
        use_bias: Whether there is a bias.
        transposed: Whether this is the transpose of a convolution, which upsamples.
        output_padding: When transposed, how many elements to add at the end of each output axis.

    Example:
        >>> from mpjax import conv
        >>> conv.Spec(8, (3, 3), strides=2, padding="same lower").padding
        'SAME_LOWER'
    """

    features: int
    kernel_size: Ints
    _: dataclasses.KW_ONLY
    strides: Ints = 1
    dilation: Ints = 1
    groups: int = 1
    padding: Padding = "SAME_UPPER"
    layout: str = "NHWC"
    use_bias: bool = True
    transposed: bool = False
    output_padding: Ints = 0

    def __post_init__(self) -> None:
        fields: dict[str, Any] = {"layout": parse_layout(self.layout)}
        for name in ("features", "groups"):
            if not is_count(getattr(self, name)):
                raise ValueError(f"{name} must be a positive integer, but got {getattr(self, name)!r}.")
            fields[name] = int(getattr(self, name))
        for name in ("use_bias", "transposed"):
            if getattr(self, name) not in (True, False):
                raise ValueError(f"{name} must be True or False, but got {getattr(self, name)!r}.")
        if self.features % self.groups:
            raise ValueError(f"features={self.features} output channels do not divide into groups={self.groups}.")
        rank = self.rank
        if rank is not None and not 1 <= rank <= 3:
            raise ValueError(f"A convolution has 1 to 3 spatial axes, but these sizes give {rank}: {self}.")
        for name, least in (("kernel_size", 1), ("strides", 1), ("dilation", 1), ("output_padding", 0)):
            sizes = per_axis(getattr(self, name), rank or 1, name, least)
            fields[name] = sizes if is_sequence(getattr(self, name)) else sizes[0]
        if not self.transposed and any(per_axis(self.output_padding, rank or 1, "output_padding", 0)):
            raise ValueError("output_padding is for transposed=True. To pad the input, use padding.")
        if isinstance(self.padding, str | bytes):
            fields["padding"] = parse_mode(self.padding)
        elif rank is not None and is_sequence(self.padding):
            fields["padding"] = parse_padding(self.padding, rank)
        else:
            sizes = per_axis(self.padding, rank_of(self.padding) or 1, "padding", 0)
            fields["padding"] = sizes if is_sequence(self.padding) else sizes[0]
        vars(self).update(fields)

    @property
    def rank(self) -> int | None:
        """The number of spatial axes, or None if the input decides."""
        return rank_of(self.kernel_size, self.strides, self.dilation, self.output_padding, padding=self.padding)
