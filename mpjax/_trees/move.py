"""`to`: casts and moves a tree."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from mpjax._base.cast import cast_leaves, replaced, to_cast
from mpjax._base.devices import Place, describe_sharding, has_devices, platform_of, same_sharding, sharding_of
from mpjax._base.errors import Offender, refuse
from mpjax._base.flat import Flat, Where
from mpjax._trees.targets import parse_targets, targets_like


def to(
    tree: Any,
    *targets: Any,
    dtype: Any = None,
    device: Any = None,
    like: Any = None,
    copy: bool = False,
    where: Where = None,
) -> Any:
    """Returns `tree` with its real floating leaves cast and its arrays moved.

    Everything is validated first, and `tree` itself is never changed. A cast alone leaves each array where it is.
    Tied leaves stay tied. If nothing has to change, the result is `tree` itself.

    An optimizer state or a loss scale inside `tree` moves with it but is not narrowed, unless `where` asks for it, as
    `where="opt_state"` does.

    Args:
        tree: Any pytree. Leaves that are no arrays pass through.
        *targets: A dtype, a device, or both in either order; or an array, which stands for `like`.
        dtype: A floating dtype, or its name.
        device: A `jax.Device`, a `Sharding`, a `Mesh` (replicates), `"pinned_host"`, or a name such as `"cuda:1"`.
            A bare platform such as `"cpu"` stands for its first local device.
        like: An array, whose dtype and sharding every leaf takes; or a tree with the same paths, whose leaves are
            arrays, `ShapeDtypeStruct`s or shardings.
        copy: Whether arrays that need no change get new buffers too, as before a donation.
        where: Limits the call: a regex searched in each `/`-joined path, or a function of path and leaf.

    Example:
        >>> import jax.numpy as jnp, mpjax
        >>> params = {"kernel": jnp.ones(2), "norm": jnp.ones(2), "count": jnp.array(257)}
        >>> half = mpjax.to(params, "cpu", "bf16", where="^(?!.*norm)")
        >>> {name: leaf.dtype.name for name, leaf in half.items()}
        {'count': 'int32', 'kernel': 'bfloat16', 'norm': 'float32'}
    """
    dtype, place, like = parse_targets(targets, dtype, device, like)
    flat = Flat(tree)
    flat.require_pytree("to")
    # A plain cast of everything needs no list of indices, which a large tree would notice.
    selected = None if where is None and place is None and like is None and not copy else flat.select(where)
    flat.refuse_raw_bytes(range(len(flat.leaves)) if selected is None else selected)
    casts: dict[np.dtype, Sequence[int]] = {}
    places: dict[int, Place] = {}
    if like is not None:
        casts, places = targets_like(flat, selected or (), like)
    if dtype is not None and (indices := to_cast(flat, selected, dtype, flat.guarded(where, selected or ()))):
        casts = {dtype: indices}
    if place is not None:
        places = dict.fromkeys(selected or (), place)
    moves = _plan_moves(flat, places, casts) if places else {}
    if not (casts or moves or copy):
        return tree

    # Data crosses between devices in the narrower of its two dtypes. NumPy data is cast first, since JAX may lack its
    # dtype.
    leaves, after = flat.leaves, {}
    for target, indices in casts.items():
        if moves:
            late = {
                i for i in indices if isinstance(leaves[i], jax.Array) and flat.dtypes[i].itemsize < target.itemsize
            }
            after[target], indices = sorted(late), [i for i in indices if i not in late]
        leaves = cast_leaves(leaves, indices, target)
    if copy:
        leaves = _copy(leaves, [i for i in selected or () if leaves[i] is flat.leaves[i]])
    if moves:
        leaves = _move(leaves, moves)
    for target, indices in after.items():
        leaves = cast_leaves(leaves, indices, target)
    return flat.rebuild(leaves)


def _plan_moves(flat: Flat, places: dict[int, Place], casts: dict[np.dtype, Sequence[int]]) -> dict[int, Any]:
    """Returns the destination of each leaf that is not yet in its place, and refuses those that cannot go there."""
    destination_of, is_there = functools.cache(Place.destination), functools.cache(same_sharding)
    misfit = functools.cache(_misfit)
    recast = {i for indices in casts.values() for i in indices}
    moves: dict[int, Any] = {}
    misfits, overflows = [], []
    for i, place in places.items():
        leaf = flat.leaves[i]
        if flat.dtypes[i] == jax.dtypes.float0:  # the gradient of an integer, which has no data
            continue
        if place.memory == "pinned_host" and isinstance(leaf, jax.core.Tracer):
            moves[i] = jax.memory.Space.Host
            continue
        current = sharding_of(leaf)
        destination = destination_of(place, current)
        if current is not None and is_there(current, destination, leaf.ndim):
            continue
        moves[i] = destination
        if expected := misfit(destination, leaf.shape):
            misfits.append(Offender(flat.paths[i], "placement", f"shape {leaf.shape}", expected))
        if isinstance(leaf, np.ndarray | np.generic) and i not in recast and (overflow := _overflow(leaf)):
            overflows.append(Offender(flat.paths[i], "dtype", *overflow))
    refuse("The sharding does not fit", misfits, "Leave these out with where=, or pass a tree of shardings as like=.")
    refuse(
        "Values would be lost, since JAX narrows 64-bit data to 32 bits",
        overflows,
        "Call jax.config.update('jax_enable_x64', True), or leave these on the host with where=.",
    )
    return moves


def _misfit(sharding: Sharding, shape: tuple[int, ...]) -> str | None:
    """Says what `sharding` needs of a shape, if this one lacks it."""
    if isinstance(sharding, NamedSharding) and len(sharding.spec) > len(shape):
        return f"at least {len(sharding.spec)} axes for {describe_sharding(sharding)}"
    try:
        sharding.shard_shape(shape)
    except ValueError:
        return f"sizes that divide evenly under {describe_sharding(sharding)}"
    return None


def _overflow(leaf: Any) -> tuple[str, str] | None:
    """Returns what was found and what was expected, if JAX's dtype for this NumPy data cannot hold its values."""
    if leaf.itemsize < 8 or (dtype := jax.dtypes.canonicalize_dtype(leaf.dtype.type)) == leaf.dtype.type:
        return None
    values = np.asarray(leaf)
    with np.errstate(over="ignore"):
        narrow = values.astype(dtype)
    lost = narrow != values if dtype.kind in "iu" else np.isfinite(values) & ~np.isfinite(narrow)
    return (f"{leaf.dtype.name} value {values[lost][0]}", f"one that fits {dtype.name}") if lost.any() else None


