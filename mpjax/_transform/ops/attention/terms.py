"""What a program does to its attention scores before the softmax, or to the weights after it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mpjax._transform.ir.formula import Formula, vary_alike

_ARITHMETIC: dict[str, Any] = {"add": jnp.add, "sub": jnp.subtract, "mul": jnp.multiply, "div": jnp.divide}


class Term(NamedTuple):
    """One change to the scores or the weights.

    Attributes:
        kind: "scale" by `number`; "mul", "div", "add" or "sub" with the value of a formula's `op`; "keep" or "drop"
            where `op` holds, the other scores becoming `number`; or "apply" `function`, a primitive with its
            parameters.
    """

    kind: str
    op: int = -1
    number: float = 0.0
    function: Any = None

    @property
    def adds(self) -> bool:
        """Whether it leaves the scores their derivative, even where it hides them."""
        return self.kind in ("add", "sub")

    @property
    def replaces(self) -> bool:
        """Whether it puts a constant in the place of some scores."""
        return self.kind in ("keep", "drop")

    @property
    def multiplies(self) -> bool:
        """Whether it multiplies or divides by an array."""
        return self.kind in ("mul", "div")


def replay(
    formula: Formula, terms: Sequence[Term], inputs: Mapping[int, Any], scores: Any
) -> tuple[jax.Array, jax.Array]:
    """What the terms make of `scores`, and where those were not replaced."""
    ops = [term.op for term in terms if term.op >= 0]
    values = dict(zip(ops, formula.run(inputs, ops)))
    scores, gate = jnp.asarray(scores, jnp.float32), jnp.bool_(True)
    for kind, op, number, function in terms:
        if kind == "scale":
            scores = scores * number
        elif kind == "apply":
            scores = function[0].bind(scores, **dict(function[1]))
        elif kind in _ARITHMETIC:
            scores = _ARITHMETIC[kind](*vary_alike(scores, values[op].astype(jnp.float32)))
        else:
            kept = values[op] if kind == "keep" else ~values[op]
            scores, gate = jnp.where(kept, scores, number), gate & kept
    return scores, gate
