"""What is handed to cuDNN, and taken back, with plain attention in the place of its kernels."""

import functools
import types

import jax
import jax.numpy as jnp
import pytest

from mpjax._base.internals import CUDNN_KERNELS
from mpjax._transform.ops.attention import cudnn, flash
from tests.transform.helpers import error, normal

pytestmark = pytest.mark.cuda


def attend(q, k, v, bias, _, lengths, *__, scale, mask_type, sliding_window_length, variadic_args, **___):
    has_bias = variadic_args[0]
    assert not has_bias or (q.shape[1] % 2 == k.shape[1] % 2 == 0 and k.shape[1] % 128 != 64)
    return jax.nn.dot_product_attention(
        *(x.astype(jnp.float32) for x in (q, k, v)),
        bias.astype(jnp.float32) if has_bias else None,
        scale=scale,
        is_causal="CAUSAL" in mask_type.name,
        key_value_seq_lengths=lengths if "PADDING" in mask_type.name else None,
        local_window_size=sliding_window_length and (sliding_window_length - 1, 0),
        return_residual=True,
    )


def forward_kernel(q, *others, **params):
    out, normaliser = attend(q, *others, **params)
    return [out.astype(q.dtype), normaliser.swapaxes(1, 2)]


def backward_kernel(*args, **params):
    (expected_out, expected_normaliser), (normaliser, out, cotangent) = forward_kernel(*args, **params), args[-3:]
    # Other residuals than the forward kernel's give NaN. The last queries may be padding, with no cotangent.
    real = cotangent.any((2, 3))
    differs = (abs(normaliser - expected_normaliser) > 1e-5).any(1) | (abs(out - expected_out) > 1e-2).any((2, 3))
    cotangent = jnp.where((differs & real).any(), jnp.nan, cotangent)
    pullback = jax.vjp(lambda *smooth: attend(*smooth, *args[4:], **params)[0], *args[:4])[1]
    return pullback(cotangent.astype(jnp.float32))[: 3 + params["variadic_args"][1]]


@pytest.fixture(autouse=True)
def plain_kernels(monkeypatch):
    for primitive, kernel in zip(list(CUDNN_KERNELS), (forward_kernel, backward_kernel)):
        monkeypatch.setitem(CUDNN_KERNELS, primitive, types.SimpleNamespace(bind=kernel))


@pytest.mark.parametrize(
    ("queries", "keys", "causal"), [(6, 6, True), (7, 7, True), (7, 4, False), (4, 9, False), (64, 64, True)]
)
@pytest.mark.parametrize("bias_heads", [None, "lengths", (1, 1), (2, 3)])
def test_layouts_and_padding(queries, keys, causal, bias_heads):
    shapes = [(2, queries, 2, 3, 8), (2, keys, 2, 8), (2, keys, 2, 8), (2, queries, 2, 3, 8)]
    q, k, v, cotangent = (normal(i, *shape).astype(jnp.float16) for i, shape in enumerate(shapes))
    given = {"q": q, "k": k, "v": v}
    if bias_heads == "lengths":
        given["lengths"] = jnp.array([keys, 2]).reshape(2, 1, 1, 1, 1)
    elif bias_heads:
        given["bias"] = normal(4, 1, *bias_heads, queries, keys)
    assert_like_the_reference(flash.Config(0.3, causal, None, bias_gradient="bias" in given), given, cotangent)


@pytest.mark.parametrize("window", [1, 3])
def test_a_window_shows_as_many_keys_as_the_references(window):
    q, k, v, cotangent = (
        normal(i, 2, 8, 2, *group, 8).astype(jnp.float16) for i, group in enumerate([[1], [], [], [1]])
    )
    assert_like_the_reference(flash.Config(0.3, True, window), {"q": q, "k": k, "v": v}, cotangent)


def test_a_batch_that_takes_several_launches(monkeypatch):
    monkeypatch.setattr(cudnn, "_MAX_GRID", 2)
    q, k, v, cotangent = (
        normal(i, 5, 8, 2, *group, 8).astype(jnp.float16) for i, group in enumerate([[1], [], [], [1]])
    )
    given = {"q": q, "k": k, "v": v, "bias": normal(4, 1, 2, 1, 8, 8)}
    assert_like_the_reference(flash.Config(0.3, bias_gradient=True), given, cotangent)


def assert_like_the_reference(config, given, cotangent):
    def run(kernel):
        return jax.jit(functools.partial(kernel, config))(**given)

    results = run(cudnn.forward)
    assert error(results, run(flash.plain_forward)) < 2e-3
    given = given | dict(zip(("out", "normaliser"), results), pull=cotangent)
    assert error(run(cudnn.backward), run(flash.plain_backward)) < 2e-3
