"""Observers that send values and cotangents to the host while the emitted program runs, inside loops too."""

import functools
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from mpjax._base.paths import is_floating
from mpjax._reports.outline import Node, Outline
from mpjax._reports.spectrum import Spectrum
from mpjax._transform.ir.graph import Rewrite, variables
from mpjax._transform.ir.primitives import ANNOTATIONS, LAYOUT, MOVES

FINITE, INF, NAN = range(3)
_HARMLESS = ANNOTATIONS | LAYOUT | MOVES | {"stop_gradient", "iota"}
# Under differentiation their rules run in place of their bodies, so only the call as a whole is seen.
_CUSTOM = ("custom_jvp_call", "custom_vjp_call")


class Observer:
    """Shows the floating operands and results of chosen steps to `values`, and their cotangents to `cotangent`.

    A port is a step's operand or result: `(is_result, index)`.
    """

    def __init__(self) -> None:
        self._watched: dict[Any, Node] = {}
        self._lock = threading.Lock()

    def watch(self, nodes: Sequence[Node]) -> None:
        """Chooses the steps. Uses of one shared program are all recorded under the first."""
        self._watched = {(node.plan, node.step): node for node in reversed(nodes)}

    def values(self, node: Node, operands: Sequence[Any], results: Sequence[Any]) -> None:
        """Receives one run of a step."""
        raise NotImplementedError

    def cotangent(self, node: Node, port: tuple[bool, int], array: Any) -> None:
        """Receives the cotangent of one port in one run of a step."""
        raise NotImplementedError

    def __call__(self, plan: Any, step: Any, args: Sequence[Any], run: Callable[..., Any]) -> Sequence[Any]:
        node = self._watched.get((plan, step))
        if node is None:
            return run(step, args)

        def tapped(arrays: Sequence[Any], is_result: bool) -> list[Any]:
            return [
                _tap(self._locked(self.cotangent, node, (is_result, i)), x)
                if isinstance(x, jax.core.Tracer) and is_floating(x)
                else x
                for i, x in enumerate(arrays)
            ]

        results = run(step, tapped(args, False))
        seen = [
            [x for x in side if jax.dtypes.issubdtype(jax.typeof(x).dtype, np.floating)] for side in (args, results)
        ]
        jax.debug.callback(self._locked(self.values, node), *jax.lax.stop_gradient(seen))
        return tapped(results, True)

    def _locked(self, method: Callable[..., None], *first: Any) -> Callable[..., None]:
        def receive(*args: Any) -> None:
            arrays = jax.tree.map(np.asarray, args)
            with self._lock:
                method(*first, *arrays)

        return receive


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tap(receive: Callable[..., None], x: Any) -> Any:
    return x


def _tap_backward(receive: Callable[..., None], _: None, cotangent: Any) -> tuple[Any]:
    if isinstance(cotangent, SymbolicZero):
        return (None,)
    jax.debug.callback(receive, cotangent)
    return (cotangent,)


_tap.defvjp(lambda _, x: (x.value, None), _tap_backward, symbolic_zeros=True)


class Spectra(NamedTuple):
    """The magnitudes at one product: of its two operands and its result, and of their cotangents."""

    values: Sequence[Spectrum]
    cotangents: Sequence[Spectrum]


class Magnitudes(Observer):
    """Records the magnitudes at each product."""

    def __init__(self) -> None:
        super().__init__()
        self._found: dict[Any, Spectra] = {}

    def start(self, outline: Outline) -> None:
        """Watches the products of `outline`."""
        self.watch([entry.node for entry in outline.entries.values()])
        for product, _, node in outline.entries.values():
            apart = node.scans_over(product.layer)
            self._found[node.plan, node.step] = Spectra(*([Spectrum(apart) for _ in range(3)] for _ in range(2)))

    def at(self, node: Node) -> Spectra:
        """What passed through a product."""
        return self._found[node.plan, node.step]

    def values(self, node: Node, operands: Sequence[Any], results: Sequence[Any]) -> None:
        for spectrum, array in [*zip(self.at(node).values[:2], operands), *zip(self.at(node).values[2:], results)]:
            spectrum.add(array)

    def cotangent(self, node: Node, port: tuple[bool, int], array: Any) -> None:
        self.at(node).cotangents[2 if port[0] else port[1]].add(array)


