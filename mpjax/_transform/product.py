"""The rounded product: a primitive that rounds its operands at the point of use.

Plain casts around a dot would round a weight's gradient to half before it is summed, and `jax.custom_vjp` would
lose forward mode. So each product has a twin that takes float32 operands and rounds them in its lowering. Its
transpose and batching rules are read off the stock primitive's.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from mpjax._base import internals
from mpjax._base.dtypes import short_name
from mpjax._transform import fp8
from mpjax._transform.flatten import flatten
from mpjax._transform.graph import Step, as_written, evaluate
from mpjax._transform.primitives import PRODUCTS

F32 = np.dtype(np.float32)


def headroom(half: Any) -> float:
    """How many times too small to compute a half result that stands in for a float32 one, for the sake of range."""
    return 16.0 if half == jnp.float16 else 1.0


@dataclasses.dataclass(frozen=True, repr=False)
class Rounding:
    """How one product rounds.

    Attributes:
        half: The type of the operands.
        result: The type in which the result leaves the kernel. Sums accumulate in float32 regardless.
        half_gradients: For each operand, whether its gradient leaves the backward kernel in half.
        fp8: The 8-bit types to which the operands are rounded further, if they are.
        measured: For each 8-bit operand, whether its largest magnitude is the one passed after the operands. A
            linear program cannot measure a tangent or cotangent, so the lowering does.
        backward: Whether the product belongs to the backward pass.
        accumulates: Whether the result is float32 only so that the kernel can add it to a residual stream.
    """

    half: np.dtype
    result: np.dtype
    half_gradients: tuple[bool, bool] = (False, False)
    fp8: tuple[Any, Any] | None = None
    measured: tuple[bool, ...] = (True, True)
    backward: bool = False
    accumulates: bool = False

    def __repr__(self) -> str:
        return f"{'fp8' if self.fp8 else short_name(self.half)}->{short_name(self.result)}"


@dataclasses.dataclass(frozen=True, repr=False)
class Stock:
    """A stock product with its parameters."""

    primitive: Primitive
    params: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, eqn: Step) -> "Stock":
        return cls(eqn.primitive, tuple((eqn.params | {"precision": None, "preferred_element_type": None}).items()))

    def __call__(self, *operands: Any, **changes: Any) -> jax.Array:
        return self.primitive.bind(*operands, **(dict(self.params) | changes))

    def __repr__(self) -> str:
        return str(dict(self.params).get("dimension_numbers", ""))


def rounded_product(stock: Stock, rounding: Rounding, *operands: Any) -> jax.Array:
    """`stock(*operands)` on rounded operands, with a result of type `rounding.result`."""
    if rounding.fp8 and len(operands) == 2:
        operands = (*operands, *map(fp8.magnitude, operands))
    return _TWINS[stock.primitive.name].bind(*operands, stock=stock, rounding=rounding)


def rounded_einsum(subscripts: str, a: Any, b: Any, half: Any, result: Any) -> jax.Array:
    """`jnp.einsum` of two operands that are rounded to `half`."""
    return _reround(_einsum(subscripts), Rounding(np.dtype(half), np.dtype(result)), [a, b])


@functools.cache
def _einsum(subscripts: str) -> Callable[..., Any]:
    return functools.partial(jnp.einsum, subscripts)


def stock_of(primitive: Primitive, params: dict[str, Any]) -> Stock | None:
    """The stock product behind an equation, if that is a rounded product."""
    return params["stock"] if primitive in _TWINS.values() else None


def _bind(stock: Stock, rounding: Rounding, *operands: Any) -> jax.Array:
    return _TWINS[stock.primitive.name].bind(*operands, stock=stock, rounding=rounding)


def _lower(context: Any, *args: Any, stock: Stock, rounding: Rounding, platform: str | None) -> Any:
    def compute(a: Any, b: Any, *rest: Any) -> jax.Array:
        if rounding.fp8 and fp8.is_available(platform == "cuda"):
            a, b = fp8.rounded(a, b, rest, rounding)
            if platform == "cuda":
                # The default precision selects fast accumulation, which is too coarse for gradients.
                precision = (jax.lax.Precision.HIGHEST,) * 2 if rounding.backward else None
                return stock(a, b, precision=precision, preferred_element_type=rounding.result)
        a, rest = a.astype(rounding.half), () if rounding.fp8 else rest
        if platform == "cuda":
            return _on_cuda(stock, rounding, internals.is_partitioned(context), a, b, *rest)
        if platform == "cpu" and stock.primitive.name == "dot_general" and rounding.result != rounding.half:
            return _wide_dot_on_cpu(stock, rounding.result, a, b.astype(rounding.half))
        return stock(a, b.astype(rounding.half), *rest, preferred_element_type=rounding.result)

    return mlir.lower_fun(compute, multiple_results=False)(context, *args)


def _wide_dot_on_cpu(stock: Stock, result: np.dtype, a: Any, b: Any) -> jax.Array:
    """XLA's CPU runtime can mix types only in the standard axis order, so no transpose may be folded into the dot."""
    (summed_a, summed_b), (batch_a, batch_b) = dict(stock.params)["dimension_numbers"]
    batch, depth = tuple(range(len(batch_a))), len(summed_a)
    summed = tuple(range(a.ndim - depth, a.ndim)), tuple(range(len(batch), len(batch) + depth))
    a = jnp.moveaxis(a, (*batch_a, *summed_a), (*batch, *summed[0]))
    b = jnp.moveaxis(b, (*batch_b, *summed_b), (*batch, *summed[1]))
    fence = jax.lax.optimization_barrier
    return fence(stock(*fence((a, b)), dimension_numbers=(summed, (batch, batch)), preferred_element_type=result))


