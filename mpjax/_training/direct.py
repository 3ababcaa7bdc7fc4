"""`apply_gradients` of an initialized `TrainState`, for a step of the user's own."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mpjax._base.paths import is_array
from mpjax._training.compiled import Settings, split_settings
from mpjax._training.loss_scale import is_inexact
from mpjax._training.update import guarded_update, without_loss
from mpjax._training.weights import check_master_weights


def apply_gradients(self: Any, *args: Any, **keywords: Any) -> Any:
    """Applies unscaled gradients as the state's own class does, guarded as in `mpjax.train_step`.

    If they or the update are not finite, only `step`, `mpjax` and random keys passed by keyword change. The loss
    scale is adjusted, and weights stored in bfloat16 are rounded stochastically.
    """
    if (args[0] if args else keywords.get("grads")) is None:
        raise TypeError("apply_gradients needs the gradients: state.apply_gradients(grads=grads).")
    static = _static_fields(self)
    given = {field.name: keywords[field.name] for field in dataclasses.fields(self) if field.name in keywords}
    final = {name: x for name, x in given.items() if name in static or _survives_a_skip(x, getattr(self, name))}
    named, settings = split_settings({name: None if name in static else x for name, x in keywords.items()})
    return _update(dataclasses.replace(self, **final), args, named, settings=settings)


def unguarded(state: Any, *args: Any, **keywords: Any) -> Any:
    """`apply_gradients` of the class that `state` had before `initialize`."""
    new = type(state)._without_mpjax.apply_gradients(state, *args, **keywords)
    # Integers have no gradient, but weight decay would truncate them.
    params = jax.tree.map(lambda new, old: new if is_inexact(old) else old, new.params, state.params)
    return dataclasses.replace(new, params=params)


@functools.partial(jax.jit, static_argnames="settings")
def _update(state: Any, args: tuple[Any, ...], named: dict[str, Any], *, settings: Settings) -> Any:
    record, by_keyword = state.mpjax, "grads" in named
    record.check()
    check_master_weights(state.params, getattr(state, "tx", None), record.policy)

    def apply(state: Any, grads: Any) -> Any:
        keywords = named | dict(settings)
        keywords |= {name: getattr(state, name) for name in _static_fields(state).intersection(keywords)}
        if by_keyword:
            return unguarded(state, *args, **keywords | {"grads": grads})
        return unguarded(state, grads, *args[1:], **keywords)

    result = without_loss(_with_zeros(named["grads"] if by_keyword else args[0], state.params), record.policy)
    opt_state = getattr(state, "opt_state", state)
    new, record, _ = guarded_update(apply, state, record, result, variables={}, opt_state=opt_state, step=state.step)
    return dataclasses.replace(new, step=state.step + 1, mpjax=record)


def _static_fields(state: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(state) if not field.metadata.get("pytree_node", True)}


def _with_zeros(grads: Any, params: Any) -> Any:
    """`grads` with zeros for integer parameters, whose gradient is None or of JAX's type for none."""

    def fill(param: Any, grad: Any) -> Any:
        return grad if is_inexact(param) or is_inexact(grad) else jnp.zeros_like(param, jnp.float32)

    return grads if all(map(is_inexact, jax.tree.leaves(params))) else jax.tree.map(fill, params, grads)


def _survives_a_skip(new: Any, old: Any) -> bool:
    """Whether a field's new value holds random keys, or has a form from which no select leads back to the old."""
    return jax.tree.map(np.shape, new) != jax.tree.map(np.shape, old) or all(map(_is_key, jax.tree.leaves(new)))


def _is_key(x: Any) -> bool:
    return is_array(x) and (jnp.issubdtype(x.dtype, jax.dtypes.prng_key) or (x.dtype, x.shape) == (jnp.uint32, (2,)))
