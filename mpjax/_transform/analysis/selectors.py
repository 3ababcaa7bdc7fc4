"""Recognises the matrices that only select or move what they multiply, such as one-hots and shifts; and stencils."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mpjax._transform.analysis.constants import Constant
from mpjax._transform.ir.primitives import ANNOTATIONS, LAYOUT, MOVES

REARRANGES = ANNOTATIONS | LAYOUT | MOVES | {"convert_element_type", "gather", "stop_gradient"}

_MAX_READ = 2**20
_KEEPS_VALUES = (
    ANNOTATIONS
    | LAYOUT
    | MOVES
    | {"and", "convert_element_type", "dynamic_update_slice", "gather", "max", "mul", "neg", "not", "or"}
    | {"reduce_max", "reduce_or", "reduce_sum", "stop_gradient", "sub"}
)


def is_table_of_signs(constant: Constant | None) -> bool:
    """Whether a stored matrix holds only zeros and ones of either sign. An identity is taken for a new layer."""

    def test(x: np.ndarray) -> bool:
        is_signs = x.any() and not x.all() and ((x == 0) | (abs(x) == 1)).all()
        return bool(is_signs) and not (x.ndim == 2 and np.array_equal(x, np.eye(*x.shape)))

    return _ask(constant, "signs", test)


def is_stencil(constant: Constant | None) -> bool:
    """Whether a stored filter sums to zero, as one that takes differences does."""
    return _ask(constant, "stencil", lambda x: bool(abs(x.sum()) < 1e-6 * abs(x).sum()))


def _ask(constant: Any, question: str, test: Callable[[np.ndarray], bool]) -> bool:
    """Tests the stored array of which `constant` is a rearranged form, if there is one and it is small."""
    while constant and constant.eqn and constant.eqn.primitive.name in REARRANGES:
        constant = constant.operands[0]
    value = constant and constant.value
    if value is None or not 1 < np.size(value) <= _MAX_READ or not getattr(value, "is_fully_addressable", True):
        return False
    if question not in constant.answers:
        is_numeric = not jnp.issubdtype(value.dtype, jax.dtypes.extended)
        constant.answers[question] = is_numeric and test(np.asarray(value).astype(np.complex64))
    return constant.answers[question]


def makes_selector(eqn: Any, selectors: Sequence[bool], constants: Sequence[Constant | None]) -> bool:
    """Whether the result of `eqn` is such a matrix, given which of its operands are, and which are constant."""
    name = eqn.primitive.name
    if name in ("eq", "ge", "gt", "le", "lt", "ne"):  # of indices; a threshold on floats is an activation function
        return jnp.issubdtype(eqn.invars[0].aval.dtype, jnp.integer)
    is_fill = [_is_fill(constant) for constant in constants]
    if name in ("scatter", "scatter-add"):
        return all(selectors[i] or is_fill[i] for i in (0, 2))
    if name == "select_n":
        return any(selectors) and all(map(max, selectors[1:], is_fill[1:]))
    count = 1 if name in ("dynamic_slice", "gather") else 2 if name == "dynamic_update_slice" else len(selectors)
    return name in _KEEPS_VALUES and any(selectors[:count]) and all(map(max, selectors[:count], is_fill))


def is_identity(constant: Constant | None) -> bool:
    """Whether the recipe is that of `jnp.eye` with no offset."""
    if constant is None or constant.eqn is None:
        return False
    name, operands = constant.eqn.primitive.name, constant.operands
    if name == "convert_element_type":
        return is_identity(operands[0])
    return name == "eq" and all(map(_is_iota, operands))


def _is_iota(constant: Any) -> bool:
    name, operands = constant.eqn and constant.eqn.primitive.name, constant.operands
    return name == "iota" or (name == "add" and _is_iota(operands[0]) and _scalar(operands[1]) == 0)


def _is_fill(constant: Constant | None) -> bool:
    return _scalar(constant) in (-1, 0, 1)


def _scalar(constant: Constant | None) -> Any:
    """The one number with which a constant is filled, if its recipe shows that."""
    while constant and constant.eqn and constant.eqn.primitive.name in ("convert_element_type", *LAYOUT):
        constant = constant.operands[0]
    value = constant and constant.value
    return value.item() if isinstance(value, np.ndarray) and value.size == 1 else None
