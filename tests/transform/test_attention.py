import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import mpjax
from mpjax._transform.ops.attention import flash
from mpjax._transform.ops.define import define
from tests.transform.helpers import (
    HALVES,
    TOLERANCE,
    assert_matches_float32,
    error,
    fusions,
    misses,
    normal,
    products,
    tuned,
)

B, T, N, H = 2, 12, 4, 16
INPUTS = {name: normal(i, B, T, N, H) for i, name in enumerate("qkv")} | {
    "bias": normal(3, N, T, T),
    "gain": normal(4, N, 1, 1),
}
VALID = jnp.arange(T) >= jnp.array([[0], [4]])  # left padding, so that a causal mask hides whole rows
CAUSAL = np.tri(T, dtype=bool)
DISTANCE = np.arange(T)[:, None] - np.arange(T)


def by_hand(edit):
    def fun(p, valid):
        scores = edit(jnp.einsum("bqhd,bkhd->bhqk", p["q"], p["k"]) / jnp.sqrt(H), p, valid[:, None, None])
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), p["v"])

    return fun


def matmuls(p, valid):
    q, k, v = (p[name].transpose(0, 2, 1, 3).reshape(B * N, T, H) for name in "qkv")
    scores = ((q * H**-0.5) @ k.swapaxes(1, 2)).reshape(B, N, T, T)
    weights = jax.nn.softmax(jnp.where(~valid[:, None, None], -jnp.inf, scores))
    return (weights.reshape(B * N, T, T) @ v).reshape(B, N, T, H).transpose(0, 2, 1, 3)


def keys_first(p, valid):
    scores = jnp.einsum("bkhd,bqhd->kbqh", p["k"], p["q"]) * 0.25
    weights = jnp.exp(scores - scores.max(0))
    return jnp.einsum("bkhd,kbqh->bqhd", p["v"], weights / weights.sum(0))


def repeated(repeat):
    return lambda p, valid: by_hand(lambda s, p, m: s)(p | {name: repeat(p[name][:, :, :2]) for name in "kv"}, valid)


def grouped(p, valid):
    scores = jnp.einsum("btkgh,bskh->btkgs", p["q"].reshape(B, T, 2, 2, H), p["k"][:, :, :2]).reshape(B, T, N, T) / 4
    weights = jax.nn.softmax(jnp.where(CAUSAL[:, None], scores, -1e30)).reshape(B, T, 2, 2, T)
    return jnp.einsum("btkgs,bskh->btkgh", weights, p["v"][:, :, :2]).reshape(B, T, N, H)


def library(attend, **options):
    return lambda p, valid: attend(
        p["q"], p["k"], p["v"], **{k: v(p, valid) if callable(v) else v for k, v in options.items()}
    )


def matmuls_of(q, k, v, valid):
    scores = jnp.where(valid[:, None, None], jnp.einsum("bqhd,bkhd->bhqk", q, k) / 4, -1e9)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)


def divided_late(total, visible=CAUSAL):
    def fun(p, valid):
        scores = jnp.where(visible, jnp.einsum("bqhd,bkhd->bhqk", p["q"], p["k"]) / 4, -1e9)
        weights = jnp.exp(scores - scores.max(-1, keepdims=True))
        return jnp.einsum("bhqk,bkhd->bqhd", weights, p["v"]) / total(weights).swapaxes(1, 2)[..., None]

    return fun


def flax_masks(p, valid):
    return nn.combine_masks(nn.make_attention_mask(valid, valid), nn.make_causal_mask(valid))


def scanned(p, valid):
    mask = jnp.tril(jnp.ones((T, T), bool))
    return lax.scan(lambda q, _: (nn.dot_product_attention(q, p["k"], p["v"], mask=mask), None), p["q"], length=2)[0]


def weighted(edit):
    return lambda p, m: jnp.einsum("bhqk,bkhd->bqhd", edit(jnp.einsum("bqhd,bkhd->bhqk", p["q"], p["k"]) / 4), p["v"])


