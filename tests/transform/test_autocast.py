import functools
import gc
import types
import warnings
import weakref

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.experimental.ode import odeint

import mpjax
from tests.transform.helpers import HALVES, TOLERANCE, assert_matches_float32, error, normal, products, tuned

W, X = normal(0, 16, 16, scale=0.3), normal(1, 8, 16)


def net(w, x):
    return jnp.tanh(jnp.tanh(x @ w) @ w)


def loss(w, x):
    return (net(w, x) ** 2).mean()


@pytest.mark.parametrize("policy", HALVES)
def test_operands_are_rounded_and_sums_are_not(policy):
    half = mpjax.Policy(policy).half
    expected = np.asarray(X.astype(half), np.float64) @ np.asarray(W.astype(half), np.float64)
    np.testing.assert_allclose(mpjax.autocast(jnp.dot, policy)(X, W), expected, atol=1e-5)


WRAPPERS = {
    "jit": lambda f: jax.jit(f),
    "grad": lambda f: jax.grad(f),
    "jvp": lambda f: lambda w, x: jax.jvp(f, (w, x), (w, x)),
    "hessian": lambda f: jax.hessian(f, 1),
    "grad of grad": lambda f: jax.grad(lambda w, x: (jax.grad(f, 1)(w, x) ** 2).sum()),
    "vmap": lambda f: jax.vmap(f, (None, 0)),
    "vmap of grad": lambda f: jax.vmap(jax.grad(f), (None, 0)),
    "grad of vmap": lambda f: jax.grad(lambda w, x: jax.vmap(f, (0, None))(jnp.stack([w, w.T]), x).sum()),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "scan": lambda f: jax.grad(lambda w, x: lax.map(functools.partial(f, w), x).sum()),
    "shard_map": lambda f: jax.grad(
        jax.shard_map(
            lambda w, x: lax.pmean(f(w, x), "d"),
            mesh=jax.sharding.Mesh(jax.devices("cpu")[:4], "d"),
            in_specs=(jax.P(), jax.P("d")),
            out_specs=jax.P(),
        )
    ),
}


@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize("outside", [True, False])
def test_composes_in_either_order(name, outside):
    wrap, x = WRAPPERS[name], normal(1, 4, 5, 16)
    fun = mpjax.autocast(wrap(loss)) if outside else wrap(mpjax.autocast(loss))
    assert 0 < error(fun(W, x), wrap(loss)(W, x)) < TOLERANCE["bf16"]
    assert set(products(fun, W, x)) == {"bf16"}


def test_eval_shape_and_export():
    fun = jax.jit(jax.grad(mpjax.autocast(loss)))
    assert jax.eval_shape(fun, W, X) == jax.eval_shape(jax.grad(loss), W, X)
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 16"), jnp.float32)
    exported = jax.export.export(fun, platforms=["cpu", "cuda"])(W, rows)
    assert error(exported.call(W, X), fun(W, X)) < 1e-6


def test_without_jit():
    with jax.disable_jit():
        assert error(mpjax.value_and_grad(loss)(W, X), jax.value_and_grad(loss)(W, X)) < TOLERANCE["bf16"]


@pytest.mark.parametrize("policy", HALVES)
@pytest.mark.parametrize("options", [{}, {"strides": 2, "feature_group_count": 2}, {"kernel_dilation": 2}])
def test_convolutions(policy, options):
    model = nn.Sequential(
        [nn.Conv(8, (3, 3), **options), jnp.tanh, nn.ConvTranspose(4, (3, 3), (2, 2), transpose_kernel=True)]
    )
    x = normal(0, 2, 8, 8, 4)

    def loss(params, x):
        return jax.vmap(lambda x: (model.apply(params, x) ** 2).mean())(x).sum()

    params = model.init(jax.random.key(0), x)
    assert_matches_float32(loss, params, x, policy=policy, argnums=(0, 1))
    assert set(products(tuned(loss, policy), params, x)) == {policy}


def test_ragged_dots():
    def loss(w, x):
        sizes = jnp.array([3, 0, 5])
        return (lax.ragged_dot(jnp.tanh(lax.ragged_dot(x, w, sizes)), w, sizes) ** 2).mean()

    args = normal(0, 3, 16, 16, scale=0.3), X
    assert_matches_float32(loss, *args, argnums=(0, 1))
    assert set(products(tuned(loss), *args)) == {"bf16"}


