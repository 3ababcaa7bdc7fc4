"""Recognised attention as one kernel call, with the values and gradients that float32 gives for masked rows.

Queries are `[*batch, T, K, G, H]`, keys and values `[*batch, S, K, H]` and a bias `[*batch, K, G, T, S]`, for `K`
key heads of size `H`, each shared by `G` query heads.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import custom_vjp_primal_tree_values

from mpjax._transform.ir.axes import Layout
from mpjax._transform.ir.formula import vary_alike
from mpjax._transform.ops.attention import cudnn, flash
from mpjax._transform.ops.halves import with_slope
from mpjax._transform.rules.attention.masks import SWAMPS, Mask, replay


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def attend(layouts: Sequence[Layout], mask: Mask, half: Any, *args: Any) -> list[jax.Array]:
    """Attention on queries, keys, values and the mask's inputs, in the program's own layouts."""
    q, k, v = (layout(x) for layout, x in zip(layouts, args[:3]))
    inputs = mask.formula.arrange(args[3:])
    for term, factor in zip(mask.factors, mask.formula.run(inputs, [term.op for term in mask.factors])):
        q = q * _like_queries(factor) if term.kind == "mul" else q / _like_queries(factor)
    width = -(-max(k.shape[-1], v.shape[-1]) // 8) * 8  # cuDNN takes one head size, a multiple of 8
    config = flash.Config(mask.scale, mask.causal, mask.window)

    def kernel(q: Any, bias: Any = None, silent: Any = None) -> jax.Array:
        operands = vary_alike(q, k, v, *([] if bias is None else [bias]))
        rounded = [cudnn.padded(x.astype(half), -1, width) for x in operands[:3]]
        out = _attention(config, *rounded, None if bias is None else operands[3], silent)
        return out[..., : v.shape[-1]].astype(jnp.float32)

    if not mask.terms:
        return [layouts[3](kernel(q))]

    # Offsets are taken relative to each row's largest, so that those which matter survive rounding to half.
    offsets, gate = replay(mask.formula, mask.terms, inputs)
    top = jax.lax.stop_gradient(offsets.max(-1, keepdims=True))
    bias = jnp.broadcast_to(
        jnp.maximum(offsets - top, cudnn.floor(half)), (*offsets.shape[:-2], q.shape[-4], k.shape[-3])
    )
    flat = _like_queries(abs(top) >= SWAMPS)
    if not mask.flat_rows:
        out = kernel(q, bias)
    elif mask.causal:  # a fully masked row averages all values, also those that the kernel skips
        out = jnp.where(flat, v.mean(-3, keepdims=True)[..., None, :] + _like_queries(top - top), kernel(q, bias))
    elif not mask.additive:
        out = kernel(jnp.where(flat, 0, q), bias)
    elif (
        half == jnp.bfloat16
        and flat.shape[-4] == flat.shape[-2] == 1
        and all(t.kind not in ("keep", "drop") for t in mask.terms)
    ):
        # All queries of a key head are swamped together, as by a padding mask. Shrinking them silences them.
        shrink = jnp.where(flat, 2.0**-30, 1.0)
        k = with_slope(k, k, 1 / shrink[..., 0, :])
        out = kernel(with_slope(q, q * shrink, 1.0), bias)
    else:  # scores that were rounded away still have a derivative, unlike those that were replaced
        silent = flat & _like_queries((gate & (offsets == top)).any(-1, keepdims=True))
        out = kernel(jnp.where(flat & ~silent, 0, q), bias, silent=silent)
    return [layouts[3](out)]


def _like_queries(x: jax.Array) -> jax.Array:
    """From `[*batch, K, G, T, 1]` to `[*batch, T, K, G, 1]`."""
    return jnp.moveaxis(x, -2, -4)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(config: flash.Config, q: Any, k: Any, v: Any, bias: Any, silent: Any) -> jax.Array:
    """Attention in which the queries marked `silent` score zero, but are differentiated as if they did not."""
    return flash.forward(config, _silenced(q, silent), k, v, bias)[0]


def _silenced(q: Any, silent: Any) -> jax.Array:
    return q if silent is None else jnp.where(silent, 0, q)


def _forward(config: flash.Config, *args: Any) -> tuple[jax.Array, Any]:
    learned = args[3] is not None and args[3].perturbed
    q, k, v, bias, silent = custom_vjp_primal_tree_values(args)
    out, normaliser = flash.forward(config, _silenced(q, silent), k, v, bias)
    return out, (q, k, v, {learned: bias}, silent, out, normaliser)


def _backward(config: flash.Config, residuals: Any, cotangent: Any) -> tuple[Any, ...]:
    if isinstance(cotangent, jax.custom_derivatives.SymbolicZero):
        return (None,) * 5
    q, k, v, biases, silent, out, normaliser = residuals
    ((learned, bias),) = biases.items()
    dq, dk, dv, *dbias = flash.backward(
        config._replace(bias_gradient=learned), _silenced(q, silent), k, v, out, normaliser, cotangent, bias
    )
    if silent is not None:
        # Silent queries are missing from the keys' gradient. Zero keys silence them too, and leave them in. Such
        # rows are padding, which a loss nearly always ignores, so this second kernel seldom runs.
        def with_silent_rows() -> jax.Array:
            only_silent = jnp.where(silent[..., 0], normaliser, 1e4)
            return dk + flash.backward(config, q, jnp.zeros_like(k), v, out, only_silent, cotangent, bias)[1]

        dk = jax.lax.cond((silent & (cotangent != 0)).any(), with_silent_rows, lambda: dk)
    return dq, dk, dv, dbias[0] if dbias else None, None


_attention.defvjp(_forward, _backward, symbolic_zeros=True)