FUSED = {
    "plain": (by_hand(lambda s, p, m: s), "no mask"),
    "causal where": (by_hand(lambda s, p, m: jnp.where(jnp.tril(jnp.ones((T, T))), s, -1e9)), "causal"),
    "causal table": (by_hand(lambda s, p, m: s + np.where(CAUSAL, 0, -np.inf)), "causal"),
    "scale after mask": (by_hand(lambda s, p, m: jnp.where(CAUSAL, s, -1e10) * 0.5), "causal"),
    "window": (by_hand(lambda s, p, m: jnp.where(CAUSAL & (DISTANCE < 5), s, -1e9)), "causal window of 5"),
    "strictly causal": (by_hand(lambda s, p, m: jnp.where(DISTANCE > 0, s, -1e9)), "causal with mask"),
    "two-sided window": (by_hand(lambda s, p, m: jnp.where(abs(DISTANCE) < 3, s, -1e9)), "mask"),
    "alibi": (by_hand(lambda s, p, m: jnp.where(CAUSAL, s + 300.0 + np.arange(T) * 0.7, -1e9)), "causal with bias"),
    "learned bias": (by_hand(lambda s, p, m: jnp.where(CAUSAL, s + p["bias"], -1e9)), "causal with bias"),
    "relative table": (
        by_hand(lambda s, p, m: jnp.where(CAUSAL, s + p["bias"][:, 0].T[abs(DISTANCE)].transpose(2, 0, 1), -1e9)),
        "causal with bias",
    ),
    "learned scale": (by_hand(lambda s, p, m: s * p["gain"]), "no mask"),
    "padding": (by_hand(lambda s, p, m: jnp.where(m & m.swapaxes(2, 3), s, -1e9)), "mask"),
    "causal and padding": (by_hand(lambda s, p, m: jnp.where(m, jnp.where(CAUSAL, s, -1e9), -1e9)), "causal with mask"),
    "added padding": (by_hand(lambda s, p, m: s + (1.0 - (m & m.swapaxes(2, 3))) * -1e9), "bias"),
    "mask from a table": (by_hand(lambda s, p, m: s + jnp.array([-1e9, 0.0])[(m & CAUSAL).astype(int)]), "bias"),
    "added twice": (by_hand(lambda s, p, m: s + (1.0 - m) * -1e9 - 1e9 * ~CAUSAL), "causal with bias"),
    "soft padding": (by_hand(lambda s, p, m: s + (1.0 - (m & CAUSAL)) * -1e3), "bias"),
    "matmuls": (matmuls, "mask"),
    "keys first": (keys_first, "no mask"),
    "repeat": (repeated(lambda x: jnp.repeat(x, 2, 2)), "no mask, 2 queries a key"),
    "tile": (repeated(lambda x: jnp.tile(x, (1, 1, 2, 1))), "no mask"),
    "grouped": (grouped, "causal, 2 queries a key"),
    "one head": (lambda p, m: jax.nn.softmax(p["q"][0, :, 0] @ p["k"][0, :7, 0].T) @ p["v"][0, :7, 0], "no mask"),
    "linen": (library(nn.dot_product_attention, mask=flax_masks), "causal with mask"),
    "nnx": (library(nnx.dot_product_attention, bias=lambda p, m: p["bias"][None]), "bias"),
    "jax.nn": (library(jax.nn.dot_product_attention, is_causal=True, local_window_size=(3, 0)), "causal window of 4"),
    "jax.nn lengths": (library(jax.nn.dot_product_attention, key_value_seq_lengths=lambda p, m: m.sum(1)), "mask"),
    "jax.nn grouped": (
        lambda p, m: jax.nn.dot_product_attention(p["q"], p["k"][:, :, :2], p["v"][:, :, :2]),
        "no mask, 2 queries a key",
    ),
    "odd head": (lambda p, m: nn.dot_product_attention(*(p[name][..., :10] for name in "qkv")), "no mask"),
    "narrow values": (lambda p, m: matmuls_of(p["q"], p["k"], p["v"][..., :6], m), "mask"),
    "narrow keys": (lambda p, m: matmuls_of(p["q"][..., :6], p["k"][..., :6], p["v"], m), "mask"),
    "divided late": (divided_late(lambda e: e.sum(-1)), "causal"),
    "scan": (scanned, "causal"),
    "soft cap": (by_hand(lambda s, p, m: jnp.tanh(s)), "in XLA, as its scores pass through tanh"),
    "shallow fill": (
        by_hand(lambda s, p, m: jnp.where(m, s, -3.0)),
        "in XLA, as masked scores become -3, which is not low enough to hide them",
    ),
    "replaced and added": (by_hand(lambda s, p, m: jnp.where(CAUSAL, s, -1e9) + (1.0 - m) * -1e9), "causal with bias"),
    "gated keys": (by_hand(lambda s, p, m: s * m), "no mask"),
    "plus one": (weighted(lambda s: (e := jnp.exp(s)) / (1 + e.sum(-1, keepdims=True))), "no mask, a sink"),
    "dropout": (library(nn.dot_product_attention, dropout_rate=0.3, dropout_rng=jax.random.key(0)), "no mask, dropout"),
}


