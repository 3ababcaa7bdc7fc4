"""Whether one product is rounded, how, and why."""

import dataclasses
import enum
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mpjax._base.dtypes import F32
from mpjax._base.internals import scopes
from mpjax._base.policy import Policy
from mpjax._transform.analysis.demands import FULL_PRECISION_SCOPE, Demand
from mpjax._transform.analysis.facts import Facts
from mpjax._transform.ir.primitives import depth, dot_dimensions
from mpjax._transform.ops import fp8
from mpjax._transform.ops.rounding import Rounding

AUTOCAST_SCOPE = "mpjax.autocast"

_HALVES = (jnp.bfloat16, jnp.float16)
_TINY_DEPTH = 4


class Reason(enum.Enum):
    """Why a product runs in the type that it does. All but the first two leave it as written."""

    ROUNDED = "rounded at the point of use"
    FP8 = "large enough to gain from FP8"
    ALREADY_HALF = "already half precision"
    OTHER_TYPE = "not a float32 product"
    TINY = f"sums {_TINY_DEPTH} terms or fewer"
    HIGHEST = "asks for its own precision (precision= or jax.default_matmul_precision)"
    SOLVER = "feeds a decomposition, a solve, an integer or a tolerance test"
    TOLERANCE = "inside a loop that tests a tolerance"
    KEEP = "matches keep="
    FULL_PRECISION = "under full_precision"
    INNER_AUTOCAST = "under an autocast of its own"
    OPTIMIZER = "follows the gradient, as an optimizer's products do"
    OPAQUE = "inside an operation that autocast does not enter"
    OFF = "the policy is float32"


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
    """

    eqn: Any
    reason: Reason
    rounding: Rounding | None
    scope: str
    paths: tuple[str, ...]
    kept_by: frozenset[str]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.eqn, name)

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


def decide(eqn: Any, policy: Policy, facts: Facts, demand: Demand, scope: str, frozen: Reason | None) -> Decision:
    """Applies the rounding rules to one product. `frozen` is a reason to leave all products around it alone."""
    operands = [facts.of(atom) for atom in eqn.invars[:2]]
    weights = [fact for fact in operands if not fact.activation]
    paths = tuple(path for fact in reversed(weights or operands) for path in sorted(fact.paths))
    kept_by = frozenset(p for p in policy.keep if any(re.search(p, name) for name in (scope, *paths)))
    reason = frozen or _reason_to_keep(eqn, demand, bool(kept_by))
    if reason:
        return Decision(eqn, reason, None, scope, paths, kept_by)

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
    if policy.fp8 and fp8.gains(eqn) and Demand.MAGNIFIED not in demand:
        rounding = dataclasses.replace(rounding, fp8=(fp8.FORWARD, fp8.FORWARD))
    return Decision(eqn, Reason.FP8 if rounding.fp8 else Reason.ROUNDED, rounding, scope, paths, kept_by)


def _reason_to_keep(eqn: Any, demand: Demand, kept: bool) -> Reason | None:
    dtypes = [atom.aval.dtype for atom in eqn.invars[:2]]
    precision = eqn.params["precision"]
    precisions = precision if type(precision) is tuple else (precision,)
    plain = (None, jax.lax.Precision.DEFAULT, jax.lax.Precision.HIGH)
    rules = {
        Reason.ALREADY_HALF: all(dtype in _HALVES for dtype in dtypes),
        Reason.OTHER_TYPE: any(d not in (F32, *_HALVES) for d in (*dtypes, eqn.outvars[0].aval.dtype)),
        Reason.KEEP: kept,
        Reason.HIGHEST: any(p not in plain for p in precisions),
        Reason.TINY: depth(eqn) <= _TINY_DEPTH,
        Reason.SOLVER: Demand.SOLVER in demand,
        Reason.TOLERANCE: Demand.TOLERANCE in demand,
    }
    return next((reason for reason, applies in rules.items() if applies), None)
