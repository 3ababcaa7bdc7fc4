"""The H100 plan of a workload, on one card, and of a fully sharded 8B Llama, on sixteen."""

import functools

import jax
import numpy as np

from benchmarks.steps import h100
from benchmarks.steps.models import WORKLOADS, Form
from benchmarks.steps.models.common import language_model
from benchmarks.steps.models.llama import Llama
from benchmarks.steps.variants import program

SHARDED = "llama-8b"


def plan(name: str, variant: str, form: Form, **options) -> h100.Plan:
    """The plan of one step of `SHARDED` or of an entry of `WORKLOADS`. `options` are those of `h100.plan`."""
    if name == SHARDED:
        return _sharded_plan(variant, form, **options)
    built = program(WORKLOADS[name], variant, form)
    return h100.plan(built.step, *built.shapes(), donate_argnums=0, **options)


def llama_8b(form, mesh):
    """Llama 8B, 16 x 4096 tokens, fully sharded over 2 hosts of 8 H100s. Figures are per card, without collectives."""
    constrain = functools.partial(jax.lax.with_sharding_constraint, shardings=jax.NamedSharding(mesh, jax.P("data")))
    shape, length = ((512, 256, 4, 4, 512), 128) if form.small else ((128256, 4096, 32, 32, 14336), 4096)
    return language_model(Llama(*shape, form, tied=False, constrain=constrain), mesh.size, length)


def _sharded_plan(variant, form, **options):
    mesh = jax.sharding.Mesh(np.array(h100.devices(2, 8)), ("data",))

    def by_longest_axis(x):
        longest = np.argmax(x.shape) if x.shape else None
        spec = ["data" if axis == longest and size % mesh.size == 0 else None for axis, size in enumerate(x.shape)]
        return jax.NamedSharding(mesh, jax.P(*spec))

    built = program(functools.partial(llama_8b, mesh=mesh), variant, form)
    state, batch = built.shapes()
    state, batch = (
        h100.place(state, by_longest_axis),
        h100.place(batch, lambda _: jax.NamedSharding(mesh, jax.P("data"))),
    )
    shardings = jax.tree.map(lambda x: x.sharding, state)
    return h100.plan_placed(built.step, state, batch, donate_argnums=0, out_shardings=(shardings, None), **options)