def as_loss(fun):
    def loss(p, valid):
        out = fun(p, valid)
        return ((out + normal(9, *out.shape)) ** 2).mean()

    return loss


@pytest.mark.parametrize("name", FUSED)
def test_spellings_are_fused_and_match_float32(name):
    fun, detail = FUSED[name]
    assert fusions(fun, INPUTS, VALID) == [detail]
    found = jax.jit(mpjax.autocast(fun))(INPUTS, VALID)
    assert error(found, jax.jit(fun)(INPUTS, VALID)) < TOLERANCE["bf16"]
    grads, expected = tuned(as_loss(fun), "f16")(INPUTS, VALID)[1], jax.jit(jax.grad(as_loss(fun)))(INPUTS, VALID)
    for key in INPUTS:
        assert error(grads[key], expected[key]) < TOLERANCE["f16"], key


@pytest.mark.parametrize(
    ("shape", "name", "cancels"),
    [
        ((N, H), "padding", True),
        ((N, H), "dropout", True),
        ((T, N, H), "plain", False),
        *(((N, H), name, False) for name in ("soft cap", "gated keys", "plus one")),
    ],
)
def test_the_keys_bias_has_a_gradient_unless_the_softmax_cancels_it(shape, name, cancels):
    def loss(bias, p, valid):
        return as_loss(FUSED[name][0])(p | {"k": p["k"] + bias}, valid)

    args = normal(5, *shape, scale=0.5), INPUTS, VALID
    found, expected = tuned(loss, "f16")(*args)[1], jax.jit(jax.grad(loss))(*args)
    if cancels:
        np.testing.assert_array_equal(found, np.zeros(shape, np.float32), strict=True)
        assert abs(expected).max() < 1e-7
    else:
        assert error(found, expected) < 2 * TOLERANCE["f16"]


def with_weights(p, valid):
    weights = nn.dot_product_attention_weights(p["q"], p["k"])
    return jnp.einsum("bhqk,bkhd->bqhd", weights, p["v"]) + weights.std()


def with_scores(p, valid):
    scores = jnp.einsum("bqhd,bkhd->bhqk", p["q"], p["k"]) / 4
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), p["v"]) + scores.std()


NEARLY = {
    "over queries": (weighted(lambda s: jax.nn.softmax(s, 2)), "different axes"),
    "over heads": (weighted(lambda s: jax.nn.softmax(s, 1)), "different axes"),
    "transposed total": (weighted(lambda s: (e := jnp.exp(s)) / e.sum(-1)[:, :, None]), "not a plain softmax"),
    "weights used": (with_weights, "used elsewhere"),
    "scores used": (with_scores, "used elsewhere"),
    "gate": (lambda p, m: jax.nn.softmax(p["q"][0, 0] @ p["k"][0, :, 0].T) @ p["v"][0, :, 0, :8], "neither heads"),
    "late total of other rows": (divided_late(lambda e: e.sum(-1)[..., ::-1]), "not a plain softmax"),
    "late total over queries": (divided_late(lambda e: e.sum(-2), True), "not a plain softmax"),
    "highest": (library(nn.dot_product_attention, precision="highest"), "own precision"),
}


@pytest.mark.parametrize("name", NEARLY)
def test_near_misses_take_the_plain_path(name):
    fun, why = NEARLY[name]
    assert not fusions(fun, INPUTS, VALID)
    assert why in misses(fun, INPUTS, VALID)[0]
    assert_matches_float32(as_loss(fun), INPUTS, VALID, policy="f16")


def test_layers_are_fused():
    x, key = normal(0, B, T, 32), jax.random.key(0)
    linen = nn.MultiHeadDotProductAttention(2)
    layers = [
        (lambda p, x: linen.apply(p, x, mask=nn.make_causal_mask(x[..., 0])), linen.init(key, x)),
        (lambda m, x: m(x, mask=CAUSAL), nnx.MultiHeadAttention(2, 32, decode=False, rngs=nnx.Rngs(0))),
        (
            lambda m, x: jax.vmap(lambda x: m(x, x, x, jnp.tri(T, dtype=bool)))(x),
            eqx.nn.MultiheadAttention(2, 32, key=key),
        ),
    ]
    for fun, params in layers:
        assert fusions(fun, params, x) == ["causal"]
        found = mpjax.value_and_grad(as_loss(fun))(params, x)
        expected = mpjax.value_and_grad(as_loss(fun), "f32")(params, x)
        assert error(found, expected) < TOLERANCE["bf16"]


