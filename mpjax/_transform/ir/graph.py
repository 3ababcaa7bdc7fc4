"""A flat program, and the loop that runs one."""

import dataclasses
import functools
import heapq
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal, Primitive, Var

from mpjax._base.internals import has_side_effects

Atom = Any  # a Var or a Literal
Step = Any  # a JaxprEqn, a Rewrite, or a product with its rounding


REWRITE = Primitive("rewrite")


@dataclasses.dataclass(frozen=True, eq=False)
class Rewrite:
    """A function that stands in a graph for the steps which computed `outvars`.

    Attributes:
        detail: What was recognised, for reports.
        rule: The name of the rule that made it.
        replaced: The steps from `invars` to `outvars` that it stands for, which are its reference.
    """

    apply: Callable[..., Sequence[Any]]
    invars: Sequence[Atom]
    outvars: Sequence[Atom]
    source_info: Any
    ctx: Any
    detail: str = ""
    rule: str = ""
    replaced: Sequence[Step] = ()
    primitive = REWRITE
    params = types.MappingProxyType[str, Any]({})
    effects = ()

    @classmethod
    def of(
        cls, step: Step, apply: Callable[..., Sequence[Any]], invars: Sequence[Atom] | None = None, detail: str = ""
    ) -> "Rewrite":
        """In the place of `step`, and by default on its operands."""
        return cls(apply, step.invars if invars is None else invars, step.outvars, step.source_info, step.ctx, detail)

    def replace(self, **changes: Any) -> "Rewrite":
        """A changed copy, as of an equation."""
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """Steps in an order in which they can run."""

    inputs: Sequence[Atom]
    steps: Sequence[Step]
    outputs: Sequence[Atom]
    constants: dict[Var, Any]

    @functools.cached_property
    def _producers(self) -> dict[Var, Step]:
        return {var: step for step in self.steps for var in step.outvars}

    @functools.cached_property
    def _consumers(self) -> dict[Var, list[Step]]:
        found = defaultdict(list)
        for step in self.steps:
            for var in dict.fromkeys(variables(step.invars)):
                found[var].append(step)
        return found

    @functools.cached_property
    def _positions(self) -> dict[Step, int]:
        return {step: i for i, step in enumerate(self.steps)}

    @functools.cached_property
    def returned(self) -> frozenset[Var]:
        """The variables among the outputs."""
        return frozenset(variables(self.outputs))

    def producer(self, atom: Atom, *names: str) -> Step | None:
        """The step that computes `atom`, provided that its primitive is one of `names`, if any are given."""
        step = self._producers.get(atom) if isinstance(atom, Var) else None
        return step if step is None or not names or step.primitive.name in names else None

    def consumers(self, var: Var) -> Sequence[Step]:
        """The steps that read `var`."""
        return self._consumers.get(var, ())

    def only_consumer(self, var: Var) -> Step | None:
        """The step that reads `var`, if nothing else needs it."""
        steps = self.consumers(var)
        return steps[0] if len(steps) == 1 and var not in self.returned else None

    def upstream(self, start: Iterable[Atom], passes: Callable[[Var], Any] = bool) -> dict[Var, None]:
        """`start` and what it is computed from, nearest first. The search goes on only where `passes` holds."""
        return reached(start, lambda var: step.invars if (step := self.producer(var)) and passes(var) else ())

    def downstream(self, start: Iterable[Atom], passes: Callable[[Step], Any] = bool) -> dict[Var, None]:
        """`start` and what is computed from it by steps for which `passes` holds, nearest first."""
        return reached(start, lambda var: [x for step in self.consumers(var) if passes(step) for x in step.outvars])

    def producers(self, values: Iterable[Var]) -> list[Step]:
        """The steps that compute `values`, in the order in which they run."""
        return sorted(set(filter(None, map(self.producer, values))), key=self._positions.__getitem__)

    def pruned(self) -> "Graph":
        """Without the steps that neither an output nor an effect needs."""
        live, steps = set(self.returned), []
        for step in reversed(self.steps):
            if has_side_effects(step) or not live.isdisjoint(step.outvars):
                steps.append(step)
                live.update(variables(step.invars))
        return dataclasses.replace(self, steps=steps[::-1])

    def rewritten(self, new: Iterable[Step]) -> "Graph":
        """With each new step in place of the producers of its results, and what that leaves unused removed."""
        replacement = {var: step for step in new for var in step.outvars}
        if not replacement:
            return self
        steps = dict[Step, None]()
        for step in self.steps:
            if step.outvars and step.outvars[0] in replacement:
                step = replacement[step.outvars[0]]
                steps.update(
                    {replacement[x]: None for x in variables(step.invars) if x in replacement and not self.producer(x)}
                )
            steps[step] = None
        return dataclasses.replace(self, steps=_in_order(list(steps))).pruned()


