"""NNX objects as a flat dict of values, which is what the training core works on."""

from typing import Any

import jax
from flax import nnx

# The model's own variables go by their bare paths, which is what keep= patterns are written against.
_PREFIXES = ((), ("<optimizer>",), ("<argument>",))


class Graph:
    """A traced `(model, optimizer, other NNX arguments)`.

    Attributes:
        leaves: Each variable, or bare array, by name, in the order of `nnx.flatten`.
        values: What each holds.
    """

    def __init__(self, definition: Any, values: list[Any]) -> None:
        self._definition = definition
        self._paths: dict[str, tuple[Any, ...]] = {}
        self.leaves = self.read(nnx.unflatten(definition, values))
        self.values = {name: value_of(leaf) for name, leaf in self.leaves.items()}

    def build(self, values: dict[str, Any]) -> Any:
        """Fresh objects, which hold `values` in place of the graph's own."""
        return nnx.unflatten(self._definition, list((self.values | values).values()))

    def read(self, nodes: Any) -> dict[str, Any]:
        """The variables of `nodes` by name."""
        flat = [(_name(path), path, leaf) for path, leaf in nnx.flatten(nodes)[1]]
        self._paths.update((name, path) for name, path, _ in flat)
        return {name: leaf for name, _, leaf in flat}

    def wrap(self, values: dict[str, Any]) -> dict[str, Any]:
        """Puts values into variables like the graph's own."""
        return {name: _refill(self.leaves[name], x) for name, x in values.items()}

    def state(self, leaves: dict[str, Any]) -> Any:
        """Nests named leaves into an `nnx.State`."""
        return nnx.from_flat_state([(self._paths[name], leaf) for name, leaf in leaves.items()])

    def names(self, index: int, state: Any) -> list[str]:
        """The names of the leaves in `state`, a state of the object at `index`."""
        return [_name((index, *path)) for path, _ in nnx.to_flat_state(state)]

    def names_within(self, kind: type) -> set[str]:
        """The names of the leaves that objects of type `kind` hold directly."""
        holders = {path for path, node in nnx.iter_graph(self.build({})) if isinstance(node, kind)}
        return {name for name in self.leaves if self._paths[name][:-1] in holders}


def value_of(leaf: Any) -> Any:
    """What a variable holds; a bare array is its own value."""
    return leaf.get_raw_value() if isinstance(leaf, nnx.Variable) else leaf


def _refill(leaf: Any, value: Any) -> Any:
    return jax.tree.unflatten(jax.tree.structure(leaf), jax.tree.leaves(value))


def _name(path: tuple[Any, ...]) -> str:
    return "/".join(map(str, (*_PREFIXES[path[0]], *path[1:])))
