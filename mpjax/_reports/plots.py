"""Figures, drawn with matplotlib. It is imported only when one is asked for."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mpjax._base.dtypes import F16, short_name
from mpjax._reports.brevity import alike, foremost, merged_name
from mpjax._reports.document import printable
from mpjax._reports.spectrum import F16_MAX, Range
from mpjax._training.info import Reason, StepInfo

_ROWS = 60
_NAME_LENGTH = 68
# By how a layer fares: soundly, with underflow, with overflow, or as the place of the first fault.
_LABEL_COLOURS = ("black", "C1", "C3", "C3")
_NOTES = (((2, 3), "red", "overflow or fail"), ((1,), "orange", "underflow"))


def plot_loss_scale(infos: StepInfo | Iterable[StepInfo]) -> Any:
    """Draws the loss and the loss scale over a run, and marks each skipped step with its reason.

    Args:
        infos: The `info` of each step, or infos whose fields have axes of steps, as from one or more `jax.lax.scan`s.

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
    steps = [infos] if isinstance(infos, StepInfo) else list(infos) if isinstance(infos, Iterable) else []
    if not steps or not all(isinstance(info, StepInfo) for info in steps):
        raise TypeError(
            f"plot_loss_scale takes the StepInfo of each step, as train_step returns it, but got {infos!r:.80}."
        )
    arrays = [(info.loss, info.loss_scale, info.reason) for info in steps]
    return [np.concatenate([np.ravel(x) for x in field]) for field in zip(*map(_once, arrays))]


def _once(arrays: Sequence[Any]) -> Sequence[np.ndarray]:
    """Without the axes of `pmap`, along which every replica says the same. All other axes are steps."""
    devices = len(arrays[0].sharding.device_set) if isinstance(arrays[0], jax.Array) else jax.device_count()
    fields = np.stack(np.broadcast_arrays(*jax.device_get(arrays)))
    for axis in range(1, fields.ndim):
        first = fields.take([0], axis)
        if fields.shape[axis] <= devices and np.allclose(fields, first, rtol=0, atol=0, equal_nan=True):
            fields = first
    return [fields[0], fields[1], fields[2].astype(int)]


