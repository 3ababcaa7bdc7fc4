import equinox as eqx
import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.dynamic_scale import DynamicScale

import mpjax
from tests.trees.helpers import cpu, dtypes, mixed_tree, reloaded_bfloat16, sharding, train_state

FLOATS = ("float", "numpy", "numpy_scalar")
OTHER_ARRAYS = ("step", "bool", "complex", "key", "old_key")


def test_only_real_floats_change_dtype():
    tree = mixed_tree()
    out = mpjax.to(tree, "bf16")
    for name in tree:
        if name in FLOATS:
            assert out[name].dtype == jnp.bfloat16
            assert isinstance(out[name], jax.Array) == isinstance(tree[name], jax.Array)
            assert np.all(out[name] == 1.5)
        else:
            assert out[name] is tree[name]


@pytest.mark.parametrize("order", [1, -1])
def test_every_array_moves_in_one_transfer(order, monkeypatch):
    calls, device_put = [], jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda *args, **kw: calls.append(args) or device_put(*args, **kw))
    tree = mixed_tree()
    out = mpjax.to(tree, *("torch.float16", "CPU:2")[::order])
    assert len(calls) == 1
    assert all(out[name].devices() == {cpu(2)} for name in FLOATS + OTHER_ARRAYS)
    assert all(out[name].dtype == jnp.float16 for name in FLOATS)
    assert all(out[name].dtype == tree[name].dtype for name in OTHER_ARRAYS)
    assert (out["step"], out["string"], out["python_float"]) == (257, "relu", 0.1)


def test_a_bare_platform_is_its_first_device():
    out = mpjax.to([np.ones(2), jax.device_put(1.0, cpu(3))], device="cpu")
    assert [x.devices() for x in out] == [{cpu(0)}] * 2


def placed_leaves():
    with jax.default_device(cpu(5)):
        uncommitted = jnp.ones(4)
    explicit = jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Explicit,) * 2, devices=jax.devices("cpu")[:4])
    places = [cpu(1), cpu(2), sharding("x"), sharding("x", None), sharding(None, "x"), sharding()]
    places += [sharding("x").with_memory_kind("pinned_host"), jax.NamedSharding(explicit, jax.P("b", "a"))]
    return [jnp.ones(4), uncommitted, *(jax.device_put(np.ones((4, 4), np.float32), place) for place in places)]


@pytest.mark.parametrize("options", [{"dtype": "bf16"}, {"copy": True}])
def test_a_cast_or_a_copy_keeps_each_placement(options):
    leaves = placed_leaves()
    for before, after in zip(leaves, mpjax.to(leaves, **options)):
        assert after is not before
        assert after.dtype == (jnp.bfloat16 if "dtype" in options else jnp.float32)
        assert (after.sharding, after.committed) == (before.sharding, before.committed)


def test_a_cast_keeps_placement_under_a_mesh():
    leaves = [jax.device_put(jnp.ones(4), place) for place in (cpu(6), sharding("x"))]
    with jax.set_mesh(sharding().mesh):
        out = mpjax.to(leaves, "bf16")
        assert mpjax.to(leaves, jax.P("x"))[0].sharding == sharding("x")
        assert jax.jit(lambda: mpjax.to(np.ones(4), jax.P("x")))().sharding == sharding("x")
    assert [x.sharding for x in out] == [x.sharding for x in leaves]


def test_pinned_host_and_back():
    tree = {"a": jax.device_put(jnp.arange(4.0), sharding("x")), "b": np.ones(2, np.float32), "n": jnp.array(3)}
    host = mpjax.to(tree, "pinned_host", "f16")
    assert {x.sharding.memory_kind for x in host.values()} == {"pinned_host"}
    assert host["a"].sharding.spec == jax.P("x")
    assert mpjax.to(host, "pinned_host") is host
    back = mpjax.to(host, "cpu", "f32")
    mpjax.check_params(back, "f32", "cpu:0")
    np.testing.assert_array_equal(back["a"], np.arange(4.0, dtype=np.float32), strict=True)


