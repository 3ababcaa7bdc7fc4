"""What a step reports."""

import enum
from typing import Any, NamedTuple

import jax


class Reason(enum.IntEnum):
    """Why a step was skipped. The numbers are stable, so they are safe to log.

    Attributes:
        NONE: The step was applied.
        OVERFLOW: The loss was finite, a gradient was not, and the scale has been lowered. Routine under float16.
        NONFINITE_GRADIENT: The same, with no scale or none left to lower.
        NONFINITE_LOSS: The forward pass failed. The scale has no part in it, and stays as it is.
        NONFINITE_STATE: A mutable value, such as a running variance, became inf or NaN.
        HUGE_GRADIENT: The gradient was finite, but its square is not, which would ruin the optimizer's moments.
        NO_WEIGHT: `weight=` gave zero for the whole batch, or a negative or non-finite number for a part.
        CHECKPOINT_MISMATCH: The state's mark is not its policy's, and changed where the step could not raise, as
            inside a compiled program.
        NONFINITE_UPDATE: The gradients were finite, but the optimizer made inf or NaN of them.

    Example:
        >>> Reason(1).name
        'OVERFLOW'
    """

    NONE = 0
    OVERFLOW = 1
    NONFINITE_GRADIENT = 2
    NONFINITE_LOSS = 3
    NONFINITE_STATE = 4
    HUGE_GRADIENT = 5
    NO_WEIGHT = 6
    CHECKPOINT_MISMATCH = 7
    NONFINITE_UPDATE = 8


class StepInfo(NamedTuple):
    """The outcome of one step. The values stay on the device until they are read.

    Attributes:
        loss: The unscaled float32 loss. NaN after a skip that a lower scale cannot cure.
        aux: The loss function's auxiliary output, or `None`.
        skipped: Whether the update was dropped.
        reason: A `Reason`, as an int32.
        loss_scale: The scale that this step ran with; 1 if there is none.
        grad_norm: The global norm of the unscaled gradients that the optimizer reads, before any clipping.

    Example:
        >>> StepInfo._fields
        ('loss', 'aux', 'skipped', 'reason', 'loss_scale', 'grad_norm')
    """

    loss: jax.Array
    aux: Any
    skipped: jax.Array
    reason: jax.Array
    loss_scale: jax.Array
    grad_norm: jax.Array
