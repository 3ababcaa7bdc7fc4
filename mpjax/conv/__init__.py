"""Convolutions and pools in one to three dimensions, with ONNX's padding modes.

`Spec`, `init` and `apply` are the functional core. `Conv` is the linen layer, and `NNXConv` the NNX one.
"""

import importlib
from typing import TYPE_CHECKING, Any

from mpjax.conv._convolution import apply, init
from mpjax.conv._padding import same_padding
from mpjax.conv._pooling import avg_pool, max_pool
from mpjax.conv._spec import Spec

if TYPE_CHECKING:
    from mpjax.conv._linen import Conv
    from mpjax.conv._nnx import NNXConv

__all__ = ["Conv", "NNXConv", "Spec", "apply", "avg_pool", "init", "max_pool", "same_padding"]

_LAYERS = {"Conv": "_linen", "NNXConv": "_nnx"}


def __getattr__(name: str) -> Any:
    # The layers load on first use, so that importing mpjax does not import flax.nnx.
    if name in _LAYERS:
        return getattr(importlib.import_module(f"{__name__}.{_LAYERS[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
