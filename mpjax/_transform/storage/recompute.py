"""Rewrites a traced gradient to compute values again in its backward pass, instead of keeping them.

What is kept is a minimum cut of the forward pass, where keeping a value costs its bytes at some price and dropping it
costs the time of its step. The same steps run again on the same operands, so no result changes.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any, NamedTuple

import jax
from jax.extend.core import Var

from mpjax._base.internals import has_side_effects
from mpjax._transform.ir.graph import Atom, Graph, Rewrite, Step, reached, renamed, variables
from mpjax._transform.ir.loop import Loop
from mpjax._transform.ir.primitives import is_elementwise
from mpjax._transform.ops.product import written_product
from mpjax._transform.storage import costs
from mpjax._transform.storage.cut import minimum_cut
from mpjax._transform.storage.footprint import INLINE
from mpjax._transform.storage.sizes import BytesOf, whole_bytes

_BARRIER = "optimization_barrier"
# Memory is this much dearer at the start of a pass than at its end. As the price rises, equal layers then give way
# one at a time, and first those whose values are kept longest.
_TILT = 0.25
# A value this much smaller than the largest, such as a norm's statistics, is always kept.
_NEGLIGIBLE = 1 / 256


class Passes(NamedTuple):
    """A gradient's graph, with each barrier of the forward pass cut into one for each operand."""

    graph: Graph
    forward: Sequence[Step]
    backward: Sequence[Step]

    @classmethod
    def of(cls, graph: Graph, start: int) -> "Passes":
        """Of a graph whose backward pass starts at that step."""
        return cls(graph, _cut_barriers(graph.steps[:start]), graph.steps[start:])

    def needs(self) -> list[Var]:
        """What the backward pass reads of the forward pass's values."""
        made = {var for step in self.forward for var in step.outvars}
        return [var for var in _operands(self.backward) if var in made]


def recomputing(passes: Passes, price: float, walls: Set[Var], bytes_of: BytesOf) -> tuple[Graph, list[Step]]:
    """The gradient when a byte is worth `price` in time and `walls` are always kept, and the steps that it adds."""
    passes, added = _within_loops(passes, price, walls, bytes_of)
    graph, needed = passes.graph, passes.needs()
    forward = Graph(graph.inputs, passes.forward, needed, graph.constants)
    again = _choose(forward, {*graph.inputs, *graph.returned}, walls, price, bytes_of)
    rebuilt, rest = rebuilt_steps(passes)
    backward, outputs = _interleaved([*again, *rebuilt], dataclasses.replace(graph, steps=rest))
    # XLA could otherwise put off any part of the forward pass, and keep its operands meanwhile.
    kept = [var for var in _operands(backward) if forward.producer(var)]
    fence, names = _fence(kept, passes.backward[0])
    steps = [*passes.forward, *fence, *(renamed(step, names) for step in backward)]
    result = dataclasses.replace(graph, steps=steps, outputs=outputs).pruned()
    return dataclasses.replace(result, steps=_joined_barriers(result.steps)), [*added, *again]


def rebuilt_steps(passes: Passes) -> tuple[list[Step], list[Step]]:
    """The backward pass's steps that rebuild large values from saved ones, which XLA may run early, and the others."""
    steps: list[Step] = []
    for step in passes.backward:
        # cuDNN needs a padded or transposed copy of the saved operand of a strided convolution.
        written = written_product(step.primitive, step.params)
        if written and math.prod(dict(written.params).get("rhs_dilation", ())) > 1:
            fence, names = _fence(variables(step.invars), step, apart=True)
            steps, step = [*steps, *fence], renamed(step, names)
        steps.append(step)
    backward, saved = Graph([], steps, [], {}), passes.needs()
    late = backward.downstream(var for step in steps if step is steps[0] or step.effects for var in step.outvars)
    largest = max((whole_bytes(var.aval) for var in saved), default=0)
    large = [x for x in backward.downstream(saved) if x not in late and whole_bytes(x.aval) > _NEGLIGIBLE * largest]
    rebuilt = dict.fromkeys(backward.producers(backward.upstream(set(large) - passes.graph.returned)))
    return list(rebuilt), [step for step in steps if step not in rebuilt]


