import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mpjax import LossScale


@pytest.mark.parametrize("seed", range(3))
def test_follows_a_plain_python_schedule(seed):
    flags = np.random.default_rng(seed).random(300) < 0.85
    scale = LossScale(16, growth_interval=3, minimum=4, maximum=64)
    _, found = jax.lax.scan(lambda scale, ok: (scale.adjust(ok), scale.value), scale, flags)
    value, run, expected = 16, 0, []
    for ok in flags:
        expected.append(value)
        run = run + 1 if ok else 0
        if not ok:
            value = max(value / 2, 4)
        elif run == 3:
            value, run = min(value * 2, 64), 0
    assert found.dtype == jnp.float32
    assert found.tolist() == expected
    assert {8, 64} <= set(expected)


def test_a_static_scale_never_moves():
    scale = LossScale(128, growth_interval=None)
    assert [float(scale.adjust(ok).adjust(ok).value) for ok in (True, False)] == [128, 128]


@pytest.mark.parametrize("value", [1024, 1024.0, np.float16(1024), np.int64(1024), jnp.float16(1024)])
def test_is_float32_however_it_is_given(value):
    scale = LossScale(value)
    assert (scale.value.dtype, float(scale.value)) == (jnp.float32, 1024)
    assert jax.tree.map(jax.typeof, scale.adjust(True)) == jax.tree.map(jax.typeof, scale)


def test_scales_floating_leaves_in_float32():
    tree = {"half": jnp.float16(3), "count": jnp.int32(3), "number": 3.0, "name": "x", "wave": jnp.complex64(1j)}
    scaled = LossScale().scale(tree)
    assert (scaled["half"].dtype, float(scaled["half"]), float(scaled["number"])) == (jnp.float32, 196608, 196608)
    assert (scaled["count"], scaled["name"], scaled["wave"]) == (3, "x", 65536j)
    assert LossScale().unscale(scaled) == tree


def test_default_bounds_make_way_for_the_value():
    assert float(LossScale(2**30).adjust(True).value) == 2**30
    assert float(LossScale(0.25).adjust(False).value) == 0.25


def test_is_a_pytree_of_any_leaves_and_builds_under_jit():
    assert jax.tree.leaves(jax.tree.map(lambda _: "spec", LossScale())) == ["spec"] * 5
    assert float(jax.jit(lambda value: LossScale(value).adjust(False))(8.0).value) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[({"value": bad}, "value must be") for bad in (0, -1, np.nan, np.inf, 1e39, "big", True, np.ones(2), None)],
        *[({"growth_interval": bad}, "growth_interval") for bad in (0, -5, 2.5, "often", np.inf)],
        ({"minimum": 0}, "minimum must be"),
        ({"value": 8, "minimum": 16}, "minimum <= value"),
        ({"value": 8, "maximum": 4}, "value <= maximum"),
    ],
)
def test_refuses_bad_settings(options, message):
    with pytest.raises(ValueError, match=message):
        LossScale(**options)


def test_adjust_refuses_anything_but_a_flag():
    with pytest.raises(ValueError, match="all_finite"):
        LossScale().adjust(jnp.ones(3))
