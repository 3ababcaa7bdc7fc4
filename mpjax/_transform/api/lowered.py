"""Warns when a policy would gain a function nothing."""

import warnings
from collections import Counter

from mpjax._transform.ir.primitives import flops
from mpjax._transform.rules.plan import Plan
from mpjax._transform.rules.precision import SWITCHABLE, Reason

# Below this many operations a product is not worth a warning.
_LARGE_FLOPS = 2**24
_UNREMARKABLE = (Reason.TINY, Reason.OFF, *SWITCHABLE)
_LOW_PRECISION = (Reason.ROUNDED, Reason.FP8, Reason.ALREADY_HALF, Reason.INNER_AUTOCAST)


def warn_if_nothing_is_lowered(plan: Plan) -> None:
    """Warns if no large product runs in half, or under `"fp8"` if no product runs in FP8, and says why."""
    decisions = list(plan.all_decisions())
    large = Counter(d.reason.value for d in decisions if d.reason not in _UNREMARKABLE and flops(d) >= _LARGE_FLOPS)
    if large and not any(d.reason in _LOW_PRECISION for d in decisions):
        _warn("mpjax lowered none of this function's large matmuls and convolutions, so it gains no speed", large)
    elif not any(d.reason is Reason.FP8 for d in decisions):
        obstacles = Counter(d.why_not_fp8 for d in decisions if d.why_not_fp8)
        _warn('mpjax runs none of this function\'s products in FP8, so "fp8" is the same as "bf16" here', obstacles)


def _warn(problem: str, reasons: Counter[str]) -> None:
    if reasons:
        counts = "; ".join(f"{n} {reason}" for reason, n in reasons.most_common())
        warnings.warn(f"{problem}. Of those: {counts}. mpjax.explain shows each.", stacklevel=4)
