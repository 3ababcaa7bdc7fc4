"""A matmul that updates an array in place, as by adding its result to the array or multiplying the array by it.

XLA's own matmul kernels take in such an operand, or a bias, only if it is a parameter of the computation that they
stand in. So on a GPU the matmul runs as the body of a loop of one round, whose parameters are whatever is passed to it.
The host knows the number of rounds and does not wait.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from mpjax._transform.ops.define import define
from mpjax._transform.ops.halves import plus_rounded
from mpjax._transform.ops.product import rounded_product
from mpjax._transform.ops.rounding import Rounding, WrittenProduct
from mpjax._transform.ops.target import Target

# With fewer elements than this, the loop's two small kernels cost more than the pass over memory that it saves.
MIN_SIZE = 2**22


def updated(
    combine: Callable[..., Any], written: WrittenProduct, rounding: Rounding, matrix: Any, *operands: Any
) -> jax.Array:
    """`combine(a @ b + bias, matrix)`, where `operands` are `a`, `b` and perhaps a bias of one row."""
    return _update.bind(matrix, *operands, combine=combine, written=written, rounding=rounding)


def _reference(
    matrix: Any, a: Any, b: Any, *bias: Any, combine: Any, written: WrittenProduct, rounding: Rounding
) -> jax.Array:
    result = rounded_product(written, rounding, a, b).reshape(matrix.shape)
    return combine(functools.reduce(plus_rounded, bias, result), matrix)


def _in_loop(target: Target, *_: Any, **params: Any) -> Callable[..., Any] | None:
    def run(matrix: Any, a: Any, b: Any, *bias: Any) -> jax.Array:
        operands = a, b, *(x.astype(matrix.dtype) for x in bias)

        def body(carry: Any) -> Any:
            return carry[0] + 1, _reference(carry[1], *operands, **params)

        with set_xla_metadata(**{"skip-simplify-while-loops_trip-count-one": "true"}):
            return jax.lax.while_loop(lambda carry: carry[0] < 1, body, (0, matrix))[1]

    # On a mesh, the loop would keep XLA from overlapping a weight's transfer with other work.
    return run if target.is_cuda and not target.partitioned else None


def _batch(args: Any, dims: Any, **params: Any) -> tuple[jax.Array, int]:
    return jax.vmap(functools.partial(_reference, **params), tuple(dims))(*args), 0


_update = define("product_update", _reference, lambda matrix, *_, **__: matrix, backend=_in_loop, batch=_batch)
