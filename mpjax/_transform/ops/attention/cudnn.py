"""Attention through cuDNN, on one device or one shard.

JAX's public function is traced, so that its checks and settings apply, and then run with the bare kernels in place
of JAX's own partitioning, which raises on layouts that it does not expect.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mpjax._base.internals import CUDNN_FORWARD, CUDNN_KERNELS, cudnn_kernel_params
from mpjax._transform.ir.flatten import flatten
from mpjax._transform.ir.graph import Graph, Step, as_written, evaluate
from mpjax._transform.ops.attention.layout import floor, padded, summed_like
from mpjax._transform.ops.kernel import Arrays
from mpjax._transform.ops.target import Target

# A launch grid holds no more heads or examples than this.
_MAX_GRID = 65535


def can_run(target: Target, config: Any, q: Any, k: Any) -> bool:
    """Whether cuDNN takes these shapes on this card, backward pass included."""
    has_shape = all(isinstance(dim, int) and dim for dim in (*q.shape, *k.shape))
    return (
        has_shape
        and math.prod(q.shape[-3:-1]) <= _MAX_GRID
        and target.takes_attention(q.shape[-1], config.bias_gradient)
    )


def forward(config: Any, **operands: Any) -> list[jax.Array]:
    """The output and the rows' log-sum-exp."""

    def run(args: Arrays) -> Sequence[Any]:
        graph = _trace(config, args)
        kernel = next(step for step in graph.steps if step.primitive is CUDNN_FORWARD)
        only = Graph(graph.inputs, graph.steps, kernel.outvars, graph.constants).pruned()
        return evaluate(only, jax.tree.leaves((args["q"], args)), _bare)

    q, (out, normaliser) = operands["q"], _in_grids(run, _merged(config, operands))
    length = q.shape[-4]
    return [
        out[:, :length].reshape(q.shape),
        normaliser[..., :length].reshape(*q.shape[:-4], *q.shape[-3:-1], length, 1),
    ]


def backward(config: Any, **operands: Any) -> list[jax.Array]:
    """The gradients of the queries, keys, values and, if asked, the bias."""

    def run(args: Arrays) -> Sequence[Any]:
        out, normaliser, pull = (args.pop(name) for name in ("out", "normaliser", "pull"))

        def run_step(step: Step, given: Sequence[Any]) -> Sequence[Any]:
            has_run = step.primitive is CUDNN_FORWARD
            return (out, normaliser) if has_run else _bare(step, given, config.bias_gradient)

        return evaluate(_trace(config, args), jax.tree.leaves((pull, args)), run_step)

    q, k, args = operands["q"], operands["k"], _merged(config, operands)
    dq, dk, dv, *dbias = _in_grids(run, args)
    gradients = [dq[:, : q.shape[-4]].reshape(q.shape), *(x[:, : k.shape[-3]].reshape(k.shape) for x in (dk, dv))]
    if config.bias_gradient:
        shape = _bias_shape(config, q, operands["bias"])
        total = dbias[0][..., : shape[-2], : shape[-1]].astype(jnp.float32)
        total = total.sum(0) if len(args["bias"]) == 1 else total  # each launch has its own
        gradients.append(summed_like(total.reshape(shape), operands["bias"]))
    return gradients


def _in_grids(run: Callable[[Arrays], Sequence[Any]], args: Arrays) -> list[jax.Array]:
    """Runs a batch that is too large for one launch in several."""
    starts = range(0, len(args["q"]), _MAX_GRID)
    parts = [
        run({name: x[start : start + _MAX_GRID] if len(x) > 1 else x for name, x in args.items()}) for start in starts
    ]
    return [jnp.concatenate(results) for results in zip(*parts)]


def _bias_shape(config: Any, q: Any, bias: Any) -> tuple[int, ...]:
    """cuDNN broadcasts a bias over the whole batch or over all heads, and its gradient needs every head."""
    batch, heads = bias.shape[:-4], bias.shape[-4:-2]
    every_head = config.bias_gradient or math.prod(heads) > 1
    return (
        *(q.shape[:-4] if math.prod(batch) > 1 else batch),
        *(q.shape[-3:-1] if every_head else heads),
        *bias.shape[-2:],
    )


def _merged(config: Any, operands: Arrays) -> Arrays:
    """The operands with one batch axis and one axis of heads, and of lengths that are safe."""
    q, has_bias = operands["q"], "bias" in operands
    batch, queries, keys = math.prod(q.shape[:-4]), q.shape[-4], operands["k"].shape[-3]
    if has_bias:
        # A bias needs even lengths. With one, 64 keys past a multiple of 128 are reported to give NaN in the gradient.
        queries, keys = queries + queries % 2, keys + keys % 2
        keys += 64 * (keys % 128 == 64)
        queries = keys if config.causal else queries
    args = {}
    for name, x in operands.items():
        if name == "bias":
            shape = _bias_shape(config, q, x)
            x = jnp.broadcast_to(x.astype(q.dtype), shape).reshape(math.prod(shape[:-4]), -1, *shape[-2:])
            args[name] = padded(padded(x, 3, keys, floor(q.dtype)), 2, queries)
        elif name in ("lengths", "queries"):
            args[name] = jnp.broadcast_to(x[..., 0, 0, 0, 0], q.shape[:-4]).ravel()
        elif name == "normaliser":
            args[name] = padded(x.reshape(batch, -1, q.shape[-4]), 2, queries)
        else:
            x = x[..., None, :] if name in "kv" else x
            args[name] = padded(x.reshape(batch, x.shape[-4], -1, x.shape[-1]), 1, keys if name in "kv" else queries)
    if "lengths" in args:
        args["queries"] = jnp.minimum(args.get("queries", jnp.full_like(args["lengths"], queries)), queries)
    return args


def _trace(config: Any, args: Arrays) -> Graph:
    """The graph from a cotangent and the leaves of `args` to the gradients."""

    def gradients(pull: Any, args: Arrays) -> Any:
        def attention(*smooth: Any) -> jax.Array:
            return jax.nn.dot_product_attention(
                *smooth,
                scale=config.scale,
                is_causal=config.causal,
                query_seq_lengths=args.get("queries"),
                key_value_seq_lengths=args.get("lengths"),
                local_window_size=None if config.window is None else (config.window - 1, 0),
                implementation="cudnn",
            )

        smooth = [args[name] for name in ("q", "k", "v", "bias") if name in args]
        return jax.vjp(attention, *smooth)[1](pull)[: 3 + config.bias_gradient]

    # JAX means to refuse odd lengths only with a bias, but counts its own empty placeholder as one; and it refuses
    # wide heads when compiling without a card. The graph holds neither size, so one for other sizes serves.
    types = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in args.items()}
    for name in "qkv":
        batch, length, heads, _ = args[name].shape
        types[name] = jax.ShapeDtypeStruct((batch, length + length % 2, heads, 8), args[name].dtype)
    return flatten(jax.make_jaxpr(gradients)(types["q"], types))


def _bare(step: Step, operands: Sequence[Any], bias_gradient: bool = False) -> Sequence[Any]:
    if step.primitive not in CUDNN_KERNELS:
        return as_written(step, operands)
    # JAX computes the gradient of any bias, though that of a mask is as large as the scores and is never read.
    results = CUDNN_KERNELS[step.primitive].bind(*operands, **cudnn_kernel_params(step.params, bias_gradient))
    return [*results, None][: len(step.outvars)]