def once_per_graph[T](analysis: Callable[..., T]) -> Callable[..., T]:
    """Remembers `analysis(graph, *args)` for as long as the graph lives."""
    found = weakref.WeakKeyDictionary[Graph, dict[Any, T]]()

    @functools.wraps(analysis)
    def remembered(graph: Graph, *args: Any) -> T:
        known = found.setdefault(graph, {})
        if args not in known:
            known[args] = analysis(graph, *args)
        return known[args]

    return remembered


def reached(start: Iterable[Atom], neighbours: Callable[[Var], Iterable[Atom]]) -> dict[Var, None]:
    """`start` and all that any number of moves to `neighbours` leads to, nearest first."""
    found = dict.fromkeys(variables(start))
    pending = list(found)
    for var in pending:
        for other in variables(neighbours(var)):
            if other not in found:
                found[other] = None
                pending.append(other)
    return found


def _in_order(steps: list[Step]) -> list[Step]:
    """Delays the steps whose operands come later. Steps with side effects keep their order."""
    position = {var: i for i, step in enumerate(steps) for var in step.outvars}
    waiting, followers, last_effect = [], defaultdict(list), list[int]()
    for i, step in enumerate(steps):
        before = {position[var] for var in variables(step.invars) if var in position}
        if has_side_effects(step):
            before.update(last_effect)
            last_effect = [i]
        waiting.append(len(before))
        for j in before:
            followers[j].append(i)
    ready, ordered = [i for i, n in enumerate(waiting) if not n], []
    while ready:
        i = heapq.heappop(ready)
        ordered.append(steps[i])
        for j in followers[i]:
            waiting[j] -= 1
            if not waiting[j]:
                heapq.heappush(ready, j)
    assert len(ordered) == len(steps), "a rewrite depends on its own result"
    return ordered


def variables(atoms: Iterable[Atom]) -> list[Var]:
    """The atoms that are not literals."""
    return [atom for atom in atoms if isinstance(atom, Var)]


def renamed(step: Step, names: dict[Var, Var], results: bool = False) -> Step:
    """`step` on other operands, and if asked with other results."""
    invars = [names.get(atom, atom) if isinstance(atom, Var) else atom for atom in step.invars]
    if not results and all(new is old for new, old in zip(invars, step.invars)):
        return step
    return step.replace(invars=invars, outvars=[names[var] for var in step.outvars] if results else step.outvars)


def as_written(step: Step, args: Sequence[Any]) -> Sequence[Any]:
    """Runs one step unchanged."""
    if isinstance(step, Rewrite):
        return step.apply(*args)
    if step.primitive.name in ("custom_jvp_call", "custom_vjp_call"):  # a rule may index its operands with tracers
        args = [jnp.asarray(x) if not isinstance(x, jax.Array | jax.Ref) and np.ndim(x) else x for x in args]
    results = step.primitive.bind(*args, **step.primitive.get_bind_params(step.params))
    return results if step.primitive.multiple_results else [results]


def evaluate(
    graph: Graph, args: Sequence[Any], run: Callable[[Step, Sequence[Any]], Sequence[Any]] = as_written
) -> list[Any]:
    """Runs `graph`, each step under its own traceback and name scope so that errors and profiles point at the user."""
    values = graph.constants | dict(zip(graph.inputs, args, strict=True))

    def read(atom: Atom) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    outer = source_info_util.current_name_stack()
    for step in graph.steps:
        source = step.source_info
        with source_info_util.user_context(source.traceback, name_stack=outer + source.name_stack), step.ctx.manager:
            values.update(zip(step.outvars, run(step, [read(atom) for atom in step.invars]), strict=True))
        for var in variables(step.invars):  # an eager run frees each array after its last use
            if graph.consumers(var)[-1] is step and var not in graph.returned:
                values.pop(var, None)
    return [read(atom) for atom in graph.outputs]
