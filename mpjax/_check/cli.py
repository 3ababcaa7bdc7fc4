"""The command line of `python -m mpjax check`, and its tables, which are Markdown for pasting into a bug report."""

import argparse
import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from mpjax._check import compare, machine, timing
from mpjax._check.cases import Case, cases
from mpjax._transform.ops.target import Target

# How far mpjax's loss may be from float32's after the timed steps, as a share of it.
_LOSS_TOLERANCE = 0.01


def main(argv: Sequence[str] | None = None) -> int:
    """Runs every check, and returns the exit status."""
    parser = argparse.ArgumentParser(
        prog="python -m mpjax check",
        description="Check each fused kernel against float32 on this machine's card, and time a small GPT-2. "
        "Exits with 1 on a mismatch, or if there is no card.",
    )
    kinds = "gpu", "cuda", "rocm", "tpu", "cpu"
    parser.add_argument("--device", type=lambda text: text.strip().lower(), choices=kinds, default="gpu")
    try:
        device = machine.find_device(parser.parse_args(argv).device)
    except LookupError as error:
        parser.exit(1, f"{parser.prog}: {error}\nTo run the same checks without a card, add --device cpu.\n")

    # Rows are never wrapped or cut to fit a terminal, and an error's text is never read as markup.
    console, target = Console(highlight=False, markup=False, emoji=False, width=1000), machine.target_of(device)
    for name, fact in machine.describe(device).items():
        console.print(f"- {name}: {fact}")
    failures = list[str]()
    with jax.default_device(device):
        rows = [_check(case, target, failures) for case in _with_progress(cases(target), "Checking")]
        console.print(_table(("check", "policy", "error", "limit", "compiled program", "result"), rows))
        about, program = timing.workload(device.platform == "cpu")
        rows = list(_timed(timing.variants(program, "bf16" if target.has_bf16 else "f16"), failures))
    console.print(f"An AdamW step of a GPT-2 with {about}:")
    console.print(_table(("", "ms", "speed-up", "working MiB", "last loss"), rows))
    if device.platform == "cpu":
        console.print("A CPU runs the kernels' arithmetic in XLA and gains no speed, so this says nothing of a card.")
    console.print(*(f"FAILED {failure}" for failure in failures), *["All checks passed."] * (not failures), sep="\n")
    return int(bool(failures))


def _check(case: Case, target: Target, failures: list[str]) -> list[str]:
    try:
        outcome = compare.run(case, target)
    except Exception as error:  # the report is most needed when a kernel does not run
        cells, problems = ["-", "-", "did not run"], [_summary(error)]
    else:
        cells, problems = [f"{outcome.error:.4f}", f"{outcome.limit:g}", outcome.kernel.found], outcome.problems
    failures.extend(f"{case.name} ({case.policy}): {problem}" for problem in problems)
    return [case.name, case.policy, *cells, "FAILED" if problems else "ok"]


def _timed(variants: dict[str, Callable[[], timing.Timing]], failures: list[str]) -> Iterator[list[str]]:
    """A step that does not fit on the card is a result, not a failure."""
    exact = None
    for name, measure in _with_progress(list(variants.items()), "Timing"):
        try:
            found = measure()
        except Exception as error:
            fits = "RESOURCE_EXHAUSTED" not in str(error)
            failures.extend([f"timing {name}: {_summary(error)}"] * fits)
            yield [name, "did not run" if fits else "out of memory", "-", "-", "-"]
            continue
        exact = found if name == "float32" else exact
        expected = (exact or found).loss
        if name.startswith("mpjax") and not math.isclose(found.loss, expected, rel_tol=_LOSS_TOLERANCE):
            failures.append(f"timing {name}: the loss is {found.loss:.4f}, and float32's is {expected:.4f}")
        gain = f"{exact.seconds / found.seconds:.2f}" if exact else "-"
        yield [name, f"{1e3 * found.seconds:.2f}", gain, f"{found.working_bytes / 2**20:.0f}", f"{found.loss:.4f}"]


def _with_progress(items: Sequence[Any], description: str) -> Any:
    console = Console(stderr=True)
    return track(items, description, console=console, transient=True, disable=not console.is_terminal)


def _summary(error: Exception) -> str:
    return " ".join("".join(traceback.format_exception_only(error)).split())[:600]


def _table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    table = Table(*headers, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*row)
    return table
