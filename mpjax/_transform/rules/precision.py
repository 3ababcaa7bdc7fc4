"""Whether one product is rounded, how, and why."""

import dataclasses
import enum
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mpjax._base.dtypes import F32
from mpjax._base.internals import scopes, user_line
from mpjax._base.policy import Policy
from mpjax._transform.analysis.demands import FULL_PRECISION_SCOPE, Demand
from mpjax._transform.analysis.facts import Facts
from mpjax._transform.ir.primitives import TINY_DEPTH, depth, dot_dimensions, size
from mpjax._transform.ops import fp8
from mpjax._transform.ops.rounding import Rounding

AUTOCAST_SCOPE = "mpjax.autocast"

_HALVES = (jnp.bfloat16, jnp.float16)
_PLAIN = (None, jax.lax.Precision.DEFAULT, jax.lax.Precision.HIGH)


class Reason(enum.Enum):
    """Why a product runs in the type that it does. All but the first two leave it as written."""

    ROUNDED = "rounded at the point of use"
    FP8 = "large enough to gain from FP8"
    ALREADY_HALF = "already half precision"
    OTHER_TYPE = "not a float32 product"
    TINY = f"sums {TINY_DEPTH} terms or fewer"
    HIGHEST = "asks for its own precision (precision= or jax.default_matmul_precision)"
    SOLVER = "feeds a decomposition, a solve, an integer or a tolerance test"
    TOLERANCE = "inside a loop that tests a tolerance"
    CANCELLATION = "cancels against a nearly equal term from the same data, as in a variance or a distance"
    SELECTION = "only selects or moves values, which no rounded product reads next"
    MAGNIFICATION = "is narrow, or a fixed transform of raw data, and a logarithm or a sine magnifies its error"
    ROUTER = "scores a few experts, among which a ranking chooses"
    RECURRENCE = "advances the state of a linear recurrence, which compounds its error"
    INNER_DERIVATIVE = "part of a derivative inside the loss, which float16 has no range for; bfloat16 has"
    KEEP = "matches keep="
    FULL_PRECISION = "under full_precision"
    INNER_AUTOCAST = "under an autocast of its own"
    OPTIMIZER = "follows the gradient, as an optimizer's products do"
    OPAQUE = "inside an operation that autocast does not enter"
    OFF = "the policy is float32"

    @property
    def rule(self) -> str:
        """The name that `explain` shows."""
        return self.name.lower().replace("_", " ")


# Those that `Policy(disable=...)` can turn off.
SWITCHABLE = (
    Reason.CANCELLATION,
    Reason.SELECTION,
    Reason.MAGNIFICATION,
    Reason.ROUTER,
    Reason.RECURRENCE,
    Reason.INNER_DERIVATIVE,
)
# For these, float32 must mean float32. By default a GPU would multiply in TF32, and a TPU in bfloat16.
FOR_ACCURACY = (Reason.TINY, Reason.SOLVER, Reason.TOLERANCE, Reason.KEEP, Reason.FULL_PRECISION, *SWITCHABLE[:-1])


@dataclasses.dataclass(frozen=True, eq=False)
class Decision:
    """A product and what becomes of it. It stands in a graph in the place of its equation.

    Attributes:
        eqn: The product.
        reason: Why.
        rounding: How it rounds, or None if it runs as written.
        scope: Its name scope.
        paths: The parameters that feed it.
        kept_by: The `keep` patterns that match either.
        why_not_fp8: Under `"fp8"`, why a rounded product stays in bfloat16.
    """

    eqn: Any
    reason: Reason
    rounding: Rounding | None
    scope: str
    paths: tuple[str, ...]
    kept_by: frozenset[str]
    why_not_fp8: str | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.eqn, name)

    @property
    def changes(self) -> bool:
        """Whether it may run otherwise than as written: rounded, or at the highest precision."""
        return bool(self.rounding) or self.reason in FOR_ACCURACY

    def replace(self, **changes: Any) -> "Decision":
        """The same decision about a changed equation."""
        return dataclasses.replace(self, eqn=self.eqn.replace(**changes))


def rounding_of(step: Any) -> Rounding | None:
    """How `step` rounds, if it is a product that does."""
    return step.rounding if isinstance(step, Decision) else None


def decisions_in(step: Any) -> list[Decision]:
    """The products that `step` is, or stands for as a rewrite."""
    inner = [decision for replaced in getattr(step, "replaced", ()) for decision in decisions_in(replaced)]
    return [step] if isinstance(step, Decision) else inner


def frozen_by_scope(eqn: Any) -> Reason | None:
    """The reason, if there is one, for which a scope around `eqn` says to leave it alone."""
    names = scopes(eqn)
    if AUTOCAST_SCOPE in names:
        return Reason.INNER_AUTOCAST
    return Reason.FULL_PRECISION if FULL_PRECISION_SCOPE in names else None


