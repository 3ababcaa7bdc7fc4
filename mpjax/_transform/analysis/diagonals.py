"""What a mask can be on each diagonal of the scores, found without building it.

A causal or window mask depends only on how far the key is behind the query, so one vector describes it. Its recipe is
evaluated on such vectors, with intervals for what depends on the inputs.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpjax._transform.analysis.constants import Constant, value_of
from mpjax._transform.ir.primitives import ANNOTATIONS, ELEMENTWISE

# An offset this far below zero hides a key. In a row that holds nothing else, float32 rounds the scores away.
HIDES = 1e7

_MAX_CASES = 6
_MAX_COMPUTED = 2**18  # elements of a constant that is worth computing when its recipe cannot be followed

# For each axis of an array: None, or whether it runs along the keys rather than the queries, and from where.
Index = tuple[tuple[bool, int] | None, ...]


class Bounds(NamedTuple):
    """Each element lies in one of several cases. These arrays are `[cases, diagonals or 1]`, the last key first."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def between(cls, low: Any, high: Any) -> "Bounds":
        """A single case."""
        return cls(np.atleast_2d(np.float64(low)), np.atleast_2d(np.float64(high)))


class _Affine(NamedTuple):
    """A constant plus multiples of the query's and the key's position."""

    constant: float
    query: float = 0.0
    key: float = 0.0


ANYTHING = Bounds.between(-np.inf, np.inf)
_EITHER = Bounds(np.array([[0.0], [1.0]]), np.array([[0.0], [1.0]]))

# Each takes its extremes at the corners of its operands' intervals.
_MONOTONE: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "gt", "ge")},
    **dict.fromkeys(("min", "and"), np.minimum),
    **dict.fromkeys(("max", "or"), np.maximum),
    "not": lambda x: 1 - x,
    "div": np.divide,
}
_LOGICAL = ("and", "or", "not")


