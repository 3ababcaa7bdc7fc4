"""Lets several readers share the half copy of a value that a product makes anyway."""

from collections.abc import Sequence

from jax.extend.core import Var

from mpjax._base.internals import is_relu
from mpjax._transform.analysis.streams import residual_sums
from mpjax._transform.ir.graph import Atom, Graph, Rewrite, Step
from mpjax._transform.ir.primitives import PRODUCTS
from mpjax._transform.ops import halves
from mpjax._transform.rules.epilogues import widening
from mpjax._transform.rules.precision import rounding_of
from mpjax._transform.rules.rule import Context, Rule


def is_convolved(graph: Graph, var: Var) -> bool:
    """Whether a rounded convolution reads `var`."""
    return any(rounding_of(step) and step.primitive.name == "conv_general_dilated" for step in graph.consumers(var))


def _skip_connection(context: Context, step: Step) -> Sequence[Step]:
    graph, result = context.graph, step.outvars[0]
    if not (is_relu(step) and context.is_inner_activation(result) and is_convolved(graph, result)):
        return ()
    readers, sums = graph.consumers(result), residual_sums(context.written)
    if len(readers) > 1 and all(rounding_of(reader) or reader.outvars[0] in sums for reader in readers):
        return widening(step, lambda x: halves.relu(context.half, halves.half_cotangent(context.half, x)))
    return ()


def _shared_operand(context: Context, step: Step) -> Sequence[Step]:
    def activation(product: Step) -> Atom:
        rounding = rounding_of(product)
        return (
            product.invars[rounding.half_gradients.index(True)] if rounding and any(rounding.half_gradients) else None
        )

    var = activation(step)
    readers = [r for r in context.graph.consumers(var) if activation(r) is var] if var else []
    if len(readers) < 2 or step is not readers[0]:
        return ()
    half = context.half
    copy = Var(var.aval.update(dtype=half))
    return [
        Rewrite(lambda x: [x.astype(half)], [var], [copy], step.source_info, step.ctx),
        *(r.replace(invars=[copy if x is var else x for x in r.invars]) for r in readers),
    ]


SKIP_CONNECTION = Rule(
    "skip connection", "a skip connection reads a convolution's rounded operand", {"custom_jvp_call"}, _skip_connection
)
SHARED_OPERAND = Rule(
    "shared operand", "the gradients of an operand that products share are summed in half", PRODUCTS, _shared_operand
)
