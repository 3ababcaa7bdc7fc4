import json

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import mpjax
from tests.reports.models import Stateful, line_of, shaped, snapshot


class Transformer(nn.Module):
    layers: int = 2
    dropout: float = 0.0

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(2048, 32)(tokens)
        for i in range(self.layers):
            attention = nn.SelfAttention(2, dropout_rate=self.dropout, deterministic=False, name=f"attention_{i}")
            x += attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))  # attends
        return nn.Dense(2048, name="head")(x)  # projects


def explain_transformer(policy="bf16", **options):
    model, key, tokens = Transformer(**options), jax.random.key(0), jax.ShapeDtypeStruct((8, 128), jnp.int32)

    def loss(variables, tokens):
        logits = model.apply(variables, tokens, rngs={"dropout": key})
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean()

    return mpjax.explain(loss, policy)(jax.eval_shape(model.init, key, tokens), tokens)


def test_flax_layers_get_their_paths_and_the_users_line():
    report = explain_transformer()
    by_layer = {product.layer: product for product in report.products}
    head, query = by_layer["params/head/kernel"], by_layer["params/attention_1/query/kernel"]
    assert (head.source.file, head.source.line) == (__file__, line_of(__file__, "# projects"))
    assert query.source.line == line_of(__file__, "# attends") and "attention(" in query.source.code
    assert head.flops == 2 * 8 * 128 * 32 * 2048
    assert len(report.products) == 2 * 6 + 1 and report.products[-1] == head
    assert report.low_precision_share == 1


def test_fused_kernels_and_near_misses():
    fused = explain_transformer()
    assert [(k.name, k.fused) for k in fused.kernels] == [("attention", True)] * 2 + [("cross-entropy", True)]
    assert sum(product.kernel == "attention" for product in fused.products) == 4

    dropped = explain_transformer(layers=1, dropout=0.1)
    assert dropped.kernels[0].fused and "dropout" in dropped.kernels[0].detail

    def returns_weights(q, k, v):
        weights = jax.nn.softmax(q @ k.T)
        return weights @ v, weights

    missed = mpjax.explain(returns_weights)(*[jax.ShapeDtypeStruct((128, 32), jnp.float32)] * 3)
    assert not missed.kernels[0].fused and "not fused" in str(missed)

    off = explain_transformer(mpjax.Policy(fuse=False))
    assert len(off.kernels) == 3 and not any(kernel.fused for kernel in off.kernels)
    assert off.flops == fused.flops
    assert fused.saved_bytes < off.saved_bytes < off.saved_bytes_f32 == fused.saved_bytes_f32


def test_each_reason_agrees_with_the_lowered_program():
    def fun(p, x):
        tiny = x[:, :2] @ p["tiny"]
        exact = jnp.dot(x, p["exact"], precision="highest") + mpjax.full_precision(jnp.dot)(x, p["marked"])
        half = x.astype(jnp.float16) @ p["half"].astype(jnp.float16)
        return (tiny + exact + half + x @ p["kept"] + x @ p["plain"]).sum()

    params = {name: shaped(16, 8) for name in ("exact", "marked", "half", "kept", "plain")} | {"tiny": shaped(2, 8)}
    policy, args = mpjax.Policy("f16", keep="kept"), (params, shaped(4, 16))
    report = mpjax.explain(fun, policy)(*args)
    assert [(p.layer, p.dtype, p.rule) for p in report.products] == [
        ("tiny", "f32", "tiny"),
        ("exact", "f32", "highest"),
        ("marked", "f32", "full precision"),
        ("half", "f16", "already half"),
        ("kept", "f32", "keep"),
        ("plain", "f16", "rounded"),
    ]
    lines = jax.jit(mpjax.autocast(fun, policy)).lower(*args).as_text().splitlines()
    emitted = [line.split(": (tensor<")[1].split(">")[0].split("x")[-1] for line in lines if "dot_general" in line]
    assert emitted == [product.dtype for product in report.products]
    assert report.low_precision_share == pytest.approx(2 * 16 / (5 * 16 + 2))


def test_flops_count_scan_steps_and_shards():
    def nested(w, x):
        inner = lambda x, _: (jnp.tanh(x @ w), None)  # noqa: E731
        return jax.lax.scan(lambda x, _: jax.lax.scan(inner, x, length=3), x, length=5)[0]

    (product,) = mpjax.explain(nested)(shaped(8, 8), shaped(4, 8)).products
    assert (product.runs, product.flops) == (15, 15 * 2 * 4 * 8 * 8)

    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
    sharded = jax.shard_map(nested, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P("data"))
    assert mpjax.explain(sharded)(shaped(8, 8), shaped(4, 8)).flops == product.flops


