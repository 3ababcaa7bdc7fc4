"""The call that a report is about, as a pure function that can be planned under any policy."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from mpjax._base.cast import cast_leaves
from mpjax._base.dtypes import BF16, F32
from mpjax._base.errors import as_flag
from mpjax._base.paths import is_array, is_floating
from mpjax._base.policy import Policy
from mpjax._transform.api.arguments import Call, separate, unbind
from mpjax._transform.api.program import Program, plan_call
from mpjax._transform.api.selection import select
from mpjax._transform.ir.subsets import pick
from mpjax._transform.ops.scaling import scaled
from mpjax._transform.rules.loss.weighted_sum import AUXILIARY
from mpjax._transform.rules.plan import SharedPlans

Argnums = Any  # None, a number, an `nnx.DiffState`, or a sequence of those


class Subject:
    """A function and its arguments. Running it never changes the caller's objects.

    Attributes:
        call: The pure function, with its arrays and their paths.
        weights: The positions, among those arrays, of the ones to differentiate.
    """

    def __init__(
        self,
        caller: str,
        fun: Callable[..., Any],
        policy: Policy,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        argnums: Argnums,
        has_aux: bool | None,
    ) -> None:
        self._caller, self._arguments = caller, len(args)
        self._has_aux = None if has_aux is None else as_flag(caller, "has_aux", has_aux)
        self.name = getattr(getattr(fun, "func", fun), "__name__", type(fun).__name__)
        method, owner = unbind(fun)
        self.call = Call(method, (owner, *args), kwargs)
        if argnums is None:
            owned = [] if isinstance(fun, functools.partial) else self._floating([(0, None)])
            self.weights = owned or self._floating([(1, None)] if args else [])
        else:
            self.weights = self._floating([(1 + i, kinds) for i, kinds in select(caller, argnums, len(args))])
        if policy.param == BF16:  # a step computes on the float32 view of such weights
            stored = [i for i in self.weights if self.call.arrays[i].dtype == BF16]
            self.call.arrays = tuple(cast_leaves(self.call.arrays, stored, F32)) if stored else self.call.arrays

    def plan(
        self, policy: Policy, observer: Callable[..., Sequence[Any]] | None = None, *, with_scale: bool = False
    ) -> Program:
        """The program that `value_and_grad` would run. It returns the main result and the auxiliary ones.

        A float16 step has its loss scale in the program, as `with_scale` does. A trial scales the cotangent instead.
        """

        def results(*arrays: Any) -> tuple[Any, Any]:
            main, others = self.results(*arrays)
            has_scale = with_scale and policy.half == np.float16 and is_loss(main)
            return scaled(main, np.float32(1)) if has_scale else main, others

        return plan_call(
            results,
            self.call.arrays,
            self.call.paths,
            policy,
            named=True,
            scheduled=True,
            observer=observer,
            shared=SharedPlans(),
        )

    def results(self, *arrays: Any) -> tuple[Any, Any]:
        """The loss, or the whole result if there is none; and `(aux, changed NNX variables)`."""
        result, changed = self.call(*arrays)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if self._has_aux and not is_pair:
            raise TypeError(
                f"{self._caller}: has_aux=True, so the function must return a pair, "
                f"but it returned {'one array' if is_array(result) else f'a {type(result).__name__}'}."
            )
        has_aux = is_pair and is_loss(result[0]) if self._has_aux is None else self._has_aux
        main, aux = result if has_aux else (result, None)
        others, template = separate((aux, changed), lambda leaf: isinstance(leaf, jax.core.Tracer))
        return main, template.fill(jax.lax.stop_gradient(checkpoint_name(others, AUXILIARY)))

    @property
    def weight_paths(self) -> Sequence[str]:
        """The path of each weight."""
        return pick(self.call.paths, self.weights)

    def label(self, position: int) -> str:
        """The path of an array; for one that is an argument by itself, which argument."""
        holders = (i for i in range(self._arguments) if position in self._floating([(1 + i, None)]))
        return self.call.paths[position] or next((f"args[{i}]" for i in holders), "a keyword argument")

    def _floating(self, arguments: Sequence[tuple[int, Any]]) -> list[int]:
        found = {position for chosen in arguments for position in jax.tree.leaves(self.call.positions(*chosen))}
        return [position for position in sorted(found) if is_floating(self.call.arrays[position])]


def is_loss(result: Any) -> bool:
    """Whether `result` is one floating number."""
    return is_floating(result) and result.shape == ()
