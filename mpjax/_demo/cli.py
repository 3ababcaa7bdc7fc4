"""The demo's command line, progress bar and table."""

import argparse
import functools
from collections.abc import Sequence

import jax
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

from mpjax._base.policy import Policy, as_policy
from mpjax._demo.train import STEPS, Result, train


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the demo."""
    parser = argparse.ArgumentParser(
        prog="python -m mpjax",
        description="Train one small float32 Flax transformer under several policies.",
        epilog="To check and time the fused kernels on this machine's card, run: python -m mpjax check",
    )
    parser.add_argument(
        "policies",
        nargs="*",
        default=["f32", "bf16", "f16"],
        help="such as p=bf16,c=bf16 (default: f32 bf16 f16)",
    )
    parser.add_argument("--steps", type=int, default=STEPS, help="steps for each policy (default: %(default)s)")
    options = parser.parse_args(argv)
    if options.steps < 1:
        parser.error(f"--steps must be at least 1, but got {options.steps}")
    try:
        policies = [as_policy(text) for text in options.policies]
    except ValueError as error:
        parser.error(str(error))

    console, device = Console(highlight=False), jax.devices()[0]
    console.print(f"Training one float32 Flax transformer on Python's reference manual, on {device.device_kind}.")
    console.print("Each run has the same model, weights and batches. Only the policy changes.\n")
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TextColumn("{task.fields[note]}")
    results = []
    with Progress(*columns, TimeElapsedColumn(), console=console) as progress:

        def advance(task: TaskID, loss: float) -> None:
            progress.update(task, advance=1, note=f"loss {loss:.3f}")

        for policy in policies:
            task = progress.add_task(str(policy), total=options.steps, note="compiling")
            results.append((policy, train(policy, steps=options.steps, on_step=functools.partial(advance, task))))
    console.print("", _table(results), sep="\n")
    if device.platform == "cpu":
        console.print(
            "A CPU gains no speed worth having from mixed precision, since most widen half values to multiply them. "
            "Here, compare the losses. The time and the memory are saved on a GPU."
        )
    else:
        console.print("This model is too small to keep an accelerator busy. The gain in speed grows with the matmuls.")


def _table(results: Sequence[tuple[Policy, Result]]) -> Table:
    headers = ("held-out loss", "skipped steps", "step time", "memory")
    table = Table("policy", *(Column(header, justify="right") for header in headers))
    for policy, result in results:
        time, memory = f"{1e3 * result.seconds_per_step:.1f} ms", f"{result.memory / 2**20:.1f} MiB"
        table.add_row(str(policy), f"{result.held_out_loss:.4f}", str(result.skipped), time, memory)
    return table
