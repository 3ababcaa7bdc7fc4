"""Shows by interval arithmetic that an optimizer's results are finite, so that they need not be read.

A skip must be decided before any weight is overwritten. Reading the results for that means one more pass over the
weights and moments. But most optimizers are a few elementwise formulas, the same for all leaves, that divide by nothing
near zero. They can fail only through a scalar, such as a learning rate, or by overflowing. Both show when the formulas
run on intervals, with the step's own scalars and its gradient norm as the bound on every gradient.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Var

from mpjax._base.dtypes import BF16, F32
from mpjax._base.internals import has_side_effects
from mpjax._transform.ir.graph import Atom, Graph, Step

_STATE_LIMIT = 2.0**40  # Weights and moments are taken to be smaller than this.
_RESULT_LIMIT = 2.0**100  # With scalars of 1, results must stay below this, which leaves room for scalars up to 2**28.

# Each is monotonic in each operand on either side of zero, so its extremes lie at the operands' ends or at zero.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": lambda _, a, b: a + b,
    "sub": lambda _, a, b: a - b,
    "mul": lambda _, a, b: a * b,
    "div": lambda _, a, b: a / b,
    "neg": lambda _, a: -a,
    "abs": lambda _, a: abs(a),
    "square": lambda _, a: a * a,
    "sign": lambda xp, a: xp.sign(a),
    "sqrt": lambda xp, a: xp.sqrt(a),
    "rsqrt": lambda xp, a: 1 / xp.sqrt(a),
    "max": lambda xp, a, b: xp.maximum(a, b),
    "min": lambda xp, a, b: xp.minimum(a, b),
}
_SAME_VALUES = (
    *("broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze", "stop_gradient", "transpose"),
    *("pvary", "reshard", "sharding_constraint"),
)


class Formula(NamedTuple):
    """An elementwise expression. `name` is one of `_FUNCTIONS`, "select", or a kind of operand."""

    name: str
    operands: tuple["Formula", ...] = ()
    detail: Any = None  # a "constant"'s value, a "scalar"'s variable, or whether a "state" can be negative


class Proof:
    """Which results of an update can be bounded, and the check of those bounds.

    Attributes:
        bounded: The positions of those results.
        scalars: The variables of the graph whose values `holds` needs.
    """

    def __init__(self, graph: Graph, updated: Sequence[Atom], gradients: Sequence[Atom]) -> None:
        """`updated` are the inputs that the graph's results replace, in their order."""
        signed: set[Var] = set()
        while True:  # A leaf that the update cannot make negative, such as a second moment, is taken not to be so.
            inputs = {var: Formula("state", detail=var in signed) for var in updated}
            formulas = _formulas(graph, inputs | dict.fromkeys(gradients, Formula("gradient")))
            typical = _Intervals(np, np.float32(_STATE_LIMIT), None)
            with np.errstate(all="ignore"):
                ranges = [typical.of(formula) if formula else (np.nan,) for formula in formulas]
            negative = {var for var, ends in zip(updated, ranges) if not ends[0] >= 0}
            if negative <= signed:
                break
            signed |= negative
        self.bounded = {
            i for i, ends in enumerate(ranges) if updated[i].aval.shape and np.abs(ends).max() < _RESULT_LIMIT
        }
        self._formulas = list(dict.fromkeys(formulas[i] for i in sorted(self.bounded)))
        self.scalars = list(dict.fromkeys(var for formula in self._formulas for var in _scalars(formula)))

    def holds(self, scalars: Sequence[Any], gradient_norm: Any) -> Any:
        """Whether the bounded results are finite in this step."""
        intervals = _Intervals(jnp, gradient_norm, dict(zip(self.scalars, scalars)))
        ends = [end for formula in self._formulas for end in intervals.of(formula)]
        return functools.reduce(jnp.logical_and, map(jnp.isfinite, ends), jnp.asarray(True))


def _formulas(graph: Graph, inputs: dict[Atom, Formula]) -> list[Any]:
    """The formula of each result, or None. Scalars that are computed alike share a variable, and so do formulas."""
    known: dict[Var, Formula | None] = {var: f for var, f in inputs.items() if var.aval.shape and _is_wide(var)}
    first: dict[Any, Var] = {}

    def read(atom: Atom) -> Formula | None:
        if isinstance(atom, Literal):
            return Formula("constant", detail=float(atom.val)) if _is_real_scalar(atom) else None
        return known.get(atom) or (Formula("scalar", detail=atom) if _is_real_scalar(atom) else None)

    for step in graph.steps:
        operands = tuple(map(read, step.invars))
        if None in operands or len(step.outvars) != 1 or has_side_effects(step):
            continue
        (result,) = step.outvars
        if result.aval.shape or not any(_scalars(operand) for operand in operands):
            known[result] = _interpolation(graph, step, read) or _elementwise(step, operands)
        elif _is_real_scalar(result) and not any(atom.aval.shape for atom in step.invars):
            key = (step.primitive, result.aval.dtype, operands, tuple(step.params.items()))
            known[result] = Formula("scalar", detail=first.setdefault(key, result))
    return [read(atom) for atom in graph.outputs]


