"""What a step is given beside its weights, and the mistakes in it that would otherwise pass or puzzle."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mpjax._base.paths import path_name
from mpjax._training.options import Options
from mpjax._training.record import Record
from mpjax._transform.api.nnx_state import is_nnx
from mpjax._transform.ir.flatten import flatten
from mpjax._transform.ir.graph import Graph, Step
from mpjax._transform.ir.subsets import pick, put

_ONLY_THE_BATCH = "accumulate= divides only the batch. Put all that has a row for each example in it."


def fold(rng: Any, index: Any) -> Any:
    """Folds `index` into a key, or into each key of a tree."""
    for key in jax.tree.leaves(rng):
        if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and (key.dtype, key.ndim) != (jnp.uint32, 1):
            raise TypeError(
                f"train_step: rng= takes a key or a dict of keys, but holds {jax.typeof(key).str_short()}. "
                "Pass jax.random.key(0); for NNX, an nnx.Rngs can be a later argument."
            )
    return jax.tree.map(lambda key: jax.random.fold_in(key, index), rng)


def check_params_form(params: Any, options: Options, record: Record) -> None:
    """Refuses the parameters of a `TrainState` that the step cannot train as Flax would."""
    nnx = sys.modules.get("flax.nnx")
    for path, node in jax.tree.leaves_with_path(params, is_leaf=is_nnx) if nnx else ():
        if isinstance(node, nnx.Module):  # type: ignore[union-attr]
            raise TypeError(
                f"train_step: {path_name((jax.tree_util.DictKey('params'), *path))} is an NNX module. Keep its "
                "nnx.state(module, nnx.Param) there, or use mpjax.nnx.train_step."
            )
    rescales = record.loss_scale is not None or options.parts > 1 or options.axes
    if rescales and isinstance(params, Mapping) and "_overwrite_with_gradient" in params:
        raise ValueError(
            "train_step: params holds Flax's '_overwrite_with_gradient', whose values a loss scale, accumulate= or "
            "axis_name= would scale and sum like gradients. Use plain layers with the 'fp8' policy instead."
        )


def check_optimizer(caller: str, tx: Any) -> None:
    """Refuses a function that makes an optimizer, in place of the optimizer."""
    if not hasattr(tx, "update"):
        name = getattr(tx, "__name__", None)
        fix = f"Call it, as in optax.{name}(1e-3)." if callable(tx) and name else "Pass one such as optax.adam(1e-3)."
        raise TypeError(f"{caller}: tx must be an optax transformation, but got {tx!r:.80}. {fix}")


@contextlib.contextmanager
def explained(rest: Any, options: Options) -> Iterator[None]:
    """Around the loss: says how the step passed the later arguments if it fails."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if jax.tree.leaves(rest) and isinstance(error, jax.errors.ConcretizationTypeError):
            error.add_note(
                "train_step traces numbers and positional arguments. Pass flags by keyword, and bind sizes with "
                "functools.partial."
            )
        elif jax.tree.leaves(rest) and options.parts > 1:
            error.add_note(_ONLY_THE_BATCH)
        raise


def check_rows_are_in_batch(objective: Callable[..., Any], batch: Any, rest: Any, rng: Any) -> None:
    """Refuses later arguments that have a row for each example, since every micro-batch would get all of them.

    An array may have the batch's length by chance. It is no such argument if the loss fails when both have another
    length, as with a weight, or if the loss only looks rows up in it, as with a table of class weights.
    """
    rows = {x.shape[0] for x in jax.tree.leaves(batch) if x.ndim}
    paths, leaves = zip(*jax.tree.leaves_with_path(rest)) if jax.tree.leaves(rest) else ((), ())
    alike = [i for i, x in enumerate(leaves) if x.ndim and x.shape[0] in rows]
    arguments = [[i for i in alike if paths[i][:2] == place] for place in dict.fromkeys(paths[i][:2] for i in alike)]

    def doubled(x: Any) -> Any:
        return jax.typeof(x).update(shape=(2 * len(x), *x.shape[1:])) if x.ndim else x

    def run(suspects: Sequence[int], values: Any, batch: Any) -> Any:
        return objective(batch, jax.tree.unflatten(jax.tree.structure(rest), put(leaves, suspects, values)), rng)[0]

    for suspects in arguments + [alike] * (len(arguments) > 1):
        try:
            jaxpr = jax.make_jaxpr(functools.partial(run, suspects))(
                *jax.tree.map(doubled, (pick(leaves, suspects), batch))
            )
        except Exception:  # each library has its own error for shapes that do not fit
            continue
        graph = flatten(jaxpr)
        for i, var in zip(suspects, graph.inputs):
            if not all(_looks_up(graph, step, var, graph.inputs[len(suspects) :]) for step in graph.consumers(var)):
                kind, (place, *inner) = paths[i][0].idx, paths[i][1:]
                name = f"keyword argument {place.key!r}" if kind else f"later argument {place.idx + 1}"
                raise ValueError(
                    f"train_step: {path_name(inner) + ' in ' if inner else ''}{name} has {len(leaves[i])} rows, as "
                    f"the batch has. {_ONLY_THE_BATCH} If the length is a coincidence, let the loss close over it."
                )


def _looks_up(graph: Graph, step: Step, table: Any, batch: Sequence[Any]) -> bool:
    """Whether `step` takes rows of `table` at indices that come from the batch."""
    if step.primitive.name not in ("gather", "dynamic_slice") or step.invars[0] is not table:
        return False
    indices = dataclasses.replace(graph, outputs=step.invars[1:]).pruned()
    return any(indices.consumers(var) or var in indices.returned for var in batch)
