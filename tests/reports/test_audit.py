import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import mpjax
from tests.reports.models import Stateful, line_of, mlp_loss, normal, shaped, snapshot, weights

X = normal(0, 4, 16)


def gradient_error(fun, policy, scale, *args):
    """The oracle: `value_and_grad` as a user calls it, beside JAX's own gradient."""
    _, got = jax.jit(mpjax.value_and_grad(fun, policy))(*args, loss_scale=scale)
    true = jax.jit(jax.grad(fun))(*args)
    got, true = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(g)], dtype=np.float64) for g in (got, true))
    return np.linalg.norm(got - true) / np.linalg.norm(true)


def assert_mended(report, fun, *args):
    assert not report.ok and report.suggestions
    for suggestion in report.suggestions:
        scale = suggestion.loss_scale and mpjax.LossScale(suggestion.loss_scale)
        assert gradient_error(fun, suggestion.policy, scale, *args) <= report.tolerance
        assert repr(suggestion.policy) in str(report)


@pytest.mark.parametrize("policy", ["bf16", "f16"])
def test_a_sound_call_gets_the_errors_of_value_and_grad(policy):
    params = weights("a", "b")
    report = mpjax.audit(mlp_loss, policy)(params, X, loss_scale=mpjax.LossScale(1024))
    assert report.ok and report.fault is None and report.suggestion is None and not report.underflows
    assert report.gradient_error == pytest.approx(gradient_error(mlp_loss, policy, 1024, params, X), rel=0.3)
    true = jax.grad(mlp_loss)(params, X)
    assert {leaf.path: leaf.norm for leaf in report.gradients} == pytest.approx(
        {name: float(jnp.linalg.norm(leaf)) for name, leaf in true.items()}, rel=1e-4
    )
    first = report.layers[0]
    assert [spread.high for spread in (*first.operands, first.result)] == pytest.approx(
        [abs(X).max(), abs(params["a"]).max(), abs(X @ params["a"]).max()], rel=1e-5
    )
    assert json.loads(json.dumps(report.to_dict()))["gradients"][1]["path"] == "b"


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
def test_overflow_inside_a_scan(wrap):
    def loss(p, x):
        def cell(h, _):
            return jnp.abs(h @ p["cell"]), None  # grows

        h, _ = jax.lax.scan(wrap(cell), x @ p["first"], length=8)
        return mlp_loss({"last": p["last"]}, h / h.max())

    params = weights("last") | {"first": np.eye(16, dtype="f"), "cell": 10 * np.eye(16, dtype="f")}
    x = 1 + abs(X)
    report = mpjax.audit(loss, "f16")(params, x)
    fault = report.fault
    # The product of iteration 4 is 1e5 times x. It is rounded as it leaves that product, or as it enters the next.
    assert (fault.operation, fault.layer, fault.backward, fault.in_float32) == ("matmul", "cell", False, False)
    assert fault.iteration in (4, 5) and fault.source.line == line_of(__file__, "# grows")
    assert report.suggestion.policy.keep == ("cell",)
    assert_mended(report, loss, params, x)


def test_overflow_that_leaves_the_loss_finite():
    def loss(p, x):
        return (1e6 / (abs(x) @ p["wide"]) @ p["last"]).sum()

    params = weights("last") | {"wide": np.full((16, 16), 3e4, "f")}
    report = mpjax.audit(loss, "f16")(params, X)
    assert math.isfinite(report.output_error) and report.fault.layer == "wide"
    assert report.fault.magnitude == pytest.approx((abs(X) @ params["wide"]).max(), rel=1e-5)
    assert_mended(report, loss, params, X)


def test_overflow_in_a_while_loop_of_a_function_with_no_loss():
    def grow(w, x):
        return jax.lax.while_loop(lambda c: c[0] < 8, lambda c: (c[0] + 1, abs(c[1] @ w["w"])), (0, x))[1]

    args = {"w": 100 * np.eye(16, dtype="f")}, np.ones((4, 16), "f")
    report = mpjax.audit(grow, "f16")(*args)
    assert (report.fault.layer, report.fault.iteration, report.gradient_error) == ("w", 3, None)
    assert report.suggestion.loss_scale is None
    np.testing.assert_allclose(mpjax.autocast(grow, report.suggestion.policy)(*args), 1e16, rtol=1e-5)


