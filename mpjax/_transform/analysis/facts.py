"""What is known about where each value comes from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Var

from mpjax._transform.analysis import constants
from mpjax._transform.analysis.demands import Demand, find_demands
from mpjax._transform.analysis.selectors import makes_selector
from mpjax._transform.ir import nested
from mpjax._transform.ir.graph import Atom, Graph, once_per_graph
from mpjax._transform.ir.primitives import ANNOTATIONS, LAYOUT, MOVES, is_elementwise, is_product, size

_MAX_PATHS = 8


class Fact(NamedTuple):
    """The origin of a value.

    Attributes:
        activation: Whether a product lies upstream. Weights and data have none.
        paths: The arguments, by path, of which the value is a rearranged or rescaled form.
        recipe: How it is computed, if it depends on no input or may be a mask.
        selects: Whether it is made of comparisons of indices, as a one-hot is.
    """

    activation: bool = False
    paths: frozenset[str] = frozenset()
    recipe: constants.Constant | None = None
    selects: bool = False

    @property
    def constant(self) -> constants.Constant | None:
        """Its recipe, if it depends on no input."""
        return self.recipe if self.recipe and self.recipe.is_known else None

    def join(self, other: "Fact") -> "Fact":
        """What holds for a value that may be either."""
        same = self.recipe if self.recipe is other.recipe else None
        return Fact(self.activation or other.activation, self.paths | other.paths, same, self.selects and other.selects)


class Facts(dict[Var, Fact]):
    """The fact of each variable of one graph."""

    def of(self, atom: Atom) -> Fact:
        """The fact of a variable or a literal."""
        return Fact(recipe=constants.stored(atom.val, atom.aval.dtype)) if hasattr(atom, "val") else self[atom]


@once_per_graph
def find_facts(graph: Graph, inputs: tuple[Fact, ...]) -> Facts:
    """Carries the facts of the inputs through `graph`."""
    facts = Facts(zip(graph.inputs, inputs, strict=True))
    facts.update(
        {
            var: Fact(recipe=constants.stored(value, getattr(var.aval, "dtype", None)))
            for var, value in graph.constants.items()
        }
    )
    for eqn in graph.steps:
        operands = [facts.of(atom) for atom in eqn.invars]
        results = through_bodies(eqn, operands)[1] if nested.bodies(eqn) else _through(eqn, operands)
        facts.update(zip(eqn.outvars, results, strict=True))
    return facts


def through_bodies(eqn: Any, operands: Sequence[Fact]) -> tuple[list[Fact], list[Fact]]:
    """The facts of the operands as the nested programs see them, and those of the equation's results."""
    inside, carried = list(operands), nested.carried(eqn)
    wanted = set()
    for body in nested.bodies(eqn):
        # Only masks and scales are worth knowing. Plans are kept by their facts, which must not hold on to weights.
        demands = find_demands(body.graph, (Demand.NONE,) * len(body.graph.outputs))
        for i, var in zip(body.operands, body.graph.inputs):
            # A body sees only a slice or a shard of some operands, and new values of those that it carries.
            is_whole = inside[i].recipe and i not in carried and var.aval.shape == eqn.invars[i].aval.shape
            if is_whole and Demand.MAGNIFIED in demands[var]:
                wanted.add(i)
    inside = [
        fact if i in wanted else fact._replace(recipe=None, selects=fact.selects and i not in carried)
        for i, fact in enumerate(inside)
    ]
    while True:
        results = [Fact()] * len(eqn.outvars)
        for body in nested.bodies(eqn):
            if not body.is_test:
                facts = find_facts(body.graph, tuple(inside[i] for i in body.operands))
                results = [fact.join(facts.of(atom)) for fact, atom in zip(results, body.graph.outputs, strict=True)]
        joined = [inside[i].join(result) for i, result in zip(carried, results)]
        if joined == inside[carried.start : carried.stop]:
            return inside, results
        inside[carried.start : carried.stop] = joined


def _through(eqn: Any, operands: Sequence[Fact]) -> list[Fact]:
    name = eqn.primitive.name
    activation = is_product(eqn) or any(fact.activation for fact in operands)
    sources: Sequence[Fact] = ()
    if name in ANNOTATIONS or name in LAYOUT or name in MOVES:
        sources = operands
    elif is_elementwise(eqn):  # a kernel times its scale is still that kernel, but no longer the scale
        sources = [fact for fact, atom in zip(operands, eqn.invars) if size(atom) == size(eqn.outvars[0])]
    elif name == "gather" and eqn.invars[0].aval.ndim > 2:  # picks experts' kernels, not rows of an embedding
        sources = operands[:1]
    paths = frozenset(sorted(path for fact in sources for path in fact.paths)[:_MAX_PATHS])
    selects = makes_selector(eqn, [fact.selects for fact in operands], [fact.constant for fact in operands])

    def recipe(index: int) -> constants.Constant | None:
        may_be_mask = not activation or getattr(eqn.outvars[index].aval, "dtype", None) == np.bool_
        return constants.computed(eqn, [fact.recipe for fact in operands], index) if may_be_mask else None

    return [Fact(activation, paths, recipe(i), selects) for i in range(len(eqn.outvars))]
