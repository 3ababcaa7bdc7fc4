"""The loss and gradient of a whole batch, over its micro-batches and shards."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from mpjax._base.dtypes import BF16, F32
from mpjax._base.internals import varying_axes
from mpjax._base.paths import is_floating
from mpjax._training import parts
from mpjax._training.axes import Axes, ordered, replicated_along, separate_axes, tracked, vary
from mpjax._training.inputs import check_rows_are_in_batch, explained, fold
from mpjax._training.layout import keep_sharding
from mpjax._training.options import Options
from mpjax._training.record import Record
from mpjax._training.storage import widen
from mpjax._transform.api.gradients import value_and_grad

# (params, variables, batch, rest, rng) -> (loss, the variables that it changed, aux). `rest` is the later positional
# and keyword arguments. If `params` is a flat dict, weights that the loss wrote to are among the changes.
Objective = Callable[[Any, dict[str, Any], Any, Any, Any], tuple[Any, dict[str, Any], Any]]

# Among the changes, all the parameters, if they are NNX variables and the loss wrote to one in place.
PARAMS = "<params>"


class Gradients(NamedTuple):
    """What a batch gave: unscaled, and the same on every replica but for `aux`."""

    loss: jax.Array
    grads: Any
    changed: dict[str, Any]
    aux: Any
    has_weight: Any


def batch_gradients(
    objective: Objective,
    options: Options,
    record: Record,
    params: Any,
    variables: dict[str, Any],
    batch: Any,
    rest: Any,
    rng: Any,
    totals: Collection[str] = (),
) -> Gradients:
    """Differentiates `objective` under the record's policy and scale, passing `variables` from part to part.

    The variables named in `totals` take what every shard adds to them. Shards agree on the others.
    """
    axes, marked = options.axes, tracked(options.axes)
    params, variables = vary((params, variables), tracked(separate_axes(axes, options.separate)))
    params = widen(params) if record.policy.param == BF16 else params
    policy = dataclasses.replace(record.policy, output=None)  # It would round the loss and the statistics.
    count = options.parts * lax.axis_size(axes)
    shares = {name: _on_first_shard(variables[name], axes) for name in totals if name in variables}
    local_params, local_variables = vary((params, variables | shares), marked)
    rng = fold(rng, lax.axis_index(axes)) if axes else rng

    def one_part(
        params: Any, variables: dict[str, Any], part: Any, weight: Any, rng: Any
    ) -> tuple[Any, Any, dict[str, Any], Any]:
        def loss_fn(params: Any, variables: dict[str, Any], part: Any, rest: Any, rng: Any, weight: Any) -> Any:
            with explained(rest, options):
                loss, changed, aux = objective(params, variables, part, rest, rng)
            # Each part is differentiated as its share of the whole batch's loss. Its values then round, and overflow,
            # as they would in one piece, and shards may pass gradients to each other, as under a synchronised norm.
            loss = vary(_as_loss(loss), marked)
            loss = loss if weight is None else loss * weight
            return loss if count == 1 else loss / count, (changed, aux)

        own = jax.tree.map(lambda x: x, params)  # new containers
        (loss, (changed, aux)), grads = value_and_grad(loss_fn, policy, has_aux=True, memory=options.memory)(
            own, variables, part, rest, rng, weight, loss_scale=record.loss_scale
        )
        if any(map(operator.is_not, jax.tree.leaves(own), jax.tree.leaves(params))):
            changed = changed | {PARAMS: own}
        grads = jax.tree.map(lambda x, grad: jnp.zeros_like(x, F32) if grad is None else grad, params, grads)
        before = _old_values(changed, params, variables)
        changed = {name: jax.tree.map(_stored_like, new, before[name]) for name, new in changed.items()}
        if weight is not None:
            loss, grads = jax.tree.map(lambda x: jnp.where((weight > 0) | jnp.isfinite(x), x, 0), (loss, grads))
            changed = {
                name: jax.tree.map(lambda new, old: jnp.where(weight > 0, new, old), value, before[name])
                for name, value in changed.items()
            }
        return loss, grads, vary(changed, marked), aux

    part_at, rows = parts.split(batch, options.parts)
    weights, has_weight = parts.relative_weights(options, part_at)
    if options.parts == 1:
        first = None if weights is None else weights[0]
        loss, grads, changed, aux = one_part(local_params, local_variables, batch, first, rng)
    else:
        check_rows_are_in_batch(functools.partial(objective, local_params, local_variables), batch, rest, rng)
        loss, grads, changed, aux = _accumulate(
            lambda i, params, variables: one_part(
                params, variables, part_at(i), None if weights is None else weights[i], fold(rng, i)
            ),
            options.parts,
            local_params,
            local_variables,
        )
        aux = parts.join(
            aux, weights, rows, lambda: jax.eval_shape(objective, local_params, local_variables, batch, rest, rng)[2]
        )

    _check_axes(loss, params, axes)
    if axes:
        weight = None if weights is None else vary(weights.mean(), marked)

        def add_up(new: Any, old: Any) -> Any:
            return lax.psum(new, replicated_along(old, axes))

        def agree(new: Any, old: Any) -> Any:
            return _agree(new, weight, replicated_along(old, axes))

        loss = lax.psum(loss, axes)
        grads = jax.tree.map(lambda grad, param: _sum_gradient(grad, param, axes), grads, params)
        before = _old_values(changed, params, variables)
        changed = {
            name: jax.tree.map(add_up if name in totals else agree, value, before[name])
            for name, value in changed.items()
        }
        aux = jax.tree.map(lambda x: x if jnp.ndim(x) else parts.shard_mean(vary(x, marked), weight, axes), aux)
    grads = jax.tree.map(_cast_like, grads, params)
    return Gradients(loss, grads, changed, record.policy.cast_to_output(aux), has_weight)


def _old_values(changed: dict[str, Any], params: Any, variables: dict[str, Any]) -> dict[str, Any]:
    """What an objective's changes replace."""
    return {name: variables[name] if name in variables else _weights(params, name) for name in changed}


