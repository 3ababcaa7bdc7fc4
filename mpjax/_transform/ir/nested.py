"""How values enter and leave the programs nested in an equation."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from mpjax._base.internals import scan_counts
from mpjax._transform.ir.flatten import flatten
from mpjax._transform.ir.graph import Graph, Step

_graphs: weakref.WeakKeyDictionary[Any, Graph] = weakref.WeakKeyDictionary()

# A step in a nested program: the steps that hold it, outermost first, and then the step itself.
Path = tuple[Step, ...]

# Primitives that call one program on all their operands, with the parameter that holds it.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "scan": "jaxpr",
    "shard_map": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


class Body(NamedTuple):
    """One nested program.

    Attributes:
        param: The equation's parameter that holds it.
        jaxpr: The program.
        operands: For each of its inputs, the position of the equation's operand that feeds it.
        is_test: Whether it is a loop's condition. The outputs of any other body are the equation's results.
    """

    param: str
    jaxpr: Any
    operands: Sequence[int]
    is_test: bool = False

    @property
    def graph(self) -> Graph:
        """The flat program, which all uses of the jaxpr share."""
        return graph_of(self.jaxpr)


def graph_of(jaxpr: Any) -> Graph:
    """The flat form of a nested jaxpr, made once."""
    if jaxpr not in _graphs:
        _graphs[jaxpr] = flatten(jaxpr, hoist_constants=False)
    return _graphs[jaxpr]


def bodies(eqn: Any) -> list[Body]:
    """The programs that the transform enters: none, for a primitive that it does not know."""
    name, everything = eqn.primitive.name, range(len(eqn.invars))
    if name in _CALLS:
        return [Body(_CALLS[name], eqn.params[_CALLS[name]], everything)]
    if name == "cond":
        return [Body("branches", branch, everything[1:]) for branch in eqn.params["branches"]]
    if name == "while":
        test, body = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
        return [
            Body("cond_jaxpr", eqn.params["cond_jaxpr"], [*everything[:test], *everything[test + body :]], True),
            Body("body_jaxpr", eqn.params["body_jaxpr"], everything[test:]),
        ]
    return []


def callee(eqn: Any) -> Graph | None:
    """The program of a plain call, which runs once on the equation's operands and has no derivative of its own."""
    return bodies(eqn)[0].graph if eqn.primitive.name in ("closed_call", "jit", "remat2") else None


def carried(eqn: Any) -> range:
    """The positions of a loop's carried operands. The equation's first results feed back into them."""
    if eqn.primitive.name == "scan":
        constants, carries = scan_counts(eqn)
        return range(constants, constants + carries)
    if eqn.primitive.name == "while":
        return range(len(eqn.invars) - len(eqn.outvars), len(eqn.invars))
    return range(0)
