"""Runs a call under a policy and a loss scale, and compares the outcome with float32's."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mpjax._base.dtypes import F16
from mpjax._base.paths import is_array, is_floating, path_name
from mpjax._base.policy import Policy
from mpjax._reports.outline import Entry, Outline
from mpjax._reports.spectrum import pieces
from mpjax._reports.subject import Subject, is_loss
from mpjax._reports.watch import NAN, Magnitudes, Origin, Origins, Spectra, level
from mpjax._transform.ir.subsets import of_some, pick
from mpjax._transform.storage.schedule import scheduled_gradient

FLOAT32 = Policy("f32")
# Timing stops after so many runs, or once they have taken so long.
_RUNS, _SECONDS = 20, 0.5


class Difference(NamedTuple):
    """How far one array moved.

    Attributes:
        path: Its path.
        norm: The norm of its float32 value.
        error: The norm of the difference, over `norm`. NaN if float32's value holds a NaN, and otherwise infinite
            if only one side is not finite. For integers and booleans, the share of elements that differ.
    """

    path: str
    norm: float
    error: float


class Values(NamedTuple):
    """The named arrays that a run gives. Without a loss there are no gradients."""

    main: Sequence[tuple[str, Any]]
    aux: Sequence[tuple[str, Any]]
    gradients: Sequence[tuple[str, Any]]


class Trial(NamedTuple):
    """One run beside float32's. The errors are of all the main outputs, and of all the gradients, as one vector."""

    policy: Policy
    scale: float
    outputs: tuple[Difference, ...]
    gradients: tuple[Difference, ...]
    output_error: float
    gradient_error: float | None

    @property
    def error(self) -> float:
        """The larger of the two."""
        return max(self.output_error, self.gradient_error or 0.0)


class Cost(NamedTuple):
    """What one call of the compiled function, with its gradient, takes on this machine.

    Attributes:
        seconds: The shortest of a few timed runs.
        peak_bytes: What XLA plans to hold on one device: arguments, results and working memory. None if unknown.
    """

    seconds: float
    peak_bytes: int | None


class Runner:
    """The program of one policy, compiled once for any loss scale."""

    def __init__(self, subject: Subject, policy: Policy, observer: Magnitudes | Origins | None = None) -> None:
        # A GPU's float32 products are TF32 by default, which is no more exact than float16.
        self._precision = "highest" if policy is FLOAT32 else jax.config.jax_default_matmul_precision
        with jax.default_matmul_precision(self._precision):
            self._program = subject.plan(policy, observer)
        self._subject, self._policy = subject, policy
        self._names: list[list[str]] = []
        self.outline = Outline(self._program.plan, subject.weight_paths)
        if observer:
            observer.start(self.outline)
        # XLA may otherwise skip a rounding, and so hide an overflow that another card or shape would show.
        self._compiled = jax.jit(self._compute, compiler_options={"xla_allow_excess_precision": False})

    def __call__(self, scale: float) -> Values:
        with jax.default_matmul_precision(self._precision):
            arrays = jax.device_get(self._compiled(self._subject.call.arrays, np.float32(scale)))
        jax.effects_barrier()
        return Values(*(list(zip(names, part)) for names, part in zip(self._names, arrays)))

    def cost(self, scale: float) -> Cost:
        """Compiles the program as training would, with XLA's usual options, and times it."""
        args = jax.device_put((self._subject.call.arrays, np.float32(scale)))
        compiled = jax.jit(self._compute).lower(*args).compile()
        times = list[float]()
        while len(times) < 2 or (len(times) < _RUNS and sum(times[1:]) < _SECONDS):
            start = time.perf_counter()
            jax.block_until_ready(compiled(*args))
            times.append(time.perf_counter() - start)
        if (memory := compiled.memory_analysis()) is None:
            return Cost(min(times), None)
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        return Cost(min(times), held + memory.temp_size_in_bytes)

    def _compute(self, arrays: Sequence[Any], scale: Any) -> Sequence[Sequence[Any]]:
        def objective(*arrays: Any) -> tuple[Any, Any]:
            main, (aux, _) = self._program(*arrays)
            parts = [
                _named("loss" if is_loss(main) else "output", self._policy.cast_to_output(main))
                or _named("output", main, _is_discrete),
                _named("aux", self._policy.cast_to_output(aux)),
            ]
            self._names = [*([name for name, _ in part] for part in parts), [*map(self._subject.label, weights)]]
            scaled = main.astype(jnp.promote_types(main.dtype, jnp.float32)) * scale if has_loss else None
            return scaled, [[leaf for _, leaf in part] for part in parts]

        weights = self._subject.weights
        has_loss = bool(weights) and self._returns_loss()
        if not has_loss:
            return [*objective(*arrays)[1], []]
        of_weights = of_some(objective, arrays, weights)
        gradients, outputs = scheduled_gradient(lambda xs: of_weights(*xs), pick(arrays, weights), self._policy)
        return [*outputs, [(gradient * (1 / scale)).astype(gradient.dtype) for gradient in gradients]]

    def _returns_loss(self) -> bool:
        avals: list[Any] = [atom.aval for atom in self._program.plan.graph.outputs]
        return is_loss(self._program.results.fill([jax.ShapeDtypeStruct(a.shape, a.dtype) for a in avals])[0])


