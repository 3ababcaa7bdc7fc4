"""`explain`: what runs in which dtype, and why."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Var

from mpjax._base.internals import scopes
from mpjax._base.paths import is_floating
from mpjax._base.policy import Policy, as_policy
from mpjax._reports.brevity import alike, foremost, left_out, merged_name, percent, quantity
from mpjax._reports.document import Block, Paragraph, Report, Row, Table
from mpjax._reports.memory import explain_step
from mpjax._reports.outline import KERNEL_NAMES, Outline, Product, low_precision_share
from mpjax._reports.source import Source
from mpjax._reports.subject import Argnums, Subject
from mpjax._training.compiled import Step
from mpjax._transform.api.wrapping import check_callable
from mpjax._transform.ir.graph import Rewrite
from mpjax._transform.ir.primitives import size
from mpjax._transform.ir.subsets import of_some, pick
from mpjax._transform.pipeline import SWITCHES

_ROWS = 30


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A pattern that has a fused kernel.

    Attributes:
        name: `"attention"`, `"cross-entropy"` or `"experts"`.
        fused: Whether the kernel runs.
        detail: What was recognised, or else why the pattern did not match.
        layer: The layer of its first product.
        source: The line that wrote that product.
    """

    name: str
    fused: bool
    detail: str
    layer: str
    source: Source | None


