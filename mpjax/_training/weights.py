"""Checks that the weights being trained have the policy's dtype."""

from typing import Any

import jax
import jax.numpy as jnp

from mpjax._base.errors import CheckError, listing
from mpjax._base.paths import is_floating, path_name
from mpjax._base.policy import Policy
from mpjax._training.loss_scale import is_inexact
from mpjax._training.update import with_loss
from mpjax._trees.check import check_params


def check_master_weights(params: Any, tx: Any, policy: Policy, *, also: Any = None) -> None:
    """Raises a `CheckError` for weights that `tx` trains in another dtype than `policy.param` or `also`."""
    weights = {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(params)}
    if not any(map(is_inexact, weights.values())):
        check_params(params)  # Explains arrays that lost their dtype on the way through a file.
        raise ValueError("There is nothing to train: the parameters hold no floating array.")
    allowed = (policy.param, policy.param if also is None else also)
    odd = [name for name, leaf in weights.items() if is_floating(leaf) and _dtype(leaf) not in allowed]
    if not odd:
        return
    trained = set(odd if tx is None else _trained(odd, params, tx))
    try:
        check_params(params, policy.param, where=lambda name, _: name in trained)
    except CheckError as error:
        fix = (
            "Fix: cast them before the optimizer is created, params = mpjax.to(params, 'f32'), and call "
            "mpjax.initialize after any change of dtype. Policy(param='bf16') trains weights stored in bfloat16. "
            "Weights that the optimizer freezes, as with optax.set_to_zero, may have any dtype."
        )
        raise CheckError(listing("Trained weights of the wrong dtype", error.offenders, fix), error.offenders) from None


def _trained(names: list[str], params: Any, tx: Any) -> list[str]:
    """Those of `names` whose update depends on their gradient.

    Even at a learning rate of zero, a NaN gets through an optimizer; and through one that drops NaN, the sign does.
    If neither moves any weight, the optimizer is waiting, and the NaN shows in its state. Failing that, none is frozen.
    """

    def probe() -> list[dict[str, jax.Array]]:
        def full(value: float) -> Any:
            return jax.tree.map(lambda x: jnp.full(jnp.shape(x), value, jnp.float32), params)

        def outcome(gradient: float) -> list[dict[str, jax.Array]]:
            trees = with_loss(tx, jnp.float32(1)).update(full(gradient), tx.init(full(1)), full(1))
            leaves = map(jax.tree.leaves_with_path, trees)
            return [{path_name(path): x.ravel()[:1] for path, x in part if is_floating(x)} for part in leaves]

        (nan, state), (up, _), (down, _) = map(outcome, (jnp.nan, 1, -1))
        moved = {name: (jnp.isnan(nan[name]) | (jnp.signbit(up[name]) != jnp.signbit(down[name]))).any() for name in up}
        return [moved, {path: jnp.isnan(x).any() for path, x in state.items()}]

    # Compiled ahead of time, it runs at once even under jit or eval_shape, and XLA builds none of the arrays.
    moved, stored = ({path for path in flags if flags[path]} for flags in jax.jit(probe).lower().compile()())
    if moved:
        return [name for name in names if name in moved]
    return [name for name in names if not stored or any(path.endswith(f"/{name}") for path in stored)]


def _dtype(leaf: Any) -> Any:
    """The dtype that a leaf has once inside jit, where NumPy's float64 is float32 by default."""
    return jax.dtypes.canonicalize_dtype(getattr(leaf, "dtype", type(leaf)))
