"""Shows that a row's results do not change when one number is added to all its logits, as a softmax's do not.

Each value has a rate: along that direction its derivative is `added + multiplied * value`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mpjax._transform.ir.formula import Formula, Op
from mpjax._transform.ops import rows

_NO_DERIVATIVE = {"argmax", "argmin", "eq", "ge", "gt", "is_finite", "le", "lt", "ne", "sign", "stop_gradient"}


class _Rate(NamedTuple):
    added: float = 0
    multiplied: float = 0


_UNKNOWN = _Rate(math.nan, math.nan)


def ignores_offset(formula: Formula, logits: int, results: Sequence[int]) -> bool:
    """Whether the cotangent of the op `logits` sums to zero in each row."""
    rates: list[_Rate] = []
    for i, op in enumerate(formula.ops):
        operands = [rates[j] for j in op.operands]
        rates.append(_Rate(1) if i == logits else _rate(op, *operands) if any(map(any, operands)) else _Rate())
    return not any(any(rates[i]) for i in results)


def _rate(op: Op, x: _Rate, y: _Rate = _UNKNOWN, *_: _Rate) -> _Rate:
    name = "add" if op.function is rows.add_bias else getattr(op.params[0], "name", None)
    is_sum = not x.multiplied and not y.multiplied
    if name in _NO_DERIVATIVE:
        return _Rate()
    if name in ("add", "sub") and is_sum:
        return _Rate(x.added + y.added if name == "add" else x.added - y.added)
    if op.function is rows.sum_of_exponentials and is_sum:
        return _Rate(0, x.added - y.added)
    if name == "log" and not x.added:
        return _Rate(x.multiplied)
    if name == "neg":
        return _Rate(-x.added, x.multiplied)
    if op.function is rows.pick:  # a label out of range has no gradient, unless it is clipped or ruins the result
        _, fill, clips = op.params
        return x if clips or (fill is not None and math.isnan(fill)) else _UNKNOWN
    return x if name == "reduce_max" or (name == "abs" and not x.added) else _UNKNOWN
