"""One AdamW step of each workload: mpjax beside what people do today.

With a GPU it times real steps, and prints the H100 model's prediction beside them. Without one it prints XLA's memory
plan for an H100 and a modelled time, which is not a measurement. Working memory leaves out weights, optimizer state
and the batch, and counts cuDNN's workspace. XLA runs with its default flags, unless --flags says otherwise.

variants:
  f32           the float32 program, which is also all that mpjax is given
  jmp           that program with its weights and batch cast to bf16 on entry, as jmp does
  hand          Flax's dtype=bfloat16 threaded through every layer
  expert        the same, with attention rewritten to call cuDNN
  specialist    the same, with a loss that makes its logits in chunks; for gpt2 and llama. Add --save to checkpoint
  torch         gpt2 with torch.autocast and torch.compile, given a GPU and torch
  bf16 f16 fp8  mpjax
  bf16-weights  mpjax with Policy(param="bf16"), on request
"""

import argparse
import importlib.util
import json
import pathlib

import jax

from benchmarks.steps import h100, planning, report, timing
from benchmarks.steps.models import CHECKPOINTED, SAVED, SPECIALISED, WORKLOADS, Form
from benchmarks.steps.variants import POLICIES, RIVALS

ABOUT = {name: workload.__doc__ for name, workload in (WORKLOADS | {planning.SHARDED: planning.llama_8b}).items()}
VARIANTS = (*RIVALS, "torch", *POLICIES)


def names_among(known):
    def parse(text):
        names = text.lower().replace(",", " ").split()
        if not names or not set(names) <= set(known):
            raise argparse.ArgumentTypeError(f"expected some of {', '.join(known)}, but got {text!r}")
        return names

    return parse


def positive(kind):
    def number(text):
        if not 0 < kind(text) < float("inf"):
            raise argparse.ArgumentTypeError(f"expected a positive number, but got {text!r}")
        return kind(text)

    return number


def make_parser():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.steps",
        description=__doc__,
        epilog="workloads:\n" + "\n".join(f"  {name:10}{about}" for name, about in ABOUT.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("workloads", nargs="*", type=names_among(ABOUT), help="default: all")
    add("--only", type=names_among(VARIANTS), metavar="VARIANTS", help="such as expert,bf16")
    add("--depth", type=positive(float), default=1, help="a factor on the number of layers, such as 10")
    add("--flags", type=str.lower, choices=h100.FLAGS, default="default", help="tuned turns XLA's Triton matmuls off")
    add("--save", type=str.lower, choices=SAVED, default="everything", help="what each checkpointed layer keeps")
    add("--small", action="store_true", help="sizes that run on a CPU")
    add("--slowest", type=positive(int), default=0, metavar="N", help="list the N costliest modelled kernels")
    add("--measure", action=argparse.BooleanOptionalAction, help="time real steps (default: if there is a GPU)")
    add("--plan", action=argparse.BooleanOptionalAction, help="compile for an H100 (default: if the plugin can)")
    add("--steps", type=positive(int), default=20, help="how many steps to time")
    add("--json", type=pathlib.Path, metavar="FILE", help="also write the figures here")
    return parser


def default_variants(name, with_torch):
    if name == planning.SHARDED:
        return ["expert", "bf16"]
    return [*RIVALS, *["torch"] * with_torch, "bf16", "f16", "fp8"]


def applies(variant, name):
    return name in {"torch": ("gpt2",), "specialist": SPECIALISED}.get(variant, (name,))


def main(argv=None):
    parser = make_parser()
    options = parser.parse_args(argv)
    names = [name for group in options.workloads for name in group]
    platform, device = ("cpu", "") if options.measure is False else timing.in_fresh_process(timing.default_device)
    measure = options.measure or platform == "gpu"
    plan = h100.is_available() if options.plan is None else options.plan
    with_torch = platform == "gpu" and importlib.util.find_spec("torch") is not None
    if not (plan or measure) or (plan and not h100.is_available()):
        parser.error('compiling for an H100 needs "jax[cuda13]==0.11.2"; or time this machine with --measure --small')
    if measure and platform == "cpu" and not options.small:
        parser.error("found no GPU, and the full sizes do not run on a CPU; add --small")
    if planning.SHARDED in names and not plan:
        parser.error(f'{planning.SHARDED} is only compiled, which needs "jax[cuda13]==0.11.2" and --plan')
    if "torch" in (options.only or ()) and not with_torch:
        parser.error("the torch variant needs a GPU and torch")
    if options.save != "everything" and not (names and set(names) <= set(CHECKPOINTED)):
        parser.error(f"--save needs workloads among {', '.join(CHECKPOINTED)}; the others have no checkpoints")

    print(f"XLA's flags: {options.flags}.")
    print(f"Measured on: {device}." if measure else "Nothing is measured.")
    if plan:
        print("Planned memory is XLA's own for an H100. Modelled time is a roofline model of its kernels.")
        planning.plan("mlp", "f32", Form())  # so that no variant is charged for starting the compiler
    form, results = Form(small=options.small, depth=options.depth, saved=options.save), {}
    for name in names or (ABOUT if plan else WORKLOADS):
        print(f"\n{name}: {ABOUT[name]}" + " [small]" * form.small + f" [depth x {form.depth:g}]" * (form.depth != 1))
        rows = results[name] = {}
        for variant in options.only or default_variants(name, with_torch):
            if not applies(variant, name):
                continue
            rows[variant] = {}
            if plan and variant != "torch":
                rows[variant] |= report.planned(name, variant, form, options.flags, options.slowest)
            if measure and name != planning.SHARDED:
                rows[variant] |= report.measured(name, variant, form, options.flags, options.steps)
        print(report.table(rows), flush=True)
        if options.json:
            settings = {"measured_on": device if measure else None, "small": form.small, "depth": form.depth}
            settings |= {"flags": options.flags, "saved": form.saved}
            options.json.write_text(json.dumps(settings | {"jax": jax.__version__, "results": results}, indent=2))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")  # the card is for the processes that time steps
    main()
