import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mpjax
from tests.trees.helpers import cpu, mixed_tree, sharding


@pytest.mark.parametrize("check", [mpjax.all_finite, jax.jit(mpjax.all_finite)], ids=["eager", "jit"])
def test_one_bad_element_anywhere_is_found(check):
    rng = np.random.default_rng(0)
    dtypes = [jnp.float32, jnp.bfloat16, jnp.float16, jnp.complex64]
    data = [np.full(shape, 6e4, dtype) for shape in [(), (3,), (2, 5), (200, 100)] for dtype in dtypes]
    data += [np.ones(2, np.float32)] * 300
    leaves = jax.device_put(data)
    result = check([*leaves, jnp.ones((0, 3))])
    assert (bool(result), result.dtype, result.shape) == (True, jnp.bool_, ())
    for i in [*range(17), len(data) - 1]:
        bad = data[i].copy()
        bad.flat[rng.integers(bad.size)] = rng.choice([np.nan, np.inf, -np.inf])
        assert not check([*leaves[:i], jnp.asarray(bad), *leaves[i + 1 :], jnp.ones((0, 3))])


def test_any_leaves():
    assert mpjax.all_finite(mixed_tree())
    assert mpjax.all_finite({})
    assert mpjax.all_finite([np.array(1e300), np.zeros(2, jax.dtypes.float0)])
    for bad in (
        float("nan"),
        np.float32("inf"),
        np.array([np.nan], jnp.bfloat16),
        jnp.array(np.nan, jnp.float8_e4m3fn),
    ):
        assert not mpjax.all_finite([jnp.ones(1), bad])


def test_leaves_on_different_devices():
    places = [cpu(5), sharding("x"), sharding().with_memory_kind("pinned_host")]
    for bad in range(4):
        leaves = [jax.device_put(np.full(4, np.inf if i == bad else 1.0), place) for i, place in enumerate(places)]
        assert bool(mpjax.all_finite(leaves)) == (bad == 3)


def test_under_vmap_grad_and_shard_map():
    x = jnp.array([1.0, jnp.nan, 2.0, 3.0])
    assert jax.vmap(lambda x: mpjax.all_finite([x, 2 * x, jnp.ones(2)]))(x).tolist() == [True, False, True, True]
    assert jax.grad(lambda x: x * mpjax.all_finite([x, jnp.full(20000, x)]))(2.0) == 1
    local = jax.shard_map(
        lambda x, y: mpjax.all_finite([x, y, jnp.ones(20000)])[None],
        mesh=sharding().mesh,
        in_specs=(jax.P("x"), jax.P()),
        out_specs=jax.P("x"),
    )
    assert jax.jit(local)(x, jnp.ones(3)).tolist() == [True, False, True, True]


@pytest.mark.parametrize("how", ["arrays", "in_shardings", "explicit"])
def test_sharded_leaves_are_not_gathered(how):
    mesh = sharding().mesh
    if how == "explicit":
        mesh = jax.sharding.Mesh(mesh.devices, ("x",), (jax.sharding.AxisType.Explicit,))
    places = [jax.NamedSharding(mesh, jax.P(*spec)) for spec in [("x",), (None, "x"), ()] * 2]
    leaves = [np.ones((n, n), np.float32) for n in (8, 8, 8, 256, 256, 256)]
    if how == "in_shardings":
        lowered = jax.jit(mpjax.all_finite, in_shardings=(places,)).lower(leaves)
    else:
        lowered = jax.jit(mpjax.all_finite).lower(jax.device_put(leaves, places))
    assert not re.search("all-gather|all-to-all|collective-permute", lowered.compile().as_text())


def test_large_leaves_are_not_copied():
    leaves = [jax.ShapeDtypeStruct((1024, 1024), jnp.float32)] * 8
    lowered = jax.jit(mpjax.all_finite).lower(leaves)
    assert not re.search(r"concatenate.*xf32", lowered.as_text())
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 4 * 1024 * 1024
