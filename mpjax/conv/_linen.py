"""The linen layer."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen

from mpjax.conv._convolution import Initializer, apply, init_kernel
from mpjax.conv._padding import Ints, Padding
from mpjax.conv._spec import Spec


class Conv(linen.Module):
    """A convolution as a linen module. It takes the arguments of `Spec`, and the `kernel_init` of `init`.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> from mpjax import conv
        >>> layer, x = conv.Conv(8, 3, strides=2, padding="SAME_LOWER"), jnp.ones((1, 6, 6, 4))
        >>> layer.apply(layer.init(jax.random.key(0), x), x).shape
        (1, 3, 3, 8)
    """

    features: int
    kernel_size: Ints
    strides: Ints = 1
    dilation: Ints = 1
    groups: int = 1
    padding: Padding = "SAME_UPPER"
    layout: str = "NHWC"
    use_bias: bool = True
    transposed: bool = False
    output_padding: Ints = 0
    kernel_init: Initializer | None = None

    @linen.compact
    def __call__(self, x: Any) -> jax.Array:
        """Convolves `x`."""
        spec = Spec(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Spec)})
        params = {"kernel": self.param("kernel", lambda key: init_kernel(key, spec, x, self.kernel_init))}
        if spec.use_bias:
            params["bias"] = self.param("bias", jax.nn.initializers.zeros, (spec.features,), jnp.float32)
        return apply(spec, params, x)
