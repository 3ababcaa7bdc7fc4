"""Finds the biases, activations and sums that can run inside the product before them."""

import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from mpjax._base.dtypes import F32
from mpjax._base.internals import is_relu
from mpjax._transform.analysis.facts import Facts
from mpjax._transform.ir.graph import Atom, Graph, Step, evaluate
from mpjax._transform.ir.primitives import size
from mpjax._transform.ops import epilogues as operations
from mpjax._transform.ops.rounding import Rounding
from mpjax._transform.rules.activations import find_activation, is_tanh_gelu

Replacement = tuple[Callable[..., Any], Sequence[Atom]]


class Epilogues:
    """The epilogues of one graph. Each method takes a step that may end one, and gives a function with its operands.

    Only a product with a half result has one, so nothing that needs float32 lies downstream.
    """

    def __init__(
        self, graph: Graph, facts: Facts, rounded: Mapping[Step, Rounding], half: Any, normalised: Container[Atom]
    ) -> None:
        self._graph, self._facts, self._rounded, self._half = graph, facts, rounded, half
        self._normalised = normalised

    def activation(self, step: Step) -> Replacement | None:
        """An activation between two matmuls, with the bias before it."""
        readers = self._graph.consumers(step.outvars[0])
        if not all(reader in self._rounded and reader.primitive.name == "dot_general" for reader in readers):
            return None
        activation = find_activation(self._graph, step, lambda atom: bool(self._dense(atom)))
        if activation is None:
            return None
        (product, *bias), scalars = self._dense(activation.inputs[0]), activation.inputs[1:]
        activate: Callable[..., Any]
        if len(activation.steps) == 1 and is_relu(step):
            activate = operations.relu
        elif is_tanh_gelu(activation, self._facts):
            activate, scalars = operations.gelu, ()
        elif bias:
            activate = functools.partial(operations.activated, lambda *args: evaluate(activation, args)[0])
        else:
            return None

        def run(x: Any, *rest: Any) -> Any:
            x = operations.biased(self._half, x, rest[0]) if bias else x.astype(self._half)
            return activate(x, *rest[len(bias) :])

        return run, [product, *bias, *scalars]

    def convolution_sum(self, step: Step) -> Replacement | None:
        """A convolution plus another branch, such as a skip connection or a U-Net's time embedding.

        The sum must go on to a norm, or only to products: in a stream of many small steps rounding would swallow them.
        """
        result = step.outvars[0]
        only_multiplied = all(reader in self._rounded for reader in self._graph.consumers(result))
        if step.primitive.name != "add" or not (only_multiplied or self._is_normalised(result)):
            return None
        for own, other in (step.invars, step.invars[::-1]):
            parts = self._biased(own, "conv_general_dilated")
            if parts and size(own) == size(result) and self._facts.of(other).activation:
                return functools.partial(operations.summed, self._half), [*parts, other]
        return None

    def _is_normalised(self, var: Atom) -> bool:
        onward = [r.outvars[0] for r in self._graph.consumers(var) if r.primitive.name in ("reshape", "concatenate")]
        return var in self._normalised or any(map(self._is_normalised, onward))

    def _dense(self, atom: Atom) -> Sequence[Atom]:
        parts = self._biased(atom, "dot_general")
        return parts if all(is_row(bias, atom) for bias in parts[1:]) else ()

    def _biased(self, atom: Atom, product: str) -> Sequence[Atom]:
        """The half result of such a product and perhaps a bias, if `atom` is that; else nothing."""
        biasing = self._graph.producer(atom, "add")
        x, *bias = parts = biasing.invars if biasing else [atom]
        rounding = self._rounded.get(self._graph.producer(x, product))
        if not rounding or rounding.result != self._half or rounding.fp8:
            return ()
        if (x.aval.dtype, x.aval.shape) != (F32, atom.aval.shape):
            return ()
        return parts if not bias or (self._graph.only_consumer(x) and size(bias[0]) < size(x)) else ()


def is_row(bias: Atom, result: Atom) -> bool:
    """Whether `bias` spans exactly the last axes of `result`, on a mesh that lets them be merged."""
    return operations.spans_rows(bias.aval.shape, result.aval.shape) and not any(result.aval.sharding.spec)
