"""Finds the rules that are behind an error: those that the policy turns off, and rewrites that do harm."""

import dataclasses
from typing import NamedTuple

from mpjax._base.policy import Policy
from mpjax._reports.outline import Product
from mpjax._reports.trials import Bench, Trial
from mpjax._transform.pipeline import RULES, SWITCHES
from mpjax._transform.rules.precision import SWITCHABLE

# Two roundings of one program differ by chance. A rule is to blame if it changes the error by more than this factor.
_BEYOND_CHANCE = 4
# Rewrites that are there for accuracy, so that turning them off can be the fault.
_CENTRING = ("centring", "centred logits")


class Blame(NamedTuple):
    """What `blame` finds.

    Attributes:
        exposed: The products that a rule which is off would leave in float32, as they are with it on.
        rules: The rules that account for most of the error, by being off or by being on.
        policy: The policy with those rules switched, if there are any.
    """

    exposed: tuple[Product, ...] = ()
    rules: tuple[str, ...] = ()
    policy: Policy | None = None


def blame(bench: Bench, trial: Trial, *, suspect_rewrites: bool) -> Blame:
    """Runs the call again with the rules on that the policy turns off, and then with its rewrites off."""
    policy = trial.policy

    def helps(other: Policy) -> bool:
        return bench.trial(other, trial.scale).error * _BEYOND_CHANCE < trial.error

    def switched(*rules: str) -> Policy:
        return dataclasses.replace(policy, disable=tuple({*policy.disable} ^ {*Policy(disable=rules).disable}))

    protective = [reason.rule for reason in SWITCHABLE]
    off = [rule for rule in protective if policy.disables(rule)]
    exposed = tuple(p for p in bench.plan(switched(*off)).products if p.rule in off)
    missed = tuple(dict.fromkeys(product.rule for product in exposed))
    missed += tuple(rule for rule in _CENTRING if policy.disables(rule) and suspect_rewrites)
    if missed and helps(switched(*missed)):
        return Blame(exposed, missed, switched(*missed))
    if not suspect_rewrites:
        return Blame(exposed)

    # Switches that are not rules on the graph, such as those of storage, leave no step to show that they applied.
    unused = {rule.name for rule in RULES} - {getattr(node.step, "rule", None) for node in bench.plan(policy).nodes}
    suspects = [rule for rule in SWITCHES if rule not in (*protective, *unused) and not policy.disables(rule)]
    if not suspects or not helps(switched(*suspects)):
        return Blame(exposed)
    for rule in list(suspects):
        if (rest := [other for other in suspects if other != rule]) and helps(switched(*rest)):
            suspects = rest
    return Blame(exposed, tuple(suspects), switched(*suspects))
