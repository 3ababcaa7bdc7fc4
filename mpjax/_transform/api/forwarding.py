"""Finds the results of a program that are its inputs, handed back unchanged."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import Var

from mpjax._transform.ir import nested

# The position of an input and the order that its axes are now in; None for a value that was computed.
Source = tuple[int, tuple[int, ...]] | None


def forwarded(jaxpr: Any) -> list[int | None]:
    """For each result, the position of the input that it equals, through any calls, loops and branches."""
    return [found[0] if found and list(found[1]) == sorted(found[1]) else None for found in _sources(jaxpr)]


def _sources(jaxpr: Any) -> list[Source]:
    known: dict[Var, Source] = {
        var: (i, tuple(range(len(getattr(var.aval, "shape", ()))))) for i, var in enumerate(jaxpr.invars)
    }

    def read(atoms: Sequence[Any]) -> list[Source]:
        return [known.get(atom) if isinstance(atom, Var) else None for atom in atoms]

    for eqn in jaxpr.eqns:
        operands = read(eqn.invars)
        if eqn.primitive.name == "transpose":
            known[eqn.outvars[0]] = _permuted(operands[0], eqn.params["permutation"])
        elif eqn.primitive.name in ("sharding_constraint", "stop_gradient"):
            known[eqn.outvars[0]] = operands[0]
        elif any(operands):
            known.update(zip(eqn.outvars, _through(eqn, operands)))
    return read(jaxpr.outvars)


def _through(eqn: Any, operands: Sequence[Source]) -> list[Source]:
    """The sources of the results of an equation that holds programs."""
    carried, results = nested.carried(eqn), list[Source]()
    bodies = [(body, forwarded(body.jaxpr)) for body in nested.bodies(eqn) if not body.is_test]
    for i, result in enumerate(eqn.outvars):
        found = {None if (j := inner[i]) is None else body.operands[j] for body, inner in bodies}
        position = found.pop() if len(found) == 1 else None
        if position is None or eqn.invars[position].aval.shape != result.aval.shape:
            results.append(None)
        elif i < len(carried):
            results.append(operands[position] if position == carried[i] else None)
        else:  # a scan stacks the slices of what it scans over into the same array
            results.append(operands[position] if position >= carried.stop else None)
    return results


def _permuted(source: Source, permutation: Sequence[int]) -> Source:
    return source and (source[0], tuple(source[1][axis] for axis in permutation))
