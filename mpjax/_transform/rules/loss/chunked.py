"""A vocabulary projection and the row-wise work on its logits, a few rows at a time.

If the loss is a weighted sum of the rows' results, each chunk's gradients are computed while its logits exist, and
the backward pass only multiplies them by a scalar. Any other cotangent makes a second sweep.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from mpjax._transform.ir.axes import Layout
from mpjax._transform.ir.formula import Formula, vary_alike
from mpjax._transform.ir.graph import Graph
from mpjax._transform.ir.subsets import pick, put
from mpjax._transform.ops.product import rounded_einsum
from mpjax._transform.ops.rounding import headroom
from mpjax._transform.rules.loss.weighted_sum import run_tail

# The formula's first op is the logits. Among the kernel's inputs, which are keyed by op, the others stand for it:
# `hidden @ matrix + offset`.
_LOGITS, _HIDDEN, _MATRIX, _OFFSET = 0, -1, -2, -3
_ALIGNMENT = 8


class Spec(NamedTuple):
    """What is fixed about one call.

    Attributes:
        formula: The row-wise work, in the layout `[*rows, classes]`.
        results: The ops that are returned.
        layouts: For each, the way back to the program's layout, and the axes that are then summed.
        half: The type of the products' operands.
        hidden_axis: The contracted axis of the hidden states.
        matrix_axis: The contracted axis of the output matrix.
        slices: Bounds to apply to the rows of the hidden states, one set after another.
        rows: The shape of the rows after that.
        classes: The number of logits in a row.
        chunks: The axis of the rows that is divided, and into how many parts.
    """

    formula: Formula
    results: tuple[int, ...]
    layouts: tuple[tuple[Layout, tuple[int, ...]], ...]
    half: Any
    hidden_axis: int
    matrix_axis: int
    slices: tuple[Any, ...]
    rows: tuple[int, ...]
    classes: int
    chunks: tuple[int, int]


def choose_chunks(rows: Sequence[int], width: int) -> tuple[int, int]:
    """The axis to divide and the number of parts: one, if the logits are no larger than the matrix.

    Each chunk reads and writes the matrix's whole gradient, which 2048 rows of arithmetic hide. More than 16 chunks
    would leave each device too few rows when the batch is sharded.
    """
    total = math.prod(rows)
    wanted = math.ceil(total / max(total / 16, min(2048, max(total / 4, width))))
    axis = max(range(len(rows)), key=lambda i: (min(rows[i], wanted), i))
    exact = [n for n in range(wanted, 2 * wanted) if rows[axis] % n == 0]
    return axis, exact[0] if exact else min(wanted, rows[axis])


def reduce_rows(spec: Spec, tail: Graph | None, hidden: Any, matrix: Any, *rest: Any) -> list[jax.Array]:
    """The rows' results and, if there is a `tail` that sums them, their total."""
    hidden = jnp.moveaxis(hidden, spec.hidden_axis, -1)
    for bounds in spec.slices:
        hidden = hidden[tuple(slice(*bound) for bound in bounds)]
    count = len(spec.formula.inputs)
    hidden, matrix = hidden.reshape(*spec.rows, -1).astype(jnp.float32), matrix.astype(jnp.float32)
    matrix = jax.lax.slice_in_dim(matrix, 0, spec.classes, axis=1 - spec.matrix_axis)
    inputs = spec.formula.arrange(rest[:count]) | _centred(hidden, matrix, spec.matrix_axis)
    inputs = dict(zip(inputs, vary_alike(*inputs.values())))

    def finish(values: Sequence[Any], others: Sequence[Any]) -> list[Any]:
        results = [layout(x).sum(summed) if summed else layout(x) for x, (layout, summed) in zip(values, spec.layouts)]
        return [*results, *(run_tail(tail, [*results, *others]) if tail else ())]

    def run(inputs: Mapping[int, Any], others: Sequence[Any]) -> list[Any]:
        return finish(_sweep(spec, (), inputs, {})[0], others)

    def pull(values: Sequence[Any], others: Sequence[Any], cotangents: Mapping[int, Any]) -> tuple[dict[int, Any], Any]:
        """The cotangents of the rows' results and of the tail's other inputs."""
        _, pullback = jax.vjp(lambda *args: pick(finish(*args), cotangents), list(values), list(others))
        of_values, of_others = pullback(tuple(cotangents.values()))
        return {i: ct for i, ct in enumerate(of_values) if ct.dtype != jax.dtypes.float0}, of_others

    def forward(inputs: Any, others: Any) -> tuple[list[Any], Any]:
        active = tuple(op for op, x in inputs.items() if x.perturbed)
        inputs, others = custom_vjp_primal_tree_values((inputs, others))
        weights: dict[int, Any] = {}
        if tail:
            row = inputs[_HIDDEN][..., :1]
            zeros = [jnp.zeros_like(row, x.dtype) for x in jax.eval_shape(lambda: _sweep(spec, (), inputs, {})[0])]
            weights, _ = pull(zeros, others, {len(zeros): jnp.ones_like(finish(zeros, others)[-1])})
        values, gradients = _sweep(spec, active if tail else (), inputs, weights)
        return finish(values, others), (inputs, others, values, {active: gradients})

    def backward(residuals: Any, cotangents: Sequence[Any]) -> tuple[Any, Any]:
        inputs, others, values, computed = residuals
        ((active, gradients),) = computed.items()
        given = {
            i: ct
            for i, ct in enumerate(cotangents)
            if not isinstance(ct, SymbolicZero) and ct.dtype != jax.dtypes.float0
        }
        weights, of_others = pull(values, others, given)
        factor = cotangents[-1]
        if not tail or list(given) != [len(values)]:
            gradients, factor = _sweep(spec, active, inputs, weights)[1], 1.0
        return {
            op: (gradients[op] * factor).astype(x.dtype) if op in active else None for op, x in inputs.items()
        }, of_others

    fun = jax.custom_vjp(run)
    fun.defvjp(forward, backward, symbolic_zeros=True)
    return fun(inputs, list(rest[count:]))


