"""Max and average pooling."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax.conv._layout import parse_layout, split_shape
from mpjax.conv._padding import (
    Ints,
    Padding,
    Pairs,
    extents,
    forward_pads,
    parse_padding,
    per_axis,
    rank_of,
    require_fit,
)


class _Window(NamedTuple):
    """A pool's geometry, with an entry for every axis of the input."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilation: tuple[int, ...]
    asked: Pairs  # the padding that the caller asked for
    pads: Pairs  # that, and what a last partial window needs


def max_pool(
    x: Any,
    kernel_size: Ints,
    strides: Ints | None = None,
    padding: Padding = "VALID",
    *,
    dilation: Ints = 1,
    layout: str = "NHWC",
    ceil_mode: bool = False,
) -> jax.Array:
    """Returns the maximum of each window, in the dtype of `x`. Padding never wins.

    Args:
        x: The input, with the same batch, spatial and channel axes as a convolution's.
        kernel_size: The window's size along each spatial axis, or one integer for all.
        strides: The steps between windows. None means 1, as in ONNX and Flax.
        padding: A mode or explicit sizes, as for `Spec`.
        dilation: The steps between the window's taps.
        layout: `"NHWC"` or `"NCHW"`.
        ceil_mode: Whether a last window that overhangs the padded input is kept.

    Example:
        >>> import jax.numpy as jnp
        >>> from mpjax import conv
        >>> conv.max_pool(jnp.array([[[1, 2, 3, 4, 5]]]), 2, 2, "SAME_LOWER", layout="NCHW")
        Array([[[1, 3, 5]]], dtype=int32)
    """
    x = jnp.asarray(x)
    if jnp.iscomplexobj(x):
        raise ValueError(f"max_pool needs real numbers, but got {x.dtype}.")
    return _max_pool(x, _window(x.shape, kernel_size, strides, padding, dilation, layout, ceil_mode))


def avg_pool(
    x: Any,
    kernel_size: Ints,
    strides: Ints | None = None,
    padding: Padding = "VALID",
    *,
    dilation: Ints = 1,
    layout: str = "NHWC",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> jax.Array:
    """Returns the mean of each window, summed in at least float32. Floating inputs keep their dtype.

    The arguments are those of `max_pool`, and `count_include_pad`: whether padding counts as zeros in the mean, or
    is left out of it as in ONNX.

    Example:
        >>> import jax.numpy as jnp
        >>> from mpjax import conv
        >>> conv.avg_pool(jnp.array([[[1.0, 2, 3]]]), 2, 2, "SAME_UPPER", layout="NCHW")
        Array([[[1.5, 3. ]]], dtype=float32)
    """
    x = jnp.asarray(x)
    window = _window(x.shape, kernel_size, strides, padding, dilation, layout, ceil_mode)
    return _avg_pool(x, window, bool(count_include_pad))


def _window(
    shape: tuple[int, ...], kernel: Any, strides: Any, padding: Any, dilation: Any, layout: str, ceil_mode: bool
) -> _Window:
    layout = parse_layout(layout)
    axes = split_shape(shape, rank_of(kernel, strides, dilation, padding=padding), layout)
    rank = len(axes.spatial)
    kernel, dilation = per_axis(kernel, rank, "kernel_size"), per_axis(dilation, rank, "dilation")
    strides = per_axis(1 if strides is None else strides, rank, "strides")
    spans = extents(kernel, dilation)
    pads = asked = forward_pads(parse_padding(padding, rank), axes.spatial, spans, strides)
    if any(max(pair) >= span for pair, span in zip(asked, spans)):
        raise ValueError(f"padding {asked} must be less than the window's span {spans}, or a window holds no input.")
    if ceil_mode:
        pads = tuple(map(_with_partial_window, axes.spatial, spans, strides, asked))
    require_fit(axes.spatial, pads, spans)

    before, after = (len(axes.batch), 1) if layout == "NHWC" else (len(axes.batch) + 1, 0)

    def full(values: tuple[Any, ...], neutral: Any) -> tuple[Any, ...]:
        return (neutral,) * before + values + (neutral,) * after

    return _Window(full(kernel, 1), full(strides, 1), full(dilation, 1), full(asked, (0, 0)), full(pads, (0, 0)))


def _with_partial_window(size: int, span: int, stride: int, pad: tuple[int, int]) -> tuple[int, int]:
    """Extends the padding to complete a last window, unless that window would start past the input's end."""
    low, high = pad
    missing = -(size + low + high - span) % stride
    return (low, high + missing) if size + high + missing - span < size else pad


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _max_pool(x: jax.Array, window: _Window) -> jax.Array:
    if x.dtype == jnp.bool_:
        return _max_pool(x.astype(jnp.uint8), window).astype(jnp.bool_)
    if jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize == 1:  # most 8-bit floats have no -inf
        return _max_pool(x.astype(jnp.bfloat16), window).astype(x.dtype)
    lowest = np.array(-np.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min, x.dtype)
    if max(window.dilation) == 1:
        return lax.reduce_window(x, lowest, lax.max, window.size, window.strides, window.pads)
    # JAX cannot differentiate a dilated maximum, so it is taken over shifted slices, one axis after the other.
    x = lax.pad(x, lowest, [(*pair, 0) for pair in window.pads])
    for axis, (size, stride, rate) in enumerate(zip(window.size, window.strides, window.dilation)):
        stop = x.shape[axis] - (size - 1) * rate
        taps = [lax.slice_in_dim(x, i * rate, stop + i * rate, stride, axis) for i in range(size)]
        x = functools.reduce(lambda best, tap: jnp.where((tap > best) | (tap != tap), tap, best), taps)
    return x


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _avg_pool(x: jax.Array, window: _Window, count_include_pad: bool) -> jax.Array:
    dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.inexact) else np.dtype(jnp.float32)
    wide = dtype if dtype.itemsize >= 4 else np.dtype(jnp.float32)
    sums = lax.reduce_window(
        x.astype(wide), np.zeros((), wide), lax.add, window.size, window.strides, window.pads, None, window.dilation
    )
    # A window's count is the product of its counts along each axis. Those are known now, and few.
    counts: list[Any] = []
    for axis, (size, stride, rate, asked, pads) in enumerate(zip(*window)):
        if pads == (asked if count_include_pad else (0, 0)):
            counts.append(size)
            continue
        taps = np.arange(sums.shape[axis])[:, None] * stride + np.arange(size) * rate - pads[0]
        low, high = asked if count_include_pad else (0, 0)
        count = np.maximum(((taps >= -low) & (taps < x.shape[axis] + high)).sum(1), 1)
        counts.append(jnp.asarray(count.reshape([-1 if i == axis else 1 for i in range(x.ndim)]), wide))
    return (sums / math.prod(counts)).astype(dtype)
