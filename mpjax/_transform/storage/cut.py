"""Chooses which forward values to save, as a minimum cut between what is costly to compute and what is needed."""

from collections.abc import Sequence, Set

import numpy as np
from jax.extend.core import Var
from scipy.sparse import csgraph, csr_array

from mpjax._transform.analysis.streams import residual_sums
from mpjax._transform.ir.graph import Graph, Step, variables
from mpjax._transform.ir.primitives import FUSIBLE, is_elementwise, size

_SOURCE, _SINK = 0, 1
_UNCUTTABLE = 2**30
_PACKED = 0.55  # half the bytes, but a value that is half already is better
_RESOLUTION = 2**28  # the solver counts in int32


def choose_saved(
    graph: Graph, needed: Sequence[Var], held: Set[Var], fixed: Set[Var], packable: Set[Var], once: Set[Step]
) -> tuple[list[Var], list[Step]]:
    """The values to save, and the steps that rebuild `needed` from them.

    Args:
        graph: The forward pass.
        needed: The values that the backward pass reads.
        held: Inputs that stay in memory anyway, such as weights.
        fixed: Inputs that are the same in each round of a loop. What follows from them alone is stored once.
        packable: Values that can be stored in half their size.
        once: Cheap steps that are not to run again.
    """
    cheap = _cheap_steps(graph) - once
    free = {*held, *graph.constants}
    invariant = set(fixed)
    for step in graph.steps if fixed else ():
        if step in cheap and (operands := variables(step.invars)) and invariant.issuperset(operands):
            invariant.update(var for var in step.outvars if size(var) <= max(map(size, operands)))
    free |= invariant

    # Each value is an edge from its node 2i to 2i + 1, which costs its bytes to cut.
    reached = graph.upstream(needed, lambda var: var not in free and graph.producer(var) in cheap)
    node = {var: 2 * i for i, var in enumerate(reached, start=1)}
    costs = np.array(
        [0 if var in free else _bytes(var) * (_PACKED if var in packable else 1) for var in reached], dtype=float
    )
    costs = np.ceil(costs * min(1.0, _RESOLUTION / max(costs.sum(), 1.0)))
    edges = {(node[var], node[var] + 1): cost for var, cost in zip(reached, costs) if cost}
    edges.update({(node[var] + 1, _SINK): _UNCUTTABLE for var in needed})
    for var in reached:
        step = graph.producer(var)
        if step is not None and step in cheap and var not in free:
            edges.update({(node[operand] + 1, node[var]): _UNCUTTABLE for operand in variables(step.invars)})
        else:
            edges[_SOURCE, node[var]] = _UNCUTTABLE
    late = _sink_side(edges, 2 * len(reached) + 2)

    used = graph.upstream(needed, lambda var: node[var] in late)
    rebuilt = {graph.producer(var) for var in used if node[var] in late}
    saved = [var for var in used if graph.producer(var) not in rebuilt and var not in graph.constants]
    return saved, [step for step in graph.steps if step in rebuilt]


def _cheap_steps(graph: Graph) -> set[Step]:
    """The steps that may run again in the backward pass."""
    # A residual stream could be rebuilt from all its half-precision terms, but each layer would read them all.
    sums = residual_sums(graph)
    cheap, summed = set(), set()
    for step in (step for step in graph.steps if step.outvars):
        follows_sum = any(var in summed and size(var) == size(step.outvars[0]) for var in variables(step.invars))
        is_sum = not sums.isdisjoint(step.outvars)
        fusible = step.primitive.name in FUSIBLE or is_elementwise(step)
        if fusible and not step.effects and not (is_sum and follows_sum):
            cheap.add(step)
            if is_sum or follows_sum:
                summed.update(step.outvars)
    return cheap


def _bytes(var: Var) -> int:
    return size(var) * getattr(getattr(var.aval, "dtype", None), "itemsize", 4)


def _sink_side(edges: dict[tuple[int, int], float], nodes: int) -> set[int]:
    """The nodes behind the minimum cut that is nearest the sink, which recomputes least."""
    if not edges:
        return set()
    tails, heads = np.array(list(edges), dtype=np.int32).T
    capacity = csr_array((np.array(list(edges.values()), dtype=np.int32), (tails, heads)), shape=(nodes, nodes))
    spare = (capacity - csgraph.maximum_flow(capacity, _SOURCE, _SINK).flow) > 0
    return set(csgraph.breadth_first_order(spare.T, _SINK, return_predecessors=False).tolist())
