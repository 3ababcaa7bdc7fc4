"""Biases, activations and sums that run in half, inside the product before them.

Only a product with a half result has one, so nothing that needs float32 lies downstream.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from mpjax._base.dtypes import F32
from mpjax._base.internals import is_relu
from mpjax._transform.analysis.streams import norm_inputs
from mpjax._transform.ir.graph import Atom, Rewrite, Step, as_written, evaluate
from mpjax._transform.ir.match import matches
from mpjax._transform.ir.primitives import ELEMENTWISE, LAYOUT, MOVES, size
from mpjax._transform.ops import epilogues as operations
from mpjax._transform.ops import halves
from mpjax._transform.rules.activations import find_activation, has_steep_slope
from mpjax._transform.rules.precision import rounding_of
from mpjax._transform.rules.rule import Context, Rule

# After any other step XLA would store a costly part of the derivative, to spare the bias's gradient repeating it.
_CHEAP_TO_TRANSPOSE = LAYOUT | MOVES | {"add", "mul"}


def widening(step: Step, fun: Callable[..., Any], operands: Sequence[Atom] | None = None) -> list[Step]:
    """`fun` in the place of a float32 step, whatever type it returns."""
    return [Rewrite.of(step, lambda *args: [fun(*args).astype(F32)], operands)]


def _activation(context: Context, step: Step) -> Sequence[Step]:
    graph, half = context.graph, context.half
    readers = graph.consumers(step.outvars[0])
    if not all(rounding_of(reader) and reader.primitive.name == "dot_general" for reader in readers):
        return ()
    if not context.is_inner_activation(step.outvars[0]):
        return ()
    activation = find_activation(graph, step, lambda atom: bool(_dense(context, atom)))
    if activation is None:
        return ()
    (product, *bias), scalars = _dense(context, activation.inputs[0]), activation.inputs[1:]
    if len(activation.steps) == 1 and is_relu(step):
        add = functools.partial(_in_half, operations.add_in_matmul, half)
        return widening(step, lambda x, *bias: halves.relu(half, add(x, *bias) if bias else x), [product, *bias])
    if half == jnp.float16 and has_steep_slope(activation):
        return ()

    def run(x: Any, *rest: Any) -> Any:
        return operations.activated(
            half, lambda *args: evaluate(activation, args)[0], x, rest[: len(bias)], rest[len(bias) :]
        )

    (rewrite,) = widening(step, run, [product, *bias, *scalars])
    return [rewrite.replace(outvars=step.outvars[:1])]


def _in_half(add: Callable[..., Any], half: Any, *terms: Any) -> Any:
    return operations.biased(half, functools.partial(add, half), *terms)


def _convolved_sum(half: Any, *terms: Any) -> Any:
    return halves.half_cotangent(half, _in_half(operations.add_in_convolution, half, *terms))


def _convolution_sum(context: Context, step: Step) -> Sequence[Step]:
    """The sum must go on to a norm or only to products. Rounding would swallow the small steps of another stream."""
    result = step.outvars[0]
    only_multiplied = all(map(rounding_of, context.graph.consumers(result)))
    if not context.is_inner_activation(result) or not (only_multiplied or _is_normalised(context, result)):
        return ()
    for found in matches(context.graph, result, ("add", "own", "other")):
        parts = _biased(context, found["own"], "conv_general_dilated")
        if parts and size(found["own"]) == size(result) and context.facts.of(found["other"]).activation:
            return widening(step, functools.partial(_convolved_sum, context.half), [*parts, found["other"]])
    return ()


def _bias(context: Context, step: Step) -> Sequence[Step]:
    graph, half, result = context.graph, context.half, step.outvars[0]
    for found in matches(graph, result, ("add", "x", "bias")) if context.is_inner_activation(result) else ():
        operands, rounding = (found["x"], found["bias"]), rounding_of(graph.producer(found["x"]))
        if not (rounding and rounding.result == half and size(found["bias"]) < size(result)):
            continue
        readers = graph.consumers(result)
        is_attended = all(getattr(r, "rule", "") == "attention" and result not in r.invars[3:] for r in readers)
        if is_attended and any(result in reader.invars[1:3] for reader in readers):
            # Attention takes out what keys and values share before it rounds them, so their bias stays float32.
            return widening(step, functools.partial(operations.biased, half, jnp.add), operands)
        if is_attended and is_row(found["bias"], result):
            return widening(step, functools.partial(_in_half, operations.add_in_matmul, half), operands)
        if len(readers) == 1 and readers[0].primitive.name in _CHEAP_TO_TRANSPOSE and size(found["x"]) == size(result):
            return widening(step, functools.partial(operations.biased, half, jnp.add), operands)
        return with_half_cotangent(context, step)
    return ()


def with_half_cotangent(context: Context, step: Step) -> list[Step]:
    """`step` as it is written, with the cotangent of its result stored in half."""
    half = context.half
    return widening(step, lambda *args: halves.half_cotangent(half, as_written(step, args)[0]))


def _is_normalised(context: Context, var: Atom) -> bool:
    onward = context.graph.downstream([var], lambda step: step.primitive.name in ("reshape", "concatenate"))
    return not onward.keys().isdisjoint(norm_inputs(context.written))


def _dense(context: Context, atom: Atom) -> Sequence[Atom]:
    parts = _biased(context, atom, "dot_general")
    return parts if all(is_row(bias, atom) for bias in parts[1:]) else ()


def _biased(context: Context, atom: Atom, product: str) -> Sequence[Atom]:
    """The half result of such a product and perhaps a bias, if `atom` is that; else nothing."""
    graph = context.graph
    for x, *bias in [[atom], *([found["x"], found["bias"]] for found in matches(graph, atom, ("add", "x", "bias")))]:
        rounding = rounding_of(graph.producer(x, product))
        is_half = rounding and rounding.result == context.half and not rounding.fp8
        is_whole = (x.aval.dtype, x.aval.shape) == (F32, atom.aval.shape)
        if is_half and is_whole and (not bias or (graph.only_consumer(x) and size(bias[0]) < size(x))):
            return x, *bias
    return ()


def is_row(bias: Atom, result: Atom) -> bool:
    """Whether `bias` spans exactly the last axes of `result`, on a mesh that lets them be merged."""
    return operations.spans_rows(bias.aval.shape, result.aval.shape) and not any(result.aval.sharding.spec)


ACTIVATION = Rule(
    "activation",
    "an activation between two matmuls reads a half input, and has a half derivative",
    ELEMENTWISE | {"copy", "custom_jvp_call", "jit"},
    _activation,
)
CONVOLUTION_SUM = Rule("convolution sum", "a branch is added inside a convolution, in half", {"add"}, _convolution_sum)
BIAS = Rule("bias", "the cotangent of a biased product is stored in half", {"add"}, _bias)