def test_a_block_that_is_traced_once_is_listed_for_each_use():
    block = jax.jit(lambda w, x: jnp.tanh(x @ w))
    report = mpjax.explain(lambda w, x: block(w, block(w, block(w, x))).sum())(shaped(8, 8), shaped(4, 8))
    assert report.flops == 3 * 2 * 4 * 8 * 8


def test_saved_bytes_leave_out_the_arguments():
    def loss(p, x):
        return ((x @ p["a"]) @ p["b"]).sum()

    args = {"a": shaped(16, 32), "b": shaped(32, 8)}, shaped(64, 16)
    report, off = mpjax.explain(loss)(*args), mpjax.explain(loss, "f32")(*args)
    assert (report.saved_bytes_f32, report.saved_bytes) == (64 * 32 * 4, 64 * 32 * 2)
    assert (off.saved_bytes, off.low_precision_share) == (off.saved_bytes_f32, 0)


def test_an_inference_function_that_cannot_be_differentiated():
    def fun(w, x):
        return jax.pure_callback(np.sin, shaped(4, 8), x @ w)

    report = mpjax.explain(fun)(shaped(8, 8), shaped(4, 8))
    assert report.saved_bytes is None and report.low_precision_share == 1 and "Saved" not in str(report)


def test_a_function_that_is_already_autocast():
    report = mpjax.explain(mpjax.autocast(jnp.dot, "f16"), "f32")(shaped(4, 8), shaped(8, 8))
    assert [(p.dtype, p.rule, p.flops) for p in report.products] == [("f16", "inner autocast", 2 * 4 * 8 * 8)]


def test_nnx_and_equinox_modules():
    model = Stateful(nnx.Rngs(0))
    before = snapshot(model)
    report = mpjax.explain(model)(shaped(4, 8))
    assert [product.layer for product in report.products] == ["hidden/kernel", "head/kernel"]
    assert report.saved_bytes > 0 and snapshot(model) == before

    mlp = eqx.nn.MLP(8, 8, 8, 1, key=jax.random.key(0))
    report = mpjax.explain(lambda mlp, batch: jax.vmap(mlp)(batch["x"]).sum())(mlp, {"x": shaped(4, 8)})
    assert [product.layer for product in report.products] == ["layers/0/weight", "layers/1/weight"]


def test_convolutions_and_fp8():
    def fun(p, x):
        return jnp.tanh(jax.lax.conv(x, p["conv"], (1, 1), "SAME").reshape(2048, 2048) @ p["big"]) @ p["small"]

    params = {"conv": shaped(8, 4, 3, 3), "big": shaped(2048, 2048), "small": shaped(2048, 8)}
    products = mpjax.explain(fun, "fp8")(params, shaped(8192, 4, 8, 8)).products
    assert [(p.operation, p.dtype) for p in products] == [("conv", "bf16"), ("matmul", "fp8"), ("matmul", "bf16")]
    assert products[0].flops == 2 * 8192 * 8 * 8 * 8 * 4 * 9


def test_plain_data():
    data = json.loads(json.dumps(explain_transformer(layers=1).to_dict()))
    assert data["policy"] == "Policy('bf16')" and data["products"][-1]["source"]["file"] == __file__


def test_no_products():
    assert "no matmuls" in str(mpjax.explain(jnp.sin)(shaped(3)))


@pytest.mark.parametrize("report", [mpjax.explain, mpjax.audit])
def test_bad_input(report):
    args = jnp.ones((8, 8)), jnp.ones((8, 8))
    with pytest.raises(TypeError, match="expected a function"):
        report({"w": 1})
    with pytest.raises(ValueError, match="compute must be one of"):
        report(jnp.dot, "bf17")
    with pytest.raises(ValueError, match="matches no matmul"):
        report(jnp.dot, mpjax.Policy(keep="absent"))(*args)
    with pytest.raises(TypeError, match="argnums=2"):
        report(jnp.dot, argnums=2)(*args)
    with pytest.raises(TypeError, match="must return a pair"):
        report(jnp.dot, has_aux=True)(*args)
