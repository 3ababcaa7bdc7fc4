"""Stores the float32 input of a norm in 16 bits for the backward pass. The forward pass is not affected.

Each row is centred and divided by its range first, so neither an offset nor a large magnitude costs precision.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from mpjax._base.internals import is_relu
from mpjax._transform.analysis.streams import is_deviation
from mpjax._transform.ir.graph import Graph, Step, as_written, evaluate
from mpjax._transform.ir.primitives import ANNOTATIONS, LAYOUT, MOVES, is_product

# A small error in an operand of these stays small. In a comparison, a divisor or an angle it may not.
_FORGIVING = {"add", "add_any", "convert_element_type", "mul", "neg", "square", "sub"} | ANNOTATIONS | LAYOUT | MOVES
# These are safe too, once the value has been scaled to about one.
_ACTIVATIONS = {
    "erf",
    "erfc",
    "ge",
    "gt",
    "integer_pow",
    "le",
    "logistic",
    "lt",
    "one_minus_square",
    "select_n",
    "tanh",
}


def tolerates_packing(var: Var, forward: Graph, backward: Graph) -> bool:
    """Whether the steps of `backward` can stand a small error in `var` and in all that they rebuild from it."""
    affected = [(var, False)]
    for value, normalised in affected:
        for step in backward.consumers(value):
            name = step.primitive.name
            divided = name == "div" and step.invars[1] is not value
            squared = name == "integer_pow" and step.params["y"] in (1, 2)
            forgiving = name in _FORGIVING or divided or squared or is_product(step)
            if not (forgiving or (normalised and (name in _ACTIVATIONS or is_relu(step)))):
                return False
            scales = name in ("mul", "div") and any(is_deviation(forward, atom) for atom in step.invars)
            rebuilt = [(result, normalised or scales) for result in step.outvars if forward.producer(result)]
            affected.extend(item for item in rebuilt if item not in affected)
    return True


class Packed(NamedTuple):
    """`values * spread + centre`, the last two having one entry a row."""

    values: Any
    centre: Any
    spread: Any


def run_and_save(
    graph: Graph, args: Sequence[Any], saved: Sequence[Var], packable: Mapping[Var, tuple[int, ...]]
) -> tuple[list[Any], list[Any]]:
    """The outputs of `graph`, and the values of `saved`, each packed if it can be."""
    packed: dict[Var, Packed] = {}
    wanted = packable.keys() & set(saved)

    def run(step: Step, operands: Sequence[Any]) -> Sequence[Any]:
        operands = list(operands)
        for i, var in enumerate(step.invars if step.primitive.name == "add" else ()):
            if isinstance(var, Var) and var in wanted and var not in packed:
                # Packing first lets the matmul that adds to the stream overwrite it instead of copying it.
                values, *rows = _pack(operands[i], packable[var])
                operands[i], values = jax.lax.optimization_barrier((operands[i], values))
                packed[var] = Packed(values, *rows)
        return as_written(step, operands)

    values = evaluate(dataclasses.replace(graph, outputs=[*graph.outputs, *saved]).pruned(), args, run)
    outputs, kept = values[: len(graph.outputs)], zip(saved, values[len(graph.outputs) :])
    return outputs, [(packed.get(var) or _pack(x, packable[var])) if var in wanted else x for var, x in kept]


def _pack(x: Any, axes: tuple[int, ...]) -> Packed:
    with _on_mesh_of(x):  # XLA computes these statistics in the same pass as the norm's own
        fixed = jax.lax.stop_gradient(x)
        low, high = jnp.min(fixed, axes, keepdims=True), jnp.max(fixed, axes, keepdims=True)
        # The mean of a constant row can be a rounding error away from it.
        centre, spread = jnp.clip(jnp.mean(fixed, axes, keepdims=True), low, high), jnp.maximum(high - low, 2.0**-100)
        return Packed(((x - centre) * (1 / spread)).astype(jnp.float16), centre, spread)


def _on_mesh_of(x: Any) -> Any:
    """The context in which `x` was computed, which under `auto_axes` is not the caller's."""
    mesh = jax.typeof(x).sharding.mesh
    return jax.sharding.use_abstract_mesh(jax.sharding.get_abstract_mesh() if mesh.empty else mesh)


def restore(x: Any) -> Any:
    """A saved value, unpacked if it was packed."""
    if not isinstance(x, Packed):
        return x
    with _on_mesh_of(x.values):
        return x.values.astype(jnp.float32) * x.spread + x.centre
