"""The gradients' global norm and their finiteness, from one read."""

from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from mpjax._base.internals import varying_axes
from mpjax._training.axes import ordered

# Times this, every finite float32 has a square that can be summed.
_SHRINK = 2.0**-88


def global_norm(grads: Sequence[jax.Array], apart: frozenset[Hashable]) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the norm, whether every element is finite, and whether the norm's square is.

    Args:
        grads: The leaves.
        apart: The `shard_map` axes that hold separate models. Leaves that are sharded along any other are summed.
    """
    groups: dict[frozenset[Hashable], list[jax.Array]] = {}
    for grad in grads:
        groups.setdefault(varying_axes(grad) - apart, []).append(grad)
    plain = shrunk = jnp.float32(0)
    for axes, leaves in groups.items():
        sums = [jnp.stack(column).sum() for column in zip(*map(_squares, leaves))]
        plain, shrunk = (total + lax.psum(x, ordered(axes)) for total, x in zip((plain, shrunk), sums))
    fits = jnp.isfinite(plain)
    return jnp.where(fits, jnp.sqrt(plain), jnp.sqrt(shrunk) / _SHRINK), jnp.isfinite(shrunk), fits


@jax.jit
def _squares(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    x = (jnp.abs(x) if jnp.iscomplexobj(x) else x).astype(jnp.float32)
    return jnp.square(x).sum(), jnp.square(x * _SHRINK).sum()
