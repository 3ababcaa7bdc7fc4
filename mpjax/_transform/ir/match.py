"""Matches small patterns of steps, in whichever order the operands of a sum or a product are written."""

from collections.abc import Iterator, Sequence
from typing import Any

from mpjax._transform.ir.graph import Atom, Graph

# A name, which stands for any value and for the same one wherever it recurs; or `(primitive, *operands)`.
Pattern = str | tuple[Any, ...]

_COMMUTATIVE = frozenset({"add", "and", "eq", "max", "min", "mul", "ne", "or"})


class Mismatch(Exception):
    """The program is nearly a rule's pattern. The message says what differs, for reports."""


def matches(graph: Graph, atom: Atom, pattern: Pattern) -> Iterator[dict[str, Atom]]:
    """Each way in which `atom` is computed as `pattern`, such as `("add", ("mul", "x", "scale"), "bias")`."""
    return _match_all(graph, [(atom, pattern)], {})


def _match_all(
    graph: Graph, pairs: Sequence[tuple[Atom, Pattern]], names: dict[str, Atom]
) -> Iterator[dict[str, Atom]]:
    if not pairs:
        yield names
        return
    (atom, pattern), *rest = pairs
    if isinstance(pattern, str):
        if names.get(pattern, atom) is atom:
            yield from _match_all(graph, rest, names | {pattern: atom})
    elif step := graph.producer(atom, pattern[0]):
        for operands in (step.invars, step.invars[::-1])[: 1 + (pattern[0] in _COMMUTATIVE)]:
            yield from _match_all(graph, [*zip(operands, pattern[1:], strict=True), *rest], names)
