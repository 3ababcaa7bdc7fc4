"""Creates a convolution's parameters and applies them."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mpjax.conv._layout import Axes, split_shape
from mpjax.conv._padding import Pairs, extents, forward_pads, is_count, parse_padding, per_axis, require_fit, split
from mpjax.conv._spec import Spec

Initializer = Callable[..., jax.Array]


def init(key: jax.Array, spec: Spec, x: Any, *, kernel_init: Initializer | None = None) -> dict[str, jax.Array]:
    """Returns float32 parameters, `{"kernel", "bias"}`, for inputs like `x`. The bias is zero, or absent.

    The kernel's shape is `(*kernel_size, in / groups, out)` under NHWC and `(out, in / groups, *kernel_size)` under
    NCHW. A transposed convolution has the kernel of the convolution that it transposes, so `in` and `out` swap.

    Args:
        key: A random key.
        spec: The convolution.
        x: A sample input or its shape, from which the number of input channels is read.
        kernel_init: Any `jax.nn.initializers` initializer; it sees the right fans in both layouts. The default is
            normal with standard deviation `sqrt(2 / (in / groups * kernel area + out))`.

    Example:
        >>> import jax
        >>> from mpjax import conv
        >>> conv.init(jax.random.key(0), conv.Spec(8, 3), (1, 32, 32, 4))["kernel"].shape
        (3, 3, 4, 8)
    """
    params = {"kernel": init_kernel(key, spec, x, kernel_init)}
    if spec.use_bias:
        params["bias"] = jnp.zeros(spec.features, jnp.float32)
    return params


def init_kernel(key: jax.Array, spec: Spec, x: Any, kernel_init: Initializer | None) -> jax.Array:
    """Returns the kernel of `init`."""
    _require_spec(spec, "conv.init takes (key, spec, x)")
    shape = getattr(x, "shape", x)
    if not hasattr(x, "shape") and not (isinstance(x, tuple | list) and all(n is None or is_count(n, 0) for n in x)):
        raise TypeError(f"x must be a sample input or its shape, such as (1, 32, 32, 3), but got {x!r:.80}.")
    axes = _axes(spec, shape)
    if all(map(is_count, axes.spatial)):
        _geometry(spec, axes.spatial)
    size = per_axis(spec.kernel_size, len(axes.spatial), "kernel_size")
    fan_in = axes.channels // spec.groups
    if kernel_init is None:
        kernel_init = jax.nn.initializers.normal(math.sqrt(2 / (fan_in * math.prod(size) + spec.features)))
    # Initializers read their fans from the last two axes, so every kernel is drawn in that order.
    drawn = kernel_init(key, (*size, fan_in, spec.features), jnp.float32)

    def arranged(kernel: Any) -> jax.Array:
        kernel = jnp.asarray(kernel, jnp.float32)
        if spec.transposed:
            kernel = _swap_channels(kernel, spec.groups)
        return kernel if spec.layout == "NHWC" else jnp.moveaxis(kernel, (-1, -2), (0, 1))

    return jax.tree.map(arranged, drawn)  # Flax's `with_partitioning` returns the kernel in a box


def apply(spec: Spec, params: Mapping[str, Any], x: Any) -> jax.Array:
    """Convolves `x`, with the padding that its size calls for.

    The result has the dtype that `x` and the parameters promote to. Under `mpjax.autocast` the convolution itself
    runs in half precision.

    Example:
        >>> import jax.numpy as jnp
        >>> from mpjax import conv
        >>> spec = conv.Spec(1, 2, dilation=3, padding="SAME_LOWER", layout="NCHW", use_bias=False)
        >>> conv.apply(spec, {"kernel": jnp.ones((1, 1, 2))}, jnp.array([[[1.0, 2, 3, 4, 5]]]))
        Array([[[2., 3., 5., 7., 3.]]], dtype=float32)
    """
    _require_spec(spec, "conv.apply takes (spec, params, x)")
    names = ["bias", "kernel"] if spec.use_bias else ["kernel"]
    found = sorted(name for name in params if params[name] is not None) if isinstance(params, Mapping) else None
    if found != names:
        raise ValueError(f"With use_bias={spec.use_bias}, params must be a mapping of {names}, but holds {found}.")
    return _apply(spec, x if hasattr(x, "shape") else jnp.asarray(x), params["kernel"], params.get("bias"))


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _apply(spec: Spec, x: jax.Array, kernel: jax.Array, bias: jax.Array | None) -> jax.Array:
    axes = _axes(spec, x.shape)
    rank, last = len(axes.spatial), spec.layout == "NHWC"
    _check_params(spec, axes, kernel, bias)
    strides, dilation, pads = _geometry(spec, axes.spatial)
    dtype = jnp.result_type(x, kernel, float)
    x, kernel = x.astype(dtype), kernel.astype(dtype)
    if len(axes.batch) != 1:
        x = x.reshape(math.prod(axes.batch), *x.shape[-rank - 1 :])

    window, ones = "DHW"[-rank:], (1,) * rank
    data, weights = (f"N{window}C", f"{window}IO") if last else (f"NC{window}", f"OI{window}")
    if spec.transposed:
        if spec.groups == 1:
            weights = weights.translate(str.maketrans("IO", "OI"))
        else:
            kernel = _swap_channels(kernel if last else jnp.moveaxis(kernel, (0, 1), (-1, -2)), spec.groups)
            weights = f"{window}IO"
        kernel = lax.rev(kernel, [weights.index(axis) for axis in window])
    y = lax.conv_general_dilated(
        x,
        kernel,
        window_strides=ones if spec.transposed else strides,
        padding=pads,
        lhs_dilation=strides if spec.transposed else ones,
        rhs_dilation=dilation,
        dimension_numbers=(data, weights, data),
        feature_group_count=spec.groups,
    )
    if bias is not None:
        y = y + jnp.expand_dims(bias, [i for i, axis in enumerate(data) if axis != "C"])
    return y if len(axes.batch) == 1 else y.reshape(*axes.batch, *y.shape[1:])


def _require_spec(spec: Any, usage: str) -> None:
    if not isinstance(spec, Spec):
        raise TypeError(f"{usage}, but spec is a {type(spec).__name__} and not a conv.Spec.")


def _axes(spec: Spec, shape: tuple[int, ...]) -> Axes:
    axes = split_shape(shape, spec.rank, spec.layout)
    if not axes.channels or axes.channels % spec.groups:
        raise ValueError(
            f"An input of shape {tuple(shape)} has {axes.channels} channels under layout={spec.layout!r}, "
            f"but needs a positive multiple of groups={spec.groups}."
        )
    return axes


def _geometry(spec: Spec, sizes: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...], Pairs]:
    """Returns the strides, the dilation, and the padding as XLA takes it, for an input of these spatial sizes."""
    rank = len(sizes)
    strides, dilation = per_axis(spec.strides, rank, "strides"), per_axis(spec.dilation, rank, "dilation")
    spans = extents(per_axis(spec.kernel_size, rank, "kernel_size"), dilation)
    padding = parse_padding(spec.padding, rank)
    if not spec.transposed:
        pads = forward_pads(padding, sizes, spans, strides)
        require_fit(sizes, pads, spans)
        return strides, dilation, pads

    extra = per_axis(spec.output_padding, rank, "output_padding", 0)
    if padding in ("SAME_UPPER", "SAME_LOWER"):
        # The output has size * stride elements. Where the kernel falls short of the stride, zeros follow it.
        totals = [k + e - s for k, e, s in zip(spans, extra, strides)]
        crops = tuple(split(total, str(padding)) if total > 0 else (0, total) for total in totals)
    else:
        crops = forward_pads(padding, sizes, spans, strides)
    for axis, (n, s, k, e, crop) in enumerate(zip(sizes, strides, spans, extra, crops)):
        if isinstance(n, int) and (n == 0 or (n - 1) * s + k + e <= sum(crop)):
            raise ValueError(
                f"Along spatial axis {axis}, an input of size {n} leaves no output once padding {crop} is cropped. "
                "A transposed convolution removes its padding from the result; use less."
            )
    return strides, dilation, tuple((k - 1 - low, k - 1 - high + e) for k, e, (low, high) in zip(spans, extra, crops))


def _check_params(spec: Spec, axes: Axes, kernel: jax.Array, bias: jax.Array | None) -> None:
    size = per_axis(spec.kernel_size, len(axes.spatial), "kernel_size")
    inputs, outputs = (spec.features, axes.channels) if spec.transposed else (axes.channels, spec.features)
    expected = (
        (*size, inputs // spec.groups, outputs) if spec.layout == "NHWC" else (outputs, inputs // spec.groups, *size)
    )
    if kernel.shape != expected:
        raise ValueError(
            f"The kernel has shape {kernel.shape}, but {axes.channels} input channels under layout={spec.layout!r} "
            f"need {expected}. Check the input's layout, or create the parameters from this input with conv.init."
        )
    if bias is not None and bias.shape != (spec.features,):
        raise ValueError(f"The bias has shape {bias.shape}, but features={spec.features} needs {(spec.features,)}.")


def _swap_channels(kernel: jax.Array, groups: int) -> jax.Array:
    """Turns `(..., a / groups, b)` into `(..., b / groups, a)`, group by group."""
    *size, a, b = kernel.shape
    return kernel.reshape(*size, a, groups, b // groups).swapaxes(-1, -3).reshape(*size, b // groups, groups * a)