def test_overflow_in_fused_attention():
    def loss(p, x):
        q, k = ((x @ p[name]).reshape(1, 8, 2, 8) for name in "qk")
        return (jax.nn.dot_product_attention(q, k, 1e6 * k) ** 2).mean()

    args = weights("q", "k"), normal(0, 8, 16)
    report = mpjax.audit(loss, "f16")(*args)
    assert report.fault.operation == "attention"
    assert_mended(report, loss, *args)


def test_overflow_under_a_custom_derivative():
    @jax.custom_vjp
    def product(x, w):
        return x @ w

    product.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, ct: (ct @ saved[1].T, saved[0].T @ ct))

    def loss(p, x):
        return mlp_loss({"last": p["last"]}, product(x * 1e6, p["custom"]) / 1e6)

    params = weights("custom", "last")
    report = mpjax.audit(loss, "f16")(params, X)
    assert report.fault.layer == "custom"
    assert_mended(report, loss, params, X)


@pytest.mark.parametrize("factor", [1e-6, 1e-12])
def test_underflowing_gradients_get_a_loss_scale(factor):
    def loss(p, x):
        return factor * mlp_loss(p, x)

    params = weights("a", "b")
    report = mpjax.audit(loss, "f16")(params, X)
    assert report.fault is None and [layer.layer for layer in report.underflows] == ["a", "b"]
    assert report.suggestion.policy == mpjax.Policy("f16")
    assert report.scale_window[0] <= report.suggestion.loss_scale <= report.scale_window[1]
    assert_mended(report, loss, params, X)


def test_a_faint_layer_that_no_scale_reaches_is_kept():
    def loss(p, x):
        return mlp_loss({"loud": p["loud"]}, x) + 1e-14 * mlp_loss({"faint": p["faint"]}, x)

    params = weights("loud", "faint")
    report = mpjax.audit(loss, "f16")(params, X, loss_scale=2**16)
    assert report.gradient_error < 0.01 and not report.ok and report.scale_window is None
    assert [layer.layer for layer in report.underflows] == ["faint"]
    policy, scale, *_ = report.suggestion
    assert policy.keep == ("faint",)
    got = mpjax.value_and_grad(loss, policy)(params, X, loss_scale=scale)[1]["faint"]
    true = jax.grad(loss)(params, X)["faint"]
    assert np.linalg.norm(1e14 * (got - true)) < 1e-3 * np.linalg.norm(1e14 * true)


def test_underflow_in_the_early_layers_of_a_stack_but_not_the_early_steps_of_a_recurrence():
    def layer(h, w):
        return 0.03 * (h @ w) + jax.lax.stop_gradient(h), None

    def stacked(p, x):
        return (jax.lax.scan(layer, x, p["w"])[0] ** 2).sum()

    def recurrent(p, x):
        return (jax.lax.scan(lambda h, _: layer(h, p["w"]), x, length=6)[0] ** 2).sum()

    params = {"w": normal(1, 6, 16, 16) / 4}
    report = mpjax.audit(stacked, "f16")(params, X)
    assert report.gradient_error < 0.01 and [layer.layer for layer in report.underflows] == ["w"]
    got = mpjax.value_and_grad(stacked, report.suggestion.policy)(params, X, loss_scale=report.suggestion.loss_scale)
    true = jax.grad(stacked)(params, X)["w"][0]
    assert jnp.linalg.norm(got[1]["w"][0] - true) < 0.02 * jnp.linalg.norm(true)
    assert mpjax.audit(recurrent, "f16")(weights("w"), X).ok


