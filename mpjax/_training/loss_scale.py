"""The loss scale, which keeps small float16 gradients from vanishing."""

import dataclasses
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from mpjax._base.paths import is_array
from mpjax._transform.ops.scaling import check_range

_MINIMUM, _MAXIMUM = 1, 2**24
_NEW: Any = object()


@struct.dataclass
class LossScale:
    """A factor on the loss that halves after an overflow and doubles after a run of good steps.

    A pytree whose fields are all array leaves, so that a checkpoint holds the settings as well as the value.

    Args:
        value: The scale to start from. A bound left at its default moves out of the way of this value.
        growth_interval: How many good steps in a row double the scale. `None` makes it static.
        minimum: The scale never falls below this.
        maximum: The scale never grows above this.

    Attributes:
        good_steps: Good steps since the scale last changed.

    Example:
        >>> scale = LossScale(1024)
        >>> grad = jax.grad(lambda w: scale.scale(3 * w))(1.0)
        >>> float(grad), float(scale.unscale(grad))
        (3072.0, 3.0)
        >>> float(scale.adjust(False).value)
        512.0
    """

    value: Any = 2**16
    _: dataclasses.KW_ONLY
    growth_interval: Any = 2000
    minimum: Any = _MINIMUM
    maximum: Any = _MAXIMUM
    good_steps: Any = _NEW

    def __post_init__(self) -> None:
        # JAX rebuilds the pytree through this constructor, with any objects as leaves; only then is good_steps given.
        if self.good_steps is not _NEW:
            return
        value, minimum, maximum = (_positive(name, getattr(self, name)) for name in ("value", "minimum", "maximum"))
        interval = _interval(self.growth_interval)
        if not any(isinstance(x, jax.core.Tracer) for x in (value, minimum, maximum)):
            check_range("LossScale: value", value)
            check_range("LossScale: minimum", minimum)
            low = min(minimum, value) if minimum == _MINIMUM else minimum
            high = max(maximum, value) if maximum == _MAXIMUM else maximum
            if not low <= value <= high:
                raise ValueError(
                    f"LossScale: expected minimum <= value <= maximum, but got {minimum:g}, {value:g} and {maximum:g}."
                )
        # Equal bounds are what makes a scale static.
        vars(self).update(
            value=jnp.array(value, jnp.float32),
            growth_interval=jnp.array(interval, jnp.int32),
            minimum=jnp.array(jnp.minimum(minimum, value) if interval else value, jnp.float32),
            maximum=jnp.array(jnp.maximum(maximum, value) if interval else value, jnp.float32),
            good_steps=jnp.array(0, jnp.int32),
        )

    def scale[T](self, tree: T) -> T:
        """Multiplies the floating leaves of `tree` by the scale. Half leaves come back as float32."""
        return _times(tree, jnp.asarray(self.value, jnp.float32))

    def unscale[T](self, tree: T) -> T:
        """Divides the floating leaves of `tree` by the scale. Half leaves come back as float32."""
        return _times(tree, 1 / jnp.asarray(self.value, jnp.float32))

    def adjust(self, finite: Any) -> "LossScale":
        """Returns the scale for the next step, given whether this step's gradients were all finite."""
        if not (isinstance(finite, bool) or (is_array(finite) and finite.dtype == bool and not finite.shape)):
            found = f"{finite.dtype}{list(finite.shape)}" if is_array(finite) else f"a {type(finite).__name__}"
            raise ValueError(f"LossScale.adjust takes one boolean, but got {found}. Pass mpjax.all_finite(grads).")
        good_steps = jnp.where(finite, self.good_steps + 1, 0)
        grow = good_steps >= self.growth_interval
        value = jnp.asarray(self.value, jnp.float32) * jnp.where(finite, jnp.where(grow, 2.0, 1.0), 0.5)
        return dataclasses.replace(
            self, value=jnp.clip(value, self.minimum, self.maximum), good_steps=jnp.where(grow, 0, good_steps)
        )


def is_inexact(leaf: Any) -> bool:
    """Whether `leaf` can have a gradient: a real or complex floating array, or a Python float."""
    return isinstance(leaf, float) or (is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact))


def _times[T](tree: T, factor: jax.Array) -> T:
    return jax.tree.map(lambda leaf: factor * leaf if is_inexact(leaf) else leaf, tree)


def _positive(name: str, x: Any) -> Any:
    if (isinstance(x, numbers.Real) and not isinstance(x, bool)) or (is_array(x) and not x.shape and x.dtype != bool):
        if isinstance(x, jax.core.Tracer):
            return x
        # The reciprocal must be a normal float32 too.
        if 2.0**-126 <= float(x) <= 2.0**126:
            return float(x)
    raise ValueError(f"LossScale: {name} must be one positive finite number, such as 2**16, but got {x!r:.80}.")


def _interval(x: Any) -> int:
    if x is None:
        return 0
    if not isinstance(x, bool | jax.core.Tracer) and isinstance(x, numbers.Real | jax.Array | np.ndarray):
        steps = float(x)
        if steps.is_integer() and 1 <= steps < 2**31:
            return int(steps)
    raise ValueError(
        f"LossScale: growth_interval must be a positive whole number, or None for a static scale, but got {x!r:.80}."
    )
