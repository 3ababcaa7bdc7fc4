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
from mpjax._transform.graph import Atom, Graph, Step, as_written, evaluate
from mpjax._transform.primitives import ANNOTATIONS, LAYOUT, MOVES, is_product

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
            scales = name in ("mul", "div") and any(_is_scale(forward, atom) for atom in step.invars)
            rebuilt = [(result, normalised or scales) for result in step.outvars if forward.producer(result)]
            affected.extend(item for item in rebuilt if item not in affected)
    return True


def _is_scale(graph: Graph, atom: Atom, steps: int = 4) -> bool:
    """Whether `atom` is a norm's deviation or its inverse, perhaps times a weight."""
    if graph.producer(atom, "rsqrt", "sqrt"):
        return True
    step = graph.producer(atom, "mul", "div", *LAYOUT)
    return bool(steps and step and any(_is_scale(graph, operand, steps - 1) for operand in step.invars))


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
    # XLA computes these in the same pass as the norm's own statistics.
    centre, fixed = jnp.mean(x, axes, keepdims=True), jax.lax.stop_gradient(x)
    spread = jnp.maximum(jnp.max(fixed, axes, keepdims=True) - jnp.min(fixed, axes, keepdims=True), 2.0**-100)
    return Packed(((x - centre) * (1 / spread)).astype(jnp.float16), centre, spread)


def restore(x: Any) -> Any:
    """A saved value, unpacked if it was packed."""
    return x.values.astype(jnp.float32) * x.spread + x.centre if isinstance(x, Packed) else x