def _weights(params: Any, name: str) -> Any:
    return params if name == PARAMS else params[name]


def _accumulate(
    run_part: Callable[..., Any], count: int, params: Any, variables: dict[str, Any]
) -> tuple[Any, Any, dict[str, Any], Any]:
    def body(carry: Any, index: jax.Array) -> Any:
        total, params, variables = carry
        loss, grads, changed, aux = run_part(index, params, variables)
        if written := {name: value for name, value in changed.items() if name not in variables}:
            params = written[PARAMS] if PARAMS in written else params | written
        variables = {name: changed.get(name, value) for name, value in variables.items()}
        # The dict of Nones takes the changed names out of the loop.
        return (jax.tree.map(jnp.add, total, grads), params, variables), (loss, aux, dict.fromkeys(changed))

    zeros = jax.tree.map(lambda x: keep_sharding(jnp.zeros_like(x, jnp.promote_types(x.dtype, jnp.float32)), x), params)
    (total, *after), (losses, aux, names) = lax.scan(body, (zeros, params, variables), jnp.arange(count))
    return losses.sum(), total, _old_values(names, *after), aux


def _on_first_shard(total: Any, axes: Axes) -> jax.Array:
    """Shares that sum to `total`, so that the loss may add to it or reset it."""
    return jnp.where(sum(map(lax.axis_index, replicated_along(total, axes))) == 0, total, 0)


def _as_loss(loss: Any) -> jax.Array:
    if not (is_floating(loss) or isinstance(loss, float)) or jnp.shape(loss):
        found = jax.typeof(loss).str_short() if isinstance(loss, jax.Array) else f"a {type(loss).__name__}"
        fix = "Pass has_aux=True to return more." if isinstance(loss, tuple | list | dict) else "Take the mean."
        raise TypeError(f"train_step: the loss must be one floating number, but loss_fn returned {found}. {fix}")
    return jnp.asarray(loss, jnp.float32)


def _cast_like(new: Any, old: Any) -> Any:
    return new.astype(old.dtype) if is_floating(new) and is_floating(old) else new


def _stored_like(new: Any, old: Any) -> Any:
    """`new` in the dtype of `old` and, on explicit mesh axes, in its sharding."""
    sharding = jax.typeof(old).sharding
    moved = sharding.mesh.explicit_axes and jax.typeof(new).sharding.spec != sharding.spec
    return _cast_like(jax.sharding.reshard(new, sharding) if moved else new, old)


def _check_axes(loss: jax.Array, params: Any, axes: Axes) -> None:
    if unnamed := varying_axes(loss).difference(axes, *map(varying_axes, jax.tree.leaves(params))):
        raise ValueError(
            f"train_step: the loss differs between the shards of {ordered(unnamed)!r}, so their gradients would be "
            f"summed, not averaged. Pass axis_name={ordered(unnamed.union(axes))!r}."
        )


def _sum_gradient(grad: jax.Array, param: jax.Array, axes: Axes) -> jax.Array:
    # Along an axis that shards the weight, the transpose of the loss's own all-gather has summed already.
    return lax.psum(grad.astype(jnp.promote_types(grad.dtype, jnp.float32)), replicated_along(param, axes))


def _agree(x: jax.Array, weight: jax.Array | None, axes: Axes) -> jax.Array:
    """One value for all replicas: the mean of statistics, and the largest of counters and keys."""
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(lax.pmax(jax.random.key_data(x), axes), impl=jax.random.key_impl(x))
    return parts.shard_mean(x, weight, axes) if is_floating(x) else lax.pmax(x, axes)
