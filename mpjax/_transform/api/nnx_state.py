"""Carries what a function does to NNX objects out of a trace, and into the caller's objects."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence, Set
from typing import Any

import jax
import jax.numpy as jnp

from mpjax._base.paths import is_array, is_floating
from mpjax._transform.api.forwarding import forwarded

Path = tuple[Any, ...]


def is_nnx(node: Any) -> bool:
    """Whether `node` is a mutable NNX object. None can exist unless the user has imported `flax.nnx`."""
    return _is_nnx_type(type(node))  # type: ignore[arg-type]


@functools.lru_cache(1024)  # It is asked of every argument of every step, and NNX's own instance checks are slow.
def _is_nnx_type(cls: type) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and issubclass(cls, nnx.Pytree | nnx.Variable)


@dataclasses.dataclass(frozen=True)
class Structure:
    """The structure of NNX objects after a call, and the paths of the variables that it left alone."""

    definition: Any
    unchanged: Set[Path]

    def differs_from(self, definition: Any) -> bool:
        """Whether the call added, removed or set an attribute of objects that had this `definition`."""
        return bool(self.definition.with_no_outer_index() != definition)


def watched(build: Callable[[], Any], run: Callable[[Any], Any]) -> tuple[Any, Structure, dict[Path, Any]]:
    """Returns `run(build())`, the objects' new structure, and the variables that it wrote or created.

    Args:
        build: Makes fresh NNX objects.
        run: The function. It may be traced twice.
    """
    nnx = sys.modules["flax.nnx"]

    def observe(nodes: Any) -> tuple[Any, Any]:
        before = _contents(nodes)
        result = run(nodes)
        after = _contents(nodes)
        return result, {path for path in after if list(map(id, after[path])) != list(map(id, before.get(path, ())))}

    (result, changed), definition, state = _across(build(), observe)
    variables = dict(nnx.to_flat_state(state))
    # nnx.scan and its like hand back every variable as a new value. Weights are too large to copy for that.
    if doubtful := [path for path in changed if isinstance(variables[path], nnx.Param | nnx.RngKey)]:
        changed -= _only_handed_back(build, run, doubtful)
    structure = Structure(definition, frozenset(variables.keys() - changed))
    return result, structure, {path: variable for path, variable in variables.items() if path in changed}


def restructure(nodes: Any, structure: Structure, changed: dict[Path, Any]) -> None:
    """Gives the caller's `nodes` the structure and the variables that `watched` reported for copies of them."""
    nnx = sys.modules["flax.nnx"]
    own = dict(nnx.to_flat_state(nnx.state(nodes)))
    variables = {path: own[path] for path in structure.unchanged} | changed
    _across(nodes, lambda _: None, (structure.definition, nnx.from_flat_state(variables)))


def keep_trainable(new: Any, old: Any) -> None:
    """Gives a written parameter its old dtype, and a written statistic its old elements in place of inf and NaN."""
    value, before = new.get_raw_value(), old.get_raw_value()
    if is_floating(value) and is_floating(before) and value.shape == before.shape:
        is_weight = isinstance(old, sys.modules["flax.nnx"].Param)
        new.set_raw_value(value.astype(before.dtype) if is_weight else jnp.where(jnp.isfinite(value), value, before))


def _contents(nodes: Any) -> dict[Path, list[Any]]:
    nnx = sys.modules["flax.nnx"]
    return {path: jax.tree.leaves(variable) for path, variable in nnx.to_flat_state(nnx.state(nodes))}


def _only_handed_back(build: Callable[[], Any], run: Callable[[Any], Any], paths: Sequence[Path]) -> set[Path]:
    """Those of `paths` whose new value the traced function shows to be the old one."""
    nnx = sys.modules["flax.nnx"]
    definition, state = nnx.split(build())
    flat, old = dict(nnx.to_flat_state(state)), _contents(state)
    paths = [path for path in paths if len(old.get(path, ())) == 1 and is_array(old[path][0])]

    def new_values(values: Sequence[Any]) -> list[Any]:
        given = {path: jax.tree.unflatten(jax.tree.structure(flat[path]), [x]) for path, x in zip(paths, values)}
        nodes = nnx.merge(definition, nnx.from_flat_state(flat | given), copy=True)
        run(nodes)
        after = _contents(nodes)
        return [after[path][0] for path in paths]

    if not paths:
        return set()
    sources = forwarded(jax.make_jaxpr(new_values)([old[path][0] for path in paths]))
    return {path for i, path in enumerate(paths) if sources[i] == i}


def _across(nodes: Any, fun: Callable[[Any], Any], outcome: Any = None) -> tuple[Any, Any, Any]:
    """Runs `fun` on copies of `nodes`, which then take on the copies' structure and state, or those in `outcome`."""
    nnx = sys.modules["flax.nnx"]
    with nnx.update_context("mpjax"):
        with nnx.split_context("mpjax") as context:
            parts = context.split(nodes)
        with nnx.merge_context("mpjax", True) as context:
            copies = context.merge(*parts)
        result = fun(copies)
        with nnx.split_context("mpjax") as context:
            parts = context.split(copies)
        with nnx.merge_context("mpjax", False) as context:
            context.merge(*(outcome or parts))
    return result, *parts
