"""What a step holds besides its gradient's own work, for its memory budget."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax

from mpjax._base.paths import is_floating
from mpjax._training.options import Options
from mpjax._transform.storage.sizes import Shares

_given: contextvars.ContextVar[tuple[Any, Any] | None] = contextvars.ContextVar("given", default=None)


@contextlib.contextmanager
def placed_as(state: Any, batch: Any) -> Iterator[None]:
    """Shows a step's own arguments to its trace, whose types do not say how automatic mesh axes divide them."""
    token = _given.set((state, batch))
    try:
        yield
    finally:
        _given.reset(token)


def with_budget(options: Options, state: Any, params: Any, optimizer: Any, batch: Any) -> Options:
    """`options` with all that the budget must count. `params` and `optimizer` are parts of `state`."""
    given = _given.get()
    is_outermost = given is not None and not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(given))
    budget, shares = options.memory, Shares.of(*given) if given and is_outermost else Shares()

    def sizes(tree: Any) -> list[int]:
        return [shares.bytes_of(jax.typeof(x)) for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)]

    resident = {"weights": sum(sizes(params)), "optimizer state": sum(sizes(optimizer))}
    resident["other arguments"] = sum(sizes((state, batch))) - sum(resident.values())
    if options.parts > 1:
        floating = [jax.typeof(x).update(dtype=jax.numpy.float32) for x in jax.tree.leaves(params) if is_floating(x)]
        resident["summed gradients"] = sum(map(shares.bytes_of, floating))
    # Under someone else's `jit` the state may be donated, and on several devices it may be divided, unseen from here.
    is_unasked = not (budget.size or budget.share)
    if is_unasked and (is_outermost or jax.device_count() == 1):
        budget = dataclasses.replace(budget, share=1.0, is_default=True)
    copies = () if options.donate or (is_unasked and not is_outermost) else sizes(state)
    advice = ["pass donate=True"] * (not options.donate) + [
        "split the batch further with accumulate=",
        *budget.advice[1:],
    ]
    budget = dataclasses.replace(budget, resident=resident, results=tuple(copies), shares=shares, advice=tuple(advice))
    return dataclasses.replace(options, memory=budget)
