"""A roofline model of the kernels in a program that XLA compiled for an H100. It is not a timing.

Each kernel is charged max(flops / rate, bytes / bandwidth) plus a launch. The bf16 rate and the bandwidth were measured
on an H100 80GB HBM3. The FP8 rate (stas00/ml-engineering) and the attention rates (the H100 timings that tokamax 0.0.18
ships) are published measurements. The matmul and convolution efficiencies and the launch cost are assumptions. Triton's
and cuBLASLt's matmuls are charged alike. Caches, collectives and overlap are not modelled, a sort is charged as one
pass, and arithmetic outside dots is free.
"""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

BYTES_PER_S = 3.0e12
FLOPS_PER_S = {"f8": 1412e12, "s8": 1596e12, "bf16": 798e12, "f16": 798e12, "f32": 399e12, "f32 highest": 67e12}
EFFICIENCY = {"matmul": 0.85, "conv": 0.6}
# TFLOP/s at 512, 1k, 2k, 4k and 8k keys, by (heads wider than 64, causal, backward). Causal FLOPs count as half.
# Forward is cuDNN's. Backward is 1.15 times a Mosaic kernel's, which is how cuDNN compares on an H200.
ATTENTION_TFLOPS = {
    (False, True, False): (224, 311, 402, 468, 514),
    (False, False, False): (398, 463, 505, 536, 560),
    (True, True, False): (343, 448, 532, 595, 629),
    (True, False, False): (527, 600, 654, 679, 692),
    (False, True, True): (175, 240, 292, 329, 353),
    (False, False, True): (291, 347, 389, 405, 413),
    (True, True, True): (236, 331, 415, 469, 504),
    (True, False, True): (380, 463, 522, 555, 561),
}
BIAS_SLOWDOWN = 1.7  # of a cuDNN call that reads a bias or a mask; from one published forward timing
LAUNCH_S = 2e-6


class Kernel(NamedTuple):
    """One kernel, with its costs summed over the `times` that a step launches it."""

    kind: str
    seconds: float
    bytes: float
    label: str
    flops: float
    times: int
    op: "Op"
    workspace: float  # bytes that cuDNN asks for on a card, which a program compiled without one leaves out


class _Work(NamedTuple):
    kind: str = "memory"
    flops: float = 0.0
    seconds: float = 0.0  # of the arithmetic alone
    workspace: float = 0.0


def kernels(hlo: str) -> list[Kernel]:
    """The kernels that one run of this compiled program launches."""
    return list(_kernels(_parse(hlo), "ENTRY", 1))


class Op(NamedTuple):
    shapes: list[tuple[str, tuple[int, ...]]]
    opcode: str
    operands: list[str]
    attributes: str


_Computation = dict[str, Op]
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.+?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")
_FREE = {
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "opt-barrier",
    "after-all",
    "partition-id",
    "replica-id",
    "add-dependency",
}
_READS_PART = {"slice", "dynamic-slice", "gather"}
_WRITES_PART = {"dynamic-update-slice": 1, "scatter": 2}
_MIXES_ELEMENTS = {"dot", "reduce-window", "sort"}
_COLLECTIVES = ("all-", "collective-", "ragged-all-", "reduce-scatter")


def _parse(hlo: str) -> dict[str, _Computation]:
    module: dict[str, _Computation] = {}
    for line in hlo.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
            current = module["ENTRY" if header[1] else header[2]] = {}
        elif op := _INSTRUCTION.match(line):
            shapes = [
                (dtype, tuple(int(d) for d in dims.split(",") if d))
                for dtype, dims in re.findall(r"(\w+)\[([\d,]*)\]", op[2])
            ]
            current[op[1]] = Op(shapes, op[3], re.findall(r"%([\w.$-]+)", op[4]), op[5] or "")
    return module


def _size(shapes: list[tuple[str, tuple[int, ...]]]) -> float:
    bits = lambda dtype: int(m[0]) if (m := re.search(r"\d+", dtype)) else 8  # noqa: E731
    return sum(math.prod(dims) * bits(dtype) / 8 for dtype, dims in shapes)


def _called(op: Op, key: str) -> list[str]:
    found = re.search(key + r"=(\{[^}]*\}|%[\w.$-]+)", op.attributes)
    return re.findall(r"%([\w.$-]+)", found[1]) if found else []


