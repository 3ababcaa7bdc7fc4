"""Products that are not layers. Rounding ruins them, so each kind has a rule that leaves it in float32.

No rule reads the number of rows, so a model rounds alike at every batch size.
"""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from mpjax._base.policy import Policy
from mpjax._transform.analysis.cancellation import cancelling_products
from mpjax._transform.analysis.demands import Demand, Demands
from mpjax._transform.analysis.facts import Fact, Facts
from mpjax._transform.analysis.recurrences import recurrent_products
from mpjax._transform.analysis.selectors import is_identity, is_table_of_signs
from mpjax._transform.ir.graph import Atom, Graph, Step
from mpjax._transform.ir.nested import Path
from mpjax._transform.ir.primitives import (
    ANNOTATIONS,
    LAYOUT,
    MOVES,
    PRODUCTS,
    RANKINGS,
    count,
    depth,
    dot_dimensions,
    free_axes,
    is_product,
)
from mpjax._transform.rules.precision import Reason

# Coordinates, angles and times are at most this many. No hidden layer is so narrow.
_NARROW = 16
_MAX_EXPERTS = 512
# Up to here a choice among fewer things than there are features is taken for routing. Bytes are a vocabulary of 256.
_FEW = 128

_REARRANGES = ANNOTATIONS | LAYOUT | MOVES | {"convert_element_type", "gather", "stop_gradient"}
_POLYNOMIAL = _REARRANGES | {"abs", "add", "div", "integer_pow", "mul", "neg", "pow", "reduce_sum", "sqrt", "square"}
_SIGNAL = _POLYNOMIAL | {"complex", "fft", "imag", "real", "sub"}

# Products in nested programs, with the rule that an analysis of the program around them found to apply.
Marks = frozenset[tuple[Reason, Path]]


def find_marks(graph: Graph, inputs: tuple[Fact, ...], inherited: Marks) -> Marks:
    """What the analyses that see across calls and loops find in `graph`, with what they found around it."""
    found = {Reason.CANCELLATION: cancelling_products(graph, inputs), Reason.RECURRENCE: recurrent_products(graph)}
    return inherited | {(reason, path) for reason, paths in found.items() for path in paths}


def marks_inside(marks: Marks, step: Step) -> Marks:
    """Those that belong to the program that `step` holds."""
    return frozenset((reason, path[1:]) for reason, path in marks if path[0] is step)


