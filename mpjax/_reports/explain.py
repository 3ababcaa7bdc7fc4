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
from mpjax._reports.outline import Outline, Product, low_precision_share
from mpjax._reports.source import Source
from mpjax._reports.subject import Argnums, Subject
from mpjax._transform.api.wrapping import check_callable
from mpjax._transform.ir.graph import Rewrite
from mpjax._transform.ir.primitives import size
from mpjax._transform.ir.subsets import of_some, pick

_ROWS = 30


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A pattern that has a fused kernel.

    Attributes:
        name: `"attention"` or `"cross-entropy"`.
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


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation(Report):
    """What `explain` returns. It prints as a table, in a terminal and in a notebook.

    Attributes:
        function: The function's name.
        policy: The policy.
        products: Each matmul and convolution, in the order in which they run.
        kernels: The fused kernels and the near misses.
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
        yield from self._kernels(full)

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

    def _kernels(self, full: bool) -> Iterator[Block]:
        groups = alike(self.kernels, lambda k: k.layer, lambda k: (k.name, k.fused, k.detail, k.source), full)
        shown = foremost(groups, _ROWS // 3, lambda group: (not group[0].fused, len(group)), full)
        rows = []
        for group in shown:
            first = group[0]
            outcome = f"{'fused' if first.fused else 'not fused'}: {first.detail}"
            cells = first.name, merged_name(k.layer for k in group), str(first.source or ""), str(len(group)), outcome
            rows.append(Row(cells, "" if first.fused else "note"))
        if rows:
            yield Table("Kernels", ("kernel", "layer", "source", ">count", "outcome"), rows)
            yield from left_out(len(self.kernels) - sum(map(len, shown)), "more kernels")


def explain(
    fun: Callable[..., Any], policy: Policy | str = "bf16", *, argnums: Argnums = None, has_aux: bool | None = None
) -> Callable[..., Explanation]:
    """Shows what `value_and_grad` and the train steps would do with a function, from its shapes alone.

    Nothing is compiled or run, and no argument changes. `autocast` differs only in fusing no kernels; pass
    `Policy(fuse=False)` to see that.

    Args:
        fun: A loss, or any other function or module.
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
    settled = as_policy(policy)

    def explained(*args: Any, **kwargs: Any) -> Explanation:
        subject = Subject("explain", fun, settled, args, kwargs, argnums, has_aux)
        program = subject.plan(settled, with_scale=True)
        outline = Outline(program.plan, subject.weight_paths)
        products = outline.products
        return Explanation(
            function=subject.name,
            policy=settled,
            products=products,
            kernels=tuple(_kernels(outline)),
            flops=sum(product.flops for product in products),
            low_precision_share=low_precision_share(products),
            saved_bytes=_saved_bytes(program, subject),
            saved_bytes_f32=_saved_bytes(subject.results, subject),
        )

    return explained


def _kernels(outline: Outline) -> Iterator[Kernel]:
    for node in outline.nodes:
        if isinstance(node.step, Rewrite) and (entries := outline.computed_by(node)):
            yield Kernel(node.step.rule, True, node.step.detail, entries[0].product.layer, entries[0].product.source)
        for miss in node.plan.misses if node.position[-1] == 0 else ():
            scope = "/".join(filter(None, [node.plan.site.scope, *scopes(miss.step)]))
            named = (e.product.layer for e in outline.entries.values() if e.decision is miss.step)
            yield Kernel(miss.rule, False, miss.why, next(named, scope), node.source(miss.step))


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
