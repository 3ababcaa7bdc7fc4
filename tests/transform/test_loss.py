import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mpjax
from tests.transform.helpers import (
    HALVES,
    TOLERANCE,
    assert_matches_float32,
    error,
    fusions,
    misses,
    normal,
    plans,
    products,
    tuned,
)

B, T, D, V = 4, 256, 16, 1024
PARAMS = {"h": normal(0, B, T, D), "w": normal(1, D, V, scale=0.3), "b": normal(2, V), "heat": jnp.float32(1.5)}
LABELS = jnp.asarray(np.random.default_rng(0).integers(V, size=(B, T)))
entropy = optax.softmax_cross_entropy_with_integer_labels


def logits(p):
    return p["h"] @ p["w"] + p["b"]


def masked(p, y):
    y = jnp.where(y % 3 == 0, -100, y)
    return jnp.where(y >= 0, entropy(logits(p), y), 0).sum() / (y >= 0).sum()


def indexed(p, y):
    return -jax.nn.log_softmax(logits(p).reshape(-1, V))[jnp.arange(B * T), y.ravel()].mean()


def with_z_loss(p, y):
    z = logits(p)
    return entropy(z, y).mean() + 0.1 * (jax.nn.logsumexp(z, -1) ** 2).mean() + 1e-3 * (p["w"] ** 2).sum()


def per_sequence(p, y):
    mask = y % 2
    return ((entropy(logits(p), y) * mask).sum(1) / mask.sum(1)).mean() * p["heat"]


ONE_PASS = {
    "optax": lambda p, y: entropy(logits(p), y).mean(),
    "one-hot": lambda p, y: optax.softmax_cross_entropy(logits(p), jax.nn.one_hot(y, V)).mean(),
    "smoothed": lambda p, y: optax.softmax_cross_entropy(
        logits(p), optax.smooth_labels(jax.nn.one_hot(y, V), 0.1)
    ).mean(),
    "gather": lambda p, y: -jnp.take_along_axis(jax.nn.log_softmax(logits(p)), y[..., None], -1).mean(),
    "one sum": lambda p, y: -(jax.nn.log_softmax(logits(p)) * jax.nn.one_hot(y, V)).sum() / y.size,
    "vmap": lambda p, y: -jax.vmap(jax.vmap(lambda row, i: jax.nn.log_softmax(row)[i]))(logits(p), y).mean(),
    "indexed": indexed,
    "masked": masked,
    "shifted": lambda p, y: entropy(logits(p)[:, :-1], y[:, 1:]).mean(),
    "tied": lambda p, y: entropy(jnp.einsum("btd,vd->btv", jnp.tanh(p["w"].T[y]), p["w"].T), y[::-1]).mean(),
    "classes first": lambda p, y: entropy(jnp.einsum("dv,btd->vbt", p["w"], p["h"]), y, axis=0).mean(),
    "capped": lambda p, y: entropy(3 * jnp.tanh(logits(p) / p["heat"]), y).mean(),
    "padded vocabulary": lambda p, y: entropy((p["h"] @ p["w"])[..., :1001], y % 1001).mean(),
    "z-loss": with_z_loss,
    "per sequence": per_sequence,
    "perplexity": lambda p, y: jnp.exp(entropy(logits(p), y).mean() / 8),
}
RECOMPUTED = {
    "preference": lambda p, y: -jax.nn.log_sigmoid(jnp.diff(entropy(logits(p), y).mean(1))).mean(),
    "worst": lambda p, y: jax.nn.logsumexp(entropy(logits(p), y)),
}


