"""The options that the linen and NNX steps share, checked when the step is built."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

from mpjax._base.errors import as_flag
from mpjax._training.axes import Axes
from mpjax._transform.storage.budget import Budget, as_budget


@dataclasses.dataclass(frozen=True)
class Options:
    """How a step splits its batch and joins the results.

    Attributes:
        parts: The number of micro-batches.
        weight: What a part counts for; `None` for equal parts.
        axes: The named axes that the batch is spread over.
        separate: The named axes that hold separate models; `None` for all that there are.
        donate: Whether the new state overwrites the old.
        memory: The budget for each device.
    """

    parts: int
    weight: Callable[[Any], Any] | None
    axes: Axes
    separate: Axes | None
    donate: bool = False
    memory: Budget = dataclasses.field(default_factory=lambda: Budget("train_step"))


def step_options(
    loss_fn: Any, accumulate: Any, weight: Any, axis_name: Any, separate: Any, donate: bool = False, memory: Any = None
) -> Options:
    """Checks the arguments of `train_step`."""
    if not callable(loss_fn):
        raise TypeError(f"train_step: loss_fn must be a function, but got {type(loss_fn).__name__}.")
    if isinstance(accumulate, bool) or not isinstance(accumulate, numbers.Integral) or int(accumulate) < 1:
        raise ValueError(f"train_step: accumulate must be a whole number of parts, 1 or more, but got {accumulate!r}.")
    choices = (
        "Pass weight='equal' if every row counts the same, or a function that counts a part's real rows or tokens, "
        "such as weight=lambda part: part['mask'].sum()."
    )
    if weight is None and int(accumulate) > 1:
        raise ValueError(
            f"train_step: accumulate={accumulate} needs weight=, because a mean of masked means is not the batch's "
            f"mean. {choices}"
        )
    if not (weight is None or callable(weight) or (isinstance(weight, str) and weight.strip().lower() == "equal")):
        raise ValueError(f"train_step: weight={weight!r:.80} is not understood. {choices}")
    axes, apart = _as_axes(axis_name), _as_axes(separate)
    if both := [axis for axis in axes if axis in apart]:
        raise ValueError(f"train_step: {both[0]!r} is in both axis_name and separate. Name it in one.")
    all_apart = axis_name is not None and not axes and not apart
    return Options(
        int(accumulate),
        weight if callable(weight) else None,
        axes,
        None if all_apart else apart,
        as_flag("train_step", "donate", donate),
        as_budget("train_step", memory),
    )


def _as_axes(names: Any) -> Axes:
    return () if names is None else tuple(names) if isinstance(names, tuple | list) else (names,)


def unpack(output: Any, length: int, form: str) -> Any:
    """Checks that a piece of the loss function's result is a tuple of `length`, as `form` describes."""
    if not isinstance(output, tuple | list) or len(output) != length:
        sequence = isinstance(output, tuple | list)
        found = (
            f"{len(output)} values" if sequence else "one array" if hasattr(output, "shape") else type(output).__name__
        )
        raise TypeError(f"train_step: loss_fn must return {form}, but gave {found} where {length} values belong.")
    return output