@pytest.mark.parametrize(
    ("left", "right", "runs_in"), [("f16", "f16", "f16"), ("f32", "bf16", "bf16"), ("i32", "i32", "i32")]
)
def test_the_programs_own_types_stand(left, right, runs_in):
    named = {"f16": jnp.float16, "bf16": jnp.bfloat16, "f32": jnp.float32, "i32": jnp.int32}
    args = X.astype(named[left]), W.astype(named[right])
    assert products(mpjax.autocast(jnp.dot), *args) == [runs_in]
    assert error(mpjax.autocast(jnp.dot)(*args), jnp.dot(*args)) < TOLERANCE["bf16"]


def test_float64_is_left_alone():
    with jax.enable_x64():
        assert products(mpjax.autocast(net), W.astype(float), X.astype(float)) == ["f64", "f64"]
        assert_matches_float32(loss, W, X)


def test_other_arguments_and_results_pass_through():
    marker = object()

    def fun(w, x, *, mode, repeats, extra):
        for _ in range(repeats if mode == "train" else 0):
            x = x @ w
        return {"x": x[: np.int64(2)], "mode": mode, "count": 3, "extra": extra, "none": None}

    found = mpjax.autocast(fun)(W, np.asarray(X), mode="train", repeats=2, extra=marker)
    assert (found["mode"], found["extra"], found["none"], type(found["count"])) == ("train", marker, None, int)
    assert error(found["x"], (X @ W @ W)[:2]) < TOLERANCE["bf16"]


def test_closed_over_values_are_current_and_differentiable():
    factor = [1.0]
    fun = mpjax.autocast(lambda x: x @ W * factor[0])
    first, factor[0] = fun(X), 2.0
    np.testing.assert_array_equal(fun(X), 2 * first)
    assert error(jax.grad(lambda w: mpjax.autocast(lambda: loss(w, X))())(W), jax.grad(loss)(W, X)) < TOLERANCE["bf16"]


def test_decorator_forms_and_output_type():
    for decorator in (mpjax.autocast(policy="F16"), mpjax.autocast("f16"), mpjax.autocast(mpjax.Policy("f16"))):
        assert products(decorator(net), W, X) == ["f16", "f16"]
    assert mpjax.autocast(net, "p=f32,c=bf16,o=bf16")(W, X).dtype == jnp.bfloat16
    assert mpjax.autocast(net).__name__ == "net"
    with pytest.raises(TypeError, match="expected a function, but got dict"):
        mpjax.autocast({})
    with pytest.raises(TypeError, match="got the class Dense"):
        mpjax.full_precision(nn.Dense)


@pytest.mark.parametrize(
    ("inner", "expected"),
    [
        (mpjax.full_precision, "f32"),
        (lambda f: mpjax.autocast(f, "f32"), "f32"),
        (lambda f: mpjax.autocast(f, "f16"), "f16"),
    ],
)
def test_the_innermost_choice_wins(inner, expected):
    fun = mpjax.autocast(lambda w, x: inner(jax.jit(net))(w, x) @ w)
    assert sorted(products(fun, W, X)) == sorted([expected, expected, "bf16"])


def test_full_precision_changes_nothing_by_itself():
    np.testing.assert_array_equal(mpjax.full_precision(net)(W, X), net(W, X))