def test_no_change_returns_the_tree_itself():
    tree = {"w": jax.device_put(jnp.ones(2), cpu(0)), "n": jax.device_put(1, cpu(0))}
    for targets in [(), ("f32",), ("cpu",), (cpu(0), jnp.float32), (tree["w"],)]:
        assert mpjax.to(tree, *targets) is tree


@pytest.mark.parametrize("target", [None, "cpu", "f32", sharding()])
def test_a_copy_outlives_the_original(target):
    tree = {"w": jnp.ones(2), "key": jax.random.key(1), "numpy": np.ones(64, np.float32)}
    out = mpjax.to(tree, target, copy=True)
    assert tree["w"].unsafe_buffer_pointer() not in [
        s.data.unsafe_buffer_pointer() for s in out["w"].addressable_shards
    ]
    tree["w"].delete()
    tree["key"].delete()
    tree["numpy"][:] = 0
    assert out["w"].sum() == 2
    assert out["numpy"].sum() == 64
    assert jax.random.key_data(out["key"])[-1] == 1


@pytest.mark.parametrize("options", [{"dtype": "f16"}, {"device": "cpu:1"}, {"copy": True}])
@pytest.mark.parametrize("make", [jnp.ones, np.ones])
def test_tied_leaves_stay_tied(options, make):
    w = make(2)
    out = mpjax.to({"embed": w, "head": w}, **options)
    assert out["embed"] is out["head"] is not w


class Tied(nnx.Module):
    def __init__(self):
        self.a, self.b = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.Linear(2, 2, rngs=nnx.Rngs(1))
        self.b.kernel = self.a.kernel
        self.again = self.a
        self.drop = nnx.Dropout(0.5, rngs=nnx.Rngs(2))


def test_nnx_variables_and_modules_stay_shared():
    model = Tied()
    out = mpjax.to(model, "bf16")
    assert out.a.kernel is out.b.kernel
    assert out.again is out.a
    assert out.a(jnp.ones(2, jnp.bfloat16)).dtype == jnp.bfloat16
    assert model.a.kernel.dtype == jnp.float32
    assert jax.tree.structure(nnx.state(out)) == jax.tree.structure(nnx.state(model))
    with pytest.raises(ValueError, match="a/kernel and b/kernel are one shared variable"):
        mpjax.to(model, "bf16", where="b/kernel")


def test_equinox_modules_and_abstract_leaves():
    model = mpjax.to(eqx.nn.MLP(2, 2, 4, 1, key=jax.random.key(0)), "f16")
    assert model(jnp.ones(2, jnp.float16)).dtype == jnp.float16
    out = mpjax.to(
        [jax.ShapeDtypeStruct((4,), jnp.float32), jax.ShapeDtypeStruct((4,), jnp.int32)], "bf16", sharding("x")
    )
    assert out == [jax.ShapeDtypeStruct((4,), dtype, sharding=sharding("x")) for dtype in (jnp.bfloat16, jnp.int32)]


@pytest.mark.parametrize("where", ["^(?!.*norm)", "kernel", lambda path, leaf: leaf.ndim == 2])
def test_a_filter_on_parameters_spares_the_optimizer(where):
    out = mpjax.to(train_state(), "bf16", where=where)
    assert (dtypes(out.params["dense"]), dtypes(out.params["norm"])) == ({"bfloat16"}, {"float32"})
    assert dtypes(out.opt_state) == {"float32"}


def test_optimizer_state_and_loss_scale_move_but_do_not_narrow():
    state = train_state()
    out = mpjax.to(state, "f16", cpu(1))
    assert (dtypes(out.params), dtypes(out.opt_state)) == ({"float16"}, {"float32"})
    mpjax.check_params(out, "f16", cpu(1))
    scale = DynamicScale(scale=jnp.float32(65536))
    _, opt_state, scale = mpjax.to((state.params, state.opt_state, scale), "f16")
    assert (dtypes(opt_state), scale.scale) == ({"float32"}, 65536)
    assert dtypes(mpjax.to(flax.serialization.to_state_dict(state), "f16")["opt_state"]) == {"float32"}
    optimizer = nnx.Optimizer(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), optax.adam(0.1), wrt=nnx.Param)
    assert dtypes(mpjax.to(optimizer, "bf16")) == {"float32"}