def _named(root: str, tree: Any, select: Callable[[Any], bool] = is_floating) -> list[tuple[str, Any]]:
    leaves = jax.tree.leaves_with_path(tree)
    return [(f"{root}/{path_name(path)}" if path else root, leaf) for path, leaf in leaves if select(leaf)]


def _is_discrete(leaf: Any) -> bool:
    return is_array(leaf) and (leaf.dtype == bool or jnp.issubdtype(leaf.dtype, jnp.integer))


class Bench:
    """A call with its float32 outcome, on which policies are tried.

    Attributes:
        exact: What float32 gives.
        products: The call's products, as written.
    """

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        magnitudes = Magnitudes()
        runner = Runner(subject, FLOAT32, magnitudes)
        self.exact, self.products = runner(1.0), runner.outline.products
        self._spectra = {key: magnitudes.at(entry.node) for key, entry in runner.outline.entries.items()}
        # A search tries several scales under one policy, and then moves on.
        self._runner: Callable[..., Runner] = functools.lru_cache(2)(functools.partial(Runner, subject))
        self._watched: Callable[..., tuple[Runner, Origins]] = functools.lru_cache(2)(self._watch)

    def layers(self, policy: Policy) -> list[tuple[Entry, Spectra]]:
        """Each product under `policy`, with the magnitudes that it has in float32."""
        entries = self.plan(policy).entries
        return [(entry, self._spectra[key]) for key, entry in entries.items() if key in self._spectra]

    def plan(self, policy: Policy) -> Outline:
        """The steps and products under `policy`."""
        return self._runner(policy).outline

    def costs(self, policy: Policy, scale: float) -> tuple[Cost, Cost]:
        """Those of the policy, and of the function as it runs without mpjax, which on a GPU is in TF32."""
        return self._runner(policy).cost(scale), Runner(self.subject, Policy("f32")).cost(1.0)

    def trial(self, policy: Policy, scale: float) -> Trial:
        """Runs the very program that training would."""
        main, aux, gradients = (
            tuple(_difference(name, true, got) for (name, true), (_, got) in zip(*pair))
            for pair in zip(self.exact, self._runner(policy)(scale))
        )
        # Auxiliary results may be as jumpy as an accuracy, so only their being finite counts.
        output_error = math.inf if any(math.isinf(leaf.error) for leaf in aux) else _overall(main)
        return Trial(policy, scale, main + aux, gradients, output_error, _overall(gradients) if gradients else None)

    def overflow(self, policy: Policy, scale: float) -> tuple[Origin, Outline] | None:
        """The first step that passes float16's range, even if a later one hides that."""
        return self.origin(policy, scale, (False, True), everywhere=False) if policy.half == F16 else None

    def origin(
        self, policy: Policy, scale: float, passes: Sequence[bool], *, everywhere: bool
    ) -> tuple[Origin, Outline] | None:
        """The first step that makes an inf or a NaN, in the first of `passes` (True for backward) that has one."""
        runner, origins = self._watched(policy, everywhere)
        origins.clear()
        runner(scale)
        return next(((origin, runner.outline) for backward in passes if (origin := origins.first(backward))), None)

    def _watch(self, policy: Policy, everywhere: bool) -> tuple[Runner, Origins]:
        origins = Origins(everywhere)
        return Runner(self.subject, policy, origins), origins


def _difference(path: str, true: Any, got: Any) -> Difference:
    if _is_discrete(true):
        return Difference(path, math.sqrt(true.size), np.count_nonzero(true != got) / max(true.size, 1))
    if level(true) == NAN:
        return Difference(path, math.nan, math.nan)
    norm = distance = 0.0
    for a, b in zip(pieces(true), pieces(got)):
        finite, differs = np.isfinite(a), a != b  # an inf that both sides have, as in a mask, is no error
        norm = math.hypot(norm, _norm(a[finite]))
        distance = math.hypot(distance, _norm(a[differs].astype(np.float64) - b[differs].astype(np.float64)))
    error = distance / norm if norm else float(distance > 0)
    return Difference(path, norm, error if math.isfinite(distance) else math.inf)


def _norm(x: np.ndarray) -> float:
    return math.sqrt(np.square(x.astype(np.float64)).sum())


def _overall(leaves: Sequence[Difference]) -> float:
    if any(math.isinf(leaf.error) for leaf in leaves):
        return math.inf
    total = math.hypot(*(leaf.norm for leaf in leaves))
    distance = math.hypot(*(leaf.norm * leaf.error for leaf in leaves))
    return distance / total if total else max((leaf.error for leaf in leaves), default=0.0)
