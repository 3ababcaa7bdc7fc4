"""A scan whose body is a graph, so that passes can change it without tracing it again."""

import dataclasses
import types
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive

from mpjax._base.internals import scan_counts
from mpjax._transform.ir import nested
from mpjax._transform.ir.graph import Atom, Graph, Rewrite, Step, evaluate


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Loop(Rewrite):
    """A scan. Its operands are fixed, carried and sliced, in that order, and its results carried and stacked."""

    body: Graph
    fixed: int
    carried: int
    options: Any
    effects: Any = ()  # type: ignore[misc]
    primitive = Primitive("loop")

    @classmethod
    def of_scan(cls, eqn: Step) -> "Loop":
        """The same scan."""
        fixed, carried = scan_counts(eqn)
        options = types.MappingProxyType({name: eqn.params[name] for name in ("length", "reverse", "unroll")})
        parts = {"fixed": fixed, "carried": carried, "options": options, "effects": eqn.effects}
        body = nested.bodies(eqn)[0].graph
        return cls(list, eqn.invars, eqn.outvars, eqn.source_info, eqn.ctx, body=body, **parts)

    def __post_init__(self) -> None:
        object.__setattr__(self, "apply", self._run)

    @property
    def length(self) -> int:
        """The number of rounds. One that is symbolic counts as one."""
        return self.options["length"] if isinstance(self.options["length"], int) else 1

    @property
    def sliced(self) -> list[tuple[Atom, Atom]]:
        """Each sliced operand with the body's input for it."""
        return list(zip(self.invars, self.body.inputs))[self.fixed + self.carried :]

    @property
    def stacked(self) -> list[tuple[Atom, Atom]]:
        """Each stacked result with the body's output for it."""
        return list(zip(self.outvars, self.body.outputs))[self.carried :]

    def _run(self, *args: Any) -> Sequence[Any]:
        def body(carry: Sequence[Any], xs: Sequence[Any]) -> tuple[Any, Any]:
            results = evaluate(self.body, [*args[: self.fixed], *carry, *xs])
            return results[: self.carried], results[self.carried :]

        sliced = self.fixed + self.carried
        carry, ys = jax.lax.scan(body, list(args[self.fixed : sliced]), list(args[sliced:]), **self.options)
        return [*carry, *ys]
