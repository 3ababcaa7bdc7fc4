"""What a transformation returns in place of a function or a module."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax

from mpjax._base.paths import is_array
from mpjax._transform.api.keras_state import is_layer


def check_callable(caller: str, fun: Any) -> None:
    """Raises unless `fun` can be called."""
    if not callable(fun):
        raise TypeError(f"{caller}: expected a function, but got {type(fun).__name__}. Pass one, such as model.apply.")
    if isinstance(fun, type):  # wrapping its constructor would silently change nothing
        raise TypeError(
            f"{caller}: expected a function, but got the class {fun.__name__}. Pass an instance or a method."
        )


def wraps(fun: Callable[..., Any]) -> Callable[..., Any]:
    """`functools.wraps`. It copies a function's attributes, such as linen's marks, but not a module's."""
    return functools.wraps(fun, updated=("__dict__",) if inspect.isfunction(fun) else ())


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False)
class Wrapped:
    """A transformed module. It is a pytree, so that as a layer of another module it keeps its weights in sight."""

    module: Callable[..., Any]
    run: Callable[..., Any] = dataclasses.field(metadata={"static": True})

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(self.module, *args, **kwargs)


@dataclasses.dataclass(eq=False)
class WrappedLayer:
    """A transformed Keras layer or model. It can be called, and says where the rest of Keras's methods are."""

    module: Callable[..., Any]
    run: Callable[..., Any]

    __wrapped__ = Wrapped.__wrapped__
    __call__ = Wrapped.__call__

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"This is a function that calls a Keras layer, and has no {name!r}. To compile, fit, evaluate and predict "
            "in mixed precision, use model = mpjax.initialize(model, policy)."
        )


def wrap(fun: Callable[..., Any], run: Callable[..., Any]) -> Callable[..., Any]:
    """`fun`, called through `run(fun, *args, **kwargs)`."""
    if is_layer(fun):
        return WrappedLayer(fun, run)
    if not any(map(is_array, jax.tree.leaves(fun))):
        return wraps(fun)(lambda *args, **kwargs: run(fun, *args, **kwargs))
    if nnx := sys.modules.get("flax.nnx"):
        nnx.register_data_type(Wrapped)
    return Wrapped(fun, run)
