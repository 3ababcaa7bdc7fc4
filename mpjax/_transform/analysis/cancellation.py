"""Finds the products that cancel against a nearly equal term from the same data.

Each value is read as a sum of monomials in the values that sums and nonlinear steps give. A variance is then
`x*x - x*x`, and a squared distance `x*x - x*y + y*y`, whatever the shapes, the scales and the order of the steps.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import Literal

from mpjax._transform.analysis.facts import Fact, Facts, find_facts
from mpjax._transform.ir import nested
from mpjax._transform.ir.graph import Atom, Graph, Step, once_per_graph, variables
from mpjax._transform.ir.nested import Path
from mpjax._transform.ir.primitives import ANNOTATIONS, ELEMENTWISE, LAYOUT, is_product, size

_MAX_DEGREE = 16
_MAX_TERMS = 6
# Every nested program is searched by itself. Only a call of so few steps, such as a filter, is read with its caller.
_MAX_HELPER = 50
_SAME_VALUES = ANNOTATIONS | LAYOUT | {"abs", "convert_element_type", "pad", "rev", "stop_gradient", "tile"}
_SUMS = frozenset({"psum", "psum_invariant", "reduce_sum", "reduce_window_sum"})
_POWERS = {"square": 2, "sqrt": 0.5}

Factors = Mapping[Hashable, float]


class _Term(NamedTuple):
    """A monomial.

    Attributes:
        factors: The power of each value in it.
        scale: Its coefficient, as far as literals tell.
        products: The products that took part in it.
        last: If it is a multiple of one product's result, that product and the factors of its two operands.
        is_broadcast: Whether it is repeated along an axis.
    """

    factors: Factors
    scale: float = 1
    products: frozenset[Path] = frozenset()
    last: tuple[Path, Factors, Factors] | None = None
    is_broadcast: bool = False


@once_per_graph
def cancelling_products(graph: Graph, inputs: tuple[Fact, ...]) -> set[Path]:
    """The products, in `graph` or in the calls that it makes, whose rounding a subtraction would expose."""
    found = set[Path]()
    _expand(graph, find_facts(graph, inputs), {}, (), found)
    return found


def _expand(graph: Graph, facts: Facts, sums: dict[Atom, list[_Term]], path: Path, found: set[Path]) -> list[_Term]:
    """Adds each value's terms to `sums`, which holds those of the inputs, and gives each output as one term."""
    origin = dict[Atom, Hashable]()  # a sum keeps its identity through a change of shape

    def terms(atom: Atom) -> list[_Term]:
        if isinstance(atom, Literal):
            return [_Term({}, 1 if np.ndim(atom.val) else float(np.real(atom.val)))]
        return sums.get(atom) or [_Term({identity(atom): 1})]

    def identity(atom: Atom) -> Hashable:
        # A filter may be built anew for each use, and equal constants are one object.
        return () if isinstance(atom, Literal) else origin.get(atom) or facts[atom].constant or (path, atom)

    def whole(atom: Atom) -> _Term:
        return terms(atom)[0] if len(terms(atom)) == 1 else _Term({identity(atom): 1})

    for step in graph.steps:
        name = step.primitive.name
        if not step.invars or not step.outvars:
            continue
        first, result = step.invars[0], step.outvars[0]
        if callee := nested.callee(step):
            if len(callee.steps) <= _MAX_HELPER:
                operands = {var: [whole(atom)] for var, atom in zip(callee.inputs, step.invars)}
                inside = find_facts(callee, (Fact(),) * len(operands))
                results = _expand(callee, inside, operands, (*path, step), found)
                sums.update({var: [term] for var, term in zip(step.outvars, results)})
        elif name in ("add", "sub"):
            left, right = terms(first), [_times(term, -1 if name == "sub" else 1) for term in terms(step.invars[1])]
            for a, b in itertools.product(left, right):
                found.update(_cancelled(a, b), _cancelled(b, a))
            found.update(_expanded_square([*left, *right]))
            grams = [term.last[0] for term in (*left, *right) if term.last and term.last[1] == term.last[2]]
            if grams and _is_measured(graph, result):
                found.update(grams)
            sums[result] = [*left, *right][-_MAX_TERMS:]
        elif scaled := _scaled(step, [whole(atom) for atom in step.invars[:2]]):
            atom, scale = scaled
            sums[result], origin[result] = [_times(t, scale) for t in terms(atom)], identity(atom)
            if name == "broadcast_in_dim":
                sums[result] = [term._replace(is_broadcast=True) for term in sums[result]]
        elif (term := _monomial(step, (*path, step), whole)) and sum(term.factors.values()) <= _MAX_DEGREE:
            sums[result] = [term]
    return [whole(atom) for atom in graph.outputs]


