"""What is handed to cuDNN, and taken back, with plain attention in the place of its kernels."""

import types

import jax
import jax.numpy as jnp
import pytest

from mpjax._base.internals import CUDNN_KERNELS
from mpjax._transform.ops.attention import cudnn, flash
from tests.transform.helpers import error, normal

pytestmark = pytest.mark.cuda


def attend(q, k, v, bias, scale, mask_type, variadic_args, **_):
    has_bias = variadic_args[0]
    assert not has_bias or q.shape[1] % 2 == k.shape[1] % 2 == 0
    return jax.nn.dot_product_attention(
        *(x.astype(jnp.float32) for x in (q, k, v)),
        bias.astype(jnp.float32) if has_bias else None,
        scale=scale,
        is_causal=mask_type.name == "CAUSAL",
        return_residual=True,
    )


def forward_kernel(q, k, v, bias, *_, **params):
    out, normaliser = attend(q, k, v, bias, **params)
    return [out.astype(q.dtype), normaliser.swapaxes(1, 2)]


def backward_kernel(*args, **params):
    (expected_out, expected_normaliser), (normaliser, out, cotangent) = forward_kernel(*args, **params), args[-3:]
    assert error(normaliser[..., :-1], expected_normaliser[..., :-1]) < 1e-6  # the last query may be padding
    assert error(out[:, :-1], expected_out[:, :-1]) < 1e-6
    pullback = jax.vjp(lambda *args: attend(*args, **params)[0], *args[:4])[1]
    return pullback(cotangent.astype(jnp.float32))[: 3 + params["variadic_args"][1]]


@pytest.mark.parametrize(("queries", "keys", "causal"), [(6, 6, True), (7, 7, True), (7, 4, False), (4, 9, False)])
@pytest.mark.parametrize("bias_heads", [None, (1, 1), (2, 3)])
def test_layouts_and_padding(monkeypatch, queries, keys, causal, bias_heads):
    for primitive, kernel in zip(list(CUDNN_KERNELS), (forward_kernel, backward_kernel)):
        monkeypatch.setitem(CUDNN_KERNELS, primitive, types.SimpleNamespace(bind=kernel))
    shapes = [(2, queries, 2, 3, 8), (2, keys, 2, 8), (2, keys, 2, 8), (2, queries, 2, 3, 8)]
    q, k, v, cotangent = (normal(i, *shape).astype(jnp.float16) for i, shape in enumerate(shapes))
    bias = [normal(4, 1, *bias_heads, queries, keys)] if bias_heads else []
    config = flash.Config(0.3, causal, None, bias_gradient=bool(bias))

    results = cudnn.forward(config, q, k, v, *bias)
    assert error(results, flash.plain_forward(config, q, k, v, *bias)) < 2e-3
    args = config, q, k, v, *results, cotangent, *bias
    assert error(cudnn.backward(*args), flash.plain_backward(*args)) < 2e-3
