"""A tree taken apart for a cast, a move or a check, and put together again with its ties."""

import dataclasses
import functools
import itertools
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any

import jax
import numpy as np

from mpjax._base.dtypes import is_float_dtype
from mpjax._base.errors import Offender, refuse
from mpjax._base.paths import is_array, path_name

Where = str | re.Pattern[str] | Callable[[str, Any], bool] | None

# Fields of train states and optimizers that a cast of the whole must not narrow.
_GUARDED_FIELDS = frozenset({"opt_state", "mpjax"})
_NAMES_A_GUARD = {"opt_state": re.compile("opt_state"), "mpjax": re.compile("mpjax|loss_scale")}
VOID_FIX = "np.load returns bfloat16 and float8 arrays as raw bytes. Restore them with array.view(jnp.bfloat16)."


class Flat:
    """The leaves of a tree. Whatever costs Python time for each leaf, paths above all, is worked out on demand.

    Attributes:
        leaves: Every leaf, arrays or not.
        dtypes: Each leaf's dtype; None for one that is no array.
        types: The types that occur among the leaves.
    """

    def __init__(self, tree: Any) -> None:
        self.tree = tree
        self._nodes: list[Any] = []
        self.treedef: Any
        # `append` answers None, so it stops the walk nowhere and records every node at no Python cost.
        self.leaves, self.treedef = jax.tree.flatten(tree, is_leaf=self._nodes.append)  # type: ignore[arg-type]
        self.types = set(map(type, self.leaves))
        self.dtypes: list[Any]
        if all(map(is_concrete_type, self.types)):
            self.dtypes = [leaf.aval.dtype for leaf in self.leaves]
        else:
            self.dtypes = [leaf.dtype if is_array(leaf) else None for leaf in self.leaves]

    @functools.cached_property
    def paths(self) -> list[str]:
        """Each leaf's name."""
        return [path_name(path) for path, _ in jax.tree.leaves_with_path(self.tree)]

    def require_pytree(self, caller: str) -> None:
        """Refuses a model whose arrays a tree walk cannot see, which would otherwise pass untouched."""
        opaque = [kind for kind in self.types if _is_model(kind)]
        if self.leaves and self.leaves[0] is self.tree and not (is_array(self.tree) or isinstance(self.tree, Number)):
            opaque = [type(self.tree)]
        elif not all(map(is_concrete_type, self.types)):
            opaque += [type(leaf) for leaf, dtype in zip(self.leaves, self.dtypes) if dtype is None and _hides(leaf)]
        if opaque:
            raise TypeError(
                f"{caller} takes a pytree of arrays, and cannot look inside a {opaque[0].__name__}. "
                "Pass the arrays it holds, such as a model's variables, nnx.state(model) or ref[...]."
            )

    def select(self, where: Where) -> Sequence[int]:
        """Returns the indices of the arrays that `where` selects."""
        arrays = [i for i, dtype in enumerate(self.dtypes) if dtype is not None]
        if where is None:
            return arrays
        if callable(where):
            return [i for i in arrays if where(self.paths[i], self.leaves[i])]
        try:
            pattern = re.compile(where)
        except (re.error, TypeError) as error:
            raise ValueError(f"where={where!r} is neither a regex nor a function of (path, leaf): {error}.") from None
        selected = [i for i in arrays if pattern.search(self.paths[i])]
        if arrays and not selected:
            examples = ", ".join(repr(self.paths[i]) for i in arrays[:5])
            raise ValueError(f"where={pattern.pattern!r} matches no array. The paths look like {examples}.")
        return selected

    def guarded(self, where: Where = None, selected: Sequence[int] = ()) -> set[int]:
        """Returns the indices of the optimizer state and the loss scale, less those that `where` asks for.

        An optimizer's paths repeat the parameters', so a filter such as "kernel" selects them by accident. It asks
        for them only if it names their field or selects nothing else.
        """
        guards = self._guards()
        if where is None or not guards:
            return set(guards)
        if all(i in guards for i in selected if self._is_float(i)):
            return set()
        text = "" if callable(where) else re.compile(where).pattern
        asked = {guard for guard, name in _NAMES_A_GUARD.items() if name.search(text)}
        return {i for i, guard in guards.items() if guard not in asked}

    def raw_bytes(self, indices: Sequence[int], expected: str = "a numeric dtype") -> list[Offender]:
        """Returns the leaves among `indices` that have lost their dtype, as `np.save` makes bfloat16 do."""
        if not any(issubclass(kind, np.ndarray | np.void) for kind in self.types):
            return []
        return [
            Offender(self.paths[i], "dtype", f"raw {self.dtypes[i].itemsize}-byte void", expected)
            for i in indices
            if self.dtypes[i] is not None and self.dtypes[i].type is np.void and self.dtypes[i].names is None
        ]

    def refuse_raw_bytes(self, indices: Sequence[int]) -> None:
        """Raises if a leaf among `indices` has lost its dtype."""
        refuse("Arrays without a dtype", self.raw_bytes(indices), VOID_FIX)

    @functools.cached_property
    def has_ties(self) -> bool:
        """Whether some object is a leaf more than once."""
        return len(set(map(id, self.leaves))) < len(self.leaves)

    def rebuild(self, leaves: Sequence[Any]) -> Any:
        """Returns the tree with new leaves. A module or variable that was shared is shared in the result too."""
        if not (self.has_ties and any(map(_is_nnx_variable, self._node_types))):
            return self.treedef.unflatten(leaves)
        built: dict[int, tuple[Any, Any, int]] = {}

        def build(node: Any, treedef: Any, start: int) -> Any:
            count = treedef.num_leaves
            if treedef.num_nodes == 1 and count:
                return leaves[start]
            if id(node) in built:
                _, result, first = built[id(node)]
                if all(leaves[first + i] is leaves[start + i] for i in range(count)):
                    return result
                if _is_nnx_variable(type(node)):
                    raise ValueError(
                        f"{self.paths[first]} and {self.paths[start]} are one shared variable, and only one of them "
                        "would change. Select both or neither."
                    )
            children, level = _one_level(node)
            parts, position = [], start
            for child, child_def in zip(children, treedef.children()):
                parts.append(build(child, child_def, position))
                position += child_def.num_leaves
            result = level.unflatten(parts)
            built.setdefault(id(node), (node, result, start))  # holding the node keeps its id from being reused
            return result

        return build(self.tree, self.treedef, 0)

    @functools.cached_property
    def _node_types(self) -> set[type]:
        return set(map(type, self._nodes))

    def _is_float(self, i: int) -> bool:
        return self.dtypes[i] is not None and is_float_dtype(self.dtypes[i])

    def _may_hold_guards(self) -> bool:
        """A quick look at the containers, which spares most trees a walk with paths."""
        for kind in self._node_types - self.types:
            if _guard_of(kind) or any(hasattr(kind, field) for field in _GUARDED_FIELDS):
                return True
            if issubclass(kind, Mapping):
                names = [node for node in self._nodes if type(node) is kind]
            else:
                names = [vars(node) for node in self._nodes if type(node) is kind] if kind.__dictoffset__ else []
            if not _GUARDED_FIELDS.isdisjoint(itertools.chain.from_iterable(names)):
                return True
        return False

    def _guards(self) -> dict[int, str]:
        """Maps each leaf of an optimizer state to "opt_state", and each leaf of a loss scale to "mpjax"."""
        if not self._may_hold_guards():
            return {}
        guards: dict[int, str] = {}
        unnamed: dict[int, str] = {}
        start = 0
        kinds = {kind: guard for kind in self._node_types if (guard := _guard_of(kind))}
        for path, node in jax.tree.leaves_with_path(self.tree, is_leaf=lambda node: type(node) in kinds):
            guard = kinds.get(type(node))
            stop = start + (len(jax.tree.leaves(node)) if guard else 1)
            for key in path:
                name = key.name if type(key) is jax.tree_util.GetAttrKey else getattr(key, "key", None)
                if name in _GUARDED_FIELDS:
                    guards.update(dict.fromkeys(range(start, stop), name))
                    break
            else:
                if guard:
                    (guards if guard == "mpjax" else unnamed).update(dict.fromkeys(range(start, stop), guard))
            start = stop
        # An optimizer state that is passed on its own is what the caller means.
        if unnamed and any(self._is_float(i) and i not in unnamed for i in range(start)):
            guards.update(unnamed)
        return guards


