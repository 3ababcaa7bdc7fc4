"""Finds the scalar that is a weighted sum of per-token losses, whose weights are known before the losses are."""

from collections.abc import Sequence, Set
from typing import Any

import jax
from jax.extend.core import Var

from mpjax._base.dtypes import F32
from mpjax._transform.ir.axes import only_moves_axes
from mpjax._transform.ir.formula import portable
from mpjax._transform.ir.graph import Atom, Graph, Step, as_written, evaluate, variables
from mpjax._transform.ir.primitives import LAYOUT, MOVES

# The name on the results beside the loss. Only a caller who differentiates again needs their derivatives.
AUXILIARY = "mpjax.auxiliary"


def find_weighted_sum(graph: Graph, terms: Sequence[Atom], smooth: Set[Var], tainted: Set[Var]) -> Graph | None:
    """The graph from `terms`, and values outside `tainted`, to the last scalar that is affine in the `smooth` ones."""
    affine, steps = {var for var in terms if var in smooth}, []
    for step in graph.steps:
        operands = [isinstance(atom, Var) and atom in tainted for atom in step.invars]
        follows = any(operands) and all(var in affine for var in variables(step.invars) if var in tainted)
        if follows and len(step.outvars) == 1 and step.outvars[0] not in terms and _is_affine(step, operands):
            affine.add(step.outvars[0])
            steps.append(step)
    differentiable = {var for var in graph.returned if not is_auxiliary(graph.producer(var))}
    differentiable = set(graph.upstream(differentiable, lambda var: not graph.producer(var, "stop_gradient")))
    totals = [
        step.outvars[0] for step in steps if step.outvars[0].aval.shape == () and step.outvars[0] in differentiable
    ]
    totals = totals or [var for var in terms if var in affine and var in differentiable and var.aval.shape == ()]
    if not totals:
        return None
    steps = list(Graph((), steps, totals[-1:], {}).pruned().steps)
    others = dict.fromkeys(var for step in steps for var in variables(step.invars) if var not in tainted)
    return Graph([*terms, *others], steps, totals[-1:], {})


def run_tail(tail: Graph, args: Sequence[Any]) -> list[Any]:
    """Runs that graph inside a kernel, where mesh axes are automatic even if the program's are explicit."""
    mesh = jax.sharding.get_abstract_mesh()

    def run(step: Step, operands: Sequence[Any]) -> Sequence[Any]:
        with jax.sharding.use_abstract_mesh(mesh):
            return as_written(step.replace(params=dict(portable(step.params))), operands)

    return evaluate(tail, args, run)


def is_auxiliary(step: Step | None) -> bool:
    """Whether `step` marks a result beside the loss."""
    return step is not None and step.primitive.name == "name" and step.params["name"] == AUXILIARY


def _is_affine(step: Step, operands: Sequence[bool]) -> bool:
    name = step.primitive.name
    if name in ("mul", "dot_general"):
        return sum(operands) == 1
    if name == "convert_element_type":
        return step.outvars[0].aval.dtype in (step.invars[0].aval.dtype, F32)
    if name == "div":
        return not operands[1]
    if name in ("reshard", "sharding_constraint"):  # they name mesh axes
        return False
    return name in (
        "add",
        "sub",
        "neg",
        "select_n",
        "reduce_sum",
        *LAYOUT,
        *MOVES,
    ) or only_moves_axes(step)
