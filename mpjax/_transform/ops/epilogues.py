"""Biases, activations and sums after a product, in the forms that cost XLA the fewest passes over memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from mpjax._base.dtypes import F32
from mpjax._transform.ops.define import define
from mpjax._transform.ops.halves import plus_rounded, sum_of_tangents
from mpjax._transform.ops.target import Target

# Names an activation's derivative, which storage may keep for the backward pass's matmul to multiply by.
SLOPE = "mpjax.slope"


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def biased(half: Any, add: Callable[..., Any], x: jax.Array, *terms: jax.Array) -> jax.Array:
    """The float32 result `x` of a product plus some terms, with a half cotangent.

    `add` is `jnp.add` for a float32 sum, or `add_in_matmul` or `add_in_convolution` for one in half.
    """
    return add(x, *terms).astype(F32)


def _biased_jvp(half: Any, add: Callable[..., Any], primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return add(*primals).astype(F32), sum_of_tangents(half, *tangents).astype(F32)


biased.defjvp(_biased_jvp, symbolic_zeros=True)


def add_in_convolution(half: Any, x: Any, *terms: Any) -> jax.Array:
    """A sum in half, which is the only form that cuDNN takes into a convolution."""
    return jax.lax.optimization_barrier(functools.reduce(plus_rounded, terms, x.astype(half)))


def add_in_matmul(half: Any, x: Any, bias: Any) -> jax.Array:
    """A sum in half, for a bias on the last axes, in the form that cuBLASLt takes into a matmul."""
    return _bias.bind(x.astype(half), bias)


def spans_rows(bias: Sequence[int], shape: Sequence[int]) -> bool:
    """Whether a bias of the first shape spans exactly the last axes of the second."""
    start = next((i for i, dim in enumerate(bias) if dim != 1), len(bias))
    return start < len(bias) and bias[start:] == shape[start:]


def _as_matrix(target: Target, x: Any, bias: Any) -> Callable[..., Any] | None:
    """XLA matches a bias only on a matrix. On a mesh, merging a sharded sequence into the batch would gather it."""
    if not target.is_cuda or target.partitioned or not spans_rows(bias.shape, x.shape):
        return None
    return lambda x, bias: plus_rounded(x.reshape(-1, bias.size), bias.reshape(1, -1)).reshape(x.shape)


_bias = define(
    "epilogue_bias",
    plus_rounded,
    lambda x, _: x,
    backend=_as_matrix,
    batch=lambda args, dims: (jax.vmap(plus_rounded, tuple(dims))(*args), 0),
)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def activated(half: Any, function: Callable[..., Any], x: Any, biases: Sequence[Any], scalars: Sequence[Any]) -> Any:
    """`function(x + bias, *scalars)` in float32, rounded to half. Its derivative is one multiplication in half."""
    return function(sum(biases, x), *scalars).astype(half)


def _activated_jvp(half: Any, function: Callable[..., Any], primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x, biases, scalars), (dx, dbiases, dscalars) = primals, tangents
    args, terms = [sum(biases, x), *scalars], []

    def along(i: int, tangent: Any) -> Any:
        return jax.jvp(lambda arg: function(*args[:i], arg, *args[i + 1 :]), (args[i],), (tangent,))[1]

    if not all(isinstance(tangent, SymbolicZero) for tangent in (dx, *dbiases)):
        total = sum_of_tangents(half, dx, *dbiases)
        terms.append(total * checkpoint_name(along(0, jnp.ones_like(args[0])).astype(total.dtype), SLOPE))
    terms += [along(i, t) for i, t in enumerate(dscalars, start=1) if not isinstance(t, SymbolicZero)]
    return function(*args).astype(half), functools.reduce(jnp.add, [term.astype(half) for term in terms])


activated.defjvp(_activated_jvp, symbolic_zeros=True)
