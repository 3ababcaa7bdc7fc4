"""Where an input keeps its channels and its spatial axes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

_LAYOUTS = {
    **dict.fromkeys(("NHWC", "NWC", "NLC", "NHC", "NDHWC", "CHANNELS_LAST"), "NHWC"),
    **dict.fromkeys(("NCHW", "NCW", "NCL", "NCH", "NCDHW", "CHANNELS_FIRST"), "NCHW"),
}


class Axes(NamedTuple):
    """An input's shape, taken apart."""

    batch: tuple[int, ...]
    spatial: tuple[int, ...]
    channels: int


def parse_layout(layout: Any) -> str:
    """Returns `"NHWC"` for channels last and `"NCHW"` for channels first, whatever the number of spatial axes."""
    name = _LAYOUTS.get(str(layout).strip().upper().replace(" ", "_"))
    if name is None:
        raise ValueError(f"Unknown layout {layout!r}. Use 'NHWC' (channels last) or 'NCHW' (channels first).")
    return name


def split_shape(shape: Sequence[int], rank: int | None, layout: str) -> Axes:
    """Takes a shape apart. With `rank` spatial axes any number of batch axes may lead; with None, exactly one."""
    shape = tuple(shape)
    if rank is None and not 3 <= len(shape) <= 5:
        raise ValueError(
            f"An input of shape {shape} does not have a batch axis, 1 to 3 spatial axes and a channel axis. "
            "To use more batch axes or none, give the window as a tuple with one size for each spatial axis."
        )
    rank = len(shape) - 2 if rank is None else rank
    if not 1 <= rank <= 3:
        raise ValueError(f"A window has 1 to 3 spatial axes, but this one has {rank}.")
    if len(shape) <= rank:
        raise ValueError(f"A window with {rank} axes needs as many spatial axes and a channel axis, but got {shape}.")
    batch, rest = shape[: -rank - 1], shape[-rank - 1 :]
    return Axes(batch, rest[:-1], rest[-1]) if layout == "NHWC" else Axes(batch, rest[1:], rest[0])
