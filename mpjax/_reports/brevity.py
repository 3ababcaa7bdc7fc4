"""Keeps the report of a model with hundreds of layers short."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any

from mpjax._reports.document import Paragraph

UNNAMED = "(unnamed)"
_NUMBER = re.compile(r"(\d+)")


def alike[T](items: Iterable[T], name: Callable[[T], str], rest: Callable[[T], Hashable], full: bool) -> list[list[T]]:
    """Groups the items whose names differ only in numbers and whose `rest` is equal; with `full`, none."""
    groups = defaultdict(list)
    for index, item in enumerate(items):
        groups[index if full else (tuple(_NUMBER.split(name(item))[::2]), rest(item))].append(item)
    return list(groups.values())


def merged_name(names: Iterable[str]) -> str:
    """One name for several that differ only in numbers.

    Example:
        >>> merged_name(["h_0/fc1", "h_1/fc1", "h_2/fc1", "h_7/fc1"])
        'h_{0-2,7}/fc1'
    """
    pieces = [set(options) for options in zip(*map(_NUMBER.split, names))]
    return "".join(options.pop() if len(options) == 1 else _ranges(options) for options in pieces) or UNNAMED


def _ranges(numbers: Iterable[str]) -> str:
    runs: list[list[int]] = []
    for number in sorted(set(map(int, numbers))):
        if runs and runs[-1][-1] == number - 1:
            runs[-1][1:] = [number]
        else:
            runs.append([number])
    parts = ["-".join(map(str, run)) for run in runs]
    return "{" + ",".join(parts if len(parts) <= 4 else [*parts[:2], "...", parts[-1]]) + "}"


def keep_patterns(layers: Iterable[str], names: Collection[str]) -> Iterator[str]:
    """A few plain regexes that match `layers`, and no other of `names`.

    Example:
        >>> names = ["head", "fc", "fc2", "h_0/w", "h_1/w", "h_2/w", "h_10/w"]
        >>> list(keep_patterns(["head", "fc", "h_0/w", "h_1/w", "h_10/w"], names))
        ['head', '^fc$', '^h_(0|1|10)/w$']
    """
    # Of the names that differ only in numbers, those that differ only in the first share a pattern.
    for group in alike(layers, str, lambda layer: tuple(_NUMBER.split(layer)[3:]), False):
        if len(group) > 2:
            before, _, after = _NUMBER.split(group[0], maxsplit=1)
            numbers = "|".join(_NUMBER.split(layer)[1] for layer in group)
            yield f"^{re.escape(before)}({numbers}){re.escape(after)}$"
            continue
        for layer in group:
            is_plain = re.fullmatch(r"[\w/.,:> -]+", layer) and list(filter(re.compile(layer).search, names)) == [layer]
            yield layer if is_plain else f"^{re.escape(layer)}$"


def foremost[T](items: Sequence[T], limit: int, rank: Callable[[T], Any], full: bool) -> list[T]:
    """The `limit` items of the highest rank, in their own order; with `full`, all."""
    chosen = sorted(range(len(items)), key=lambda i: rank(items[i]), reverse=True)[: None if full else limit]
    return [items[i] for i in sorted(chosen)]


def left_out(count: int, what: str) -> list[Paragraph]:
    """The line under a table that lacks `count` rows."""
    return [Paragraph(f"... and {count} {what}. text(full=True) and html(full=True) show all.")] if count else []


def quantity(value: float, unit: str = "", base: int = 1000) -> str:
    """A number with a prefix.

    Example:
        >>> quantity(2.5e9), quantity(3 * 2**20, "B", 1024)
        ('2.50 G', '3.00 MiB')
    """
    power = next(power for power in range(7) if value < 999.5 * base**power or power == 6)
    prefix = " kMGTPE"[power].strip() if base == 1000 or not power else " KMGTPE"[power] + "i"
    digits = f"{value / base**power:#.3g}".rstrip(".") if power else f"{value:.0f}"
    return f"{digits} {prefix}{unit}".rstrip()


def percent(share: float) -> str:
    """A share, never rounded to all or nothing."""
    return "<0.1%" if 0 < share < 0.001 else ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"