def plot_magnitudes(audit: Any) -> Any:
    """Draws the range of each product's operands, result and scaled gradient against that of the format."""
    if not audit.layers:
        raise ValueError(f"Audit.plot: {audit.function} has no matmuls or convolutions, so there is nothing to draw.")
    fault = audit.fault
    places = [x for x in audit.layers if fault and (x.layer, x.source) == (fault.layer, fault.source)]
    first = next((x for x in places if x.overflows), places[0] if places else None)

    def state(layer: Any) -> int:
        return 3 if layer is first else 2 if layer.overflows else 1 if layer in audit.underflows else 0

    # Every row has a label. In a large model, layers that differ only in their numbers and fare alike share one.
    groups = alike(audit.layers, lambda x: x.layer, lambda x: (x.source, state(x)), len(audit.layers) <= _ROWS)
    rows = foremost(groups, _ROWS, lambda group: (state(group[0]), len(group)), False)
    panels: dict[str, list[Any]] = {
        "values": [
            ("left operand", lambda layer: layer.operands[0], 1),
            ("right operand", lambda layer: layer.operands[1], 1),
            ("result", lambda layer: layer.result, 1),
        ]
    }
    if audit.gradients:
        title = "gradients" + (f" times the loss scale, {audit.loss_scale:,.10g}" if audit.loss_scale != 1 else "")
        panels[title] = [("result's gradient", lambda layer: layer.gradient, audit.loss_scale)]
    size = 4.5 + 3.5 * len(panels), 2 + 0.2 * len(rows)
    figure, (axes,) = _pyplot().subplots(1, len(panels), sharey=True, squeeze=False, figsize=size, layout="constrained")
    colours = iter(("C0", "C2", "C4", "C5"))
    for panel, (title, series) in zip(axes, panels.items()):
        drawn = []
        for index, (label, read, scale) in enumerate(series):
            spreads = np.array([_envelope(map(read, row)) for row in rows]) * scale
            heights, colour = np.arange(len(rows)) + 0.25 * (index - (len(series) - 1) / 2), next(colours)
            panel.hlines(heights, spreads[:, 0], spreads[:, 2], colour, linewidth=1.5, label=label)
            panel.plot(spreads[:, 1], heights, ".", color=colour, markersize=5)
            drawn += [Range(*spread) for spread in spreads if np.isfinite(spread).all()]
        # A result may leave its kernel in float32, and an operand's gradient may not, so the bars do not tell all.
        peaks = np.array([max(x.values_peak if panel is axes[0] else x.gradient_peak for x in row) for row in rows])
        if (over := np.flatnonzero(peaks > F16_MAX)).size:
            panel.plot(peaks[over], over, "x", color="C3", markersize=5, label="too large, and held in f16")
            drawn.append(Range(*[peaks.max()] * 3))
        panel.set_title(title)
        _shade(panel, audit.policy.half, drawn or [Range(1, 1, 1)])
    axes[0].set_yticks(range(len(rows)), list(map(_label, rows)), fontsize=7, parse_math=False)
    axes[0].set_ylim(len(rows) - 0.4, -0.6)
    for height, (row, label) in enumerate(zip(rows, axes[0].get_yticklabels())):
        label.set(color=_LABEL_COLOURS[state(row[0])], fontweight="bold" if row[0] is first else "normal")
        if row[0] is first:
            name = f"first {'overflow' if fault.magnitude else fault.value}"
            panel = axes[-1] if fault.backward else axes[0]
            panel.axhspan(height - 0.5, height + 0.5, facecolor="none", edgecolor="C3", linewidth=1.2, label=name)
    notes = [f"{name} labels {what}" for i, name, what in _NOTES if any(state(row[0]) in i for row in rows)]
    if hidden := len(audit.layers) - sum(map(len, rows)):
        notes.append(f"{hidden} more products are not drawn")
    figure.suptitle("; ".join(notes), fontsize=8)
    handles = {label: handle for panel in axes for handle, label in zip(*panel.get_legend_handles_labels())}
    figure.legend(
        handles.values(),
        handles.keys(),
        loc="outside lower center",
        ncols=4,
        fontsize=8,
        title="magnitude in float32: 1st percentile, median and largest",
        title_fontsize=8,
    )
    return figure


def _envelope(spreads: Iterable[Range | None]) -> Range:
    lows, medians, highs = np.array(list(filter(None, spreads)) or [Range(np.nan, np.nan, np.nan)]).T
    return Range(lows.min(), np.median(medians), highs.max())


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


def _label(layers: Sequence[Any]) -> str:
    name = printable(merged_name(layer.layer for layer in layers))
    return name if len(name) <= _NAME_LENGTH else f"...{name[3 - _NAME_LENGTH :]}"


def plot_memory(tradeoffs: Sequence[tuple[int, float]], chosen: tuple[int, float], budget: int | None) -> Any:
    """Draws a step's peaks against the share of arithmetic that each adds."""
    power = min(int(math.log(max(tradeoffs[0][0], 1), 1024)), 3)
    unit, (peaks, shares) = 1024**power, np.array(tradeoffs).T
    figure, axes = _pyplot().subplots(figsize=(6, 4), layout="constrained")
    axes.plot(100 * shares, peaks / unit, ".-", label="what a budget can reach")
    axes.plot(100 * chosen[1], chosen[0] / unit, "o", label="this step")
    if budget:
        axes.axhline(budget / unit, color="C3", linestyle="--", label="budget")
    axes.set(xlabel="added arithmetic (%)", ylabel=f"peak on each device ({('B', 'KiB', 'MiB', 'GiB')[power]})")
    axes.set_ylim(bottom=0)
    axes.legend()
    return figure


def _pyplot() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("mpjax's plots need matplotlib. Install it with: pip install 'mpjax[plot]'") from error
    return pyplot
