"""Runs a kernel that XLA cannot look into on each shard of its operands."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import custom_partitioning

Labels = Sequence[Sequence[str]]


def per_shard(
    kernel: Callable[..., Any], operands: Labels, results: Labels, split: Sequence[str]
) -> Callable[..., Any]:
    """`kernel`, partitioned like its first operand.

    Args:
        kernel: Returns a list of arrays. On a shard it is also given `places=`, its number along each split label.
        operands: A label for each axis of each operand, as in an einsum.
        results: The same for the results. One that lacks a split axis is summed over it, in float32.
        split: The labels along which the work may be divided. Other axes are gathered.
    """

    def partition(mesh: Any, shapes: Sequence[Any], _: Any) -> tuple[Any, ...]:
        placed = {label: axes for label, axes in zip(operands[0], shapes[0].sharding.spec) if axes and label in split}

        def total(x: Any, labels: Sequence[str]) -> Any:
            names = jax.tree.leaves([axes for label, axes in placed.items() if label not in labels])
            return jax.lax.psum(x.astype(jnp.float32), tuple(names)).astype(x.dtype) if names else x

        def run(*args: Any) -> list[Any]:
            # Under an explicit mesh JAX would annotate the sum's reducer, and XLA aborts on that.
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                places = {label: jax.lax.axis_index(axes) for label, axes in placed.items()}
                return list(map(total, kernel(*args, places=places), results))

        def shardings(arrays: Labels) -> list[Any]:
            return [jax.NamedSharding(mesh, jax.P(*map(placed.get, labels))) for labels in arrays]

        return (
            mesh,
            run,
            shardings(results),
            tuple(shardings(operands)),
        )

    whole = dict.fromkeys(label for labels in (*operands, *results) for label in labels if label not in split)
    rule = " -> ".join(", ".join(map(" ".join, arrays)) for arrays in (operands, results))
    fun = custom_partitioning(lambda *args: kernel(*args))
    fun.def_partition(partition, sharding_rule=rule, need_replication_factors=tuple(whole))
    return fun