class Two(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(16, name="router")(nn.Dense(16, name="body")(x))


def test_keep_by_scope_and_by_path():
    keep = functools.partial(mpjax.Policy, "bf16", "f32", None)
    params = Two().init(jax.random.key(0), X)
    for pattern in ("Two/router", "params/router/kernel"):
        assert products(mpjax.autocast(Two().apply, keep(pattern)), params, X) == ["bf16", "f32"]
    model = nnx.Sequential(nnx.Linear(16, 16, rngs=nnx.Rngs(0)), nnx.Linear(16, 16, rngs=nnx.Rngs(1)))
    assert products(lambda x: mpjax.autocast(model, keep("^layers/0"))(x), X) == ["f32", "bf16"]
    mlp = eqx.nn.MLP(16, 16, 16, 1, key=jax.random.key(0))
    assert products(lambda x: mpjax.autocast(mlp, keep("layers/1/weight"))(x), X[0]) == ["bf16", "f32"]

    def scanned(p, x):
        return lax.scan(lambda x, layer: (x @ layer["up"].T @ layer["down"], None), x, p)[0]

    stack = {"up": W[None], "down": W[None]}
    assert products(mpjax.autocast(scanned, keep("down")), stack, X) == ["bf16", "f32"]


def test_a_keep_pattern_that_matches_nothing():
    params = Two().init(jax.random.key(0), X)
    with pytest.raises(ValueError, match=r"keep='Router' matches no matmul.*router/kernel"):
        mpjax.autocast(Two().apply, mpjax.Policy(keep="Router"))(params, X)


def test_warns_when_nothing_is_lowered():
    big = jax.ShapeDtypeStruct((512, 512), jnp.float32)
    with jax.default_matmul_precision("highest"), pytest.warns(UserWarning, match="default_matmul_precision"):
        jax.eval_shape(mpjax.autocast(net), big, big)
    with warnings.catch_warnings(action="error"):
        jax.eval_shape(mpjax.autocast(net), big, big)


def test_float16_refuses_reverse_mode_without_a_scale():
    with pytest.raises(ValueError, match=r"needs a loss scale.*scaled=True"):
        jax.grad(jax.jit(mpjax.autocast(loss, "f16")))(W, X)
    with pytest.raises(ValueError, match=r"whole train step.*mpjax.train_step"):
        mpjax.autocast(jax.jit(jax.grad(loss)), "f16")(W, X)
    assert error(jax.grad(mpjax.autocast(loss, "f16", scaled=True))(W, X), jax.grad(loss)(W, X)) < TOLERANCE["f16"]
    assert error(jax.jacfwd(mpjax.autocast(loss, "f16"))(W, X), jax.grad(loss)(W, X)) < TOLERANCE["f16"]


def test_a_whole_step_leaves_the_optimizers_matmuls_alone():
    tx = optax.contrib.muon(1e-2)

    def step(w, state, x):
        updates, state = tx.update(jax.grad(loss)(w, x), state, w)
        return updates, state

    args = W, tx.init(W), X
    found = products(mpjax.autocast(jax.jit(step)), *args)
    assert found.count("bf16") == 5
    assert found.count("f32") == len(products(step, *args)) - 5 > 0
    assert error(mpjax.autocast(step)(*args)[1][0], step(*args)[1][0]) < TOLERANCE["bf16"]


def test_custom_jvp_rules_are_kept_and_rounded():
    doubled = jax.custom_jvp(lambda w, x, n: x @ w * n)
    doubled.defjvp(lambda p, t: (doubled(*p), 2 * (t[1] @ p[0] + p[1] @ t[0])))

    def loss(w, x):
        return (doubled(w, x, jnp.int32(1)) ** 2).mean()

    assert_matches_float32(loss, W, X)
    assert set(products(tuned(loss), W, X)) == {"bf16"}
    assert error(jax.hessian(mpjax.autocast(loss), 1)(W, X), jax.hessian(loss, 1)(W, X)) < TOLERANCE["bf16"]


@pytest.mark.parametrize(
    "callback",
    [
        functools.partial(jax.debug.callback, ordered=True),
        lambda f, x: jax.experimental.io_callback(f, None, x, ordered=True),
    ],
)
def test_effects_run_once_and_in_order(callback):
    seen = []

    def loss(w, x):
        @jax.jit
        def layer(x, i):
            callback(lambda i: seen.append(int(i)), i)
            return jnp.tanh(x @ w)

        return functools.reduce(layer, range(3), x).sum()

    jax.block_until_ready(tuned(loss)(W, X))
    jax.effects_barrier()
    assert seen == [0, 1, 2]


def test_mutable_references():
    def fun(ref, w):
        ref[...] = lax.scan(lambda x, _: (x @ w + ref[...], None), ref[...], length=2)[0]

    found, expected = jax.new_ref(X), jax.new_ref(X)
    mpjax.autocast(fun)(found, W)
    fun(expected, W)
    assert 0 < error(found[...], expected[...]) < TOLERANCE["bf16"]


def test_scopes_and_lines_reach_the_compiled_program():
    params = Two().init(jax.random.key(0), X)
    text = jax.jit(mpjax.autocast(Two().apply)).lower(params, X).as_text(debug_info=True)
    assert "Two/router/" in text
    assert "Two.__call__" in text


def test_explicit_shardings_are_kept():
    with jax.set_mesh(jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:4])):
        w, x = jax.device_put(W, jax.P()), jax.device_put(X, jax.P("d"))
        assert jax.jit(mpjax.autocast(net))(w, x).sharding.spec[0] == "d"
        assert_matches_float32(loss, w, x)