def decide(
    eqn: Any,
    policy: Policy,
    facts: Facts,
    demand: Demand,
    scope: str,
    frozen: Reason | None,
    sensitivity: Callable[[Any], Reason | None],
) -> Decision:
    """Applies the rounding rules to one product.

    `frozen` is a reason to leave all products around it alone, and `sensitivity` finds one in what this one is for.
    """
    operands = [facts.of(atom) for atom in eqn.invars[:2]]
    weights = [fact for fact in operands if not fact.activation]
    paths = tuple(path for fact in reversed(weights or operands) for path in sorted(fact.paths))
    kept_by = frozenset(pattern for pattern in policy.keep if _is_named(eqn, pattern, (scope, *paths)))
    reason = frozen or _reason_to_keep(eqn, policy, demand, bool(kept_by))
    if not reason and any(atom.aval.dtype == F32 for atom in eqn.invars[:2]):
        reason = sensitivity(eqn)
    if reason:
        return Decision(
            _at_highest_precision(eqn) if reason in FOR_ACCURACY else eqn, reason, None, scope, paths, kept_by
        )

    wide = Demand.OUTPUT | Demand.AUXILIARY | Demand.MAGNIFIED
    if policy.half == jnp.float16:
        wide |= Demand.RESIDUAL
    written = np.dtype(eqn.outvars[0].aval.dtype)
    result = F32 if written != policy.half and (demand & wide or written != F32) else policy.half

    # A weight's gradient goes on to be summed over steps and devices, so it must not be rounded. Of two
    # activations either may be a computed weight, unless they share batch axes as in attention.
    a, b = (fact.activation for fact in operands)
    paired = eqn.primitive.name == "dot_general" and bool(dot_dimensions(eqn)[1][0])
    half_gradients = (a and (paired or not b), b and (paired or not a))

    rounding = Rounding(policy.half, result, half_gradients)
    if Demand.STREAM in demand and result != written == F32 and eqn.primitive.name == "dot_general":
        rounding = dataclasses.replace(rounding, result=F32, accumulates=True)
    obstacle = _obstacle_to_fp8(eqn, demand) if policy.fp8 else None
    if policy.fp8 and not obstacle:
        rounding = dataclasses.replace(rounding, fp8=True)
    return Decision(eqn, Reason.FP8 if rounding.fp8 else Reason.ROUNDED, rounding, scope, paths, kept_by, obstacle)


def line_name(eqn: Any) -> str:
    """The line that wrote a product, such as `train.py:12`, by which `keep` can name one that has no other name."""
    file, line = user_line(eqn) or (__file__, 0)
    return "" if Path(__file__).parents[2] in Path(file).parents else f"{Path(file).name}:{line}"


def _is_named(eqn: Any, pattern: str, names: Sequence[str]) -> bool:
    lines = [line_name(eqn)] if re.search(r":\(?\d", pattern) else []  # a plain word must not match a file's name
    return any(re.search(pattern, name) for name in (*names, *lines))


def _obstacle_to_fp8(eqn: Any, demand: Demand) -> str | None:
    if Demand.MAGNIFIED in demand:
        return "feeds a softmax or a ranking, which would magnify FP8's error"
    if fp8.gains(eqn):
        return None
    if eqn.primitive.name != "dot_general":
        return "is no plain matmul, and only those have FP8 kernels"
    if dot_dimensions(eqn)[1][0]:
        return "has batch axes, which FP8 kernels do not take"
    if any(side % 16 for side in (depth(eqn), *(size(atom) // depth(eqn) for atom in eqn.invars))):
        return "has a side that is no multiple of 16, which FP8 kernels need"
    return "is too small for FP8 to repay the scaling of its operands"


def _at_highest_precision(eqn: Any) -> Any:
    """The rules for derivatives and for `vmap` pass a product's precision on."""
    if _has_own_precision(eqn) or all(atom.aval.dtype != F32 for atom in eqn.invars[:2]):
        return eqn
    return eqn.replace(params=eqn.params | {"precision": (jax.lax.Precision.HIGHEST,) * 2})


def _has_own_precision(eqn: Any) -> bool:
    precision = eqn.params["precision"]
    return any(p not in _PLAIN for p in (precision if type(precision) is tuple else (precision,)))


def _reason_to_keep(eqn: Any, policy: Policy, demand: Demand, kept: bool) -> Reason | None:
    dtypes = [atom.aval.dtype for atom in eqn.invars[:2]]
    # People choose float16 for cards that have no bfloat16, on which a bfloat16 base would run at float32's speed.
    is_foreign = policy.half == jnp.float16 and jnp.bfloat16 in dtypes
    rules = {
        Reason.ALREADY_HALF: all(dtype in _HALVES for dtype in dtypes) and not is_foreign,
        Reason.OTHER_TYPE: any(d not in (F32, *_HALVES) for d in (*dtypes, eqn.outvars[0].aval.dtype)),
        Reason.KEEP: kept,
        Reason.HIGHEST: _has_own_precision(eqn),
        Reason.TINY: depth(eqn) <= TINY_DEPTH,
        Reason.SOLVER: Demand.SOLVER in demand,
        Reason.TOLERANCE: Demand.TOLERANCE in demand,
    }
    return next((reason for reason, applies in rules.items() if applies), None)
