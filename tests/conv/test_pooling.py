import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mpjax import conv


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_means_are_summed_in_float32(dtype):
    for value in (1, 1024):
        y = conv.avg_pool(jnp.full((1, 32, 32, 1), value, dtype), 32)
        assert (y.item(), y.dtype) == (value, dtype)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.int8, jnp.float8_e4m3fn])
@pytest.mark.parametrize("dilation", [1, 2])
def test_padding_never_wins_a_maximum(dtype, dilation):
    y = conv.max_pool(jnp.full((1, 3, 1), -3, dtype), 3, padding="SAME", dilation=dilation)
    np.testing.assert_array_equal(y, np.full((1, 3, 1), -3, dtype), strict=True)


def test_integer_means_and_boolean_maxima():
    y = conv.avg_pool(np.array([[[255], [254]]], np.uint8), 2)
    assert (y.item(), y.dtype) == (254.5, jnp.float32)
    assert conv.max_pool(np.array([[[False], [False], [True]]]), 2).ravel().tolist() == [False, True]


@pytest.mark.parametrize("dilation", [1, 2])
@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize(("pool", "reduce"), [(conv.max_pool, jnp.max), (conv.avg_pool, jnp.mean)])
def test_values_and_gradients_agree_with_a_loop(pool, reduce, mode, dilation):
    ((low, _),) = conv.same_padding(8, 4, 3, dilation, mode)
    windows = [[i for i in range(s - low, s - low + 4 * dilation, dilation) if 0 <= i < 8] for s in (0, 3, 6)]

    def loop(x):
        return jnp.stack([reduce(x[np.array(window)]) for window in windows])

    def ours(x):
        return pool(x[:, None], (4,), 3, mode, dilation=dilation)[:, 0]

    x = np.random.default_rng(0).normal(size=8).astype(np.float32)
    for transform in (lambda f: f, jax.jacrev, jax.jacfwd):
        np.testing.assert_allclose(jax.jit(transform(ours))(x), jax.jit(transform(loop))(x), atol=1e-6, strict=True)


@pytest.mark.parametrize("dilation", [1, 2])
def test_a_nan_reaches_the_maximum(dilation):
    y = conv.max_pool(jnp.array([[[1.0], [1.0], [jnp.nan], [1.0], [1.0]]]), 3, dilation=dilation)
    assert jnp.isnan(y).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel_size": 9}, "spans 9 elements"),
        ({"kernel_size": 2, "padding": 2}, "a window holds no input"),
        ({"kernel_size": 2, "padding": "FULL"}, "Unknown padding mode"),
        ({"kernel_size": 2.5}, "kernel_size must be"),
    ],
)
def test_impossible_pools(options, message):
    for pool in (conv.max_pool, conv.avg_pool):
        with pytest.raises(ValueError, match=message):
            pool(jnp.ones((1, 4, 4, 1)), **options)
