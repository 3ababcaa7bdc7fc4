"""A memory budget: how it is written, what counts against it, and the search for the fastest program within it."""

import contextlib
import contextvars
import dataclasses
import functools
import math
import numbers
import re
import warnings
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any, NamedTuple

import jax

from mpjax._transform.ir.graph import Graph
from mpjax._transform.ir.loop import Loop
from mpjax._transform.storage import costs
from mpjax._transform.storage.footprint import INLINE, busiest, footprint, outside_results
from mpjax._transform.storage.recompute import Passes, narrow_points, rebuilt_steps, recomputing
from mpjax._transform.storage.sizes import Shares, size_text

# Names the loss's cotangent, with which the backward pass starts.
SEED = "mpjax.seed"

_SIZE = re.compile(r"(\d+\.?\d*(?:e\+?\d+)?|\.\d+)\s*(?:(%)|(?:([kmgt])(i)?)?(?:b|bytes?)?)")
# XLA's buffers do not pack perfectly, and it copies some. All but the gradients count this many times.
_SLACK = 1.06
# Prices of a kept byte, in the time of moving one. At the usual one, most matmuls are worth repeating. At a higher
# one a whole loss or scan is, whose own work may then set the peak.
_CHEAPEST, _USUAL, _OTHERS = 0.25, 48.0, (12.0, 192.0, 1024.0)
_BISECTIONS, _SPARINGS = 10, 8


@dataclasses.dataclass(frozen=True)
class Budget:
    """A limit on one device's memory, and what takes part of it besides the gradient's own work.

    Attributes:
        caller: The public function, for messages.
        size: The limit in bytes, or 0.
        share: The limit as a part of the card's memory, or 0.
        is_default: Whether nobody asked for it. It then applies only if the card has a limit, and never raises.
        resident: The bytes of all arguments, by kind. None for those of the gradient itself, which is the result.
        results: The size of each result that does not overwrite an argument.
        shares: How arrays are divided among devices.
        advice: What else would lower the peak.
    """

    caller: str
    size: int = 0
    share: float = 0.0
    is_default: bool = False
    resident: dict[str, int] | None = dataclasses.field(default=None, hash=False)
    results: Sequence[int] = ()
    shares: Shares = dataclasses.field(default_factory=Shares)
    advice: Sequence[str] = ("use a smaller batch", 'store the weights in bfloat16 with Policy(param="bf16")', "shard")

    @property
    def limit(self) -> int | None:
        """The limit in bytes, if there is one."""
        if not self.share:
            return self.size or None
        if card := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
            return int(card * self.share)
        if self.is_default:
            return None
        raise ValueError(
            f"{self.caller}: memory='{self.share:.0%}' is a share of the card, but JAX reports no memory limit for "
            f"{jax.local_devices()[0].device_kind!r}. Give a size, such as memory='21GiB'."
        )


NO_LIMIT = Budget("mpjax")


def as_budget(caller: str, memory: Any) -> Budget:
    """Reads the `memory` argument of `caller`. None is no limit."""
    if isinstance(memory, Budget) or memory is None:
        return memory or Budget(caller)
    forms = "a size such as '21GiB', '21 GB' or '512MiB', a number of bytes, or a share of the card such as '80%'"
    if isinstance(memory, bool) or not isinstance(memory, str | numbers.Real):
        raise TypeError(f"{caller}: memory must be {forms}, but got {memory!r:.80}.")
    text = re.sub(r"(?<=\d)[,_](?=\d{3}(?!\d))", "", str(memory).strip().lower())
    if not (found := _SIZE.fullmatch(text)) or not 0 < (number := float(found[1])) < math.inf:
        raise ValueError(f"{caller}: memory={memory!r:.80} is not understood. It must be {forms}.")
    if found[2]:
        if number > 100:
            raise ValueError(f"{caller}: memory={memory!r} is more than the card has. A share is at most '100%'.")
        return Budget(caller, share=number / 100)
    size = number * (1024 if found[4] else 1000) ** " kmgt".index(found[3] or " ")
    if size < 1024 and text[-1].isdigit():
        meant = f"'{number:.0%}'" if number <= 1 else f"'{number:g}GiB'"
        raise ValueError(f"{caller}: memory={memory!r} would be {number:g} bytes. Give the unit, as in {meant}.")
    return Budget(caller, size=max(int(size), 1))


