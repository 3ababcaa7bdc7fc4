"""What is known about where each value goes, and so how much precision it needs."""

import enum
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Var

from mpjax._base.internals import scopes
from mpjax._transform.analysis.streams import residual_sums, stream_terms
from mpjax._transform.ir import nested
from mpjax._transform.ir.graph import Graph, once_per_graph
from mpjax._transform.ir.primitives import (
    ANNOTATIONS,
    ILL_CONDITIONED,
    LAYOUT,
    MAGNIFYING,
    MOVES,
    PRODUCTS,
    RANKINGS,
    TINY_DEPTH,
    depth,
    is_product,
    size,
)

FULL_PRECISION_SCOPE = "mpjax.full_precision"


class Demand(enum.IntFlag):
    """What a value goes on to, with no product in between."""

    NONE = 0
    OUTPUT = enum.auto()  # the function's result or its loss
    AUXILIARY = enum.auto()  # a result beside the loss; one that is summed first, like a batch statistic, is not
    MAGNIFIED = enum.auto()  # a softmax, a ranking or a `full_precision` function
    RESIDUAL = enum.auto()  # a sum with another branch, which can pass float16's range
    STREAM = enum.auto()  # the same, where the kernel itself can add the product to a float32 stream
    SOLVER = enum.auto()  # a decomposition, a solve, or a cast to an integer
    TOLERANCE = enum.auto()  # the test of the loop around it; this alone also reaches through products
    OPERAND = enum.auto()  # a product that can be rounded
    RANKED = enum.auto()  # a ranking on which the result or a later product depends, unlike that of an accuracy
    # These three reach only through sums, scales and powers, not through an activation function.
    DIFFERENCE = enum.auto()  # a subtraction of other elements, rather than of a mean
    LOGARITHM = enum.auto()
    SINE = enum.auto()


_NEAR = Demand.DIFFERENCE | Demand.LOGARITHM | Demand.SINE
_STARTS = dict.fromkeys(("log", "log1p", "log2", "log2p1"), Demand.LOGARITHM) | dict.fromkeys(
    ("cos", "cospi", "sin", "sinpi", "tan"), Demand.SINE
)
_ALGEBRAIC = (
    ANNOTATIONS
    | LAYOUT
    | MOVES
    | {"abs", "add", "clamp", "complex", "convert_element_type", "div", "gather", "integer_pow", "max", "min", "mul"}
    | {"neg", "pow", "rem", "select_n", "sqrt", "square", "stop_gradient", "sub"}
)

Demands = dict[Var, Demand]


@once_per_graph
def find_demands(graph: Graph, outputs: tuple[Demand, ...]) -> Demands:
    """Carries the demands on the outputs back through `graph`."""
    demands: Demands = defaultdict(lambda: Demand.NONE)
    sums = residual_sums(graph)

    def add(atoms: Sequence[Any], more: Sequence[Demand]) -> None:
        for atom, demand in zip(atoms, more, strict=True):
            if isinstance(atom, Var):
                demands[atom] |= demand

    add(graph.outputs, outputs)
    for eqn in reversed(graph.steps):
        for var in eqn.outvars:
            if any(step.primitive.name == "reduce_sum" for step in graph.consumers(var)):
                demands[var] &= ~Demand.RESIDUAL  # it is normalised on its way to the sum
        results = [demands[var] for var in eqn.outvars]
        own = Demand.RESIDUAL if not sums.isdisjoint(eqn.outvars) else Demand.NONE
        if FULL_PRECISION_SCOPE in scopes(eqn):
            own |= Demand.MAGNIFIED
        operands = through_bodies(eqn, results)[0] if nested.bodies(eqn) else _through(eqn, results)
        if eqn.primitive.name == "custom_jvp_call":
            operands = [demand & ~_NEAR for demand in operands]
        add(eqn.invars, [demand | own for demand in operands])
    for var in filter(graph.producer, stream_terms(graph)):
        demands[var] |= Demand.STREAM
    return demands


