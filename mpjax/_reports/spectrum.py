"""How the magnitudes of a value are spread over the powers of two."""

import math
from typing import Any, NamedTuple

import numpy as np

_EXPONENTS = np.arange(1, 255) - 127  # of float32's normal numbers
_F16 = np.finfo(np.float16)
F16_MAX = float(_F16.max)


def pieces(array: Any) -> list[np.ndarray]:
    """`array`, flat, in parts small enough that working on one needs no memory to speak of."""
    return np.array_split(np.ravel(array), np.size(array) // 2**16 + 1)


class Range(NamedTuple):
    """The magnitudes of a value's nonzero entries: the 1st percentile and the median, both roughly, and the largest."""

    low: float
    median: float
    high: float


class Spectrum:
    """A histogram of the finite, nonzero magnitudes in any number of arrays.

    Args:
        apart: Whether each array is judged by itself, so that large ones do not hide the underflow of small ones.

    Attributes:
        peak: The largest.
    """

    def __init__(self, apart: bool = False) -> None:
        self._apart, self._counts = apart, [np.zeros(len(_EXPONENTS))]
        self.peak = 0.0

    def add(self, array: Any) -> None:
        """Counts the entries of `array`."""
        if self._apart:
            self._counts.append(np.zeros(len(_EXPONENTS)))
        for piece in pieces(array):
            magnitudes = np.abs(piece.astype(np.float32))
            self._counts[-1] += np.bincount(magnitudes.view(np.int32) >> 23, minlength=256)[1:255]
            self.peak = max(self.peak, float(magnitudes[np.isfinite(magnitudes)].max(initial=0)))

    def range(self) -> Range | None:
        """A summary; None if every entry was zero."""
        total = np.cumsum(np.sum(self._counts, axis=0))
        if not total[-1]:
            return None
        low, median = (2 ** (_EXPONENTS[np.searchsorted(total, q * total[-1])] + 0.5) for q in (0.01, 0.5))
        return Range(min(float(low), self.peak), min(float(median), self.peak), self.peak)

    def lost(self, scale: float = 1.0) -> float:
        """The relative error, in norm, that the lower end of float16's range puts on the value times `scale`."""
        magnitudes, gap = 2 ** (_EXPONENTS + 0.5) * scale, float(_F16.smallest_subnormal)
        errors = np.where(magnitudes < gap / 2, magnitudes, gap / math.sqrt(12)) * (magnitudes < float(_F16.tiny))
        squares = np.array(self._counts) @ np.stack([errors, magnitudes], axis=1) ** 2
        return max((math.sqrt(error / total) for error, total in squares if total), default=0.0)
