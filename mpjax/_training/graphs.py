"""NNX objects as a flat dict of values, which is what the training core works on."""

from typing import Any

import jax
from flax import nnx

# The model's own variables go by their bare paths, which is what keep= patterns are written against.
_PREFIXES = ((), ("<optimizer>",), ("<argument>",))


class Graph:
    """A traced `(model, optimizer, other NNX arguments)`.

    Attributes:
        leaves: Each variable, or bare array, by name.
        values: What each holds.
    """

    def __init__(self, definition: Any, state: Any) -> None:
        self._definition = definition
        self._paths: dict[str, tuple[Any, ...]] = {}
        self.leaves = self._named(state)
        self.values = {name: value_of(leaf) for name, leaf in self.leaves.items()}

    def build(self, values: dict[str, Any]) -> Any:
        """Fresh objects, which hold `values` in place of the graph's own."""
        return nnx.merge(self._definition, self.state(self.wrap(self.values | values)), copy=True)

    def read(self, nodes: Any, *filters: Any) -> dict[str, Any]:
        """The variables of `nodes` by name."""
        return self._named(nnx.state(nodes, *filters))

    def wrap(self, values: dict[str, Any]) -> dict[str, Any]:
        """Puts values into variables like the graph's own."""
        return {name: _refill(self.leaves[name], x) for name, x in values.items()}

    def state(self, leaves: dict[str, Any]) -> Any:
        """Nests named leaves into an `nnx.State`."""
        return nnx.from_flat_state([(self._paths[name], leaf) for name, leaf in leaves.items()])

    def names(self, index: int, state: Any) -> list[str]:
        """The names of the leaves in `state`, a state of the object at `index`."""
        return [_name((index, *path)) for path, _ in nnx.to_flat_state(state)]

    def _named(self, state: Any) -> dict[str, Any]:
        flat = [(_name(path), path, leaf) for path, leaf in nnx.to_flat_state(state)]
        self._paths.update((name, path) for name, path, _ in flat)
        return {name: leaf for name, _, leaf in flat}


def value_of(leaf: Any) -> Any:
    """What a variable holds; a bare array is its own value."""
    return leaf.get_raw_value() if isinstance(leaf, nnx.Variable) else leaf


def _refill(leaf: Any, value: Any) -> Any:
    return jax.tree.unflatten(jax.tree.structure(leaf), jax.tree.leaves(value))


def _name(path: tuple[Any, ...]) -> str:
    return "/".join(map(str, (*_PREFIXES[path[0]], *path[1:])))