def test_our_own_states_keep_their_scale():
    state = mpjax.initialize(train_state(), "f16")
    optimizer = mpjax.nnx.Optimizer(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), optax.adam(0.1), wrt=nnx.Param, policy="f16")
    for cast in (lambda tree: mpjax.to(tree, "f16"), mpjax.to_reduced_precision, mpjax.Policy("f16").cast_to_compute):
        out = cast(state)
        assert type(out) is type(state)
        assert dtypes(out.params) in ({"float16"}, {"bfloat16"})
        assert dtypes((out.opt_state, out.mpjax, cast(optimizer), cast(mpjax.LossScale()))) == {"float32"}
    out = mpjax.to(state, "f16", where="^(?!.*no such layer)")
    assert dtypes((out.opt_state, out.mpjax)) == {"float32"}
    assert dtypes(mpjax.to(state, "bf16", where="mpjax").mpjax) == {"bfloat16"}


def test_optimizer_state_narrows_when_asked():
    state = train_state()
    for where in ("opt_state", "mu|nu", "params|opt_state"):
        assert dtypes(mpjax.to(state, "bf16", where=where).opt_state) == {"bfloat16"}
    narrow = mpjax.to(state.opt_state, "bf16")
    assert dtypes(narrow) == {"bfloat16"}
    assert dtypes(mpjax.to(state.replace(opt_state=narrow), "f32").opt_state) == {"float32"}


def test_like():
    tree = {"a": np.ones(4), "b": jnp.ones(4), "n": jnp.arange(4)}
    model = jax.device_put(jnp.ones(8, jnp.float16), sharding("x"))
    mpjax.check_params(mpjax.to(tree, like=model), "f16", sharding("x"))
    like = {"a": model, "b": jax.ShapeDtypeStruct((4,), jnp.bfloat16), "n": sharding()}
    out = mpjax.to(tree, like=flax.core.freeze(like))
    assert [x.dtype for x in out.values()] == [jnp.float16, jnp.bfloat16, jnp.int32]
    assert [x.sharding for x in out.values()] == [sharding("x"), tree["b"].sharding, sharding()]
    with pytest.raises(mpjax.CheckError, match=r"(?s)b: only in the tree.*c: only in like"):
        mpjax.to(tree, like={"a": model, "c": model, "n": model})


def test_under_transforms():
    def f(x):
        return mpjax.to({"x": x, "n": 257}, "bf16")["x"]

    x = jnp.full((4, 2), 1 + 2**-10)
    for g in (jax.jit(f), jax.vmap(f)):
        np.testing.assert_array_equal(g(x), np.ones((4, 2), jnp.bfloat16), strict=True)
    np.testing.assert_array_equal(jax.grad(lambda x: f(x).sum())(x), np.ones((4, 2), np.float32), strict=True)
    assert jax.jit(lambda: mpjax.to(x, "f16"))().dtype == jnp.float16
    assert jax.jit(lambda x: mpjax.to(x, sharding("x")))(x).sharding == sharding("x")
    assert jax.jit(lambda x: mpjax.to(x, "cpu:2"))(x).devices() == {cpu(2)}
    assert jax.jit(lambda x: mpjax.to(x, "pinned_host"))(x).sharding.memory_kind == "pinned_host"
    assert jax.jit(lambda x: mpjax.to(x, like=jnp.ones(1, jnp.float16), copy=True))(x).dtype == jnp.float16