def narrow_points(passes: Passes, bytes_of: BytesOf) -> Callable[[float], frozenset[Var]]:
    """A function from a number of stretches to the values that pass between them, as the stream does between layers.

    Keeping those stops one recomputation from reaching back through the whole network.
    """
    forward = Graph(passes.graph.inputs, passes.forward, [], {})
    needed, position = set(passes.needs()), {step: i for i, step in enumerate(forward.steps)}
    spans, change, saved, worth = {}, [0] * (len(position) + 1), [0], [0.0]
    for i, step in enumerate(forward.steps):
        for var in step.outvars:
            readers = [s for s in forward.consumers(var) if s.outvars and not _is_only_saved(forward, s)]
            if readers:
                spans[var] = i, position[readers[-1]]
                change[i] += bytes_of(var.aval)
                change[spans[var][1]] -= bytes_of(var.aval)
        saved.append(saved[-1] + sum(bytes_of(var.aval) for var in step.outvars if _is_saved(forward, var, needed)))
        worth.append(costs.time_of(step) if costs.arithmetic(step) else worth[-1])
    crossing, unit = list(itertools.accumulate(change)), max(saved[-1], 1) / 4096
    # Of equally narrow points, the best follows the costliest product, which then never runs again.
    order = sorted(position.values(), key=lambda i: (round(crossing[i] / unit / 8), -worth[i + 1], crossing[i]))

    def walls(stretches: float) -> frozenset[Var]:
        chosen: list[int] = []
        for i in order:
            marks = (0, saved[-1], *(saved[j + 1] for j in chosen))
            if all(abs(saved[i + 1] - mark) >= 0.7 * saved[-1] / stretches for mark in marks):
                chosen.append(i)
        return frozenset(var for var, (first, last) in spans.items() if any(first <= i < last for i in chosen))

    return walls


def _is_only_saved(forward: Graph, step: Step) -> bool:
    return step.primitive.name == _BARRIER and not forward.consumers(step.outvars[0])


def _is_saved(forward: Graph, var: Var, needed: Set[Var]) -> bool:
    """Whether `var` is kept for the backward pass, counting it where it is made and not at the closing barrier."""
    if var in needed:
        return not _is_only_saved(forward, forward.producer(var))
    return any(_is_only_saved(forward, step) and step.outvars[0] in needed for step in forward.consumers(var))


def _choose(graph: Graph, free: Set[Var], walls: Set[Var], price: float, bytes_of: BytesOf) -> list[Step]:
    """The steps to run again for the outputs of `graph`. Values in `free` are there anyway."""
    late = {step: i / len(graph.steps) for i, step in enumerate(graph.steps)}
    for step in graph.steps:  # a saved value is as old as what it is a copy of
        if step.primitive.name == _BARRIER:
            late[step] = late.get(graph.producer(step.invars[0]), 0.0)

    negligible = _NEGLIGIBLE * max((bytes_of(atom.aval) for atom in graph.outputs), default=0)

    def keeping(var: Var) -> float:
        is_free = var in free or var in graph.constants or bytes_of(var.aval) < negligible
        return 0.0 if is_free else price * bytes_of(var.aval) * (1 + _TILT * (1 - late.get(graph.producer(var), 0.0)))

    def repeating(step: Step) -> float | None:
        if has_side_effects(step) or any(var in walls for var in step.outvars):
            return None
        largest = max((var.aval for var in step.outvars), key=bytes_of)
        return costs.time_of(step) * bytes_of(largest) / max(whole_bytes(largest), 1)

    return minimum_cut(graph, variables(graph.outputs), keeping, repeating)[1]


