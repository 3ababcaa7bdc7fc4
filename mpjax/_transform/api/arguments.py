"""Separates the arrays of a call from everything else, and carries NNX state across the separation."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Sequence, Set
from typing import Any

import jax
import numpy as np

from mpjax._base.paths import is_array, path_name
from mpjax._transform.ir.subsets import pick, put


def is_traced(leaf: Any) -> bool:
    """Whether a leaf becomes an input of the program. Scalars stay what they are, so that they can be sizes."""
    return is_array(leaf) and not isinstance(leaf, np.generic)


@dataclasses.dataclass(frozen=True)
class Template:
    """A pytree with holes where its arrays were."""

    structure: Any
    leaves: Sequence[Any]
    holes: Sequence[int]

    def fill(self, arrays: Sequence[Any]) -> Any:
        """The pytree, with `arrays` in the holes."""
        return jax.tree.unflatten(self.structure, put(self.leaves, self.holes, arrays))


def separate(tree: Any, select: Callable[[Any], bool] = is_traced) -> tuple[tuple[Any, ...], Template]:
    """The arrays of `tree`, and the rest of it."""
    leaves, structure = jax.tree.flatten(tree)
    holes = [i for i, leaf in enumerate(leaves) if select(leaf)]
    return pick(leaves, holes), Template(structure, put(leaves, holes, [None] * len(holes)), holes)


def unbind(fun: Callable[..., Any]) -> tuple[Callable[..., Any], Any]:
    """`(call, owner)` with `call(owner, ...) == fun(...)`, so that a model that is or owns `fun` is an argument."""
    if isinstance(fun, functools.partial):
        inner, owner = unbind(fun.func)

        def call(held: Any, /, *args: Any, **kwargs: Any) -> Any:
            return inner(held[0], *held[1], *args, **(held[2] | kwargs))

        return call, (owner, fun.args, fun.keywords)
    if inspect.ismethod(fun):
        return fun.__func__, fun.__self__
    return lambda owner, /, *args, **kwargs: owner(*args, **kwargs), fun


def is_nnx(node: Any) -> bool:
    """Whether `node` is a mutable NNX object. None can exist unless the user has imported `flax.nnx`."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, nnx.Pytree | nnx.Variable)


@dataclasses.dataclass(frozen=True)
class _Graph:
    """The structure of NNX objects after a call, and the paths of the variables that it left alone."""

    definition: Any
    unchanged: Set[Any]


def _across(nodes: Sequence[Any], fun: Callable[[Any], Any], outcome: Any = None) -> tuple[Any, Any, Any]:
    """Runs `fun` on copies of `nodes`, which then take on the copies' structure and state, or those in `outcome`."""
    nnx = sys.modules["flax.nnx"]
    with nnx.update_context("mpjax"):
        with nnx.split_context("mpjax") as context:
            parts = context.split(nodes)
        with nnx.merge_context("mpjax", True) as context:
            copies = context.merge(*parts)
        result = fun(copies)
        with nnx.split_context("mpjax") as context:
            parts = context.split(copies)
        with nnx.merge_context("mpjax", False) as context:
            context.merge(*(outcome or parts))
    return result, *parts


class Call:
    """A call as a pure function from arrays to arrays.

    Attributes:
        arrays: The arrays among the arguments, NNX variables included.
        paths: For each, its path within its own argument.
    """

    def __init__(self, fun: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._call, owner = unbind(fun)
        self._structure: Any
        self._definition: Any
        leaves, self._structure = jax.tree.flatten((owner, tuple(args), kwargs), is_leaf=is_nnx)
        self._mutable = [i for i, leaf in enumerate(leaves) if is_nnx(leaf)]
        self._nodes = list(pick(leaves, self._mutable))
        self._definition, state = sys.modules["flax.nnx"].split(self._nodes) if self._nodes else (None, None)
        others = put(leaves, self._mutable, [None] * len(self._nodes))
        self.arrays, self._template = separate((others, state))

        # The first keys of a path only say which argument it is.
        places = [path[2:] if path[0].idx else path[1:] for path, _ in _with_paths((owner, args, kwargs))]
        paths = [place for place, leaf in zip(places, others) if is_traced(leaf)]
        for (node, *rest), leaf in jax.tree.leaves_with_path(state):
            paths += [(*places[self._mutable[node.key]], *rest)] * is_traced(leaf)
        self.paths = [path_name(path) for path in paths]

    def __call__(self, *arrays: Any) -> tuple[Any, Any]:
        """The function's result, and what it changed in NNX objects."""
        leaves, state = self._template.fill(arrays)
        if not self._nodes:
            return self._invoke(leaves), None
        nnx = sys.modules["flax.nnx"]

        def run(nodes: Sequence[Any]) -> tuple[Any, Any]:
            before = {path: jax.tree.leaves(variable) for path, variable in nnx.to_flat_state(nnx.state(nodes))}
            result = self._invoke(put(leaves, self._mutable, nodes))
            after = {path: jax.tree.leaves(variable) for path, variable in nnx.to_flat_state(nnx.state(nodes))}
            return result, {path for path in after if list(map(id, after[path])) != list(map(id, before.get(path, ())))}

        (result, changed), definition, state = _across(nnx.merge(self._definition, state, copy=True), run)
        variables = dict(nnx.to_flat_state(state))
        return result, (
            _Graph(definition, variables.keys() - changed),
            nnx.from_flat_state({p: variables[p] for p in changed}),
        )

    def update(self, changes: Any) -> None:
        """Makes the function's changes, to variables and to attributes, in the caller's NNX objects."""
        if changes is None:
            return
        nnx, (graph, changed) = sys.modules["flax.nnx"], changes
        if graph.definition.with_no_outer_index() == self._definition:
            for index, state in changed.items():  # the others may belong to an outer trace, and cannot be written
                nnx.update(self._nodes[index], state)
        else:
            own = dict(nnx.to_flat_state(nnx.state(self._nodes)))
            variables = {path: own[path] for path in graph.unchanged} | dict(nnx.to_flat_state(changed))
            _across(self._nodes, lambda _: None, (graph.definition, nnx.from_flat_state(variables)))

    def positions(self, argument: int) -> Any:
        """A positional argument with the position in `arrays` for each array, and None for other leaves.

        An NNX module gives the state of its parameters.
        """
        blank = dataclasses.replace(self._template, leaves=[None] * len(self._template.leaves))
        leaves, state = blank.fill(range(len(self.arrays)))
        if self._nodes:
            nnx = sys.modules["flax.nnx"]
            nodes = nnx.merge(self._definition, state, copy=True)
            states = [node if isinstance(node, nnx.Variable) else nnx.state(node, nnx.Param) for node in nodes]
            leaves = put(leaves, self._mutable, states)
        owner, args, _ = self._structure.children()
        before = [owner, *args.children()[:argument]]
        structure, start = args.children()[argument], sum(part.num_leaves for part in before)
        return jax.tree.unflatten(structure, leaves[start : start + structure.num_leaves])

    def _invoke(self, leaves: Sequence[Any]) -> Any:
        owner, args, kwargs = jax.tree.unflatten(self._structure, leaves)
        return self._call(owner, *args, **kwargs)


def _with_paths(tree: Any) -> list[tuple[Any, Any]]:
    return jax.tree.leaves_with_path(tree, is_leaf=is_nnx)
