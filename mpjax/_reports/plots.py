"""Figures, drawn with matplotlib. It is imported only when one is asked for."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mpjax._base.dtypes import F16, short_name
from mpjax._reports.brevity import UNNAMED
from mpjax._reports.document import printable
from mpjax._reports.spectrum import Range
from mpjax._training.info import Reason, StepInfo

_LABELS = 45
_NAME_LENGTH = 44


def plot_loss_scale(infos: StepInfo | Iterable[StepInfo]) -> Any:
    """Draws the loss and the loss scale over a run, and marks each skipped step with its reason.

    Args:
        infos: The `info` of each step, or one whose fields have a leading axis of steps, as from `jax.lax.scan`.

    Returns:
        The matplotlib figure.

    Example:
        >>> import mpjax
        >>> infos = [mpjax.StepInfo(2.0, None, True, 1, 1024.0, 0.0), mpjax.StepInfo(1.9, None, False, 0, 512.0, 0.3)]
        >>> mpjax.plot_loss_scale(infos).axes[0].get_title()
        '1 of 2 steps skipped'
    """
    loss, scale, reason = _history(infos)
    steps = np.arange(len(loss))
    figure, (above, below) = _pyplot().subplots(2, sharex=True, figsize=(8, 4.5), layout="constrained")
    above.plot(steps, loss, linewidth=1)
    above.set(ylabel="loss", title=f"{np.count_nonzero(reason)} of {len(steps)} steps skipped")
    below.step(steps, scale, where="post")
    below.set(xlabel="step", ylabel="loss scale")
    below.set_yscale("log", base=2)
    below.xaxis.get_major_locator().set_params(integer=True)
    for code in np.unique(reason[reason > 0]):
        label, at = Reason(code).name.lower().replace("_", " "), reason == code
        below.plot(steps[at], scale[at], "x", color=f"C{code}", markeredgewidth=1.5, label=f"{label} ({at.sum()})")
    if reason.any():
        below.legend(title="skipped", fontsize="small", title_fontsize="small")
    return figure


def _history(infos: Any) -> Sequence[np.ndarray]:
    stacked = isinstance(infos, StepInfo)
    steps = [infos] if stacked else list(infos) if isinstance(infos, Iterable) else []
    if not steps or not all(isinstance(info, StepInfo) for info in steps):
        raise TypeError(
            f"plot_loss_scale takes the StepInfo of each step, as train_step returns it, but got {infos!r:.80}."
        )
    fields = [np.array(x) for x in zip(*jax.device_get([(info.loss, info.loss_scale, info.reason) for info in steps]))]
    fields = [np.atleast_1d(x[0]) for x in fields] if stacked else fields
    return [x.reshape(len(x), -1)[:, 0] for x in fields]  # under pmap, every replica says the same


def plot_magnitudes(audit: Any) -> Any:
    """Draws the range of each product's operands, result and scaled gradient against that of the format."""
    layers = audit.layers
    if not layers:
        raise ValueError(f"Audit.plot: {audit.function} has no matmuls or convolutions, so there is nothing to draw.")
    panels = {
        "values": [
            ("left operand", [layer.operands[0] for layer in layers], 1),
            ("right operand", [layer.operands[1] for layer in layers], 1),
            ("result", [layer.result for layer in layers], 1),
        ]
    }
    if audit.gradients:
        title = "gradients" + (f" times the loss scale, {audit.loss_scale:g}" if audit.loss_scale != 1 else "")
        panels[title] = [("result's gradient", [layer.gradient for layer in layers], audit.loss_scale)]
    size = 4 + 3.5 * len(panels), 2 + 0.2 * min(len(layers), _LABELS)
    figure, (axes,) = _pyplot().subplots(1, len(panels), sharey=True, squeeze=False, figsize=size, layout="constrained")
    colours = iter(("C0", "C2", "C4", "C5"))
    for panel, (title, series) in zip(axes, panels.items()):
        for index, (label, found, scale) in enumerate(series):
            low, median, high = np.array([spread or [np.nan] * 3 for spread in found]).T * scale
            rows, colour = np.arange(len(layers)) + 0.25 * (index - (len(series) - 1) / 2), next(colours)
            weight = min(1.0, max(0.35, _LABELS / len(layers)))
            panel.hlines(rows, low, high, colour, linewidth=1.5 * weight, label=label)
            panel.plot(median, rows, ".", color=colour, markersize=5 * weight)
        panel.set_title(title)
        drawn = [Range(*np.multiply(spread, scale)) for _, found, scale in series for spread in found if spread]
        _shade(panel, audit.policy.half, drawn or [Range(1, 1, 1)])
    named = range(0, len(layers), math.ceil(len(layers) / _LABELS))
    axes[0].set_yticks(named, [_label(layers[i]) for i in named], fontsize=7, parse_math=False)
    axes[0].set_ylim(len(layers) - 0.4, -0.6)
    handles = {label: handle for panel in axes for handle, label in zip(*panel.get_legend_handles_labels())}
    figure.legend(
        handles.values(),
        handles.keys(),
        loc="outside lower center",
        ncols=len(handles),
        fontsize=8,
        title="magnitude in float32: 1st percentile, median and largest",
        title_fontsize=8,
    )
    return figure


def _shade(panel: Any, dtype: Any, spreads: Sequence[Range]) -> None:
    """Shades what the format cannot hold. float16's limits are always in view; wider ones only if values near them."""
    limits = jnp.finfo(dtype)
    least, normal, most = float(limits.smallest_subnormal), float(limits.tiny), float(limits.max)
    # A softmax's smallest entries would take up the whole axis, so it starts a little below the lowest median.
    left, right = min(s.median for s in spreads) / 100, max(s.high for s in spreads)
    left, right = (min(left, least) / 30, max(right, most) * 30) if dtype == F16 else (left / 30, right * 30)
    name = short_name(dtype)
    panel.set_xscale("log")
    panel.axvspan(1e-60, least, color="C3", alpha=0.15, linewidth=0, label=f"outside {name}")
    panel.axvspan(least, normal, color="C1", alpha=0.12, linewidth=0, label="subnormal")
    panel.axvspan(most, 1e60, color="C3", alpha=0.15, linewidth=0)
    panel.set_xlim(left, right)
    panel.grid(axis="x", alpha=0.25)


def _label(layer: Any) -> str:
    name = printable(layer.layer or str(layer.source or UNNAMED))
    return name if len(name) <= _NAME_LENGTH else f"{name[:16]}...{name[19 - _NAME_LENGTH :]}"


def _pyplot() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("mpjax's plots need matplotlib. Install it with: pip install 'mpjax[plot]'") from error
    return pyplot
