"""Matmuls over groups of consecutive rows, as a mixture of experts has them.

XLA computes a ragged dot for every group on every row. Here each group is cut into whole tiles and a padded
remainder, and each of the two kinds runs as one batched matmul. No shape depends on the groups' sizes.

Two operations are each other's derivatives. With any leading batch axes, and `sizes` of shape `[g]`:

    by_group:   [m, k] x [g, k, n] -> [m, n]
    per_group:  [m, k] x [m, n]    -> [g, k, n]
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad

from mpjax._base.dtypes import F32
from mpjax._transform.ops.define import define
from mpjax._transform.ops.product import rounded_einsum
from mpjax._transform.ops.sharded import per_shard
from mpjax._transform.ops.target import Target

# On an H100, copying a group's matrix for one more tile takes as long as multiplying it with this many rows.
_ROWS_PER_COPY = 400
_TILE_MULTIPLE = 128


class Types(NamedTuple):
    """The type to which the operands are rounded, that of the result, and that of each operand's gradient."""

    operands: np.dtype
    result: np.dtype
    gradients: tuple[np.dtype, np.dtype] = (F32, F32)


def by_group(x: Any, matrices: Any, sizes: Any, types: Types, transposed: bool = False) -> jax.Array:
    """Each row times its group's matrix, or that matrix's transpose. Rows after the last group give zero."""
    return _by_group_p.bind(x, matrices, sizes, types=types, transposed=transposed)[0]


def per_group(x: Any, y: Any, sizes: Any, types: Types) -> jax.Array:
    """For each group, the sum of the outer products of its rows."""
    return _per_group_p.bind(x, y, sizes, types=types)[0]


