"""Reads the structure of what is done to the scores: a causal band, padding, and rows that may be fully masked."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mpjax._base.dtypes import F32
from mpjax._transform.analysis.diagonals import ANYTHING, HIDES, Bounds, Diagonals
from mpjax._transform.ir.match import Mismatch
from mpjax._transform.ops.attention.terms import Term

# An input that is added to the scores is taken to be less than this, so that it lifts no causal mask. Where the
# kernel relies on that, it is checked on the device.
_MAX_BIAS = 1e6


class Mask(NamedTuple):
    """What is known of the offsets that some terms give to the scores.

    Attributes:
        terms: Those terms; none if the band is all that they do.
        causal: Whether they hide every key after the query.
        window: How many keys up to the query they show, if they hide the earlier ones.
        assumed: Whether the band rests on an assumption about the inputs.
        binary: Whether each offset is zero or one and the same number that hides its key.
        may_hide_rows: Whether a row may be fully masked.
        gated: Whether a hidden score may keep its derivative.
        ungated: Whether one may lose it.
    """

    terms: tuple[Term, ...] = ()
    causal: bool = False
    window: int | None = None
    assumed: bool = False
    binary: bool = False
    may_hide_rows: bool = False
    gated: bool = False
    ungated: bool = False

    def __str__(self) -> str:
        band = f"causal window of {self.window}" if self.window else "causal" * self.causal
        bias = "bias" if any(term.adds for term in self.terms) else "mask" * bool(self.terms)
        return " with ".join(filter(None, [band, bias])) or "no mask"


def final_offsets(terms: Sequence[Term]) -> tuple[Term, ...]:
    """The last terms, which only add, replace and scale. What they hide stays hidden."""
    return tuple(terms[max((i + 1 for i, t in enumerate(terms) if t.multiplies or t.kind == "apply"), default=0) :])


def classify(terms: Sequence[Term], known: Mapping[int, Bounds], diagonals: Diagonals) -> Mask:
    """The structure of terms that only add, replace and scale. `known` has the bounds of their operands."""
    if not terms:
        return Mask()
    for i, term in enumerate(terms):
        fill = term.number * float(np.prod([t.number for t in terms[i:] if t.kind == "scale"]))
        if term.replaces and not fill <= -HIDES:
            raise Mismatch(f"masked scores become {fill:g}, which is not low enough to hide them")
    exact = offsets(terms, known, diagonals, Bounds.between(0, 0))
    hoped = offsets(terms, known, diagonals, Bounds.between(0, 0), _MAX_BIAS)
    causal, window = band(hoped.high.max(0) <= -HIDES, diagonals)
    inside = (diagonals.behind >= 0) & (diagonals.behind < (window or np.inf)) if causal else np.s_[:]
    low, high = (x[:, inside] for x in exact)
    assumed = causal and (diagonals.assumed or band(exact.high.max(0) <= -HIDES, diagonals) != (causal, window))
    if -HIDES / 2 < low.min() == high.max() < HIDES / 2 and not assumed:
        return Mask((), causal, window)

    shown = (exact.low > -HIDES) & (exact.high < HIDES)
    own = diagonals.behind == 0  # every row has a key on this diagonal, unless there are more queries than keys
    always_shown = shown.all() or (shown[:, own].all() and diagonals.behind[-1] <= -diagonals.behind[0])
    levels = np.unique(np.array(exact))
    return Mask(
        tuple(terms),
        causal,
        window,
        assumed,
        binary=bool((exact.low == exact.high).all()) and len(levels) == 2 and levels[0] <= -HIDES and levels[1] == 0,
        may_hide_rows=not always_shown,
        gated=any(term.adds and np.abs(known[term.op]).max() >= HIDES / 2**10 for term in terms),
        ungated=any(term.replaces for term in terms),
    )


def offsets(
    terms: Sequence[Term], known: Mapping[int, Bounds], diagonals: Diagonals, scores: Bounds, most: float = np.inf
) -> Bounds:
    """The bounds of what the terms make of `scores`, if no input adds more than `most`."""
    for term in terms:
        number = Bounds.between(term.number, term.number)
        if term.kind == "scale":
            scores = diagonals.apply("mul", F32, scores, number)
        elif term.replaces:
            scores = diagonals.apply(
                "select_n", F32, known[term.op], *[number, scores][:: 1 if term.kind == "keep" else -1]
            )
        elif term.adds:
            low, high = known[term.op] if term.kind == "add" else diagonals.apply("neg", F32, known[term.op])
            scores = diagonals.apply("add", F32, scores, Bounds(low, np.where(high == np.inf, most, high)))
        else:
            scores = ANYTHING
    return Bounds(*(np.broadcast_to(x, (len(x), len(diagonals.behind))) for x in scores))


def band(hidden: np.ndarray, diagonals: Diagonals) -> tuple[bool, int | None]:
    """Whether the `hidden` diagonals make a causal mask, and its window."""
    behind = diagonals.behind
    if behind[0] != -behind[-1] or hidden.all() or not hidden[behind < 0].all():
        return False, None
    reach = int(behind[~hidden].max())
    return True, reach + 1 if reach < behind[-1] else None