@dataclasses.dataclass(frozen=True)
class Change:
    """A use of a rule that rewrites part of the program, or a near miss.

    Attributes:
        rule: Its name, which `Policy(disable=...)` takes.
        applied: Whether it rewrites the program here.
        detail: What was recognised, or else why the pattern did not match.
        layer: The layer of its first product, or else its name scope.
        source: The line that wrote what it replaces.
    """

    rule: str
    applied: bool
    detail: str
    layer: str
    source: Source | None


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation(Report):
    """What `explain` returns. It prints as a table, in a terminal and in a notebook.

    Attributes:
        function: The function's name.
        policy: The policy.
        products: Each matmul and convolution, in the order in which they run.
        kernels: The fused kernels and the near misses.
        rewrites: The same for every rule that rewrites the program, the kernels included.
        flops: The products' FLOPs in the forward pass.
        low_precision_share: The part of those whose operands have 16 bits or fewer, from 0 to 1.
        saved_bytes: What the forward pass keeps for the backward pass, besides the arguments. None if there is
            nothing to differentiate, or JAX cannot.
        saved_bytes_f32: The same without mpjax.
    """

    function: str
    policy: Policy
    products: tuple[Product, ...]
    kernels: tuple[Kernel, ...]
    rewrites: tuple[Change, ...]
    flops: int
    low_precision_share: float
    saved_bytes: int | None
    saved_bytes_f32: int | None

    def _blocks(self, full: bool) -> Iterator[Block]:
        yield Paragraph(f"{self.function} under {self.policy!r}", "title")
        if not self.products:
            yield Paragraph("It has no matmuls or convolutions, so it runs as written.")
            return
        yield Paragraph(
            f"{percent(self.low_precision_share)} of {quantity(self.flops, 'FLOP')} in the forward pass is in low "
            f"precision: {sum(p.is_low_precision for p in self.products)} of {len(self.products)} products."
        )
        if self.saved_bytes is not None and self.saved_bytes_f32:
            mixed, plain = (quantity(n, "B", 1024) for n in (self.saved_bytes, self.saved_bytes_f32))
            ratio = self.saved_bytes / self.saved_bytes_f32
            yield Paragraph(f"Saved for the backward pass: {mixed}, beside {plain} in float32 ({ratio:.2f}x).")
        yield from self._products(full)
        yield from self._rewrites(full)

    def _products(self, full: bool) -> Iterator[Block]:
        def likeness(p: Product) -> Any:
            return p.source, p.operation, p.shapes, p.dtype, p.result, p.rule, p.kernel, p.why_not_fp8

        groups = alike(self.products, lambda p: p.layer, likeness, full)
        shown = foremost(groups, _ROWS, lambda g: (not g[0].is_low_precision, sum(p.flops for p in g)), full)
        rows = []
        for group in shown:
            first, flops = group[0], sum(p.flops for p in group)
            shapes = " ".join(f"[{','.join(map(str, shape))}]" for shape in first.shapes)
            cells = (
                merged_name(p.layer for p in group),
                str(first.source or ""),
                f"{first.operation} {shapes}",
                str(sum(p.runs for p in group)),
                quantity(flops),
                percent(flops / max(self.flops, 1)),
                f"{first.dtype} fused" if first.kernel else f"{first.dtype}->{first.result}",
                first.rule + (f"; not FP8, since it {first.why_not_fp8}" if first.why_not_fp8 else ""),
            )
            rows.append(Row(cells, "" if first.is_low_precision else "note"))
        yield Table("Products", ("layer", "source", "operation", ">runs", ">FLOPs", ">share", "dtype", "rule"), rows)
        yield from left_out(len(self.products) - sum(map(len, shown)), "more products")
        for rule, reason in {p.rule: p.reason for p in self.products}.items():
            yield Paragraph(f"{rule}: {reason}")

    def _rewrites(self, full: bool) -> Iterator[Block]:
        groups = alike(self.rewrites, lambda c: c.layer, lambda c: (c.rule, c.applied, c.detail, c.source), full)
        leading = {group[0].rule: group for group in reversed(groups) if group[0].applied}  # so that each rule shows

        def rank(group: list[Change]) -> Any:
            return group is leading.get(group[0].rule), group[0].rule in KERNEL_NAMES, not group[0].applied, len(group)

        shown, rows = foremost(groups, _ROWS * 2 // 3, rank, full), []
        for group in shown:
            first = group[0]
            verb = "fused" if first.rule in KERNEL_NAMES else "applied"
            outcome = ": ".join(filter(None, [verb if first.applied else f"not {verb}", first.detail]))
            cells = first.rule, merged_name(c.layer for c in group), str(first.source or ""), str(len(group)), outcome
            rows.append(Row(cells, "" if first.applied else "note"))
        if rows:
            yield Table("Kernels and other rewrites", ("rule", "layer", "source", ">count", "outcome"), rows)
            yield from left_out(len(self.rewrites) - sum(map(len, shown)), "more rewrites")
            yield from (Paragraph(f"{rule}: {about}") for rule, about in SWITCHES.items() if rule in leading)


def explain(
    fun: Callable[..., Any], policy: Policy | str = "bf16", *, argnums: Argnums = None, has_aux: bool | None = None
) -> Callable[..., Any]:
    """Shows what `autocast`, `value_and_grad` and the train steps would do with a function, from its shapes alone.

    Nothing is compiled or run, and no argument changes.

    Args:
        fun: A loss, or any other function or module. For a train step, the report is its peak memory.
        policy: A `Policy`, or its name.
        argnums: The arguments that hold the weights. By default they are those of the module that is or owns `fun`,
            or else the first argument.
        has_aux: Whether `fun` returns `(loss, aux)`. By default, a pair that starts with a scalar is taken for that.

    Returns:
        A function of the same arguments, for which `jax.ShapeDtypeStruct`s may stand, that gives an `Explanation`.

    Example:
        >>> import jax.numpy as jnp, mpjax
        >>> loss = lambda p, x: (jnp.tanh(x @ p["hidden"]) @ p["head"]).mean()
        >>> params = {"hidden": jnp.ones((8, 24)), "head": jnp.ones((24, 8))}
        >>> report = mpjax.explain(loss, mpjax.Policy(keep="head"))(params, jnp.ones((4, 8)))
        >>> [(product.layer, product.dtype, product.rule) for product in report.products]
        [('hidden', 'bf16', 'rounded'), ('head', 'f32', 'keep')]
        >>> report.low_precision_share
        0.5
    """
    check_callable("explain", fun)
    if isinstance(fun, Step):
        return explain_step(fun)
    settled = as_policy(policy)

    def explained(*args: Any, **kwargs: Any) -> Explanation:
        subject = Subject("explain", fun, settled, args, kwargs, argnums, has_aux)
        program = subject.plan(settled, with_scale=True)
        outline = Outline(program.plan, subject.weight_paths)
        products, rewrites = outline.products, tuple(_changes(outline))
        return Explanation(
            function=subject.name,
            policy=settled,
            products=products,
            kernels=tuple(Kernel(*vars(c).values()) for c in rewrites if c.rule in KERNEL_NAMES),
            rewrites=rewrites,
            flops=sum(product.flops for product in products),
            low_precision_share=low_precision_share(products),
            saved_bytes=_saved_bytes(program, subject),
            saved_bytes_f32=_saved_bytes(subject.results, subject),
        )

    return explained


def _changes(outline: Outline) -> Iterator[Change]:
    products = dict[Any, Any]()
    for product, decision, node in reversed(outline.entries.values()):
        products.update(dict.fromkeys([node, (node.parent, decision)], product))
    for node in outline.nodes:
        if isinstance(step := node.step, Rewrite) and step.rule:
            where = (first.layer, first.source) if (first := products.get(node)) else (node.scope, node.source())
            yield Change(step.rule, True, step.detail, *where)
        for miss in node.plan.misses if node.position[-1] == 0 else ():
            scope = "/".join(filter(None, [node.plan.site.scope, *scopes(miss.step)]))
            layer = getattr(products.get((node.parent, miss.step)), "layer", scope)
            yield Change(miss.rule, False, miss.why, layer, node.source(miss.step))


def _saved_bytes(run: Callable[..., Any], subject: Subject) -> int | None:
    """The size of the residuals of `jax.vjp`, but for those that are the arguments themselves."""

    def main(*arrays: Any) -> list[Any]:
        return [leaf for leaf in jax.tree.leaves(run(*arrays)[0]) if is_floating(leaf)]

    def residuals(arrays: Sequence[Any]) -> list[Any]:
        _, pullback = jax.vjp(of_some(main, arrays, subject.weights), *pick(arrays, subject.weights))
        return jax.tree.leaves(pullback)

    if not subject.weights:
        return None
    try:
        jaxpr = jax.make_jaxpr(residuals)(subject.call.arrays).jaxpr
    except (ValueError, NotImplementedError):  # an inference function may hold a while_loop or a callback
        return None
    saved: set[Any] = {var for var in jaxpr.outvars if isinstance(var, Var)} - {*jaxpr.invars, *jaxpr.constvars}
    return sum(size(var) * var.aval.dtype.itemsize for var in saved)