class Diagonals:
    """Evaluates recipes for scores of one shape.

    Attributes:
        behind: How far the key is behind the query, on each diagonal.
        assumed: Whether a result relies on a mask input being 0 or more.
    """

    def __init__(self, queries: int, keys: int) -> None:
        self._sizes, self._known = (queries, keys), dict[Any, Any]()
        self.behind, self.assumed = np.arange(1 - keys, queries), False

    def of(self, recipe: Constant | None, dtype: Any, index: Index) -> Bounds:
        """The bounds of an array."""
        return self._bounds(self._value(recipe, dtype, index))

    def apply(self, name: str, dtype: Any, *operands: Bounds) -> Bounds:
        """The bounds of an elementwise result of type `dtype`."""
        cases = []
        for rows in itertools.product(*(zip(*bounds) for bounds in operands)):
            with np.errstate(all="ignore"):
                case = _interval(name, np.dtype(dtype), *rows)
                if case is None:
                    return _EITHER if dtype == np.bool_ else ANYTHING
                cases += [tuple(np.float32(x) if dtype == np.float32 else x for x in pair) for pair in case]
        return _merged(cases)

    def _bounds(self, value: Bounds | _Affine) -> Bounds:
        if isinstance(value, Bounds):
            return value
        if value.query == -value.key:
            exact = value.constant + (value.query * self.behind if value.query else 0)
            return Bounds.between(exact, exact)
        ends = [
            value.constant + value.query * i + value.key * j for i in (0, self._sizes[0]) for j in (0, self._sizes[1])
        ]
        return Bounds.between(min(ends), max(ends))

    def _value(self, recipe: Constant | None, dtype: Any, index: Index) -> Bounds | _Affine:
        if (recipe, index) not in self._known and recipe is not None:
            found = self._follow(recipe, index) if recipe.eqn else None
            shape = recipe.eqn.outvars[recipe.index].aval.shape if recipe.eqn else ()
            if found is None and recipe.is_known and math.prod(shape) <= _MAX_COMPUTED:
                found = self._survey(np.asarray(value_of(recipe)), index)
            self._known[recipe, index] = found
        return self._known.get((recipe, index)) or (_EITHER if dtype == np.bool_ else ANYTHING)

    def _follow(self, recipe: Constant, index: Index) -> Bounds | _Affine | None:
        eqn, name = recipe.eqn, recipe.eqn.primitive.name
        params, result = eqn.params, eqn.outvars[recipe.index].aval

        def operand(i: int, index: Sequence[Any]) -> Bounds | _Affine:
            aval = eqn.invars[i].aval
            own = tuple(None if dim == 1 else at for dim, at in zip(aval.shape, index))
            return self._value(recipe.operands[i], aval.dtype, own)

        if name == "iota":
            return _counting(index[params["dimension"]], 0, 1) or Bounds.between(0, result.shape[params["dimension"]])
        if name == "cumsum" and not params["reverse"] and isinstance(each := operand(0, index), _Affine):
            return None if each.query or each.key else _counting(index[params["axis"]], each.constant, each.constant)
        if name == "broadcast_in_dim":
            return operand(0, [index[i] for i in params["broadcast_dimensions"]])
        if name == "transpose":
            return operand(0, [index[params["permutation"].index(i)] for i in range(len(index))])
        if name in ("reshape", "squeeze") and params.get("dimensions" if name == "reshape" else "") is None:
            return operand(0, _reshaped(index, result.shape, eqn.invars[0].aval.shape))
        if name == "slice" and set(params["strides"] or [1]) == {1}:
            return operand(0, [at and (at[0], at[1] + start) for at, start in zip(index, params["start_indices"])])
        if name in ANNOTATIONS or name == "stop_gradient":
            return operand(0, index)
        if name not in ELEMENTWISE:
            return None
        return self._elementwise(name, result.dtype, [operand(i, index) for i in range(len(eqn.invars))])

    def _elementwise(self, name: str, dtype: Any, operands: Sequence[Any]) -> Bounds | _Affine:
        counts_exactly = np.dtype(dtype).itemsize >= 4
        if all(isinstance(x, _Affine) and abs(x.constant) < 2**22 and x.constant % 1 == 0 for x in operands):
            if name == "convert_element_type" and counts_exactly:
                return operands[0]
            is_signed = np.dtype(dtype).kind != "u"
            if name in ("add", "sub", "neg") and counts_exactly and is_signed:
                return _Affine(*map(_MONOTONE[name], *operands))
            if name in ("lt", "le", "gt", "ge", "eq", "ne"):
                operands = [_Affine(*map(operator.sub, *operands)), _Affine(0)]
        bounds = list(map(self._bounds, operands))
        if name == "min" and any(x.low.shape[1] > 1 and x.low.min() == 0 and x.high.max() == 1 for x in bounds):
            bounds = [Bounds.between(0, np.inf) if x is ANYTHING else x for x in bounds]  # two masks are being joined
            self.assumed = True
        found = self.apply(name, dtype, *bounds)
        is_number = found.low.size == 1 and found.low.item() == found.high.item()
        return _Affine(found.low.item()) if is_number else found

    def _survey(self, array: np.ndarray, index: Index) -> Bounds | _Affine | None:
        """The bounds of an array that exists already, read a row at a time."""
        if not array.size or array.dtype.kind == "c":
            return None
        places = {at[0]: (axis, at[1]) for axis, at in enumerate(index) if at}
        array = array.reshape(*array.shape, 1, 1)
        (i, first), (j, second) = (places.get(key, (array.ndim - 2 + key, 0)) for key in (False, True))
        rows = np.moveaxis(array, (i, j), (0, 1))[first : first + self._sizes[0], second : second + self._sizes[1]]
        if len(places) < 2:
            line = np.float64(rows).reshape(rows.shape[0] * rows.shape[1], -1)
            step = line[-1, 0] - line[-2, 0] if len(line) > 1 and np.isfinite(line).all() else 0.0
            if step % 1 == 0 and (line == line[0, 0] + step * np.arange(len(line))[:, None]).all():
                return _Affine(line[0, 0], step * (False in places), step * (True in places))
            return None if np.isnan(line).any() else _merged([(x, x) for x in np.unique(line)[:, None]])
        low, high = np.full(len(self.behind), np.inf), np.full(len(self.behind), -np.inf)
        for t, row in enumerate(rows):
            row, own = np.float64(row[::-1]).reshape(len(row), -1), slice(t, t + len(row))
            low[own], high[own] = np.minimum(low[own], row.min(1)), np.maximum(high[own], row.max(1))
        if np.isnan(low).any():
            return None
        return _merged([(low, low), (high, high)]) if array.dtype == np.bool_ else Bounds.between(low, high)


