"""Values that depend on no input, kept as recipes and computed only on request."""

import dataclasses
import hashlib
import weakref
from collections.abc import Callable, Hashable, Sequence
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
    """A stored value, or one result of an equation on constants. Equal recipes are the same object."""

    value: Any = None
    eqn: Any = None
    operands: Sequence["Constant"] = ()
    index: int = 0
    height: int = 0
    answers: dict[Hashable, Any] = dataclasses.field(default_factory=dict)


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
    """The constant for a result of `eqn`, if all its operands are constants."""
    known = [operand for operand in operands if operand is not None]
    height = 1 + max((operand.height for operand in known), default=0)
    if len(known) < len(operands) or eqn.primitive.name not in _FOLDABLE or height > _MAX_HEIGHT:
        return None
    if eqn.primitive.name in ANNOTATIONS:
        return known[0]
    key = eqn.primitive, tuple(eqn.params.items()), tuple(known), index
    return _interned.setdefault(key, Constant(None, eqn, known, index, height))


def ask(question: Callable[..., Any], constants: Sequence[Constant], *static: Hashable) -> Any:
    """Computes `question(*static, *constants)` now, as NumPy arrays, even in the middle of a trace.

    It runs as one compiled program, so a mask that is broadcast over a batch is never built whole. The answer
    is remembered, since every layer of a model asks the same question.
    """
    answers, key = constants[0].answers if constants else {}, (question, tuple(constants[1:]), static)
    if key not in answers:
        x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]

        def answer() -> Any:
            values: dict[Constant, Any] = {}
            with jax.enable_x64(x64):
                return jax.device_get(jax.jit(lambda: question(*static, *(_build(c, values) for c in constants)))())

        with ThreadPoolExecutor(1) as pool:  # a new thread is outside the caller's trace and mesh
            answers[key] = pool.submit(answer).result()
    return answers[key]


def value_of(constant: Constant | None) -> np.ndarray | None:
    """The value of a small constant."""
    if constant is None:
        return None
    return np.asarray(constant.value if constant.eqn is None else ask(jax.numpy.asarray, [constant]))


def _build(constant: Constant, values: dict[Constant, Any]) -> Any:
    if constant.eqn is None:
        return constant.value
    if constant not in values:
        primitive = constant.eqn.primitive
        params = {name: None if name.endswith("sharding") else p for name, p in constant.eqn.params.items()}
        results = primitive.bind(*(_build(operand, values) for operand in constant.operands), **params)
        values[constant] = results[constant.index] if primitive.multiple_results else results
    return values[constant]
