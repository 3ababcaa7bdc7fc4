"""Recognised attention reaches cuDNN, under any transformation and on any mesh."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import P

import mpjax
from benchmarks.steps import h100
from mpjax._check.attention import ATTENTION, LEARNS_BIAS, attention_inputs, layer
from tests.gpu import helpers
from tests.h100.reading import (
    GATHERS,
    SUMS,
    attention_calls,
    elements,
    largest_result,
    mesh_of,
    plan_on,
    traffic,
    transfers,
)

pytestmark = pytest.mark.h100
kinds = pytest.mark.parametrize("name", ["causal", "windowed", "padded", "relative_bias", "grouped"])


def shapes(name, **sizes):
    return jax.eval_shape(lambda: attention_inputs(name, **sizes))


def loss_of(block):
    return lambda *args: jnp.mean(block(*args) ** 2)


def block_of(name):
    return functools.partial(layer, ATTENTION[name])


@pytest.mark.parametrize("name", ATTENTION)
def test_the_calls_that_each_mask_takes(name):
    plan = h100.plan(mpjax.value_and_grad(loss_of(block_of(name))), *shapes(name, length=1024))
    # Dropout's forward calls are one with its mask, one without, and one for the keys' gradient. Under an added mask
    # the fully masked rows take a backward call of their own.
    assert attention_calls(plan) == (3 if "dropout" in name else 1, 2 if name == "dropout_added" else 1)
    # A learned bias may hide whole rows. Their gradient is computed only if it does.
    assert (" conditional(" in plan.hlo) == (name in LEARNS_BIAS)
    # Under those, and under two added masks, such rows weigh their keys unequally, and need the scores' gradient.
    # A dropout mask for each head is of that size itself.
    if name not in (*LEARNS_BIAS, "causal_padded_added", "dropout_by_head"):
        assert largest_result(plan) < 8 * 4 * 1024 * 1024, "something is as large as the scores"


@pytest.mark.parametrize("name", ["unmasked", "causal", "padded", "relative_bias"])
def test_odd_lengths_reach_cudnn(name):
    plan = h100.plan(mpjax.value_and_grad(loss_of(block_of(name))), *shapes(name, length=197))
    assert attention_calls(plan) == (1, 1)


@pytest.mark.parametrize(("name", "size"), [("causal", 100), ("causal", 256), ("narrow_values", 192)])
def test_other_head_sizes_reach_cudnn(name, size):
    plan = h100.plan(mpjax.value_and_grad(loss_of(block_of(name))), *shapes(name, size=size))
    assert attention_calls(plan) == (1, 1)


def test_an_empty_batch_compiles():
    weights, x, lengths = attention_inputs("causal")
    plan = h100.plan(mpjax.value_and_grad(lambda *args: block_of("causal")(*args).sum()), weights, x[:0], lengths[:0])
    assert attention_calls(plan) == (0, 0)


@pytest.mark.filterwarnings("ignore:mpjax runs none of this function's products in FP8")
@pytest.mark.parametrize(("policy", "dtype"), [("f16", "f16"), ("fp8", "bf16")])
def test_other_policies_call_cudnn_in_their_half_type(policy, dtype):
    plan = h100.plan(helpers.value_and_grad(loss_of(block_of("padded")), policy), *shapes("padded"))
    assert [k.kind for k in plan.kernels if k.kind.startswith("attention")] == [f"attention {dtype}"] * 2


def test_fixed_masks_skip_the_hidden_blocks():
    unmasked, causal, windowed = (
        h100.plan(mpjax.value_and_grad(loss_of(block_of(name))), *shapes(name)).flops("attention")
        for name in ("unmasked", "causal", "windowed")
    )
    assert (causal / unmasked, windowed / unmasked) == pytest.approx((1 / 2, 1 / 4 - 1 / 32))


@pytest.mark.parametrize(("fuse", "calls"), [(None, 1), (False, 0)])
def test_autocast_fuses_by_default(fuse, calls):
    fast = mpjax.autocast(loss_of(block_of("causal")), mpjax.Policy(fuse=fuse))
    assert attention_calls(h100.plan(jax.grad(fast), *shapes("causal"))) == (calls, calls)


def vmap_inside(block):
    return mpjax.value_and_grad(loss_of(jax.vmap(lambda w, x, n: block(w, x[None], n[None]), (None, 0, 0))))


def vmap_outside(block):
    return jax.vmap(lambda w, x, n: mpjax.value_and_grad(loss_of(block))(w, x[None], n[None]), (None, 0, 0))


def scan(block):
    return mpjax.value_and_grad(
        loss_of(lambda w, x, n: jax.lax.scan(lambda x, _: (x + block(w, x, n), ()), x, length=3)[0])
    )


def checkpoint(block):
    return mpjax.value_and_grad(loss_of(jax.checkpoint(block)))


def checkpoint_in_scan(block):
    return scan(jax.checkpoint(block))


@kinds
@pytest.mark.parametrize(
    ("gradient", "calls"),
    [(vmap_inside, (1, 1)), (vmap_outside, (1, 1)), (scan, (3, 3)), (checkpoint, (2, 1)), (checkpoint_in_scan, (6, 3))],
)
def test_transformations(name, gradient, calls):
    assert attention_calls(h100.plan(gradient(block_of(name)), *shapes(name))) == calls


BY_ROW = (P(), P("data"), P("data"))


@kinds
@pytest.mark.parametrize("inside", [True, False])
def test_shard_map(name, inside):
    mesh = mesh_of(data=8)
    spread = functools.partial(jax.shard_map, mesh=mesh, in_specs=BY_ROW, out_specs=P())

    def loss(*args):
        return jax.lax.pmean(loss_of(block_of(name))(*args), "data")

    fun = mpjax.value_and_grad(spread(loss)) if inside else spread(mpjax.value_and_grad(loss))
    plan = plan_on(mesh, fun, shapes(name), BY_ROW)
    assert attention_calls(plan) == (1, 1)
    assert not transfers(plan, GATHERS)


def test_shard_map_over_some_axes_runs_the_same_arithmetic_in_xla():
    mesh = mesh_of(data=4, model=2)
    block = jax.shard_map(block_of("causal"), mesh=mesh, in_specs=BY_ROW, out_specs=P("data"), axis_names={"data"})
    plan = plan_on(mesh, mpjax.value_and_grad(loss_of(block)), shapes("causal"), (BY_HEAD, *BY_ROW[1:]))
    assert attention_calls(plan) == (0, 0)
    assert plan.flops("matmul bf16") == plan.flops("matmul") > 0
    assert not transfers(plan, GATHERS)


BY_HEAD = dict.fromkeys("qkv", P(None, "model")) | {"out": P("model"), "bias": P("model")}
LAYOUTS = {
    "data": ({"data": 8}, BY_ROW),
    "tensor": ({"data": 4, "model": 2}, (BY_HEAD, *BY_ROW[1:])),
    "sequence": ({"data": 4, "time": 2}, (P(), P("data", "time"), P("data"))),
}


@kinds
@pytest.mark.parametrize("explicit", [False, True], ids=["automatic", "explicit"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_meshes(name, layout, explicit):
    sizes, specs = LAYOUTS[layout]
    mesh = mesh_of(explicit, **sizes)

    def attend(q, k, v, *rest):
        if explicit and layout == "sequence":  # scores cannot have one mesh axis twice
            k, v = jax.sharding.reshard((k, v), P("data"))
        return ATTENTION[name](q, k, v, *rest)

    loss = loss_of(functools.partial(layer, attend, out_sharding=specs[1] if explicit else None))
    plan, plain = (
        plan_on(mesh, grad(loss), shapes(name), specs) for grad in (mpjax.value_and_grad, jax.value_and_grad)
    )
    assert attention_calls(plan) == (1, 1)
    # Along a divided sequence, the keys and values that give the centres cross too; and a learned bias, which is
    # searched for hidden rows.
    samples, bias = (2 * 19 * 2 * 4 * 64, 3 * 4 * 128**2 * (name in LEARNS_BIAS)) if layout == "sequence" else (0, 0)
    assert traffic(transfers(plan, GATHERS)) <= traffic(transfers(plain, GATHERS)) + 4 * (samples + bias)
    assert elements(transfers(plan, SUMS)) <= 1.01 * elements(transfers(plain, SUMS)) + samples + bias


@pytest.mark.parametrize("name", ["causal", "padded", "learned_bias"])
@pytest.mark.parametrize(("length", "size"), [(77, 64), (1, 64), (128, 20), (128, 256), (128, 512)])
def test_awkward_shapes_compile_in_half(name, length, size):
    plan = h100.plan(mpjax.value_and_grad(loss_of(block_of(name))), *shapes(name, length=length, size=size))
    assert plan.flops("matmul bf16", "attention bf16") >= 0.99 * plan.flops("matmul", "attention") > 0


def soft_capped(q, k, v, *_):
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.tanh(jnp.einsum("bqhd,bkhd->bhqk", q, k))), v)


def test_a_near_miss_compiles_in_half():
    plan = h100.plan(mpjax.value_and_grad(loss_of(functools.partial(layer, soft_capped))), *shapes("causal"))
    assert attention_calls(plan) == (0, 0)
    assert plan.flops("matmul bf16") == plan.flops("matmul") > 0


def test_a_mesh_that_is_named_only_in_in_shardings():
    mesh = mesh_of(data=4, model=2)
    shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), (BY_HEAD, *BY_ROW[1:]))
    plan = h100.plan_placed(
        mpjax.value_and_grad(loss_of(block_of("causal"))), *shapes("causal"), in_shardings=shardings
    )
    assert attention_calls(plan) == (1, 1)
    assert not transfers(plan, GATHERS)
