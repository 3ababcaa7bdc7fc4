"""Values that depend on no input, kept as recipes and computed only on request; and masks that partly do."""

import dataclasses
import functools
import hashlib
import weakref
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from mpjax._transform.ir.primitives import ANNOTATIONS, FUSIBLE

_FOLDABLE = FUSIBLE | {"cumsum", "gather", "reduce_and", "reduce_max", "reduce_or", "reduce_sum", "scatter"}
_MAX_HEIGHT = 64
_MAX_COPIED = 2**26


@dataclasses.dataclass(frozen=True, eq=False)
class Constant:
    """A stored value, or one result of an equation on constants. Equal recipes are the same object.

    In the recipe of a mask, None stands for an operand that depends on the inputs, and `is_known` is then false.
    """

    value: Any = None
    eqn: Any = None
    operands: Sequence["Constant | None"] = ()
    index: int = 0
    height: int = 0
    is_known: bool = True
    answers: dict[str, Any] = dataclasses.field(default_factory=dict)  # what analyses have found out about it

    @functools.cached_property
    def array(self) -> np.ndarray:
        """Its value, computed now, even in the middle of a trace."""
        if self.eqn is None:
            return np.asarray(self.value)
        x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]

        def compute() -> np.ndarray:
            with jax.enable_x64(x64):
                return np.asarray(jax.jit(lambda: _build(self, {}))())

        with ThreadPoolExecutor(1) as pool:  # a new thread is outside the caller's trace and mesh
            return pool.submit(compute).result()


_interned: weakref.WeakValueDictionary[Hashable, Constant] = weakref.WeakValueDictionary()


def stored(value: Any, dtype: Any) -> Constant | None:
    """The constant for a literal or a closed-over array."""
    if isinstance(value, jax.core.Tracer | jax.Ref):
        return None
    if isinstance(value, jax.Array):
        return _interned.setdefault(id(value), Constant(value))
    if np.size(value) > _MAX_COPIED:
        return None
    snapshot = np.array(value, dtype)  # NumPy arrays can change in place
    key = snapshot.dtype, snapshot.shape, hashlib.sha1(snapshot.tobytes()).digest()
    return _interned.setdefault(key, Constant(snapshot))


def computed(eqn: Any, operands: Sequence[Constant | None], index: int) -> Constant | None:
    """The recipe for a result of `eqn`, if all its operands are constants or it may be part of a mask."""
    given = [operand for operand in operands if operand is not None]
    height = 1 + max((operand.height for operand in given), default=0)
    if eqn.primitive.name not in _FOLDABLE or height > _MAX_HEIGHT:
        return None
    if eqn.primitive.name in ANNOTATIONS:
        return operands[0]
    is_known = len(given) == len(operands) and all(operand.is_known for operand in given)
    has_array = any(operand and atom.aval.shape for operand, atom in zip(operands, eqn.invars))
    if not (is_known or (eqn.primitive.name in FUSIBLE and (has_array or eqn.outvars[index].aval.dtype == np.bool_))):
        return None
    key = (
        eqn.primitive,
        tuple(eqn.params.items()),
        tuple(x or atom.aval for x, atom in zip(operands, eqn.invars)),
        index,
    )
    return _interned.setdefault(key, Constant(None, eqn, tuple(operands), index, height, is_known))


def value_of(constant: Constant | None) -> np.ndarray | None:
    """The value of a small constant."""
    return None if constant is None else constant.array


def _build(constant: Any, values: dict[Constant, Any]) -> Any:
    if constant.eqn is None:
        return constant.value
    if constant not in values:
        primitive = constant.eqn.primitive
        params = {name: None if name.endswith("sharding") else p for name, p in constant.eqn.params.items()}
        results = primitive.bind(*(_build(operand, values) for operand in constant.operands), **params)
        values[constant] = results[constant.index] if primitive.multiple_results else results
    return values[constant]
