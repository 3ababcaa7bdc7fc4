"""NNX objects as a flat dict of values, which is what the training core works on."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from mpjax._training.axes import Axes
from mpjax._training.inputs import fold
from mpjax._transform.api.nnx_state import Structure, restructure, watched

# The model's own variables go by their bare paths, which is what keep= patterns are written against.
_PREFIXES = ((), ("<optimizer>",), ("<argument>",))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Outcome:
    """What a step did to NNX objects, in a form that leaves `jit`.

    Attributes:
        values: For each variable in the order of `nnx.flatten`, its new value or None.
        attributes: The state of bare arrays that changed, and of variables that are new or have a new shape.
        structure: The objects' structure, if that changed.
    """

    values: list[Any]
    attributes: Any
    structure: Structure | None = dataclasses.field(metadata={"static": True})


class Objects:
    """The caller's `(model, optimizer, other NNX arguments)`.

    Attributes:
        definition: Their structure. It crosses `jit` as a pytree without leaves, since a static argument would have to
            be hashable, and a module may hold a list or a configuration.
        values: What each variable holds. A plain list crosses `jit` at a fraction of the cost of an `nnx.State`.
    """

    def __init__(self, *nodes: Any) -> None:
        self._nodes = nodes
        self.definition, flat = nnx.flatten(nodes)
        self._leaves = flat.leaves
        self.values = list(map(value_of, self._leaves))

    def update(self, outcome: Outcome) -> None:
        """Makes the step's changes in the caller's objects."""
        for variable, value in zip(self._leaves, outcome.values):
            if value is not None:
                variable.set_raw_value(value)
        if outcome.structure is None:
            nnx.update(self._nodes, outcome.attributes)
        else:
            restructure(self._nodes, outcome.structure, dict(nnx.to_flat_state(outcome.attributes)))


class Graph:
    """A traced `(model, optimizer, other NNX arguments)`.

    Attributes:
        leaves: Each variable, or bare array, by name, in the order of `nnx.flatten`.
        values: What each holds.
        structure: Their structure after `run`, if that changed it.
    """

    def __init__(self, definition: Any, values: list[Any]) -> None:
        self._definition = definition
        self._paths: dict[str, tuple[Any, ...]] = {}
        self.leaves = self.read(nnx.unflatten(definition, values))
        self.values = {name: value_of(leaf) for name, leaf in self.leaves.items()}
        self.structure: Structure | None = None
        self._forms: dict[str, Any] = {}

    def run(self, fun: Callable[[Any], Any], values: dict[str, Any], axes: Axes) -> tuple[Any, Any, Any]:
        """Calls `fun` on objects that hold `values`, with other random keys on each shard of `axes`.

        Returns:
            Its result; the new values of the variables that it wrote; and the arrays of those that it created or
            gave another shape.
        """
        if axes:
            values = values | fold({name: values[name] for name in self._of(nnx.RngKey)}, jax.lax.axis_index(axes))
        result, structure, written = watched(lambda: self.build(values), fun)
        changed, created, in_place = {}, {}, set()
        for path, leaf in written.items():
            self._paths[name := _name(path)] = path
            if name in values and _form(value_of(leaf)) == _form(values[name]):
                changed[name] = value_of(leaf)
                in_place.add(path)
            elif path[0] == 1:
                raise TypeError(f"train_step: the loss changed {name!r}. Only the step may update its optimizer.")
            else:
                created[name], self._forms[name] = jax.tree.flatten(leaf)
        if structure.differs_from(self._definition):
            self.structure = dataclasses.replace(structure, unchanged=frozenset(structure.unchanged | in_place))
        return result, changed, created

    def totals(self, axes: Axes) -> set[str]:
        """The names of the variables that take what every shard adds to them."""
        nodes = nnx.iter_graph(self.build({})) if axes else ()
        holders = {path for path, node in nodes if isinstance(node, nnx.metrics.Average)}
        return {name for name in self.leaves if self._paths[name][:-1] in holders}

    def streams(self, changed: dict[str, Any]) -> dict[str, Any]:
        """The changes to random streams, which a skip does not undo."""
        return {name: changed[name] for name in self._of(nnx.RngState) if name in changed}

    def outcome(self, values: dict[str, Any], created: dict[str, Any], *, donated: bool) -> Outcome:
        """The outcome of a step. Frozen weights stay out of it, which would copy them; donated ones must come back."""
        values = {name: value for name, value in values.items() if donated or not _same(value, self.values[name])}
        bare = {name: values.pop(name) for name in list(values) if not isinstance(self.leaves[name], nnx.Variable)}
        new = {name: self._forms[name].unflatten(arrays) for name, arrays in created.items()}
        return Outcome([values.get(name) for name in self.leaves], self.state(bare | new), self.structure)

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

    def _of(self, kind: type) -> list[str]:
        return [name for name, leaf in self.leaves.items() if isinstance(leaf, kind)]


def value_of(leaf: Any) -> Any:
    """What a variable holds; a bare array is its own value."""
    return leaf.get_raw_value() if isinstance(leaf, nnx.Variable) else leaf


def _same(new: Any, old: Any) -> bool:
    return all(a is b for a, b in zip(jax.tree.leaves(new), jax.tree.leaves(old)))


def _form(value: Any) -> Any:
    return jax.tree.structure(value), [jax.numpy.shape(leaf) for leaf in jax.tree.leaves(value)]


def _refill(leaf: Any, value: Any) -> Any:
    return jax.tree.unflatten(jax.tree.structure(leaf), jax.tree.leaves(value))


def _name(path: tuple[Any, ...]) -> str:
    return "/".join(map(str, (*_PREFIXES[path[0]], *path[1:])))
