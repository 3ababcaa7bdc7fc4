"""Finds the products that advance a linear recurrence's state, in a loop, unrolled, or in an associative scan.

Nothing squashes such a state, so the rounding of its transition matrix compounds with every step.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp

from mpjax._base.internals import transforms
from mpjax._transform.ir import nested
from mpjax._transform.ir.axes import only_moves_axes
from mpjax._transform.ir.flatten import step_contents
from mpjax._transform.ir.graph import Atom, Graph, Step, once_per_graph, variables
from mpjax._transform.ir.nested import Path
from mpjax._transform.ir.primitives import ANNOTATIONS, LAYOUT, MOVES, count, dot_dimensions, free_axes, is_product

# Fewer steps compound little, and are more likely to be layers that share their weights.
_MIN_STEPS = 16
_ADDITIVE = (
    ANNOTATIONS
    | LAYOUT
    | MOVES
    | {"add", "add_any", "convert_element_type", "cumsum", "dynamic_update_slice", "gather", "neg", "reduce_sum"}
    | {"scatter", "scatter-add", "select_n", "sub"}
)

# How a value depends on the state: linearly, through these products, or with None in some other way.
_Dependence = frozenset[Path] | None


@once_per_graph
def recurrent_products(graph: Graph) -> set[Path]:
    """Those of `graph` itself, and of the loops that it runs."""
    dots = [step for step in graph.steps if step.primitive.name == "dot_general"]
    loops = [step for step in graph.steps if nested.carried(step) and step_contents(step).products]
    found: set[Path] = {
        (dot,) for dot in (*_unrolled(graph, dots), *_powers(dots), *(d for d in dots if _is_pairwise(graph, d)))
    }
    return found | {path for loop in filter(_is_long, loops) for path in _in_loop(loop)}


def _is_long(loop: Step) -> bool:
    return count([loop.params.get("length")]) >= _MIN_STEPS  # one of unknown length counts as long


def _in_loop(loop: Step) -> Iterator[Path]:
    body, carried = nested.bodies(loop)[-1], nested.carried(loop)
    graph, inputs = body.graph, dict(zip(body.operands, body.graph.inputs))
    slices = graph.downstream(inputs[i] for i in inputs if i >= carried.stop)
    feeds: dict[tuple[int, int], set[Path]] = {}  # the products by which one part of the state feeds another linearly
    for i in (i for i in carried if _is_floating(inputs[i])):
        known: dict[Atom, _Dependence] = {inputs[i]: frozenset()}
        # Tangents and cotangents are linear in any loop, so there only fixed coefficients show a linear recurrence.
        others = [inputs[j] for j in inputs if j >= carried.start and j != i]
        varying = graph.downstream(others) if {"jvp", "transpose"} & transforms(loop) else {}
        _follow(graph, known, (), varying)
        for j, result in zip(carried, graph.outputs):
            if variables([result]) and (paths := known.get(result)) is not None:
                feeds[i, j] = {path for path in paths if not _is_stacked_layer(path[0], known, slices)}
    # A part feeds itself, or two feed each other, as a position and a velocity do.
    yield from ((loop, *path) for (i, j), paths in feeds.items() if (j, i) in feeds for path in paths)


def _is_stacked_layer(step: Step, known: dict[Atom, _Dependence], slices: Any) -> bool:
    """Whether many rows go through a matrix that is new in each round, and that they all share."""
    if step.primitive.name != "dot_general":
        return is_product(step) and any(var in slices and var not in known for var in variables(step.invars))
    state = int(step.invars[0] not in known)
    is_shared = free_axes(step, state) and not dot_dimensions(step)[1][0]
    return bool(is_shared and step.invars[1 - state] in slices)


def _follow(graph: Graph, known: dict[Atom, _Dependence], path: Path, varying: Any) -> None:
    """Adds to `known` each value that depends on those in it. A coefficient among `varying` counts as nonlinear."""
    for step in graph.steps:
        moving = [i for i, atom in enumerate(step.invars) if variables([atom]) and atom in known]
        if not moving:
            continue
        name, operands = step.primitive.name, [known[step.invars[i]] for i in moving]
        if nested.bodies(step) and not varying and any(operand is not None for operand in operands):
            _follow_inside(step, dict(zip(moving, operands)), known, (*path, step))
            continue
        multiplies = name == "mul" or is_product(step) or (name == "div" and moving == [0])
        is_scaled = (
            multiplies
            and len(moving) == 1
            and not any(var in varying for var in variables([step.invars[1 - moving[0]]]))
        )
        # The probabilities of a Markov chain are divided by their own sum, which squashes nothing.
        is_normalised = name == "div" and len(moving) == 2
        through: _Dependence = None
        if None not in operands and (is_scaled or is_normalised or name in _ADDITIVE) and _is_floating(step.outvars[0]):
            through = frozenset([(*path, step)] * is_product(step)).union(*filter(None, operands))
        known.update(dict.fromkeys(step.outvars, through))


def _follow_inside(step: Step, operands: dict[int, _Dependence], known: dict[Atom, _Dependence], path: Path) -> None:
    """`_follow` through a call, each branch of a `cond`, or one round of an inner loop."""
    for body in (body for body in nested.bodies(step) if not body.is_test):
        inside = {var: operands[i] for i, var in zip(body.operands, body.graph.inputs) if i in operands}
        _follow(body.graph, inside, path, {})
        for var, atom in zip(step.outvars, body.graph.outputs):
            if variables([atom]) and atom in inside:
                before, here = known.get(var, frozenset()), inside[atom]
                known[var] = None if before is None or here is None else before | here


def _is_floating(atom: Atom) -> bool:
    return jnp.issubdtype(atom.aval.dtype, jnp.inexact)


def _unrolled(graph: Graph, dots: Sequence[Step]) -> Iterator[Step]:
    """The products that apply one matrix again and again, with only sums and scales between them."""

    def is_linear(step: Step) -> bool:
        name = step.primitive.name
        return name in ("add", "sub", *LAYOUT) or (name in ("mul", "div") and not all(x.aval.ndim for x in step.invars))

    uses = defaultdict(list)
    for dot in dots:
        for side, matrix in enumerate(dot.invars):
            uses[side, source(graph, matrix)].append(dot)
    for (side, _), chain in uses.items():
        if len(chain) >= _MIN_STEPS and chain[1].invars[1 - side] in graph.downstream(chain[0].outvars, is_linear):
            yield from chain


def _powers(dots: Sequence[Step]) -> Iterator[Step]:
    """The products that raise one matrix to a high power, as `matrix_power` does by squaring."""
    powers: dict[Atom, tuple[Atom, int, frozenset[Step]]] = {}
    for dot in (dot for dot in dots if len(variables(dot.invars)) == 2):
        (base, m, left), (other, n, right) = (powers.get(x, (x, 1, frozenset())) for x in dot.invars)
        if base is other:
            powers[dot.outvars[0]] = base, m + n, left | right | {dot}
    return (step for _, power, steps in powers.values() if power >= _MIN_STEPS for step in steps)


def _is_pairwise(graph: Graph, dot: Step) -> bool:
    """Whether `dot` combines neighbours, as `associative_scan` does: it takes the odd or the even half of an array."""
    sources = [graph.producer(source(graph, atom)) for atom in dot.invars]
    for half in sources if all(sources) else ():
        if half and half.primitive.name == "slice" and 2 in (strides := half.params["strides"] or ()):
            halves = [s for s in graph.consumers(half.invars[0]) if s.params.get("strides") == strides]
            if len({s.params["start_indices"][strides.index(2)] % 2 for s in halves}) == 2:
                return True
    return False


def source(graph: Graph, atom: Atom) -> Any:
    """The variable of which `atom` is a transposed form, or None for a literal."""
    while (step := graph.producer(atom)) and step.invars and only_moves_axes(step):
        atom = step.invars[0]
    return atom if variables([atom]) else None
