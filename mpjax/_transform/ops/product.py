"""The rounded product: a primitive that rounds its operands at the point of use.

Plain casts around a dot would round a weight's gradient to half before it is summed, and `jax.custom_vjp` would
lose forward mode. So each kind of product has a second primitive that takes float32 operands and rounds them in its
lowering. Its transpose and batching rules are read off those of JAX's own.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad

from mpjax._transform.ir.flatten import flatten
from mpjax._transform.ir.formula import vary_alike
from mpjax._transform.ir.graph import Step, as_written, evaluate
from mpjax._transform.ir.primitives import PRODUCTS
from mpjax._transform.ir.subsets import put
from mpjax._transform.ops import fp8, lowering
from mpjax._transform.ops.define import define
from mpjax._transform.ops.halves import half_cotangent
from mpjax._transform.ops.rounding import Rounding, WrittenProduct


def rounded_product(written: WrittenProduct, rounding: Rounding, *operands: Any) -> jax.Array:
    """`written(*operands)` on rounded operands, with a result of type `rounding.result`."""
    return _ROUNDED[written.primitive.name].bind(*operands, written=written, rounding=rounding)


def rounded_einsum(subscripts: str, a: Any, b: Any, half: Any, result: Any) -> jax.Array:
    """`jnp.einsum` of two operands that are rounded to `half`."""
    return _reround(_einsum(subscripts), Rounding(np.dtype(half), np.dtype(result)), vary_alike(a, b))


@functools.cache
def _einsum(subscripts: str) -> Callable[..., Any]:
    return functools.partial(jnp.einsum, subscripts)


def written_product(primitive: Primitive, params: dict[str, Any]) -> WrittenProduct | None:
    """The product, as it was written, behind an equation, if that is a rounded product."""
    return params["written"] if primitive in _ROUNDED.values() else None


def _abstract(a: Any, b: Any, *rest: Any, written: WrittenProduct, rounding: Rounding) -> Any:
    operands = [aval.update(dtype=rounding.half, weak_type=False) for aval in (a, b)]
    params = dict(written.params) | {"preferred_element_type": rounding.result}
    return written.primitive.abstract_eval(*operands, *rounding.own(rest), **params)[0]


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, written: WrittenProduct, rounding: Rounding
) -> tuple[Any, Any]:
    a, b = (jnp.asarray(x).astype(rounding.half) for x in primals[:2])  # what the backward pass keeps is half
    rest, terms = rounding.own(primals[2:]), []
    for side, tangent in enumerate(tangents[:2]):
        if not isinstance(tangent, ad.Zero):
            # The backward pass then stores the other operand's scales, and need not search it again.
            saves = rounding.fp8 and not rounding.backward
            others = [fp8.scales_of(written, 1 - side, jax.lax.stop_gradient((b, a)[side]))] if saves else rest
            terms.append(rounded_product(written, rounding, *_with((a, b), side, tangent), *others))
    result = rounded_product(written, rounding, a, b, *rest)
    if not terms:
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    total = functools.reduce(jax.lax.add, terms)
    # Both backward products read one half cotangent, which one kernel then rounds for both.
    return result, half_cotangent(rounding.half, total) if rounding.fp8 else total


def _with(items: Sequence[Any], index: int, item: Any) -> list[Any]:
    return put(items, [index], [item])


def _transpose(cotangent: Any, *operands: Any, written: WrittenProduct, rounding: Rounding) -> list[Any]:
    side = 0 if ad.is_undefined_primal(operands[0]) else 1
    aval, known = operands[side].aval, jnp.asarray(operands[1 - side]).astype(rounding.half)
    result = rounding.half if rounding.half_gradients[side] else np.dtype(aval.dtype)
    backward = Rounding(rounding.half, result, fp8=rounding.fp8, backward=True, of_kernel=side == 1)
    rule = _transposed(written, side, aval.update(dtype=rounding.half, weak_type=False))
    rest = rounding.own(operands[2:])
    scales = operands[2:] if rounding.fp8 and not rounding.backward else ()
    gradient = _reround(rule, backward, [cotangent.astype(rounding.half), known, *rest], scales)
    return _with([None] * len(operands), side, gradient.astype(aval.dtype))


@functools.lru_cache(4096)
def _transposed(written: WrittenProduct, side: int, aval: Any) -> Callable[..., Any]:
    def rule(cotangent: Any, known: Any, *rest: Any) -> Any:
        return jax.linear_transpose(lambda x: written(*_with((known, known), side, x), *rest), aval)(cotangent)[0]

    return rule


def _batch(
    operands: Sequence[Any], dims: Sequence[Any], *, written: WrittenProduct, rounding: Rounding
) -> tuple[Any, int]:
    if rounding.fp8:  # examples must not share a scale
        rounding, operands, dims = dataclasses.replace(rounding, fp8=False), operands[:2], dims[:2]
    return _reround(_batched(written, tuple(dims)), rounding, operands), 0


@functools.lru_cache(4096)
def _batched(written: WrittenProduct, dims: tuple[Any, ...]) -> Callable[..., Any]:
    return jax.vmap(lambda *operands: written(*operands), dims)


def _reround(rule: Callable[..., Any], rounding: Rounding, args: Sequence[Any], scales: Sequence[Any] = ()) -> Any:
    """Runs `rule`, which moves axes around one product, with that product rounded."""

    def run(step: Step, operands: Sequence[Any]) -> Sequence[Any]:
        if step.primitive.name in PRODUCTS:
            return [rounded_product(WrittenProduct.of(step), rounding, *operands, *scales)]
        return as_written(step, operands)

    avals = [jax.typeof(x) for x in args]
    avals[:2] = [aval.update(dtype=rounding.half, weak_type=False) for aval in avals[:2]]
    return evaluate(flatten(jax.make_jaxpr(rule)(*avals)), args, run)[0]


_ROUNDED = {
    name: define(
        f"rounded_{name}",
        lowering.plain,
        _abstract,
        backend=lowering.best,
        jvp=_jvp,
        transpose=_transpose,
        batch=_batch,
    )
    for name in PRODUCTS
}
