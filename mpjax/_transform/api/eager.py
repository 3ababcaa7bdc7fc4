"""Lets a call outside `jit` reuse the plan and the compiled code of an earlier call that traced to the same program.

The function is still traced each time, so its Python runs as it does under `jax.grad`, and a changed global or closure
is seen. A program that cannot be compared with certainty runs one operation at a time.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal

from mpjax._base.internals import is_eager, is_relu
from mpjax._transform.ir.flatten import flatten
from mpjax._transform.ir.graph import Graph

_CONSTANT_BYTES = 2**20  # Larger constants, such as weights in a closure, take too long to compare.
_VARIANTS = 4  # A program whose numbers keep changing, as with a schedule in Python, is not compiled for each.
_JAX = str(Path(jax.__file__).parent / "_src")


class _Incomparable(Exception):
    pass


def remembered[T](jaxpr: Any, options: Hashable, make: Callable[[Graph], T]) -> T | None:
    """`make(graph)`, or its result for an equal `jaxpr` and `options`. None under a trace, and for what is not kept."""
    if not is_eager() or jaxpr.effects:
        return None
    numbers: list[bytes] = []
    try:
        variants = _variants(_form(jaxpr, numbers, {}), options)
    except _Incomparable:
        return None
    if (key := tuple(numbers)) not in variants and len(variants) < _VARIANTS:
        # Copies, since the caller may overwrite a NumPy array, or donate or free a JAX one.
        graph = flatten(jaxpr)
        copies = {id(value): jnp.copy(value) for value in graph.constants.values()}
        constants = {var: copies[id(value)] for var, value in graph.constants.items()}
        variants[key] = make(dataclasses.replace(graph, constants=constants))
    return variants.get(key)


@functools.lru_cache(64)
def _variants(form: Hashable, options: Hashable) -> dict[Hashable, Any]:
    return {}


def _form(jaxpr: Any, numbers: list[bytes], seen: dict[int, int]) -> Hashable:
    """All that a program is made of, except the values of its constants, which are added to `numbers`."""
    if id(jaxpr) in seen:
        return seen[id(jaxpr)]
    seen[id(jaxpr)] = len(seen)
    constants = jaxpr.consts
    if constants and sum(map(len, numbers)) + sum(getattr(value, "nbytes", 0) for value in constants) > _CONSTANT_BYTES:
        raise _Incomparable
    numbers.extend(map(_bytes, constants))
    index = {var: i for i, var in enumerate((*jaxpr.constvars, *jaxpr.invars))}
    form: list[Hashable] = [tuple(var.aval for var in index)]

    def read(atom: Any) -> Hashable:
        if not isinstance(atom, Literal):
            return index[atom]
        numbers.append(_bytes(atom.val))
        return atom.aval

    def setting(value: Any) -> Hashable:
        if isinstance(value, Jaxpr):
            return _form(value, numbers, seen)
        if isinstance(value, tuple):
            return tuple(map(setting, value))
        if (callable(value) and not isinstance(value, type | jax.sharding.Mesh)) or hasattr(value, "call_wrapped"):
            raise _Incomparable  # a derivative rule or a checkpoint policy, which may close over anything
        return value

    for eqn in jaxpr.eqns:
        params = {"call_jaxpr": eqn.params["call_jaxpr"]} if _has_jax_s_own_rule(eqn) else eqn.params
        settings = tuple((name, setting(value)) for name, value in params.items())
        form.append((eqn.primitive, tuple(map(read, eqn.invars)), settings, eqn.source_info.name_stack, eqn.ctx))
        index.update(zip(eqn.outvars, itertools.count(len(index))))
    return (*form, tuple(map(read, jaxpr.outvars)))


def _has_jax_s_own_rule(eqn: Any) -> bool:
    """Whether this is a function such as `jax.nn.relu`, whose derivative follows from what it computes."""
    if eqn.primitive.name != "custom_jvp_call":
        return False
    source = eqn.params["jvp_jaxpr_fun"].debug_info.func_src_info or ""
    if "custom_derivatives.py" in source:  # `defjvps`, which hides whose rule it wraps
        return is_relu(eqn) and eqn.params["call_jaxpr"].eqns[0].primitive != eqn.primitive
    return _JAX in source


def _bytes(value: Any) -> bytes:
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if not getattr(value, "is_fully_addressable", True):
        raise _Incomparable
    return np.asarray(jax.device_get(value) if isinstance(value, jax.Array) else value).tobytes()