def _interleaved(again: Sequence[Step], backward: Graph) -> tuple[list[Step], list[Atom]]:
    """The backward pass with each connected group of `again` just before its first use, and its outputs."""
    repeated, steps, names, since = Graph([], again, [], {}), list[Step](), dict[Var, Var](), 0
    for i, step in enumerate(backward.steps):
        for var in variables(step.invars):
            if repeated.producer(var) and var not in names:
                group = _group(repeated, var)
                operands = [x for x in _operands(group) if not repeated.producer(x)]
                # One barrier over its operands and the latest gradients makes XLA finish those first, and keeps it
                # from merging the group with the forward pass. What follows from the gradients inline moves behind it.
                recent, inline = _recent_results(backward, backward.steps[since:i])
                fence, fenced = _fence([*operands, *(names.get(x, x) for x in recent)], step)
                names.update({x: fenced[names.get(x, x)] for x in recent})
                names.update({x: Var(x.aval) for member in [*group, *inline] for x in member.outvars})
                inside = {x: fenced[x] for x in operands} | {x: names[x] for s in group for x in s.outvars}
                steps += [*fence, *(renamed(member, inside, results=True) for member in group)]
                steps += [renamed(member, names, results=True) for member in inline]
                since = i
        steps.append(renamed(step, names))
    return steps, [names.get(atom, atom) if isinstance(atom, Var) else atom for atom in backward.outputs]


def _group(graph: Graph, var: Var) -> list[Step]:
    """The steps that are connected with `var`, in either direction."""

    def neighbours(var: Var) -> list[Var]:
        steps = [*graph.producers([var]), *graph.consumers(var)]
        return [x for step in steps for x in (*step.invars, *step.outvars) if graph.producer(x)]

    return graph.producers(reached([var], neighbours))


def _recent_results(graph: Graph, steps: Sequence[Step]) -> tuple[list[Var], list[Step]]:
    """The arrays that `steps` leave in memory for later, and the steps from those that need no memory."""
    among = set(steps)
    results = (var for step in steps for var in step.outvars)
    left = [var for var in results if var in graph.returned or not among.issuperset(graph.consumers(var))]

    def is_inline(var: Var) -> bool:
        # A matmul writes its result transposed at no cost.
        turn, step = graph.producer(var, "transpose"), graph.producer(var)
        is_turned = turn and graph.producer(turn.invars[0], "rounded_dot_general")
        return step in among and _is_inline(step) and not is_turned

    found = [var for var in graph.upstream(left, is_inline) if graph.producer(var) in among]
    stored = [var for var in found if not is_inline(var) and _is_array(var)]
    return stored, graph.producers(filter(is_inline, found))


def _is_inline(step: Step) -> bool:
    return step.primitive.name in INLINE or is_elementwise(step)


def _is_array(var: Var) -> bool:
    return isinstance(var.aval, jax.core.ShapedArray) and var.aval.dtype != jax.dtypes.float0


def _within_loops(passes: Passes, price: float, walls: Set[Var], bytes_of: BytesOf) -> tuple[Passes, list[Step]]:
    """Moves steps from the body of each forward scan into that of its backward scan, and says which."""
    forward, backward, added = list(passes.forward), list(passes.backward), []
    whole = Graph([], [*forward, *backward], passes.graph.outputs, {})

    def source(var: Atom) -> Atom:
        while (fence := whole.producer(var, _BARRIER)) and len(fence.invars) == 1 and whole.only_consumer(var):
            var = fence.invars[0]
        return var

    for i, second in enumerate(backward):
        sliced = {source(x): inner for x, inner in second.sliced} if isinstance(second, Loop) else {}
        sliced = {x: inner for x, inner in sliced.items() if isinstance(x, Var) and whole.only_consumer(x)}
        first = next((loop for x in sliced if (loop := whole.producer(x, "loop")) in forward), None)
        if first and first.options["reverse"] != second.options["reverse"]:
            links = [(x, result, sliced[x]) for x, result in first.stacked if x in sliced and isinstance(result, Var)]
            body = dataclasses.replace(first.body, steps=_cut_barriers(first.body.steps), outputs=[x[1] for x in links])
            free = {*body.inputs[: first.fixed], *(inner for _, inner in first.sliced)}
            if again := _choose(body, free, walls, price, bytes_of):
                forward[forward.index(first)], backward[i] = _moved(first, second, links, again)
                added.append(dataclasses.replace(first, body=Graph([], again, [], {})))
    return Passes(passes.graph, forward, backward), added