def test_underflowing_values_are_kept():
    def loss(p, x):
        return mlp_loss({"last": p["last"]}, (x @ p["tiny"]) * 1e9)

    params = weights("last", "tiny")
    params["tiny"] *= 1e-9
    report = mpjax.audit(loss, "f16")(params, X)
    assert [layer.layer for layer in report.underflows] == ["tiny"] and report.underflows[0].values_lost > 0.99
    assert_mended(report, loss, params, X)


def test_a_scale_that_is_too_large():
    params = weights("a", "b")
    report = mpjax.audit(mlp_loss, "f16")(params, X, loss_scale=2**30)
    assert (report.fault.layer, report.fault.backward) == ("b", True)
    assert report.suggestion.policy.keep == () and report.suggestion.loss_scale < 2**30
    assert_mended(report, mlp_loss, params, X)


def test_the_search_finds_the_one_layer_that_bf16_spoils():
    def loss(p, x):
        for name, w in p.items():
            x = jnp.tanh((x + 1000) @ w - 1000 * w.sum(0) if name == "layer.1" else x @ w)
        return (x**2).mean()

    params = weights("layer.0", "layer.1", "layer.10", "layer.2")
    report = mpjax.audit(loss)(params, X)
    assert report.fault is None and report.suggestion.policy.keep == (r"^layer\.1$",)
    assert_mended(report, loss, params, X)


def test_a_nan_that_rounding_causes_elsewhere():
    def loss(p, x):
        return jnp.sqrt(x @ p["w"] - 16.001).sum()

    args = {"w": np.full((16, 2), 1.001, "f")}, np.ones((4, 16), "f")
    report = mpjax.audit(loss)(*args)
    assert (report.fault.operation, report.fault.value, report.fault.in_float32) == ("sqrt", "NaN", False)
    assert_mended(report, loss, *args)


def test_products_without_names():
    def loss(w, x):
        return ((x @ w) ** 2).mean()  # unnamed

    args = normal(1, 16, 16) * 1e5, X
    report = mpjax.audit(loss, "f16")(*args)
    assert [suggestion.policy.compute for suggestion in report.suggestions] == [jnp.float16, jnp.bfloat16]
    assert report.gradients[0].path == "args[0]"
    assert report.suggestion.policy.keep == (f"test_audit.py:{line_of(__file__, '# unnamed')}",)
    assert_mended(report, loss, *args)


def test_a_nan_in_float32_is_not_blamed_on_a_harmless_inf_before_it():
    def loss(p, x):
        h = x @ p["a"]
        squashed = 1 / (1 + jnp.exp(-1e3 * h))
        return jnp.log(squashed @ p["b"]).mean()  # fails

    report = mpjax.audit(loss, "f16")(weights("a", "b"), X)
    fault = report.fault
    assert (fault.operation, fault.value, fault.backward, fault.in_float32) == ("log", "NaN", False, True)
    assert fault.source.line == line_of(__file__, "# fails")
    assert not report.ok and not report.suggestions and math.isnan(report.output_error)
    assert "float32 too" in str(report)


def test_a_gradient_that_is_nan_in_float32_inside_a_scan():
    def loss(p, xs):
        return jax.lax.scan(lambda total, x: (total + jnp.sqrt(((x @ p["a"]) ** 2).sum()), None), 0.0, xs)[0]

    fault = mpjax.audit(loss)(weights("a"), X * np.array([[1], [0], [1], [1]], "f")).fault
    assert (fault.operation, fault.backward, fault.iteration, fault.in_float32) == ("sqrt", True, 1, True)


@pytest.mark.parametrize(("value", "name"), [(np.nan, "NaN"), (np.inf, "inf")])
def test_a_bad_batch(value, name):
    fault = mpjax.audit(mlp_loss)(weights("a"), np.where(X > 1, value, X)).fault
    assert (fault.operation, fault.layer, fault.value, fault.in_float32) == ("argument", "args[1]", name, True)


def test_masks_of_minus_infinity_are_no_fault():
    report = mpjax.audit(lambda w, x, mask: x @ w + mask, "f16")(normal(1, 16, 16), X, np.where(X > 0, 0, -np.inf))
    assert report.ok and 0 < report.output_error < 1e-3