class Origin(NamedTuple):
    """A run of a step that made things worse: an inf out of finite numbers, or a NaN out of numbers.

    Attributes:
        run: How many runs of the step came before, in its own pass.
        before: `FINITE` or `INF`, for what went in.
        after: `INF` or `NAN`, for what came out.
    """

    node: Node
    backward: bool
    run: int
    before: int
    after: int


class Origins(Observer):
    """Records where infs and NaNs arise: at the steps that round, or with `everywhere` at all of them."""

    def __init__(self, everywhere: bool) -> None:
        super().__init__()
        self._everywhere = everywhere
        self._nodes: Sequence[Node] = ()
        self._levels: dict[Any, dict[Any, list[int]]] = defaultdict(lambda: defaultdict(list))

    def start(self, outline: Outline) -> None:
        """Watches the steps of `outline`."""
        rounding = [entry.node for entry in outline.entries.values() if entry.product.is_low_precision]
        chosen = {*rounding, *(n for node in rounding for n in node.chain if n.step.primitive.name in _CUSTOM)}
        self._nodes = outline.nodes
        self.watch(
            [
                node
                for node in outline.nodes
                if (node in chosen or isinstance(node.step, Rewrite))
                or (self._everywhere and node.step.primitive.name not in _HARMLESS)
            ]
        )

    def clear(self) -> None:
        """Forgets the last run."""
        self._levels.clear()

    def values(self, node: Node, operands: Sequence[Any], results: Sequence[Any]) -> None:
        for is_result, arrays in enumerate((operands, results)):
            self._levels[node, False][is_result, 0].append(max(map(level, arrays), default=FINITE))

    def cotangent(self, node: Node, port: tuple[bool, int], array: Any) -> None:
        self._levels[node, True][port].append(level(array))

    def first(self, backward: bool) -> Origin | None:
        """The earliest origin in the forward or the backward pass."""
        found = [origin for node in self._watched.values() if (origin := self._origin(node, backward))]
        if self._everywhere and not backward:
            harmful = self._reaching_the_result()
            found = [origin for origin in found if origin.node in harmful]
        holders = {node for origin in found for node in origin.node.chain[1:]}

        def order(origin: Origin) -> Any:
            outer, *inner = (-i if backward else i for i in origin.node.position)
            return origin.before, outer, origin.run, inner

        return min((origin for origin in found if origin.node not in holders), key=order, default=None)

    def _by_run(self, node: Node, backward: bool, results: bool) -> list[int]:
        ports = [levels for (is_result, _), levels in self._levels[node, backward].items() if is_result == results]
        return [max(levels) for levels in itertools.zip_longest(*ports, fillvalue=FINITE)]

    def _origin(self, node: Node, backward: bool) -> Origin | None:
        runs = zip(self._by_run(node, backward, backward), self._by_run(node, backward, not backward))
        return next(
            (Origin(node, backward, i, *levels) for i, levels in enumerate(runs) if levels[1] > levels[0]), None
        )

    def _reaching_the_result(self) -> set[Node]:
        """The steps whose infs and NaNs nothing removes, as a `where` or a saturating function would."""
        passing, needed = set[Node](), set[Any]()
        for node in reversed(self._nodes):
            recorded = self._watched.get((node.plan, node.step))
            is_bad = recorded is None or any(self._by_run(recorded, False, True))
            if is_bad and any(
                var in node.plan.graph.returned or (node.plan, var) in needed for var in node.step.outvars
            ):
                passing.add(node)
                needed.update((node.plan, var) for var in variables(node.step.invars))
        return {node for node in passing if passing.issuperset(node.chain)}


def level(array: Any) -> int:
    """`FINITE`, `INF` or `NAN`: the worst that `array` holds."""
    return FINITE if np.isfinite(array).all() else NAN if np.isnan(array).any() else INF
