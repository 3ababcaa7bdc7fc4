"""Attention through cuDNN, on one device or one shard.

JAX's public function is traced, so that its checks and settings apply, and then run with the bare kernels in place
of JAX's own partitioning, which raises on layouts that it does not expect.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mpjax._base.internals import CUDNN_FORWARD, CUDNN_KERNELS, cudnn_kernel_params
from mpjax._transform.ir.flatten import flatten
from mpjax._transform.ir.graph import Graph, Step, as_written, evaluate
from mpjax._transform.ir.subsets import put
from mpjax._transform.ops.target import has_capability

MAX_HEAD_SIZE = 256  # half that before Hopper


def can_run(config: Any, avals: Sequence[Any]) -> bool:
    """Whether cuDNN is installed and takes these shapes on this card, backward pass included."""
    q, k, v, *rest = (jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals)
    if not all(isinstance(dim, int) and dim for dim in (*q.shape, *k.shape)) or not has_capability(8, 0):
        return False
    if q.shape[-1] > (MAX_HEAD_SIZE if has_capability(9, 0) else MAX_HEAD_SIZE // 2):
        return False
    try:
        jax.eval_shape(lambda *args: forward(config, *args), q, k, v, *rest[3 * (len(rest) > 2) :])
    except (NotImplementedError, RuntimeError):
        return False
    return True


def forward(config: Any, q: Any, k: Any, v: Any, *bias: Any) -> list[jax.Array]:
    """The output and the rows' log-sum-exp."""
    args = _merged(config, q, k, v, *bias)
    graph = _trace(config, args)
    kernel = next(step for step in graph.steps if step.primitive is CUDNN_FORWARD)
    out, normaliser = evaluate(
        Graph(graph.inputs, graph.steps, kernel.outvars, graph.constants).pruned(), [args[0], *args], _bare
    )
    return [_like(q, out), normaliser.swapaxes(1, 2)[:, : q.shape[-4]].reshape(q.shape[:-1])]


def backward(config: Any, q: Any, k: Any, v: Any, out: Any, normaliser: Any, cotangent: Any, *bias: Any) -> list[Any]:
    """The gradients of the queries, keys, values and, if asked, the bias."""
    args = _merged(config, q, k, v, *bias)
    out, normaliser, cotangent = (_as_queries(x, bool(bias)) for x in (out, normaliser[..., None], cotangent))

    def run(step: Step, operands: Sequence[Any]) -> Sequence[Any]:
        if step.primitive is CUDNN_FORWARD:  # it has run already
            return out, normaliser[..., 0].swapaxes(1, 2)
        return _bare(step, operands, config.bias_gradient)

    dq, dk, dv, *dbias = evaluate(_trace(config, args), [cotangent, *args], run)
    gradients = [_like(q, dq), *(x[:, : k.shape[-3]].reshape(k.shape) for x in (dk, dv))]
    if config.bias_gradient:
        shape = _bias_shape(config, q, bias[0])
        total = dbias[0][..., : shape[-2], : shape[-1]].astype(jnp.float32).reshape(shape)
        gradients.append(total.sum([i for i, dim in enumerate(bias[0].shape) if dim == 1], keepdims=True))
    return gradients


def floor(half: Any) -> float:
    """The bias that hides a key. cuDNN needs a finite one."""
    return -6e4 if half == jnp.float16 else -(2.0**40)


def padded(x: Any, axis: int, length: int, fill: float = 0.0) -> jax.Array:
    """`x`, filled up to `length` along `axis`."""
    padding = put([(0, 0)] * x.ndim, [axis % x.ndim], [(0, length - x.shape[axis])])
    return x if x.shape[axis] == length else jnp.pad(x, padding, constant_values=fill)


def _bias_shape(config: Any, q: Any, bias: Any) -> tuple[int, ...]:
    """cuDNN broadcasts a bias over the whole batch or over all heads, and its gradient needs every head."""
    batch, heads = bias.shape[:-4], bias.shape[-4:-2]
    every_head = config.bias_gradient or math.prod(heads) > 1
    return (
        *(q.shape[:-4] if math.prod(batch) > 1 else batch),
        *(q.shape[-3:-1] if every_head else heads),
        *bias.shape[-2:],
    )


def _merged(config: Any, q: Any, k: Any, v: Any, *bias: Any) -> list[Any]:
    """The operands with one batch axis and one axis of heads. With a bias, cuDNN needs even lengths."""
    args = [_as_queries(q, bool(bias)), *(_as_queries(x[..., None, :], bool(bias)) for x in (k, v))]
    for x in bias:
        shape = _bias_shape(config, q, x)
        x = jnp.broadcast_to(x.astype(q.dtype), shape).reshape(math.prod(shape[:-4]), -1, *shape[-2:])
        args.append(_even(_even(x, 3, floor(q.dtype)), 2))
    return args


def _as_queries(x: Any, even: bool) -> jax.Array:
    x = x.reshape(-1, x.shape[-4], x.shape[-3] * x.shape[-2], x.shape[-1])
    return _even(x, 1) if even else x


def _like(q: Any, x: Any) -> jax.Array:
    return x[:, : q.shape[-4]].reshape(q.shape)


def _even(x: Any, axis: int, fill: float = 0.0) -> jax.Array:
    return padded(x, axis, x.shape[axis] + x.shape[axis] % 2, fill)


def _trace(config: Any, args: Sequence[Any]) -> Graph:
    """The graph from a cotangent and `args` to the gradients."""

    def attention(*args: Any) -> jax.Array:
        window = None if config.window is None else (config.window - 1, 0)
        return jax.nn.dot_product_attention(
            *args, scale=config.scale, is_causal=config.causal, local_window_size=window, implementation="cudnn"
        )

    def gradients(cotangent: Any, *args: Any) -> Any:
        return jax.vjp(attention, *args)[1](cotangent)[: 3 + config.bias_gradient]

    # JAX means to refuse odd lengths only with a bias, but counts its own empty placeholder as one; and it refuses
    # wide heads when compiling without a card. The graph holds neither size, so one for other sizes serves.
    types = [jax.eval_shape(lambda x: _even(x, 1)[..., :8], x) for x in (args[0], *args[:3])]
    return flatten(jax.make_jaxpr(gradients)(*types, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in args[3:])))


def _bare(step: Step, operands: Sequence[Any], bias_gradient: bool = False) -> Sequence[Any]:
    if step.primitive not in CUDNN_KERNELS:
        return as_written(step, operands)
    # JAX computes the gradient of any bias, though that of a mask is as large as the scores and is never read.
    results = CUDNN_KERNELS[step.primitive].bind(*operands, **cudnn_kernel_params(step.params, bias_gradient))
    return [*results, None][: len(step.outvars)]
