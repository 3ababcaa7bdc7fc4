"""`value_and_grad` and `grad`."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from mpjax._base.dtypes import BF16, F32
from mpjax._base.errors import as_flag
from mpjax._base.paths import is_array
from mpjax._base.policy import Policy, as_policy
from mpjax._transform.api.arguments import Call, separate
from mpjax._transform.api.lowered import warn_if_nothing_is_lowered
from mpjax._transform.api.nnx_state import is_nnx
from mpjax._transform.api.program import plan_call, run_plan
from mpjax._transform.api.selection import is_several, select
from mpjax._transform.api.wrapping import check_callable, wraps
from mpjax._transform.ir.subsets import pick, put
from mpjax._transform.ops import scaling
from mpjax._transform.pipeline import Plan
from mpjax._transform.rules.loss.weighted_sum import AUXILIARY
from mpjax._transform.storage.budget import Budget, as_budget
from mpjax._transform.storage.schedule import scheduled_gradient
from mpjax._transform.storage.sizes import Shares


def value_and_grad(
    fun: Callable[..., Any],
    policy: Policy | str = "bf16",
    *,
    argnums: Any = 0,
    has_aux: bool = False,
    memory: str | float | Budget | None = None,
) -> Callable[..., Any]:
    """`jax.value_and_grad` in mixed precision, with fused attention and cross-entropy.

    Args:
        fun: Returns a scalar loss, or with `has_aux` a pair of the loss and anything else.
        policy: A `Policy`, or its name.
        argnums: The arguments to differentiate. The gradient of an NNX module is the `nnx.State` of its
            parameters, or of what an `nnx.DiffState` selects. Leaves that are not floating, as in an Equinox module,
            get `None`. With `Policy(param="bf16")`, weights stored in bfloat16 get float32 gradients.
        has_aux: Whether `fun` returns a pair.
        memory: A limit on each device's peak, arguments and gradients included: a size such as `"21GiB"`, a number
            of bytes, or a share of the card such as `"80%"`. Part of the forward pass is then computed again.

    Returns:
        A function of the same arguments and of `loss_scale=`, a `LossScale` or a number, which `"f16"` requires.
        It returns `(loss, grads)` or `((loss, aux), grads)`, unscaled.

    Example:
        >>> import jax.numpy as jnp, mpjax
        >>> loss = lambda w, x: (x @ w).sum()
        >>> value, grad = mpjax.value_and_grad(loss, "f16")(jnp.ones(8), jnp.ones((3, 8)), loss_scale=1024)
        >>> print(value, grad[0], grad.dtype)
        24.0 3.0 float32
    """
    check_callable("value_and_grad", fun)
    settled, budget = as_policy(policy), as_budget("value_and_grad", memory)
    has_aux = as_flag("value_and_grad", "has_aux", has_aux)

    @wraps(fun)
    def differentiated(*args: Any, loss_scale: Any = None, **kwargs: Any) -> Any:
        if loss_scale is None and settled.half == jnp.float16:
            scaling.refuse("value_and_grad: a gradient")
        scale = None if loss_scale is None else as_scale(loss_scale)
        call, wanted, as_gradients = _differentiable_call(fun, args, kwargs, argnums)
        stored = [i for i in wanted if settled.param == call.arrays[i].dtype == BF16]
        call.arrays = tuple(put(call.arrays, stored, [call.arrays[i].astype(F32) for i in stored]))

        # The scale is an input, so that an eager call with another scale is the same program.
        scales = () if scale is None else (scale,)
        count, inputs = len(call.arrays), (*scales, *call.arrays)

        def pair(*arrays: Any) -> tuple[Any, Any]:
            result, changed = call(*arrays[len(scales) :])
            loss, aux = _loss_and_aux(result, has_aux)
            others, template = separate((loss, aux, changed), lambda leaf: isinstance(leaf, jax.core.Tracer))
            return loss if scale is None else scaling.scaled(loss, arrays[0]), template.fill(
                checkpoint_name(others, AUXILIARY)
            )

        program = plan_call(pair, inputs, [""] * len(scales) + call.paths, settled, scheduled=True)
        warn_if_nothing_is_lowered(program.plan)
        weights, data = pick(call.arrays, wanted), put(call.arrays, wanted, [None] * len(wanted))
        limit = (
            budget
            if budget.resident or memory is None
            else dataclasses.replace(budget, shares=Shares.of(weights, data))
        )
        grads, results = program.apply(_gradients, inputs, tuple(wanted), count, bool(scales), limit)
        loss, aux, changed = program.results.fill(results)[1]
        call.update(changed, training=True)
        return settled.cast_to_output((loss, aux) if has_aux else loss), as_gradients(grads)

    return differentiated


def _gradients(
    plan: Plan, inputs: Sequence[Any], wanted: Sequence[int], count: int, scaled: bool, budget: Budget
) -> tuple[Any, Any]:
    """The unscaled gradients and the results of a plan, whose inputs end in the scale, if any, and `count` arrays."""
    start = len(inputs) - count
    positions = [start + i for i in wanted]

    def objective(arrays: Sequence[Any]) -> tuple[Any, Any]:
        results = run_plan(plan, put(inputs, positions, arrays))
        return results[0], results

    grads, results = scheduled_gradient(objective, pick(inputs, positions), plan.site.policy, budget)
    return [(x * (1 / inputs[start - 1])).astype(x.dtype) for x in grads] if scaled else grads, results


def grad(
    fun: Callable[..., Any],
    policy: Policy | str = "bf16",
    *,
    argnums: Any = 0,
    has_aux: bool = False,
    memory: str | float | Budget | None = None,
) -> Callable[..., Any]:
    """`jax.grad` in mixed precision: `value_and_grad` without the loss. It returns `grads`, or `(grads, aux)`.

    Example:
        >>> import jax.numpy as jnp, mpjax
        >>> print(mpjax.grad(lambda w, x: (x @ w).sum())(jnp.ones(8), jnp.ones((3, 8)))[0])
        3.0
    """
    check_callable("grad", fun)
    both = value_and_grad(fun, policy, argnums=argnums, has_aux=has_aux, memory=memory)

    @wraps(fun)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return differentiated


def _differentiable_call(
    fun: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], argnums: Any
) -> tuple[Call, list[int], Callable[[Sequence[Any]], Any]]:
    """The call, the positions of the arrays to differentiate, and a function that arranges their gradients."""
    selected = select("value_and_grad", argnums, len(args))
    numbers = [i for i, _ in selected]
    args = put(args, numbers, map(_with_arrays, pick(args, numbers)))
    call = Call(fun, args, kwargs)
    inexact = [jnp.issubdtype(x.dtype, jnp.inexact) for x in call.arrays]
    found = jax.tree.map(lambda i: i if inexact[i] else None, [call.positions(*item) for item in selected])
    for (i, variables), tree in zip(selected, found):
        if jax.tree.leaves(args[i]) and not jax.tree.leaves(tree):
            among = "" if variables is None else f" among {variables!r}"
            raise TypeError(
                f"value_and_grad: argument {i} is {_kind(args[i])} with no floating arrays to differentiate{among}."
            )
    wanted = sorted({position for tree in found for position in jax.tree.leaves(tree)})

    def as_gradients(grads: Sequence[Any]) -> Any:
        trees = jax.tree.map(dict(zip(wanted, grads)).__getitem__, found)
        return tuple(trees) if is_several(argnums) else trees[0]

    return call, wanted, as_gradients


def _with_arrays(tree: Any) -> Any:
    """Makes arrays of floats, as JAX does, except in a module that has other settings: there they are settings too."""

    def is_float(leaf: Any) -> bool:
        return isinstance(leaf, float | np.floating)

    def has_settings(node: Any) -> bool:
        is_module = callable(node) or isinstance(node, getattr(sys.modules.get("equinox"), "Module", ()))
        return is_nnx(node) or (is_module and not all(is_float(x) or is_array(x) for x in jax.tree.leaves(node)))

    if not any(map(is_float, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(lambda leaf: jnp.asarray(leaf) if is_float(leaf) else leaf, tree, is_leaf=has_settings)


def _loss_and_aux(result: Any, has_aux: bool) -> tuple[Any, Any]:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if has_aux and not is_pair:
        raise TypeError(f"has_aux=True, so the loss function must return (loss, aux), but it returned {_kind(result)}.")
    loss, aux = result if has_aux else (result, None)
    if (
        not (is_array(loss) or isinstance(loss, float))
        or jnp.shape(loss)
        or not jnp.issubdtype(jnp.result_type(loss), jnp.floating)
    ):
        fix = "Pass has_aux=True." if is_pair and not has_aux else "Reduce it, say with .mean()."
        raise TypeError(f"The loss must be a floating scalar, but the loss function returned {_kind(loss)}. {fix}")
    return jnp.asarray(loss), aux


def _kind(value: Any) -> str:
    return f"an array {jax.typeof(value).str_short()}" if is_array(value) else f"a {type(value).__name__}"


def as_scale(loss_scale: Any) -> jax.Array:
    """The value of a `LossScale`, of one that an NNX optimizer holds, or of a number."""
    value = getattr(loss_scale, "value", loss_scale) if not is_nnx(loss_scale) else loss_scale
    value = value.get_value() if is_nnx(value) and hasattr(value, "get_value") else value
    is_number = isinstance(value, int | float | np.number) and not isinstance(value, bool)
    if (is_number and not 0 < value < np.inf) or not (is_number or (is_array(value) and value.shape == ())):
        raise ValueError(f"loss_scale must be a LossScale or a positive number, such as 2**15, but got {value!r:.80}.")
    # A `LossScale` was checked when it was made, and reading its value would wait for the device.
    if value is loss_scale and not isinstance(value, jax.core.Tracer):
        scaling.check_range("loss_scale", float(value))
    return jnp.asarray(float(value) if is_number else value, jnp.float32)
