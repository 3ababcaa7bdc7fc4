"""Functions with a hand-written backward pass that can still be differentiated in every way.

`jax.custom_vjp` would lose forward mode. Here the tangent is a linear primitive whose transpose is that backward pass.
Forward mode and all higher derivatives are those of the kernel's plain reference.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad, batching

from mpjax._transform.ops.define import define

Arrays = dict[Any, Any]


class Kernel(Protocol):
    """A hashable function from named operands to named results. `wanted` names the operands that have a tangent."""

    def reference(self, operands: Arrays) -> Arrays:
        """The results, in a form that JAX can differentiate."""

    def forward(self, wanted: tuple[Any, ...], operands: Arrays) -> tuple[Arrays, Any]:
        """The results, which must not depend on `wanted`, and what else the backward pass reads."""

    def backward(self, wanted: tuple[Any, ...], operands: Arrays, results: Arrays, saved: Any, pulls: Arrays) -> Arrays:
        """The gradients of `wanted`, from the cotangents of those results that have one."""


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def call(kernel: Kernel, operands: Arrays) -> Arrays:
    """The kernel's results."""
    return _forward(kernel, (), operands)[0]


def _call_jvp(kernel: Kernel, primals: Any, tangents: Any) -> tuple[Arrays, Arrays]:
    (results, _), (found, _) = _saving_jvp(kernel, (), primals, tangents)
    return results, found


call.defjvp(_call_jvp, symbolic_zeros=True)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _forward(kernel: Kernel, wanted: tuple[Any, ...], operands: Arrays) -> tuple[Arrays, Any]:
    return kernel.forward(wanted, operands)


def _saving_jvp(kernel: Kernel, also: tuple[Any, ...], primals: Any, tangents: Any) -> Any:
    """What is saved needs no tangent, since the backward pass is differentiated through the reference."""
    (operands,), given = primals, {name: x for name, x in tangents[0].items() if _is_tangent(x)}
    results, saved = _saving(kernel, also or tuple(given), operands)
    found, no_tangents = jax.tree.map(lambda x: SymbolicZero(jax.typeof(x).to_tangent_aval()), (results, saved))
    if given:
        smooth = {name: x for name, x in results.items() if jnp.issubdtype(x.dtype, jnp.floating)}
        leaves, structure = jax.tree.flatten((smooth, operands, saved, given))
        linear = _Linear(kernel, structure, tuple(given), also or tuple(given))
        found |= dict(zip(sorted(smooth), _tangent_p.bind(*leaves, linear=linear)))
    return (results, saved), (found, no_tangents)


_saving = jax.custom_jvp(lambda kernel, wanted, operands: _forward(kernel, wanted, operands), nondiff_argnums=(0, 1))
_saving.defjvp(_saving_jvp, symbolic_zeros=True)


def _is_tangent(x: Any) -> bool:
    return not isinstance(x, SymbolicZero) and x.dtype != jax.dtypes.float0


@dataclasses.dataclass(frozen=True, repr=False)
class _Linear:
    """A kernel's derivative. Its operands are the leaves of `(results, operands, saved, tangents)`.

    Attributes:
        wanted: The operands that have a tangent.
        prepared: Those for whose gradients the forward pass saved. They differ under a second derivative.
        mapped: For each enclosing `vmap`, innermost first, the axis that it maps of each operand.
    """

    kernel: Kernel
    structure: Any
    wanted: tuple[Any, ...]
    prepared: tuple[Any, ...]
    mapped: tuple[tuple[int | None, ...], ...] = ()

    def __repr__(self) -> str:
        return type(self.kernel).__name__

    def tangents(self, *leaves: Any) -> list[Any]:
        def run(*leaves: Any) -> list[Any]:
            results, operands, _, given = self.structure.unflatten(leaves)
            found = jax.jvp(
                functools.partial(_reference_of, self.kernel, operands, results), (pick(operands, given),), (given,)
            )
            return jax.tree.leaves(found[1])

        return functools.reduce(jax.vmap, self.mapped, run)(*leaves)

    def gradients(self, known: Sequence[Any], pulls: Sequence[Any]) -> list[Any]:
        def run(known: Sequence[Any], pulls: Sequence[Any]) -> list[Any]:
            results, operands, saved, _ = self.structure.unflatten([*known, *self.wanted])
            given = {name: x for name, x in zip(results, pulls) if x is not None}
            if not set(self.wanted) <= set(self.prepared):
                saved = _saving(self.kernel, self.wanted, operands)[1]
            return jax.tree.leaves(_backward(self.kernel, self.wanted, operands, results, saved, given))

        fun: Callable[..., Any] = run
        for axes in self.mapped:
            fun = jax.vmap(fun, (list(axes[: len(known)]), 0))
        return fun(list(known), pulls)


def pick(arrays: Arrays, names: Any) -> Arrays:
    """The entries that `names` lists."""
    return {name: arrays[name] for name in names}


def _reference_of(kernel: Kernel, operands: Arrays, results: Any, changed: Arrays) -> Arrays:
    return pick(kernel.reference(operands | changed), results)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
@functools.partial(jax.jit, static_argnums=(0, 1))
def _backward(kernel: Kernel, wanted: tuple[Any, ...], *args: Any) -> Arrays:
    gradients = kernel.backward(wanted, *args)
    return {name: gradients[name].astype(args[0][name].dtype) for name in wanted}


@_backward.defjvp
def _backward_jvp(kernel: Kernel, wanted: tuple[Any, ...], primals: Any, tangents: Any) -> tuple[Arrays, Arrays]:
    def gradients(operands: Arrays, pulls: Arrays) -> Arrays:
        return jax.vjp(functools.partial(_reference_of, kernel, operands, pulls), pick(operands, wanted))[1](pulls)[0]

    return _backward(kernel, wanted, *primals), jax.jvp(gradients, primals[::3], tangents[::3])[1]


def _transpose(pulls: Sequence[Any], *leaves: Any, linear: _Linear) -> list[Any]:
    known, given = leaves[: -len(linear.wanted)], [None if isinstance(x, ad.Zero) else x for x in pulls]
    if all(x is None for x in given):
        return [None] * len(leaves)
    gradients = zip(linear.gradients(known, given), leaves[len(known) :])
    return [*[None] * len(known), *(x if ad.is_undefined_primal(tangent) else None for x, tangent in gradients)]


def _batch(leaves: Sequence[Any], dims: Sequence[Any], *, linear: _Linear) -> tuple[Any, list[int]]:
    """Results and tangents get the mapped axis. Operands that lack it, such as a matrix or a mask, are not repeated."""
    count = next(x.shape[dim] for x, dim in zip(leaves, dims) if dim is not None)
    results, tangents = linear.structure.children()[0].num_leaves, len(leaves) - len(linear.wanted)
    axes = tuple(None if dim is None and results <= i < tangents else 0 for i, dim in enumerate(dims))
    moved = [x if axis is None else batching.bdim_at_front(x, dim, count) for x, dim, axis in zip(leaves, dims, axes)]
    return _tangent_p.bind(*moved, linear=dataclasses.replace(linear, mapped=(*linear.mapped, axes))), [0] * results


_tangent_p = define(
    "kernel_tangent",
    lambda *leaves, linear: linear.tangents(*leaves),
    lambda *types, linear: types[: linear.structure.children()[0].num_leaves],
    jvp=lambda leaves, tangents, *, linear: jax.jvp(
        linear.tangents, tuple(leaves), tuple(map(ad.instantiate_zeros, tangents))
    ),
    transpose=_transpose,
    batch=_batch,
    multiple_results=True,
)
