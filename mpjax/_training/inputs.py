"""What a step is given beside its weights, and the mistakes in it that would otherwise pass or puzzle."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from mpjax._base.paths import path_name
from mpjax._training.options import Options
from mpjax._training.record import Record
from mpjax._transform.api.nnx_state import is_nnx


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


@contextlib.contextmanager
def explained(batch: Any, rest: tuple[Any, ...], options: Options) -> Iterator[None]:
    """Around the loss: says how the step passed the later arguments if it fails, and refuses updates that are lost."""
    before = _nnx_values((batch, rest))
    try:
        yield
    except (TypeError, ValueError) as error:
        if rest and isinstance(error, jax.errors.ConcretizationTypeError):
            error.add_note("train_step traces every argument. Bind flags and sizes with functools.partial.")
        elif jax.tree.leaves(rest) and options.parts > 1:
            error.add_note("accumulate= divides only the batch. Put all that has a row for each example in it.")
        raise
    for (which, *path), value in _nnx_values((batch, rest)).items():
        if value is not before.get((which, *path), value):
            raise TypeError(
                f"train_step: the loss changed {path_name(path)!r}, an NNX variable in the "
                f"{'later arguments' if which.idx else 'batch'}, and the change would be lost. Pass the object as a "
                "later argument of mpjax.nnx.train_step; for random numbers there is also rng=."
            )


def _nnx_values(tree: Any) -> dict[Any, Any]:
    """Those of random streams and metrics. A module that went through `nnx.jit` only seems to have changed."""
    nnx = sys.modules.get("flax.nnx")
    kinds = (nnx.Variable, nnx.Module) if nnx else ()
    found = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, kinds))
    return {
        path: node.get_raw_value()
        for path, node in found
        if nnx and isinstance(node, nnx.Variable) and not isinstance(node, nnx.Param | nnx.RngKey)
    }
