"""How many bytes an array takes on one device."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax

from mpjax._transform.ir.primitives import count

BytesOf = Callable[[Any], int]


def whole_bytes(aval: Any) -> int:
    """The size of a type on all devices together."""
    return count(getattr(aval, "shape", ())) * getattr(getattr(aval, "dtype", None), "itemsize", 0)


def size_text(nbytes: float, up: bool = False) -> str:
    """A size to four digits, as `memory=` takes it. With `up` it is never less than `nbytes`."""
    power = min(int(math.log(max(nbytes, 1), 1024)), 4)
    scale = 10 ** max(3 - int(math.log10(max(nbytes / 1024**power, 1))), 0)
    number = (math.ceil if up else round)(nbytes / 1024**power * scale) / scale
    return f"{number:g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


@dataclasses.dataclass(frozen=True)
class Shares:
    """Into how many parts XLA divides each array, where types do not say.

    An array with the shape of a weight, of one layer of it or of its transpose is divided as that weight is, and any
    other as the batch is. So activations that tensor parallelism divides further count for too much.

    Attributes:
        weights: The number of parts for each such shape, with its sides sorted.
        batch: The number for the batch.
    """

    weights: Mapping[tuple[int, ...], int] = dataclasses.field(default_factory=dict, hash=False)
    batch: int = 1

    @classmethod
    def of(cls, weights: Any, batch: Any) -> "Shares":
        """Read off two trees of arrays or `ShapeDtypeStruct`s."""
        found: dict[tuple[int, ...], int] = {}
        for x in _arrays(weights):
            for shape in (x.shape, x.shape[1:])[: 1 + (len(x.shape) > 2)]:
                found[_sides(shape)] = min(_parts(x), found.get(_sides(shape), _parts(x)))
        largest = max(_arrays(batch), key=whole_bytes, default=None)
        return cls(found, 1 if largest is None else _parts(largest))

    def bytes_of(self, aval: Any) -> int:
        """The size of a type on one device."""
        nbytes, mesh = whole_bytes(aval), getattr(getattr(aval, "sharding", None), "mesh", None)
        if mesh is None or mesh.manual_axes:
            return nbytes
        if mesh.explicit_axes and not mesh.auto_axes:
            return nbytes // _parts(aval)
        return nbytes // self.weights.get(_sides(aval.shape), self.batch) if self.weights else nbytes

    def gathered_bytes(self, aval: Any) -> int:
        """What a product needs beyond that: with a divided batch, each device takes a weight or its gradient whole."""
        is_gathered = self.batch > 1 and _sides(aval.shape) in self.weights
        return whole_bytes(aval) - self.bytes_of(aval) if is_gathered else 0


def _arrays(tree: Any) -> list[Any]:
    return [x for x in jax.tree.leaves(tree) if hasattr(x, "shape") and not isinstance(x, jax.core.Tracer)]


def _sides(shape: Any) -> tuple[int, ...]:
    return tuple(sorted(count([side]) for side in shape if side != 1))


def _parts(x: Any) -> int:
    sharding = getattr(x, "sharding", None)
    return 1 if sharding is None else max(count(x.shape) // max(count(sharding.shard_shape(x.shape)), 1), 1)
