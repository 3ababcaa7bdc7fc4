"""The precision policy, and the strings and foreign objects that stand for one."""

import dataclasses
import re
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from mpjax._base.cast import cast_tree
from mpjax._base.dtypes import BF16, F16, F32, FP8, parse_dtype, short_name

_FIELDS = {
    spelling: field
    for field in ("param", "compute", "output")
    for spelling in (field, field[0], f"{field}s", f"{field}_dtype")
}
# What Keras, Lightning and Accelerate call their modes, once "mixed" is taken out.
_MODES = {"16": "f16", "32": "f32", "32-true": "f32", "no": "f32", "off": "f32"}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Policy:
    """Which dtypes a program computes in, stores its weights in and returns. Frozen and hashable.

    Args:
        compute: The dtype of matmul and convolution operands: `"bf16"`, `"f16"`, `"fp8"`, or `"f32"` for off.
        param: The dtype of the master weights: `"f32"` or `"bf16"`.
        output: The dtype of floating results. `None` keeps the function's own.
        keep: One regex or several, for products that stay float32. Each is searched in the name scope and in the
            `/`-joined path of the parameter that feeds the product.
        fuse: False turns off all the fused kernels, such as attention.
        disable: The name of a rule to turn off, as `explain` shows it, or several names.

    Example:
        >>> import jax.numpy as jnp
        >>> policy = Policy("f16", keep="router")
        >>> print(policy)
        f16, keep=('router',)
        >>> policy.cast_to_compute({"w": jnp.ones(2)})["w"].dtype
        dtype('float16')
    """

    compute: np.dtype
    param: np.dtype
    output: np.dtype | None
    keep: tuple[str, ...]
    fuse: bool | None
    disable: tuple[str, ...]

    def __init__(
        self,
        compute: Any = "bf16",
        param: Any = "f32",
        output: Any = None,
        keep: str | re.Pattern[str] | Iterable[str | re.Pattern[str]] | None = (),
        *,
        fuse: bool | None = None,
        disable: str | Iterable[str] | None = (),
    ) -> None:
        if not isinstance(fuse, bool | None):
            raise ValueError(f"Policy: fuse must be True, False or None, but got {fuse!r}.")
        vars(self).update(
            compute=_one_of("compute", _mode(compute), (BF16, F16, FP8, F32)),
            param=_one_of("param", param, (F32, BF16)),
            output=None if output is None else _one_of("output", output, (F32, BF16, F16)),
            keep=_patterns(keep),
            fuse=fuse,
            disable=_rule_names(disable),
        )

    @property
    def fp8(self) -> bool:
        """Whether large products run in 8 bits."""
        return self.compute == FP8

    @property
    def half(self) -> np.dtype:
        """The working dtype: `compute`, but bfloat16 under fp8, whose values mean nothing without their scales."""
        return BF16 if self.fp8 else self.compute

    def disables(self, rule: str) -> bool:
        """Whether `disable` names that rule."""
        return bool(self.disable) and _rule_names(rule)[0] in self.disable

    def cast_to_compute[T](self, tree: T) -> T:
        """Casts the real floating leaves of `tree` to the working dtype, `half`."""
        return cast_tree(tree, self.half)

    def cast_to_param[T](self, tree: T) -> T:
        """Casts the real floating leaves of `tree` to `param`."""
        return cast_tree(tree, self.param)

    def cast_to_output[T](self, tree: T) -> T:
        """Casts the real floating leaves of `tree` to `output`, if the policy has one."""
        return tree if self.output is None else cast_tree(tree, self.output)

    def __str__(self) -> str:
        return ", ".join([short_name(self.compute), *(f"{name}={value}" for name, value in self._options().items())])

    def __repr__(self) -> str:
        options = (f"{name}={value!r}" for name, value in self._options().items())
        return f"Policy({', '.join([repr(short_name(self.compute)), *options])})"

    def _options(self) -> dict[str, Any]:
        """The fields after `compute` that are not at their defaults."""
        options = {
            "param": None if self.param == F32 else short_name(self.param),
            "output": None if self.output is None else short_name(self.output),
            "keep": self.keep or None,
            "fuse": self.fuse,
            "disable": self.disable or None,
        }
        return {name: value for name, value in options.items() if value is not None}


