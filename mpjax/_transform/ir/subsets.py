"""Functions of some of their arguments."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any


def pick(items: Sequence[Any], positions: Iterable[int]) -> tuple[Any, ...]:
    """The items at `positions`."""
    return tuple(items[i] for i in positions)


def put(items: Sequence[Any], positions: Iterable[int], values: Iterable[Any]) -> list[Any]:
    """`items` with `values` at `positions`."""
    replaced = dict(zip(positions, values, strict=True))
    return [replaced.get(i, item) for i, item in enumerate(items)]


def of_some(fun: Callable[..., Any], args: Sequence[Any], positions: Sequence[int]) -> Callable[..., Any]:
    """`fun` as a function of the arguments at `positions`, the others held at `args`."""
    return lambda *values: fun(*put(args, positions, values))