def test_nnx_state_is_left_alone_and_aux_is_compared():
    def loss(model, x):
        y = model(x)
        return (y**2).mean(), {"y": y, "label": "text", "count": jnp.array(3)}

    model = Stateful(nnx.Rngs(0))
    before = snapshot(model)
    report = mpjax.audit(loss)(model, normal(0, 32, 8))
    assert report.ok and snapshot(model) == before
    assert [leaf.path for leaf in report.outputs] == ["loss", "aux/y"]
    assert {leaf.path for leaf in report.gradients} == {
        f"{layer}/{leaf}"
        for layer, kind in (("hidden", "kernel"), ("head", "kernel"), ("norm", "scale"))
        for leaf in (kind, "bias")
    }
    assert "of a negligible norm" in str(report)  # the norm cancels the bias before it


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
def test_overflow_on_one_of_several_devices(kind):
    mesh = jax.make_mesh((4,), ("data",), (getattr(jax.sharding.AxisType, kind.replace("Manual", "Auto")),))
    loss = mlp_loss
    if kind == "Manual":
        specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P()}
        loss = jax.shard_map(lambda p, x: jax.lax.pmean(mlp_loss(p, x), "data"), mesh=mesh, **specs)
    with jax.set_mesh(mesh):
        x = jax.device_put(X * np.array([[1], [1], [1e6], [1]], "f"), jax.P("data"))
        report = mpjax.audit(loss, "f16")(weights("a", "b"), x)
    assert report.fault.layer == "a" and report.suggestion.policy.keep == ("a",)


def test_a_chunked_loss_that_underflows_is_mended():
    def loss(p, x, labels):
        return 1e-4 * optax.softmax_cross_entropy_with_integer_labels(x @ p["head"], labels).mean()

    args = {"head": normal(1, 16, 1024) / 4}, normal(0, 1024, 16), np.arange(1024)
    report = mpjax.audit(loss, "f16")(*args)
    assert report.underflows and gradient_error(loss, "f16", 1, *args) > 0.1
    assert gradient_error(loss, report.suggestion.policy, report.suggestion.loss_scale, *args) < 0.01
    assert "one pass" in mpjax.explain(loss, "f16")(*args).kernels[0].detail
    assert mpjax.audit(loss, mpjax.Policy("f16", fuse=False))(*args).underflows


def test_bad_input():
    with pytest.raises(TypeError, match=r"a is a ShapeDtypeStruct.*explain"):
        mpjax.audit(mlp_loss)({"a": shaped(16, 16)}, X)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(mpjax.audit(mlp_loss))(weights("a"), X)
    with pytest.raises(ValueError, match="loss_scale must be"):
        mpjax.audit(mlp_loss)(weights("a"), X, loss_scale=0)
    with pytest.raises(ValueError, match="tolerance must be"):
        mpjax.audit(mlp_loss, tolerance="5%")


def test_weights_stored_in_bfloat16_are_widened_as_in_the_step():
    def loss(params, ids):
        return jnp.sqrt(params["table"][ids] @ params["w"]).mean()

    params = {"table": jnp.full((4, 8), 1e5, jnp.bfloat16), "w": jnp.ones((8, 8), jnp.bfloat16)}
    policy, args = mpjax.Policy("f16", param="bf16"), (params, jnp.arange(4))
    assert [product.dtype for product in mpjax.explain(loss, policy)(*args).products] == ["f16"]
    assert mpjax.audit(loss, policy)(*args).fault.layer == "w"


def test_integer_results_are_compared():
    w = jnp.ones((8, 2)).at[:, 1].add(1e-4)
    report = mpjax.audit(lambda w, x: (x @ w).argmax(-1), mpjax.Policy(disable="router"))(
        w, jnp.ones((4, 8)).at[0].set(-1)
    )
    assert (report.ok, report.output_error) == (False, 0.75)


def test_a_function_that_is_cast_already_is_refused():
    with pytest.raises(ValueError, match="under autocast already"):
        mpjax.audit(mpjax.autocast(jnp.matmul))(jnp.ones((8, 8)), jnp.ones(8))
