"""The named axes that a step runs under.

Under `shard_map` JAX tracks the axes along which a value varies, and sums the gradient of a replicated value on its
own. Under `pmap` and `check_vma=False` it does neither. Marking the weights as varying makes all three alike.
"""

from collections.abc import Hashable, Iterable
from typing import Any

import jax
from jax import lax

from mpjax._base.internals import varying_axes

Axes = tuple[Hashable, ...]


def tracked(axes: Axes) -> Axes:
    """Those of `axes` for which JAX tracks variation."""
    try:
        return tuple(axis for axis in axes if axis in varying_axes(lax.axis_index(axis)))
    except NameError as error:
        raise ValueError(
            f"train_step: axis_name={axes!r} is not bound here. Call the step inside jax.shard_map or jax.pmap over "
            "that axis. With NamedSharding and plain jit, leave axis_name out."
        ) from error


def separate_axes(axes: Axes, asked: Axes | None) -> Axes:
    """The axes around a step that hold separate models: those `asked` for, or all if that is None.

    Raises for any other axis outside `axes` along which JAX cannot tell whether replicas would drift apart.
    """
    mesh = jax.sharding.get_abstract_mesh()
    others = tuple(axis for axis in mesh.manual_axes if axis not in axes and mesh.shape[axis] > 1)
    if asked is None:
        return others
    if unnamed := tuple(axis for axis in others if axis not in asked and not tracked((axis,))):
        # A pmap with no axis_name has a private one.
        names = tuple("data" if str(axis).startswith("_internal") else axis for axis in unnamed)
        raise ValueError(
            "train_step: the step runs under pmap or shard_map(check_vma=False), where each device would train a "
            f"replica of its own. To train one model, pass axis_name={(*axes, *names)!r}; a pmap needs its axis_name "
            f"too. For separate models pass separate={names!r}, or axis_name=() for all axes."
        )
    return tuple(axis for axis in others if axis in asked)


def vary[T](tree: T, axes: Iterable[Hashable]) -> T:
    """Marks every leaf as varying along the tracked `axes`."""

    def mark(x: Any) -> Any:
        missing = ordered(set(axes) - varying_axes(x))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(mark, tree) if axes else tree


def replicated_along(x: Any, axes: Axes) -> Axes:
    """Those of `axes` along which every device holds the same `x`."""
    return tuple(axis for axis in axes if axis not in varying_axes(x))


def ordered(axes: Iterable[Hashable]) -> Axes:
    """A set of axes in an order that all processes agree on."""
    return tuple(sorted(axes, key=str))
