"""The one dtype parser, and the short names that messages and reports use."""

import functools
import re
from typing import Any

import jax.numpy as jnp
import numpy as np

F32 = np.dtype(jnp.float32)
BF16 = np.dtype(jnp.bfloat16)
F16 = np.dtype(jnp.float16)
FP8 = np.dtype(jnp.float8_e4m3fn)
HALVES = (BF16, F16)

# Digits count bits. NumPy's own codes count bytes ("f16" is float128), so no string is left for it to guess at.
_SPELLINGS = {
    "float64": ("f64", "fp64", "double"),
    "float32": ("f32", "fp32", "float", "single", "full"),
    "bfloat16": ("bf16", "bfloat", "bfp16"),
    "float16": ("f16", "fp16", "half"),
    "float8_e4m3fn": ("fp8", "f8", "float8", "e4m3", "e4m3fn", "f8e4m3", "fp8e4m3", "f8e4m3fn"),
    "float8_e5m2": ("e5m2", "f8e5m2", "fp8e5m2"),
    "int32": ("i32", "s32", "int"),
    "int64": ("i64", "s64", "long"),
    "complex64": ("c64", "complex"),
}
_ALIASES = {alias: name for name, aliases in _SPELLINGS.items() for alias in (*aliases, name.replace("_", ""))}
_FULL_NAME = re.compile(r"bool|(u?int|float|complex)\d+(_\w+)?")
_FRAMEWORK = re.compile(r"^(torch|jax\.numpy|jnp|numpy|np|tensorflow|tf|ml_dtypes|mx|paddle)\.")


def parse_dtype(x: Any) -> np.dtype:
    """Returns the dtype that a name or a dtype object stands for.

    Letter case, surrounding spaces and a framework's prefix (`torch.`, `jnp.`) do not matter.

    Raises:
        ValueError: If `x` names no dtype.

    Example:
        >>> parse_dtype(" torch.Half ")
        dtype('float16')
    """
    if isinstance(x, np.dtype):
        return x
    if isinstance(x, str):
        dtype = _from_name(x)
    elif isinstance(x, type) and x in (float, int, complex):
        dtype = _from_name(x.__name__)
    elif isinstance(x, type) and (isinstance(getattr(x, "dtype", None), np.dtype) or issubclass(x, np.generic)):
        dtype = np.dtype(x) if x not in (np.floating, np.inexact, np.number, np.integer) else None
    elif x is bool:
        dtype = np.dtype(bool)
    elif type(x).__name__.lower() == "dtype":  # another framework's dtype object
        dtype = _from_name(getattr(x, "name", str(x)))
    else:
        dtype = None
    if dtype is None:
        raise ValueError(
            f"{x!r:.80} is not a dtype. Use a name such as 'f32', 'bf16' or 'f16', or an object such as jnp.bfloat16."
        )
    return dtype


def parse_float(x: Any, what: str) -> np.dtype:
    """Like `parse_dtype`, for an argument (named by `what` in the error) that must be a real floating type."""
    dtype = parse_dtype(x)
    if not is_float_dtype(dtype):
        raise ValueError(f"{what} must be a real floating dtype such as 'f32', 'bf16' or 'f16', but got {dtype.name}.")
    return dtype


def short_name(dtype: Any) -> str:
    """Returns `"f32"`, `"bf16"`, `"f16"`, `"fp8"` and the like; other dtypes keep their own names."""
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype)
    return "fp8" if name == FP8.name else re.sub(r"^(b?f)loat(\d+)$", r"\1\2", name)


@functools.cache
def is_float_dtype(dtype: Any) -> bool:
    """Tells whether `dtype` is a real floating type. Cached, since tree walks ask for every leaf."""
    return bool(jnp.issubdtype(dtype, jnp.floating))


def _from_name(text: str) -> np.dtype | None:
    name = _FRAMEWORK.sub("", text.strip().lower())
    name = _ALIASES.get(re.sub(r"[\s_-]", "", name), name)
    if name == "bfloat16" or _FULL_NAME.fullmatch(name):
        scalar_type = getattr(jnp, name, None)
        return None if scalar_type is None else np.dtype(scalar_type)
    return None
