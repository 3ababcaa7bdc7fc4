"""Follows axes through transposes and reshapes, so that a pattern is recognised in any axis order."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mpjax._transform.ir.graph import Atom, Graph, Step
from mpjax._transform.ir.match import Mismatch
from mpjax._transform.ir.primitives import ANNOTATIONS, size


@dataclasses.dataclass(eq=False)
class Factor:
    """An index that runs through an axis. A reshape that cuts it gives it `parts`, major first."""

    size: int
    parts: tuple["Factor", ...] = ()


Axis = tuple[Factor, ...]
View = tuple[Axis, ...]  # the factors of each axis of an array; an axis of size 1 has none


def fresh(shape: Sequence[int]) -> View:
    """A view with a new factor for each axis."""
    return tuple(() if dim == 1 else (Factor(dim),) for dim in shape)


def leaves(*axes: Iterable[Factor]) -> Axis:
    """The uncut factors of some axes, in order."""
    return tuple(leaf for axis in axes for f in axis for leaf in (leaves(f.parts) if f.parts else (f,)))


def extent(axis: Axis) -> int:
    """The size of an axis."""
    return math.prod(factor.size for factor in axis)


def same(a: View, b: View) -> bool:
    """Whether two views index an array alike."""
    return [leaves(axis) for axis in a] == [leaves(axis) for axis in b]


def of_operand(view: View, atom: Atom) -> View:
    """The view of an elementwise operand, which may be a scalar or have size 1 along some axes."""
    return tuple(() if dim == 1 else axis for dim, axis in zip(atom.aval.shape, view))


def _reshaped(view: View, shape: Sequence[int]) -> View:
    pending, axes = list(leaves(*view)), []
    for dim in shape:
        axis: Axis = ()
        while extent(axis) != dim:
            factor, room = pending.pop(0), dim // extent(axis)
            if room % factor.size:
                if factor.size % room:
                    raise Mismatch("a reshape mixes its axes")
                factor.parts = Factor(room), Factor(factor.size // room)
                pending.insert(0, factor.parts[1])
                factor = factor.parts[0]
            axis += (factor,)
        axes.append(axis)
    return tuple(axes)


def only_moves_axes(step: Step) -> bool:
    """Whether the result of `step` has exactly the elements of its operand."""
    name = step.primitive.name
    if name in ("reshape", "squeeze", "broadcast_in_dim"):
        ordered = name != "reshape" or step.params["dimensions"] is None
        return ordered and size(step.invars[0]) == size(step.outvars[0]) > 0
    if name == "convert_element_type":
        return step.invars[0].aval.dtype == step.outvars[0].aval.dtype
    return name == "transpose" or name in ANNOTATIONS


def after(step: Step, view: View) -> View:
    """The view of the result of a step that only moves axes."""
    if step.primitive.name == "transpose":
        return tuple(view[i] for i in step.params["permutation"])
    return _reshaped(view, step.outvars[0].aval.shape)


def source(graph: Graph, atom: Atom, view: View, *, broadcasts: bool = False) -> tuple[Atom, View]:
    """The earliest value of which `atom` is a rearrangement, or with `broadcasts` a repetition, and its view."""
    while step := graph.producer(atom):
        name, operand = step.primitive.name, step.invars[0] if step.invars else atom
        if name == "transpose":
            view = tuple(view[step.params["permutation"].index(i)] for i in range(len(view)))
        elif only_moves_axes(step):
            view = _reshaped(view, operand.aval.shape)
        elif name == "broadcast_in_dim" and broadcasts:
            view = of_operand(tuple(view[i] for i in step.params["broadcast_dimensions"]), operand)
        else:
            break
        atom = operand
    return atom, view


class Layout(NamedTuple):
    """A rearrangement of an array from one view to another."""

    split: tuple[int, ...]
    order: tuple[int, ...]
    spread: tuple[int, ...]
    padded: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def between(cls, view: View, target: View, *, full: bool = False) -> "Layout":
        """Axes of `target` along which the array does not vary get size 1, or with `full` are broadcast."""
        have = leaves(*view)
        axes = [leaves(axis) if full or set(leaves(axis)) & set(have) else () for axis in target]
        wanted = leaves(*axes)
        if not set(have) <= set(wanted):
            raise Mismatch("an operand has an axis that the kernel lacks")
        return cls(
            split=tuple(factor.size for factor in have),
            order=tuple(have.index(factor) for factor in wanted if factor in have),
            spread=tuple(factor.size for factor in wanted),
            padded=tuple(factor.size if factor in have else 1 for factor in wanted),
            shape=tuple(map(extent, axes)),
        )

    def __call__(self, x: Any) -> jax.Array:
        x = jnp.reshape(x, self.split).transpose(self.order)
        return jnp.broadcast_to(x.reshape(self.padded), self.spread).reshape(self.shape)