@pytest.mark.parametrize("policy", HALVES)
def test_large_scores(policy):
    inputs = INPUTS | {"q": jnp.full((B, T, N, H), 200.0), "k": jnp.full((B, T, N, H), -200.0)}
    fun = FUSED["padding"][0]
    assert (
        error(mpjax.autocast(fun, mpjax.Policy(policy, fuse=True))(inputs, VALID), fun(inputs, VALID))
        < TOLERANCE[policy]
    )


def test_a_row_of_minus_infinity_is_nan_as_in_float32():
    fun = by_hand(lambda s, p, m: jnp.where(m & CAUSAL, s, -jnp.inf))
    found = mpjax.autocast(fun, mpjax.Policy(fuse=True))(INPUTS, VALID)
    np.testing.assert_array_equal(jnp.isnan(found), jnp.isnan(fun(INPUTS, VALID)))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda g: lambda p: jax.vmap(lambda q: g(p | {"q": q}), 1)(jnp.stack([p["q"], p["k"]], 1)),
        lambda g: jax.grad(lambda p: (g(p)[1]["q"] ** 2).sum()),
        lambda g: lambda p: jax.jvp(g, (p,), (p,))[1],
    ],
    ids=["vmap", "second order", "forward over reverse"],
)
def test_the_tuned_path_can_be_transformed_further(wrap):
    loss = as_loss(FUSED["learned bias"][0])
    found = jax.jit(wrap(lambda p: mpjax.value_and_grad(loss)(p, VALID)))(INPUTS)
    assert error(found, jax.jit(wrap(lambda p: jax.value_and_grad(loss)(p, VALID)))(INPUTS)) < 2 * TOLERANCE["bf16"]


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
def test_on_a_mesh(kind):
    types = (getattr(jax.sharding.AxisType, kind.replace("Manual", "Auto")),) * 2
    mesh, spec = jax.make_mesh((2, 2), ("b", "h"), types, devices=jax.devices("cpu")[:4]), jax.P("b", None, "h")

    def attend(p):
        return jnp.einsum(
            "bhqk,bkhd->bqhd",
            jax.nn.softmax(jnp.where(np.tri(T, dtype=bool), jnp.einsum("bqhd,bkhd->bhqk", p["q"], p["k"]) / 4, -1e9)),
            p["v"],
        )

    def loss(p):
        return ((jax.shard_map(attend, in_specs=spec, out_specs=spec) if kind == "Manual" else attend)(p) ** 2).mean()

    with jax.set_mesh(mesh):
        inputs = {name: jax.device_put(INPUTS[name], spec) for name in "qkv"}
        assert fusions(loss, inputs) == ["causal"]
        assert_matches_float32(loss, inputs)
        assert "all-gather" not in tuned(loss).lower(inputs).compile().as_text()


@pytest.mark.parametrize("spec", [jax.P("x", None, "y"), jax.P(None, "x", None, "y"), jax.P(("x", "y"))])
def test_kernels_run_on_each_shard(spec):
    config = flash.Config(0.25, True, None, bias_gradient=True)
    q, k, v = (normal(i, 4, T, 2, *group, H).astype(jnp.float16) for i, group in enumerate([(2,), (), ()]))
    given = {"q": q, "k": k, "v": v, "bias": normal(3, 1, 2, 2, T, T)}
    given |= dict(zip(("out", "normaliser"), flash.plain_forward(config, **given)), pull=q)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("x", "y"))
    kernel = flash.on_each_shard(flash.plain_backward, config, given)
    types = [jax.typeof(given[name]) for name in ("q", "k", "v", "bias")]
    sharded = jax.jit(
        define("sharded", pytest.fail, lambda *_: types, backend=lambda *_: kernel, multiple_results=True).bind
    )
    found = sharded(*(given | {"q": jax.device_put(q, jax.NamedSharding(mesh, spec))}).values())
    assert error(found, flash.plain_backward(config, **given)) < TOLERANCE["f16"]


LONG = {name: normal(i, 1, 576, 2, H) for i, name in enumerate("qkv")}


