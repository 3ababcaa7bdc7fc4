"""`explain` for a train step: its peak memory on one device, and what a smaller budget would cost."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax

from mpjax._base.internals import transforms
from mpjax._reports.brevity import percent
from mpjax._reports.document import Block, Paragraph, Report, Row, Table
from mpjax._reports.plots import plot_memory
from mpjax._training.compiled import Step
from mpjax._transform.ir.flatten import flatten
from mpjax._transform.storage.budget import Search, recording
from mpjax._transform.storage.footprint import busiest, footprint, outside_results
from mpjax._transform.storage.sizes import size_text


@dataclasses.dataclass(frozen=True, repr=False)
class StepExplanation(Report):
    """What `explain` returns for a train step. All sizes are bytes on one device, at the moment of the peak.

    Attributes:
        peak_bytes: The most that the step holds at once. It is foreseen from shapes, and errs on the high side.
        weights_bytes: The trained weights.
        optimizer_bytes: The optimizer's state.
        gradient_bytes: The gradients that are ready by then, and their sum over micro-batches.
        saved_bytes: What the forward pass keeps for the backward pass.
        transient_bytes: The operands and results of the kernels that run then.
        other_bytes: The batch, the rest of the state, and without `donate` the new state.
        budget_bytes: The limit, if there is one.
        added_flops: The FLOPs of the matmuls and convolutions that are repeated to meet it.
        flops: Those of the step without that.
    """

    peak_bytes: int
    weights_bytes: int
    optimizer_bytes: int
    gradient_bytes: int
    saved_bytes: int
    transient_bytes: int
    other_bytes: int
    budget_bytes: int | None
    added_flops: int
    flops: int
    search: dataclasses.InitVar[Search]

    def __post_init__(self, search: Search) -> None:
        object.__setattr__(self, "_search", search)

    def tradeoffs(self) -> list[tuple[int, float]]:
        """Peaks that a budget can reach, each with the arithmetic that it adds as a share of the step's."""
        search: Search = vars(self)["_search"]
        return [(fit.peak, fit.flops / max(search.flops, 1)) for fit in search.curve()]

    def plot(self) -> Any:
        """Draws memory against added arithmetic, with the budget marked. Returns the matplotlib figure."""
        return plot_memory(
            self.tradeoffs(), (self.peak_bytes, self.added_flops / max(self.flops, 1)), self.budget_bytes
        )

    def _blocks(self, full: bool) -> Iterator[Block]:
        limit = f", of a budget of {size_text(self.budget_bytes)}" if self.budget_bytes else ""
        yield Paragraph(
            f"The step's peak is at most about {size_text(self.peak_bytes)} on each device{limit}.", "title"
        )
        if self.added_flops:
            yield Paragraph(f"To fit, it does {percent(self.added_flops / self.flops)} more arithmetic.", "note")
        parts = {
            "weights": self.weights_bytes,
            "optimizer state": self.optimizer_bytes,
            "gradients": self.gradient_bytes,
            "saved values": self.saved_bytes,
            "largest transient": self.transient_bytes,
            "batch, other state and undonated results": self.other_bytes,
        }
        rows = [Row((name, size_text(n), percent(n / max(self.peak_bytes, 1)))) for name, n in parts.items()]
        yield Table("At the peak", ("part", ">size", ">share"), rows)


def explain_step(step: Step) -> Callable[..., StepExplanation]:
    """A function of the step's arguments, for which `jax.ShapeDtypeStruct`s may stand."""

    def explained(*args: Any, **kwargs: Any) -> StepExplanation:
        call = step.prepare(*args, **kwargs)

        def trace(*args: Any, **kwargs: Any) -> Any:
            named = {name: value for name, value in kwargs.items() if name not in call.static}
            # A new function each time, since `jit` would not trace again what it has seen.
            return jax.make_jaxpr(lambda args, named: call.jitted.__wrapped__(*args, **named, **call.static))(
                args, named
            )

        with recording() as searches:
            whole = call.through(trace)
        search = next(search for search in reversed(searches) if search.budget.resident is not None)
        fit, budget = search.chosen, search.budget
        parts = dict(fit.parts)
        resident = fit.peak - sum(parts[kind] for kind in ("gradients", "saved values", "transient"))
        if (update := resident + _update_bytes(whole, search)) > fit.peak:  # as for an optimizer with large products
            gradients = min(parts["weights"], update - resident)
            parts |= {"gradients": gradients, "saved values": 0, "transient": update - resident - gradients}
        return StepExplanation(
            peak_bytes=sum(parts.values()),
            weights_bytes=parts["weights"],
            optimizer_bytes=parts["optimizer state"],
            gradient_bytes=parts["gradients"] + parts.get("summed gradients", 0),
            saved_bytes=parts["saved values"],
            transient_bytes=parts["transient"],
            other_bytes=parts["other arguments"] + parts["new state"],
            budget_bytes=budget.limit,
            added_flops=int(fit.flops) * step.options.parts,
            flops=int(search.flops) * step.options.parts,
            search=search,
        )

    return explained


def _update_bytes(whole: Any, search: Search) -> int:
    """The most that is in use after the last product of the gradient, besides the old and the new state."""
    graph = flatten(whole)
    buffers, results, times = footprint(graph, search.budget.shares, fuses_all=True)
    start = max((time for time, step in zip(times, graph.steps) if "transpose" in transforms(step)), default=math.inf)
    returned = set(results)
    late = [buffer for buffer in buffers if buffer.last > start and buffer not in returned]
    return busiest(outside_results(late, [(nbytes, 2**61) for nbytes in search.budget.results]))[0]
