"""Collects the figures of one variant, and lays out those of a workload."""

import jax

from benchmarks.steps import planning, timing
from benchmarks.steps.models import WORKLOADS, Form

# A figure's heading and format, and the variant that it is compared with.
COLUMNS = {
    "ms": ("measured ms", ".3f", "expert"),
    "spread_ms": ("spread ms", ".3f", None),
    "host_ms": ("host ms", ".3f", "f32"),
    "peak_gib": ("measured peak GiB", ".2f", "expert"),
    "first_s": ("first call s", ".1f", "f32"),
    "modelled_ms": ("modelled H100 ms", ".2f", "expert"),
    "planned_working_gib": ("planned working GiB", ".2f", "expert"),
    "planned_peak_gib": ("planned peak GiB", ".2f", None),
    "compile_s": ("trace+compile CPU s", ".1f", "f32"),
}


def planned(name: str, variant: str, form: Form, flags: str, slowest: int) -> dict:
    """The figures of the H100 plan, and the time to make it from empty caches."""
    jax.clear_caches()
    plan = planning.plan(name, variant, form, flags=flags, quick=False)
    row = {
        "compile_s": plan.compile_s,
        "modelled_ms": plan.ms,
        "planned_working_gib": plan.working_gib,
        "planned_peak_gib": plan.peak_gib,
    }
    return row | ({"note": f"{plan.by_kind}\n{plan.slowest(slowest)}"} if slowest else {})


def measured(name: str, variant: str, form: Form, flags: str, steps: int) -> dict:
    """The figures of real steps. A rival that does not fit on the card is a result, not a failure."""
    try:
        return timing.in_fresh_process(_measure, name, variant, form, flags, steps)._asdict()
    except RuntimeError as error:
        if "out of memory" not in str(error).lower():
            raise
        return {"note": "out of memory"}


def _measure(name, variant, form, flags, steps):
    if variant != "torch":
        return timing.measure(WORKLOADS[name], variant, form, flags, steps)
    from benchmarks.steps import torch_gpt2  # torch is optional

    return torch_gpt2.measure(form, steps)


def table(rows: dict[str, dict]) -> str:
    """One line a variant, each figure with its ratio to the expert's or to float32's, and then the notes."""
    columns = [["", *rows]]
    for key, (heading, spec, base) in COLUMNS.items():
        values = [row.get(key) for row in rows.values()]
        if any(value is not None for value in values):
            unit = rows.get(base, {}).get(key)
            cells = ["-" if v is None else f"{v:{spec}}" + (f" ({v / unit:.2f})" if unit else "") for v in values]
            columns.append([heading + (f" (/{base})" if unit else ""), *cells])
    padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
    notes = [f"{variant}: {row['note']}" for variant, row in rows.items() if "note" in row]
    return "\n".join([*map("   ".join, zip(*padded)), *notes])