def long_attention(edit=lambda s: s, visible=lambda behind: behind >= 0, after=lambda w: w):
    def fun(p, valid):
        scores = edit(jnp.einsum("bqhd,bkhd->bhqk", p["q"], jnp.repeat(p["k"][:, :, :1], 2, 2) + 3) / 4)
        weights = jax.nn.softmax(jnp.where(visible(jnp.arange(576)[:, None] - jnp.arange(576)), scores, -1e9))
        return jnp.einsum("bhqk,bkhd->bqhd", after(weights), jnp.repeat(p["v"][:, :, :1], 2, 2))

    return fun


def drop(w):
    return nn.Dropout(0.2, deterministic=False).apply({}, w, rngs={"dropout": jax.random.key(0)})


BLOCKED = {
    "soft cap": (long_attention(lambda s: 5 * jnp.tanh(s / 5)), 3),
    "window": (long_attention(jnp.tanh, lambda behind: (behind >= 0) & (behind < 100)), 3),
    "dropout": (long_attention(jnp.tanh, after=drop), 3),
    "a hidden row": (long_attention(jnp.tanh, lambda behind: behind > 0, drop), 1),
}


@pytest.mark.parametrize(("name", "policy"), list(zip(BLOCKED, 2 * HALVES)))
def test_what_cudnn_cannot_take_runs_in_blocks(name, policy):
    fun, blocks = BLOCKED[name]
    assert fusions(fun, LONG, VALID)[0].startswith("in XLA")
    assert len(products(tuned(as_loss(fun), policy), LONG, VALID)) == 7 * blocks  # the scores twice
    assert (
        error(mpjax.autocast(fun, mpjax.Policy(policy, fuse=True))(LONG, VALID), fun(LONG, VALID)) < TOLERANCE[policy]
    )
    assert_matches_float32(as_loss(fun), LONG, VALID, policy=policy)


def test_a_huge_key_that_is_masked_costs_no_accuracy():
    fun = long_attention(jnp.tanh, lambda _: jnp.arange(576) > 0)
    assert_matches_float32(as_loss(fun), LONG | {"k": LONG["k"].at[:, 0].mul(1000)}, VALID)


def test_without_rank_promotion():
    with jax.numpy_rank_promotion("raise"):
        assert_matches_float32(as_loss(by_hand(lambda s, *_: jnp.where(CAUSAL[None, None], s, -1e9))), INPUTS, VALID)


@pytest.mark.parametrize("policy", HALVES)
def test_an_example_that_is_all_padding(policy):
    fun = by_hand(lambda s, p, m: s + (1.0 - m) * jnp.finfo(jnp.float32).min)
    valid = VALID.at[0].set(False)
    grads, expected = tuned(as_loss(fun), policy)(INPUTS, valid)[1], jax.grad(as_loss(fun))(INPUTS, valid)
    for key in "qkv":
        assert error(grads[key][0], expected[key][0]) < TOLERANCE[policy]


def test_a_mask_that_is_changed_in_place():
    mask, layer = (
        CAUSAL.copy(),
        jax.jit(lambda q, mask: nn.dot_product_attention(q, INPUTS["k"], INPUTS["v"], mask=mask)),
    )

    def loss(q):
        return (layer(layer(q, mask), mask) ** 2).mean()

    assert set(fusions(loss, INPUTS["q"])) == {"causal"}
    mask[:] = True
    assert error(mpjax.value_and_grad(loss)(INPUTS["q"]), jax.value_and_grad(loss)(INPUTS["q"])) < TOLERANCE["bf16"]


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_export_on_an_abstract_mesh(platform):
    rows = jax.NamedSharding(jax.sharding.AbstractMesh((2,), ("b",), (jax.sharding.AxisType.Auto,)), jax.P("b"))
    inputs = {name: jax.ShapeDtypeStruct((B, T, N, H), jnp.float32, sharding=rows) for name in "qkv"}
    gradient = jax.jit(mpjax.value_and_grad(lambda p: nn.dot_product_attention(*p.values()).var()))
    assert jax.export.export(gradient, platforms=[platform])(inputs).nr_devices == 2


def test_a_late_division_that_broadcasts_its_numerator():
    def fun(p, valid):
        weights = jnp.exp(p["q"][:, :, 0] @ p["k"][:, :, 0].swapaxes(1, 2) / 4)
        return (weights @ p["v"][:, :, 0, :1]) / weights.sum(-1)[:, None]

    assert misses(fun, INPUTS, VALID) == ["its weights are not a plain softmax"]


@pytest.mark.parametrize("name", ["padding", "relative table", "alibi", "soft cap", "dropout"])
def test_inside_a_checkpoint(name):
    assert_matches_float32(jax.checkpoint(as_loss(FUSED[name][0])), INPUTS, VALID)