def _on_cuda(stock: Stock, rounding: Rounding, partitioned: bool, a: Any, b: Any, *rest: Any) -> jax.Array:
    half, result = rounding.half, rounding.result
    if stock.primitive.name == "conv_general_dilated":
        # cuDNN has no float32 result for half operands: XLA would run the whole convolution in float32.
        room = headroom(half) if result != half and not rounding.backward else 1.0
        return stock(a / room, b.astype(half)).astype(result) * room
    # XLA would merge dots that share an operand, and then copy their results and cotangents apart and together.
    # On a mesh the barrier would cost more, since each dot would gather that operand for itself.
    b = b.astype(half)
    if stock.primitive.name == "dot_general" and not partitioned and not dict(stock.params)["dimension_numbers"][1][0]:
        a, b = jax.lax.optimization_barrier((a, b))
    # Under tensor parallelism a float32 result would double the traffic between cards.
    emitted = half if rounding.accumulates and partitioned else result
    return stock(a, b, *rest, preferred_element_type=emitted).astype(result)


def _abstract(a: Any, b: Any, *rest: Any, stock: Stock, rounding: Rounding) -> Any:
    operands = [aval.update(dtype=rounding.half, weak_type=False) for aval in (a, b)]
    params = dict(stock.params) | {"preferred_element_type": rounding.result}
    return stock.primitive.abstract_eval(*operands, *(() if rounding.fp8 else rest), **params)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, stock: Stock, rounding: Rounding) -> tuple[Any, Any]:
    a, b = (jnp.asarray(x).astype(rounding.half) for x in primals[:2])  # what the backward pass keeps is half
    terms = []
    for side, tangent in enumerate(tangents[:2]):
        if not isinstance(tangent, ad.Zero):
            linear = dataclasses.replace(rounding, measured=tuple(_with(rounding.measured, side, False)))
            terms.append(_bind(stock, linear, *_with((a, b), side, tangent), *primals[2:]))
    result = _bind(stock, rounding, a, b, *primals[2:])
    return result, functools.reduce(jax.lax.add, terms) if terms else ad.Zero(jax.typeof(result).to_tangent_aval())


