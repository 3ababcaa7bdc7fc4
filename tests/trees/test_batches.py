import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mpjax
from tests.trees.helpers import cpu, sharding


def rows(sizes):
    return jax.tree.map(lambda n: np.ones((n, 2)), sizes)


@pytest.mark.parametrize("make", [rows, lambda sizes: sizes], ids=["arrays", "sizes"])
def test_every_source_is_compared_with_every_tower(make):
    assert mpjax.check_batch_sizes(make([[4, 4], [4, 4]])) == 4
    for sizes, paths in [([[4, 9]], ["0/1"]), ([[4, 9], [9, 4]], ["0/1", "1/0"]), ([[9], [4], [4]], ["0/0"])]:
        with pytest.raises(mpjax.CheckError, match="9 rows, expected 4 as in") as caught:
            mpjax.check_batch_sizes(make(sizes))
        assert [o.path for o in caught.value.offenders] == paths


def test_the_size_must_divide():
    for shards in (4, np.int64(4), sharding().mesh, sharding("x"), jax.devices("cpu")[:4]):
        assert mpjax.check_batch_sizes(rows({"x": 12}), shards=shards) == 12
        with pytest.raises(mpjax.CheckError, match="x: 10 rows, expected 8 or 12"):
            mpjax.check_batch_sizes(rows({"x": 10}), shards=shards)
    assert mpjax.check_batch_sizes(rows(10), shards=sharding(None, "x")) == 10
    with pytest.raises(mpjax.CheckError, match="3 rows, expected 4\n"):
        mpjax.check_batch_sizes(rows(3), shards=4)


def test_axes_scalars_and_tracers():
    batch = {"x": jnp.ones((3, 5)), "y": jnp.ones((7, 5)), "key": jax.random.key(0), "rate": 0.1, "n": 2}
    assert mpjax.check_batch_sizes(batch, axis=1) == mpjax.check_batch_sizes(batch, axis=-1) == 5
    assert jax.jit(lambda b: mpjax.check_batch_sizes(b, axis=1))(batch) == 5


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        (rows({"x": 0}), {}, "x: 0 rows, expected at least 1"),
        ({}, {}, "no array with a batch axis"),
        ({"y": np.ones(3)}, {"axis": 1}, r"y: shape \(3,\)"),
        (rows(4), {"shards": 0}, "positive integer"),
        (rows(4), {"shards": 2.5}, "positive integer"),
    ],
)
def test_bad_batches(batch, options, message):
    with pytest.raises(ValueError, match=message):
        mpjax.check_batch_sizes(batch, **options)


@pytest.mark.parametrize(("size", "multiple"), [(10, 4), (1, 8), (3, 8), (8, 4)])
def test_padding_keeps_the_loss_and_its_gradient(size, multiple):
    def row_losses(w, x):  # a row of zeros would give NaN
        return jnp.log(jnp.linalg.norm(x * w, axis=-1))

    def padded_loss(w, x):
        x, mask = mpjax.pad_batch(x, multiple)
        assert mpjax.check_batch_sizes((x, mask), shards=multiple) < size + multiple
        return (row_losses(w, x) * mask).sum() / mask.sum()

    w, x = jnp.array([1.0, 2.0, 3.0]), np.random.default_rng(size).normal(size=(size, 3)).astype(np.float32)
    expected = jax.jit(jax.value_and_grad(lambda w, x: row_losses(w, x).mean()))(w, x)
    for a, b in zip(jax.jit(jax.value_and_grad(padded_loss))(w, x), expected):
        np.testing.assert_allclose(a, b, rtol=1e-5, strict=True)


def test_padding_keeps_kinds_dtypes_and_devices():
    batch = {
        "ids": np.array([2**40, 1, 2]),
        "text": np.array(["a", "b", "c"]),
        "x": jax.device_put(jnp.ones((3, 2), jnp.bfloat16), cpu(1)),
        "keys": jax.random.split(jax.random.key(0), 3),
        "abstract": jax.ShapeDtypeStruct((3, 1), jnp.float16),
    }
    out, mask = mpjax.pad_batch({**batch, "rate": 0.5}, 4)
    assert (mask.tolist(), mask.dtype, out["rate"]) == ([True, True, True, False], jnp.bool_, 0.5)
    for name, leaf in batch.items():
        assert (type(out[name]), out[name].dtype, out[name].shape) == (type(leaf), leaf.dtype, (4, *leaf.shape[1:]))
    assert out["x"].devices() == {cpu(1)}
    assert out["ids"].tolist() == [2**40, 1, 2, 2**40]
    assert mpjax.pad_batch(batch, 3)[0] is batch
    assert mpjax.pad_batch(jnp.ones((2, 3)), 4, axis=-1)[0].shape == (2, 4)
