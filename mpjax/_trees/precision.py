"""Takes float32 leaves down to half precision and back, by platform."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from mpjax._base.cast import cast_leaves
from mpjax._base.devices import parse_platform, platform_of, sharding_of
from mpjax._base.dtypes import F32, HALVES, parse_dtype
from mpjax._base.flat import Flat


def to_reduced_precision(tree: Any, dtype: Any = "bf16") -> Any:
    """Casts the float32 leaves of `tree` to half precision, and returns every other leaf as it is.

    An optimizer state or a loss scale inside `tree` stays float32. If nothing changes, the result is `tree` itself.

    Args:
        tree: Any pytree.
        dtype: `"bf16"` or `"f16"`, or a mapping from platforms to them. None, or a platform that is not in the
            mapping, means off. NumPy leaves count as being on the CPU, and tracers on the default backend.

    Example:
        >>> import numpy as np, mpjax
        >>> x = np.ones(2, np.float32)
        >>> mpjax.to_reduced_precision(x, "f16").dtype
        dtype('float16')
        >>> mpjax.to_reduced_precision(x, {"gpu": "f16", "cpu": None}) is x
        True
    """
    targets = _by_platform(dtype) if isinstance(dtype, Mapping) else _half(dtype)
    flat = Flat(tree)
    flat.require_pytree("to_reduced_precision")
    return _convert(flat, {F32}, targets, flat.guarded())


def to_full_precision(tree: Any, platforms: str | Iterable[str] | None = None) -> Any:
    """Casts the bfloat16 and float16 leaves of `tree` to float32, and returns every other leaf as it is.

    Args:
        tree: Any pytree.
        platforms: The platform or platforms whose leaves are cast; None for all. The mapping that was given to
            `to_reduced_precision` works too.

    Example:
        >>> import numpy as np, mpjax
        >>> mpjax.to_full_precision(np.ones(2, np.float16)).dtype
        dtype('float32')
    """
    targets: Any = F32
    if isinstance(platforms, Mapping):
        targets = {parse_platform(platform): F32 for platform, on in platforms.items() if on not in (None, False)}
    elif platforms is not None:
        names = platforms if isinstance(platforms, Iterable) and not isinstance(platforms, str) else [platforms]
        targets = dict.fromkeys(map(parse_platform, names), F32)
    flat = Flat(tree)
    flat.require_pytree("to_full_precision")
    return _convert(flat, set(HALVES), targets, set())


def _convert(flat: Flat, sources: set[np.dtype], targets: Any, guarded: set[int]) -> Any:
    """Casts the leaves with a dtype in `sources` to `targets`: a dtype, None, or a dict of those by platform."""
    flat.refuse_raw_bytes(range(len(flat.leaves)))
    indices = [i for i, dtype in enumerate(flat.dtypes) if dtype in sources and i not in guarded]
    casts: dict[Any, list[int]] = {}
    if isinstance(targets, dict):
        cached = functools.cache(platform_of)
        for i in indices:
            casts.setdefault(targets.get(_platform(flat.leaves[i], cached)), []).append(i)
    elif indices:
        casts[targets] = indices
    casts.pop(None, None)
    leaves = flat.leaves
    for dtype, indices in casts.items():
        leaves = cast_leaves(leaves, indices, dtype)
    return flat.rebuild(leaves) if casts else flat.tree


def _platform(leaf: Any, platform_of: Callable[[Any], str]) -> str:
    if isinstance(leaf, np.ndarray | np.generic):
        return "cpu"
    sharding = sharding_of(leaf)
    return jax.default_backend() if sharding is None else platform_of(sharding)


def _by_platform(dtypes: Mapping[Any, Any]) -> dict[str, np.dtype | None]:
    targets = {parse_platform(platform): _half(dtype) for platform, dtype in dtypes.items()}
    if len(targets) < len(dtypes):
        raise ValueError(f"to_reduced_precision: {list(dtypes)} names a platform twice ('cuda' is 'gpu').")
    return targets


def _half(x: Any) -> np.dtype | None:
    dtype = None if x is None else parse_dtype(x)
    if dtype is not None and dtype not in HALVES:
        raise ValueError(f"to_reduced_precision: dtype must be 'bf16', 'f16' or None for off, but got {dtype.name}.")
    return dtype
