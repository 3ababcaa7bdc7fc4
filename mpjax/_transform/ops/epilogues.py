"""Biases, activations and sums in the forms that XLA moves into a product.

It matches them only in half precision, and after a matmul only on a matrix. Whether leading axes may be merged into
rows is known only when lowering, so the bias and the GELU are primitives.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from mpjax._base.internals import define_batching, is_partitioned
from mpjax._transform.ir.graph import Rewrite, Step
from mpjax._transform.ir.primitives import count
from mpjax._transform.ops.halves import half_cotangent, sum_of_tangents, widened, with_slope

# XLA pads the sides of a matmul to a multiple of 8, and runs one of few rows in a kernel of its own.
_ALIGNMENT = 8
_MIN_ROWS = 128


def biased(half: Any, x: Any, bias: Any) -> jax.Array:
    """`x + bias` in half, for a bias on the last axes. The bias's gradient is still summed in float32."""
    return _bias_p.bind(x.astype(half), bias)


def gelu(x: Any) -> jax.Array:
    """The tanh form of GELU, from half to half. Its derivative is computed in float32."""
    return _gelu_p.bind(x)


@jax.custom_jvp
def relu(x: Any) -> jax.Array:
    """A ReLU whose derivative is read off its result, since the matmul stores nothing else."""
    return jax.lax.optimization_barrier(jnp.maximum(x, 0))


relu.defjvps(lambda tangent, result, _: jnp.where(result > 0, tangent, 0))


def activated(function: Callable[..., Any], x: Any, *scalars: Any) -> jax.Array:
    """Any other activation of a half value, in float32.

    Its value and its derivative share no work. XLA would store a shared tanh in float32, where it can compute
    both, and the bias's gradient, in one kernel.
    """
    value = function(*jax.lax.stop_gradient((widened(x), *scalars)))
    return with_slope(function(x.astype(jnp.float32), *scalars), value, 1.0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def summed(half: Any, x: Any, *terms: Any) -> jax.Array:
    """A convolution's result plus some terms, in half."""
    return jax.lax.optimization_barrier(sum((term.astype(half) for term in terms), x.astype(half)))


@summed.defjvp
def _summed_jvp(half: Any, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return summed(half, *primals), half_cotangent(half, sum_of_tangents(half, *tangents))


def apart_from_matmul(step: Step) -> Step:
    """`step`, for running again on a stored result. With no matmul to join, it would compute in half."""
    if step.primitive is not _gelu_p:
        return step
    return Rewrite.of(step, lambda x: [activated(jax.nn.gelu, x).astype(x.dtype)])


def _bias(x: Any, bias: Any) -> jax.Array:
    return x + bias.astype(x.dtype)


def spans_rows(bias: Sequence[int], shape: Sequence[int]) -> bool:
    """Whether a bias of the first shape spans exactly the last axes of the second."""
    start = next((i for i, dim in enumerate(bias) if dim != 1), len(bias))
    return start < len(bias) and bias[start:] == shape[start:]


def _bias_in_matmul(x: Any, bias: Any) -> jax.Array:
    if not spans_rows(bias.shape, x.shape):  # under `vmap`, each member has its own
        return _bias(x, bias)
    return _bias(x.reshape(-1, bias.size), bias.reshape(1, -1)).reshape(x.shape)


def _bias_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[jax.Array, jax.Array]:
    return _bias_p.bind(*primals), sum_of_tangents(primals[0].dtype, *map(ad.instantiate_zeros, tangents))


def _gelu(x: Any) -> jax.Array:
    return jax.nn.gelu(x.astype(jnp.float32)).astype(x.dtype)


def _gelu_in_matmul(x: Any) -> jax.Array:
    rows = count(x.shape[:-1])
    if rows < _MIN_ROWS or rows % _ALIGNMENT or count(x.shape[-1:]) % _ALIGNMENT:
        return _gelu(x)
    return jax.nn.gelu(x.reshape(-1, x.shape[-1])).reshape(x.shape)


def _define(name: str, plain: Callable[..., Any], in_matmul: Callable[..., Any]) -> Primitive:
    def lower_for_cuda(context: Any, *args: Any) -> Any:
        # Merging a sharded sequence into the batch would gather it.
        return mlir.lower_fun(plain if is_partitioned(context) else in_matmul, False)(context, *args)

    def batch(args: Sequence[Any], dims: Sequence[Any]) -> tuple[Any, int]:
        members = next(x.shape[dim] for x, dim in zip(args, dims) if dim is not None)
        return primitive.bind(*map(batching.bdim_at_front, args, dims, (members, 1))), 0

    primitive = Primitive(name)
    primitive.def_impl(plain)
    primitive.def_abstract_eval(lambda x, *_: x)
    define_batching(primitive, batch)
    mlir.register_lowering(primitive, mlir.lower_fun(plain, False))
    mlir.register_lowering(primitive, lower_for_cuda, platform="cuda")
    return primitive


_bias_p = _define("epilogue_bias", _bias, _bias_in_matmul)
_gelu_p = _define("epilogue_gelu", _gelu, _gelu_in_matmul)
ad.primitive_jvps[_bias_p] = _bias_jvp
ad.defjvp(_gelu_p, lambda tangent, x: jax.jvp(_gelu, (x,), (tangent,))[1])
