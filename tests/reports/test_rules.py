"""The reports name the rules: those that apply, those that are missed, and those that do harm."""

import gc
import os
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import mpjax
from mpjax._reports import blame
from mpjax._transform import pipeline
from mpjax._transform.ir.graph import Rewrite
from mpjax._transform.rules.plan import Plan
from mpjax._transform.rules.rule import Rule
from tests.reports.models import line_of, mlp_loss, normal, shaped, weights
from tests.transform.sensitive import RUINED

X = normal(0, 4, 16)


def with_rule(monkeypatch, apply):
    """Adds a rule named "squash" that puts `apply` in the place of each tanh."""
    rule = Rule("squash", "bends tanh", {"tanh"}, lambda _, step: [Rewrite.of(step, apply, detail="a tanh")])
    for module in (pipeline, blame):
        monkeypatch.setattr(module, "RULES", (rule, *module.RULES))
    monkeypatch.setitem(pipeline.SWITCHES, rule.name, rule.about)


def test_explain_lists_each_rewrite_apart_from_the_kernels(monkeypatch):
    with_rule(monkeypatch, lambda x: [jnp.tanh(x)])
    report = mpjax.explain(mlp_loss)(weights("a", "b"), X)
    assert [(c.applied, c.detail) for c in report.rewrites if c.rule == "squash"] == [(True, "a tanh")] * 2
    assert "squash: bends tanh" in str(report) and not report.kernels and not report.products[0].kernel
    turned_off = mpjax.explain(mlp_loss, mpjax.Policy(disable="squash"))(weights("a"), X)
    assert "squash" not in {c.rule for c in turned_off.rewrites}


@pytest.mark.parametrize("factor", [1.5, jnp.inf])
def test_audit_names_a_rewrite_that_does_harm(monkeypatch, factor):
    with_rule(monkeypatch, lambda x: [factor * jnp.tanh(x)])
    report = mpjax.audit(mlp_loss)(weights("a"), X)
    assert (report.ok, report.blamed, report.suggestion.policy) == (False, ("squash",), mpjax.Policy(disable="squash"))
    assert "rewrite 'squash'" in str(report)


@pytest.mark.parametrize(
    "name", ["distances", "one_hot_coordinates", "fourier_features", "top_experts", "a_linear_state"]
)
def test_audit_flags_a_rule_that_is_off(name):
    rule, program = RUINED[name]
    fun, *args = program(8)
    report = mpjax.audit(fun, mpjax.Policy(disable=rule))(*args)
    assert (report.ok, report.blamed, report.suggestion.policy) == (False, (rule,), mpjax.Policy())
    assert [product.rule for product in report.exposed] == [rule] and f"turning off the rule {rule!r}" in str(report)


def test_audit_flags_keys_that_are_rounded_with_what_they_share():
    def attend(q, k, v):
        return jax.nn.softmax(q @ (k + 300).T / 4) @ v

    report = mpjax.audit(attend, mpjax.Policy(disable="centring"))(*(normal(i, 128, 16) for i in range(3)))
    assert (report.ok, report.blamed, report.suggestion.policy) == (False, ("centring",), mpjax.Policy())


def test_audit_measures_both_programs_and_leaves_no_plan_behind():
    block = jax.jit(lambda x, w: jnp.tanh(x @ w))

    def loss(w, x):
        return (block(block(x, w), w) ** 2).mean()

    def plans():
        gc.collect()
        return sum(type(x) is Plan for x in gc.get_objects())

    before = plans()
    report = mpjax.audit(loss)(normal(1, 16, 16), X)
    assert plans() <= before
    for seconds, peak_bytes in (report.cost, report.cost_f32):
        assert seconds > 0 and peak_bytes >= 4 * (2 * 16 * 16 + X.size)
    assert "Measured on cpu" in str(report)


def test_a_function_with_no_line_of_its_own_is_turned_off():
    report = mpjax.audit(jnp.matmul, "f16")(1e6 * X, normal(1, 16, 16))
    assert [suggestion.policy for suggestion in report.suggestions] == [mpjax.Policy("f32"), mpjax.Policy("bf16")]


def test_only_the_adapters_are_differentiated():
    def loss(model, x):
        return (model(x) ** 2).mean()

    model, argnums = nnx.LoRALinear(16, 8, lora_rank=8, rngs=nnx.Rngs(0)), nnx.DiffState(0, nnx.LoRAParam)
    report = mpjax.audit(loss, argnums=argnums)(model, X)
    assert report.ok and [leaf.path for leaf in report.gradients] == ["lora/lora_a", "lora/lora_b"]
    assert len(mpjax.explain(loss, argnums=argnums)(model, X).products) == 3


def test_keras_layers_have_their_names_and_the_users_line():
    with mock.patch.dict(os.environ, KERAS_BACKEND="jax"):
        keras = pytest.importorskip("keras")
    model = keras.Sequential([keras.Input((16,)), *(keras.layers.Dense(8, name=name) for name in ("first", "last"))])

    def loss(params, x):
        return model.stateless_call(params, [], x)[0].sum()  # stateless

    reports = {
        "# stateless": mpjax.explain(loss)([v.value for v in model.trainable_variables], shaped(4, 16)),
        "# whole": mpjax.explain(model)(shaped(4, 16)),  # whole
    }
    for ending, report in reports.items():
        assert ["first" in p.layer for p in report.products] == [True, False]
        assert {p.source[:2] for p in report.products} == {(__file__, line_of(__file__, ending))}
