"""Chooses which forward values to save, as a minimum cut between what is costly to compute and what is needed."""

import functools
import math
from collections.abc import Callable, Sequence, Set

import numpy as np
from jax.extend.core import Var
from scipy.sparse import csgraph, csr_array

from mpjax._transform.analysis.streams import residual_sums
from mpjax._transform.ir.graph import Graph, Step, variables
from mpjax._transform.ir.primitives import FUSIBLE, LAYOUT, is_elementwise, size
from mpjax._transform.storage.sizes import whole_bytes

_SOURCE, _SINK = 0, 1
_UNCUTTABLE = 2**30
_PACKED = 0.55  # half the bytes, but a value that is half already is better
_SMALL = 64  # a statistic is at least this many times smaller than the largest value that is needed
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
    # Work on a norm's statistics would take kernels of its own, whose launches cost more than storing their results.
    small = max(map(size, needed), default=0) // _SMALL
    summaries = graph.downstream(
        (
            x
            for step in graph.steps
            if step.primitive.name.startswith("reduce")
            for x in step.outvars
            if size(x) <= small
        ),
        lambda step: all(size(x) <= small for x in step.outvars),
    )
    cheap = _cheap_steps(graph) - once - {s for s in graph.producers(summaries) if s.primitive.name not in LAYOUT}
    free = {*held, *graph.constants}
    invariant = set(fixed)
    for step in graph.steps if fixed else ():
        if step in cheap and (operands := variables(step.invars)) and invariant.issuperset(operands):
            invariant.update(var for var in step.outvars if size(var) <= max(map(size, operands)))
    free |= invariant

    def keeping(var: Var) -> float:
        return 0 if var in free else whole_bytes(var.aval) * (_PACKED if var in packable else 1)

    return minimum_cut(graph, needed, keeping, lambda step: 0 if step in cheap else None)


def minimum_cut(
    graph: Graph, needed: Sequence[Var], keeping: Callable[[Var], float], repeating: Callable[[Step], float | None]
) -> tuple[list[Var], list[Step]]:
    """The cheapest values to save and steps to repeat, for `needed`. A step whose cost is None is not repeated."""
    keeping, repeating = functools.cache(keeping), functools.cache(repeating)

    def can_rebuild(var: Var) -> bool:
        return bool(keeping(var)) and (step := graph.producer(var)) is not None and repeating(step) is not None

    # What lies behind the cut is there in the backward pass. A value is an edge from its step, or from the source,
    # and a step is an edge from the source that only cuts if its operands are behind the cut too.
    reached = graph.upstream(needed, can_rebuild)
    steps = graph.producers(filter(can_rebuild, reached))
    node = {item: i for i, item in enumerate([*reached, *steps], start=2)}
    priced = {(_SOURCE, node[step]): repeating(step) or 0 for step in steps}
    priced |= {(node[graph.producer(x)] if can_rebuild(x) else _SOURCE, node[x]): keeping(x) for x in reached}
    scale = min(_RESOLUTION / max(sum(map(keeping, needed)), 1e-9), 2.0**10)
    edges = {edge: min(math.ceil(cost * scale), _UNCUTTABLE) for edge, cost in priced.items() if cost}
    edges |= {(node[var], _SINK): _UNCUTTABLE for var in needed}
    edges |= {(node[var], node[step]): _UNCUTTABLE for step in steps for var in variables(step.invars)}
    late = _sink_side(edges, len(node) + 2)

    def is_rebuilt(var: Var) -> bool:
        return can_rebuild(var) and node[graph.producer(var)] in late

    used = graph.upstream(needed, is_rebuilt)
    rebuilt = graph.producers(filter(is_rebuilt, used))
    made = {var for step in rebuilt for var in step.outvars}
    return [var for var in used if var not in made and var not in graph.constants], rebuilt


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


def _sink_side(edges: dict[tuple[int, int], int], nodes: int) -> set[int]:
    """The nodes behind the minimum cut that is nearest the sink, which recomputes least."""
    if not edges:
        return set()
    tails, heads = np.array(list(edges), dtype=np.int32).T
    capacity = csr_array((np.array(list(edges.values()), dtype=np.int32), (tails, heads)), shape=(nodes, nodes))
    spare = (capacity - csgraph.maximum_flow(capacity, _SOURCE, _SINK).flow) > 0
    return set(csgraph.breadth_first_order(spare.T, _SINK, return_predecessors=False).tolist())