class _Tiles:
    """Where the rows lie in the tiles, for groups that span `starts` to `ends`."""

    def __init__(self, starts: Any, ends: Any, rows: int) -> None:
        # Larger tiles need fewer copies of the matrices, and more padding.
        best = min(math.sqrt(_ROWS_PER_COPY * rows / len(ends)), rows / len(ends))
        multiple = _TILE_MULTIPLE if best >= _TILE_MULTIPLE else 8
        self._rows, self._size = rows, max(round(best / multiple), 1) * multiple
        self._starts, self._ends, self._whole = starts, ends, (ends - starts) // self._size
        self._before = jnp.cumsum(self._whole) - self._whole
        self._tiles = jnp.arange(max(rows // self._size, 1))
        self.groups = _search(self._before + self._whole, self._tiles)  # of each whole tile; past the end if unused

    def split(self, x: Any) -> tuple[Any, Any]:
        """The whole tiles and each group's remainder. Padding is zero, so junk in other rows reaches nothing."""
        within, origins = jnp.arange(self._size), self._starts - self._before * self._size
        whole = (_take(origins, self.groups, self._rows) + self._tiles * self._size)[:, None] + within
        rest = (self._starts + self._whole * self._size)[:, None] + within
        return _take(x, whole), _take(x, jnp.where(rest < self._ends[:, None], rest, self._rows))

    def join(self, whole: Any, rest: Any) -> jax.Array:
        """The inverse of `split`."""
        rows = jnp.arange(self._rows)
        group = _search(self._ends, rows)
        offset, in_whole = rows - _take(self._starts, group), _take(self._whole, group) * self._size
        first = _take(whole.reshape(-1, whole.shape[-1]), _take(self._before, group) * self._size + offset)
        last = _take(rest.reshape(-1, rest.shape[-1]), group * self._size + offset - in_whole)
        return jnp.where((offset >= 0)[:, None], jnp.where((offset < in_whole)[:, None], first, last), 0)


def _search(ends: Any, positions: Any) -> jax.Array:
    return jnp.searchsorted(ends, positions, side="right", method="compare_all")


def _take(x: Any, indices: Any, fill: int = 0) -> jax.Array:
    return x.at[indices].get(mode="fill", fill_value=fill, wrap_negative_indices=False)


def _einsum(subscripts: str, a: Any, b: Any, result: np.dtype) -> jax.Array:
    if a.dtype == F32:
        return jnp.einsum(subscripts, a, b, precision="highest").astype(result)
    return rounded_einsum(subscripts, a, b, a.dtype, result)


def _tiled_by_group(x: Any, matrices: Any, starts: Any, ends: Any, result: Any, transposed: bool) -> jax.Array:
    tiles, subscripts = _Tiles(starts, ends, len(x)), "tmk,tnk->tmn" if transposed else "tmk,tkn->tmn"
    whole, rest = tiles.split(x)
    copies = matrices.at[tiles.groups].get(mode="clip")
    return tiles.join(_einsum(subscripts, whole, copies, result), _einsum(subscripts, rest, matrices, result))


def _tiled_per_group(x: Any, y: Any, starts: Any, ends: Any, result: Any) -> jax.Array:
    tiles = _Tiles(starts, ends, len(x))
    whole, rest = (_einsum("tmk,tmn->tkn", *pair, F32) for pair in zip(tiles.split(x), tiles.split(y)))
    return rest.at[tiles.groups].add(whole, mode="drop", indices_are_sorted=True).astype(result)


def _run(tiled: Callable[..., Any], a: Any, b: Any, sizes: Any, *, types: Types, places: Any = (), **form: Any) -> Any:
    """On a shard, `places` says which rows and which groups it holds."""

    def one(a: Any, b: Any, sizes: Any) -> jax.Array:
        ends = jnp.cumsum(sizes) - dict(places).get("m", 0) * len(a)
        bounds = jnp.clip(jnp.stack([ends - sizes, ends]), 0, len(a))
        if "g" in places:
            bounds = jax.lax.dynamic_slice_in_dim(bounds, places["g"] * len(b), len(b), axis=1)
        return tiled(a, b, *bounds, types.result, **form)

    batched = functools.reduce(lambda fun, _: jax.vmap(fun), sizes.shape[:-1], one)
    return batched(a.astype(types.operands), b.astype(types.operands), sizes)


def _native(a: Any, b: Any, sizes: Any, *, types: Types, transposed: bool | None = None) -> jax.Array:
    """JAX's own ragged dot, for which TPUs have a kernel."""
    n, batch = sizes.ndim - 1, tuple(range(sizes.ndim - 1))
    summed, groups = (([n], [n]), []) if transposed is None else (([n + 1], [n + 1 + transposed]), [n])
    numbers = jax.lax.RaggedDotDimensionNumbers((summed, (batch, batch)), [n], groups)
    precision = "highest" if types.operands == F32 else None
    a, b = a.astype(types.operands), b.astype(types.operands)
    result = jax.lax.ragged_dot_general(a, b, sizes, numbers, precision, types.result)
    return result if groups else jnp.moveaxis(result, 0, n)


def _operation(name: str, tiled: Callable[..., Any], axes: Callable[..., Sequence[str]], transpose: Any) -> Primitive:
    """`axes(**params)` labels the axes of the two operands and of the result, as an einsum would."""

    def result_type(a: Any, b: Any, sizes: Any, *, types: Types, **form: Any) -> Any:
        batch, (left, right, result) = sizes.shape[:-1], axes(**form)
        extents = dict(zip(f"g{left}{right}", (sizes.shape[-1], *a.shape[len(batch) :], *b.shape[len(batch) :])))
        shape = (*batch, *map(extents.get, result))
        return a.update(shape=shape, dtype=types.result, weak_type=False, sharding=a.sharding.update(spec=jax.P()))

    def backend(target: Target, a: Any, b: Any, sizes: Any, *, types: Types, **form: Any) -> Any:
        if target.platform is None:
            return lambda *args: [_native(*args, types=types, **form)]
        if not target.partitioned:
            return None
        batch = [f"b{i}" for i in range(sizes.ndim - 1)]
        *operands, result = ([*batch, *labels] for labels in axes(**form))

        def kernel(*args: Any, places: Any = ()) -> list[Any]:
            return [_run(tiled, *args, types=types, places=places, **form)]

        return per_shard(kernel, [*operands, [*batch, "all"]], [result], [*batch, *"mkng"], {})

    def jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        a, b = (jnp.asarray(x).astype(params["types"].operands) for x in primals[:2])  # what the backward pass keeps
        pairs = [pair for pair in ((tangents[0], b), (a, tangents[1])) if ad.Zero not in map(type, pair)]
        result, *terms = (primitive.bind(*pair, primals[2], **params)[0] for pair in [(a, b), *pairs])
        return [result], [functools.reduce(jnp.add, terms) if terms else ad.Zero(jax.typeof(result).to_tangent_aval())]

    def transposed(cotangents: Any, a: Any, b: Any, sizes: Any, *, types: Types, **form: Any) -> list[Any]:
        side = int(ad.is_undefined_primal(b))
        cotangent = ad.instantiate_zeros(cotangents[0]).astype(types.operands)
        backward = Types(types.operands, types.gradients[side])
        gradient = transpose(side, cotangent, (b, a)[side], sizes, backward, **form).astype((a, b)[side].aval.dtype)
        return [gradient if i == side else None for i in range(3)]

    primitive = define(
        name,
        lambda *args, **params: [_run(tiled, *args, **params)],
        lambda *args, **params: [result_type(*args, **params)],
        backend=backend,
        jvp=jvp,
        transpose=transposed,
        multiple_results=True,
    )
    return primitive


def _transpose_by_group(side: int, cotangent: Any, known: Any, sizes: Any, types: Types, transposed: bool) -> Any:
    if side == 0:
        return by_group(cotangent, known, sizes, types, not transposed)
    return per_group(*((cotangent, known) if transposed else (known, cotangent)), sizes, types)


def _transpose_per_group(side: int, cotangent: Any, known: Any, sizes: Any, types: Types) -> Any:
    return by_group(known, cotangent, sizes, types, side == 0)


_by_group_p = _operation(
    "by_group", _tiled_by_group, lambda transposed: ("mk", "gnk" if transposed else "gkn", "mn"), _transpose_by_group
)
_per_group_p = _operation("per_group", _tiled_per_group, lambda: ("mk", "mn", "gkn"), _transpose_per_group)
