"""In a traced program, joins each large matmul with the bias, sum or product after it. No value changes."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from mpjax._base.internals import is_relu
from mpjax._transform.ir.formula import vary_alike
from mpjax._transform.ir.graph import Atom, Graph, Rewrite, Step, variables
from mpjax._transform.ir.primitives import ELEMENTWISE, LAYOUT, count, is_on_mesh, size
from mpjax._transform.ops import update
from mpjax._transform.ops.epilogues import spans_rows

_COMBINE = {"add": jax.lax.add, "add_any": jax.lax.add, "mul": jax.lax.mul}


def is_worth_updating(atom: Atom) -> bool:
    """Whether a value is large enough for a matmul to update it in place, and not known to be on a mesh."""
    return size(atom) >= update.MIN_SIZE and not is_on_mesh(atom) and all(isinstance(n, int) for n in atom.aval.shape)


def with_updates(graph: Graph) -> Graph:
    """`graph` with each such pair as one step."""
    position = {step: i for i, step in enumerate(graph.steps)}
    found = []
    for step in graph.steps:
        if step.primitive.name == "epilogue_bias" and is_worth_updating(step.outvars[0]):
            found += _into_new_array(graph, step)
        if step.primitive.name not in _COMBINE or not is_worth_updating(step.outvars[0]):
            continue
        # Of two products that are added, the later one takes in the earlier.
        for own, other in sorted(
            [step.invars, step.invars[::-1]], key=lambda x: -position.get(graph.producer(x[0]), 0)
        ):
            is_whole = own is not other and own.aval == other.aval == step.outvars[0].aval
            # An array that is still needed would have to be copied first.
            if is_whole and graph.consumers(other)[-1] is step and other not in graph.returned:
                product, bias = _product_behind(graph, own)
                if product:
                    apply = functools.partial(_apply, _COMBINE[step.primitive.name], product)
                    found.append(Rewrite.of(step, apply, [other, *product.invars, *bias]))
                    break
    return graph.rewritten(found)


def _into_new_array(graph: Graph, biased: Step) -> list[Step]:
    """A matmul with its bias and perhaps a ReLU, unless XLA can join those to some other work on the result."""

    def only_moves(step: Step) -> bool:
        return step.primitive.name in LAYOUT | {"stop_gradient"} or _keeps_values(step, biased.outvars[0])

    readers = [r for x in graph.downstream(biased.outvars, only_moves) for r in graph.consumers(x) if not only_moves(r)]
    last = biased
    if len(readers) == 1 and is_relu(readers[0]):
        last = readers[0]
    elif any(reader.primitive.name in ELEMENTWISE for reader in readers):
        return []
    product, bias = _product_behind(graph, biased.invars[0])
    result = biased.outvars[0].aval
    if not product or bias or size(biased.invars[1]) != _columns(product) or last.outvars[0].aval != result:
        return []

    def apply(matrix: Any, a: Any, b: Any, bias: Any) -> list[jax.Array]:
        combine = _overwritten if last is biased else _rectified
        return _apply(combine, product, vary_alike(matrix, a, b, bias)[0], a, b, bias)

    new = Var(result)
    return [
        Rewrite(lambda: [jax.lax.empty(result.shape, result.dtype)], [], [new], last.source_info, last.ctx),
        Rewrite.of(last, apply, [new, *product.invars, biased.invars[1]]),
    ]


def _overwritten(result: Any, _: Any) -> jax.Array:
    return result


def _rectified(result: Any, _: Any) -> jax.Array:
    return jax.nn.relu(result)


def _product_behind(graph: Graph, atom: Atom) -> tuple[Step | None, Sequence[Atom]]:
    """The plain matmul of which `atom` is the only use, and the bias that is added on the way, if there is one."""
    bias, last = list[Atom](), atom
    while graph.only_consumer(atom) and (step := graph.producer(atom)):
        whole = [x for x in variables(step.invars) if size(x) == size(atom)]
        name = step.primitive.name
        if name == "rounded_dot_general":
            _, (batch, _) = dict(step.params["written"].params)["dimension_numbers"]
            is_plain = len(step.invars) == 2 and not batch and atom.aval.dtype == last.aval.dtype
            fits = all(size(x) == _columns(step) and x.aval.dtype == last.aval.dtype for x in bias)
            return (step, bias) if is_plain and fits and not step.params["rounding"].fp8 else (None, ())
        if name == "add" and len(whole) == 1 and not bias:
            bias = [x for x in step.invars if x is not whole[0]]
            if not spans_rows(bias[0].aval.shape, atom.aval.shape):
                break
        elif not (_keeps_values(step, last) or (name == "reshape" and step.params["dimensions"] is None)):
            break
        atom = whole[0]
    return None, ()


def _keeps_values(step: Step, last: Atom) -> bool:
    """Whether `step` casts to the type of `last` or to a wider one, as when a half result is widened and cast back."""
    return step.primitive.name == "convert_element_type" and step.outvars[0].aval.dtype in (
        last.aval.dtype,
        jnp.float32,
    )


def _columns(product: Step) -> int:
    (_, summed), _ = dict(product.params["written"].params)["dimension_numbers"]
    return count(n for axis, n in enumerate(product.invars[1].aval.shape) if axis not in summed)


def _apply(combine: Any, product: Step, other: Any, a: Any, b: Any, *bias: Any) -> list[jax.Array]:
    matrix, rows = other.reshape(-1, _columns(product)), [x.reshape(1, -1) for x in bias]
    written, rounding = product.params["written"], product.params["rounding"]
    a, b = (jnp.asarray(x).astype(rounding.half) for x in (a, b))
    return [update.updated(combine, written, rounding, matrix, a, b, *rows).reshape(other.shape)]
