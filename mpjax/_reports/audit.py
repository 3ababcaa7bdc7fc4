"""`audit`: how far a policy moves the numbers, where it fails, and what mends it."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mpjax._base.dtypes import F16
from mpjax._base.paths import is_floating
from mpjax._base.policy import Policy, as_policy
from mpjax._reports import ranges
from mpjax._reports.blame import Blame, blame
from mpjax._reports.findings import Audit, Fault, Layer
from mpjax._reports.mend import Mender
from mpjax._reports.outline import Entry, Outline
from mpjax._reports.spectrum import F16_MAX
from mpjax._reports.subject import Argnums, Subject
from mpjax._reports.trials import FLOAT32, Bench, Trial
from mpjax._reports.watch import FINITE, INF, NAN, Origin, Spectra, level
from mpjax._transform.api.gradients import as_scale
from mpjax._transform.api.wrapping import check_callable
from mpjax._transform.ir.graph import Rewrite
from mpjax._transform.rules.plan import Plan
from mpjax._transform.rules.precision import Reason, frozen_by_scope

_VALUES = {INF: "inf", NAN: "NaN"}


def audit(
    fun: Callable[..., Any],
    policy: Policy | str = "bf16",
    *,
    argnums: Argnums = None,
    has_aux: bool | None = None,
    tolerance: float | None = None,
) -> Callable[..., Audit]:
    """Runs a function in float32 and under a policy, compares the two, and looks for a cure if they part.

    A function that returns a scalar loss is differentiated, as by `value_and_grad`; any other only runs forward. No
    argument changes. The function is compiled a few times, and once more for each cure that is tried. Both
    versions are also timed on the device.

    Args:
        fun: A loss, or any other function or module.
        policy: A `Policy`, or its name.
        argnums: The arguments to differentiate. By default, the weights of the module that is or owns `fun`, or else
            the first argument.
        has_aux: Whether `fun` returns `(loss, aux)`. By default, a pair that starts with a scalar is taken for that.
        tolerance: The largest relative error of the output, and of the whole gradient, that counts as sound. The
            default is 0.05 under `"f16"`, 0.1 under `"bf16"` and 0.3 under `"fp8"`.

    Returns:
        A function of the same arguments and of `loss_scale=`, a `LossScale` or a number, that gives an `Audit`.

    Example:
        >>> import jax.numpy as jnp, mpjax
        >>> loss = lambda p, x: jnp.sqrt(x @ p["wide"]).sum()
        >>> args = {"wide": jnp.full((8, 8), 1e5)}, jnp.ones((4, 8))
        >>> report = mpjax.audit(loss, "f16")(*args)
        >>> report.ok, report.fault.layer, report.suggestion.policy
        (False, 'wide', Policy('f16', keep=('wide',)))
        >>> mpjax.audit(loss, report.suggestion.policy)(*args, loss_scale=report.suggestion.loss_scale).ok
        True
    """
    check_callable("audit", fun)
    settled = as_policy(policy)
    if tolerance is not None and not (isinstance(tolerance, numbers.Real) and 0 < tolerance < math.inf):
        raise ValueError(
            f"audit: tolerance must be a positive relative error, such as 0.05, but got {tolerance!r:.80}."
        )
    allowed = float(tolerance or (0.3 if settled.fp8 else 0.05 if settled.half == F16 else 0.1))

    def audited(*args: Any, loss_scale: Any = None, **kwargs: Any) -> Audit:
        subject = Subject("audit", fun, settled, args, kwargs, argnums, has_aux)
        _check_concrete(subject)
        given = None if loss_scale is None else float(as_scale(loss_scale))
        _check_not_cast(subject.plan(settled).plan)  # a mistaken keep= also fails here, before anything is compiled
        bench = Bench(subject)
        trial = bench.trial(settled, given or 1.0)
        products = bench.layers(settled)
        layers = tuple(_layer(*product, trial.scale) for product in products)
        fault = _fault_in_float32(bench) or _fault_under_policy(bench, trial)
        hopeless = bool(fault and fault.in_float32)
        underflows = [x for x in layers if max(x.values_lost, x.gradient_lost) > ranges.UNDERFLOW and not hopeless]
        ok = not fault and not underflows and trial.error <= allowed
        cost, cost_f32 = (None, None) if hopeless else bench.costs(settled, trial.scale)
        is_explained = trial.error <= allowed or any(layer.overflows for layer in layers)
        blamed = Blame() if hopeless else blame(bench, trial, suspect_rewrites=not is_explained)
        ok = ok and not blamed.rules
        limits = None if hopeless else ranges.scale_limits(products)
        return Audit(
            function=subject.name,
            policy=settled,
            loss_scale=trial.scale,
            tolerance=allowed,
            ok=ok,
            output_error=trial.output_error,
            gradient_error=trial.gradient_error,
            outputs=trial.outputs,
            gradients=trial.gradients,
            fault=fault,
            underflows=tuple(underflows),
            layers=layers,
            scale_window=limits if limits and limits[0] <= limits[1] else None,
            suggestions=() if ok or hopeless else Mender(bench, allowed).suggestions(settled, given, blamed.policy),
            blamed=blamed.rules,
            exposed=blamed.exposed,
            device=jax.devices()[0].device_kind,
            cost=cost,
            cost_f32=cost_f32,
        )

    return audited


def _check_concrete(subject: Subject) -> None:
    for path, array in zip(subject.call.paths, subject.call.arrays):
        if isinstance(array, jax.core.Tracer | jax.ShapeDtypeStruct):
            raise TypeError(
                f"audit needs real values, but {path or 'an argument'} is a {type(array).__name__}. Call it outside "
                "jit on a real batch, or use mpjax.explain, which needs only shapes."
            )


def _check_not_cast(plan: Plan) -> None:
    if not plan.rounds and any(frozen_by_scope(step) is Reason.INNER_AUTOCAST for step in plan.graph.steps):
        raise ValueError(
            "audit: the function is under autocast already, so there is no float32 run to compare with. Pass the "
            "float32 function and the policy."
        )


def _layer(entry: Entry, spectra: Spectra, scale: float) -> Layer:
    first, second, result = (spectrum.range() for spectrum in spectra.values)
    return Layer(
        layer=entry.product.layer,
        source=entry.product.source,
        dtype=entry.product.dtype,
        operands=(first, second),
        result=result,
        gradient=spectra.cotangents[2].range(),
        values_lost=ranges.lost(entry, spectra, False),
        gradient_lost=ranges.lost(entry, spectra, True, scale),
        values_peak=ranges.peak(entry, spectra, False),
        gradient_peak=ranges.peak(entry, spectra, True) * scale,
    )


def _fault_in_float32(bench: Bench) -> Fault | None:
    # Among the outputs of a model, -inf is how masked logits look.
    forward = any(level(np.maximum(x, 0) if x.ndim else x) for _, x in bench.exact.main)
    if not forward and not any(level(x) for _, x in bench.exact.gradients):
        return None
    levels = [level(np.asarray(x)) if is_floating(x) else FINITE for x in bench.subject.call.arrays]
    worst = max(levels, default=FINITE)
    found = None if worst == NAN else bench.origin(FLOAT32, 1.0, [not forward], everywhere=True)
    # An inf among the arguments may be a mask, so it is blamed only if no operation makes one of its own.
    if worst and not (found and found[0].before == FINITE):
        return Fault("argument", bench.subject.label(levels.index(worst)), None, _VALUES[worst], in_float32=True)
    fault = _fault(*found) if found else Fault("a constant or a sum of gradients", "", None, "NaN", not forward)
    return dataclasses.replace(fault, in_float32=True)


def _fault_under_policy(bench: Bench, trial: Trial) -> Fault | None:
    policy, scale = trial.policy, trial.scale
    if found := bench.overflow(policy, scale):
        origin, outline = found
        guilty = [entry.product for entry in _products_at(origin, outline)]
        peaks = [ranges.peak(e, s, origin.backward) for e, s in bench.layers(policy) if e.product in guilty]
        needed = max(peaks, default=0.0) * (scale if origin.backward else 1)
        return dataclasses.replace(_fault(*found), magnitude=needed if needed > F16_MAX else None)
    if math.isinf(trial.error):
        found = bench.origin(policy, scale, [not math.isinf(trial.output_error)], everywhere=True)
    return _fault(*found) if found else None


def _products_at(origin: Origin, outline: Outline) -> list[Entry]:
    """The products that a step computes; for a cast that the transform put in, those that read it."""
    node = origin.node
    readers = node.plan.graph.consumers(node.step.outvars[0]) if isinstance(node.step, Rewrite) else ()
    return outline.within(node) or [entry for entry in outline.entries.values() if entry.node.step in readers]


def _fault(origin: Origin, outline: Outline) -> Fault:
    node, entries = origin.node, _products_at(origin, outline)
    product = entries[0].product if entries else None
    if product and (entries[0].node is node or isinstance(node.step, Rewrite)):
        operation, layer, source = product.kernel or product.operation, product.layer, product.source
    else:
        operation = getattr(node.step, "rule", node.step.primitive.name) or "rounding"
        layer, source = product.layer if product else node.scope, node.source()
    around = {holder.step.primitive.name for holder in node.chain[1:]}
    iteration = None
    if around & {"scan", "while"} and not around & {"cond", "shard_map"}:  # where runs and iterations are one
        iteration = node.runs - 1 - origin.run if origin.backward else origin.run
    return Fault(operation, layer, source, _VALUES[origin.after], origin.backward, iteration)