def is_concrete_type(kind: type) -> bool:
    """Tells whether instances of `kind` are plain JAX arrays that hold data: no tracers, keys or NumPy arrays."""
    return kind.__name__ == "ArrayImpl"


def _hides(leaf: Any) -> bool:
    """Tells whether a leaf is a mapping or a dataclass that holds arrays, of a class that is no pytree."""
    is_record = dataclasses.is_dataclass(leaf) and not callable(leaf)
    fields = vars(leaf) if is_record and hasattr(leaf, "__dict__") else leaf if isinstance(leaf, Mapping) else {}
    return any(map(is_array, jax.tree.leaves(list(fields.values()))))


def _one_level(node: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(node, is_leaf=lambda child: child is not node)


@functools.lru_cache(maxsize=1024)
def _guard_of(kind: type) -> str | None:
    if any(base.__name__.endswith("LossScale") or base.__name__ == "DynamicScale" for base in kind.__mro__):
        return "mpjax"
    return "opt_state" if kind.__module__.startswith("optax.") and kind.__name__.endswith("State") else None


def _is_nnx_variable(kind: type) -> bool:
    nnx = sys.modules.get("flax.nnx")  # a tree can hold its types only if the program has imported it
    return nnx is not None and issubclass(kind, nnx.Variable)


@functools.lru_cache(maxsize=1024)
def _is_model(kind: type) -> bool:
    """Tells whether a leaf of this type keeps arrays inside: an NNX module that is no pytree, a ref, a torch object."""
    bases = {(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__}
    return not bases.isdisjoint({("flax", "Pytree"), ("torch", "Module"), ("torch", "Tensor"), ("jax", "Ref")})
