"""Casts the floating leaves of a tree."""

from typing import Any

import jax
import numpy as np

from mpjax._base.paths import is_floating


def cast_tree(tree: Any, dtype: np.dtype) -> Any:
    """Returns `tree` with every real floating leaf in `dtype`."""
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if is_floating(leaf) else leaf, tree)
