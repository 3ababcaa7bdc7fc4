"""Keeps large float32 values and cotangents out of memory where a half copy is made anyway.

XLA writes a value to memory when several kernels read it. If one of those is a product, which reads a rounded copy,
the others can often read that copy too.
"""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence

from jax.extend.core import Var

from mpjax._base.dtypes import F32
from mpjax._base.internals import is_relu
from mpjax._transform.analysis.facts import Facts
from mpjax._transform.analysis.streams import is_deviation, norm_inputs, residual_sums
from mpjax._transform.ir.graph import Atom, Graph, Rewrite, Step, as_written
from mpjax._transform.ir.primitives import LAYOUT, MOVES, size
from mpjax._transform.ops import epilogues as operations
from mpjax._transform.ops import halves
from mpjax._transform.rules.epilogues import Epilogues, Replacement, is_row
from mpjax._transform.rules.pooling import indexed_max_pool
from mpjax._transform.rules.precision import Decision, frozen_by_scope

# After any other step XLA would store a costly part of the derivative, to spare the bias's gradient repeating it.
_CHEAP_TO_TRANSPOSE = LAYOUT | MOVES | {"add", "mul"}


def narrow(graph: Graph, decisions: dict[Step, Decision], facts: Facts, kernels: Collection[Step]) -> Graph:
    """`graph` with the casts in place. A product that gets new operands moves to its new key in `decisions`.

    Args:
        graph: The program.
        decisions: What its products do.
        facts: Where its values come from.
        kernels: Fused steps that round their first three operands.
    """
    if not any(decision.rounding for decision in decisions.values()):
        return graph
    narrower = _Narrower(graph, decisions, facts, kernels)
    return dataclasses.replace(graph, steps=[new for step in graph.steps for new in narrower.steps_for(step)]).pruned()


class _Narrower:
    def __init__(self, graph: Graph, decisions: dict[Step, Decision], facts: Facts, kernels: Collection[Step]) -> None:
        self.graph, self.decisions, self.facts, self.kernels = graph, decisions, facts, kernels
        self.rounded = {step: decision.rounding for step, decision in decisions.items() if decision.rounding}
        self.half = next(iter(self.rounded.values())).half
        self.sums, self.normalised = residual_sums(graph), norm_inputs(graph)
        epilogues = Epilogues(graph, facts, self.rounded, self.half, self.normalised)
        self.rules = self._pool, epilogues.activation, epilogues.convolution_sum, self._relu, self._sum
        self.copies: dict[Var, dict[Step, Var]] = {}

    def steps_for(self, step: Step) -> Iterator[Step]:
        if step in self.rounded:
            yield from self._sharing_copies(step)
        elif self._is_inner_activation(step) and (found := self._replacement(step)):
            fun, operands = found
            yield Rewrite.of(step, lambda *args: [fun(*args).astype(F32)], operands)
        else:
            yield step

    def _replacement(self, step: Step) -> Replacement | None:
        return next(filter(None, (rule(step) for rule in self.rules)), None)

    def _is_inner_activation(self, step: Step) -> bool:
        if isinstance(step, Rewrite) or len(step.outvars) != 1 or step.outvars[0] in self.graph.returned:
            return False
        result = step.outvars[0]
        return (
            self.facts[result].activation and getattr(result.aval, "dtype", None) == F32 and not frozen_by_scope(step)
        )

    def _sharing_copies(self, step: Step) -> Iterator[Step]:
        operands = list(step.invars)
        for i, var in enumerate(operands[:2]):
            readers = [r for r in self.graph.consumers(var) if r in self.rounded] if isinstance(var, Var) else []
            if len(readers) > 1 and self.rounded[step].half_gradients[i]:
                if var not in self.copies:
                    self.copies[var] = {reader: Var(var.aval.update(dtype=self.half)) for reader in readers}
                    copy = functools.partial(halves.copies, self.half, len(readers))
                    yield Rewrite(copy, [var], list(self.copies[var].values()), step.source_info, step.ctx)
                operands[i] = self.copies[var][step]
        new = step.replace(invars=operands)
        self.decisions[new] = self.decisions.pop(step)
        yield new

    def _is_convolved(self, var: Var) -> bool:
        readers = self.graph.consumers(var)
        return any(step in self.rounded and step.primitive.name == "conv_general_dilated" for step in readers)

    def _pool(self, step: Step) -> Replacement | None:
        pool = (
            step.primitive.name == "reduce_window_max"
            and self._is_convolved(step.outvars[0])
            and indexed_max_pool(step)
        )
        narrowed = functools.partial(halves.half_cotangent, self.half)
        return (lambda x: narrowed(pool(narrowed(x))), step.invars) if pool else None

    def _relu(self, step: Step) -> Replacement | None:
        """A skip connection reuses the rounded copy that a convolution reads."""
        readers = self.graph.consumers(step.outvars[0])
        only_skips = len(readers) > 1 and all(reader in self.rounded or reader in self.sums for reader in readers)
        if is_relu(step) and only_skips and self._is_convolved(step.outvars[0]):
            return functools.partial(halves.relu, self.half), step.invars
        return None

    def _sum(self, step: Step) -> Replacement | None:
        if step.primitive.name != "add":
            return None
        (first, second), result = step.invars, step.outvars[0]
        if parts := self._batch_norm(step):
            return halves.standardised, parts
        rounding = self.rounded.get(self.graph.producer(first))
        is_bias = rounding and rounding.result == self.half and size(second) < size(result)
        readers = self.graph.consumers(result)
        if (
            is_bias
            and is_row(second, result)
            and all(r in self.kernels and result not in r.invars[3:] for r in readers)
        ):
            return functools.partial(operations.biased, self.half), step.invars
        is_cheap = len(readers) == 1 and readers[0].primitive.name in _CHEAP_TO_TRANSPOSE
        if is_bias and is_cheap and size(first) == size(result):
            return functools.partial(halves.plus_bias, self.half), step.invars
        # Only a stream that is normalised: in one that takes many small steps, rounding would swallow them.
        is_stream = (
            step in self.sums and result in self.normalised and all(self.facts.of(x).activation for x in step.invars)
        )
        scaled = self.graph.producer(first, "mul")
        ends_norm = scaled and any(is_deviation(self.graph, x) for x in scaled.invars) and size(second) < size(result)
        is_activated = ends_norm and any(reader.primitive.name in ("logistic", "mul") for reader in readers)
        if is_bias or is_stream or is_activated:
            return lambda *args: halves.half_cotangent(self.half, as_written(step, args)[0]), step.invars
        return None

    def _batch_norm(self, step: Step) -> Sequence[Atom] | None:
        scaled = self.graph.producer(step.invars[0], "mul")
        centred = scaled and self.graph.producer(scaled.invars[0], "sub")
        if not (scaled and centred):
            return None
        x, *statistics = parts = [*centred.invars, scaled.invars[1], step.invars[1]]
        return parts if len({atom.aval.shape for atom in statistics}) == 1 and size(statistics[0]) < size(x) else None
