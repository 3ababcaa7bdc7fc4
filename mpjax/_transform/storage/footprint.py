"""Foresees the memory of a program, by following XLA's choices of what to fuse, to share and to overwrite."""

import bisect
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import Var, jaxprs_in_params

from mpjax._transform.ir import nested
from mpjax._transform.ir.graph import Graph, Step
from mpjax._transform.ir.loop import Loop
from mpjax._transform.ir.primitives import ANNOTATIONS, FUSIBLE, is_product, size
from mpjax._transform.storage.sizes import Shares

# The result is the operand's own memory.
_VIEWS = ANNOTATIONS | {"differentiated_as", "half_cotangent", "kernel_results", "reshape", "squeeze", "stop_gradient"}
# Computed inside whichever kernel reads the result.
INLINE = (
    FUSIBLE
    | _VIEWS
    | {"bitcast_convert_type", "epilogue_bias", "gather", "plus_wide", "shift_left", "shift_right_arithmetic"}
    | {"random_bits", "random_unwrap", "random_wrap", "shift_right_logical"}
)
_OVERWRITING = ("dynamic_update_slice", "scatter", "product_update", "rewrite")
_CALLS = ("closed_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2")
# XLA stops fusing a chain that reads this many arrays.
_MAX_OPERANDS = 24


@dataclasses.dataclass(eq=False)
class Buffer:
    """A block of memory, and the first and last kernels that touch it.

    Attributes:
        spare: Buffers that its kernel reads element for element, and may overwrite if nothing else needs them.
    """

    nbytes: int
    born: int
    last: int
    spare: Sequence["Buffer"] = ()


@dataclasses.dataclass(eq=False)
class _Value:
    """An array that either has a buffer, or is computed from `reads` by each kernel that needs it."""

    nbytes: int
    time: int
    reads: Sequence[Buffer]
    buffer: Buffer | None = None


class Footprint(NamedTuple):
    """The buffers of a program, other than its arguments.

    Attributes:
        buffers: All of them.
        results: Those of the outputs.
        times: When each of the program's own steps begins.
    """

    buffers: list[Buffer]
    results: list[Buffer | None]
    times: list[int]


def footprint(graph: Graph, shares: Shares, fuses_all: bool = False) -> Footprint:
    """The buffers that `graph` needs.

    Args:
        graph: The program.
        shares: How arrays are divided among devices.
        fuses_all: Whether the readers of an elementwise value share a kernel, as in an optimizer's update. Otherwise
            a value with several readers is stored if it is smaller than what it is computed from.
    """
    walk, times = _Walk(shares, fuses_all), list[int]()
    outputs = walk.run(graph, [walk.given(var) for var in graph.inputs], times)
    results = [walk.store(value) for value in outputs]
    for buffer in results:
        buffer.last = walk.now + 1
    for buffer in walk.buffers:
        dead = (x for x in buffer.spare if x.last == buffer.born > x.born >= 0 and x.nbytes == buffer.nbytes)
        if overwritten := next(dead, None):
            overwritten.last -= 1
    return Footprint(walk.buffers, [buffer if buffer.born >= 0 else None for buffer in results], times)


def busiest(buffers: Sequence[Buffer]) -> tuple[int, int]:
    """The most bytes that are in use at once, and when."""
    changes = sorted(x for b in buffers for x in ((b.born, b.nbytes), (b.last + 1, -b.nbytes)))
    totals = itertools.accumulate(change for _, change in changes)
    return max(zip(totals, (time for time, _ in changes)), key=lambda pair: pair[0], default=(0, 0))


def outside_results(buffers: Sequence[Buffer], results: Sequence[tuple[int, int]]) -> list[Buffer]:
    """The buffers that cannot borrow the memory of a result, given as its size and the time when it is written."""
    slots = sorted(((nbytes, [(born, 2**62)]) for nbytes, born in results), key=lambda slot: slot[0])
    sizes, left = [nbytes for nbytes, _ in slots], []
    for buffer in sorted(buffers, key=lambda buffer: -buffer.nbytes):
        # A small buffer is not worth the search.
        start = bisect.bisect_left(sizes, buffer.nbytes) if sizes and 64 * buffer.nbytes > sizes[-1] else len(sizes)
        for _, taken in slots[start:]:
            if all(buffer.last < first or last < buffer.born for first, last in taken):
                taken.append((buffer.born, buffer.last))
                break
        else:
            left.append(buffer)
    return left