class Sensitivity(NamedTuple):
    """Tells which rule, if any, leaves a product of one graph in float32."""

    graph: Graph
    facts: Facts
    demands: Demands
    marks: Marks
    policy: Policy

    def of(self, step: Step) -> Reason | None:
        """The first rule that applies to `step` and that the policy has not turned off."""
        rules = {
            Reason.CANCELLATION: self._compares_directions,
            Reason.RECURRENCE: None,
            Reason.SELECTION: self._only_selects,
            Reason.MAGNIFICATION: self._is_magnified,
            Reason.ROUTER: self._routes,
        }
        for reason, applies in rules.items():
            if not self.policy.disables(reason.rule) and (
                (reason, (step,)) in self.marks or (applies and applies(step))
            ):
                return reason
        return None

    def _compares_directions(self, step: Step) -> bool:
        """A cosine is one less half a squared distance. Under a softmax, as in contrastive logits, it is a score."""
        demand, result = self.demands[step.outvars[0]], step.outvars[0]
        if step.primitive.name != "dot_general" or demand & (Demand.MAGNIFIED | Demand.RANKED) == Demand.MAGNIFIED:
            return False
        is_cosine = all(self._norms(atom, 7) for atom in step.invars) or any(
            reader.primitive.name == "div" and len(self._norms(reader.invars[1], 7)) > 1
            for reader in self.graph.consumers(result)
        )
        if not is_cosine:
            return False
        signs = self._readers(result, _REARRANGES | {"div", "mul", "neg", "reduce_max", "reduce_sum", "select_n"})
        from_one = any(r.primitive.name in ("add", "sub") and any(hasattr(x, "val") for x in r.invars) for r in signs)
        return from_one or Demand.RANKED in demand or not (free_axes(step, 0) or free_axes(step, 1))

    def _norms(self, atom: Atom, steps: int, under_root: bool = False) -> set[Step]:
        """The sums under a square root by which `atom` was just scaled."""
        step = self.graph.producer(atom)
        if step is None or not steps:
            return set()
        name = step.primitive.name
        if name == "reduce_sum":
            return {step} if under_root else set()
        if name not in _REARRANGES and name not in ("add", "div", "max", "mul", "rsqrt", "sqrt"):
            return set()
        under_root |= name in ("rsqrt", "sqrt")
        return set().union(*(self._norms(operand, steps - 1, under_root) for operand in step.invars))

    def _only_selects(self, step: Step) -> bool:
        """What goes straight into a rounded product, as an embedding or a dispatch does, is rounded there anyway."""
        if not any(map(self._is_selector, step.invars[:2])):
            return False
        demand = self.demands[step.outvars[0]]
        if Demand.OPERAND not in demand or demand & (Demand.DIFFERENCE | Demand.LOGARITHM | Demand.SINE):
            return True
        return any(map(self.of, self._next_products(step, _REARRANGES)))

    def _is_selector(self, atom: Atom) -> bool:
        fact = self.facts.of(atom)
        if fact.selects or fact.constant is None:
            return fact.selects and not is_identity(fact.constant)
        constant: Any = fact.constant
        while constant.eqn and constant.eqn.primitive.name in _REARRANGES:
            constant = constant.operands[0]
        return is_table_of_signs(constant)

    def _is_magnified(self, step: Step) -> bool:
        demand = self.demands[step.outvars[0]]
        if demand & (Demand.LOGARITHM | Demand.SINE) and depth(step) <= _NARROW:
            return True
        is_fixed = any(map(self._is_fixed, step.invars[:2]))
        if not is_fixed and Demand.LOGARITHM not in demand:  # only positive data has a logarithm: no layer is meant
            return False
        if not all(map(self._is_raw, step.invars[:2])):
            return False
        # A Fourier transform by matmul comes before the filter bank that the logarithm reads.
        later = self._next_products(step, _SIGNAL)
        return bool(demand & (Demand.LOGARITHM | Demand.SINE)) or any(map(self._is_magnified, later))

    def _is_fixed(self, atom: Atom) -> bool:
        steps = self.graph.producers(self.graph.upstream([atom], lambda var: self.graph.producer(var, *LAYOUT)))
        return bool(self.facts.of(atom).constant) or any(s.primitive.name == "stop_gradient" for s in steps)

    def _is_raw(self, atom: Atom, products: int = 3) -> bool:
        """Whether no layer lies upstream: at most a few fixed transforms, with their magnitudes and powers."""
        if not self.facts.of(atom).activation:
            return True
        near = self.graph.upstream([atom], lambda x: self.facts[x].activation and self.graph.producer(x, *_SIGNAL))
        for var in near:
            step = self.graph.producer(var)
            if not self.facts[var].activation or (step and step.primitive.name in _SIGNAL):
                continue
            if not (step and products and is_product(step) and any(map(self._is_fixed, step.invars[:2]))):
                return False
            if not all(self._is_raw(operand, products - 1) for operand in step.invars):
                return False
        return True

    def _routes(self, step: Step) -> bool:
        """A near tie among experts sends a token down another path. Among words or classes it costs nothing."""
        result = step.outvars[0]
        if step.primitive.name != "dot_general" or Demand.RANKED not in self.demands[result]:
            return False
        a, b = (self.facts.of(atom).activation for atom in step.invars)
        is_transposed = any(reader.primitive.name == "transpose" for reader in self.graph.consumers(result))
        side = int(a) if a != b else int(bool(free_axes(step, 1)) and not is_transposed)
        experts = count(step.invars[side].aval.shape[axis] for axis in free_axes(step, side))
        if experts > _MAX_EXPERTS or (dot_dimensions(step)[1][0] and a and b):
            return False
        scores = self.graph.downstream([result], lambda s: not is_product(s) and s.primitive.name not in RANKINGS)
        rankings = [s for var in scores for s in self.graph.consumers(var) if s.primitive.name in RANKINGS]
        chosen = self.graph.downstream([var for s in rankings for var in s.outvars], lambda s: not is_product(s))
        if any(is_product(reader) for var in chosen for reader in self.graph.consumers(var)):
            return True
        # A policy that is sampled from must round as it does in training, where nothing ranks it.
        drawn = self.graph.upstream(
            [s.invars[0] for s in rankings], lambda x: x in scores or not self.facts[x].activation
        )
        if any(self.graph.producer(var, "random_bits") for var in drawn):
            return False
        return experts < depth(step) if experts <= _FEW else 4 * experts <= depth(step)

    def _next_products(self, step: Step, through: Collection[str]) -> Iterator[Step]:
        return (reader for reader in self._readers(step.outvars[0], through) if reader.primitive.name in PRODUCTS)

    def _readers(self, atom: Atom, through: Collection[str]) -> Iterator[Step]:
        """The steps that read `atom`, or what the primitives in `through` make of it."""
        near = self.graph.downstream([atom], lambda step: step.primitive.name in through)
        return (step for var in near for step in self.graph.consumers(var))