def _counting(at: tuple[bool, int] | None, start: float, step: float) -> _Affine | None:
    return at and _Affine(start + step * at[1], step * (not at[0]), step * at[0])


def _reshaped(index: Index, shape: Sequence[int], before: Sequence[int]) -> list[Any]:
    """An axis that a reshape leaves whole has as many elements before it as it had."""
    kept = {(math.prod(shape[:axis]), shape[axis]): at for axis, at in enumerate(index)}
    return [kept.get((math.prod(before[:axis]), dim)) for axis, dim in enumerate(before)]


def _interval(name: str, dtype: np.dtype, *operands: Any) -> list[tuple[Any, Any]] | None:
    """The cases of a result, from one case of each operand. None if nothing is known."""
    low, high = operands[0]
    if name == "select_n" and len(operands) == 3:
        return [tuple(np.where(chosen > 0, b, a) for a, b in zip(*operands[1:])) for chosen in (low, high)]
    if name == "convert_element_type" and dtype != np.bool_:
        if dtype.kind in "iu" and not (np.maximum(abs(low), abs(high)) < 128).all():
            return None
        return [tuple(np.float64(x.astype(dtype)) for x in (low, high))]
    if name in ("eq", "ne", "convert_element_type"):
        other_low, other_high = operands[1] if len(operands) > 1 else (0, 0)
        certain, possible = (low == other_high) & (high == other_low), (low <= other_high) & (other_low <= high)
        return [(x, x) if name == "eq" else (~x, ~x) for x in (certain, possible)]
    if name == "abs":
        return [(np.maximum(np.maximum(low, -high), 0), np.maximum(-low, high))]
    if (
        name not in _MONOTONE
        or (name in _LOGICAL and dtype != np.bool_)
        or (dtype.kind == "u" and name in ("sub", "neg"))
    ):
        return None
    if name == "div" and (dtype.kind != "f" or (operands[1][0] * operands[1][1] <= 0).any()):
        return None
    corners = np.array(np.broadcast_arrays(*(_MONOTONE[name](*ends) for ends in itertools.product(*operands))), float)
    if name == "mul":  # an infinite bound stands for any finite number, which zero annuls
        corners = np.where(np.isnan(corners), 0, corners)
    low, high = np.fmin.reduce(corners), np.fmax.reduce(corners)
    return [(low, low), (high, high)] if dtype == np.bool_ else [(low, high)]


def _merged(cases: Sequence[tuple[Any, Any]]) -> Bounds:
    """Without repeats. If there are many, they become two: what hides a key, and what does not."""
    distinct = {np.float64(low).tobytes() + np.float64(high).tobytes(): (low, high) for low, high in cases}
    ends = np.array(np.broadcast_arrays(*(np.atleast_1d(x) for case in distinct.values() for x in case)), float)
    low, high = ends[::2], ends[1::2]
    if len(low) <= _MAX_CASES:
        return Bounds(low, high)
    hides = high <= -HIDES
    groups = [group | ~group.any(0) for group in (hides, ~hides)]
    least, most = (functools.partial(f, axis=0, initial=x) for f, x in ((np.min, np.inf), (np.max, -np.inf)))
    return Bounds(np.array([least(low, where=g) for g in groups]), np.array([most(high, where=g) for g in groups]))
