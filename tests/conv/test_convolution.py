import dataclasses
import itertools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from mpjax import conv

KEY = jax.random.key(0)


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize(
    ("x", "kernel", "options", "upper", "lower"),
    [
        ([1, 2, 3, 4, 5], [1, 1], {"dilation": 3}, [3, 5, 7, 3, 4], [2, 3, 5, 7, 3]),
        (range(1, 9), [1], {"strides": 4}, [1, 5], [1, 5]),
        (
            [1, 2, 3],
            [1, 10, 100],
            {"strides": 2, "transposed": True},
            [1, 10, 102, 20, 203, 30],
            [10, 102, 20, 203, 30, 300],
        ),
    ],
)
def test_known_values(x, kernel, options, upper, lower):
    for mode, expected in (("SAME_UPPER", upper), ("SAME_LOWER", lower)):
        spec = conv.Spec(1, len(kernel), padding=mode, use_bias=False, **options)
        y = conv.apply(spec, {"kernel": np.float32(kernel)[:, None, None]}, np.array(x)[None, :, None])
        assert (y.ravel().tolist(), y.dtype) == (expected, jnp.float32)


def test_same_padding_is_the_least_that_gives_the_size():
    for n, k, s, d in itertools.product(range(1, 10), range(1, 5), range(1, 6), range(1, 4)):
        span = (k - 1) * d + 1
        total = next(t for t in itertools.count() if n + t >= span and (n + t - span) // s + 1 >= -(-n // s))
        assert conv.same_padding(n, k, s, d) == ((total // 2, total - total // 2),)
        assert conv.same_padding([n], k, s, d, " same-lower") == ((total - total // 2, total // 2),)


@pytest.mark.parametrize("seed", range(18))
def test_transposed_is_the_transpose_of_the_forward_convolution(seed):
    rng = np.random.default_rng(seed)
    rank, groups, layout = 1 + seed % 3, int(rng.integers(1, 4)), ("NHWC", "NCHW")[seed % 2]
    kernel, strides, dilation, size = (rng.integers(1, top, rank) for top in (5, 5, 3, 4))
    mode = ("SAME_UPPER", "SAME_LOWER", "VALID")[seed // 6]
    large = (size - 1) * strides + (kernel - 1) * dilation + 1 if mode == "VALID" else size * strides
    options = {"strides": strides, "dilation": dilation, "groups": groups, "padding": mode, "layout": layout}
    forward = conv.Spec(3 * groups, kernel, use_bias=False, **options)
    x = jax.ShapeDtypeStruct((2, *large, 2 * groups) if layout == "NHWC" else (2, 2 * groups, *large), jnp.float32)
    abstract = jax.eval_shape(conv.init, KEY, forward, x)
    params = {"kernel": rng.normal(size=abstract["kernel"].shape).astype(np.float32)}
    y = rng.normal(size=jax.eval_shape(conv.apply, forward, params, x).shape).astype(np.float32)
    (expected,) = jax.linear_transpose(lambda x: conv.apply(forward, params, x), x)(y)
    transposed = dataclasses.replace(forward, features=2 * groups, transposed=True)
    close(conv.apply(transposed, params, y), expected)
    assert jax.eval_shape(conv.init, KEY, transposed, y) == abstract


def test_agrees_with_flax_on_its_own_parameters_at_any_size():
    theirs = linen.Conv(6, (3, 2), 2, kernel_dilation=(2, 1), feature_group_count=2, bias_init=jax.nn.initializers.ones)
    ours = conv.Conv(6, (3, 2), strides=2, dilation=(2, 1), groups=2, padding="same")
    variables = theirs.init(KEY, jnp.ones((1, 8, 8, 4)))
    for shape in [(2, 8, 8, 4), (7, 9, 4), (2, 3, 5, 4, 4)]:
        x = jax.random.normal(KEY, shape)
        close(ours.apply(variables, x), theirs.apply(variables, x))
    gradients = (jax.jit(jax.grad(lambda v, m=m: (m.apply(v, x) ** 2).mean()))(variables) for m in (ours, theirs))
    jax.tree.map(close, *gradients)


@pytest.mark.parametrize(("layout", "transposed"), itertools.product(["NHWC", "NCHW"], [False, True]))
def test_initializers_see_the_right_fans(layout, transposed):
    spec = conv.Spec(96, 3, groups=2, layout=layout, transposed=transposed)
    x = jax.ShapeDtypeStruct((1, 5, 5, 32) if layout == "NHWC" else (1, 32, 5, 5), jnp.bfloat16)
    params = conv.init(KEY, spec, x)
    assert params["kernel"].dtype == jnp.float32
    assert np.std(params["kernel"]) == pytest.approx((2 / (16 * 9 + 96)) ** 0.5, rel=0.03)
    close(params["bias"], np.zeros(96, np.float32))
    he = conv.init(KEY, spec, x.shape, kernel_init=jax.nn.initializers.he_normal())
    assert np.std(he["kernel"]) == pytest.approx((2 / (16 * 9)) ** 0.5, rel=0.03)


@pytest.mark.parametrize(
    ("padding", "shape", "expected"),
    [((1, 2), (2, 5, 1), (2, 6, 1)), ((1, 2), (2, 5, 5, 1), (2, 5, 7, 1)), ([(0, 1), 2], (5, 5, 1), (4, 7, 1))],
)
def test_explicit_padding_is_read_by_the_number_of_axes(padding, shape, expected):
    spec, x = conv.Spec(1, 3, padding=padding), jnp.ones(shape)
    assert conv.apply(spec, conv.init(KEY, spec, x), x).shape == conv.max_pool(x, 3, 1, padding).shape == expected


def test_padding_goes_to_the_convolution():
    spec, x = conv.Spec(2, 4, padding="SAME_LOWER"), jnp.ones((1, 5, 5, 2))
    text = jax.jit(conv.apply).lower(spec, conv.init(KEY, spec, x), x).as_text()
    assert "stablehlo.pad" not in text
    assert "pad = [[2, 1], [2, 1]]" in text


def test_vmap_half_parameters_and_a_symbolic_batch():
    spec, x = conv.Spec(2, 3, strides=2), jax.random.normal(KEY, (3, 2, 5, 2))
    params = conv.init(KEY, spec, (None, None, 2))
    close(jax.vmap(conv.apply, (None, None, 0))(spec, params, x)[1], conv.apply(spec, params, x[1]))
    half = jax.tree.map(lambda a: a.astype(jnp.bfloat16), (params, x[0]))
    assert (conv.apply(spec, *half).dtype, conv.apply(spec, params, half[1]).dtype) == (jnp.bfloat16, jnp.float32)
    abstract = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 5, 2"), jnp.float32)
    exported = jax.export.export(jax.jit(lambda x: conv.avg_pool(conv.apply(spec, params, x), 2, 1, "SAME")))(abstract)
    close(exported.call(x[0]), conv.avg_pool(conv.apply(spec, params, x[0]), 2, 1, "SAME"))


@pytest.mark.parametrize("use_bias", [True, False])
def test_the_layers_are_the_functions(use_bias):
    options = {"strides": 2, "padding": "SAME_LOWER", "layout": "NCHW", "use_bias": use_bias, "transposed": True}
    spec, x = conv.Spec(4, 3, **options), jax.random.normal(KEY, (2, 3, 6))
    layer = conv.NNXConv(spec, x, rngs=nnx.Rngs(0))
    params = nnx.to_pure_dict(nnx.state(layer, nnx.Param))
    assert set(params) == ({"kernel", "bias"} if use_bias else {"kernel"})
    expected = conv.apply(spec, params, x)
    close(nnx.jit(lambda layer: layer(x))(layer), expected)
    module = conv.Conv(4, 3, **options)
    close(module.apply({"params": params}, x), expected)
    assert jax.tree.map(jnp.shape, module.init(KEY, x)["params"]) == jax.tree.map(jnp.shape, params)


@pytest.mark.slow
def test_importing_does_not_load_nnx():
    code = "import sys, mpjax; mpjax.conv.Spec(1, 1); assert 'flax.nnx' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("options", "shape", "message"),
    [
        ({"padding": "SAME_MIDDLE"}, (1, 5, 4), "Unknown padding mode"),
        ({"padding": -1}, (1, 5, 4), "padding must be an integer of at least 0"),
        ({"kernel_size": (3, 3), "padding": (1, 1, 1, 1)}, (1, 5, 5, 4), "ONNX's flat pads"),
        ({"layout": "HWCN"}, (1, 5, 4), "Unknown layout"),
        ({"groups": 3}, (1, 5, 3), "do not divide into groups=3"),
        ({"groups": 2}, (1, 5, 3), "3 channels.*multiple of groups=2"),
        ({"features": 0}, (1, 5, 4), "features must be a positive integer"),
        ({"strides": 0}, (1, 5, 4), "strides must be"),
        ({"kernel_size": (3, 3), "strides": (1, 1, 1)}, (1, 5, 5, 4), "strides must be.*or 2 of them"),
        ({"kernel_size": (1, 1, 1, 1)}, (1, 5, 4), "1 to 3 spatial axes"),
        ({"kernel_size": (3, 3)}, (5, 4), "needs as many spatial axes"),
        ({}, (5, 4), "batch axis"),
        ({"padding": "VALID", "dilation": 3}, (1, 5, 4), "spans 7 elements, but the input has 5"),
        ({"output_padding": 1}, (1, 5, 4), "is for transposed"),
        ({"transposed": True, "padding": 2}, (1, 2, 4), "leaves no output"),
    ],
)
def test_impossible_convolutions(options, shape, message):
    with pytest.raises(ValueError, match=message):
        conv.init(KEY, conv.Spec(**{"features": 4, "kernel_size": 3, **options}), shape)


def test_parameters_that_do_not_fit():
    spec, x = conv.Spec(4, 3), jnp.ones((1, 5, 2))
    params = conv.init(KEY, spec, x)
    with pytest.raises(ValueError, match=r"kernel has shape \(3, 2, 4\), but 5 input channels"):
        conv.apply(spec, params, x.mT)
    with pytest.raises(ValueError, match="use_bias=False"):
        conv.apply(dataclasses.replace(spec, use_bias=False), params, x)
    with pytest.raises(ValueError, match="bias has shape"):
        conv.apply(spec, {**params, "bias": jnp.zeros(1)}, x)
    with pytest.raises(TypeError, match="sample input or its shape"):
        conv.init(KEY, spec, 3)
    with pytest.raises(TypeError, match=r"takes \(key, spec, x\)"):
        conv.init(spec, KEY, x)


def test_a_partitioned_initializer_keeps_its_names():
    names, x = (None, None, None, "model"), jnp.ones((1, 5, 5, 4))
    layer = conv.Conv(6, 3, kernel_init=linen.with_partitioning(jax.nn.initializers.ones, names))
    variables = layer.init(jax.random.key(0), x)
    assert linen.get_partition_spec(variables)["params"]["kernel"] == jax.P(*names)
    assert layer.apply(variables, x)[0, 2, 2].tolist() == [36] * 6
