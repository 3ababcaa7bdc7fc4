"""A scan whose body is a graph, so that passes can change it without tracing it again."""

import dataclasses
import types
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, Var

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
        """A stack of a carried value is written first in each round, so that XLA may then overwrite the value."""
        sliced, stacked = self.fixed + self.carried, self.body.outputs[self.carried :]
        carried = enumerate(self.body.inputs[self.fixed : sliced])
        places = {var: i for i, var in carried if getattr(var.aval, "dtype", None) == jnp.float32}
        early = {j: places[x] for j, x in enumerate(stacked) if isinstance(x, Var) and x in places}

        def body(state: Any, given: Any) -> tuple[Any, Any]:
            (carry, stacks), (index, xs) = state, given
            for j, i in early.items():
                stack = jax.lax.dynamic_update_index_in_dim(stacks[j], carry[i], index, 0)
                carry[i], stacks[j] = jax.lax.optimization_barrier((carry[i], stack))
            results = evaluate(self.body, [*args[: self.fixed], *carry, *xs])
            ys = {j: y for j, y in enumerate(results[self.carried :]) if j not in early}
            return (results[: self.carried], stacks), ys

        carry, length = list(args[self.fixed : sliced]), self.options["length"]
        stacks = {j: jnp.zeros_like(jax.lax.broadcast(carry[i], (length,))) for j, i in early.items()}
        given = jnp.arange(length) if early else None, list(args[sliced:])
        (carry, stacks), ys = jax.lax.scan(body, (carry, stacks), given, **self.options)
        return [*carry, *((ys | stacks)[j] for j in range(len(stacked)))]
