"""What the linen and NNX steps do on the host, around their jitted programs."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from mpjax._base.paths import is_array
from mpjax._training.memory import placed_as
from mpjax._training.options import Options
from mpjax._transform.api.nnx_state import is_nnx

Settings = tuple[tuple[str, Any], ...]


def split_settings(keywords: dict[str, Any]) -> tuple[dict[str, Any], Settings]:
    """The keyword arguments to trace, and those to compile for: flags, and whatever `jit` cannot take."""
    if not keywords:
        return keywords, ()
    settings = {name: value for name, value in keywords.items() if _is_setting(value)}
    for name, value in settings.items():
        if not _is_immutable(value):
            raise TypeError(
                f"The keyword argument {name!r} is a {type(value).__name__} that holds more than arrays and numbers, "
                "so the step is compiled for its value, which must be immutable and hashable. Use a tuple or a "
                "frozen dataclass, or bind it with functools.partial."
            )
    return {name: value for name, value in keywords.items() if name not in settings}, tuple(sorted(settings.items()))


def _is_setting(value: Any) -> bool:
    leaves = jax.tree.leaves(value, is_leaf=is_nnx)
    traceable = all(is_array(x) or is_nnx(x) or isinstance(x, numbers.Number | jax.Ref) for x in leaves)
    return isinstance(value, bool) or not traceable


def _is_immutable(value: Any) -> bool:
    """An object that is hashed by its identity could change unseen, and what the loss wrote to it would be lost."""
    try:
        hash(value)
    except TypeError:
        return False
    return callable(value) or type(value).__hash__ is not object.__hash__


class Prepared(NamedTuple):
    """A call of a step, as a call of its jitted program.

    Attributes:
        jitted: The program.
        args: Its positional arguments, all of them traced.
        kwargs: Its traced keyword arguments.
        static: Its static ones.
        finish: Turns its results into the step's, and updates the caller's NNX objects.
    """

    jitted: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    static: dict[str, Any]
    finish: Callable[[Any], Any]

    def run(self) -> Any:
        """Makes the call."""
        return self.finish(self.through(self.jitted))

    def through(self, fun: Callable[..., Any]) -> Any:
        """Calls `fun` in the place of the program."""
        with placed_as(self.args[0], self.args[1]):
            return fun(*self.args, **self.kwargs, **self.static)


class Step:
    """A train step. Like a jitted function, it has `trace` and `lower`.

    Attributes:
        options: What it was built with.
    """

    def __init__(self, options: Options) -> None:
        self.options, self.__name__ = options, "step"

    def prepare(self, *args: Any, **kwargs: Any) -> Prepared:
        """The jitted call that stands for a call with these arguments."""
        raise NotImplementedError

    def trace(self, *args: Any, **kwargs: Any) -> Any:
        """As for `jax.jit`."""
        call = self.prepare(*args, **kwargs)
        return call.through(call.jitted.trace)

    def lower(self, *args: Any, **kwargs: Any) -> Any:
        """As for `jax.jit`."""
        return self.trace(*args, **kwargs).lower()
