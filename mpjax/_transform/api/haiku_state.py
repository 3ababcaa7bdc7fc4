"""Carries what a function does to Haiku's state and random keys out of a trace, as `hk.remat` does."""

import sys
from collections.abc import Callable
from typing import Any


def _in_transform() -> bool:
    return "haiku" in sys.modules and bool(sys.modules["haiku._src.base"].inside_transform())


def initializing() -> bool:
    """Whether this call is part of a transformed function's `init`."""
    return _in_transform() and sys.modules["haiku"].running_init()


def watched(run: Callable[[], Any]) -> tuple[Any, Any]:
    """Returns `run()` and what it changed, and leaves Haiku's state as it was."""
    if not _in_transform():
        return run(), None
    stateful = sys.modules["haiku._src.stateful"]
    before = stateful.internal_state()
    with stateful.temporary_internal_state(before, share_python_state=True):
        return run(), stateful.difference(before, stateful.internal_state())


def update(changes: Any) -> None:
    """Makes the changes that `watched` reported."""
    if changes is not None:
        sys.modules["haiku._src.stateful"].update_internal_state(changes)
