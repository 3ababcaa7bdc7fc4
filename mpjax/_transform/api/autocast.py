"""`autocast` and `full_precision`."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import jax

from mpjax._base.dtypes import F32
from mpjax._base.errors import as_flag
from mpjax._base.paths import is_floating
from mpjax._base.policy import Policy, as_policy
from mpjax._transform.analysis.demands import FULL_PRECISION_SCOPE
from mpjax._transform.api import haiku_state, keras_state
from mpjax._transform.api.arguments import Call, unbind
from mpjax._transform.api.lowered import warn_if_nothing_is_lowered
from mpjax._transform.api.program import plan_call
from mpjax._transform.api.wrapping import check_callable, wrap
from mpjax._transform.ir.flatten import step_contents
from mpjax._transform.ops import scaling


def autocast(fun: Any = None, policy: Policy | str = "bf16", *, scaled: bool = False) -> Callable[..., Any]:
    """Runs a float32 function in mixed precision.

    Operands of matmuls and convolutions are rounded where they are used; everything else runs as written. The
    result composes with JAX's transformations in either order. Like them it traces `fun`, so Python cannot branch
    on the values of its arrays. Arguments and results that are not arrays pass through, and changes to the state
    of NNX, Keras and Haiku reach the caller. For `fit` and `predict` on a Keras model, see `initialize`.

    Args:
        fun: A function, a method or a callable module. Leave it out to get a decorator.
        policy: A `Policy`, or its name.
        scaled: Says that the caller scales the loss. Without it, reverse mode under `"f16"` raises.

    Returns:
        A function with the same signature and, unless the policy sets `output`, the same output dtypes. For a
        module that holds weights it is a pytree, with that module as `module`.

    Example:
        >>> import jax.numpy as jnp, mpjax
        >>> @mpjax.autocast
        ... def layer(w, x):
        ...     return x @ w
        >>> layer(jnp.full((8, 1), 1.001), jnp.ones(8))
        Array([8.], dtype=float32)
    """
    scaled = as_flag("autocast", "scaled", scaled)
    if fun is None:
        return functools.partial(autocast, policy=as_policy(policy), scaled=scaled)
    if isinstance(fun, str | Policy) and policy == "bf16":
        return autocast(policy=fun, scaled=scaled)
    check_callable("autocast", fun)
    return wrap(fun, _Mixed(as_policy(policy), scaled))


@dataclasses.dataclass(frozen=True)
class _Mixed:
    """Calls a function under a policy. Not a closure, so that models which are built alike compare equal."""

    policy: Policy
    scaled: bool

    def __call__(self, fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.policy.compute == F32 or _creates_weights(unbind(fun)[1], *args[:1]):
            return self.policy.cast_to_output(_marked(fun, *args, **kwargs))
        call = Call(fun, args, kwargs)
        program = plan_call(call, call.arrays, call.paths, self.policy)
        plan = program.plan
        warn_if_nothing_is_lowered(plan)
        needs_scale = self.policy.half == jax.numpy.float16 and plan.rounds and not self.scaled
        rounded = [decision for decision in plan.decisions if decision.rounding]
        rounded += [eqn for eqn, children in plan.children.items() if any(child.rounds for child in children)]
        if needs_scale and any(step_contents(eqn).backward for eqn in rounded):
            scaling.refuse("autocast: a function that computes gradients, such as a whole train step,")
        result, changed = program(*call.arrays)
        call.update(changed)
        if needs_scale:
            result = jax.tree.map(_forward_only, result)
        return self.policy.cast_to_output(result)


def full_precision[**P, R](fun: Callable[P, R]) -> Callable[P, R]:
    """Marks a function whose products `autocast` leaves alone. Outside `autocast` it changes nothing.

    Example:
        >>> import jax.numpy as jnp, mpjax
        >>> exact = mpjax.full_precision(jnp.dot)
        >>> print(f"{mpjax.autocast(exact)(jnp.full(8, 1.001), jnp.ones(8)):.3f}")
        8.008
    """
    check_callable("full_precision", fun)
    return wrap(fun, _marked)


def _marked(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with jax.named_scope(FULL_PRECISION_SCOPE):
        return fun(*args, **kwargs)


def _creates_weights(*owners: Any) -> bool:
    """Whether the call makes a framework's weights, which must not be made inside a trace."""
    unbuilt = any(keras_state.is_layer(owner) and not owner.built for owner in owners)
    return unbuilt or haiku_state.initializing() or _initializes_linen(*owners)


def _initializes_linen(*owners: Any) -> bool:
    """Whether the call is inside a linen module's `init`. What linen writes to its variables cannot leave a trace."""
    linen = sys.modules.get("flax.linen")
    modules = [x for x in owners if linen and isinstance(x, linen.Module) and x.scope is not None]
    for module in modules:
        if module.scope.mutable and not module.is_initializing():
            raise TypeError(
                f"autocast is inside the linen module {type(module).__name__}, which is being applied with mutable="
                f"{module.scope.mutable!r}, so its updates would be lost. Wrap the whole model.apply instead, and "
                "leave layers out with Policy(keep=...) or full_precision."
            )
    return any(module.is_initializing() for module in modules)


def _forward_only(leaf: Any) -> Any:
    return scaling.forward_only(leaf) if isinstance(leaf, jax.core.Tracer) and is_floating(leaf) else leaf
