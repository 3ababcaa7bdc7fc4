"""Checks that batches have one size, and pads one to a size that divides."""

import collections
import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from mpjax._base.errors import CheckError, Offender, listing, refuse
from mpjax._base.flat import Flat


def check_batch_sizes(batches: Any, *, axis: int = 0, shards: Any = None) -> int:
    """Returns the size that every array in `batches` has along `axis`.

    A mean of means equals the mean only when the parts are equal, so every leaf is compared with every other, across
    sources and towers alike. Scalars and leaves that are no arrays have no rows, and are left out.

    Args:
        batches: A batch, or any nesting of batches. A tree of plain integers is read as the sizes themselves.
        axis: The batch axis.
        shards: How many equal parts (shards or micro-batches) the batch must split into. A `Mesh` or a list of
            devices stands for its size, and a `NamedSharding` for the number of parts it makes along `axis`.

    Raises:
        CheckError: If the sizes differ, are zero or do not divide by `shards`.

    Example:
        >>> import numpy as np, mpjax
        >>> mpjax.check_batch_sizes({"x": np.ones((8, 3)), "y": np.ones(8)}, shards=4)
        8
    """
    flat = Flat(batches)
    flat.require_pytree("check_batch_sizes")
    parts = 1 if shards is None else _count(shards, axis, "shards")
    sizes = _row_counts(flat, axis)
    if not sizes and flat.leaves and all(map(_is_integer, flat.leaves)):
        sizes = dict(enumerate(map(int, flat.leaves)))
    size = _common_size(flat, sizes, axis)
    if size % parts:
        nearest = " or ".join(str(n) for n in (size - size % parts, size + -size % parts) if n != 0)
        refuse(
            f"A batch of {size} rows does not split into {parts} equal parts",
            [Offender(flat.paths[i], "size", f"{size} rows", nearest) for i in sizes],
            f"Use {nearest} rows, or pad: batch, mask = mpjax.pad_batch(batch, {parts}{f', axis={axis}' * bool(axis)})",
        )
    return size


def pad_batch(batch: Any, multiple: Any, *, axis: int = 0) -> tuple[Any, Any]:
    """Pads every array in `batch` to the next multiple of `multiple` rows.

    The padding repeats the batch's own rows from the start. Zeros could make a loss NaN, which no mask removes from a
    gradient. Weight each row's loss by the mask and divide by `mask.sum()`.

    Args:
        batch: A pytree of arrays with a common size. NumPy arrays stay NumPy arrays, and scalars pass through.
        multiple: A positive integer, or anything else that `check_batch_sizes` takes as `shards`.
        axis: The batch axis.

    Returns:
        The padded batch (the same object if its size divides), and a boolean vector that is true for the real rows.

    Example:
        >>> import numpy as np, mpjax
        >>> mpjax.pad_batch(np.array([7, 8, 9]), 4)
        (array([7, 8, 9, 7]), array([ True,  True,  True, False]))
    """
    flat = Flat(batch)
    flat.require_pytree("pad_batch")
    parts = _count(multiple, axis, "multiple")
    sizes = _row_counts(flat, axis)
    size = _common_size(flat, sizes, axis)
    total = size + -size % parts
    mask: Any = np.arange(total) < size
    if any(isinstance(flat.leaves[i], jax.Array) for i in sizes):
        mask = _mask(size, total)
    if total == size:
        return batch, mask
    leaves = [_pad(leaf, total, axis) if i in sizes else leaf for i, leaf in enumerate(flat.leaves)]
    return flat.treedef.unflatten(leaves), mask


def _row_counts(flat: Flat, axis: int) -> dict[int, int]:
    """Maps the index of each leaf that has rows to their number."""
    if not _is_integer(axis):
        raise ValueError(f"axis must be an integer, but got {axis!r}.")
    shapes = {i: leaf.shape for i, leaf in enumerate(flat.leaves) if len(getattr(leaf, "shape", ()))}
    short = [i for i, shape in shapes.items() if not -len(shape) <= axis < len(shape)]
    refuse(
        f"No axis {axis}",
        [Offender(flat.paths[i], "size", f"shape {tuple(shapes[i])}", f"an axis {axis}") for i in short],
        "Pass only arrays that have the batch axis.",
    )
    return {i: shape[axis] for i, shape in shapes.items()}


def _common_size(flat: Flat, sizes: dict[int, int], axis: int) -> int:
    if not sizes:
        raise CheckError("The batch holds no array with a batch axis. Convert lists of numbers with np.asarray.")
    size, *others = set(sizes.values())
    if others:
        usual = collections.Counter(sizes.values()).most_common(1)[0][0]
        example = flat.paths[next(i for i, n in sizes.items() if n == usual)]
        offenders = [
            Offender(flat.paths[i], "size", f"{n} rows", f"{usual} as in {example}")
            for i, n in sizes.items()
            if n != usual
        ]
        fix = (
            "Give every part the same number of rows: drop the extra ones, or pad the short parts with mpjax.pad_batch."
        )
        raise CheckError(listing(f"Batch sizes differ along axis {axis}", offenders, fix), offenders)
    if size <= 0:
        offenders = [Offender(flat.paths[i], "size", f"{size} rows", "at least 1") for i in sizes]
        refuse("The batch is empty", offenders, "A mean over no rows is NaN. Skip this batch.")
    return size


def _count(parts: Any, axis: int, name: str) -> int:
    if isinstance(parts, Mesh | AbstractMesh):
        return parts.size
    if isinstance(parts, NamedSharding):
        if axis < 0:
            raise ValueError(f"With a sharding as {name}, count axis from the front; got {axis}.")
        names = parts.spec[axis] if axis < len(parts.spec) else None
        return math.prod(parts.mesh.shape[n] for n in jax.tree.leaves(names))
    if isinstance(parts, Sequence) and parts and all(isinstance(part, jax.Device) for part in parts):
        return len(parts)
    if not _is_integer(parts) or parts < 1:
        raise ValueError(f"{name} must be a positive integer, a Mesh or a NamedSharding, but got {parts!r}.")
    return int(parts)


def _is_integer(x: Any) -> bool:
    return isinstance(x, numbers.Integral) and not isinstance(x, bool)


def _pad(leaf: Any, total: int, axis: int) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        shape = list(leaf.shape)
        shape[axis] = total
        return leaf.update(shape=tuple(shape))
    if isinstance(leaf, jax.Array):
        return _repeat_rows(leaf, total, axis % leaf.ndim)
    return np.take(np.asarray(leaf), np.arange(total), axis, mode="wrap")


@functools.partial(jax.jit, static_argnums=(1, 2))
def _repeat_rows(x: jax.Array, total: int, axis: int) -> jax.Array:
    copies, rest = divmod(total, x.shape[axis])
    return jax.lax.concatenate([*[x] * copies, jax.lax.slice_in_dim(x, 0, rest, axis=axis)], axis)


@functools.partial(jax.jit, static_argnums=1)
def _mask(size: int, total: int) -> jax.Array:
    return jnp.arange(total) < size
