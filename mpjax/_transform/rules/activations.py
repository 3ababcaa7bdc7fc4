"""Recognises an activation function however it is spelled."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mpjax._transform.analysis.constants import value_of
from mpjax._transform.analysis.facts import Facts
from mpjax._transform.ir.graph import Atom, Graph, Step, variables
from mpjax._transform.ir.primitives import is_elementwise, size
from mpjax._transform.rules.precision import frozen_by_scope

_MAX_STEPS = 24

# All are analytic, so a formula of them that agrees with GELU at these points has no kink to hide elsewhere.
_ANALYTIC: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "div": np.divide,
    "integer_pow": np.power,
    "mul": np.multiply,
    "pow": np.power,
    "square": np.square,
    "tanh": np.tanh,
}
_POINTS = np.concatenate([np.linspace(-6, 6, 97), [-1e4, -100, 100, 1e4]])
_GELU = _POINTS / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (_POINTS + 0.044715 * _POINTS**3)))


def find_activation(graph: Graph, last: Step, is_input: Callable[[Atom], bool]) -> Graph | None:
    """The elementwise steps that end in `last`, if they read only one such input and scalars, and feed nothing else.

    The result's first input is that one, and the others are the scalars.
    """
    arrays, scalars, steps = dict[Atom, None](), dict[Atom, None](), dict[Step, None]()

    def visit(step: Step | None, depth: int) -> bool:
        if step in steps:
            return True
        if step is None or depth > _MAX_STEPS or step.effects or frozen_by_scope(step):
            return False
        if not is_elementwise(step) and step.primitive.name != "copy":
            return False
        for var in variables(step.invars):
            if size(var) == 1 or is_input(var):
                (scalars if size(var) == 1 else arrays)[var] = None
            elif not visit(graph.producer(var), depth + 1):
                return False
        steps[step] = None
        return True

    if not visit(last, 0) or len(arrays) != 1:
        return None
    inner = [*arrays, *(var for step in steps if step is not last for var in step.outvars)]
    if any(var in graph.returned or not steps.keys() >= set(graph.consumers(var)) for var in inner):
        return None
    return Graph([*arrays, *scalars], list(steps), last.outvars, {})


def is_tanh_gelu(activation: Graph, facts: Facts) -> bool:
    """Whether `activation` is the tanh form of GELU, found by evaluating it."""
    values: dict[Atom, Any] = {activation.inputs[0]: _POINTS}

    def read(atom: Atom) -> Any:
        if size(atom) > 1:
            return values[atom]
        value = value_of(facts.of(atom).constant)
        return np.nan if value is None else float(value.item())

    if not all(step.primitive.name in _ANALYTIC for step in activation.steps):
        return False
    with np.errstate(all="ignore"):
        for step in activation.steps:
            exponent = [step.params["y"]] if "y" in step.params else []
            values[step.outvars[0]] = _ANALYTIC[step.primitive.name](*map(read, step.invars), *exponent)
        return bool(np.allclose(values[activation.outputs[0]], _GELU, rtol=1e-6, atol=1e-6))
