"""The plan of a program: every decision about it, made before anything runs. Reports read the same plan."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Var

from mpjax._base.policy import Policy
from mpjax._transform.analysis.demands import Demand
from mpjax._transform.analysis.facts import Fact
from mpjax._transform.ir.graph import Graph, Rewrite
from mpjax._transform.rules.driver import Miss
from mpjax._transform.rules.precision import Decision, Reason, decisions_in, rounding_of
from mpjax._transform.rules.sensitive import Marks


class SharedPlans:
    """The plans of nested programs, by jaxpr and site. Each lives as long as both its jaxpr and this object."""

    def __init__(self) -> None:
        self.of: weakref.WeakKeyDictionary[Any, dict[Site, Plan]] = weakref.WeakKeyDictionary()


class Site(NamedTuple):
    """Where a program stands. Uses of one program at equal sites share one plan.

    Attributes:
        policy: The policy.
        inputs: Where its inputs come from.
        outputs: Where its outputs go.
        scope: The name scope around it; None if names are not needed, which lets more uses share.
        frozen: A reason to leave all its products alone.
        checkpointed: Whether the user has said what to store, with `jax.checkpoint` or a custom derivative.
        fixed: In a scan's body, the number of leading inputs that are the same in every round.
        carried: In a scan's body, the number of inputs after those that pass from round to round; else None.
        is_loss: Whether its main results go on to the function's loss. What they depend on is then no optimizer's.
        marks: Its products that are sensitive for what the program around it does with them.
        scheduled: Whether mpjax takes the gradient itself, and this is in no loop, whose saved values are copied.
        observer: Called as `observer(plan, step, args, run)` in place of each `run(step, args)`, for `audit`.
        shared: Where to keep nested plans, if not for the life of the process.
    """

    policy: Policy
    inputs: tuple[Fact, ...]
    outputs: tuple[Demand, ...]
    scope: str | None = None
    frozen: Reason | None = None
    checkpointed: bool = False
    fixed: int = 0
    carried: int | None = None
    is_loss: bool = False
    marks: Marks = frozenset()
    scheduled: bool = False
    observer: Callable[..., Sequence[Any]] | None = None
    shared: SharedPlans | None = None


class Storage(NamedTuple):
    """How the values that a program's backward pass needs are chosen, once it is known which have derivatives.

    Attributes:
        why_not: The reason, if there is one, for which the choice is left to JAX.
        held: The inputs that stay in memory anyway, such as weights.
        fixed: The inputs that are the same in each round of a loop.
        in_loop: Whether the program is a scan's body.
        packs: Whether the float32 input of a norm may be stored in 16 bits.
        keeps_slopes: Whether a large activation's result and slope are both stored. The backward pass's matmul then
            multiplies by the slope, and no pass over memory is left between it and the next.
        updates: Whether, when it is not differentiated, its large matmuls take in the sums after them.
    """

    why_not: str = ""
    held: frozenset[Var] = frozenset()
    fixed: frozenset[Var] = frozenset()
    in_loop: bool = False
    packs: bool = False
    keeps_slopes: bool = False
    updates: bool = False


@dataclasses.dataclass(eq=False)
class Plan:
    """A graph with its decisions and rewrites in place.

    Attributes:
        graph: The steps to run.
        site: Where the program stands.
        children: For each equation that holds products in nested programs, their plans.
        misses: The patterns that nearly matched a rule.
        storage: How its saved values are chosen.
        jaxpr: The emitted program, once a nested plan has been emitted.
    """

    graph: Graph
    site: Site
    children: dict[Any, list["Plan"]]
    misses: Sequence[Miss]
    storage: Storage
    jaxpr: Any = None

    @functools.cached_property
    def decisions(self) -> list[Decision]:
        """Its own products, those inside rewrites too."""
        return [decision for step in self.graph.steps for decision in decisions_in(step)]

    @functools.cached_property
    def rounds(self) -> bool:
        """Whether anything in the program changes."""
        inner = (child for plans in self.children.values() for child in plans)
        return any(isinstance(step, Rewrite) or rounding_of(step) for step in self.graph.steps) or any(
            child.rounds for child in inner
        )

    @functools.cached_property
    def is_emitted(self) -> bool:
        """Whether the program is rebuilt, rather than called as it is."""
        inner = any(child.is_emitted for plans in self.children.values() for child in plans)
        return self.rounds or inner or self.site.observer is not None or any(d.changes for d in self.decisions)

    def all_decisions(self) -> Iterator[Decision]:
        """The decisions at any depth, those of a shared plan once."""
        seen, pending = {self}, [self]
        while pending:
            plan = pending.pop()
            yield from plan.decisions
            fresh = [child for plans in plan.children.values() for child in plans if child not in seen]
            seen.update(fresh)
            pending.extend(dict.fromkeys(fresh))