def _kernels(module: dict[str, _Computation], name: str, times: int) -> Iterator[Kernel]:
    ops = module[name]
    for op in ops.values():
        if op.opcode in _FREE or op.opcode.endswith("-done"):
            continue
        body = _called(op, "(?:calls|to_apply)")
        if op.opcode == "while":
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', op.attributes)
            if not trips:
                raise ValueError("cannot model a loop whose trip count XLA does not know")
            yield from _kernels(module, _called(op, "body")[0], times * int(trips[1]))
        elif op.opcode == "conditional":
            names = _called(op, "branch_computations") or (
                _called(op, "true_computation") + _called(op, "false_computation")
            )
            branches = [list(_kernels(module, branch, times)) for branch in names]
            yield from max(branches, key=lambda branch: sum(k.seconds for k in branch))
        elif op.opcode in ("call", "async-start") and body:
            yield from _kernels(module, body[0], times)
        elif op.opcode in ("fusion", "fusion-start"):
            fused = module[body[0]]
            if calls := [inner for inner in fused.values() if inner.opcode == "custom-call"]:  # a sliced library call
                yield from (_charge(*_library(call, fused), call, times) for call in calls)
                continue
            shown = op if op.opcode == "fusion" else next(reversed(fused.values()))
            yield _charge(_dots(list(fused.values()), fused), _fused_bytes(fused), shown, times)
        elif op.opcode.startswith(_COLLECTIVES):
            sent = sum(_size(ops[operand].shapes) for operand in op.operands)
            yield _charge(_Work("collective"), sent, op, times)._replace(seconds=0.0)
        elif op.opcode == "custom-call":
            yield _charge(*_library(op, ops), op, times)
        else:
            yield _charge(_dots([op], ops), _bytes(op, ops), op, times)


def _charge(work: _Work, moved: float, op: Op, times: int) -> Kernel:
    origin = re.search(r'op_name="([^"]*)"', op.attributes)
    shapes = " ".join(f"{t}{list(d)}" for t, d in op.shapes[:3] if t not in ("s8", "u8"))
    label = f"{shapes} {op.opcode} {origin[1].rsplit('/', 1)[-1] if origin else ''}"
    seconds = max(work.seconds, moved / BYTES_PER_S) + LAUNCH_S
    return Kernel(work.kind, times * seconds, times * moved, label, times * work.flops, times, op, work.workspace)


def _bytes(op: Op, ops: _Computation) -> float:
    if op.opcode in _READS_PART:
        return 2 * _size(op.shapes)
    if op.opcode in _WRITES_PART:
        return 2 * _size(ops[op.operands[_WRITES_PART[op.opcode]]].shapes)
    return _size(op.shapes) + sum(_size(ops[name].shapes) for name in op.operands)


def _fused_bytes(ops: _Computation) -> float:
    """Bytes read and written by a fusion; a buffer sliced or updated in place counts in part."""
    count = {name: math.prod(op.shapes[0][1]) for name, op in ops.items()}
    needed = dict.fromkeys(ops, 0)  # elements of each value that the kernel touches
    outputs, moved = {next(reversed(ops))}, 0.0
    for name, op in reversed(ops.items()):  # users before their operands
        if name in outputs and op.opcode in ("tuple", "bitcast"):
            outputs.update(op.operands)
            if not needed[name]:
                continue
        elif name in outputs and op.opcode in _WRITES_PART:
            update = ops[op.operands[_WRITES_PART[op.opcode]]]
            moved += _size(update.shapes) * (2 if op.opcode == "scatter" else 1)  # a scatter reads too
            needed.update({operand: count[operand] for operand in op.operands[1:]})
            continue
        elif name in outputs:
            moved += _size(op.shapes)
            needed[name] = count[name]
        used = min(needed[name], count[name])
        if op.opcode == "parameter" and used:
            moved += _size(op.shapes) * used / count[name]
        for position, operand in enumerate(op.operands):
            one_for_one = count[operand] == count[name] and op.opcode not in _MIXES_ELEMENTS
            sliced = position == 0 and op.opcode in _READS_PART
            needed[operand] += used if one_for_one or sliced else count[operand]
    return moved


def _dots(kernel: list[Op], ops: _Computation) -> _Work:
    """The arithmetic of a kernel that XLA emits itself, which may hold a dot."""
    total = _Work()
    for op in kernel:
        if op.opcode == "dot":
            dtype, dims = ops[op.operands[0]].shapes[0]
            axes = re.search(r"lhs_contracting_dims=\{([^}]*)\}", op.attributes)[1]
            depth = math.prod(dims[int(a)] for a in re.findall(r"\d+", axes))
            work = _compute("matmul", dtype, 2.0 * math.prod(op.shapes[0][1]) * depth, op)
            total = _Work(work.kind, total.flops + work.flops, total.seconds + work.seconds)
    return total


