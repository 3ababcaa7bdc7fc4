"""Finds a network's residual stream and the norms that read it."""

from typing import Any

import jax.numpy as jnp
from jax.extend.core import Var

from mpjax._transform.graph import Graph, variables
from mpjax._transform.primitives import count, is_product, size

_MIN_ROW = 32


def residual_sums(graph: Graph) -> set[Any]:
    """The additions of two branches of equal size, as opposed to a bias or the terms of an activation function."""
    branch: dict[Var, Any] = {}  # the nearest product or sum upstream; an input is its own
    sums = set()
    for eqn in graph.steps:
        operands = variables(eqn.invars)
        largest = max(map(size, operands), default=0)
        branches = list(dict.fromkeys(branch.get(var, var) for var in operands if size(var) == largest))
        if eqn.primitive.name in ("add", "sub") and len(branches) > 1 and largest == size(eqn.outvars[0]):
            sums.add(eqn)
        starts = len(branches) != 1 or is_product(eqn)
        branch.update(dict.fromkeys(eqn.outvars, eqn if starts else branches[0]))
    return sums


def norm_inputs(graph: Graph) -> dict[Var, tuple[int, ...]]:
    """The float32 values whose squares are summed, perhaps after centring, with the axes of that sum."""
    found = {}
    for step in graph.steps:
        square = step.primitive.name == "reduce_sum" and graph.producer(step.invars[0], "square", "integer_pow", "mul")
        if not square or square.invars[0] is not square.invars[-1] or square.params.get("y", 2) != 2:
            continue
        x, axes = square.invars[0], tuple(step.params["axes"])
        if x.aval.dtype == jnp.float32 and count(x.aval.shape[axis] for axis in axes) >= _MIN_ROW:
            found[x] = axes
            if (centring := graph.producer(x, "sub")) and size(centring.invars[1]) < size(x):
                found[centring.invars[0]] = axes
    return found


def stream_terms(graph: Graph) -> set[Var]:
    """The values that, with at most a bias, are added to a stream which is stored in float32 anyway."""
    stored, terms = norm_inputs(graph).keys() | graph.returned, set()
    for step in residual_sums(graph):
        for var in variables(step.invars) if step.primitive.name == "add" and step.outvars[0] in stored else ():
            if (bias := graph.producer(var, "add")) and size(bias.invars[1]) < size(var) and graph.only_consumer(var):
                var = bias.invars[0]
            if graph.only_consumer(var):
                terms.add(var)
    return terms
