"""What a rounded product is: a product as it was written, and how it rounds."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from mpjax._base.dtypes import short_name
from mpjax._transform.ir.graph import Step


def range_margin(half: Any) -> float:
    """How many times too small to compute a half result that stands in for a float32 one, for the sake of range."""
    return 16.0 if half == jnp.float16 else 1.0


@dataclasses.dataclass(frozen=True, repr=False)
class Rounding:
    """How one product rounds.

    Attributes:
        half: The type of the operands.
        result: The type in which the result leaves the kernel. Sums accumulate in float32 regardless.
        half_gradients: For each operand, whether its gradient leaves the backward kernel in half.
        fp8: Whether the operands are rounded further, to 8 bits.
        backward: Whether the product belongs to the backward pass.
        accumulates: Whether the result is float32 only so that the kernel can add it to a residual stream.
        of_kernel: Whether it gives the gradient of its forward product's second operand.
    """

    half: np.dtype
    result: np.dtype
    half_gradients: tuple[bool, bool] = (False, False)
    fp8: bool = False
    backward: bool = False
    accumulates: bool = False
    of_kernel: bool = False

    def own(self, rest: Sequence[Any]) -> Sequence[Any]:
        """Of the operands after the first two, those that JAX's product takes. An FP8 matmul may be given scales."""
        return () if self.fp8 else rest

    def __repr__(self) -> str:
        return f"{'fp8' if self.fp8 else short_name(self.half)}->{short_name(self.result)}"


@dataclasses.dataclass(frozen=True, repr=False)
class WrittenProduct:
    """One of JAX's product primitives, with its parameters."""

    primitive: Primitive
    params: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, eqn: Step) -> "WrittenProduct":
        return cls(eqn.primitive, tuple((eqn.params | {"precision": None, "preferred_element_type": None}).items()))

    def __call__(self, *operands: Any, **changes: Any) -> jax.Array:
        return self.primitive.bind(*operands, **(dict(self.params) | changes))

    def __repr__(self) -> str:
        return str(dict(self.params).get("dimension_numbers", ""))
