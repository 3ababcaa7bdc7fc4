"""`autocast` and `full_precision`."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from mpjax._base.dtypes import F32
from mpjax._base.paths import is_floating
from mpjax._base.policy import Policy, as_policy
from mpjax._transform import unscaled
from mpjax._transform.arguments import Call
from mpjax._transform.demands import FULL_PRECISION_SCOPE
from mpjax._transform.flatten import step_contents
from mpjax._transform.program import plan_call, warn_if_nothing_is_lowered

P = ParamSpec("P")
R = TypeVar("R")


def autocast(fun: Any = None, policy: Policy | str = "bf16", *, scaled: bool = False) -> Callable[..., Any]:
    """Runs a float32 function in mixed precision.

    Operands of matmuls and convolutions are rounded where they are used; everything else runs as written. The
    result composes with JAX's transformations in either order. Like them it traces `fun`, so Python cannot branch
    on the values of its arrays. Arguments and results that are not arrays pass through, and changes to NNX
    modules reach the caller.

    Args:
        fun: A function, a method or a callable module. Leave it out to get a decorator.
        policy: A `Policy`, or its name.
        scaled: Says that the caller scales the loss. Without it, reverse mode under `"f16"` raises.

    Returns:
        A function with the same signature and, unless the policy sets `output`, the same output dtypes.

    Example:
        >>> import jax.numpy as jnp, mpjax
        >>> @mpjax.autocast
        ... def layer(w, x):
        ...     return x @ w
        >>> layer(jnp.full((8, 1), 1.001), jnp.ones(8))
        Array([8.], dtype=float32)
    """
    if fun is None:
        return functools.partial(autocast, policy=as_policy(policy), scaled=scaled)
    if isinstance(fun, str | Policy) and policy == "bf16":
        return autocast(policy=fun, scaled=scaled)
    check_callable("autocast", fun)
    settled = as_policy(policy)

    @wraps(fun)
    def mixed(*args: Any, **kwargs: Any) -> Any:
        if settled.compute == F32:
            return settled.cast_to_output(full_precision(fun)(*args, **kwargs))
        call = Call(fun, args, kwargs)
        program = plan_call(call, call.arrays, call.paths, settled, fuse=False)
        plan = program.plan
        warn_if_nothing_is_lowered(plan)
        needs_scale = settled.half == jax.numpy.float16 and plan.rounds and not scaled
        rounded = [e for e, d in plan.decisions.items() if d.rounding]
        rounded += [eqn for eqn, children in plan.children.items() if any(child.rounds for child in children)]
        if needs_scale and any(step_contents(eqn).backward for eqn in rounded):
            unscaled.refuse("autocast: a function that computes gradients, such as a whole train step,")
        result, changed = program(*call.arrays)
        call.update(changed)
        if needs_scale:
            result = jax.tree.map(_forward_only, result)
        return settled.cast_to_output(result)

    return mixed


def full_precision(fun: Callable[P, R]) -> Callable[P, R]:
    """Marks a function whose products `autocast` leaves alone. Outside `autocast` it changes nothing.

    Example:
        >>> import jax.numpy as jnp, mpjax
        >>> exact = mpjax.full_precision(jnp.dot)
        >>> print(f"{mpjax.autocast(exact)(jnp.full(8, 1.001), jnp.ones(8)):.3f}")
        8.008
    """
    check_callable("full_precision", fun)

    @wraps(fun)
    def marked(*args: P.args, **kwargs: P.kwargs) -> R:
        with jax.named_scope(FULL_PRECISION_SCOPE):
            return fun(*args, **kwargs)

    return marked


def check_callable(caller: str, fun: Any) -> None:
    """Raises unless `fun` can be called."""
    if not callable(fun):
        raise TypeError(f"{caller}: expected a function, but got {type(fun).__name__}. Pass one, such as model.apply.")
    if isinstance(fun, type):  # wrapping its constructor would silently change nothing
        raise TypeError(
            f"{caller}: expected a function, but got the class {fun.__name__}. Pass an instance or a method."
        )


def wraps(fun: Callable[..., Any]) -> Callable[..., Any]:
    """`functools.wraps`, without copying the attributes of a module or a jitted function."""
    return functools.wraps(fun, updated=())


def _forward_only(leaf: Any) -> Any:
    return unscaled.forward_only(leaf) if isinstance(leaf, jax.core.Tracer) and is_floating(leaf) else leaf