def _with(items: Sequence[Any], index: int, item: Any) -> list[Any]:
    return [*items[:index], item, *items[index + 1 :]]


def _transpose(cotangent: Any, *operands: Any, stock: Stock, rounding: Rounding) -> list[Any]:
    nothing = [None] * len(operands)
    if isinstance(cotangent, ad.Zero):
        return nothing
    side = 0 if ad.is_undefined_primal(operands[0]) else 1
    aval, known = operands[side].aval, jnp.asarray(operands[1 - side]).astype(rounding.half)
    result = rounding.half if rounding.half_gradients[side] else np.dtype(aval.dtype)
    backward, rest = Rounding(rounding.half, result, backward=True), operands[2:]
    magnitudes: list[Any] = []
    if rounding.fp8:  # a dot's transposes both take the cotangent first
        formats, measured = (fp8.GRADIENT, fp8.FORWARD), (False, rounding.measured[1 - side])
        backward = dataclasses.replace(backward, fp8=formats, measured=measured)
        magnitudes, rest = [rest[1 - side]] * 2, ()
    rule = _transposed(stock, side, aval.update(dtype=rounding.half, weak_type=False))
    gradient = _reround(rule, backward, [cotangent.astype(rounding.half), known, *rest], magnitudes)
    return _with(nothing, side, gradient.astype(aval.dtype))


@functools.lru_cache(4096)
def _transposed(stock: Stock, side: int, aval: Any) -> Callable[..., Any]:
    def rule(cotangent: Any, known: Any, *rest: Any) -> Any:
        return jax.linear_transpose(lambda x: stock(*_with((known, known), side, x), *rest), aval)(cotangent)[0]

    return rule


def _batch(operands: Sequence[Any], dims: Sequence[Any], *, stock: Stock, rounding: Rounding) -> tuple[Any, int]:
    if rounding.fp8:  # cuBLASLt takes one scale a tensor, and each example needs its own
        operands, dims, rounding = operands[:2], dims[:2], dataclasses.replace(rounding, fp8=None)
    return _reround(_batched(stock, tuple(dims)), rounding, operands), 0


@functools.lru_cache(4096)
def _batched(stock: Stock, dims: tuple[Any, ...]) -> Callable[..., Any]:
    return jax.vmap(lambda *operands: stock(*operands), dims)


def _reround(rule: Callable[..., Any], rounding: Rounding, args: Sequence[Any], extra: Sequence[Any] = ()) -> Any:
    """Runs `rule`, which moves axes around one stock product, with the twin in that product's place."""

    def run(step: Step, operands: Sequence[Any]) -> Sequence[Any]:
        if step.primitive.name in PRODUCTS:
            return [_bind(Stock.of(step), rounding, *operands, *extra)]
        return as_written(step, operands)

    avals = [jax.typeof(x) for x in args]
    avals[:2] = [aval.update(dtype=rounding.half, weak_type=False) for aval in avals[:2]]
    return evaluate(flatten(jax.make_jaxpr(rule)(*avals)), args, run)[0]


@functools.partial(jax.jit, static_argnames=("stock", "rounding"))
def _eager(*operands: Any, stock: Stock, rounding: Rounding) -> jax.Array:
    return _bind(stock, rounding, *operands)


def _implementation(*operands: Any, **params: Any) -> jax.Array:
    with jax.disable_jit(False):
        return _eager(*operands, **params)


def _twin(name: str) -> Primitive:
    twin = Primitive(f"rounded_{name}")
    twin.def_impl(_implementation)
    twin.def_effectful_abstract_eval(_abstract)
    ad.primitive_jvps[twin] = _jvp
    ad.primitive_transposes[twin] = _transpose
    internals.define_batching(twin, _batch)
    for platform in (None, "cpu", "cuda"):
        mlir.register_lowering(twin, functools.partial(_lower, platform=platform), platform=platform)
    return twin


_TWINS = {name: _twin(name) for name in PRODUCTS}
