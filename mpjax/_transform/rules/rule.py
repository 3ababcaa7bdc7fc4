"""What a rule is, and what it is shown."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from mpjax._base.dtypes import F32
from mpjax._base.policy import Policy
from mpjax._transform.analysis.facts import Facts
from mpjax._transform.ir.graph import Atom, Graph, Step
from mpjax._transform.rules.precision import frozen_by_scope


@dataclasses.dataclass(frozen=True)
class Context:
    """A graph that is being rewritten.

    Attributes:
        graph: As the earlier rules left it. Each product in it is a `Decision`.
        written: As the user wrote it. Rewrites keep the variables that they compute, so its analyses stay valid.
        facts: Where each value comes from.
        policy: The policy.
    """

    graph: Graph
    written: Graph
    facts: Facts
    policy: Policy

    @property
    def half(self) -> Any:
        """The type of rounded operands."""
        return self.policy.half

    def is_inner_activation(self, atom: Atom) -> bool:
        """Whether `atom` is a float32 value between products, which a rule may hold in half."""
        step = self.graph.producer(atom)
        if step is None or atom in self.graph.returned or getattr(atom.aval, "dtype", None) != F32:
            return False
        return self.facts.of(atom).activation and not frozen_by_scope(step)


class Rule(NamedTuple):
    """A named rewrite. It must be the same function as the steps that it replaces, and no less exact than casts.

    Attributes:
        name: What `explain` shows, and `Policy(disable=...)` takes.
        about: What it does to the rounding, for reports.
        anchors: The primitives of the steps to try it on.
        match: Gives the steps to put in the place of those that compute the same variables. It gives none if the
            program is nothing like its pattern, and raises `Mismatch` if it is nearly so.
        is_kernel: Whether it is a fused kernel, which `Policy(fuse=False)` turns off.
        overlaps: Whether two matches may claim one step, as the losses in one sum do. Each is then sought in the
            graph that the last one left.
    """

    name: str
    about: str
    anchors: Collection[str] | None
    match: Callable[[Context, Step], Sequence[Step]]
    is_kernel: bool = False
    overlaps: bool = False