def test_a_program_used_many_times_is_transformed_once():
    fun = jax.jit(net)
    for _ in range(14):  # sixteen thousand calls, were they inlined
        fun = jax.jit(lambda w, x, inner=fun: inner(w, inner(w, x)))
    assert len(products(mpjax.autocast(fun), W, X)) < 20


def test_an_eager_call_of_a_jitted_function_compiles_once():
    compiled = []

    def listener(event, *_, **__):
        compiled.append(event.endswith("backend_compile_duration"))

    fun = mpjax.autocast(jax.jit(lambda w, x: lax.scan(lambda x, _: (net(w, x), None), x, length=2)[0]))
    fun(W, X)
    jax.monitoring.register_event_duration_secs_listener(listener)
    fun(W, X)
    jax.monitoring.unregister_event_duration_listener(listener)
    assert not any(compiled)


class Stateful(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear, self.norm = nnx.Linear(16, 16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        y = self.dropout(self.norm(self.linear(x)))
        self.peak = nnx.Intermediate(y.max())
        return (y**2).mean()


NNX_CALLS = {
    "argument": lambda model: mpjax.autocast(lambda m, x: m(x))(model, X),
    "module": lambda model: mpjax.autocast(model)(X),
    "method": lambda model: mpjax.autocast(model.__call__)(X),
    "partial": lambda model: mpjax.autocast(functools.partial(Stateful.__call__, model))(X),
    "nnx.jit": lambda model: nnx.jit(mpjax.autocast(lambda m, x: m(x)))(model, X),
    "nnx.grad": lambda model: nnx.value_and_grad(mpjax.autocast(lambda m, x: m(x)))(model, X)[0],
    "gradient": lambda model: mpjax.value_and_grad(lambda m, x: m(x))(model, X)[0],
}


@pytest.mark.parametrize("name", NNX_CALLS)
def test_nnx_updates_reach_the_caller(name):
    model, plain = Stateful(), Stateful()
    for _ in range(2):
        assert error(NNX_CALLS[name](model), plain(X)) < TOLERANCE["bf16"]
    for kind in (nnx.BatchStat, nnx.Intermediate):
        assert (
            error(jax.tree.leaves(nnx.state(model, kind)), jax.tree.leaves(nnx.state(plain, kind))) < TOLERANCE["bf16"]
        )
    assert model.dropout.rngs.count[...] == 2


def test_nnx_attributes_and_new_variables_reach_the_caller():
    def decode(model, x):
        model.init_cache((1, 4, 16))
        model.calls += 1
        return model(x)

    model, plain = (nnx.MultiHeadAttention(2, 16, decode=True, rngs=nnx.Rngs(0)) for _ in range(2))
    model.calls = plain.calls = 0
    kernel = model.query.kernel
    assert error(mpjax.autocast(decode)(model, X[None, :1]), decode(plain, X[None, :1])) < TOLERANCE["bf16"]
    assert (model.calls, model.cache_index[...]) == (1, 1)
    assert model.query.kernel is kernel


def test_a_result_that_hides_arrays_is_refused():
    with pytest.raises(TypeError, match="SimpleNamespace that holds arrays but is not a pytree"):
        mpjax.autocast(lambda x: types.SimpleNamespace(y=x @ W))(X)


def test_closed_over_weights_are_not_kept_alive():
    layer, w = jax.jit(net), W + 1
    reference = weakref.ref(w)
    mpjax.autocast(lambda x, w=w: layer(w, layer(w, x)))(X)
    del w
    gc.collect()
    assert reference() is None


def test_a_custom_vjp_with_unused_results():
    fun = jax.custom_vjp(lambda w: (X @ w, w, jnp.int32(1)))
    fun.defvjp(lambda w: (fun(w), None), lambda _, cts: (X.T @ cts[0] + cts[1],))
    assert_matches_float32(lambda w: (fun(w)[0] ** 2).sum(), W)


def test_a_rule_that_indexes_a_constant():
    def loss(w):
        return (odeint(lambda y, _, w: jnp.tanh(y @ w), X, jnp.array([0.0, 1.0]), w, rtol=1e-4, atol=1e-4) ** 2).mean()

    assert_matches_float32(loss, W)
