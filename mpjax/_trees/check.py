"""Checks the dtype and placement of a model's arrays."""

import functools
import re
import warnings
from collections.abc import Sequence
from typing import Any

import jax

from mpjax._base.cast import to_cast
from mpjax._base.devices import Place, describe_sharding, parse_device, sharding_of
from mpjax._base.dtypes import parse_float, short_name
from mpjax._base.errors import CheckError, Offender, listing
from mpjax._base.flat import VOID_FIX, Flat, Where


def check_params(
    tree: Any, dtype: Any = "f32", device: Any = None, *, where: Where = None, on_error: str = "raise"
) -> None:
    """Checks that every floating leaf has `dtype` and, if `device` is given, that every array is there.

    Nothing is changed or copied. An optimizer state or a loss scale inside `tree` may be wider than `dtype`, as `to`
    leaves it.

    Args:
        tree: Any pytree: variables, a train state, an NNX or Equinox model, or a list of several.
        dtype: The exact dtype of the real floating leaves, or None to check placement alone.
        device: A platform (any of its devices will do), a device, a `Sharding` or `"pinned_host"`.
        where: Limits the check: a regex searched in each `/`-joined path, or a function of path and leaf.
        on_error: `"raise"` or `"warn"`.

    Raises:
        CheckError: With every offender in its `offenders`. A placement that cannot be known, as under `jit`, fails.

    Example:
        >>> import jax.numpy as jnp, mpjax
        >>> params = {"w": jnp.ones(2, jnp.bfloat16), "b": jnp.zeros(2)}
        >>> mpjax.check_params(params, "bf16", where="w")
        >>> mpjax.check_params(params)  # doctest: +IGNORE_EXCEPTION_DETAIL
        Traceback (most recent call last):
        CheckError: Wrong dtype (1 leaf):
          w: bfloat16, expected float32
        Fix: tree = mpjax.to(tree, 'f32')
    """
    action = str(on_error).strip().lower()
    if action not in ("raise", "warn"):
        raise ValueError(f"on_error must be 'raise' or 'warn', but got {on_error!r}.")
    wanted = None if dtype is None else parse_float(dtype, "check_params: dtype")
    place = None if device is None else parse_device(device)
    flat = Flat(tree)
    flat.require_pytree("check_params")
    selected = flat.select(where)

    limit = "" if where is None else f", where={where!r}" if isinstance(where, str | re.Pattern) else ", where=where"
    sections = []
    if wanted is not None:
        wrong = to_cast(flat, selected, wanted, flat.guarded(where, selected))
        offenders = [Offender(flat.paths[i], "dtype", flat.dtypes[i].name, wanted.name) for i in wrong]
        sections += [
            ("Wrong dtype", offenders, f"Fix: tree = mpjax.to(tree, {short_name(wanted)!r}{limit})"),
            ("Arrays without a dtype", flat.raw_bytes(selected, wanted.name), VOID_FIX),
        ]
    if place is not None:
        misplaced, unknown = _placement(flat, selected, place)
        target = repr(str(place)) if place.sharding is None else "device=device"
        sections += [
            ("Wrong placement", misplaced, f"Fix: tree = mpjax.to(tree, {target}{limit})"),
            ("Cannot know the placement", unknown, "Check concrete arrays, outside jit, grad and vmap."),
        ]
    message = "\n".join(listing(*section) for section in sections if section[1])
    if message and action == "warn":
        warnings.warn(message, stacklevel=2)
    elif message:
        raise CheckError(message, [offender for _, offenders, _ in sections for offender in offenders])


def _placement(flat: Flat, selected: Sequence[int], place: Place) -> tuple[list[Offender], list[Offender]]:
    """Returns the leaves that are elsewhere, and those that have no placement yet."""
    holds, expected = functools.cache(place.holds), str(place)
    misplaced, unknown = [], []
    for i in selected:
        leaf = flat.leaves[i]
        if (sharding := sharding_of(leaf)) is not None:
            if not holds(sharding, leaf.ndim):
                misplaced.append(Offender(flat.paths[i], "placement", describe_sharding(sharding), expected))
        elif isinstance(leaf, jax.core.Tracer):
            unknown.append(Offender(flat.paths[i], "placement", "a tracer", expected))
        elif isinstance(leaf, jax.ShapeDtypeStruct):
            unknown.append(Offender(flat.paths[i], "placement", "a ShapeDtypeStruct without devices", expected))
        else:
            misplaced.append(Offender(flat.paths[i], "placement", "a NumPy array on no device", expected))
    return misplaced, unknown