class _Walk:
    def __init__(self, shares: Shares, fuses_all: bool = False) -> None:
        self._shares, self._fuses_all = shares, fuses_all
        self.bytes_of, self.now, self.buffers = shares.bytes_of, 0, list[Buffer]()
        self._filled: dict[int, int] = {}
        self._casts: dict[tuple[_Value, Any], _Value] = {}

    def given(self, var: Any) -> _Value:
        """A value whose memory someone else accounts for."""
        nbytes = self.bytes_of(var.aval)
        return _Value(nbytes, -1, (), Buffer(nbytes, -1, -1))

    def store(self, value: _Value) -> Buffer:
        """Gives a value a buffer, as of the time when it was defined."""
        if value.buffer is None:
            # An operand is seldom overwritten, since a matmul's result has another shape than the work after it.
            value.buffer = Buffer(value.nbytes, value.time, value.time, value.reads if self._fuses_all else ())
            self.buffers.append(value.buffer)
            for read in value.reads:
                read.last = max(read.last, value.time)
        return value.buffer

    def run(self, graph: Graph, args: Sequence[_Value], times: list[int] | None = None) -> list[_Value]:
        values = {var: self.given(var) for var in graph.constants} | dict(zip(graph.inputs, args, strict=True))

        def read(atom: Any) -> _Value:
            return values[atom] if isinstance(atom, Var) else _Value(0, self.now, ())

        for step in graph.steps:
            self.now += 1
            if times is not None:
                times.append(self.now)
            values.update(zip(step.outvars, self._step(graph, step, [*map(read, step.invars)]), strict=True))
        return [*map(read, graph.outputs)]

    def _step(self, graph: Graph, step: Step, operands: list[_Value]) -> list[_Value]:
        name = step.primitive.name
        if name == "optimization_barrier":
            return self._fenced(operands)
        if name in _VIEWS:
            return operands[: len(step.outvars)]
        if name in _CALLS:
            is_fenced = name == "remat2" and step.params["differentiated"] and step.params["prevent_cse"]
            return self.run(nested.bodies(step)[0].graph, self._fenced(operands) if is_fenced else operands)
        if name == "convert_element_type":
            return [self._cast(step, operands[0])]
        if name in INLINE:
            results = [self._inline(var, operands) for var in step.outvars]
            for var, value in () if self._fuses_all else zip(step.outvars, results):
                is_smaller = sum(b.nbytes for b in value.reads) > 1.1 * value.nbytes
                if len(value.reads) > _MAX_OPERANDS or (is_smaller and len(graph.consumers(var)) > 1):
                    self.store(value)
            return results
        if name in ("scan", "loop"):
            loop = step if isinstance(step, Loop) else Loop.of_scan(step)
            # XLA moves the broadcast of a small operand into the loop.
            is_spread = [32 * sum(b.nbytes for b in _reads([x])) < x.nbytes for x in operands[: loop.fixed]]
            operands[: loop.fixed] = [_Value(0, self.now, ()) if is_so else x for x, is_so in zip(operands, is_spread)]
        if name.startswith("scatter"):
            if any(reader.primitive.name == "add_any" for reader in graph.consumers(step.outvars[0])):
                operands[0] = dataclasses.replace(operands[0], time=self.now - 1)  # XLA needs no zeros for it
            reads = [self.store(operands[0]), *_reads(operands[1:])]
        else:
            reads = _reads(operands) if _is_reduction(step) else [*map(self.store, operands)]
        spare = reads[:1] if name.startswith(_OVERWRITING) else ()
        if name in ("scan", "loop"):
            spare = reads[loop.fixed : loop.fixed + loop.carried]
            self._scratch(self._round(loop))
        elif name == "fused_attention_backward":  # cuDNN sums the queries' gradient in float32
            self._scratch(2 * operands[0].nbytes)
        elif name.endswith("conv_general_dilated"):  # cuDNN's operands may be copied, padded or in another layout
            self._scratch(sum(value.nbytes for value in operands) + self.bytes_of(step.outvars[0].aval))
        elif bodies := list(jaxprs_in_params(step.params)):
            self._scratch(max(self._inside(nested.graph_of(body)) for body in bodies))
        if is_product(step) or name == "rewrite":
            self._scratch(sum(self._shares.gathered_bytes(x.aval) for x in (*step.invars, *step.outvars)))
        for buffer in reads:
            buffer.last = self.now
        results = [_Value(self.bytes_of(var.aval), self.now, ()) for var in step.outvars]
        for value in results:
            self.store(value).spare = spare
        return results

    def _fenced(self, operands: Sequence[_Value]) -> list[_Value]:
        """The same buffers under new names, so that nothing computed from them is shared with earlier work."""
        return [_Value(value.nbytes, self.now, (), self.store(value)) for value in operands]

    def _inline(self, var: Var, operands: Sequence[_Value]) -> _Value:
        nbytes, reads = self.bytes_of(var.aval), _reads(operands)
        # XLA fills equal arrays of zeros in one kernel.
        return _Value(nbytes, self.now if reads else self._filled.setdefault(nbytes, self.now), reads)

    def _cast(self, step: Step, operand: _Value) -> _Value:
        """XLA cancels a cast that undoes a widening, and does equal casts once."""
        key = operand, step.outvars[0].aval.dtype
        if key not in self._casts:
            result = self._casts[key] = self._inline(step.outvars[0], [operand])
            if result.nbytes > operand.nbytes:
                self._casts[result, step.invars[0].aval.dtype] = operand
        return self._casts[key]

    def _scratch(self, nbytes: int) -> None:
        self.buffers.append(Buffer(nbytes, self.now, self.now))

    def _inside(self, graph: Graph) -> int:
        found = footprint(graph, self._shares)
        return busiest([buffer for buffer in found.buffers if buffer not in found.results])[0]

    def _round(self, loop: Loop) -> int:
        """What one round needs. A slice is copied only for a kernel that cannot read it in place."""
        walk, whole = _Walk(self._shares), loop.fixed + loop.carried
        args = [walk.given(var) for var in loop.body.inputs]
        args[whole:] = [_Value(value.nbytes, 0, [walk.store(value)]) for value in args[whole:]]
        for value in walk.run(loop.body, args)[loop.carried :]:
            for buffer in _reads([value]):
                buffer.last = max(buffer.last, value.time)
        return busiest(walk.buffers)[0]


def _is_reduction(step: Step) -> bool:
    """Whether a kernel reduces its operands as it reads them, so that they can be computed inside it."""
    shrinks = 32 * sum(map(size, step.outvars)) <= sum(map(size, step.invars))
    is_plain = not is_product(step) and not isinstance(step, Loop) and not nested.bodies(step)
    return step.primitive.name.startswith(("argm", "reduce")) or (shrinks and is_plain)


def _reads(values: Sequence[_Value]) -> list[Buffer]:
    return list(dict.fromkeys(b for value in values for b in ([value.buffer] if value.buffer else value.reads)))