class Fit(NamedTuple):
    """One program for a gradient.

    Attributes:
        graph: The program.
        parts: Its peak on one device, by kind.
        time: What recomputing adds, in the units of `costs.time_of`.
        flops: What it adds in matmuls and convolutions.
        price: The price of a byte at which it was found.
        walls: The values that it was made to keep.
        added: The steps that it repeats.
    """

    graph: Graph
    parts: dict[str, int]
    time: float = 0.0
    flops: float = 0.0
    price: float = 0.0
    walls: Set[Any] = frozenset()
    added: Sequence[Any] = ()

    @property
    def peak(self) -> int:
        """The peak in bytes."""
        return sum(self.parts.values())


class Search:
    """The programs for one gradient, from the fastest to the leanest.

    The first `gradients` outputs of `graph` are the gradients.
    """

    def __init__(self, graph: Graph, gradients: int, budget: Budget) -> None:
        self.budget, self._graph, self._gradients = budget, graph, gradients

    @functools.cached_property
    def fastest(self) -> Fit:
        """The program that repeats no costly step."""
        # A rebuilt concatenation fuses with no other kernel, so XLA makes it as early as it can.
        joined = [step for step in rebuilt_steps(self._passes)[0] if step.primitive.name == "concatenate"]
        early = sum(self.budget.shares.bytes_of(step.outvars[0].aval) for step in joined)
        return Fit(self._graph, self._measure(self._graph, early))

    @functools.cached_property
    def flops(self) -> float:
        """The FLOPs of the fastest program's matmuls and convolutions."""
        return sum(map(costs.arithmetic, self._graph.steps))

    @functools.cached_property
    def chosen(self) -> Fit:
        """The fastest program within the budget."""
        budget, limit = self.budget, self.budget.limit
        if limit is None or self.fastest.peak <= limit:
            return self.fastest
        starts = sorted((fit for fit in self._lean if fit.peak <= limit), key=lambda fit: fit.time)
        starts = list({fit.walls: fit for fit in reversed(starts)}.values())
        least = min([self.fastest, *self._lean], key=lambda fit: fit.peak)
        found = min(
            (self._bisect(fit, limit) for fit in sorted(starts, key=lambda fit: fit.peak)[:3]),
            key=lambda fit: fit.time,
            default=least,
        )
        found = self._sparing(found, limit) if starts else found
        advice = f"{', '.join(budget.advice[:-1])}, or {budget.advice[-1]} the model"
        if not starts and not budget.is_default:
            parts = ", ".join(f"{kind} {size_text(nbytes)}" for kind, nbytes in least.parts.items() if nbytes)
            raise ValueError(
                f"{budget.caller}: a memory budget of {size_text(limit)} cannot be met. The least that can is "
                f"{size_text(least.peak, up=True)} ({parts}). To go lower, {advice}."
            )
        if budget.is_default:
            outcome = "Pass memory= to choose another limit" if starts else f"That may still not fit; if so, {advice}"
            warnings.warn(
                f"mpjax: this step would need {size_text(self.fastest.peak)} of the card's {size_text(limit)}, so it "
                f"recomputes part of its forward pass and needs {size_text(found.peak)}. {outcome}.",
                stacklevel=2,
            )
        return found

    def curve(self) -> list[Fit]:
        """Programs of which none is both leaner and faster than another, the fastest first."""
        leanest = min(self._lean, key=lambda fit: fit.peak, default=self.fastest)
        peaks = [leanest.peak + (self.fastest.peak - leanest.peak) * i // 6 for i in range(6)] if self._lean else []
        tried = [self._sparing(self._bisect(leanest, peak), peak) for peak in peaks]
        front = [self.fastest]
        for fit in sorted([*tried, self.chosen, *self._lean], key=lambda f: (f.time, f.peak)):
            if fit.peak < front[-1].peak:
                front.append(fit)
        return front

    @functools.cached_property
    def _passes(self) -> Passes:
        return Passes.of(self._graph, _start(self._graph))

    @functools.cached_property
    def _lean(self) -> list[Fit]:
        """Programs that recompute nearly all, for several ways to cut the forward pass into stretches."""
        if not self._passes.backward:
            return []
        walls = narrow_points(self._passes, self.budget.shares.bytes_of)
        products = sum(bool(costs.arithmetic(step)) for step in self._passes.forward)
        counts = [1.4**i for i in range(int(math.log(max(products, 1), 1.4)) + 1)]
        fits = sorted((self._at(_USUAL, cut) for cut in dict.fromkeys(map(walls, counts))), key=lambda fit: fit.peak)
        return [*fits, *(self._at(price, fit.walls) for fit in fits[:2] for price in _OTHERS)]

    def _bisect(self, best: Fit, limit: int) -> Fit:
        """The program with the walls of `best` at the lowest price that is within the limit."""
        low, high = _CHEAPEST, best.price
        for _ in range(_BISECTIONS):
            fit = self._at(price := math.sqrt(low * high), best.walls)
            low, high, best = (low, price, fit) if fit.peak <= limit else (price, high, best)
        return best

    def _sparing(self, best: Fit, limit: int) -> Fit:
        """Spends what is left of the limit on keeping single results. In a scan, all layers give way at one price."""
        steps = [step for loop in best.added if isinstance(loop, Loop) for step in loop.body.steps]
        steps = [step for step in steps if step.primitive.name not in INLINE and step.outvars]
        for step in sorted(steps, key=costs.time_of, reverse=True)[:_SPARINGS]:
            fit = self._at(max(best.price, _USUAL), frozenset([*best.walls, *step.outvars]))
            if fit.peak <= limit:
                best = min(best, self._bisect(fit, limit), key=lambda fit: fit.time)
        return best

    def _at(self, price: float, walls: Set[Any]) -> Fit:
        graph, added = recomputing(self._passes, price, walls, self.budget.shares.bytes_of)
        time, flops = sum(map(costs.time_of, added)), sum(map(costs.arithmetic, added))
        return Fit(graph, self._measure(graph), time, flops, price, walls, added)

    def _measure(self, graph: Graph, early: int = 0) -> dict[str, int]:
        budget = self.budget
        buffers, results, times = footprint(graph, budget.shares)
        gradients, turn = {*results[: self._gradients]}, [*times, math.inf][_start(graph)]
        if budget.resident is None:
            returned = {buffer: (buffer.nbytes, buffer.born) for buffer in results if buffer}
            arguments = sum(budget.shares.bytes_of(var.aval) for var in [*graph.inputs, *graph.constants])
            parts = {"arguments": arguments, "gradients": sum(buffer.nbytes for buffer in returned)}
            buffers = outside_results([x for x in buffers if x not in returned], list(returned.values()))
        else:
            parts = budget.resident | {"new state": sum(budget.results), "gradients": 0}
            buffers = outside_results(buffers, [(nbytes, 2**61) for nbytes in budget.results])
        padded = [x if x in gradients else dataclasses.replace(x, nbytes=round(x.nbytes * _SLACK)) for x in buffers]
        total, when = busiest(padded)
        live = [buffer for buffer in buffers if buffer.born <= when <= buffer.last]
        made = sum(buffer.nbytes for buffer in live if buffer in gradients)
        saved = sum(x.nbytes for x in live if x.born < turn <= x.last and x not in gradients)
        parts["gradients"] += made
        return parts | {
            "saved values": saved,
            "transient": max(total, sum(x.nbytes for x in live) + early) - made - saved,
        }


def _start(graph: Graph) -> int:
    """Where the backward pass starts. Earlier seeds are those of gradients inside the loss."""
    return max((i for i, step in enumerate(graph.steps) if step.params.get("name") == SEED), default=len(graph.steps))


_searches: contextvars.ContextVar[list[Search] | None] = contextvars.ContextVar("searches", default=None)


@contextlib.contextmanager
def recording() -> Iterator[list[Search]]:
    """Collects the search of each gradient that is traced meanwhile, for a report."""
    found: list[Search] = []
    token = _searches.set(found)
    try:
        yield found
    finally:
        _searches.reset(token)


def fitted(start: Callable[[], Search], budget: Budget) -> Graph | None:
    """The program to run, if the budget asks for another than the fastest. A search starts only if it is needed."""
    recorded = _searches.get()
    if recorded is None and budget.limit is None:
        return None
    search = start()
    if recorded is not None:
        recorded.append(search)
    return None if search.chosen is search.fastest else search.chosen.graph
