"""The one way to define an operation: from the function that it computes on each target."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from mpjax._base import internals
from mpjax._transform.ops.sharded import PerShard
from mpjax._transform.ops.target import Target


def define(
    name: str,
    reference: Callable[..., Any] | None,
    types: Callable[..., Any],
    *,
    backend: Callable[..., Callable[..., Any] | None] | None = None,
    jvp: Callable[..., Any] | None = None,
    transpose: Callable[..., Sequence[Any]] | None = None,
    batch: Callable[..., Any] | None = None,
    multiple_results: bool = False,
) -> Primitive:
    """A JAX primitive with all its rules. Choices that depend on the target wait until it is lowered.

    Args:
        name: Its name in a jaxpr.
        reference: `reference(*operands, **params)` computes it anywhere, with the roundings of any back end. None
            for the identity on the first operand.
        types: The same on abstract values.
        backend: `backend(target, *types, **params)` gives a better function of the operands, or None. One that
            partitions itself is given as `sharded.per_shard` returns it.
        jvp: Its derivative. By default it is linear if it has a `transpose`, and else differentiated as `reference`.
        transpose: `transpose(cotangent, *operands, **params)`, called only for a cotangent that is not zero.
        batch: Its rule for `vmap`. By default it runs on operands that all have the mapped axis in front.
        multiple_results: Whether it returns a list.
    """
    primitive = Primitive(name)
    primitive.multiple_results = multiple_results

    @functools.cache
    def compiled(**params: Any) -> Callable[..., Any]:
        return jax.jit(functools.partial(primitive.bind, **params))

    def run_eagerly(*args: Any, **params: Any) -> Any:
        if reference is None:
            return args[0]
        with jax.disable_jit(False):
            return compiled(**params)(*args)

    def lower(context: Any, *args: Any, platform: str | None, **params: Any) -> Any:
        if reference is None:
            return args[:1]
        fun = backend and backend(Target.of(context, platform), *context.avals_in, **params)
        if isinstance(fun, PerShard):
            context, fun = (own, fun) if (own := internals.for_custom_partitioning(context)) else (context, None)
        gives_list = multiple_results or isinstance(fun, PerShard)
        return mlir.lower_fun(fun or functools.partial(reference, **params), gives_list)(context, *args)

    def differentiate(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        assert reference is not None
        tangents = tuple(map(ad.instantiate_zeros, tangents))
        return jax.jvp(functools.partial(reference, **params), tuple(primals), tangents)

    def transposed(cotangent: Any, *args: Any, **params: Any) -> Sequence[Any]:
        assert transpose is not None
        return [None] * len(args) if isinstance(cotangent, ad.Zero) else transpose(cotangent, *args, **params)

    def in_front(args: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
        results = primitive.bind(*internals.batched_in_front(args, dims), **params)
        return results, [0] * len(results) if multiple_results else 0

    primitive.def_impl(run_eagerly)
    primitive.def_abstract_eval(types)
    if transpose:
        ad.deflinear2(primitive, transposed)
    if jvp or not transpose:
        ad.primitive_jvps[primitive] = jvp or differentiate
    internals.define_batching(primitive, batch or in_front)
    for platform in (None, "cpu", "cuda") if backend else (None,):
        mlir.register_lowering(primitive, functools.partial(lower, platform=platform), platform=platform)
    return primitive
