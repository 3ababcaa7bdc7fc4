"""How values enter and leave the programs nested in an equation."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Var

from mpjax._base.internals import scan_counts
from mpjax._transform.ir.flatten import flatten
from mpjax._transform.ir.graph import Atom, Graph, Step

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


def with_bodies(eqn: Any, closed: Sequence[Any]) -> Any:
    """The equation with programs of the same signatures in the place of its own. None leaves one as it is."""
    own = bodies(eqn)
    jaxprs = [new or body.jaxpr for body, new in zip(own, closed, strict=True)]
    changes = {"branches": tuple(jaxprs)} if "branches" in eqn.params else dict(zip((b.param for b in own), jaxprs))
    return eqn.replace(params=eqn.params | changes)


def is_spent(step: Step) -> bool:
    """Whether `step` is a checkpoint that has done its work, and compiles to its body alone."""
    return step.primitive.name == "remat2" and step.params["differentiated"] and step.params["prevent_cse"] is False


def inlined(graph: Graph, is_wanted: Callable[[Step], bool]) -> Graph:
    """`graph` with the body of each wanted call in that call's place, at any depth."""
    if not any(map(is_wanted, graph.steps)):
        return graph
    steps, constants = [], {}

    def copy(body: Graph, operands: Sequence[Atom], scope: Any) -> list[Atom]:
        names = {var: var for var in body.constants} | dict(zip(body.inputs, operands, strict=True))
        constants.update(body.constants)

        def renamed(atoms: Sequence[Atom]) -> list[Atom]:
            return [names[atom] if isinstance(atom, Var) else atom for atom in atoms]

        for step in body.steps:
            source = step.source_info
            source = source if scope is None else source.replace(name_stack=scope + source.name_stack)
            if is_wanted(step):
                results = copy(bodies(step)[0].graph, renamed(step.invars), source.name_stack)
            else:
                results = [Var(var.aval) for var in step.outvars]
                steps.append(step.replace(invars=renamed(step.invars), outvars=results, source_info=source))
            names.update(zip(step.outvars, results, strict=True))
        return renamed(body.outputs)

    outputs = copy(graph, graph.inputs, None)
    return Graph(graph.inputs, steps, outputs, constants).pruned()


def carried(eqn: Any) -> range:
    """The positions of a loop's carried operands. The equation's first results feed back into them."""
    if eqn.primitive.name == "scan":
        constants, carries = scan_counts(eqn)
        return range(constants, constants + carries)
    if eqn.primitive.name == "while":
        return range(len(eqn.invars) - len(eqn.outvars), len(eqn.invars))
    return range(0)
