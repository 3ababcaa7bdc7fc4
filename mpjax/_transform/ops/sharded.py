"""Runs a kernel that XLA cannot look into on each shard of its operands."""

import dataclasses
import functools
import hashlib
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import mlir

from mpjax._base import internals
from mpjax._transform.ops.target import Target

Labels = Sequence[str]


@dataclasses.dataclass(frozen=True)
class PerShard:
    """A kernel that partitions itself. Lower it in the context that `internals.for_custom_partitioning` gives."""

    fun: Callable[..., Any]
    layout: str

    def __call__(self, *args: Any) -> list[Any]:
        """The kernel's results."""
        (call,) = jax.make_jaxpr(self.fun)(*args).eqns
        return _per_shard_p.bind(
            *args, layout=self.layout, **call.params | {"call": internals.lowerable(call.params["call"])}
        )


def per_shard(
    kernel: Callable[..., Any],
    operands: Sequence[Labels],
    results: Sequence[Labels],
    split: Labels,
    scatter: Mapping[str, str],
) -> PerShard:
    """`kernel`, partitioned along each axis like the first operand that has it.

    Args:
        kernel: Returns a list of arrays. On a shard it is also given `places=`, its number along each split label.
        operands: A label for each axis of each operand, as in an einsum.
        results: The same for the results. One that lacks a split axis is summed over it, in float32.
        split: The labels along which the work may be divided. Other axes are gathered.
        scatter: For a split label, the one along which sums over it are left divided.
    """

    def partition(mesh: Any, shapes: Sequence[Any], result_shapes: Sequence[Any]) -> tuple[Any, ...]:
        placed: dict[str, Any] = {}
        for i, (labels, shape) in enumerate(zip(operands, shapes)):
            spec = shape.sharding.spec if shape.sharding else ()  # without Shardy it may not be known yet
            for label, axes in zip(labels, spec):
                is_free = not {*jax.tree.leaves(axes)} & {*jax.tree.leaves(placed)}
                if axes and is_free and label in split and not any(label in earlier for earlier in operands[:i]):
                    placed[label] = axes

        def scattered(labels: Labels, shape: Sequence[int]) -> dict[str, Any]:
            sizes = dict(zip(labels, shape))
            summed = {
                scatter[label]: axes for label, axes in placed.items() if label in scatter and label not in labels
            }
            parts = {
                label: math.prod(mesh.shape[name] for name in jax.tree.leaves(axes)) for label, axes in summed.items()
            }
            return {
                label: axes for label, axes in summed.items() if label in sizes and sizes[label] % parts[label] == 0
            }

        divided = [scattered(labels, x.shape) for labels, x in zip(results, result_shapes)]

        def total(x: Any, labels: Labels, divided: Mapping[str, Any]) -> Any:
            summed = [axes for label, axes in placed.items() if label not in labels]
            wide = x.astype(jnp.float32) if summed else x
            for label, axes in divided.items():
                wide = jax.lax.psum_scatter(wide, axes, scatter_dimension=labels.index(label), tiled=True)
                summed.remove(axes)
            return (jax.lax.psum(wide, tuple(jax.tree.leaves(summed))) if summed else wide).astype(x.dtype)

        def run(*args: Any) -> list[Any]:
            # Under an explicit mesh JAX would annotate the sum's reducer, and XLA aborts on that.
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                places = {label: jax.lax.axis_index(axes) for label, axes in placed.items()}
                return list(map(total, kernel(*args, places=places), results, divided))

        def sharding(labels: Labels, more: Mapping[str, Any]) -> Any:
            return jax.NamedSharding(mesh, jax.P(*map({**placed, **more}.get, labels)))

        return mesh, run, list(map(sharding, results, divided)), tuple(sharding(labels, {}) for labels in operands)

    whole = dict.fromkeys(label for labels in (*operands, *results) for label in labels if label not in split)
    rule = " -> ".join(", ".join(map(" ".join, arrays)) for arrays in (operands, results))
    fun = custom_partitioning(lambda *args: kernel(*args))
    fun.def_partition(
        partition,
        infer_sharding_from_operands=lambda *args: partition(*args)[2],  # read only with Shardy turned off
        sharding_rule=rule,
        need_replication_factors=tuple(whole),
    )
    return PerShard(fun, repr((rule, sorted(split), sorted(scatter.items()))))


def _lower(context: Any, *args: Any, layout: str, **params: Any) -> Any:
    """Names the call by all that decides what its shards run, since the compilation cache sees only the name.

    JAX names it by an address, which never matches in another process.
    """
    module = context.module_context
    kernel = re.sub(r" at 0x[0-9a-f]+", "", str(params["call"]))
    target = Target.of(context, module.platforms[0])
    mesh, shardy = module.axis_context.abstract_mesh.shape_tuple, jax.config.jax_use_shardy_partitioner
    described = repr((kernel, layout, mesh, shardy, target, _source()))
    name = hashlib.sha256(described.encode()).hexdigest()
    return internals.lower_custom_partitioning(context, name, *args, **params)


@functools.cache
def _source() -> str:
    """A digest of the code that runs on shards, so that a program cached by another release is not used."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


_per_shard_p = Primitive("per_shard")
_per_shard_p.multiple_results = True
_per_shard_p.def_abstract_eval(lambda *_, call, **__: call.out_avals)
mlir.register_lowering(_per_shard_p, _lower)
