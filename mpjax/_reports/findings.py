"""What an audit finds, as plain data and as paragraphs and tables."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from mpjax._base.dtypes import F16, short_name
from mpjax._base.policy import Policy
from mpjax._reports import plots
from mpjax._reports.brevity import alike, foremost, left_out, merged_name, percent, quantity
from mpjax._reports.document import Block, Paragraph, Report, Row, Table
from mpjax._reports.mend import Suggestion
from mpjax._reports.outline import Product
from mpjax._reports.ranges import UNDERFLOW
from mpjax._reports.source import Source
from mpjax._reports.spectrum import F16_MAX, Range
from mpjax._reports.trials import Cost, Difference
from mpjax._transform.pipeline import SWITCHES

_ROWS = 10


@dataclasses.dataclass(frozen=True)
class Fault:
    """The first place where an inf or a NaN arises.

    Attributes:
        operation: A product, a fused kernel, the name of a JAX primitive, or `"argument"`.
        layer: The layer, name scope or argument path.
        source: The line that wrote the operation.
        value: `"inf"` or `"NaN"`.
        backward: Whether it arises in the backward pass.
        iteration: Inside loops, how many of the operation's runs precede this one in the forward pass.
        in_float32: Whether the function fails in float32 too.
        magnitude: If a product overflows, the largest value that it would have to hold in float16.
    """

    operation: str
    layer: str
    source: Source | None
    value: str
    backward: bool = False
    iteration: int | None = None
    in_float32: bool = False
    magnitude: float | None = None

    def __str__(self) -> str:
        if self.operation == "argument":
            return f"An input already holds {self.value}: {self.layer}."
        parts = [
            f"The first {'overflow' if self.magnitude else self.value} is in the",
            f"{'backward' if self.backward else 'forward'} pass: {self.operation}",
            self.layer and f"of {self.layer}",
            self.source and f"at {self.source}",
            self.iteration is not None and f"in iteration {self.iteration} of its loop",
        ]
        size = f" Its values reach {self.magnitude:.3g}, and float16 ends at {F16_MAX:.0f}." if self.magnitude else ""
        return " ".join(part for part in parts if part) + "." + size


@dataclasses.dataclass(frozen=True)
class Layer:
    """The magnitudes at one product, as float32 computes them. A range is None if every entry is zero.

    Attributes:
        layer: Its name, as `explain` gives it.
        source: The line that wrote it.
        dtype: The type of its operands under the policy.
        operands: The range of each operand.
        result: The range of the result.
        gradient: The range of the result's gradient, without the loss scale.
        values_lost: The relative error that underflow in float16 puts on the operands or the result.
        gradient_lost: The same for their gradients, under the loss scale.
        values_peak: The largest magnitude that it holds in float16 in the forward pass; 0 if it holds none.
        gradient_peak: The same in the backward pass, under the loss scale.
    """

    layer: str
    source: Source | None
    dtype: str
    operands: tuple[Range | None, Range | None]
    result: Range | None
    gradient: Range | None
    values_lost: float
    gradient_lost: float
    values_peak: float
    gradient_peak: float

    @property
    def overflows(self) -> bool:
        """Whether float16 cannot hold its values or its scaled gradients."""
        return max(self.values_peak, self.gradient_peak) > F16_MAX


@dataclasses.dataclass(frozen=True, repr=False)
class Audit(Report):
    """What `audit` returns. It prints as a table, in a terminal and in a notebook.

    Attributes:
        function: The function's name.
        policy: The policy.
        loss_scale: The scale of the run; 1 if none was given.
        tolerance: The largest relative error that counts as sound.
        ok: Whether nothing overflows or underflows, both errors are within the tolerance, and no rule is blamed.
        output_error: The relative error of the loss, or of all outputs if there is no loss.
        gradient_error: The relative error of the whole gradient; None if there is no loss.
        outputs: The `path`, float32 `norm` and relative `error` of each floating output.
        gradients: The same for each leaf of the gradient.
        fault: The first overflow, inf or NaN, if there is one.
        underflows: The layers whose values or gradients lose more than 1% below float16's range.
        layers: The magnitudes at every product.
        scale_window: Under float16, the least and greatest loss scale that suit this batch, if any does.
        suggestions: Settings that were run and found sound, the nearest first. Empty if `ok`, or if none helps.
        blamed: The rules behind most of the error: rewrites that do harm, or rules that the policy turns off.
        exposed: The products that a rule which the policy turns off would leave in float32.
        device: The kind of device that ran the call.
        cost: The measured `seconds` and compiled `peak_bytes` of a call under the policy; None if float32 fails.
        cost_f32: The same without mpjax.
    """

    function: str
    policy: Policy
    loss_scale: float
    tolerance: float
    ok: bool
    output_error: float
    gradient_error: float | None
    outputs: tuple[Difference, ...]
    gradients: tuple[Difference, ...]
    fault: Fault | None
    underflows: tuple[Layer, ...]
    layers: tuple[Layer, ...]
    scale_window: tuple[float, float] | None
    suggestions: tuple[Suggestion, ...]
    blamed: tuple[str, ...]
    exposed: tuple[Product, ...]
    device: str
    cost: Cost | None
    cost_f32: Cost | None

    @property
    def suggestion(self) -> Suggestion | None:
        """The first of `suggestions`, with its `policy` and `loss_scale`."""
        return self.suggestions[0] if self.suggestions else None

    def plot(self) -> Any:
        """Draws each layer's magnitudes against the format's range, and returns the matplotlib figure."""
        return plots.plot_magnitudes(self)

    def _blocks(self, full: bool) -> Iterator[Block]:
        scaled = self.gradients and (self.policy.half == F16 or self.loss_scale != 1)
        scale = f", loss scale {_power(self.loss_scale)}" if scaled else ""
        yield Paragraph(f"{self.function} under {self.policy!r}{scale}, beside float32", "title")
        yield from self._verdict()
        if self.fault and self.fault.in_float32:
            yield Paragraph("No policy or loss scale can mend that: correct the function or its inputs.", "note")
            return
        yield from self._measures()
        yield from self._advice()
        yield from self._exposed(full)
        yield from self._overflows(full)
        yield from self._underflows(full)
        yield from self._differences("Outputs", self.outputs, full)
        yield from self._differences("Gradients", self.gradients, full)

    def _verdict(self) -> Iterator[Block]:
        if self.ok:
            yield Paragraph("Sound: nothing overflows or underflows, and the error is within the tolerance.", "good")
        if self.fault:
            yield Paragraph(("The function fails in float32 too. " * self.fault.in_float32) + str(self.fault), "bad")
            if self.fault.source and self.fault.source.code:
                yield Paragraph(self.fault.source.code, "code")
        for what, count in (
            ("Values", sum(layer.values_lost > UNDERFLOW for layer in self.underflows)),
            ("Gradients", sum(layer.gradient_lost > UNDERFLOW for layer in self.underflows)),
        ):
            if count:
                yield Paragraph(f"{what} underflow in {count} of {len(self.layers)} products.", "bad")
        for rule in self.blamed:
            if self.policy.disables(rule):
                yield Paragraph(f"Most of the error comes from turning off the rule {rule!r}.", "bad")
            else:
                yield Paragraph(f"Most of the error comes from the rewrite {rule!r}: {SWITCHES[rule]}.", "bad")

    def _measures(self) -> Iterator[Block]:
        worst = max(self.output_error, self.gradient_error or 0.0)
        errors = (
            f"outputs {_error(self.output_error)}; no gradient was taken"
            if self.gradient_error is None
            else f"loss {_error(self.output_error)}, gradient {_error(self.gradient_error)}"
        )
        tone = "bad" if worst > self.tolerance else ""
        yield Paragraph(f"Relative error (tolerance {self.tolerance:g}): {errors}.", tone)
        if self.scale_window:
            low, high = map(_power, self.scale_window)
            yield Paragraph(f"By float32's gradients, loss scales from {low} to {high} suit this batch.")
        if self.cost and self.cost_f32:
            (time, size), (plain_time, plain_size) = self.cost, self.cost_f32
            text = f"{time * 1e3:,.2f} ms, beside {plain_time * 1e3:,.2f} ms in float32 ({time / plain_time:.2f}x)."
            if size and plain_size:
                mixed, plain = (quantity(n, "B", 1024) for n in (size, plain_size))
                text += f" Compiled memory: {mixed}, beside {plain} ({size / plain_size:.2f}x)."
            yield Paragraph(f"Measured on {self.device}: {text}")

    def _advice(self) -> Iterator[Block]:
        if not self.ok and not self.suggestions:
            yield Paragraph("No keep=, loss scale or other half format that was tried mends this.", "note")
        for index, (policy, scale, error, share) in enumerate(self.suggestions):
            yield Paragraph(
                f"{'Or this' if index else 'Suggestion'}, which was run and found sound, with an error of "
                f"{_error(error)} and {percent(share)} of FLOPs in low precision:",
                "good",
            )
            scaling = f", loss_scale=mpjax.LossScale({_power(scale)})" if scale else ""
            yield Paragraph(f"policy=mpjax.{policy!r}{scaling}", "code")

    def _exposed(self, full: bool) -> Iterator[Block]:
        groups = alike(self.exposed, lambda p: p.layer, lambda p: (p.source, p.rule), full)
        shown = foremost(groups, _ROWS, len, full)
        rows = [Row((merged_name(p.layer for p in g), str(g[0].source or ""), g[0].rule, g[0].reason)) for g in shown]
        if rows:
            yield Table("Rounded only because a rule is off", ("layer", "source", "rule", "the product"), rows)
            yield from left_out(len(self.exposed) - sum(map(len, shown)), "more products")

    def _overflows(self, full: bool) -> Iterator[Block]:
        layers = [layer for layer in self.layers if layer.overflows]
        groups = alike(layers, lambda x: x.layer, lambda x: (x.source, x.values_peak > F16_MAX), full)
        shown = foremost(groups, _ROWS, lambda g: (g[0].values_peak > F16_MAX, max(x.gradient_peak for x in g)), full)
        rows = []
        for group in shown:
            peaks = max(x.values_peak for x in group), max(x.gradient_peak for x in group)
            sizes = (f"{peak:.3g}" if peak > F16_MAX else "fits" for peak in peaks)
            rows.append(Row((merged_name(x.layer for x in group), str(group[0].source or ""), *sizes)))
        if len(layers) > 1:  # the fault names a single one
            headings = "layer", "source", ">largest value", ">largest scaled gradient"
            yield Table(f"Beyond float16's {F16_MAX:.0f}, by float32's magnitudes", headings, rows)
            yield from left_out(len(layers) - sum(map(len, shown)), "more products")

    def _underflows(self, full: bool) -> Iterator[Block]:
        groups = alike(self.underflows, lambda layer: layer.layer, lambda layer: layer.source, full)
        shown = foremost(groups, _ROWS, lambda g: max(max(x.values_lost, x.gradient_lost) for x in g), full)
        rows = []
        for group in shown:
            worst = max(group, key=lambda layer: layer.gradient_lost)
            cells = (
                merged_name(layer.layer for layer in group),
                str(worst.source or ""),
                f"{worst.gradient.median * self.loss_scale:.0e}" if worst.gradient else "",
                percent(worst.gradient_lost),
                percent(max(layer.values_lost for layer in group)),
            )
            rows.append(Row(cells))
        if rows:
            headings = "layer", "source", ">median gradient", ">gradient lost", ">values lost"
            yield Table(f"Underflow in {short_name(self.policy.half)}", headings, rows)
            yield from left_out(len(self.underflows) - sum(map(len, shown)), "more products")

    def _differences(self, title: str, leaves: tuple[Difference, ...], full: bool) -> Iterator[Block]:
        total, is_gradient = math.hypot(*(leaf.norm for leaf in leaves)), leaves is self.gradients
        spoilt = [leaf for leaf in leaves if not math.isfinite(leaf.error)]
        if len(spoilt) > 2 and not full:  # an inf spreads to nearly all of them, so their names say little
            yield Paragraph(f"{title}: {len(spoilt)} of {len(leaves)} leaves are not finite.", "note")
            leaves = tuple(leaf for leaf in leaves if math.isfinite(leaf.error))

        def is_noise(leaf: Difference) -> bool:  # such as the gradient of a bias that a norm or a softmax cancels
            cancels = is_gradient and not self.underflows
            return cancels and leaf.norm < 1e-5 * total and 1 < leaf.error < math.inf

        groups = alike(leaves, lambda leaf: leaf.path, is_noise, full)
        ranked = sorted(
            ((max(group, key=lambda leaf: leaf.error), group) for group in groups),
            key=lambda pair: (is_noise(pair[0]), -pair[0].error),
        )[: None if full else _ROWS]
        rows = []
        for worst, group in ranked:
            error = _error(worst.error) + " of a negligible norm" * is_noise(worst)
            cells = merged_name(leaf.path for leaf in group), f"{worst.norm:.2e}", error
            rows.append(Row(cells, "note" if worst.error > self.tolerance and not is_noise(worst) else ""))
        if len(leaves) > 1:
            yield Table(f"{title}, the worst first", ("leaf", ">float32 norm", ">relative error"), rows)
            yield from left_out(len(leaves) - sum(len(group) for _, group in ranked), "more leaves")


def _error(error: float) -> str:
    return f"{error:.2g}" if math.isfinite(error) else "not finite"


def _power(scale: float) -> str:
    exponent = math.log2(scale)
    return f"2**{exponent:.0f}" if exponent.is_integer() and exponent else f"{scale:g}"
