"""Runs a kernel that XLA cannot look into on each shard of its operands."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import custom_partitioning

Labels = Sequence[str]


def per_shard(
    kernel: Callable[..., Any],
    operands: Sequence[Labels],
    results: Sequence[Labels],
    split: Labels,
    scatter: Mapping[str, str],
) -> Callable[..., Any]:
    """`kernel`, partitioned like its first operand.

    Args:
        kernel: Returns a list of arrays. On a shard it is also given `places=`, its number along each split label.
        operands: A label for each axis of each operand, as in an einsum.
        results: The same for the results. One that lacks a split axis is summed over it, in float32.
        split: The labels along which the work may be divided. Other axes are gathered.
        scatter: For a split label, the one along which sums over it are left divided.
    """

    def partition(mesh: Any, shapes: Sequence[Any], result_shapes: Sequence[Any]) -> tuple[Any, ...]:
        placed = {label: axes for label, axes in zip(operands[0], shapes[0].sharding.spec) if axes and label in split}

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
    fun.def_partition(partition, sharding_rule=rule, need_replication_factors=tuple(whole))
    return fun
