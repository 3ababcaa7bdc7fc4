"""A plan laid out flat: each step at any depth, and each product as plain data."""

import dataclasses
import math
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from mpjax._base.dtypes import short_name
from mpjax._base.internals import scopes
from mpjax._reports.source import Source, source_of
from mpjax._transform.ir.primitives import flops
from mpjax._transform.ops.product import written_product
from mpjax._transform.pipeline import RULES
from mpjax._transform.rules.plan import Plan
from mpjax._transform.rules.precision import Decision, Reason, decisions_in, line_name

_OPERATIONS = {"dot_general": "matmul", "conv_general_dilated": "conv", "ragged_dot_general": "ragged dot"}
KERNEL_NAMES = frozenset(rule.name for rule in RULES if rule.is_kernel)
_IN_KERNEL = "is in a fused kernel, which runs in bfloat16"


@dataclasses.dataclass(frozen=True)
class Product:
    """One matmul or convolution.

    Attributes:
        layer: The path of its weight, or else its name scope, or else its line. `keep=` is searched in this.
        scope: Its name scope.
        paths: All the arguments that feed it.
        source: The line that wrote it.
        operation: `"matmul"`, `"conv"` or `"ragged dot"`.
        shapes: Those of its two operands.
        runs: How often it runs, over scan steps and shards. Each `cond` branch and `while` body counts once.
        flops: Its multiplications and additions in the forward pass, over all runs.
        dtype: The type of its operands as they are multiplied.
        result: The type in which the result leaves the kernel; None inside a fused kernel.
        rule: A short name for `reason`, such as `"rounded"` or `"keep"`.
        reason: Why it runs in `dtype`.
        kernel: The fused kernel that computes it, if any.
        why_not_fp8: Under `"fp8"`, why it is rounded only to bfloat16.
    """

    layer: str
    scope: str
    paths: tuple[str, ...]
    source: Source | None
    operation: str
    shapes: tuple[tuple[int, ...], ...]
    runs: int
    flops: int
    dtype: str
    result: str | None
    rule: str
    reason: str
    kernel: str | None
    why_not_fp8: str | None = None

    @property
    def is_low_precision(self) -> bool:
        """Whether its operands have 16 bits or fewer."""
        return self.dtype in ("bf16", "f16") or self.dtype.startswith(("fp8", "float8", "int8", "uint8"))


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One step, with the chain of steps that hold it.

    Attributes:
        position: The index of each of those and of the step itself, outermost first.
        runs: How often it runs, as far as shapes tell.
    """

    plan: Plan
    step: Any
    parent: "Node | None"
    position: tuple[int, ...]
    runs: int

    @property
    def chain(self) -> list["Node"]:
        """This node, and then those around it."""
        return [self, *(self.parent.chain if self.parent else ())]

    @property
    def scope(self) -> str:
        """Its name scope."""
        return "/".join(filter(None, [self.plan.site.scope, *scopes(self.step)]))

    def scans_over(self, path: str) -> bool:
        """Whether a scan around the step takes a new slice of that argument in each round, as over stacked layers."""
        scans = [node.plan.site for node in self.chain if node.plan.site.carried is not None]
        return any(path in fact.paths for site in scans for fact in site.inputs[site.fixed + (site.carried or 0) :])

    def source(self, step: Any = None) -> Source | None:
        """The line that wrote the step, or a `step` that it stands for."""
        return source_of([step or self.step, *(node.step for node in self.chain[1:])])


class Entry(NamedTuple):
    """A product, with the decision that it describes and the step that computes it."""

    product: Product
    decision: Decision
    node: Node


class Outline:
    """The steps and products of a plan, in the order in which they run.

    Attributes:
        nodes: Every step of every program that holds products.
        entries: Each product, under a key that it has in the plan of any policy.
    """

    def __init__(self, plan: Plan, weight_paths: Collection[str]) -> None:
        self.nodes = list(_walk(plan, None, 1))
        self.entries: dict[Any, Entry] = {}
        weights, seen = set(weight_paths), Counter[Any]()
        for node in self.nodes:
            for decision in _decisions(node):
                product = _describe(decision, node, kernel_of(node.step), weights)
                key = product.operation, product.scope, product.paths, product.shapes
                seen[key] += 1
                self.entries[key, seen[key]] = Entry(product, decision, node)

    def computed_by(self, node: Node) -> list[Entry]:
        """The products that `node` itself computes."""
        return [entry for entry in self.entries.values() if entry.node is node]

    def within(self, node: Node) -> list[Entry]:
        """The products that `node` computes, at any depth."""
        return [entry for entry in self.entries.values() if node in entry.node.chain]

    @property
    def products(self) -> tuple[Product, ...]:
        """The plain data of each entry."""
        return tuple(entry.product for entry in self.entries.values())


def kernel_of(step: Any) -> str | None:
    """The name of the fused kernel that `step` is, if it is one."""
    return step.rule if getattr(step, "rule", None) in KERNEL_NAMES else None


def low_precision_share(products: Collection[Product]) -> float:
    """The share of FLOPs whose operands have 16 bits or fewer."""
    return sum(p.flops for p in products if p.is_low_precision) / max(sum(p.flops for p in products), 1)


def _walk(plan: Plan, parent: Node | None, runs: int) -> Iterator[Node]:
    for index, step in enumerate(plan.graph.steps):
        node = Node(plan, step, parent, (*(parent.position if parent else ()), index), runs)
        yield node
        for child in plan.children.get(step, ()):
            yield from _walk(child, node, runs * _repeats(step))


def _repeats(step: Any) -> int:
    if step.primitive.name == "shard_map":
        return math.prod(step.params["mesh"].shape[axis] for axis in step.params["newly_manual_axes"])
    return step.params["length"] if step.primitive.name == "scan" else 1


def _decisions(node: Node) -> list[Decision]:
    step = node.step
    # An autocast inside the function has made its own decision, which the equation carries.
    if written := written_product(step.primitive, getattr(step, "params", {})):
        eqn = step.replace(primitive=written.primitive, params=dict(written.params))
        return [Decision(eqn, Reason.INNER_AUTOCAST, step.params["rounding"], node.scope, (), frozenset())]
    return decisions_in(step)


def _describe(decision: Decision, node: Node, kernel: str | None, weights: Collection[str]) -> Product:
    eqn, rounding = decision.eqn, decision.rounding
    operands = [atom.aval for atom in eqn.invars[:2]]
    if rounding:
        dtype = "fp8" if rounding.fp8 and not kernel else short_name(rounding.half)
    else:
        dtype = short_name(max((aval.dtype for aval in operands), key=lambda dtype: dtype.itemsize))
    named = [path for path in decision.paths if path in weights and not path.isdigit()]  # not just a place in a list
    names = [*named, decision.scope, *decision.paths, line_name(eqn)]
    return Product(
        layer=next(filter(None, names), ""),
        scope=decision.scope,
        paths=decision.paths,
        source=node.source(eqn),
        operation=_OPERATIONS[eqn.primitive.name],
        shapes=tuple(tuple(aval.shape) for aval in operands),
        runs=node.runs,
        flops=flops(eqn) * node.runs,
        dtype=dtype,
        result=None if kernel else short_name(rounding.result if rounding else eqn.outvars[0].aval.dtype),
        rule=decision.reason.rule,
        reason=decision.reason.value,
        kernel=kernel,
        why_not_fp8=decision.why_not_fp8 or (_IN_KERNEL if kernel and rounding and rounding.fp8 else None),
    )
