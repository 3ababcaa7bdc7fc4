import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mpjax
from mpjax._transform.ops import fp8
from tests.transform.helpers import error, normal, tuned

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(fp8, "MIN_RATIO", 1)


def rounded(x, dtype):
    x = np.asarray(x, np.float64)
    step = 2.0 ** np.ceil(np.log2(abs(x).max() / float(jnp.finfo(dtype).max)))
    return (x / step).astype(np.float32).astype(dtype).astype(np.float64) * step


@pytest.mark.parametrize("magnitude", [1e-12, 1.0, 1e9])
def test_all_three_passes_round_as_specified(any_size, magnitude):
    x, w, ct = (
        normal(i, *shape).astype(jnp.bfloat16).astype(jnp.float32)
        for i, shape in enumerate([(32, 48), (48, 16), (32, 16)])
    )
    x, ct = (y * 2.0 ** round(np.log2(magnitude)) for y in (x, ct))
    out, pull = jax.vjp(mpjax.autocast(jnp.dot, "fp8"), x, w)
    x8, w8, ct8 = rounded(x, E4M3), rounded(w, E4M3), rounded(ct, E5M2)
    for found, expected in zip((out, *pull(ct)), (x8 @ w8, ct8 @ w8.T, x8.T @ ct8)):
        assert error(found, expected.astype(np.float32)) < 1e-5


def test_zeros_stay_zero_and_infinity_is_not_hidden(any_size):
    dot, w = mpjax.autocast(jnp.dot, "fp8"), normal(0, 16, 16)
    np.testing.assert_array_equal(dot(jnp.zeros((16, 16)), w), 0)
    assert not jnp.isfinite(dot(w.at[0, 0].set(jnp.inf), w)[0]).any()


@pytest.mark.parametrize(
    ("shape", "used"), [((4096, 2048, 2048), True), ((4096, 256, 256), False), ((4096, 2040, 2048), False)]
)
def test_only_large_aligned_matmuls_use_it(shape, used):
    x, w = (jax.ShapeDtypeStruct(dims, jnp.float32) for dims in (shape[:2], shape[1:]))
    assert ("f8E4M3FN" in jax.jit(mpjax.autocast(jnp.dot, "fp8")).lower(x, w).as_text()) == used


@pytest.mark.parametrize(
    "wrap",
    [
        jax.grad,
        lambda f: jax.vmap(f, (None, 0)),
        lambda f: lambda w, x: jax.jvp(f, (w, x), (w, x)),
        lambda f: jax.grad(jax.checkpoint(f)),
    ],
)
def test_composes(any_size, wrap):
    def loss(w, x):
        return (jax.lax.scan(lambda x, _: (jnp.tanh(x @ w), None), x, length=2)[0] ** 2).mean()

    args = normal(0, 32, 32, scale=0.2), normal(1, 2, 32, 32)
    assert error(wrap(mpjax.autocast(loss, "fp8"))(*args), wrap(loss)(*args)) < 0.15
    assert error(tuned(loss, "fp8")(*args), tuned(loss)(*args)) > 1e-3
