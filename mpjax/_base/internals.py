"""Every private or version-dependent part of JAX that mpjax touches."""

import dataclasses
import itertools
import zlib
from collections.abc import Callable
from typing import Any

import jax
from jax._src import custom_partitioning, effects
from jax._src.ad_util import stop_gradient_p
from jax._src.core import NamedAxisEffect, trace_state_clean
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax._src.interpreters import partial_eval
from jax._src.lib import cuda_versions
from jax._src.nn import functions as nn_functions
from jax._src.ops import special
from jax._src.source_info_util import Scope, user_frame
from jax.extend.core import JaxprEqn, Primitive
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy

# JAX's public cuDNN attention binds the keys, which partition themselves; the values are the bare kernels.
CUDNN_FORWARD: Primitive = cudnn._dot_product_attention_fwd_p_wrapper
CUDNN_KERNELS: dict[Primitive, Primitive] = {
    CUDNN_FORWARD: cudnn._dot_product_attention_fwd_p,
    cudnn._dot_product_attention_bwd_p_wrapper: cudnn._dot_product_attention_bwd_p,
}


def cudnn_kernel_params(params: dict[str, Any], bias_gradient: bool) -> dict[str, Any]:
    """The parameters of a bare kernel, from those of its key in `CUDNN_KERNELS`."""
    params = params | {"variadic_args": (params["variadic_args"][0], bias_gradient)}
    if "score_mod" in params:  # from jax 0.12; mpjax passes none
        params["score_mod_name"] = params["score_mod_jaxpr"] = params.pop("score_mod")
    return params


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """The numbers of a scan's constant and carried operands."""
    constants, carried, _ = eqn.params["ft_in"].update(eqn.invars).unpack()
    return len(list(constants)), len(list(carried))


def scopes(eqn: Any) -> list[str]:
    """The named scopes around an equation, outermost first."""
    return [entry.name for entry in eqn.source_info.name_stack.stack if isinstance(entry, Scope)]


def transforms(eqn: Any) -> set[str]:
    """The transformations ("jvp", "transpose", "vmap") that produced an equation."""
    return {entry.name for entry in eqn.source_info.name_stack.stack if not isinstance(entry, Scope)}


def user_line(eqn: Any) -> tuple[str, int] | None:
    """The innermost file and line outside JAX that led to an equation."""
    frame = user_frame(eqn.source_info.traceback)
    return frame and (frame.file_name, frame.start_line)


def has_side_effects(eqn: Any) -> bool:
    """Whether an equation does more than compute its results. Naming a mesh axis does not count."""
    return any(not isinstance(effect, NamedAxisEffect) for effect in eqn.effects)


def can_checkpoint(eqn: Any) -> bool:
    """Whether an equation's effects are allowed under both `jax.custom_jvp` and `jax.checkpoint`."""
    allowed = effects.custom_derivatives_allowed_effects, effects.remat_allowed_effects
    touches_reference = any(isinstance(effect, effects.JaxprInputEffect) for effect in eqn.effects)
    return not touches_reference and not any(kind.filter_not_in(eqn.effects) for kind in allowed)


def asks_to_be_inlined(eqn: Any) -> bool:
    """Whether a `jit` has `inline=True`."""
    return eqn.params["inline"] is jax.Inline.JAX_LATE


def is_relu(eqn: Any) -> bool:
    """Whether an equation is `jax.nn.relu` itself, derivative included."""
    return _is_own_rule(eqn, f"relu at {nn_functions.__file__}")


def is_softmax(eqn: Any) -> bool:
    """Whether an equation is JAX's softmax or log-sum-exp, which from jax 0.12 have a derivative rule of their own."""
    names = (f"{name} at {special.__file__}" for name in ("_softmax", "_logsumexp_impl"))
    return _is_own_rule(eqn, *names) and all(x.aval.dtype == bool for x in eqn.invars[1:])


def _is_own_rule(eqn: Any, *sources: str) -> bool:
    is_call = eqn.primitive.name == "custom_jvp_call"
    return is_call and eqn.params["call_jaxpr"].debug_info.func_src_info.startswith(sources)


