"""Products that are not layers. Rounding ruins them, so each kind has a rule that leaves it in float32.

No rule reads the number of rows, so a model rounds alike at every batch size.
"""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from mpjax._base.policy import Policy
from mpjax._transform.analysis.cancellation import cancelling_products
from mpjax._transform.analysis.demands import Demand, Demands
from mpjax._transform.analysis.facts import Fact, Facts
from mpjax._transform.analysis.recurrences import recurrent_products, source
from mpjax._transform.analysis.selectors import REARRANGES, is_identity, is_stencil, is_table_of_signs
from mpjax._transform.ir.graph import Atom, Graph, Step
from mpjax._transform.ir.nested import Path
from mpjax._transform.ir.primitives import (
    LAYOUT,
    PRODUCTS,
    RANKINGS,
    count,
    depth,
    dot_dimensions,
    free_axes,
    is_product,
    size,
)
from mpjax._transform.rules.precision import Reason

# Coordinates, angles and times are at most this many. No hidden layer is so narrow.
_NARROW = 16
_MAX_EXPERTS = 512
# Up to here a choice among fewer things than there are features is taken for routing. Bytes are a vocabulary of 256.
_FEW = 128
# A convolution that makes at most so many channels from each single one is a filter, as a blur or Sobel's pair is.
_FILTERS = 4

_POLYNOMIAL = REARRANGES | {"abs", "add", "div", "integer_pow", "mul", "neg", "pow", "reduce_sum", "sqrt", "square"}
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
            Reason.CANCELLATION: self._cancels,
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

    def _cancels(self, step: Step) -> bool:
        """The cases that no sum of monomials shows, because the data is stacked, or is summed in a loop."""
        if step.primitive.name == "conv_general_dilated":
            return self._filters_before_a_difference(step)
        demand = self.demands[step.outvars[0]] & (Demand.DIFFERENCE | Demand.OPERAND | Demand.MAGNIFIED)
        first, second = (source(self.graph, atom) for atom in step.invars[:2])
        return (demand == Demand.DIFFERENCE and first is second) or self._compares_directions(step)

    def _filters_before_a_difference(self, step: Step) -> bool:
        if step.primitive.name != "conv_general_dilated":
            return False
        outputs, inputs = (step.invars[1].aval.shape[axis] for axis in step.params["dimension_numbers"].rhs_spec[:2])
        if count([inputs]) > 1 or count([outputs]) > _FILTERS * step.params["feature_group_count"]:
            return False
        if Demand.DIFFERENCE in self.demands[step.outvars[0]] or is_stencil(self.facts.of(step.invars[1]).constant):
            return True
        return any(map(self._filters_before_a_difference, self._next_products(step, REARRANGES)))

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
        signs = self._readers(result, REARRANGES | {"div", "mul", "neg", "reduce_max", "reduce_sum", "select_n"})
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
        if name not in REARRANGES and name not in ("add", "div", "max", "mul", "rsqrt", "sqrt"):
            return set()
        under_root |= name in ("rsqrt", "sqrt")
        return set().union(*(self._norms(operand, steps - 1, under_root) for operand in step.invars))

    def _only_selects(self, step: Step) -> bool:
        """What goes straight into a rounded product, as an embedding or a dispatch does, is rounded there anyway."""
        on_data = not any(self.facts.of(atom).activation for atom in step.invars)  # else weights may be experts' gates
        if not any(self._is_selector(atom, weighted=on_data) for atom in step.invars[:2]):
            return False
        demand = self.demands[step.outvars[0]]
        if Demand.OPERAND not in demand or demand & (Demand.DIFFERENCE | Demand.LOGARITHM | Demand.SINE):
            return True
        return any(map(self.of, self._next_products(step, REARRANGES)))

    def _is_selector(self, atom: Atom, *, weighted: bool) -> bool:
        fact = self.facts.of(atom)
        if fact.selects or is_table_of_signs(fact.constant):
            return not is_identity(fact.constant)
        step = self.graph.producer(atom, "convert_element_type", "div", "mul", "transpose")
        if step is None or not weighted:
            return atom.aval.dtype == bool and atom in self.graph.inputs
        # Its rows may be masked, or divided by their counts. A matrix of weights under a mask is a layer.
        whole = [operand for operand in step.invars if size(operand) == size(atom)]
        return len(whole) == 1 and self._is_selector(whole[0], weighted=True)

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
        """Whether it is a constant, is frozen, or is drawn at random and not learned."""
        fact = self.facts.of(atom)
        steps = self.graph.producers(self.graph.upstream([atom], lambda var: self.graph.producer(var, *LAYOUT)))
        if fact.constant or any(s.primitive.name == "stop_gradient" for s in steps):
            return True
        origins: Any = {} if fact.activation else self.graph.upstream([atom])
        is_drawn = any(self.graph.producer(x, "random_bits") for x in origins)
        return is_drawn and not any(x.aval.ndim > 1 and x in self.graph.inputs for x in origins)

    def _is_raw(self, atom: Atom, products: int = 3) -> bool:
        """Whether no layer lies upstream: at most a few fixed transforms, with their magnitudes and powers."""
        if not self.facts.of(atom).activation:
            return True
        # A spectrum counts as raw even if a network made the wave, as in a vocoder's loss.
        through = _SIGNAL - {"fft"}
        near = self.graph.upstream([atom], lambda x: self.facts[x].activation and self.graph.producer(x, *through))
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
        draws = [
            s.invars[0] for var in (*scores, *chosen) for s in self.graph.consumers(var) if s.primitive.name == "argmax"
        ]
        drawn = self.graph.upstream(
            draws, lambda x: x is not result and (x in scores or x in chosen or not self.facts[x].activation)
        )
        if any(self.graph.producer(var, "random_bits") for var in drawn):
            return False
        if any(s.primitive.name == "top_k" for s in rankings):
            return experts <= max(_FEW, depth(step))
        return experts < depth(step) if experts <= _FEW else 4 * experts <= depth(step)

    def _next_products(self, step: Step, through: Collection[str]) -> Iterator[Step]:
        return (reader for reader in self._readers(step.outvars[0], through) if reader.primitive.name in PRODUCTS)

    def _readers(self, atom: Atom, through: Collection[str]) -> Iterator[Step]:
        """The steps that read `atom`, or what the primitives in `through` make of it."""
        near = self.graph.downstream([atom], lambda step: step.primitive.name in through)
        return (step for var in near for step in self.graph.consumers(var))
