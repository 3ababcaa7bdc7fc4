"""Runs a ragged dot as batched matmuls over tiles, in whichever order its axes are written."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from mpjax._base.dtypes import F32
from mpjax._transform.ir.graph import Rewrite, Step
from mpjax._transform.ir.match import Mismatch
from mpjax._transform.ir.primitives import dot_dimensions, free_axes, size
from mpjax._transform.ops.grouped import Types, by_group, per_group
from mpjax._transform.rules.precision import Reason
from mpjax._transform.rules.rule import Context, Rule


def _match(context: Context, step: Step) -> Sequence[Step]:
    numbers = step.params["ragged_dot_dimension_numbers"]
    (ragged,), (summed, batch) = numbers.lhs_ragged_dimensions, dot_dimensions(step)
    types = _types(step)
    if types is None or ragged in batch[0] or not all(map(size, step.invars)):  # ragged batches are a plain dot
        return []
    if step.params["group_offset"] is not None:
        raise Mismatch("it has a group_offset")
    if not all(isinstance(dim, int) for atom in step.invars for dim in atom.aval.shape):
        raise Mismatch("its shapes are symbolic")
    left, right = free_axes(step, 0), [i for i in free_axes(step, 1) if i not in numbers.rhs_group_dimensions]
    aval, is_summed = step.outvars[0].aval, ragged in summed[0]
    # The axes of the ragged one's kind that come before it have sizes of their own. Those after it lengthen a row.
    kin = summed[0] if is_summed else left
    cut = list(kin).index(ragged)

    def apply(a: Any, b: Any, sizes: Any) -> list[Any]:
        shared, outer = ([a.shape[i] for i in axes] for axes in (batch[0], kin[:cut]))
        sizes = sizes.astype(jnp.int32) * math.prod(a.shape[i] for i in kin[cut + 1 :])
        sizes = jnp.broadcast_to(sizes, (*shared, *outer, sizes.shape[-1]))
        if is_summed:
            x = _merged(a, [*batch[0], *kin[:cut]], kin[cut:], left)
            y = _merged(b, [*batch[1], *summed[1][:cut]], summed[1][cut:], right)
            sums = per_group(x, y, sizes, types._replace(result=F32)).sum(range(len(shared), len(shared) + cut))
            result = jnp.moveaxis(sums, len(shared), 0)
        else:
            x = _merged(a, [*batch[0], *kin[:cut]], kin[cut:], summed[0])
            matrices = _merged(b, [*batch[1], *numbers.rhs_group_dimensions], summed[1], right)
            matrices = jnp.expand_dims(matrices, range(len(shared), len(shared) + cut))
            result = by_group(x, jnp.broadcast_to(matrices, (*sizes.shape, *matrices.shape[-2:])), sizes, types)
        return [result.reshape(aval.shape).astype(aval.dtype)]

    return [Rewrite.of(step, apply, detail=f"{step.invars[2].aval.shape[-1]} groups, in tiles")]


def _types(step: Step) -> Types | None:
    a, b, result = (np.dtype(atom.aval.dtype) for atom in (*step.invars[:2], *step.outvars))
    if rounding := step.rounding:
        first, second = (rounding.half if half else F32 for half in rounding.half_gradients)
        return Types(rounding.half, rounding.result, (first, second))
    return Types(a, result) if step.reason in (Reason.ALREADY_HALF, Reason.KEEP) and a == b else None


def _merged(x: Any, leading: Sequence[int], *merged: Sequence[int]) -> Any:
    """`x` with the axes `leading` in front, and then one axis for each list in `merged`."""
    shape = [*(x.shape[i] for i in leading), *(math.prod(x.shape[i] for i in axes) for axes in merged)]
    return jnp.transpose(x, [*leading, *(i for axes in merged for i in axes)]).reshape(shape)


EXPERTS = Rule(
    "experts",
    "multiplies each group of a ragged dot by itself, in tiles; it rounds as any product does",
    {"ragged_dot_general"},
    _match,
    is_kernel=True,
)