def _scaled(step: Step, operands: Sequence[_Term]) -> tuple[Atom, float] | None:
    """The operand of which the result is a rearranged multiple, and the multiplier."""
    name = step.primitive.name
    if name in _SAME_VALUES or name == "neg":
        return step.invars[0], -1 if name == "neg" else 1
    for i in {"mul": (1, 0), "div": (1,)}.get(name, ()):
        is_scalar = not step.invars[i].aval.ndim and (name == "div" or step.outvars[0].aval.ndim)
        if is_scalar or not operands[i].factors:
            scale = operands[i].scale
            return step.invars[1 - i], 1 / scale if name == "div" and scale else scale
    return None


def _monomial(step: Step, path: Path, whole: Callable[[Atom], _Term]) -> _Term | None:
    name, a = step.primitive.name, whole(step.invars[0])
    if name in _SUMS:
        return a._replace(last=None)
    if name == "slice":  # the same slice may be taken twice
        return _Term({(*variables(step.invars), str(step.params)): 1})
    if power := step.params["y"] if name == "integer_pow" else _exponent(step):
        return _Term({factor: n * power for factor, n in a.factors.items()}, 1, a.products)
    if name != "mul" and not is_product(step):
        return None
    b = whole(step.invars[1])
    factors = {factor: a.factors.get(factor, 0) + b.factors.get(factor, 0) for factor in (*a.factors, *b.factors)}
    term = _Term(factors, a.scale * b.scale, a.products | b.products)
    return term if name == "mul" else term._replace(products=term.products | {path}, last=(path, a.factors, b.factors))


def _exponent(step: Step) -> float | None:
    is_power = step.primitive.name == "pow" and isinstance(step.invars[1], Literal) and size(step.invars[1]) == 1
    return float(step.invars[1].val) if is_power else _POWERS.get(step.primitive.name)


def _times(term: _Term, scale: float) -> _Term:
    return term._replace(scale=term.scale * scale)


def _cancelled(a: _Term, b: _Term) -> Iterator[Path]:
    """A product that is in both terms is rounded alike in both, as in a norm after a layer, and may stay half."""
    # Two moments of the same data. A filter may be applied once in one and twice in the other.
    is_same_data = a.factors.keys() == b.factors.keys() and any(b.factors[x] == n for x, n in a.factors.items())
    if is_same_data and a.scale * b.scale < 0:
        yield from a.products - b.products
    # A product beside the square of one of its operands.
    if a.last and b.factors and any(b.factors == {x: 2 * n for x, n in side.items()} for side in a.last[1:]):
        yield from {a.last[0]} | (b.products - a.products)


def _expanded_square(terms: Sequence[_Term]) -> list[Path]:
    """The products in `norms - 2 * x @ y`, which is a distance even if the norms were computed elsewhere."""
    pairs = itertools.permutations(terms, 2) if len(terms) <= 3 else ()
    is_square = any(a.last and b.factors and b.is_broadcast and a.scale == -2 * b.scale for a, b in pairs)
    return [term.last[0] for term in terms if term.last and is_square]


def _is_measured(graph: Graph, difference: Atom) -> bool:
    """Whether the size of a difference is taken, as in a loss on Gram matrices."""
    names = {"abs", "integer_pow", "max", "sqrt", "square"}
    near = graph.downstream([difference], lambda step: step.primitive.name in ("mul", "div", *_SAME_VALUES))
    readers = [step for var in near for step in graph.consumers(var) if step.primitive.name in ELEMENTWISE]
    return any(step.primitive.name in names or step.invars[:1] == step.invars[1:] for step in readers)