def as_policy(policy: Any) -> Policy:
    """Returns the `Policy` that a policy, a dtype, a name, a `"p=f32,c=bf16,o=f32"` string or a jmp policy stands for.

    Example:
        >>> as_policy("params=float32, compute=float16, output=float32")
        Policy('f16', output='f32')
    """
    if isinstance(policy, Policy):
        return policy
    if isinstance(policy, str) and "=" in policy:
        return Policy(**_fields(policy))
    if hasattr(policy, "compute_dtype") and hasattr(policy, "param_dtype"):
        return Policy(policy.compute_dtype, policy.param_dtype, getattr(policy, "output_dtype", None))
    return Policy(policy)


def _fields(text: str) -> dict[str, Any]:
    fields = {}
    for part in filter(str.strip, text.split(",")):
        key, equals, value = part.partition("=")
        field = _FIELDS.get(key.strip().lower()) if equals else "compute"
        if field is None or field in fields:
            problem = "is not one of p=, c= and o=" if field is None else f"sets {field} a second time"
            raise ValueError(f"Policy {text!r}: {part.strip()!r} {problem}. Write it like 'p=f32,c=bf16,o=f32'.")
        fields[field] = value if equals else key
    if "compute" not in fields:
        raise ValueError(f"Policy {text!r} names no compute dtype. Add one, as in 'p=f32,c=bf16,o=f32'.")
    return fields


def _mode(compute: Any) -> Any:
    if not isinstance(compute, str):
        return compute
    name = re.sub(r"^mixed[ _-]|[ _-]mixed$", "", compute.strip().lower())
    return _MODES.get(name, name)


def _one_of(field: str, value: Any, allowed: tuple[np.dtype, ...]) -> np.dtype:
    message = (
        f"Policy: {field} must be one of {', '.join(repr(short_name(d)) for d in allowed)}, but got {value!r:.80}."
    )
    try:
        dtype = parse_dtype(value)
    except ValueError:
        raise ValueError(message) from None
    if dtype not in allowed:
        hint = (
            " Most updates vanish in float16 weights; keep them in 'f32'." if (field, dtype) == ("param", F16) else ""
        )
        raise ValueError(message + hint)
    return dtype


def _rule_names(names: Any) -> tuple[str, ...]:
    given = names.split(",") if isinstance(names, str) else list(names) if isinstance(names, Iterable) else [names]
    if names is not None and not all(isinstance(name, str) for name in given):
        raise ValueError(f"Policy: disable takes names of rules, such as 'attention', but got {names!r:.80}.")
    return tuple(sorted({re.sub(r"[\s_-]+", " ", name).strip().lower() for name in given if name}))


def _patterns(keep: Any) -> tuple[str, ...]:
    if keep is None:
        return ()
    if isinstance(keep, str | bytes) or not isinstance(keep, Iterable):
        keep = (keep,)
    patterns = []
    for pattern in sorted(keep, key=str) if isinstance(keep, set | frozenset) else keep:
        if isinstance(pattern, re.Pattern):
            flags = "".join(letter for letter in "imsx" if pattern.flags & getattr(re, letter.upper()))
            pattern = f"(?{flags}){pattern.pattern}" if flags else pattern.pattern
        if not isinstance(pattern, str) or not pattern:
            raise ValueError(f"Policy: keep takes non-empty regexes such as 'router', but got {pattern!r}.")
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(
                f"Policy: keep pattern {pattern!r} is not a valid regex ({error}). "
                "Write '.*' for any text, and use re.escape for a literal name."
            ) from None
        patterns.append(pattern)
    return tuple(patterns)
