"""What happens to attention scores before the softmax, reduced to a scale, a band and a bias."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mpjax._transform.analysis import constants
from mpjax._transform.ir.formula import Formula
from mpjax._transform.ir.match import Mismatch

# An offset this large hides a key. In a row that holds nothing else, float32 rounds the scores away beside it.
SWAMPS = 1e7

_ARITHMETIC: dict[str, Any] = {"add": jnp.add, "sub": jnp.subtract, "mul": jnp.multiply, "div": jnp.divide}


class Term(NamedTuple):
    """One change to the scores or the weights.

    Attributes:
        kind: "scale" by `number`; "mul", "div", "add" or "sub" with `op`; "keep" or "drop" where `op` holds,
            the other scores becoming `number`; or "apply" `function`, a primitive with its parameters.
        learned: Whether it adds entries of a table, as relative positions do. Those are taken never to swamp a row.
    """

    kind: str
    op: int = -1
    number: float = 0.0
    function: Any = None
    learned: bool = False


class Mask(NamedTuple):
    """How a kernel applies the terms.

    Attributes:
        formula: Computes the terms' operands.
        scale: The constant factor on the scores.
        factors: The terms that multiply the queries instead.
        terms: The terms that make up the bias; none if there is no bias.
        causal: Whether the kernel may skip keys after the query.
        window: How many keys up to the query it need look at, if not all.
        flat_rows: Whether the terms may swamp a whole row, which then weighs its least hidden keys equally.
    """

    formula: Formula
    scale: float
    factors: tuple[Term, ...]
    terms: tuple[Term, ...]
    causal: bool = False
    window: int | None = None
    flat_rows: bool = False

    @property
    def additive(self) -> bool:
        """Whether anything is added to the scores, as opposed to replacing them."""
        return any(term.kind in ("add", "sub") for term in self.terms)

    def __str__(self) -> str:
        band = f"causal window of {self.window}" if self.window else "causal" * self.causal
        bias = "bias" if self.additive else "mask" * bool(self.terms)
        return " with ".join(filter(None, [band, bias])) or "no mask"


def classify(formula: Formula, terms: Sequence[Term], known: Sequence[Any], sizes: tuple[int, int]) -> Mask:
    """Looks at the terms that depend on no input, whose recipes are in `known`, for structure."""
    keyed = {op for op, _, layout in (*formula.inputs, *formula.counters) if layout.shape[-1] > 1}
    for term in terms:
        if term.kind == "apply":
            raise Mismatch(f"its scores pass through {term.function[0].name}")
        if term.kind in ("mul", "div") and not keyed.isdisjoint(formula.needs([term.op])):
            raise Mismatch("its scores are multiplied by something that differs from key to key")
    scale = math.prod(term.number for term in terms if term.kind == "scale")
    first = next((i for i, term in enumerate(terms) if term.kind not in ("scale", "mul", "div")), len(terms))
    factors, terms = tuple(term for term in terms[:first] if term.kind != "scale"), tuple(terms[first:])
    fills = set()
    for i, term in enumerate(terms):
        if term.kind in ("mul", "div"):
            raise Mismatch("its scores are multiplied by an array after they are masked")
        if term.kind in ("keep", "drop"):
            fills.add(fill := term.number * math.prod(t.number for t in terms[i:] if t.kind == "scale"))
            if not fill <= -SWAMPS:
                raise Mismatch(f"masked scores become {fill:g}, which is not low enough to hide them")
    added = formula.needs([term.op for term in terms if term.kind in ("add", "sub")])
    numbers = [c for (op, _, layout), c in zip(formula.inputs, known) if c and op in added and not layout.split]
    if fills and any(-abs(float(constants.value_of(number).item())) in fills for number in numbers):  # type: ignore[union-attr]
        # In a fully masked row the two kinds would tie, and only the added ones have a derivative.
        raise Mismatch("some scores are replaced by a number that others have added to them")
    mask = Mask(formula, scale, factors, terms, flat_rows=bool(terms))

    unknown = {op for (op, _, _), constant in zip(formula.inputs, known) if constant is None}
    static = tuple(term for term in terms if term.kind == "scale" or unknown.isdisjoint(formula.needs([term.op])))
    varies = any(term not in static and not term.learned for term in terms)
    # With terms that vary, the band holds only if a swamped row weighs all keys equally, which is easily put right.
    if all(term.kind == "scale" for term in static) or (varies and (mask.additive or len(fills) > 1)):
        return mask._replace(flat_rows=varies)
    given = tuple(constant is not None for constant in known)
    flat, level, everything, causal, reach, banded = constants.ask(
        _survey, [constant for constant in known if constant], formula, static, given, sizes
    )
    causal = bool(causal) and sizes[0] == sizes[1]
    if varies:
        return mask._replace(causal=causal)
    if static == terms and level and not flat and (everything or (causal and banded)):
        window = int(reach) if causal and reach < sizes[1] else None
        return mask._replace(terms=(), causal=causal, window=window, flat_rows=False)
    return mask._replace(causal=causal and not flat, flat_rows=bool(flat))


def band(
    formula: Formula, terms: Sequence[Term], known: Sequence[Any], sizes: tuple[int, int]
) -> tuple[bool, int | None]:
    """Whether, whatever the inputs, the terms hide all keys after the query; and all but how many before it."""
    last = max((i + 1 for i, term in enumerate(terms) if term.kind in ("apply", "mul", "div")), default=0)
    try:
        mask = classify(formula, terms[last:], known, sizes)
    except Mismatch:
        return False, None
    return mask.causal and not mask.flat_rows, mask.window


def _survey(formula: Formula, terms: Sequence[Term], given: Sequence[bool], sizes: tuple[int, int], *args: Any) -> Any:
    values = iter(args)
    offsets, _ = replay(formula, terms, formula.arrange([next(values) if present else None for present in given]))
    offsets = jnp.broadcast_to(offsets, (*offsets.shape[:-2], *sizes))
    top = offsets.max(-1, keepdims=True)
    live = offsets - top > -SWAMPS / 2
    behind = jnp.arange(sizes[0])[:, None] - jnp.arange(sizes[1])
    reach = jnp.where(live, behind, 0).max() + 1
    return (
        ~(abs(top) < SWAMPS).all(),
        (~live | (offsets == top)).all(),
        live.all(),
        (~live | (behind >= 0)).all(),
        reach,
        (live == ((behind >= 0) & (behind < reach))).all(),
    )


def replay(
    formula: Formula, terms: Sequence[Term], inputs: Mapping[int, Any], scores: Any = 0.0
) -> tuple[jax.Array, jax.Array]:
    """What the terms make of `scores`, and where those count at all."""
    ops = [term.op for term in terms if term.op >= 0]
    values = dict(zip(ops, formula.run(inputs, ops)))
    scores, gate = jnp.asarray(scores, jnp.float32), jnp.bool_(True)
    for kind, op, number, function, _ in terms:
        if kind == "scale":
            scores = scores * number
        elif kind == "apply":
            scores = function[0].bind(scores, **dict(function[1]))
        elif kind in _ARITHMETIC:
            scores = _ARITHMETIC[kind](scores, values[op])
        else:
            kept = values[op] if kind == "keep" else ~values[op]
            scores, gate = jnp.where(kept, scores, number), gate & kept
    return scores, gate
