"""Takes the NNX objects out of a step's arguments, so that what the loss does to them can be handed back."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import jax

from mpjax._transform.api.nnx_state import is_nnx


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Slot:
    index: int


def take_objects(tree: Any) -> tuple[Any, list[Any]]:
    """`tree` without the NNX objects that hold state, and those objects."""
    nnx = sys.modules.get("flax.nnx")
    if not nnx or not any(map(is_nnx, jax.tree.leaves(tree, is_leaf=is_nnx))):
        return tree, []
    objects: list[Any] = []

    def is_variable(node: Any) -> bool:
        return isinstance(node, nnx.Variable)

    def take(leaf: Any) -> Any:
        if not is_nnx(leaf):
            return leaf
        is_layer = isinstance(leaf, nnx.Module) and not isinstance(leaf, nnx.Dict | nnx.List)
        if not (is_layer or any(map(is_variable, jax.tree.leaves(leaf, is_leaf=is_variable)))):
            return leaf  # only a container of data, which may be a batch
        objects.append(leaf)
        return _Slot(len(objects) - 1)

    return jax.tree.map(take, tree, is_leaf=is_nnx), objects


def put_objects(tree: Any, objects: Sequence[Any]) -> Any:
    """Undoes `take_objects`."""

    def is_slot(node: Any) -> bool:
        return isinstance(node, _Slot)

    return jax.tree.map(lambda x: objects[x.index] if is_slot(x) else x, tree, is_leaf=is_slot) if objects else tree
