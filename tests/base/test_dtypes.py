import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mpjax._base.devices import parse_device
from mpjax._base.dtypes import parse_dtype, short_name


@pytest.mark.parametrize(
    ("spellings", "expected"),
    [
        (["f16", " half ", "torch.float16", "FP16", "torch.half", "float 16", np.float16, jnp.float16], jnp.float16),
        (["BF16", "bfloat16", "jnp.bfloat16", "tf.bfloat16", jnp.bfloat16, np.dtype(jnp.bfloat16)], jnp.bfloat16),
        (["f32", "float", "full", "np.float32", float, np.float32], jnp.float32),
        (["f64", "double"], np.float64),
        (["fp8", "f8", "float8_e4m3fn", jnp.float8_e4m3fn], jnp.float8_e4m3fn),
        (["e5m2", "torch.float8_e5m2"], jnp.float8_e5m2),
        (["int32", int], np.int32),
    ],
)
def test_spellings(spellings, expected):
    for spelling in spellings:
        assert isinstance(parse_dtype(spelling), np.dtype)
        assert parse_dtype(spelling).name == np.dtype(expected).name


@pytest.mark.parametrize("bad", [None, "", "f4", "bf17", "float128", "cpu", "sum", 16, np.ones(2), np.floating, str])
def test_what_is_no_dtype_is_refused(bad):
    with pytest.raises(ValueError, match="is not a dtype"):
        parse_dtype(bad)


@pytest.mark.parametrize("name", ["f64", "f32", "bf16", "f16", "fp8", "float8_e5m2", "int32"])
def test_short_names_parse_back(name):
    assert short_name(parse_dtype(name)) == name


@pytest.mark.parametrize(
    ("spelling", "expected"),
    [
        ("GPU", "gpu"),
        ("cuda:0", "gpu:0"),
        (" cpu:3 ", "cpu:3"),
        ("/device:GPU:1", "gpu:1"),
        ("Pinned Host", "pinned_host"),
        (jax.memory.Space.Host, "pinned_host"),
    ],
)
def test_device_spellings(spelling, expected):
    assert str(parse_device(spelling)) == expected


@pytest.mark.parametrize("bad", [None, "gpu:-1", "gpu:x", "f16", "disk", 1.5])
def test_what_is_no_device_is_refused(bad):
    with pytest.raises(ValueError, match="is not a device"):
        parse_device(bad)