def for_custom_partitioning(context: Any) -> Any | None:
    """A lowering context in which `custom_partitioning` works. There is none in an export or a partial `shard_map`.

    It wants a mesh of devices, only to name the ways in which an array is divided. JAX supplies one for primitives
    that ask, but then refuses them on an abstract mesh. So one device stands in for all, and where tracing saw no
    mesh, axes of size two spell any layout of a power of two.
    """
    module, mesh = context.module_context, context.avals_in[0].sharding.mesh
    count = getattr(module.axis_context, "num_devices", 0)
    if mesh.empty:
        twos = range(count.bit_length() - 1)
        mesh = jax.sharding.AbstractMesh((2,) * len(twos), tuple(f"half{i}" for i in twos))
    if not count or mesh.size != count or module.lowering_parameters.for_export:
        return None
    axes = dataclasses.replace(
        module.axis_context, device_assignment=(jax.local_devices()[0],) * count, abstract_mesh=mesh
    )
    return context.replace(module_context=module.replace(axis_context=axes))


def lowerable(jaxpr: Any) -> Any:
    """`jaxpr` with the high-level primitives, which some of JAX's functions bind from 0.12.2, expanded."""
    return partial_eval.lower_jaxpr2(jaxpr) if jaxpr.is_high else jaxpr


def lower_custom_partitioning(context: Any, name: str, *args: Any, **params: Any) -> Any:
    """JAX's own lowering, with `name` in the program where JAX puts the address of the partitioning callback."""
    results = custom_partitioning._custom_partitioning_lowering_rule(context, *args, **params)
    attributes, callbacks = results[0].owner.attributes, custom_partitioning._sharding_callbacks
    callback = callbacks[ir.StringAttr(attributes["backend_config"]).value.encode()]
    # The table holds callbacks weakly, so every program of one name must keep the same one alive.
    context.module_context.add_keepalive(callbacks.setdefault(name.encode(), callback))
    # JAX has an option to leave the first out of the compilation cache's key, and the second stays in.
    attributes["backend_config"] = attributes["mpjax.kernel"] = ir.StringAttr.get(name)
    return results


def lowering_devices(context: Any) -> Any:
    """The devices of the client that a program is lowered for, which may be a compile-only one."""
    client = context.module_context.backend
    return client.devices() if client and client.platform != "cpu" else jax.local_devices()


def cudnn_version() -> tuple[int, ...]:
    """The version of the cuDNN that JAX loads, or `()` if there is none."""
    number = cuda_versions.cudnn_get_version() if cuda_versions else 0
    return (number // 10000, number // 100 % 100, number % 100) if number else ()


def stop_gradient_step(eqn: Any, operand: Any, result: Any) -> JaxprEqn:
    """A `stop_gradient` equation in the context of `eqn`."""
    return eqn.replace(primitive=stop_gradient_p, invars=[operand], outvars=[result], params={})


def varying_axes(x: Any) -> frozenset[Any]:
    """The `shard_map` axes along which a value differs."""
    return jax.typeof(x).manual_axis_type.varying


def is_partitioned(context: Any) -> bool:
    """Whether XLA will split the program that is being lowered among several devices."""
    axes = context.module_context.axis_context
    if hasattr(axes, "manual_axes"):
        return any(size > 1 and name not in axes.manual_axes for name, size in axes.mesh.shape.items())
    return getattr(axes, "num_devices", 1) > 1


def share_sharding(context: Any, *values: Any) -> None:
    """In a lowering rule, tells the partitioner to lay `values` out alike."""
    # Groups are numbered within their program, so that it is the same in every process. The type is part of the
    # number because exported programs may later be joined, and a group must have one shape.
    numbers = context.module_context.cached_primitive_lowerings.setdefault(share_sharding, itertools.count())
    group = zlib.crc32(str(values[0].type).encode()) << 24 | next(numbers)
    for value in values:
        sdy.sharding_group(value, group)


def batched_in_front(args: Any, dims: Any) -> list[Any]:
    """In a batching rule, every operand with the mapped axis first. Those that lack it are repeated along it."""
    count = next(x.shape[dim] for x, dim in zip(args, dims) if dim is not None)
    return [jax.interpreters.batching.bdim_at_front(x, dim, count) for x, dim in zip(args, dims)]


def define_batching(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Registers `rule(args, dims, **params) -> (results, dims)` for `jax.vmap`."""

    def batch(_: Any, args: Any, dims: Any, **params: Any) -> Any:
        if any(dim is not None for dim in dims):
            return rule(args, dims, **params)
        results = primitive.bind(*args, **params)
        return results, [None] * len(results) if primitive.multiple_results else None

    jax.interpreters.batching.fancy_primitive_batchers[primitive] = batch


def is_eager() -> bool:
    """Whether no transformation, `jit` included, is tracing the caller."""
    return trace_state_clean()