def _compute(kind: str, dtype: str, flops: float, op: Op) -> _Work:
    if dtype.startswith("f8"):
        dtype = "f8"
    elif dtype == "f32" and re.search(r'"HIGHEST"|[{,]highest[,}]|ALG_DOT_F32_F32_F32', op.attributes):
        dtype = "f32 highest"  # no tensor cores
    return _Work(f"{kind} {dtype}", flops, flops / (FLOPS_PER_S.get(dtype, 33e12) * EFFICIENCY[kind]))


def _library(op: Op, ops: _Computation) -> tuple[_Work, float]:
    """The arithmetic and the bytes of a cuBLASLt or cuDNN call."""
    target = re.search(r'custom_call_target="([^"]+)"', op.attributes)[1]
    inputs = [shape for name in op.operands for shape in ops[name].shapes]
    outputs = [shape for shape in op.shapes if shape[0] not in ("s8", "u8")]  # not the workspace
    moved = _size(inputs) + _size(outputs)
    if "cublas" in target:
        axes = re.search(r'"lhs_contracting_dimensions":\[([^\]]*)\]', op.attributes)[1]
        depth = math.prod(inputs[0][1][int(a)] for a in re.findall(r"\d+", axes))
        kind, flops = "matmul", 2.0 * math.prod(outputs[0][1]) * depth
    elif "cudnn$conv" in target:
        kind, flops = "conv", _conv_flops(target, op, inputs, outputs)
    elif "fmha" in target:
        return _attention(target, op, inputs, outputs), moved
    else:
        return _Work("other call"), moved
    return _compute(kind, inputs[0][0], flops, op), moved


def _attention(target: str, op: Op, inputs: list[Any], outputs: list[Any]) -> _Work:
    """Keys that only lengths or offsets hide are charged in full: their number is not known when compiling."""
    scores = re.search(r'"intermediate_tensor_shape":.*?"dimensions": ?\[([^\]]*)\]', op.attributes)[1]
    dims, head = [int(d) for d in re.findall(r"\d+", scores)], inputs[0][1][-1]
    backward, causal = "Backward" in target, bool(re.search(r'"mask_type": ?"\w*CAUSAL"', op.attributes))
    flops = 4.0 * math.prod(dims) * head * (2.5 if backward else 1.0)
    if causal:
        window = re.search(r'"sliding_window_length": ?([1-9]\d*)', op.attributes)
        share = min(int(window[1]) / dims[-1], 1.0) if window else 1.0
        flops *= share - share**2 / 2
    rate = 1e12 * float(np.interp(math.log2(dims[-1]), range(9, 14), ATTENTION_TFLOPS[head > 64, causal, backward]))
    seconds = flops / rate * (BIAS_SLOWDOWN if "Bias" in target else 1.0)
    return _Work(f"attention {inputs[0][0]}", flops, seconds, _workspace(dims, head, outputs) if backward else 0.0)


def _workspace(scores: list[int], head: int, gradients: list[Any]) -> float:
    """The scratch bytes of cuDNN's backward attention, by the sizes in cudnn-frontend's `CompositeSDPABackwardNode`.

    It holds a float32 sum for each query, and either a float32 dQ or, for a bias's gradient, all the scores' gradients
    in half, padded to whole tiles. Keys and values that are shared among heads get a gradient for each head first.
    """
    batch, heads, queries, keys = scores
    tiles = math.ceil(queries / 64) * 64 * math.ceil(keys / 128) * 128
    is_grouped = math.prod(gradients[1][1]) < batch * heads * keys * head
    per_head = 4 * queries + (2 * tiles if len(gradients) > 3 else 4 * queries * head) + is_grouped * 4 * keys * head
    return batch * heads * per_head


def _conv_flops(target: str, op: Op, inputs: list[Any], outputs: list[Any]) -> float:
    kernel_axes = re.search(r"dim_labels=\w+_(\w+)->", op.attributes)[1]
    if "BackwardFilter" in target:
        result, kernel = inputs[1][1], outputs[0][1]
    elif "BackwardInput" in target:
        result, kernel = inputs[0][1], inputs[1][1]
    else:
        result, kernel = outputs[0][1], inputs[1][1]
    return 2.0 * math.prod(result) * math.prod(kernel) / kernel[kernel_axes.index("o")]
