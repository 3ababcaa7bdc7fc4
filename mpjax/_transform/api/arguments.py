"""Separates the arrays of a call from everything else, and carries mutable state across the separation."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from mpjax._base.paths import is_array, path_name
from mpjax._transform.api import haiku_state, keras_state, nnx_state
from mpjax._transform.api.nnx_state import is_nnx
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


class Call:
    """A call as a pure function from arrays to arrays.

    Attributes:
        arrays: The arrays among the arguments, the variables of NNX objects and Keras layers included.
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
        self._layers = list(filter(keras_state.is_layer, others))
        self._variables = list({id(v): v for leaf in others for v in keras_state.variables_of(leaf)}.values())
        self.arrays, self._template = separate((others, state, [variable.value for variable in self._variables]))

        # The first keys of a path only say which argument it is.
        places = [path[2:] if path[0].idx else path[1:] for path, _ in _with_paths((owner, args, kwargs))]
        paths = [place for place, leaf in zip(places, others) if is_traced(leaf)]
        for (node, *rest), leaf in jax.tree.leaves_with_path(state):
            paths += [(*places[self._mutable[node.key]], *rest)] * is_traced(leaf)
        self.paths = [path_name(path) for path in paths] + [variable.path for variable in self._variables]

    @property
    def constants(self) -> list[Any]:
        """The function, and the leaves of its arguments that are not arrays."""
        return [self._call, *self._template.leaves]

    def __call__(self, *arrays: Any) -> tuple[Any, Any]:
        """The function's result, and what it changed in the state of NNX, Keras and Haiku."""
        leaves, state, values = self._template.fill(arrays)

        def run(nodes: Sequence[Any]) -> Any:
            owner, args, kwargs = jax.tree.unflatten(self._structure, put(leaves, self._mutable, nodes))
            call = functools.partial(self._call, owner, *args, **kwargs)
            return haiku_state.watched(lambda: keras_state.watched(call, self._variables, values))

        if self._nodes:
            nnx = sys.modules["flax.nnx"]
            output, structure, changed = nnx_state.watched(lambda: nnx.merge(self._definition, state, copy=True), run)
            in_nnx = structure, nnx.from_flat_state(changed)
        else:
            output, in_nnx = run(()), None
        (result, in_keras), in_haiku = output
        return result, (in_nnx, in_keras, in_haiku)

    def update(self, changes: Any, *, training: bool = False) -> None:
        """Makes the function's changes, to variables and to attributes, in the caller's objects.

        Args:
            changes: The second result of the call.
            training: Whether an update follows, which may be skipped. Then NNX parameters stay in the dtype that they
                are stored in, and batch statistics take no inf or NaN, since no later batch would cure that.
        """
        in_nnx, in_keras, in_haiku = changes
        keras_state.update(in_keras, self._layers)
        haiku_state.update(in_haiku)
        if in_nnx is None:
            return
        nnx, (structure, state) = sys.modules["flax.nnx"], in_nnx
        changed = dict(nnx.to_flat_state(state))
        for path, old in nnx.to_flat_state(nnx.state(self._nodes)) if training and changed else ():
            if path in changed and isinstance(old, nnx.Param | nnx.BatchStat):
                nnx_state.keep_trainable(changed[path], old)
        if structure.differs_from(self._definition):
            nnx_state.restructure(self._nodes, structure, changed)
        else:
            for index, written in state.items():  # the others may belong to an outer trace, and cannot be written
                nnx.update(self._nodes[index], written)

    def positions(self, argument: int, variables: Any = None) -> Any:
        """A positional argument with the position in `arrays` for each array, and None for other leaves.

        An NNX module gives the state of the `variables` that pass this filter, by default its parameters. A Keras
        layer gives the list of its trainable variables.
        """
        blank = dataclasses.replace(self._template, leaves=[None] * len(self._template.leaves))
        leaves, state, values = blank.fill(range(len(self.arrays)))
        if self._nodes:
            nnx = sys.modules["flax.nnx"]
            nodes, wanted = nnx.merge(self._definition, state, copy=True), nnx.Param if variables is None else variables
            states = [node if isinstance(node, nnx.Variable) else nnx.state(node, wanted) for node in nodes]
            leaves = put(leaves, self._mutable, states)
        if self._variables:
            position = dict(zip(map(id, self._variables), values))
            for i, leaf in enumerate(self._template.fill(self.arrays)[0]):
                if keras_state.is_layer(leaf):
                    leaves[i] = [position[id(variable)] for variable in leaf.trainable_variables]
                elif id(leaf) in position:
                    leaves[i] = position[id(leaf)]
        owner, args, _ = self._structure.children()
        before = [owner, *args.children()[:argument]]
        structure, start = args.children()[argument], sum(part.num_leaves for part in before)
        return jax.tree.unflatten(structure, leaves[start : start + structure.num_leaves])


def _with_paths(tree: Any) -> list[tuple[Any, Any]]:
    return jax.tree.leaves_with_path(tree, is_leaf=is_nnx)
