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
        """The gradients of `wanted`, from the cotangents of those results that have one.

        A result that is larger than every operand is not kept for it, and arrives as zeros.
        """


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def call(kernel: Kernel, operands: Arrays) -> Arrays:
    """The kernel's results."""
    return _run(kernel, (), operands)[0]


def _call_jvp(kernel: Kernel, primals: Any, tangents: Any) -> tuple[Arrays, Arrays]:
    (operands,), given = primals, {name: x for name, x in tangents[0].items() if _is_tangent(x)}
    results, saved = _run(kernel, tuple(given), operands)
    zeros = {name: SymbolicZero(jax.typeof(x).to_tangent_aval()) for name, x in results.items()}
    largest = max(x.size for x in operands.values())
    kept = {name: x if x.size <= largest else jnp.zeros_like(x) for name, x in results.items()}
    return results, zeros | (_bind(_tangent_p, kernel, tuple(given), kept, operands, saved, given) if given else {})


call.defjvp(_call_jvp, symbolic_zeros=True)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _forward(kernel: Kernel, wanted: tuple[Any, ...], operands: Arrays) -> tuple[Arrays, Any]:
    return kernel.forward(wanted, jax.lax.stop_gradient(operands))


def _run(kernel: Kernel, wanted: tuple[Any, ...], operands: Arrays) -> tuple[Arrays, Any]:
    """The forward pass. A primitive gives it its derivative, since a scan drops a `custom_jvp` that it has used once.

    What is saved needs no tangent, since the backward pass is differentiated through the reference.
    """
    results, saved = _forward(kernel, wanted, operands)
    return results | _bind(_results_p, kernel, wanted, results, operands, saved, {}), saved


def _bind(primitive: Any, kernel: Kernel, prepared: tuple[Any, ...], results: Arrays, *others: Any) -> Arrays:
    smooth = {name: x for name, x in results.items() if jnp.issubdtype(x.dtype, jnp.floating)}
    leaves, structure = jax.tree.flatten((smooth, *others))
    linear = _Linear(kernel, structure, tuple(others[-1]), prepared)
    return dict(zip(sorted(smooth), primitive.bind(*leaves, linear=linear)))


def _is_tangent(x: Any) -> bool:
    return not isinstance(x, SymbolicZero | ad.Zero) and x.dtype != jax.dtypes.float0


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

    def results(self, *leaves: Any) -> list[Any]:
        return list(leaves[: self.structure.children()[0].num_leaves])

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
                saved = _forward(self.kernel, self.wanted, operands)[1]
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


def _batch(primitive: Any, leaves: Sequence[Any], dims: Sequence[Any], *, linear: _Linear) -> tuple[Any, list[int]]:
    """Results and tangents get the mapped axis. Operands that lack it, such as a matrix or a mask, are not repeated."""
    count = next(x.shape[dim] for x, dim in zip(leaves, dims) if dim is not None)
    results, tangents = len(linear.results(*leaves)), len(leaves) - len(linear.wanted)
    axes = tuple(None if dim is None and results <= i < tangents else 0 for i, dim in enumerate(dims))
    moved = [x if axis is None else batching.bdim_at_front(x, dim, count) for x, dim, axis in zip(leaves, dims, axes)]
    return primitive.bind(*moved, linear=dataclasses.replace(linear, mapped=(*linear.mapped, axes))), [0] * results


def _results_jvp(leaves: Sequence[Any], tangents: Sequence[Any], *, linear: _Linear) -> tuple[Any, list[Any]]:
    places = linear.structure.unflatten(range(len(leaves)))[1]
    places = {name: i for name, i in places.items() if _is_tangent(tangents[i])}

    def run(leaves: Sequence[Any], given: Arrays) -> list[Any]:
        known = linear.structure.unflatten(leaves)[:3]
        return jax.tree.leaves(_bind(_tangent_p, linear.kernel, linear.prepared, *known, given))

    results, fun = _results_p.bind(*leaves, linear=linear), run
    if not places:
        return results, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]
    for axes in linear.mapped:
        fun = jax.vmap(fun, (list(axes), {name: axes[i] for name, i in places.items()}))
    return results, fun([*results, *leaves[len(results) :]], {name: tangents[i] for name, i in places.items()})


def _results_of(*leaves: Any, linear: _Linear) -> list[Any]:
    return linear.results(*leaves)


_results_p: Any = define(
    "kernel_results",
    _results_of,
    _results_of,
    jvp=_results_jvp,
    batch=lambda *args, linear: _batch(_results_p, *args, linear=linear),
    multiple_results=True,
)
_tangent_p: Any = define(
    "kernel_tangent",
    lambda *leaves, linear: linear.tangents(*leaves),
    _results_of,
    jvp=lambda leaves, tangents, *, linear: jax.jvp(
        linear.tangents, tuple(leaves), tuple(map(ad.instantiate_zeros, tangents))
    ),
    transpose=_transpose,
    batch=lambda *args, linear: _batch(_tangent_p, *args, linear=linear),
    multiple_results=True,
)