def _interpolation(graph: Graph, step: Step, read: Callable[[Atom], Any]) -> Formula | None:
    """`x + (y - x) * c`, as Keras writes a moving average, in a form in which `x` does not seem to cancel itself."""
    scaled = graph.producer(step.invars[1], "mul") if step.primitive.name == "add" else None
    difference = scaled and graph.producer(scaled.invars[0], "sub")
    if not scaled or not difference or difference.invars[1] is not step.invars[0]:
        return None
    y, x, c = map(read, (*difference.invars, scaled.invars[1]))
    if c.name != "constant" or not 0 <= c.detail <= 1:
        return None
    return Formula("add", (Formula("mul", (x, c._replace(detail=1 - c.detail))), Formula("mul", (y, c))))


def _elementwise(step: Step, operands: Any) -> Formula | None:
    name, (result,) = step.primitive.name, step.outvars
    if name in _SAME_VALUES and (_is_wide(result) or result.aval.dtype == step.invars[0].aval.dtype):
        return operands[0]
    if name in ("lt", "le", "gt", "ge", "eq", "ne") and result.aval.shape:
        return Formula("comparison")
    if not _is_wide(result) or (not result.aval.shape and any(atom.aval.shape for atom in step.invars)):
        return None
    if name == "integer_pow" and step.params["y"] == 1:
        return operands[0]
    if (name == "integer_pow" and step.params["y"] == 2) or (name == "mul" and step.invars[0] is step.invars[1]):
        return Formula("square", operands[:1])
    if name == "select_n" and len(operands) == 3:
        return Formula("select", operands)
    return Formula(name, operands) if name in _FUNCTIONS else None


def _is_wide(atom: Atom) -> bool:
    return atom.aval.dtype in (F32, BF16)


def _is_real_scalar(atom: Atom) -> bool:
    kinds = (jnp.floating, jnp.integer, bool)
    return not atom.aval.shape and any(jnp.issubdtype(atom.aval.dtype, kind) for kind in kinds)


def _scalars(formula: Any) -> list[Var]:
    return [formula.detail] if formula.name == "scalar" else [var for f in formula.operands for var in _scalars(f)]


class _Intervals:
    """The two ends of each formula's range, or its one value. An end is NaN or infinite if an element can be.

    Without `scalars`, each is taken as 1 where it is a factor, and elsewhere as 0, since an epsilon may be that.
    """

    def __init__(self, xp: Any, largest_gradient: Any, scalars: dict[Var, Any] | None) -> None:
        self._xp, self._gradient, self._scalars = xp, largest_gradient, scalars
        self.of = functools.cache(self._of)

    def _of(self, formula: Formula) -> tuple[Any, ...]:
        name, operands, detail = formula
        xp, limit = self._xp, np.float32(_STATE_LIMIT)
        if name == "gradient":
            return -self._gradient, self._gradient
        if name == "state":
            return -limit if detail else np.float32(0), limit
        if name == "comparison":
            return np.float32(0), np.float32(1)
        if name == "constant":
            return (xp.float32(detail),)
        if name == "scalar":
            return (xp.float32(self._scalars[detail] if self._scalars else 0),)
        if name == "select":
            which, no, yes = map(self.of, operands)
            if self._scalars is None or len(which) > 1:
                return self._span([*no, *yes])
            return tuple(xp.where(which[0] != 0, yes[end], no[end]) for end in (0, -1))
        points = [self._points(operand, is_factor=name in ("mul", "div")) for operand in operands]
        return self._span([_FUNCTIONS[name](xp, *corner) for corner in itertools.product(*points)])

    def _points(self, formula: Formula, is_factor: bool) -> tuple[Any, ...]:
        if is_factor and formula.name == "scalar" and self._scalars is None:
            return (np.float32(1),)
        ends = self.of(formula)
        return ends if len(ends) == 1 else (*ends, self._xp.minimum(self._xp.maximum(ends[0], 0), ends[1]))

    def _span(self, values: Sequence[Any]) -> tuple[Any, ...]:
        if len(values) == 1:
            return tuple(values)
        return functools.reduce(self._xp.minimum, values), functools.reduce(self._xp.maximum, values)
