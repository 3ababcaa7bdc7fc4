"""Tells the user when a policy does not do what it says to a program."""

import contextlib
import inspect
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from mpjax._base.paths import path_name
from mpjax._transform.api import keras_state
from mpjax._transform.api.arguments import Call, unbind
from mpjax._transform.ir import nested
from mpjax._transform.ir.flatten import flatten
from mpjax._transform.ir.graph import Atom, Graph
from mpjax._transform.pipeline import Plan


def check_keep(plan: Plan, jaxpr: Any, paths: Sequence[str], fun: Any) -> None:
    """Raises for a `keep` pattern that names neither a product, nor a part of the model that this call leaves out.

    Args:
        plan: The plan.
        jaxpr: The function as it was traced.
        paths: The name of each of its inputs.
        fun: The function, whose closure may hold the model.
    """
    if not plan.site.policy.keep:
        return
    decisions = list(plan.all_decisions())
    for pattern in plan.site.policy.keep:
        if any(pattern in d.kept_by for d in decisions):
            continue
        traced = flatten(jaxpr)
        if any(re.search(pattern, path) and not _is_read(traced, var) for path, var in zip(paths, traced.inputs)):
            continue
        read = {id(value) for var, value in traced.constants.items() if _is_read(traced, var)}
        held = {id(array) for path, array in _closed_over(fun, {}) if re.search(pattern, path)}
        if held and held.isdisjoint(read):
            continue
        names = list(dict.fromkeys(name for d in decisions for name in (*d.paths, d.scope) if name))
        near = [name for name in names if re.search(pattern.strip(), name, re.IGNORECASE)] or names
        raise ValueError(
            f"Policy: keep={pattern!r} matches no matmul or convolution of this function, and no weight that it leaves "
            "unused. Patterns are searched in each product's name scope and in the path of its parameter, here: "
            f"{', '.join(near[:8]) or 'none'}{', ...' * (len(near) > 8)}. Correct or remove it; mpjax.explain lists "
            "every name. To run a part of a model, pass all its weights. Other operations, such as norms, already "
            "run in float32."
        )


def _is_read(graph: Graph, var: Atom) -> bool:
    """Whether anything is computed from `var`. A loop or a `jax.checkpoint` may take it and only pass it on."""
    return any(
        not nested.bodies(step)
        or any(
            step.invars[i] is var and _is_read(body.graph, inner)
            for body in nested.bodies(step)
            for i, inner in zip(body.operands, body.graph.inputs)
        )
        for step in graph.consumers(var)
    )


def _closed_over(tree: Any, seen: dict[int, Any]) -> Iterator[tuple[str, jax.Array]]:
    """The arrays in `tree`, and in the closures and globals of the functions in it, each with its path."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if isinstance(leaf, jax.Array):
            yield path_name(path), leaf
        elif id(leaf) not in seen:
            seen[id(leaf)] = leaf
            yield from ((variable.path, variable.value) for variable in keras_state.variables_of(leaf))
            for value in _held_by(leaf):
                yield from _closed_over(value, seen)


def _held_by(fun: Any) -> list[Any]:
    if isinstance(fun, Call):
        return fun.constants
    if inspect.isfunction(fun):
        with contextlib.suppress(ValueError):  # a variable of the closure that is not set yet
            found = inspect.getclosurevars(fun)
            data = (value for value in found.globals.values() if not inspect.isfunction(value))
            return [*found.nonlocals.values(), *data]
    elif callable(fun) and (owner := unbind(fun)[1]) is not fun:
        return [owner]
    return [fun.call] if isinstance(getattr(fun, "__dict__", {}).get("call"), Call) else []