def _move(leaves: Sequence[Any], moves: dict[int, Any]) -> list[Any]:
    """Moves all leaves in one transfer. An object that occurs twice with one destination moves once."""
    keys = [(id(leaves[i]), destination) for i, destination in moves.items()]
    sources = dict(zip(keys, (leaves[i] for i in moves)))
    moved = {key: x.update(sharding=key[1]) for key, x in sources.items() if isinstance(x, jax.ShapeDtypeStruct)}
    real = [key for key in sources if key not in moved]
    on_cpu = functools.cache(_on_cpu)
    arrays = [_sendable(x, on_cpu(key[1])) if isinstance(x := sources[key], np.ndarray) else x for key in real]
    moved.update(zip(real, jax.device_put(arrays, [destination for _, destination in real])))
    for key, x in moved.items():
        # Inside jit, device_put does not bind the compiler on a mesh's automatic axes.
        if isinstance(x, jax.core.Tracer) and isinstance(key[1], NamedSharding) and key[1].mesh.are_all_axes_auto:
            moved[key] = jax.lax.with_sharding_constraint(x, key[1])
    return replaced(leaves, list(moves), [moved[key] for key in keys])


def _on_cpu(sharding: Sharding) -> bool:
    return has_devices(sharding) and platform_of(sharding) == "cpu"


def _sendable(x: np.ndarray, to_cpu: bool) -> np.ndarray:
    if not x.dtype.isnative:
        return x.astype(x.dtype.type)
    return x.copy() if to_cpu else x  # a CPU device may adopt the buffer, and would then see later writes to it


def _copy(leaves: Sequence[Any], indices: Sequence[int]) -> list[Any]:
    distinct = {id(leaves[i]): leaves[i] for i in indices}
    on_device = {key: leaf for key, leaf in distinct.items() if isinstance(leaf, jax.Array)}
    copies = {key: leaf.copy() for key, leaf in distinct.items() if isinstance(leaf, np.ndarray)}
    copies.update(zip(on_device, jax.device_put(list(on_device.values()), may_alias=False)))
    return replaced(leaves, indices, [copies.get(id(leaves[i]), leaves[i]) for i in indices])
