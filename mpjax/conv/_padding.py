"""Reads window arguments, and turns a padding mode into a `(low, high)` pair for each axis."""

import numbers
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

Ints = int | Sequence[int]
Pairs = tuple[tuple[int, int], ...]
Padding = str | int | Sequence[int] | Sequence[Sequence[int]]

_MODES = {"SAME": "SAME_UPPER", "SAME_UPPER": "SAME_UPPER", "SAME_LOWER": "SAME_LOWER", "VALID": "VALID"}


def same_padding(size: Ints, kernel: Ints, strides: Ints = 1, dilation: Ints = 1, mode: str = "SAME_UPPER") -> Pairs:
    """Returns the padding with which a window gives `ceil(size / stride)` outputs along each axis.

    Args:
        size: The input's spatial sizes. Here and below, one integer serves every axis.
        kernel: The window's sizes.
        strides: The steps between windows.
        dilation: The steps between a window's taps.
        mode: Where an odd element of padding goes: at the end for `"SAME_UPPER"` (or `"SAME"`), at the start for
            `"SAME_LOWER"`. `"VALID"` gives zeros.

    Returns:
        One `(low, high)` pair for each axis. Neither is ever negative.

    Example:
        >>> from mpjax import conv
        >>> conv.same_padding((8, 7), 3, strides=2, mode="SAME_LOWER")
        ((1, 0), (1, 1))
    """
    given = {"size": size, "kernel": kernel, "strides": strides, "dilation": dilation}
    rank = rank_of(*given.values()) or 1
    sizes, kernels, steps, rates = (per_axis(value, rank, name) for name, value in given.items())
    return forward_pads(parse_mode(mode), sizes, extents(kernels, rates), steps)


def forward_pads(padding: str | Pairs, sizes: Sequence[int], spans: Sequence[int], strides: Sequence[int]) -> Pairs:
    """Resolves a parsed padding for windows that cover `spans` elements of an input of `sizes`."""
    if not isinstance(padding, str):
        return padding
    if padding == "VALID":
        return ((0, 0),) * len(sizes)
    # The last window starts at the last multiple of the stride, with (size - 1) % stride + 1 elements left.
    return tuple(split(max(k - 1 - (n - 1) % s, 0), padding) for n, k, s in zip(sizes, spans, strides))


def split(total: int, mode: str) -> tuple[int, int]:
    """Divides `total` elements of padding between an axis's start and its end."""
    half = total // 2
    return (half, total - half) if mode == "SAME_UPPER" else (total - half, half)


def extents(kernel: Sequence[int], dilation: Sequence[int]) -> tuple[int, ...]:
    """Returns how many input elements a dilated window spans along each axis."""
    return tuple((k - 1) * d + 1 for k, d in zip(kernel, dilation))


def require_fit(sizes: Sequence[int], pads: Pairs, spans: Sequence[int]) -> None:
    """Refuses a window that is larger than the padded input, for which XLA would return an empty array."""
    for axis, (size, (low, high), span) in enumerate(zip(sizes, pads, spans)):
        if isinstance(size, int) and (size == 0 or size + low + high < span):
            raise ValueError(
                f"Along spatial axis {axis} the window spans {span} elements, but the input has {size}, plus "
                f"{low + high} of padding. Check the layout, pad with 'SAME_UPPER', or use a smaller window."
            )


def parse_mode(mode: Any) -> str:
    """Returns `"SAME_UPPER"`, `"SAME_LOWER"` or `"VALID"`."""
    text = mode.decode() if isinstance(mode, bytes) else str(mode)  # ONNX attributes are bytes
    name = _MODES.get(re.sub(r"[ -]", "_", text.strip().upper()))
    if name is None:
        raise ValueError(
            f"Unknown padding mode {mode!r}. Use 'SAME_UPPER' (or 'SAME'), 'SAME_LOWER' or 'VALID'; "
            "layers and pools also take an integer or one (low, high) pair for each axis."
        )
    return name


def parse_padding(padding: Any, rank: int) -> str | Pairs:
    """Returns a mode's name or one `(low, high)` pair for each axis."""
    if isinstance(padding, str | bytes):
        return parse_mode(padding)
    axes = list(padding) if is_sequence(padding) else [padding] * rank
    if rank == 1 and len(axes) == 2 and not any(map(is_sequence, axes)):
        axes = [axes]
    if len(axes) != rank:
        raise ValueError(
            f"padding must be a mode, an integer, or {rank} entries that are each an integer or a (low, high) pair, "
            f"but got {padding!r}. ONNX's flat pads become list(zip(pads[:{rank}], pads[{rank}:]))."
        )
    pairs = (per_axis(pair, 2, "padding", least=0) for pair in axes)
    return tuple((low, high) for low, high in pairs)


def per_axis(value: Any, rank: int, name: str, least: int = 1) -> tuple[int, ...]:
    """Returns `rank` integers, from as many or from one."""
    values = tuple(value) if is_sequence(value) else (value,) * rank
    if len(values) != rank or not all(is_count(v, least) for v in values):
        raise ValueError(f"{name} must be an integer of at least {least}, or {rank} of them, but got {value!r}.")
    return tuple(map(int, values))


def rank_of(*values: Any, padding: Any = 0) -> int | None:
    """Returns the length of the first sequence among `values`, or else the number of pairs in `padding`.

    A flat `padding` says nothing: `(1, 2)` is a pair for one axis, or a size for each of two.
    """
    if is_sequence(padding) and any(map(is_sequence, padding)):
        values = (*values, padding)
    return next((len(value) for value in values if is_sequence(value)), None)


def is_sequence(value: Any) -> bool:
    """Tells whether `value` gives one entry for each axis."""
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def is_count(value: Any, least: int = 1) -> bool:
    """Tells whether `value` is an integer of at least `least`."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= least
