"""Holds float32's magnitudes against float16's range, for the values that a policy's decisions round."""

import math
from collections.abc import Sequence

from mpjax._base.dtypes import F16
from mpjax._reports.outline import Entry
from mpjax._reports.spectrum import F16_MAX, Spectrum
from mpjax._reports.watch import Spectra
from mpjax._transform.ops.scaling import MIN_SCALE

# A value underflows if the lower end of the range costs it this relative error, thirty times float16's own.
UNDERFLOW = 0.01
_NEGLIGIBLE = 0.001
_POWERS = range(int(math.log2(MIN_SCALE)), 101)


def in_float16(entry: Entry, spectra: Spectra, backward: bool) -> list[Spectrum]:
    """The values, or the cotangents, that a product holds in float16."""
    rounding, kernel = entry.decision.rounding, entry.product.kernel
    if rounding is None or rounding.half != F16:
        return []
    if not backward:
        return list(spectra.values[: 3 if rounding.result == F16 and not kernel else 2])
    return [spectrum for spectrum, half in zip(spectra.cotangents, (*rounding.half_gradients, True)) if half]


def lost(entry: Entry, spectra: Spectra, backward: bool, scale: float = 1.0) -> float:
    """The largest relative error that underflow puts on a product's values, or on its cotangents under `scale`."""
    return max((s.lost(scale if backward else 1.0) for s in in_float16(entry, spectra, backward)), default=0.0)


def peak(entry: Entry, spectra: Spectra, backward: bool) -> float:
    """The largest magnitude that a product holds in float16, before any scaling."""
    return max((spectrum.peak for spectrum in in_float16(entry, spectra, backward)), default=0.0)


def scale_limits(layers: Sequence[tuple[Entry, Spectra]]) -> tuple[float, float] | None:
    """The least loss scale at which underflow is negligible, and the greatest at which nothing overflows."""
    largest = max((peak(*layer, True) for layer in layers), default=0.0)
    if not largest:
        return None
    low, high = _POWERS[0], _POWERS[-1]
    while low < high:
        middle = (low + high) // 2
        if any(lost(*layer, True, 2.0**middle) > _NEGLIGIBLE for layer in layers):
            low = middle + 1
        else:
            high = middle
    return 2.0**low, 2.0 ** min(math.floor(math.log2(F16_MAX / largest)), _POWERS[-1])
