"""Recognises patterns that have a better kernel. Each finder matches one pattern, or says why it does not."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import InconclusiveDimensionOperation

from mpjax._transform.analysis.facts import Facts
from mpjax._transform.ir.axes import Mismatch
from mpjax._transform.ir.graph import Graph, Rewrite, Step
from mpjax._transform.rules.attention import pattern as attention_pattern
from mpjax._transform.rules.loss import pattern as loss_pattern
from mpjax._transform.rules.precision import Decision

# Each has `candidates(graph, decisions)`, giving (step, products) pairs, and `match(graph, facts, decisions, step)`,
# giving a rewrite, the products that it replaces and a description. If two matches may claim one step, as the losses
# in one sum do, it sets `OVERLAPS`, and each is sought in the graph that the last one left.
_PATTERNS = {"attention": attention_pattern, "cross-entropy": loss_pattern}


class Fusion(NamedTuple):
    """A kernel in the place of some products."""

    kernel: str
    detail: str
    products: Sequence[Step]
    rewrite: Rewrite


class Miss(NamedTuple):
    """Products that nearly matched a kernel, and why they did not."""

    kernel: str
    why: str
    products: Sequence[Step]


def fuse(
    graph: Graph, facts: Facts, decisions: dict[Step, Decision], *, enabled: bool
) -> tuple[Graph, list[Fusion], list[Miss]]:
    """The graph with kernels in place, those kernels, and the near misses."""
    fusions: list[Fusion] = []
    misses: list[Miss] = []
    for kernel, pattern in _PATTERNS.items():
        candidates = list(pattern.candidates(graph, decisions))
        for group in [[candidate] for candidate in candidates] if pattern.OVERLAPS else [candidates]:
            found: list[Fusion] = []
            for step, products in group:
                try:
                    if not enabled:
                        raise Mismatch("fused kernels are off; Policy(fuse=True) turns them on")
                    rewrite, products, detail = pattern.match(graph, facts, decisions, step)
                    found.append(Fusion(kernel, detail, products, _on_any_mesh(rewrite)))
                except Mismatch as why:
                    misses.append(Miss(kernel, str(why), products))
                except InconclusiveDimensionOperation:
                    misses.append(Miss(kernel, "its shapes are symbolic", products))
            graph, placed = _place(graph, found)
            fusions += placed
            misses += [
                Miss(kernel, "its intermediate values are used elsewhere", f.products) for f in found if f not in placed
            ]
    return graph, fusions, misses


def _place(graph: Graph, found: Sequence[Fusion]) -> tuple[Graph, list[Fusion]]:
    """A product that outlives its kernel has other readers, and would be computed twice, so that kernel is left out."""
    fused = graph.rewritten(fusion.rewrite for fusion in found)
    alive = set(fused.steps)
    clean = [fusion for fusion in found if alive.isdisjoint(fusion.products)]
    return fused if len(clean) == len(found) else graph.rewritten(fusion.rewrite for fusion in clean), clean


def _on_any_mesh(rewrite: Rewrite) -> Rewrite:
    """Kernels reshape freely, which explicit mesh axes forbid, so inside them XLA places the arrays."""

    def apply(*args: Any) -> Sequence[Any]:
        mesh = rewrite.outvars[0].aval.sharding.mesh
        if not mesh.explicit_axes:
            return rewrite.apply(*args)
        shardings = [var.aval.sharding.spec for var in rewrite.outvars]
        with jax.sharding.use_abstract_mesh(mesh):
            run = jax.sharding.auto_axes(jax.jit(lambda *args: list(rewrite.apply(*args))), axes=mesh.explicit_axes)
            return run(*map(jax.numpy.asarray, args), out_sharding=shardings)

    return dataclasses.replace(rewrite, apply=apply)
