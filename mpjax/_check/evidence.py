"""Reads from a compiled program whether a kernel is really in it."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

from mpjax._transform.ops.target import Target


class Compiled(NamedTuple):
    """A compiled program.

    Attributes:
        text: Its HLO.
        target: What it was compiled for.
        half: HLO's name for its policy's half type.
        planned: The names of the kernels that mpjax fused in it.
    """

    text: str
    target: Target
    half: str
    planned: list[str]


class Evidence(NamedTuple):
    """What was found, and whether that is what this card should get."""

    found: str
    is_right: bool


Reader = Callable[[Compiled], Evidence]


def attention(head_size: int = 64, bias_gradient: bool = False, *, trains: bool = True) -> Reader:
    """cuDNN's attention where the card has it, and elsewhere mpjax's own in XLA."""

    def read(program: Compiled) -> Evidence:
        if not program.target.takes_attention(head_size + -head_size % 8, bias_gradient):
            is_fused = any("attention" in name for name in program.planned)
            return Evidence("attention in XLA" if is_fused else "attention not recognised", is_fused)
        calls = re.findall(rf"= \({program.half}\[.*\"__cudnn\$fmha\w+?(Backward)?\"", program.text)
        forward, backward = calls.count(""), calls.count("Backward")
        return Evidence(
            f"cuDNN attention: {forward} forward, {backward} backward", bool(forward and bool(backward) == trains)
        )

    return read


def products(kind: str, count: int, *, fp8: bool = False) -> Reader:
    """At least `count` of `kind`, "matmul" or "convolution", whose operands are half or FP8."""

    def read(program: Compiled) -> Evidence:
        dtype = "f8" if fp8 and program.target.has_fp8 else program.half
        if not program.target.is_cuda:  # a CPU rounds the operands, and widens them again to multiply
            is_rounded = bool(re.search(rf"= {dtype}\w*\[", program.text))
            return Evidence(f"{'' if is_rounded else 'no '}{dtype} operands", is_rounded)
        found = sum(operand.startswith(dtype) for operand in _operand_types(program.text, kind))
        return Evidence(f"{found} {dtype} {kind}s", found >= count)

    return read


def nothing_as_large_as(name: str, elements: int) -> Reader:
    """The array that a fused kernel exists to avoid is absent."""

    def read(program: Compiled) -> Evidence:
        shapes = re.findall(r"\b(?:bf|f)\d+\[([\d,]+)\]", program.text)
        share = max(math.prod(map(int, shape.split(","))) for shape in shapes) / elements
        return Evidence(f"largest array is {share:.0%} of {name}", share < 0.75)

    return read


def all_of(*readers: Reader) -> Reader:
    """What each of `readers` looks for."""

    def read(program: Compiled) -> Evidence:
        found, are_right = zip(*(reader(program) for reader in readers))
        return Evidence("; ".join(found), all(are_right))

    return read


def _operand_types(text: str, kind: str) -> list[str]:
    """The type of the first operand of each product, whether XLA emits it or calls a library."""
    types = dict(re.findall(r"%(\S+) = (\w+)\[", text))
    opcode, library = {"matmul": ("dot", "__cublas"), "convolution": ("convolution", "__cudnn$conv")}[kind]
    calls = re.findall(r" ([a-z-]+)\(%([^,)]+), .*?\)(.*)", text)
    return [types[operand] for op, operand, rest in calls if op == opcode or f'_target="{library}' in rest]
