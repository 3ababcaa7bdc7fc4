"""Finds a network's residual stream and the norms that read it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import Var

from mpjax._transform.ir.graph import Atom, Graph, once_per_graph, variables
from mpjax._transform.ir.primitives import LAYOUT, count, is_product, size

_MIN_ROW = 32


@once_per_graph
def residual_sums(graph: Graph) -> set[Var]:
    """The sums of two branches of equal size, as opposed to a bias or the terms of an activation function."""
    branch: dict[Var, Any] = {}  # the nearest product or sum upstream; an input is its own
    sums = set()
    for eqn in graph.steps:
        operands = variables(eqn.invars)
        largest = max(map(size, operands), default=0)
        branches = list(dict.fromkeys(branch.get(var, var) for var in operands if size(var) == largest))
        if eqn.primitive.name in ("add", "sub") and len(branches) > 1 and largest == size(eqn.outvars[0]):
            sums.add(eqn.outvars[0])
        starts = len(branches) != 1 or is_product(eqn)
        branch.update(dict.fromkeys(eqn.outvars, eqn if starts else branches[0]))
    return sums


class Norm(NamedTuple):
    """The statistics that a norm takes of a value.

    Attributes:
        axes: The axes of a row.
        squares: The sum of each row's squares, which is at least the square of any entry's distance from the mean.
        total: The sum of each row, if the norm subtracts the mean.
    """

    axes: tuple[int, ...]
    squares: Var
    total: Var | None


@once_per_graph
def norm_inputs(graph: Graph) -> dict[Var, Norm]:
    """The float32 values whose squares are summed, perhaps after centring, and then rooted."""
    found = {}
    for step in graph.steps:
        if step.primitive.name != "reduce_sum" or not (x := squared(graph, step.invars[0])):
            continue
        axes = tuple(step.params["axes"])
        if (
            x.aval.dtype == jnp.float32
            and _reaches_root(graph, step, size(x))
            and count(x.aval.shape[axis] for axis in axes) >= _MIN_ROW
        ):
            found[x] = Norm(axes, step.outvars[0], next(iter(totals(graph, x, axes)), None))
            centring = graph.producer(x, "sub")
            if centring and size(centring.invars[1]) < size(x) == size(whole := centring.invars[0]):
                sources = graph.upstream(centring.invars[1:], lambda var: not _is_sum(graph, var))
                for total in filter(sources.__contains__, totals(graph, whole, axes)):
                    found[whole] = Norm(axes, step.outvars[0], total)
    return found


def squared(graph: Graph, atom: Atom) -> Atom | None:
    """The value of which `atom` is the square, if it is one."""
    step = graph.producer(atom, "square", "integer_pow", "mul")
    return step.invars[0] if step and step.invars[0] is step.invars[-1] and step.params.get("y", 2) == 2 else None


def _is_sum(graph: Graph, var: Var) -> bool:
    return graph.producer(var, "reduce_sum") is not None


def totals(graph: Graph, x: Var, axes: tuple[int, ...]) -> list[Var]:
    """The sums of `x` over `axes`. A mean and a variance may each have their own."""
    sums = (step for step in graph.consumers(x) if step.primitive.name == "reduce_sum")
    return [step.outvars[0] for step in sums if tuple(step.params["axes"]) == axes]


def _reaches_root(graph: Graph, step: Any, largest: int) -> bool:
    """Whether a square root follows, which tells a norm from a mean squared error."""
    small = graph.downstream(step.outvars, lambda reader: all(size(x) < largest for x in reader.outvars))
    return any(graph.producer(var, "rsqrt", "sqrt", "pow") for var in small)


def stream_terms(graph: Graph) -> set[Var]:
    """The values that, with at most a bias, are added to a stream which is stored in float32 anyway."""
    stored, terms = norm_inputs(graph).keys() | graph.returned, set()
    for step in graph.producers(residual_sums(graph)):
        for var in variables(step.invars) if step.primitive.name == "add" and step.outvars[0] in stored else ():
            if (bias := graph.producer(var, "add")) and size(bias.invars[1]) < size(var) and graph.only_consumer(var):
                var = bias.invars[0]
            if graph.only_consumer(var):
                terms.add(var)
    return terms


def is_deviation(graph: Graph, atom: Atom, steps: int = 4) -> bool:
    """Whether `atom` is a norm's deviation or its inverse, perhaps times a weight."""
    if graph.producer(atom, "rsqrt", "sqrt"):
        return True
    step = graph.producer(atom, "mul", "div", *LAYOUT)
    return bool(steps and step and any(is_deviation(graph, operand, steps - 1) for operand in step.invars))