def through_bodies(eqn: Any, results: Sequence[Demand]) -> tuple[list[Demand], list[tuple[Demand, ...]]]:
    """The demands on the operands of an equation with nested programs, and on the outputs of each of those."""
    outside, results, carried = list(results), list(results), nested.carried(eqn)
    while True:
        operands = [Demand.NONE] * len(eqn.invars)
        outputs = [(Demand.TOLERANCE,) if body.is_test else tuple(results) for body in nested.bodies(eqn)]
        for body, demanded in zip(nested.bodies(eqn), outputs):
            demands = find_demands(body.graph, demanded)
            for i, var in zip(body.operands, body.graph.inputs):
                operands[i] |= demands[var]
        joined = [result | operands[i] for i, result in zip(carried, results)]
        if joined == results[: len(carried)]:
            break
        results[: len(carried)] = joined
    if eqn.primitive.name == "while" and not any(Demand.TOLERANCE in demand for demand in outside):
        # What is computed before the loop does not change between rounds, so only the nearest products matter.
        operands = [(d & ~Demand.TOLERANCE) | Demand.SOLVER if Demand.TOLERANCE in d else d for d in operands]
    if eqn.primitive.name == "cond":  # a solver's choice of branch is part of its test
        operands[0] = _union(results) & Demand.TOLERANCE
    return operands, outputs


def _union(demands: Sequence[Demand]) -> Demand:
    total = Demand.NONE
    for demand in demands:
        total |= demand
    return total


def _through(eqn: Any, results: Sequence[Demand]) -> list[Demand]:
    name, demand = eqn.primitive.name, _union(results)
    is_ranked = name in RANKINGS and demand & (Demand.OUTPUT | Demand.OPERAND)
    is_short_sum = name == "reduce_sum" and size(eqn.invars[0]) <= TINY_DEPTH * size(eqn.outvars[0])
    if name not in _ALGEBRAIC and not is_short_sum:
        demand &= ~(_NEAR | Demand.RANKED if name == "reduce_sum" else _NEAR)
    if is_product(eqn):
        # Rounding anywhere inside an iteration makes it a step function, which may cycle and never converge.
        demand &= Demand.TOLERANCE | Demand.OPERAND
        demand |= Demand.NONE if name in PRODUCTS and depth(eqn) <= TINY_DEPTH else Demand.OPERAND
    elif name in ("argmax", "argmin", "top_k"):  # a decoding loop tests a choice, not a tolerance
        demand = Demand.MAGNIFIED
    elif name in MAGNIFYING:
        demand |= Demand.MAGNIFIED
    elif name in ILL_CONDITIONED or _makes_integers(eqn):
        demand |= Demand.SOLVER
    elif name == "reduce_sum":
        demand &= ~(Demand.AUXILIARY | Demand.RESIDUAL)
    if is_ranked:
        demand |= Demand.RANKED
    if name == "sub" and _subtracts_peers(eqn):
        demand |= Demand.DIFFERENCE
    if name == "exp" and jnp.issubdtype(eqn.invars[0].aval.dtype, jnp.complexfloating):
        demand |= Demand.SINE
    return [demand | _STARTS.get(name, Demand.NONE)] * len(eqn.invars)


def _subtracts_peers(eqn: Any) -> bool:
    a, b = map(size, eqn.invars)
    return min(a, b) > 1 and (a == b or max(a, b) < size(eqn.outvars[0]))


def _makes_integers(eqn: Any) -> bool:
    """Whether `eqn` casts floats to integers, as after routing positions through a one-hot matmul."""
    if eqn.primitive.name != "convert_element_type":
        return False
    return jnp.issubdtype(eqn.invars[0].aval.dtype, jnp.floating) and jnp.issubdtype(
        eqn.params["new_dtype"], jnp.integer
    )
