"""Searches for a policy and a loss scale under which a call is sound. Nothing is offered that has not been run."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mpjax._base.dtypes import BF16, F16, F32
from mpjax._base.policy import Policy
from mpjax._reports import ranges
from mpjax._reports.brevity import keep_patterns
from mpjax._reports.outline import low_precision_share
from mpjax._reports.spectrum import F16_MAX
from mpjax._reports.trials import Bench, Trial
from mpjax._transform.ops.scaling import MIN_SCALE

_DEFAULT_SCALE = 2.0**16
_MARGIN = 4  # other batches have larger and smaller gradients than this one
_REPAIRS = 6
_SEARCH_COMPILES = 12
# A suggestion that gives up more of the low-precision FLOPs than this is shown beside another format.
_COSTLY = 0.25


class Suggestion(NamedTuple):
    """Settings under which the audited call was run again and found sound.

    Attributes:
        policy: The policy to use.
        loss_scale: The scale to use, or to start a `LossScale` from. None if the policy needs none.
        error: The larger of the output's and the gradient's relative error in that run.
        low_precision_share: The share of FLOPs that is still in low precision.
    """

    policy: Policy
    loss_scale: float | None
    error: float
    low_precision_share: float


class Mender:
    """Tries settings on a bench, and accepts those with no overflow, no underflow and an error within `tolerance`."""

    def __init__(self, bench: Bench, tolerance: float) -> None:
        self._bench, self._tolerance = bench, tolerance
        self._names = {name for product in bench.products for name in (product.scope, product.layer, *product.paths)}

    def suggestions(self, policy: Policy, scale: float | None, first: Policy | None) -> tuple[Suggestion, ...]:
        """The nearest sound settings; and, if those cost much speed or none exist, the other half format.

        `first` is a policy to try before any other, which differs only in the rules that it turns off.
        """
        before = self._share(policy)
        mended = self._sound(first, self._scale_for(first, scale)) if first else None
        policy = first or policy
        mended = mended or (self._by_range(policy, scale) if policy.half == F16 else None)
        found = [self._offer(trial) for trial in [mended or self._by_search(policy, scale)] if trial]
        if not found or found[0].low_precision_share < before * (1 - _COSTLY):
            other = dataclasses.replace(policy, compute=F16 if policy.compute == BF16 else BF16)
            trial = self._sound(other, self._scale_for(other, None))
            found += [self._offer(trial)] if trial else []
        return tuple(found)

    def _by_range(self, policy: Policy, given: float | None) -> Trial | None:
        """Keeps what cannot fit float16 and scales the rest; then does the same to whatever still overflows."""
        ceiling = math.inf
        for _ in range(_REPAIRS):
            layers = self._bench.layers(policy)
            unfit = [
                entry.product
                for entry, spectra in layers
                if ranges.peak(entry, spectra, False) > F16_MAX or ranges.lost(entry, spectra, False) > ranges.UNDERFLOW
            ]
            scale = min(self._scale_for(policy, given), ceiling)
            unfit = unfit or [e.product for e, s in layers if ranges.lost(e, s, True, scale) > ranges.UNDERFLOW]
            if not unfit:
                if not (found := self._bench.overflow(policy, scale)):
                    return self._sound(policy, scale, overflows=False)
                origin, outline = found
                if origin.backward and scale > MIN_SCALE:
                    ceiling = max(scale / 8, MIN_SCALE)
                elif not (unfit := [e.product for e in outline.within(origin.node) if e.decision.rounding]):
                    return None
            policy = self._keeping(policy, [product.layer for product in unfit])
        return None

    def _by_search(self, policy: Policy, given: float | None) -> Trial | None:
        """Starts from keeping every layer, and lets ever smaller groups go while the call stays sound."""

        def attempt(layers: Sequence[str]) -> Trial | None:
            candidate = self._keeping(policy, layers)
            return self._sound(candidate, self._scale_for(candidate, given))

        kept = list(dict.fromkeys(e.product.layer for e, _ in self._bench.layers(policy) if e.decision.rounding))
        best, budget, size = None, _SEARCH_COMPILES, len(kept)
        while size > 1:
            size = math.ceil(size / 2)
            for group in [kept[i : i + size] for i in range(0, len(kept), size)]:
                rest = [layer for layer in kept if layer not in group]
                if rest and budget:
                    budget -= 1
                    if trial := attempt(rest):
                        best, kept = trial, rest
        return best or (attempt(kept) if kept else None)

    def _sound(self, policy: Policy, scale: float, *, overflows: bool = True) -> Trial | None:
        """The trial, if it is sound. `overflows=False` says that overflow has been ruled out."""
        layers = self._bench.layers(policy)
        if any(ranges.lost(*layer, back, scale) > ranges.UNDERFLOW for layer in layers for back in (False, True)):
            return None
        trial = self._bench.trial(policy, scale)
        return None if trial.error > self._tolerance or (overflows and self._bench.overflow(policy, scale)) else trial

    def _scale_for(self, policy: Policy, given: float | None) -> float:
        """The user's scale, or else the usual one, moved into the window that suits this call."""
        if not (limits := ranges.scale_limits(self._bench.layers(policy))):
            return given or 1.0
        low, high = limits
        if given and low <= given <= high:
            return given
        return max(min(max(_DEFAULT_SCALE, low * _MARGIN), high / _MARGIN), MIN_SCALE)

    def _keeping(self, policy: Policy, layers: Iterable[str]) -> Policy:
        """`policy`, with those layers in float32 as well."""
        if "" in (layers := list(layers)):  # the function is one of JAX's own, so there is not even a line to name
            return dataclasses.replace(policy, compute=F32)
        patterns = keep_patterns(dict.fromkeys(layers), self._names)
        return dataclasses.replace(policy, keep=tuple(dict.fromkeys([*policy.keep, *patterns])))

    def _share(self, policy: Policy) -> float:
        return low_precision_share([entry.product for entry, _ in self._bench.layers(policy)])

    def _offer(self, trial: Trial) -> Suggestion:
        scale = trial.scale if trial.policy.half == F16 and trial.gradients else None
        return Suggestion(trial.policy, scale, trial.error, self._share(trial.policy))
