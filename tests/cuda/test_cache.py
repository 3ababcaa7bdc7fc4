"""A partitioned program is the same text in every process, so that the persistent compilation cache finds it."""

import gc
import hashlib
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import mpjax
from benchmarks.steps import cards, h100

pytestmark = pytest.mark.cuda


def lowered(causal=True, scale=0.125):
    """A step on four cards, with a convolution and attention, both of which run on each shard."""

    def loss(weights, x):
        x = jax.lax.conv_general_dilated(x, weights["kernel"], (1,), "SAME", None, None, ("NWC", "WIO", "NWC"))
        q = jnp.einsum("btd,dhk->bthk", jnp.tanh(x), weights["q"])
        out = jax.nn.dot_product_attention(q, q, q, is_causal=causal, scale=scale)
        return jnp.mean(jnp.einsum("bthk,dhk->btd", out, weights["q"]) ** 2)

    def create():
        params = {"kernel": jnp.ones((3, 64, 64)), "q": jnp.ones((64, 2, 64))}
        return mpjax.initialize(TrainState.create(apply_fn=None, params=params, tx=optax.sgd(0.1)))

    mesh = jax.sharding.Mesh(np.array(cards.devices("h100", 1, 4)), ("data",))
    state = h100.place(jax.eval_shape(create), lambda _: jax.NamedSharding(mesh, jax.P()))
    x = jax.ShapeDtypeStruct((8, 128, 64), "float32", sharding=jax.NamedSharding(mesh, jax.P("data")))
    return jax.jit(lambda *args: mpjax.train_step(loss)(*args)).lower(state, x)


def names(program):
    return set(re.findall(r'CustomSPMDPartitioning.*backend_config = "(\w+)"', program.as_text()))


def digest(program):
    return hashlib.sha256(program.as_text().encode()).hexdigest()


def test_another_process_lowers_the_same_text():
    lowered(causal=False)  # what was lowered before must leave no trace
    program = lowered()
    assert len(names(program)) >= 3 and "sharding_group" in program.as_text()
    probe = "from tests.cuda.test_cache import *; print(digest(lowered()))"
    other = subprocess.check_output([sys.executable, "-c", probe], env=os.environ | {"PYTHONHASHSEED": "1"}, text=True)
    assert other.strip() == digest(program)


def test_kernels_that_differ_have_different_names():
    """Only the convolution is common to the three programs."""
    plain = names(lowered())
    assert all(f'mpjax.kernel = "{name}"' in text for text in [lowered().as_text()] for name in plain)
    assert [len(plain & names(other)) for other in (lowered(causal=False), lowered(scale=0.126))] == [1, 1]


@pytest.mark.h100
def test_a_program_compiles_after_an_equal_one_is_gone():
    program = lowered()
    assert names(lowered()) == names(program)
    jax.clear_caches()
    gc.collect()
    assert "__cudnn$fmha" in h100.compile_lowered(program).as_text()


@pytest.mark.h100
def test_the_older_partitioner_runs_the_kernels_on_each_shard():
    before = jax.config.jax_use_shardy_partitioner
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        text = h100.compile_lowered(lowered()).as_text()
    finally:
        jax.config.update("jax_use_shardy_partitioner", before)
    assert len(re.findall(r"= \(bf16\[2,2,128,64\].*__cudnn\$fmha", text)) == 2
    assert "all-gather" not in text
