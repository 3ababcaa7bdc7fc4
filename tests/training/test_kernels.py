"""What the check and the update cost on an H100, read from the compiled program."""

import jax
import jax.numpy as jnp
import optax
import pytest

import mpjax
from benchmarks.steps import h100
from tests.training.helpers import make_state

pytestmark = pytest.mark.h100
WIDTH = 2048


def plan(policy, layers, tx=None):
    def loss(params, x):
        for layer in params["layers"]:
            x = jnp.tanh(x @ layer["kernel"] + layer["bias"])
        return x.mean()

    def create():
        layer = {"kernel": jnp.ones((WIDTH, WIDTH)), "bias": jnp.ones(WIDTH)}
        return make_state({"layers": [layer] * layers}, tx or optax.adamw(1e-3), policy)

    batch = jax.ShapeDtypeStruct((16, WIDTH), jnp.float32)
    return h100.plan(mpjax.train_step(loss), jax.eval_shape(create), batch, donate_argnums=0)


# Bytes moved for each weight, by kernel: the check reads a gradient; rounding reads a weight and writes a half one; the
# update reads a gradient, and reads and writes a weight and two moments.
@pytest.mark.parametrize(("policy", "passes"), [("bf16", [4, 6, 28]), ("f16", [4, 6, 28]), ("p=bf16,c=bf16", [4, 16])])
def test_gradients_are_read_twice_and_the_state_is_updated_once_in_place(policy, passes):
    result = plan(policy, layers=2)
    moved = [round(kernel.bytes / WIDTH**2) for kernel in result.kernels if kernel.kind == "memory"]
    assert sorted(filter(None, moved)) == sorted(passes * 2)
    assert result.temp_gib * 2**30 < 2 * 4 * WIDTH**2 + 40 * 2**20  # The gradients, and cuBLAS's workspace.


def test_an_update_that_cannot_be_bounded_takes_a_second_pass_and_no_more_memory():
    result = plan("bf16", layers=2, tx=optax.adamw(1e-3, eps=0))
    moved = [round(kernel.bytes / WIDTH**2) for kernel in result.kernels if kernel.kind == "memory"]
    assert sum(moved) <= 2 * (4 + 6 + 28 + 28)
    assert result.temp_gib * 2**30 < 2 * 4 * WIDTH**2 + 40 * 2**20


def test_clipping_reads_no_gradient_again():
    result = plan("bf16", layers=1, tx=optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3)))
    moved = [round(kernel.bytes / WIDTH**2) for kernel in result.kernels if kernel.kind == "memory"]
    assert sorted(filter(None, moved)) == [4, 6, 28]


def test_many_small_leaves_share_kernels_and_are_updated_once():
    """Beyond 200 leaves, Adam's bias correction is too large a call to be inlined as a matter of course."""

    def create():
        return make_state([jnp.ones(2048)] * 256, optax.adamw(1e-3))

    step = mpjax.train_step(lambda params, x: (jnp.stack(params) * x).sum())
    result = h100.plan(step, jax.eval_shape(create), jnp.ones((256, 2048)), donate_argnums=0)
    assert len(result.kernels) < 128


def test_unscaling_adds_no_kernel_for_a_leaf():
    extra = [len(plan("f16", layers).kernels) - len(plan("bf16", layers).kernels) for layers in (2, 6)]
    assert extra[0] == extra[1]