@pytest.mark.parametrize(
    ("targets", "options", "message"),
    [
        (("f16", "bf16"), {}, "two dtype targets"),
        (("f16",), {"dtype": "bf16"}, "two dtype targets"),
        (("cpu", "cpu:1"), {}, "two device targets"),
        (("int32",), {}, "real floating dtype"),
        (("f64",), {}, "jax_enable_x64"),
        (("bf61",), {}, "neither a dtype"),
        (("tpu",), {}, "no tpu device"),
        (("cpu:99",), {}, "the last one is cpu:7"),
        (("f16",), {"where": "nothing"}, "matches no array.*'w'"),
        (("f16",), {"where": "("}, "neither a regex"),
        (("f16",), {"like": np.ones(1, np.float32)}, "Pass it alone"),
        ((), {"like": np.ones(1, np.int32)}, "floating array"),
        ((sharding("x"),), {}, r"(?s)step: shape \(\).*w: shape \(6,\)"),
    ],
)
def test_bad_targets(targets, options, message):
    with pytest.raises(ValueError, match=message):
        mpjax.to({"w": jnp.ones(6), "step": jnp.array(0)}, *targets, **options)


def test_data_that_would_be_lost_is_refused():
    with pytest.raises(mpjax.CheckError, match=f"ids: int64 value {2**40}"):
        mpjax.to({"ids": np.array([1, 2**40])}, "cpu")
    with pytest.raises(mpjax.CheckError, match=r"x: float64 value 1e\+300"):
        mpjax.to({"x": np.array([np.inf, 1e300])}, "cpu")
    with pytest.raises(mpjax.CheckError, match="a/w: raw 2-byte void"):
        mpjax.to({"a": {"w": reloaded_bfloat16()}}, "f32")
    with pytest.raises(mpjax.CheckError, match="fits int32"):
        mpjax.to(np.array([2**40], ">i8"), "cpu")
    for dtype in ("<i8", ">i8"):
        assert mpjax.to(np.array([2**31 - 1], dtype), "cpu")[0] == 2**31 - 1
    with jax.enable_x64(True):
        ids, x = mpjax.to([np.array([2**40]), jnp.ones(1, jnp.float32)], "cpu", "f64")
        assert (ids[0], x.dtype) == (2**40, jnp.float64)


def test_a_model_that_is_no_pytree_is_refused():
    class Opaque(nnx.Module, pytree=False):
        pass

    for tree in (object(), [Opaque()], [jax.new_ref(jnp.ones(1))]):
        with pytest.raises(TypeError, match="cannot look inside"):
            mpjax.to(tree, "bf16")


def test_a_tree_too_large_for_one_program(monkeypatch):
    monkeypatch.setattr("mpjax._base.cast._LEAVES_PER_PROGRAM", 8)
    data = [np.full(size, i, np.float32) for i, size in enumerate(np.random.default_rng(0).integers(1, 5, 30))]
    leaves = jax.device_put(data)
    for x, out in zip(data, mpjax.to(leaves, "f16"), strict=True):
        np.testing.assert_array_equal(out, x.astype(np.float16), strict=True)
    assert mpjax.all_finite(leaves)
    for i, x in enumerate(data):
        assert not mpjax.all_finite([*leaves[:i], jnp.asarray(x + np.inf), *leaves[i + 1 :]])


@pytest.mark.parametrize("seed", range(4))
def test_random_trees_agree_with_numpy(seed):
    rng = np.random.default_rng(seed)
    kinds, places = [jnp.float32, jnp.float16, jnp.bfloat16, jnp.int32], [None, cpu(0), cpu(1), sharding("x")]
    data = [(100 * rng.normal(size=(4, rng.integers(3)))).astype(kinds[rng.integers(4)]) for _ in range(12)]
    leaves = [x if (place := places[rng.integers(4)]) is None else jax.device_put(x, place) for x in data]
    dtype, device = kinds[rng.integers(3)], places[seed]
    for x, leaf, out in zip(data, leaves, mpjax.to(leaves, dtype, device)):
        np.testing.assert_array_equal(out, x if x.dtype == np.int32 else x.astype(dtype), strict=True)
        if device is None and isinstance(leaf, jax.Array):
            assert out.sharding.is_equivalent_to(leaf.sharding, 2)
        elif device is not None:
            mpjax.check_params(out, dtype, device)