def _centred(hidden: jax.Array, matrix: jax.Array, matrix_axis: int) -> dict[int, jax.Array]:
    """The parts of the logits. What all classes share is often far the largest, and stays in float32."""
    centre = jax.lax.stop_gradient(matrix.mean(1 - matrix_axis, keepdims=True))
    offset = (hidden * jax.lax.broadcast_to_rank(centre.ravel(), hidden.ndim)).sum(-1, keepdims=True)
    # XLA would align the classes itself, by copying the matrix, its gradient and the logits for every chunk.
    padding = put([(0, 0)] * 2, [1 - matrix_axis], [(0, -matrix.shape[1 - matrix_axis] % _ALIGNMENT)])
    return {_HIDDEN: hidden, _MATRIX: jnp.pad(matrix - centre, padding), _OFFSET: offset}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _sweep(spec: Spec, active: Sequence[int], *args: Any) -> Any:
    """`_loop`, sealed from partial evaluation, which would hoist broadcasts out of it and fill a chunk with each."""
    loop = functools.partial(_loop, spec, active)
    sealed = jax.custom_jvp(lambda *args: loop(*args))
    sealed.defjvp(functools.partial(jax.jvp, loop))
    return sealed(*args)


def _loop(spec: Spec, active: Sequence[int], inputs: Mapping[int, Any], weights: Mapping[int, Any]) -> Any:
    """The rows' results; and the gradients of their weighted sum for the `active` inputs."""
    axis, count = spec.chunks
    per_row = {op for op, x in inputs.items() if op != _MATRIX and x.shape[axis] > 1}
    room = headroom(spec.half)
    inputs = {op: x.astype(spec.half) if op in (_HIDDEN, _MATRIX) else x for op, x in inputs.items()}
    sides = [op for op in active if op not in (_HIDDEN, _MATRIX)]
    matrix = "dv" if spec.matrix_axis == 0 else "vd"
    product = functools.partial(rounded_einsum, half=spec.half)

    def chunk(totals: Mapping[int, Any], part: Any) -> tuple[Any, Any]:
        given, cotangents = {**inputs, **part[0]}, part[1]
        logits = product(f"...d,{matrix}->...v", given[_HIDDEN] / room, given[_MATRIX], result=spec.half)
        logits = logits.astype(jnp.float32) * room

        def row_wise(logits: Any, sides: Mapping[int, Any]) -> tuple[Any, Any]:
            known = {**given, **sides}
            values = spec.formula.run(known | {_LOGITS: logits[..., : spec.classes] + known[_OFFSET]}, spec.results)
            return {i: values[i] for i in cotangents}, values

        if not active:
            return totals, (row_wise(logits, {})[1], {})
        _, pullback, values = jax.vjp(row_wise, logits, {op: given[op] for op in sides}, has_aux=True)
        dlogits, found = pullback(cotangents)
        dlogits = dlogits.astype(spec.half)
        if _HIDDEN in active:
            found[_HIDDEN] = product(f"...v,{matrix}->...d", dlogits, given[_MATRIX], result=jnp.float32)
        if _MATRIX in active:
            found[_MATRIX] = product(f"...v,...d->{matrix}", dlogits, given[_HIDDEN], result=jnp.float32)
        return {op: total + found[op] for op, total in totals.items()}, (
            values,
            {op: found[op] for op in found if op in per_row},
        )

    totals = {op: jnp.zeros_like(inputs[op], jnp.float32) for op in active if op not in per_row}
    parts = (
        {op: _divide(inputs[op], axis, count, "edge") for op in per_row},
        {i: _divide(w, axis, count, "constant") for i, w in weights.items()},
    )
    totals, stacked = jax.lax.scan(chunk, totals, parts)
    values, gradients = jax.tree.map(lambda x: _join(x, axis, spec.rows[axis]), stacked)
    return values, gradients | totals


def _divide(x: jax.Array, axis: int, count: int, padding: str) -> jax.Array:
    """Deals the rows out in turn, so that every chunk is spread over the devices as the whole is."""
    if short := -x.shape[axis] % count:
        x = jnp.pad(x, put([(0, 0)] * x.ndim, [axis], [(0, short)]), padding)
    return jnp.moveaxis(x.reshape(*x.shape[:axis], -1, count, *x.shape[axis + 1 :]), axis + 1, 0)


def _join(x: jax.Array, axis: int, length: int) -> jax.Array:
    x = jnp.moveaxis(x, 0, axis + 1)
    return jax.lax.slice_in_dim(x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :]), 0, length, axis=axis)
