"""ONNX's own node cases, and seeded sweeps against its runtime and its reference implementation."""

import importlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.backend.test.case import node as node_cases
from onnx.reference import ReferenceEvaluator

from mpjax import conv

MODES = ("SAME_UPPER", "SAME_LOWER", "VALID")
# This case's stored output counts ceil_mode's overhang as padding. onnxruntime does not, and is the oracle for it.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


def load_cases():
    with warnings.catch_warnings(action="ignore"):
        for name in ("conv", "convtranspose", "maxpool", "averagepool"):
            importlib.import_module(f"{node_cases.__name__}.{name}")
    return [case for case in node_cases._NodeTestCases if "expanded" not in case.name]


def ours(op, attributes, x, kernel=None, bias=None):
    """Runs an ONNX node through mpjax."""
    rank = x.ndim - 2
    pads = attributes.get("pads", [0] * 2 * rank)
    mode = attributes.get("auto_pad", b"NOTSET")
    options = {
        "strides": attributes.get("strides", 1),
        "dilation": attributes.get("dilations", 1),
        "padding": list(zip(pads[:rank], pads[rank:])) if mode == b"NOTSET" else mode,
        "layout": "NCHW",
    }
    if op.endswith("Pool"):
        options |= {name: attributes[name] for name in ("ceil_mode", "count_include_pad") if name in attributes}
        return (conv.max_pool if op == "MaxPool" else conv.avg_pool)(x, attributes["kernel_shape"], **options)
    groups, features = attributes.get("group", 1), kernel.shape[0]
    if op == "ConvTranspose":
        features, extra = kernel.shape[1] * groups, attributes.get("output_padding", 0)
        if "output_shape" in attributes:
            extra = attributes["output_shape"] - ((np.array(x.shape[2:]) - 1) * options["strides"] + kernel.shape[2:])
        options |= {"transposed": True, "output_padding": extra}
    spec = conv.Spec(features, kernel.shape[2:], groups=groups, use_bias=bias is not None, **options)
    return conv.apply(spec, {"kernel": kernel, "bias": bias}, x)


@pytest.mark.parametrize("case", load_cases(), ids=lambda case: case.name)
def test_node_case(case):
    (node,) = case.model.graph.node
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    for inputs, (expected, *_indices) in case.data_sets:  # the pools return no argmax indices
        if case.name == DISPUTED:
            expected = oracle(node.op_type, attributes, *inputs)
        np.testing.assert_allclose(ours(node.op_type, attributes, *inputs), expected, case.rtol, case.atol, strict=True)


def oracle(op, attributes, *inputs, reference=False):
    feeds = dict(zip("xwb", inputs))
    values = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in [*feeds, "y"]]
    node = onnx.helper.make_node(op, list(feeds), ["y"], **attributes)
    graph = onnx.helper.make_graph([node], op, values[:-1], values[-1:])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 22)], ir_version=10)
    runner = ReferenceEvaluator(model) if reference else onnxruntime.InferenceSession(model.SerializeToString())
    return runner.run(None, feeds)[0]


def draw(seed, *, transposed=False):
    """Returns a generator, a node's attributes, and an input, a kernel and a bias that suit them."""
    rng = np.random.default_rng(seed)
    rank, groups = 1 + seed % 3, int(rng.integers(1, 4))
    kernel, strides, dilations = rng.integers(1, 5, rank), rng.integers(1, 5, rank), rng.integers(1, 3, rank)
    size = (kernel - 1) * dilations + rng.integers(1, 6, rank)
    inputs, outputs = rng.integers(1, 3, 2) * groups
    channels = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
    arrays = [rng.normal(size=s).astype(np.float32) for s in [(2, inputs, *size), (*channels, *kernel), outputs]]
    attributes = {"kernel_shape": kernel.tolist(), "strides": strides.tolist(), "dilations": dilations.tolist()}
    return rng, attributes | {"group": groups}, arrays


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)


@pytest.fixture(autouse=True)
def exact_products():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.mark.parametrize("seed", range(24))
def test_conv_sweep(seed):
    rng, attributes, arrays = draw(seed)
    if seed % 4 == 3:
        attributes["pads"] = rng.integers(0, 4, 2 * len(attributes["strides"])).tolist()
    else:
        attributes["auto_pad"] = MODES[seed % 4].encode()
    close(ours("Conv", attributes, *arrays), oracle("Conv", attributes, *arrays, reference=seed % 4 < 2))


@pytest.mark.parametrize("seed", range(12))
def test_transposed_sweep_with_explicit_pads(seed):
    rng, attributes, arrays = draw(seed, transposed=True)
    attributes["pads"] = rng.integers(0, attributes["kernel_shape"] * 2).tolist()
    attributes["output_padding"] = rng.integers(0, attributes["strides"]).tolist()
    close(ours("ConvTranspose", attributes, *arrays), oracle("ConvTranspose", attributes, *arrays))


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("seed", range(24))
def test_pool_sweep(op, seed):
    rng, attributes, (x, _, _) = draw(seed)
    del attributes["group"]
    if op == "AveragePool":
        attributes["count_include_pad"] = int(rng.integers(2))
    if seed % 4 < 2:  # onnxruntime's auto_pad is right only without dilation, and for strides within the kernel
        del attributes["dilations"]
        attributes["strides"] = np.minimum(attributes["strides"], attributes["kernel_shape"]).tolist()
        attributes["auto_pad"] = MODES[seed % 4].encode()
    else:
        attributes["pads"] = rng.integers(0, attributes["kernel_shape"] * 2).tolist()
        attributes["ceil_mode"] = seed % 2
    expected = oracle(op, attributes, x)
    close(ours(op, attributes, x), expected)
    if "pads" in attributes:
        rank = x.ndim - 2
        last = (conv.max_pool if op == "MaxPool" else conv.avg_pool)(
            jnp.moveaxis(x, 1, -1),
            attributes["kernel_shape"],
            attributes["strides"],
            list(zip(attributes["pads"][:rank], attributes["pads"][rank:])),
            dilation=attributes["dilations"],
            **{name: attributes[name] for name in ("ceil_mode", "count_include_pad") if name in attributes},
        )
        close(np.moveaxis(last, -1, 1), expected)