def equations(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jax.extend.core.jaxprs_in_params(eqn.params):
            yield from equations(inner)


def largest(fun, *args):
    return max(var.aval.size for eqn in equations(jax.make_jaxpr(fun)(*args).jaxpr) for var in eqn.outvars)


@pytest.mark.parametrize("name", [*ONE_PASS, *RECOMPUTED])
def test_spellings_are_chunked_and_match_float32(name):
    loss = (ONE_PASS | RECOMPUTED)[name]
    assert len(fusions(loss, PARAMS, LABELS)) == 1
    assert largest(tuned(loss), PARAMS, LABELS) <= B * T * V / 4
    assert len(products(tuned(loss), PARAMS, LABELS)) == (3 if name in ONE_PASS else 4)
    (value, grads), (expected, expected_grads) = (
        tuned(loss, "f16")(PARAMS, LABELS),
        jax.jit(jax.value_and_grad(loss))(PARAMS, LABELS),
    )
    assert error(value, expected) < 1e-3
    for key in PARAMS:
        assert error(grads[key], expected_grads[key]) < TOLERANCE["f16"], key


def unlabelled(p, y):
    """A row whose label matches no class only pushes all its logits down."""
    z = logits(p)
    return (jax.nn.logsumexp(z, -1) - (jax.nn.one_hot(y - V // 2, V) * z).sum(-1)).mean()


@pytest.mark.parametrize(
    ("loss", "ignores"),
    [
        *((ONE_PASS[name], True) for name in ("optax", "one-hot", "gather", "masked", "shifted")),
        (with_z_loss, False),
        (unlabelled, False),
        (lambda p, y: jax.nn.logsumexp(logits(p), -1).mean(), False),
        (lambda p, y: (jax.nn.logsumexp(z := logits(p), -1) - jax.lax.stop_gradient(z.max(-1))).mean(), False),
    ],
)
def test_what_the_classes_share_has_a_gradient_unless_the_loss_cancels_it(loss, ignores):
    params = PARAMS | {"w": PARAMS["w"] + normal(3, D, 1)}
    (rewrite,) = (s for s in plans(loss, params, LABELS)[0].graph.steps if getattr(s, "rule", "") == "cross-entropy")
    assert [source.moves_results for source in rewrite.apply.sources] == [not ignores]
    grads, expected = tuned(loss)(params, LABELS)[1], jax.jit(jax.grad(loss))(params, LABELS)
    for key in "hwb":
        assert error(grads[key], expected[key]) < TOLERANCE["bf16"], key


def test_accuracy_and_per_token_losses_come_along():
    def loss(p, y):
        z = logits(p)
        each = entropy(z, y)
        return each.mean(), (each, (z.argmax(-1) == p["b"].argmax()).mean(), each.sum())

    assert len(products(tuned(loss, has_aux=True), PARAMS, LABELS)) == 3
    assert largest(tuned(loss, has_aux=True), PARAMS, LABELS) < B * T * V
    (_, (each, share, _)), _ = tuned(loss, "f16", has_aux=True)(PARAMS, LABELS)
    expected = loss(PARAMS, LABELS)[1]
    assert error(each, expected[0]) < TOLERANCE["f16"]
    assert abs(share - expected[1]) < 3 / (B * T) < share


def two_heads(p, y):
    return entropy(logits(p), y), entropy(jnp.tanh(p["h"]) @ p["w"][::-1], y[::-1])


@pytest.mark.parametrize("policy", HALVES)
@pytest.mark.parametrize(
    "join",
    [lambda a, b: a.mean() + 0.3 * b.mean(), lambda a, b: (a * jnp.tanh(b / 8)).mean() + (b * jnp.tanh(a / 8)).mean()],
    ids=["summed", "weighted by each other"],
)
def test_each_of_several_heads_is_chunked(join, policy):
    def loss(p, y):
        return join(*two_heads(p, y))

    assert len(fusions(loss, PARAMS, LABELS)) == 2
    assert_matches_float32(loss, PARAMS, LABELS, policy=policy)


def test_equal_logits_have_no_divergence():
    def divergence(student, teacher):
        return optax.kl_divergence(jax.nn.log_softmax(8 * logits(student)), jax.nn.softmax(8 * logits(teacher))).mean()

    assert fusions(divergence, PARAMS, PARAMS) == ["4 chunks, one pass, 2 sets of logits"]
    assert abs(tuned(divergence)(PARAMS, PARAMS)[0]) < 1e-6


def test_without_rank_promotion():
    with jax.numpy_rank_promotion("raise"):
        assert_matches_float32(ONE_PASS["padded vocabulary"], PARAMS, LABELS)


def centred_over_rows(p, y):
    z = logits(p)
    return entropy(z - z.mean(1, keepdims=True), y).mean(), 0.0


@pytest.mark.parametrize("loss", [lambda p, y: (entropy(z := logits(p), y).mean(), z), centred_over_rows])
def test_logits_that_are_used_elsewhere(loss):
    assert "its logits are" in (misses(loss, PARAMS, LABELS) or fusions(loss, PARAMS, LABELS))[0]
    found, expected = (
        tuned(loss, has_aux=True)(PARAMS, LABELS),
        jax.jit(jax.value_and_grad(loss, has_aux=True))(PARAMS, LABELS),
    )
    assert error(found[0], expected[0]) < TOLERANCE["bf16"]
    assert error(found[1], expected[1]) < TOLERANCE["bf16"]


@pytest.mark.parametrize("policy", HALVES)
def test_a_large_common_offset_costs_no_accuracy(policy):
    params = PARAMS | {"w": PARAMS["w"] + 100}
    assert_matches_float32(ONE_PASS["optax"], params, LABELS, policy=policy)


def test_logits_beyond_float16():
    params = PARAMS | {"h": PARAMS["h"] * 200, "w": PARAMS["w"] * 200}
    assert error(tuned(ONE_PASS["optax"], "f16")(params, LABELS)[0], ONE_PASS["optax"](params, LABELS)) < 1e-3


def test_a_label_out_of_range_is_nan_as_in_float32():
    labels = LABELS.at[0, 0].set(V)
    assert jnp.isnan(ONE_PASS["gather"](PARAMS, labels))
    assert jnp.isnan(tuned(ONE_PASS["gather"])(PARAMS, labels)[0])


def test_frozen_output_matrix_gets_no_gradient_matmul():
    assert len(products(tuned(lambda h, p: ONE_PASS["optax"](p | {"h": h}, LABELS)), PARAMS["h"], PARAMS)) == 2


def test_second_derivatives():
    def penalty(transform):
        return jax.jit(jax.grad(lambda p: sum((g**2).sum() for g in transform(per_sequence)(p, LABELS)[1].values())))

    assert error(penalty(mpjax.value_and_grad)(PARAMS), penalty(jax.value_and_grad)(PARAMS)) < 2 * TOLERANCE["bf16"]


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
def test_on_a_mesh(kind):
    types = (getattr(jax.sharding.AxisType, kind.replace("Manual", "Auto")),)
    specs = dict.fromkeys(PARAMS, jax.P()) | {"h": jax.P("d")}, jax.P("d")

    def each(p, y):
        return jax.lax.pmean(entropy(jnp.tile(p["h"], (1, 4, 1)) @ p["w"], jnp.tile(y, 4)).mean(), "d")

    loss = jax.shard_map(each, in_specs=specs, out_specs=jax.P()) if kind == "Manual" else ONE_PASS["optax"]
    with jax.set_mesh(jax.make_mesh((4,), ("d",), types, devices=jax.devices("cpu")[:4])):
        args = jax.device_put((PARAMS, LABELS), specs)
        assert len(fusions(loss, *args)) == 1
        assert_matches_float32(loss, *args)
        assert "all-gather" not in tuned(loss).lower(*args).compile().as_text()


def test_a_symbolic_batch_takes_the_plain_path():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"b, {D}"), jnp.float32)
    fun = jax.jit(mpjax.value_and_grad(lambda w, h: jax.nn.logsumexp(h @ w, -1).mean()))
    args = PARAMS["w"], PARAMS["h"][0]
    assert error(jax.export.export(fun)(args[0], rows).call(*args), fun(*args)) < TOLERANCE["bf16"]


@pytest.mark.parametrize(("weight", "scale"), [(1e-7, 2**24), (2000.0, 1)])
@pytest.mark.parametrize("finish", [jnp.sum, lambda x: jnp.sqrt(x.sum() ** 2)])
def test_float16_gradients_follow_the_loss_scale(weight, scale, finish):
    def loss(p, weights):
        return finish(entropy(logits(p), LABELS) * weights)

    args = PARAMS, jnp.full((B, T), weight)
    assert (
        error(mpjax.value_and_grad(loss, "f16")(*args, loss_scale=scale)[1], jax.grad(loss)(*args)) < TOLERANCE["f16"]
    )
    assert len(products(tuned(ONE_PASS["masked"], "f16"), PARAMS, LABELS)) == 3


def ratio(p, y):
    return jnp.exp(7 - entropy(logits(p), y)).mean(), ()


@pytest.mark.parametrize(
    ("loss", "stored"),
    [
        (lambda p, y: (masked(p, y), ()), "bfloat16"),
        (lambda p, y: ((each := entropy(logits(p), y)).mean(), each), "float32"),
        (ratio, "float32"),
    ],
    ids=["plain", "log-probabilities are returned", "ratio"],
)
def test_only_a_plain_loss_stores_its_logits_in_half(loss, stored):
    jaxpr = jax.make_jaxpr(tuned(loss, has_aux=True))(PARAMS, LABELS).jaxpr
    found = [eqn.outvars[0].aval for eqn in equations(jaxpr) if eqn.primitive.name == "rounded_dot_general"]
    assert [aval.dtype for aval in found if aval.shape == (B, T // 4, V)] == [stored]


def test_peaked_logits_lose_nothing_by_being_stored_in_half():
    """The operands are exact in bfloat16, so that all error is the logits' own."""
    h, w = (x.astype(jnp.bfloat16).astype(jnp.float32) for x in (PARAMS["h"], 40 * PARAMS["w"]))
    labels = (h @ w).argmax(-1)

    def loss(w):
        return entropy(h @ w, labels).mean()

    assert error(tuned(loss)(w), jax.value_and_grad(loss)(w)) < 0.01
