"""Turns a recognised loss's arrays into the operands of the chunked kernel, and its results back."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mpjax._transform.ir.axes import Layout
from mpjax._transform.ir.formula import vary_alike
from mpjax._transform.ir.graph import Graph
from mpjax._transform.ops import kernel
from mpjax._transform.ops.centring import centred_classes
from mpjax._transform.ops.chunked import TOTAL, ChunkedRows
from mpjax._transform.ops.halves import differentiated_as
from mpjax._transform.ops.kernel import Arrays
from mpjax._transform.rules.loss.weighted_sum import run_tail

# XLA would align the classes itself, by copying the matrix, its gradient and the logits for every chunk. It needs a
# multiple of 8 for each of the parts into which it splits a long sum.
_ALIGNMENT = 64


class Source(NamedTuple):
    """How one head's operands are made from the program's.

    Attributes:
        moves: Layouts for the hidden states, each followed by bounds to apply to their rows.
        centres: Whether what the classes share is kept apart.
        moves_results: Whether the logit that this gives to a row may have a gradient.
        is_constant: Whether the program stops its gradient.
    """

    moves: tuple[tuple[Layout, tuple[Any, ...]], ...]
    centres: bool
    moves_results: bool
    is_constant: bool


@dataclasses.dataclass(frozen=True)
class Loss:
    """A recognised loss.

    Attributes:
        rows: The kernel.
        sources: One for each of its heads.
        classes: The number of logits in a row.
        results: For each value that is returned: its op, the way back to the program's layout, the axes that are then
            summed, and its type.
        tail: The steps from those results to their weighted sum, if the loss is one.
    """

    rows: ChunkedRows
    sources: tuple[Source, ...]
    classes: int
    results: tuple[tuple[int, Layout, tuple[int, ...], Any], ...]
    tail: Graph | None

    def __call__(self, *args: Any) -> list[jax.Array]:
        """The results, from each head's hidden states and matrix, the formula's inputs, and the tail's others."""
        heads, inputs = 2 * len(self.sources), len(self.rows.formula.inputs)
        arranged = self.rows.formula.arrange(args[heads : heads + inputs])
        needed = self.rows.formula.needs(self.rows.results)
        operands: Arrays = {("input", op): self._aligned(x, -1) for op, x in arranged.items() if op in needed}
        for i in range(len(self.sources)):
            operands |= self._head(i, *args[2 * i : 2 * i + 2])
        operands = dict(zip(operands, vary_alike(*operands.values())))
        if self.tail is None:
            return self._laid_out(kernel.call(self.rows, operands))

        def total(values: Arrays) -> Any:
            assert self.tail is not None
            return run_tail(self.tail, [*self._laid_out(values), *args[heads + inputs :]])[0]

        # The total is affine in the results, so its gradient anywhere gives their weights.
        row = jax.lax.stop_gradient(operands["hidden", 0][..., :1])
        zeros = {
            ("result", op): jnp.repeat(jnp.zeros_like(row, dtype), math.prod(layout.split) // row.size, -1)
            for op, layout, _, dtype in self.results
        }
        smooth = {
            name: x for name, x in zeros.items() if jnp.issubdtype(x.dtype, jnp.floating) and self._is_summed(name[1])
        }
        constant, pullback = jax.vjp(lambda changed: total(zeros | changed), smooth)
        weights = {("weight", op): x for (_, op), x in pullback(jnp.ones_like(constant))[0].items()}
        found = kernel.call(self.rows, operands | weights)
        linear = constant + found.pop(TOTAL).astype(constant.dtype)
        return [*self._laid_out(found), differentiated_as(linear, total(found))]

    def _is_summed(self, op: int) -> bool:
        assert self.tail is not None
        own = [var for var, result in zip(self.tail.inputs, self.results) if result[0] == op]
        return any(self.tail.consumers(var) or var in self.tail.returned for var in own)

    def _head(self, i: int, hidden: Any, matrix: Any) -> Arrays:
        head, source = self.rows.heads[i], self.sources[i]
        hidden, matrix = jax.lax.stop_gradient((hidden, matrix)) if source.is_constant else (hidden, matrix)
        for layout, bounds in source.moves:
            hidden = layout(hidden)[tuple(slice(*bound) for bound in bounds)]
        matrix, found = jax.lax.slice_in_dim(matrix, 0, self.classes, axis=1 - head.matrix_axis), {}
        if source.centres:
            matrix, offset = centred_classes(hidden, matrix, head.matrix_axis, head.half)
            found["offset", i] = offset if source.moves_results else jax.lax.stop_gradient(offset)
        return found | {("hidden", i): hidden, ("matrix", i): self._aligned(matrix, 1 - head.matrix_axis)}

    def _aligned(self, x: Any, axis: int) -> jax.Array:
        """With copies of the last class, which need no care in any elementwise step."""
        short = -self.classes % _ALIGNMENT
        if x.shape[axis] == 1 or not short:
            return x
        last = jax.lax.stop_gradient(jax.lax.slice_in_dim(x, self.classes - 1, None, axis=axis))
        return jnp.concatenate([x, jnp.repeat(last, short, axis)], axis)

    def _laid_out(self, values: Arrays) -> list[Any]:
        found: Sequence[Any] = [
            (layout(values["result", op][..., : self.classes]), summed) for op, layout, summed, _ in self.results
        ]
        return [x.sum(summed, x.dtype) if summed else x for x, summed in found]
