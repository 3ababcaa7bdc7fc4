"""One AdamW step of published models: mpjax, given only the float32 model, beside the library's own bf16 option.

It needs `pip install ".[published]"`. With a GPU it times real steps. Without one it prints XLA's memory plan for an
H100 and a modelled time, which is not a measurement, and which needs "jax[cuda13]==0.11.2". Transformers are cut to
four layers.
"""

import argparse
import importlib.util
import statistics

import jax
import numpy as np
import optax
from rich import box
from rich.console import Console
from rich.table import Table

import mpjax
from benchmarks.published.models import MODELS
from benchmarks.steps import h100, timing
from benchmarks.steps.__main__ import names_among, positive
from benchmarks.steps.models import Form
from benchmarks.steps.variants import program, rival

LIBRARIES = "transformers", "diffusers", "keras"
VARIANTS = "bf16", "hand"  # mpjax, and the library's own option


def planned(model, form, flags):
    """Modelled ms and planned GiB of working memory, for each of `VARIANTS`."""
    programs = [program(model, variant, form) for variant in VARIANTS]
    plans = [h100.plan(built.step, *built.shapes(), donate_argnums=0, flags=flags) for built in programs]
    return [plan.ms for plan in plans], [plan.working_gib for plan in plans]


def measured(model, form, flags):
    """Timed ms and peak GiB, for each of `VARIANTS`."""
    found = [timing.in_fresh_process(timing.measure, model, variant, form, flags, 20) for variant in VARIANTS]
    return [one.ms for one in found], [one.peak_gib for one in found]


def errors(model):
    """The relative error of the whole gradient against float32's, at a small size, for each of `VARIANTS`."""
    form, key, random = Form(small=True, depth=0), jax.random.key(0), np.random.default_rng(0)
    plain = model(form)
    # No weight is left at exactly 0 or 1, which would round without error.
    params = jax.tree.map(lambda x: x + 0.01 * random.standard_normal(x.shape, np.float32), jax.jit(plain.init)(key))
    grads = (
        jax.value_and_grad(plain.fun),
        mpjax.value_and_grad(plain.fun),
        jax.value_and_grad(rival(model, "hand", form)),
    )
    exact, *others = (jax.jit(grad)(params, plain.batch(key))[1] for grad in grads)
    return [float(optax.tree.norm(optax.tree.sub(other, exact)) / optax.tree.norm(exact)) for other in others]


def main(argv=None):
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.published",
        description=__doc__,
        epilog="models:\n" + "\n".join(f"  {name:10}{model.__doc__}" for name, model in MODELS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("models", nargs="*", type=names_among(MODELS), help="default: all")
    add("--flags", type=str.lower, choices=h100.FLAGS, default="default", help="tuned turns XLA's Triton matmuls off")
    add("--depth", type=positive(float), default=1, help="a factor on a transformer's four layers")
    add("--errors", action="store_true", help="also compare gradients with float32's, at small sizes on the CPU")
    options = parser.parse_args(argv)
    if missing := [name for name in LIBRARIES if not importlib.util.find_spec(name)]:
        parser.error(f'{", ".join(missing)} not found; pip install ".[published]"')
    platform, device = timing.in_fresh_process(timing.default_device)
    if platform != "gpu" and not h100.is_available():
        parser.error('found no GPU, and compiling for an H100 without one needs "jax[cuda13]==0.11.2"')

    on_card, form = platform == "gpu", Form(depth=options.depth)
    print(f"XLA's flags: {options.flags}.", f"Measured on {device}." if on_card else "No time is measured.")
    headings = ["timed ms", "peak GiB"] if on_card else ["modelled H100 ms", "planned working GiB"]
    table = Table("mpjax / library", *headings, *["gradient error"] * options.errors, box=box.MARKDOWN)
    ratios = []
    for name in [name for group in options.models for name in group] or MODELS:
        print(f"{name}: {MODELS[name].__doc__}", flush=True)
        try:
            label, figures = name, (measured if on_card else planned)(MODELS[name], form, options.flags)
        except jax.errors.JaxRuntimeError as error:
            if "No supported config found" not in str(error):  # see `h100`
                raise
            label, figures = f"{name} (compiles only with tuned flags)", planned(MODELS[name], form, "tuned")
        ratios.append([ours / theirs for ours, theirs in figures])
        cells = [f"{ours:.2f} / {theirs:.2f} = {ours / theirs:.2f}" for ours, theirs in figures]
        table.add_row(label, *cells, *["{:.4f} / {:.4f}".format(*errors(MODELS[name]))] if options.errors else [])
    for label, summary in {"geometric mean": statistics.geometric_mean, "worst": max}.items():
        table.add_row(label, *(f"{summary(column):.2f}" for column in zip(*ratios)))
    Console(width=200).print(table)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")  # the card is for the processes that time steps
    main()
