"""Attention as calls of the flash kernel, with what that lacks: dropout, sinks and fully masked rows.

Beside the kernel's own operands, any of these may be given, laid out like the scores:

    kept        The weights that dropout keeps. The kernel's own dropout would ignore the program's key.
    sink        A score that takes its share of the softmax and has no value.
    masked      The fully masked rows, with the `ties` and the `gate` of `masked_rows`.
    shrink      For an example that is all padding, the tiny factor by which its queries were multiplied. The kernel
                then weighs its keys alike. The queries' tangent is not shrunk, and the keys' gradient is scaled back.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from mpjax._transform.ops.attention import flash, masked_rows, transposed
from mpjax._transform.ops.attention.layout import (
    dropping,
    floor,
    like_keys,
    like_queries,
    over_keys,
    row_dots,
    scores_of,
    summed_like,
)
from mpjax._transform.ops.halves import differentiated_as
from mpjax._transform.ops.kernel import Arrays


@dataclasses.dataclass(frozen=True)
class FusedAttention:
    """A `kernel.Kernel` whose one result is `out`.

    Attributes:
        config: The flash kernel's settings.
        gated: Whether the scores of a fully masked row may have a derivative.
        seldom_masked: Whether such rows are so unlikely that their gradient is computed only if there are any. That
            makes the host wait for the card.
    """

    config: flash.Config
    gated: bool = False
    seldom_masked: bool = False

    def reference(self, operands: Arrays) -> Arrays:
        """The output, from all the scores at once."""
        q, k, v = (operands[name] for name in "qkv")
        if "shrink" in operands:
            q = differentiated_as(q, q / like_queries(operands["shrink"]).astype(q.dtype))
        scores, keys = scores_of(q, k) * self.config.scale, k.shape[-3]
        visible = flash.along(-1, keys, q.ndim) < operands.get("lengths", keys)
        if self.config.causal:
            visible &= flash.band(self.config, flash.along(-2, q.shape[-4], q.ndim), keys)
        no_value = scores - jax.lax.stop_gradient(scores)
        if "shrink" in operands:
            scores = jnp.where(operands["shrink"] < 1, no_value, scores)
        if "masked" in operands:
            scores = jnp.where(operands["masked"], jnp.where(operands.get("gate", self.gated), no_value, 0), scores)
            visible = jnp.where(operands["masked"], operands.get("ties", True), visible)
        bias = operands.get("bias", 0.0)
        bias = jnp.where(operands.get("masked", False), bias - jax.lax.stop_gradient(bias), bias)
        scores = jnp.where(visible, scores + bias, -jnp.inf)
        sink = [jnp.broadcast_to(operands["sink"], scores[..., :1].shape)] if "sink" in operands else []
        weights = jax.nn.softmax(jnp.concatenate([scores, *sink], -1))[..., :keys]
        return {"out": over_keys(jnp.where(operands.get("kept", True), weights, 0), v, v.dtype)}

    def forward(self, wanted: tuple[str, ...], operands: Arrays) -> tuple[Arrays, Any]:
        """The output; each row's log-sum-exp; and under dropout perhaps the mean of its keys under its weights."""
        given, half = _kernel_operands(operands), operands["q"].dtype
        # Under dropout this call is made for its normaliser, so its output is free to be another mean.
        out, own = flash.forward(self.config, **given | ({"v": given["k"]} if "kept" in operands else {}))
        normaliser = jnp.logaddexp(own, operands["sink"]) if "sink" in operands else own
        saved = {}
        if "kept" in operands:  # attention over the kept keys alone, scaled down to their share of all the weight
            if (
                "bias" not in wanted
                and "sink" not in operands
                and transposed.gains(self.config, given["q"], given["k"])
            ):
                saved["mean key"] = out
            operands, normaliser = _mask_after(operands, normaliser)
            out, own = flash.forward(self.config, **given | {"bias": _dropping(operands)})
        if own is not normaliser:
            out = (out.astype(jnp.float32) * like_queries(jnp.exp(own - normaliser))).astype(half)
        if "masked" in operands:
            out = jnp.where(like_queries(operands["masked"]), masked_rows.output(operands).astype(half), out)
            normaliser = jnp.where(operands["masked"], -floor(half), normaliser)  # the backward kernel then skips them
        return {"out": out}, saved | {"normaliser": normaliser}

    def backward(self, wanted: tuple[str, ...], operands: Arrays, results: Arrays, saved: Any, pulls: Arrays) -> Arrays:
        """The gradients."""
        out, pull, of_bias = results["out"], pulls["out"], "bias" in wanted
        operands, pull = _mask_after(operands, pull)
        run = functools.partial(flash.backward, self.config._replace(bias_gradient=of_bias))
        given = _kernel_operands(operands) | {"out": out, "pull": pull, "normaliser": saved["normaliser"]}
        if "kept" in operands:
            # A score's gradient is `weight * (kept * pull @ value - pull @ out)`, and each call gives one term.
            found = run(**given | {"bias": _dropping(operands), "out": jnp.zeros_like(out)})
            found["bias"] = summed_like(found["bias"], operands["bias"]) if of_bias else None
            if "mean key" in saved:
                second = self._without_values(operands, saved, row_dots(pull, out))
            else:
                second = run(**given | {"v": jnp.zeros_like(operands["v"])})
            found = _plus(found, {name: x for name, x in second.items() if name != "v"})
        else:
            found = run(**given)
        if "sink" in wanted:
            share = jnp.exp(operands["sink"] - saved["normaliser"])
            found["sink"] = summed_like(-share * row_dots(pull, out), operands["sink"])
        if "shrink" in operands:
            found["k"] = found["k"].astype(jnp.float32) / like_keys(operands["shrink"])
        if "masked" not in operands:
            return found

        def with_masked_rows(found: Arrays) -> Arrays:
            more = masked_rows.gradients(operands, out, pull, self.config.scale, self.gated, of_bias)
            return {name: x.astype(found[name].dtype) for name, x in _plus(found, more).items() if x is not None}

        if not self.seldom_masked:
            return with_masked_rows(found)
        matters = (operands["masked"] & (row_dots(pull, pull) != 0)).any()
        return jax.lax.cond(matters, with_masked_rows, lambda x: x, {n: x for n, x in found.items() if x is not None})

    def _without_values(self, operands: Arrays, saved: Arrays, means: Any) -> Arrays:
        """What a backward call on values of zero would give, from each row's `pull @ out` and one forward call."""
        factor = like_queries(jnp.where(operands.get("masked", False), 0, means)) * -self.config.scale
        terms = factor * operands["q"].astype(jnp.float32)
        return {
            "q": factor * saved["mean key"].astype(jnp.float32),
            "k": transposed.over_queries(self.config, operands, saved["normaliser"], terms),
        }


def _kernel_operands(operands: Arrays) -> Arrays:
    return {name: operands.get(name) for name in ("q", "k", "v", "bias", "lengths")}


def _mask_after(operands: Arrays, x: Any) -> tuple[Arrays, Any]:
    """Holds a dropout mask for each head back until `x` is known. XLA would make all layers' biases at once."""
    if "kept" not in operands or operands["kept"].shape[-4:-2] == (1, 1):
        return operands, x
    kept, x = jax.lax.optimization_barrier((operands["kept"], x))
    return operands | {"kept": kept}, x


def _dropping(operands: Arrays) -> jax.Array:
    return dropping(operands["kept"], operands.get("bias", jnp.float32(0)), operands["q"], operands["k"])


def _plus(gradients: Arrays, more: Arrays) -> Arrays:
    return gradients | {name: gradients[name].astype(jnp.float32) + x.astype(jnp.float32) for name, x in more.items()}
