"""The forward and backward attention primitives: cuDNN where it can run, and the same arithmetic in XLA elsewhere.

The choice is made when lowering, so one trace serves every platform. See `attention` for the layouts.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from mpjax._base import internals
from mpjax._transform.ops.attention import cudnn
from mpjax._transform.ops.product import rounded_einsum
from mpjax._transform.ops.sharded import per_shard


class Config(NamedTuple):
    """What is fixed about one call."""

    scale: float
    causal: bool
    window: int | None
    bias_gradient: bool = False


def forward(config: Config, q: Any, k: Any, v: Any, bias: Any) -> Sequence[jax.Array]:
    """The output, and each row's log-sum-exp as `[*batch, T, K, G]`."""
    return _forward_p.bind(q, k, v, *([] if bias is None else [bias]), config=config)


def backward(config: Config, *args: Any) -> Sequence[jax.Array]:
    """From `q, k, v, out, normaliser, cotangent, bias`, the gradients of the first three and, if asked, the bias."""
    return _backward_p.bind(*(x for x in args if x is not None), config=config)


def _band(config: Config, queries: jax.Array, keys: int) -> jax.Array:
    behind = queries[:, None] - jnp.arange(keys)[None]
    return (behind >= 0) & (behind < (config.window or keys))


def _scores(config: Config, q: Any, k: Any, bias: Sequence[Any]) -> jax.Array:
    scores = rounded_einsum("...tkgh,...skh->...kgts", q, k, q.dtype, jnp.float32) * config.scale
    if bias:
        scores += bias[0].astype(q.dtype).astype(jnp.float32)
    if config.causal:
        scores = jnp.where(_band(config, jnp.arange(q.shape[-4]), k.shape[-3]), scores, -jnp.inf)
    return scores


def plain_forward(config: Config, q: Any, k: Any, v: Any, *bias: Any) -> list[jax.Array]:
    """`forward`, in XLA."""
    scores = _scores(config, q, k, bias)
    top = jax.lax.stop_gradient(scores.max(-1, keepdims=True))
    exponentials = jnp.exp(scores - top)
    total = exponentials.sum(-1, keepdims=True)
    out = rounded_einsum("...kgts,...skh->...tkgh", exponentials / total, v, q.dtype, q.dtype)
    return [out, jnp.moveaxis((top + jnp.log(total))[..., 0], -1, -3)]


def plain_backward(
    config: Config, q: Any, k: Any, v: Any, out: Any, normaliser: Any, cotangent: Any, *bias: Any
) -> list[jax.Array]:
    """`backward`, in XLA."""
    product = functools.partial(rounded_einsum, half=q.dtype, result=jnp.float32)
    weights = jnp.exp(_scores(config, q, k, bias) - jnp.moveaxis(normaliser, -3, -1)[..., None])
    pulls = product("...tkgh,...skh->...kgts", cotangent, v)
    dscores = weights * (pulls - (weights * pulls).sum(-1, keepdims=True))
    dq = product("...kgts,...skh->...tkgh", dscores, k) * config.scale
    dk = product("...kgts,...tkgh->...skh", dscores, q) * config.scale
    dv = product("...kgts,...tkgh->...skh", weights, cotangent)
    gradients = [x.astype(q.dtype) for x in (dq, dk, dv)]
    if config.bias_gradient:
        gradients.append(dscores.sum([i for i, dim in enumerate(bias[0].shape) if dim == 1], keepdims=True))
    return gradients


def on_each_shard(kernel: Callable[..., Any], config: Config, avals: Sequence[Any]) -> Callable[..., Any]:
    """A forward or backward kernel that XLA may split by batch, by head and by query."""
    batch = [f"b{i}" for i in range(avals[0].ndim - 4)]
    q, k = [*batch, "t", "k", "g", "h"], [*batch, "s", "k", "h"]
    is_forward, has_bias = len(avals) < 6, len(avals) in (4, 7)
    scores = zip([*batch, "k", "g", "t", "s"], avals[-1].shape)
    bias = [[f"one_{name}" if dim == 1 else name for name, dim in scores]] * has_bias
    operands = [q, k, k, *bias] if is_forward else [q, k, k, q, q[:-1], q, *bias]
    results = [q, q[:-1]] if is_forward else [q, k, k, *bias * config.bias_gradient]

    def on_shard(*args: Any, places: Any = ()) -> Any:
        if "t" not in places or not config.causal:
            return kernel(config, *args)
        # The kernel's own causal mask starts at the first query, so that of a later shard is written out.
        args, given = (args[:-1], args[-1]) if has_bias else (args, 0)
        length = args[0].shape[-4]
        visible = _band(config, jnp.arange(length) + places["t"] * length, args[1].shape[-3])
        hiding = jnp.where(jnp.expand_dims(visible, range(args[0].ndim - 2)), given, cudnn.floor(args[0].dtype))
        return kernel(config._replace(causal=False, window=None), *args, hiding.astype(jnp.float32))

    return per_shard(on_shard, operands, results, split=[*batch, "t", "k", "g"], scatter={"t": "s"})


def _forward_types(q: Any, *_: Any, config: Config) -> list[Any]:
    rows = q.sharding.update(spec=jax.P(*q.sharding.spec[: q.ndim - 1]))
    return [q, q.update(shape=q.shape[:-1], dtype=jnp.dtype("float32"), sharding=rows)]


def _backward_types(*avals: Any, config: Config) -> list[Any]:
    return [*avals[:3], *(avals[6:] if config.bias_gradient else ())]


def _define(name: str, types: Callable[..., Any], plain: Callable[..., Any], fused: Callable[..., Any]) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True

    def implementation(*args: Any, config: Config) -> Any:
        with jax.disable_jit(False):
            return compiled(*args, config=config)

    def jvp(primals: Sequence[Any], tangents: Sequence[Any], *, config: Config) -> Any:  # for second derivatives
        return jax.jvp(functools.partial(plain, config), tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))

    def batch(args: Sequence[Any], dims: Sequence[Any], *, config: Config) -> Any:
        results = primitive.bind(*internals.batched_in_front(args, dims), config=config)
        return results, [0] * len(results)

    def best(config: Config, *args: Any) -> Any:  # a shard's shapes may not suit cuDNN
        return (fused if cudnn.can_run(config, args) else plain)(config, *args)

    def lower(context: Any, *args: Any, config: Config, cuda: bool) -> Any:
        run: Callable[..., Any] = functools.partial(plain, config)
        if cuda and cudnn.can_run(config, context.avals_in):
            if not internals.is_partitioned(context):
                run = functools.partial(fused, config)
            elif partitioning := internals.for_custom_partitioning(context):
                run, context = on_each_shard(best, config, context.avals_in), partitioning
        return mlir.lower_fun(run)(context, *args)

    compiled = jax.jit(primitive.bind, static_argnames="config")
    primitive.def_impl(implementation)
    primitive.def_abstract_eval(types)
    ad.primitive_jvps[primitive] = jvp
    internals.define_batching(primitive, batch)
    mlir.register_lowering(primitive, functools.partial(lower, cuda=False))
    mlir.register_lowering(primitive, functools.partial(lower, cuda=True), platform="cuda")
    return primitive


_forward_p = _define("fused_attention", _forward_types, plain_forward, cudnn.forward)
_backward_p = _define("fused_attention_backward", _backward_types, plain_backward, cudnn.backward)
