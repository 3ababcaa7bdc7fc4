import contextlib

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


def scales(x, dtype, axis):
    return 2.0 ** (1 + np.floor(np.log2(abs(np.float64(x)).max(axis, keepdims=True) / float(jnp.finfo(dtype).max))))


def rounded(x, dtype, axis):
    step = scales(x, dtype, axis)
    return (np.float64(x) / step).astype(np.float32).astype(dtype).astype(np.float64) * step


@pytest.mark.parametrize("magnitude", [1e-12, 1.0, 1e9])
def test_all_three_passes_round_as_specified(any_size, magnitude):
    x, w, ct = (
        normal(i, *shape).astype(jnp.bfloat16).astype(jnp.float32)
        for i, shape in enumerate([(32, 48), (48, 16), (32, 16)])
    )
    x, ct = (y * 2.0 ** round(np.log2(magnitude)) for y in (x, ct))
    out, pull = jax.vjp(mpjax.autocast(jnp.dot, "fp8"), x, w)
    (x8, of_rows), (w8, of_columns) = ((rounded(y, E4M3, i), scales(y, E4M3, i)) for y, i in ((x, 1), (w, 0)))
    dx = rounded(np.float64(ct) * of_columns, E5M2, 1) @ (w8 / of_columns).T
    dw = (x8 / of_rows).T @ rounded(np.float64(ct) * of_rows, E5M2, None)
    for found, expected in zip((out, *pull(ct)), (x8 @ w8, dx, dw)):
        assert error(found, expected.astype(jnp.bfloat16).astype(np.float32)) < 1e-5


@pytest.mark.parametrize("junk", [1e6, 1e30, np.inf])
@pytest.mark.parametrize("dot", [lambda x, w: x @ w, lambda x, w: (w.T @ x.T).T], ids=["rows", "columns"])
def test_a_padding_row_sets_no_other_rows_scale(any_size, dot, junk):
    def layer(x, w):
        return jnp.where(jnp.arange(32)[:, None] < 31, dot(x, w), 0)

    x, w, ct = normal(0, 32, 48), normal(1, 48, 16), normal(2, 32, 16)
    (clean, clean_pull), (out, pull) = (jax.vjp(mpjax.autocast(layer, "fp8"), x, w) for x in (x, x.at[-1].set(junk)))
    np.testing.assert_array_equal(out, clean)
    if np.isfinite(junk):  # or float32's own gradient is NaN
        jax.tree.map(np.testing.assert_array_equal, pull(ct), clean_pull(ct))


def test_zeros_stay_zero_and_infinity_is_not_hidden(any_size):
    dot, w = mpjax.autocast(jnp.dot, "fp8"), normal(0, 16, 16)
    np.testing.assert_array_equal(dot(jnp.zeros((16, 16)), w), 0)
    assert not jnp.isfinite(dot(w.at[0, 0].set(jnp.inf), w)[0]).any()


@pytest.mark.parametrize(
    ("shape", "used"), [((4096, 2048, 2048), True), ((4096, 256, 256), False), ((4096, 2040, 2048), False)]
)
def test_only_large_aligned_matmuls_use_it(shape, used):
    x, w = (jax.ShapeDtypeStruct(dims, jnp.float32) for dims in (shape[:2], shape[1:]))
    with (
        contextlib.nullcontext() if used else pytest.warns(UserWarning, match="none of this function's products in FP8")
    ):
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
