"""The error that lists offending leaves by path, and the check of a flag."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_LISTED = 8


class Offender(NamedTuple):
    """One thing that is wrong with one leaf.

    Attributes:
        path: The leaf's `/`-joined path.
        kind: `"dtype"`, `"placement"` or `"size"`.
        found: What the leaf has.
        expected: What it should have.
    """

    path: str
    kind: str
    found: str
    expected: str


class CheckError(ValueError):
    """A tree failed a check. The message lists the first few offenders.

    Attributes:
        offenders: All of them, as named tuples of `path`, `kind`, `found` and `expected`.

    Example:
        >>> import jax.numpy as jnp, mpjax
        >>> try:
        ...     mpjax.check_params({"w": jnp.ones(2, jnp.bfloat16)})
        ... except mpjax.CheckError as error:
        ...     error.offenders
        (Offender(path='w', kind='dtype', found='bfloat16', expected='float32'),)
    """

    def __init__(self, message: str, offenders: Sequence[Offender] = ()) -> None:
        super().__init__(message)
        self.offenders = tuple(offenders)


def listing(title: str, offenders: Sequence[Offender], fix: str) -> str:
    """Returns a paragraph of an error message: the title, the first few offenders, and the fix."""
    lines = [f"  {o.path or '(the root)'}: {o.found}, expected {o.expected}" for o in offenders[:_LISTED]]
    if len(offenders) > _LISTED:
        lines.append(f"  ... and {len(offenders) - _LISTED} more (all are in CheckError.offenders)")
    return "\n".join([f"{title} ({len(offenders)} {'leaf' if len(offenders) == 1 else 'leaves'}):", *lines, fix])


def refuse(title: str, offenders: Sequence[Offender], fix: str) -> None:
    """Raises a `CheckError` if there are offenders."""
    if offenders:
        raise CheckError(listing(title, offenders, fix), offenders)


def as_flag(caller: str, name: str, value: Any) -> bool:
    """An option that is on or off. Text is refused, since `"no"` would count as true."""
    if not (isinstance(value, int | np.bool_ | np.integer) and value in (0, 1)):
        raise TypeError(f"{caller}: {name} must be True or False, but got {value!r:.80}.")
    return bool(value)
