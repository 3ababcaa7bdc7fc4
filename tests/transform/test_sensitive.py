"""Products that are not layers stay in float32, and mean it; layers that look like them are rounded."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mpjax
from tests.transform.helpers import error, normal, products, tuned
from tests.transform.sensitive import LAYERS, RUINED, a_filter_bank


def rules(program, rows):
    fun, *args = program(rows)
    return {product.rule for product in mpjax.explain(fun, argnums=())(*args).products}


@pytest.mark.parametrize("name", RUINED)
def test_a_rule_saves_what_rounding_ruins(name):
    rule, program = RUINED[name]
    assert rules(program, 2) - {"tiny"} == rules(program, 32) - {"tiny"} == {rule}
    fun, *args = program(32)
    policies = "bf16", mpjax.Policy("f16" if program is a_filter_bank[1] else "bf16", disable=rule)
    exact, kept, rounded = jax.jit(lambda *a: [fun(*a), *(mpjax.autocast(fun, p)(*a) for p in policies)])(*args)
    assert error(kept, exact) < 2e-3
    assert not error(rounded, exact) < 0.01


@pytest.mark.parametrize("name", LAYERS)
def test_layers_are_rounded(name):
    assert rules(LAYERS[name], 1) == rules(LAYERS[name], 64) == {"rounded"}


def test_the_layers_around_a_sensitive_product_are_rounded():
    def loss(p, x):
        z = x @ p["encoder"]
        codes = p["codes"][
            jnp.argmin((z**2).sum(-1, keepdims=True) - 2 * z @ p["codes"].T + (p["codes"] ** 2).sum(-1), 1)
        ]
        gates, chosen = lax.top_k(codes @ p["router"], 1)
        return (gates * jnp.einsum("nd,nde->ne", codes, p["experts"][chosen[:, 0]])).sum()

    shapes = {"encoder": (8, 8), "codes": (32, 8), "router": (8, 16), "experts": (16, 8, 8)}
    report = mpjax.explain(loss)({name: jnp.ones(shape) for name, shape in shapes.items()}, jnp.ones((4, 8)))
    assert [p.rule for p in report.products] == ["rounded", "cancellation", "router", "rounded"]


def test_the_gradient_of_structural_similarity():
    fun, *args = RUINED["structural_similarity"][1](1)
    assert error(tuned(lambda *a: fun(*a).mean())(*args)[1], jax.jit(jax.grad(lambda *a: fun(*a).mean()))(*args)) < 1e-3


def with_own_rule(x, w):
    dot = jax.custom_vjp(lambda x, w: x @ w)
    dot.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: (g @ saved[1].T, saved[0].T @ g))
    with jax.named_scope("head"):
        return dot(x, w)


@pytest.mark.parametrize(
    ("fun", "keep"),
    [
        (jax.named_scope("head")(lambda x, w: x @ w), "head"),
        (with_own_rule, "head"),
        (mpjax.full_precision(lambda x, w: lax.conv(x[None, None], w[None, None], (1, 1), "SAME")), ()),
        (lambda x, w: lax.scan(lambda h, u: (h @ w + u, None), x[0], jnp.tile(x, (2, 1)))[0], ()),
        (lambda x, w: jnp.arccos(x @ w), ()),
        (lambda x, w: x[:, :3] @ w[:3], ()),
    ],
)
def test_a_product_kept_for_accuracy_asks_for_all_of_float32(fun, keep):
    grad = mpjax.value_and_grad(lambda x, w: (fun(x, w) ** 2).sum(), mpjax.Policy(keep=keep), argnums=(0, 1))
    text = jax.jit(grad).lower(normal(0, 8, 8), normal(1, 8, 8)).as_text()
    lines = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert len(lines) >= 3
    assert all(line.count("HIGHEST") == 2 for line in lines)


def test_under_float16_a_bfloat16_base_runs_in_float16():
    def loss(adapter, base, x):
        hidden = x.astype(base.dtype) @ base
        assert hidden.dtype == jnp.bfloat16
        return jnp.square((jnp.tanh(hidden + x @ adapter).astype(base.dtype) @ base).astype(jnp.float32)).mean()

    args = normal(0, 32, 32, scale=0.1), normal(1, 32, 32, scale=0.2).astype(jnp.bfloat16), normal(2, 8, 32)
    assert set(products(tuned(loss, "f16"), *args)) == {"f16"}
    exact = jax.value_and_grad(lambda a, b, x: jnp.square(jnp.tanh(x @ b + x @ a) @ b).mean())(*args)
    assert error(tuned(loss, "f16")(*args), exact) < 0.01


@pytest.mark.parametrize(
    ("shape", "why"), [((64, 64), "too small"), ((4100, 4100), "multiple of 16"), ((2, 4096, 4096), "batch axes")]
)
def test_fp8_says_why_it_takes_nothing(shape, why):
    x = jax.ShapeDtypeStruct(shape, np.float32)
    with pytest.warns(UserWarning, match=f"none of this function's products in FP8.*{why}"):
        jax.eval_shape(mpjax.autocast(jnp.matmul, "fp8"), x, x)
    report = mpjax.explain(jnp.matmul, "fp8")(x, x)
    assert why in report.products[0].why_not_fp8
    assert why in " ".join(report.text().split())
