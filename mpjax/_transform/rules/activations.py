"""Recognises an activation function however it is spelled."""

from collections.abc import Callable

from mpjax._transform.ir.graph import Atom, Graph, Step, variables
from mpjax._transform.ir.primitives import is_elementwise, size
from mpjax._transform.rules.precision import frozen_by_scope

_MAX_STEPS = 24

# Their slopes are unbounded near a point.
_STEEP = {"cbrt", "log", "log1p", "log2", "rsqrt", "sqrt", "tan"}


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
    inner = [*arrays, *(var for step in steps for var in step.outvars if var is not last.outvars[0])]
    if any(var in graph.returned or not steps.keys() >= set(graph.consumers(var)) for var in inner):
        return None
    return Graph([*arrays, *scalars], list(steps), last.outvars[:1], {})


def has_steep_slope(activation: Graph) -> bool:
    """Whether the derivative of `activation` may pass float16's range where its value does not."""
    return any(step.primitive.name in _STEEP for step in activation.steps)
