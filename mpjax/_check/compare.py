"""Runs a case on the default device, and compares it with float32 on the same device."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from mpjax._check.cases import Case
from mpjax._check.evidence import Compiled, Evidence
from mpjax._check.programs import Program
from mpjax._reports.explain import explain
from mpjax._transform.ops.target import Target

# Relative errors in norm: about five roundings of each format, and for FP8 two of e5m2's.
TOLERANCE = {"bf16": 2e-2, "f16": 2.5e-3, "fp8": 0.15}


class Outcome(NamedTuple):
    """The largest relative error among a case's results, where it is, its limit, and the kernel that ran."""

    error: float
    where: str
    limit: float
    kernel: Evidence

    @property
    def problems(self) -> list[str]:
        """What is wrong, if anything."""
        wrong_values = [] if self.error <= self.limit else [f"{self.where} is off by {self.error:.2g}"]
        return wrong_values + [f"the kernel was not used ({self.kernel.found})"] * (not self.kernel.is_right)


def run(case: Case, target: Target) -> Outcome:
    """Compiles `case` as users do, with the process's own flags, and runs the very program that it reads."""
    program = case.program()
    compiled = jax.jit(functools.partial(case.results, program.loss, case.policy)).lower(*program.args).compile()
    with jax.default_matmul_precision("highest"):  # a card would use TF32, which is no finer than float16
        expected = jax.jit(functools.partial(case.results, program.loss, None))(*program.args)
    errors = jax.tree.leaves_with_path(jax.tree.map(relative_error, compiled(*program.args), expected))
    path, error = max(errors, key=lambda item: item[1])
    where = jax.tree_util.keystr(path, simple=True, separator="/")
    return Outcome(error, where, TOLERANCE[case.policy], read(case, program, compiled.as_text() or "", target))


def read(case: Case, program: Program, text: str, target: Target) -> Evidence:
    """What the compiled `text` of a case holds."""
    kernels = explain(lambda *args: program.loss(*args)[0], case.policy)(*program.args).kernels
    planned = [kernel.name for kernel in kernels if kernel.fused]
    return case.kernel(Compiled(text, target, "f16" if case.policy == "f16" else "bf16", planned))


def relative_error(found: Any, expected: Any) -> float:
    """The norm of the difference over that of `expected`. It is infinite for a NaN, or for another shape or dtype."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return np.inf
    found, expected = (np.asarray(x, np.float64) for x in (found, expected))
    error = float(np.linalg.norm(found - expected) / max(float(np.linalg.norm(expected)), 1e-30))
    return np.inf if np.isnan(error) else error
