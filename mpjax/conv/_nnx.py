"""The NNX layer."""

from typing import Any

import jax
from flax import nnx

from mpjax.conv._convolution import Initializer, apply, init
from mpjax.conv._spec import Spec


class NNXConv(nnx.Module):
    """A convolution as an NNX module.

    Args:
        spec: The convolution.
        x: A sample input or its shape, from which the number of input channels is read.
        rngs: The source of the `params` key.
        kernel_init: As for `init`.

    Example:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from mpjax import conv
        >>> layer = conv.NNXConv(conv.Spec(8, 3, strides=2), (1, 6, 6, 4), rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((2, 9, 9, 4))).shape
        (2, 5, 5, 8)
    """

    def __init__(self, spec: Spec, x: Any, *, rngs: nnx.Rngs, kernel_init: Initializer | None = None) -> None:
        params = init(rngs.params(), spec, x, kernel_init=kernel_init)
        self.spec = spec
        self.kernel = nnx.Param(params["kernel"])
        self.bias = nnx.Param(params["bias"]) if spec.use_bias else nnx.data(None)

    def __call__(self, x: Any) -> jax.Array:
        """Convolves `x`."""
        return apply(self.spec, {"kernel": self.kernel[...], "bias": None if self.bias is None else self.bias[...]}, x)
