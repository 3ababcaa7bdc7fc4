"""Reads library calls and collectives from a plan."""

import functools
import math
import re
from typing import NamedTuple

import jax
import numpy as np

from benchmarks.steps import h100, planning
from benchmarks.steps.models import Form

GATHERS = ("all-gather", "all-to-all", "collective-permute")
SUMS = ("all-reduce", "reduce-scatter")


@functools.cache
def step_plan(name, variant, depth=1, flags="default"):
    return planning.plan(name, variant, Form(depth=depth), flags=flags)


def attention_calls(plan):
    """How many times a run calls cuDNN's forward attention, and its backward one."""
    calls = [k for k in plan.kernels if k.kind.startswith("attention")]
    backward = sum(k.times for k in calls if re.search(r"fmha\w*Backward", k.op.attributes))
    return sum(k.times for k in calls) - backward, backward


def largest_result(plan):
    """The most elements that any kernel writes to one array."""
    return max(math.prod(dims) for k in plan.kernels for dtype, dims in k.op.shapes if dtype not in ("s8", "u8"))


class Transfer(NamedTuple):
    dtype: str
    shape: tuple[int, ...]  # of the result on one card
    times: int


def transfers(plan, opcodes):
    """Each array that collectives with these opcodes produce, outside conditionals."""
    found = []
    for k in plan.kernels:
        if k.kind == "collective" and k.op.opcode.startswith(opcodes) and "/cond/" not in k.op.attributes:
            count = len(k.op.operands)
            repeats_operands = len(k.op.shapes) >= 2 * count  # as the start of an asynchronous one does
            shapes = k.op.shapes[count : 2 * count] if repeats_operands else k.op.shapes
            found += [Transfer(*shape, k.times) for shape in shapes]
    return found


def elements(some_transfers):
    return sum(math.prod(t.shape) * t.times for t in some_transfers)


def traffic(some_transfers):
    """Their bytes. Keys are gathered again for the backward pass, in half, where float32 stores them."""
    return sum(math.prod(t.shape) * t.times * int(re.sub(r"\D", "", t.dtype) or 8) // 8 for t in some_transfers)


def mesh_of(explicit=False, **sizes):
    """A mesh of the eight cards of one host."""
    kind = jax.sharding.AxisType.Explicit if explicit else jax.sharding.AxisType.Auto
    cards = np.array(h100.devices(1, 8)).reshape(*sizes.values())
    return jax.sharding.Mesh(cards, tuple(sizes), axis_types=(kind,) * len(sizes))


def plan_on(mesh, fun, args, specs):
    """The plan of `fun`, which returns a loss and gradients that are placed like its first argument."""
    shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)
    args = jax.tree.map(lambda sharding, tree: h100.place(tree, lambda _: sharding), shardings, args)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return h100.plan_placed(fun, *args, out_shardings=(jax.NamedSharding(mesh, jax.P()), shardings[0]))
