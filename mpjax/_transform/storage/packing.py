"""Stores the float32 input of a norm in 16 bits for the backward pass. The forward pass is not affected.

Each row is centred as the norm centres it, and scaled by a power of two into the top of float16's range. So neither
an offset nor a large magnitude costs precision, and entries 2**28 times smaller than an outlier keep all their digits.
The norm's own sums give the centre and the scale, so packing takes no pass of its own.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from mpjax._base.internals import is_relu
from mpjax._transform.analysis.streams import Norm, is_deviation
from mpjax._transform.ir.graph import Graph, Step, as_written, evaluate, variables
from mpjax._transform.ir.primitives import ANNOTATIONS, LAYOUT, MOVES, count, is_product, size
from mpjax._transform.ops.halves import differentiated_as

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


def tolerates_packing(var: Var, norm: Norm, forward: Graph, backward: Graph) -> bool:
    """Whether the steps of `backward` can stand a small error in `var` and in all that they rebuild from it."""
    affected, is_centred = [(var, False)], norm.total is not None
    factors = [x for step in forward.consumers(var) if step.primitive.name in ("div", "mul") for x in step.invars]
    if is_centred and any(x is not var and size(x) > 1 and not is_deviation(forward, x) for x in factors):
        return False
    for value, normalised in affected:
        for step in backward.consumers(value):
            name = step.primitive.name
            divided = name == "div" and step.invars[1] is not value
            squared = name == "integer_pow" and step.params["y"] in (1, 2)
            forgiving = name in _FORGIVING or divided or squared
            # Centring turns an exact zero into a small number, which only the norm itself is sure not to notice.
            forgiving |= is_product(step) and (normalised or not is_centred)
            if not (forgiving or (normalised and (name in _ACTIVATIONS or is_relu(step)))):
                return False
            scales = name in ("mul", "div") and any(is_deviation(forward, atom) for atom in step.invars)
            rebuilt = [(result, normalised or scales) for result in step.outvars if forward.producer(result)]
            affected.extend(item for item in rebuilt if item not in affected)
    return True


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """The bits of a value's float16 form, and each row's scale and centre."""

    bits: Any
    scale: Any
    centre: Any


def run_and_save(
    graph: Graph, args: Sequence[Any], saved: Sequence[Var], packable: Mapping[Var, Norm]
) -> tuple[list[Any], list[Any]]:
    """The outputs of `graph`, and the values of `saved`, each packed if it can be."""
    norms = {var: packable[var] for var in saved if var in packable}
    sums: dict[Any, Any] = {x: None for norm in norms.values() for x in (norm.squares, norm.total)}
    packed: dict[Var, Packed] = {}

    def pack(var: Var, x: Any) -> Packed:
        axes, squares, total = norms[var]
        with _on_mesh_of(x):
            return _packed(axes, x, *jax.lax.stop_gradient((sums[squares], sums[total])))

    def run(step: Step, operands: Sequence[Any]) -> Sequence[Any]:
        operands = list(operands)
        for i, var in enumerate(step.invars if step.primitive.name == "add" else ()):
            is_due = isinstance(var, Var) and var in norms and var not in packed
            if is_due and all(sums[x] is not None for x in variables(norms[var][1:])):
                # Packing first lets the matmul that adds to the stream overwrite it instead of copying it.
                whole = pack(var, operands[i])
                operands[i], bits = jax.lax.optimization_barrier((operands[i], whole.bits))
                packed[var] = dataclasses.replace(whole, bits=bits)
        results = as_written(step, operands)
        sums.update((var, x) for var, x in zip(step.outvars, results) if var in sums)
        return results

    outputs = [*graph.outputs, *saved, *variables(sums)]
    values = evaluate(dataclasses.replace(graph, outputs=outputs).pruned(), args, run)
    outputs, kept = values[: len(graph.outputs)], zip(saved, values[len(graph.outputs) :])
    return outputs, [(packed.get(var) or pack(var, x)) if var in norms else x for var, x in kept]


def _packed(axes: tuple[int, ...], x: Any, squares: Any, total: Any) -> Packed:
    """The scale is a power of two, 2**15 times smaller than a bound on the row."""
    exponent = ((jax.lax.bitcast_convert_type(jnp.expand_dims(squares, axes), jnp.int32) >> 24) & 127) + (65 - 15)
    scale, inverse = (jax.lax.bitcast_convert_type(e << 23, jnp.float32) for e in (exponent, 254 - exponent))
    centre = None if total is None else jnp.expand_dims(total, axes) * (1 / count(x.shape[axis] for axis in axes))
    scaled = (x if centre is None else x - centre) * inverse
    limited = jnp.clip(scaled, -(2.0**15), 2.0**15)  # only a row whose squares overflow reaches this
    # The bits are typed as bfloat16 for the sake of second derivatives: a tangent of any size then passes through.
    bits = jax.lax.bitcast_convert_type(limited.astype(jnp.float16), jnp.bfloat16)
    return Packed(differentiated_as(x, bits), scale, centre)


def _on_mesh_of(x: Any) -> Any:
    """The context in which `x` was computed, which under `auto_axes` is not the caller's."""
    mesh = jax.typeof(x).sharding.mesh
    return jax.sharding.use_abstract_mesh(jax.sharding.get_abstract_mesh() if mesh.empty else mesh)


def restore(x: Any) -> Any:
    """A saved value, unpacked if it was packed."""
    if not isinstance(x, Packed):
        return x
    with _on_mesh_of(x.bits):
        wide = jax.lax.bitcast_convert_type(x.bits, jnp.float16).astype(jnp.float32) * x.scale
        return differentiated_as(x.bits, wide if x.centre is None else wide + x.centre)
