"""The one tree walk: what counts as an array, and how a leaf is named."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from mpjax._base.dtypes import is_float_dtype

_VALUE = jax.tree_util.GetAttrKey("value")


def path_name(keypath: Sequence[Any]) -> str:
    """Joins a JAX key path with `/`, leaving out the `value` that ends the path of an NNX variable.

    Example:
        >>> [(path, _)] = jax.tree.leaves_with_path({"layers": [{"kernel": 0}]})
        >>> path_name(path)
        'layers/0/kernel'
    """
    if len(keypath) > 1 and keypath[-1] == _VALUE:
        keypath = keypath[:-1]
    return jax.tree_util.keystr(tuple(keypath), simple=True, separator="/")


def is_array(leaf: Any) -> bool:
    """Tells whether `leaf` is a JAX array or tracer, a numeric NumPy array or scalar, or a `ShapeDtypeStruct`."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUTMm"
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def is_floating(leaf: Any) -> bool:
    """Tells whether `leaf` is an array of real floating numbers. Python floats are not arrays."""
    return is_array(leaf) and is_float_dtype(leaf.dtype)
