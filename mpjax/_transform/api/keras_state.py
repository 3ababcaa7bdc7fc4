"""Makes the variables of Keras layers inputs of a trace, and carries writes to them out of it."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mpjax._base.paths import is_array


def _keras() -> Any:
    keras = sys.modules.get("keras")
    return keras if hasattr(keras, "Layer") and keras.config.backend() == "jax" else None  # type: ignore[union-attr]


def is_layer(node: Any) -> bool:
    """Whether `node` is a Keras layer or model. None can exist unless the user has imported Keras."""
    keras = sys.modules.get("keras")
    return isinstance(node, getattr(keras, "Layer", ()))


def variables_of(node: Any) -> list[Any]:
    """The Keras variables that `node` is or holds."""
    if not (keras := _keras()):
        return []
    return list(node.variables) if is_layer(node) else [node] if isinstance(node, keras.Variable) else []


class Changes(NamedTuple):
    """The variables that a function assigned, each with its new value, and the losses that it added."""

    assigned: list[tuple[Any, Any]]
    losses: list[Any]


def watched(run: Callable[[], Any], variables: Sequence[Any], values: Sequence[Any]) -> tuple[Any, Changes | None]:
    """Returns `run()` with `values` in `variables`, and what it changed in those or any other Keras variables."""
    if not _keras():
        return run(), None
    scope = _recording_scope()(collect_losses=True, initialize_variables=False)
    outer = _global("stateless_scope")
    scope.state_mapping = (outer.state_mapping if outer else {}) | dict(zip(map(id, variables), values))
    with scope:
        result = run()
    return result, Changes([(v, scope.get_current_value(v)) for v in scope.assigned.values()], scope.losses)


def update(changes: Changes | None, layers: Sequence[Any]) -> None:
    """Makes the changes that `watched` reported. The first of `layers` takes the losses."""
    if changes is None:
        return
    for variable, value in changes.assigned:
        variable.assign(value)
    for layer in layers[:1]:
        if _global("current_call_ctx") is None:  # Keras forgets the last call's losses when an outermost call begins
            layer._clear_losses()
        _keras().Layer.add_loss(layer, list(filter(is_array, changes.losses)))  # a functional model refuses its own


def _global(name: str) -> Any:
    return sys.modules["keras.src.backend.common.global_state"].get_global_attribute(name)


@functools.cache
def _recording_scope() -> Any:
    class RecordingScope(sys.modules["keras"].StatelessScope):  # type: ignore[name-defined,misc]
        """Remembers the variables that are assigned, where Keras's own scope keeps only their ids."""

        def __init__(self, **options: Any) -> None:
            super().__init__(**options)
            self.assigned: dict[int, Any] = {}

        def add_update(self, update: tuple[Any, Any]) -> None:
            self.assigned[id(update[0])] = update[0]
            super().add_update(update)

    return RecordingScope
