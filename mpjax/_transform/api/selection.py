"""Reads `argnums`."""

import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np


def is_several(argnums: Any) -> bool:
    """Whether `argnums` is a sequence, so that the gradients are a tuple."""
    return isinstance(argnums, Sequence) or np.ndim(argnums) > 0


def select(caller: str, argnums: Any, count: int) -> list[tuple[int, Any]]:
    """For each of `argnums`, its index among `count` arguments, and the filter of an `nnx.DiffState` or None."""
    diff_state = getattr(sys.modules.get("flax.nnx"), "DiffState", ())
    selected = []
    for item in argnums if is_several(argnums) else [argnums]:
        number, variables = (item.argnum, item.filter) if isinstance(item, diff_state) else (item, None)
        try:
            index = operator.index(number)
        except TypeError:
            raise TypeError(
                f"{caller}: argnums takes whole numbers and nnx.DiffState, but got {argnums!r:.80}."
            ) from None
        if not -count <= index < count:
            raise TypeError(f"{caller}: argnums={argnums} needs more than the {count} positional arguments given.")
        selected.append((index % count, variables))
    return selected
