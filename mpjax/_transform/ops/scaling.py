"""Refuses float16 backward passes that have no loss scale, whose small gradients would vanish without a sign."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from mpjax._transform.ops.define import define

SCALE_SCOPE = "loss_scale"

_HOW = (
    "Use mpjax.train_step, or mpjax.value_and_grad(fun, 'f16')(..., loss_scale=mpjax.LossScale()), or the 'bf16' "
    "policy, which needs no scale. If you scale the loss yourself, pass scaled=True to autocast."
)
MIN_SCALE = 2.0**-14


def refuse(what: str) -> NoReturn:
    """Raises the error for a backward pass without a scale."""
    raise ValueError(f"{what} under the 'f16' policy needs a loss scale, or small gradients round to zero. {_HOW}")


def check_range(name: str, scale: float) -> None:
    """Refuses a scale under which even a gradient of 1 is below float16's normal range, or beyond float32's."""
    if not MIN_SCALE <= scale <= 2.0**126:
        raise ValueError(
            f"{name} must be from 2**-14 to 2**126, but got {scale:g}. It multiplies the loss so that small gradients "
            "do not round to zero; 2**16 is usual."
        )


def scaled(loss: Any, scale: Any) -> Any:
    """The scaled loss, marked so that a kernel can tell that the scale is in the program."""
    with jax.named_scope(SCALE_SCOPE):
        return loss.astype(jnp.promote_types(loss.dtype, scale.dtype)) * scale


def forward_only(x: Any) -> Any:
    """The identity, whose transpose raises."""
    return _forward_only.bind(x)


_forward_only = define(
    "forward_only",
    None,
    lambda x: x,
    transpose=lambda *_: refuse("autocast: reverse-mode differentiation"),
    batch=lambda xs, dims: (forward_only(*xs), dims[0]),
)