def _moved(first: Loop, second: Loop, links: Sequence[tuple[Var, Var, Var]], again: list[Step]) -> tuple[Loop, Loop]:
    """The two scans, with `again` run in the second. A link is a stack with its slice in each body."""
    made = {var for step in again for var in step.outvars}
    dropped = {inner: result for _, result, inner in links if result in made}
    stacks = {stack for stack, result, _ in links if result in made}
    names = {result: inner for _, result, inner in links if result not in made}
    outer, whole = dict(zip(first.body.inputs, first.invars)), set(first.body.inputs[: first.fixed])
    outer = {var: x for var, x in outer.items() if var not in first.body.inputs[first.fixed :][: first.carried]}
    missing = [x for x in _operands(again) if x not in made and x not in names and x not in first.body.constants]
    extra = {var: Var(_stacked_type(first.options["length"], var.aval)) for var in missing if var not in outer}
    names |= {var: Var(var.aval) for var in [*missing, *made]}

    results = [pair for pair in zip(first.outvars, first.body.outputs) if pair[0] not in stacks]
    outvars, outputs = zip(*results, *((stack, var) for var, stack in extra.items()))
    body = dataclasses.replace(first.body, steps=_cut_barriers(first.body.steps), outputs=outputs).pruned()
    first = dataclasses.replace(
        first, outvars=outvars, body=dataclasses.replace(body, steps=_joined_barriers(body.steps))
    )

    fixed = [(outer[var], names[var]) for var in missing if var in whole]
    sliced = [((outer | extra)[var], names[var]) for var in missing if var not in whole]
    invars, inputs = zip(*fixed, *(x for x in zip(second.invars, second.body.inputs) if x[1] not in dropped), *sliced)
    # As in the first scan, a barrier rounds each value to its type before the backward steps read it.
    fence, fenced = _fence([names[result] for result in dict.fromkeys(dropped.values())], again[0], apart=True)
    rebuilt = {inner: fenced[names[result]] for inner, result in dropped.items()}
    steps = [*(renamed(step, names, results=True) for step in again), *fence]
    steps += [renamed(step, rebuilt) for step in second.body.steps]
    returned = [rebuilt.get(x, x) if isinstance(x, Var) else x for x in second.body.outputs]
    body = Graph(inputs, steps, returned, first.body.constants | second.body.constants)
    return first, dataclasses.replace(second, invars=invars, body=body, fixed=second.fixed + len(fixed))


def _stacked_type(length: int, aval: Any) -> Any:
    spec = jax.P(None, *aval.sharding.spec)
    return aval.update(shape=(length, *aval.shape), sharding=aval.sharding.update(spec=spec))


def _operands(steps: Iterable[Step]) -> list[Var]:
    return list(dict.fromkeys(var for step in steps for var in variables(step.invars)))


@dataclasses.dataclass(frozen=True, eq=False)
class _Barrier(Rewrite):
    primitive = jax.lax.optimization_barrier_p


def _barrier(invars: Sequence[Atom], outvars: Sequence[Var], like: Step) -> Step:
    return _Barrier(lambda *args: jax.lax.optimization_barrier(list(args)), invars, outvars, like.source_info, like.ctx)


def _fence(values: Sequence[Var], like: Step, apart: bool = False) -> tuple[list[Step], dict[Var, Var]]:
    """A barrier over `values`, or one over each, and their names behind it."""
    names = {var: Var(var.aval) if _is_array(var) else var for var in values}
    arrays = list(filter(_is_array, names))
    groups = [[var] for var in arrays] if apart else [arrays] if arrays else []
    return [_barrier(group, [names[var] for var in group], like) for group in groups], names


def _cut_barriers(steps: Sequence[Step]) -> list[Step]:
    def pieces(step: Step) -> list[Step]:
        if step.primitive.name != _BARRIER:
            return [step]
        return [
            dataclasses.replace(_barrier([x], [y], step), replaced=[step]) for x, y in zip(step.invars, step.outvars)
        ]

    return [piece for step in steps for piece in pieces(step)]


def _joined_barriers(steps: Sequence[Step]) -> list[Step]:
    """Undoes `_cut_barriers`, for the pieces that are left."""
    joined = []
    for whole, group in itertools.groupby(
        steps, lambda s: s.replaced[0] if isinstance(s, _Barrier) and s.replaced else s
    ):
        pieces = list(group)
        invars, outvars = [s.invars[0] for s in pieces[1:]], [s.outvars[0] for s in pieces[1:]]
        joined.append(
            _barrier([*pieces[0].invars, *invars], [*pieces[0].outvars, *outvars], whole) if invars else pieces[0]
        )
    return joined
