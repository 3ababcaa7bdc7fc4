"""Losses over a vocabulary in shuffled spellings, with hostile values."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests.transform.generators.contract import assert_contract, either_way, seeds

B, T, D = 2, 131, 16


def head_of(rng):
    """A function from hidden states, a matrix and a bias to logits."""
    project = rng.choice(
        [
            lambda h, w: h @ w,
            lambda h, w: jnp.einsum("vd,btd->btv", w.T, h),
            lambda h, w: (h.reshape(-1, D) @ w).reshape(B, T, -1),
            lambda h, w: jax.vmap(jax.vmap(lambda row: w.T @ row))(h),
        ]
    )
    add, has_bias = either_way(rng, jnp.add), rng.random() < 0.5
    edit = rng.choice([lambda z: z, lambda z: z, lambda z: z / 0.7, lambda z: 30 * jnp.tanh(z / 30)])
    return lambda h, w, b: edit(add(project(h, w), b) if has_bias else project(h, w))


def row_loss(rng, classes):
    """A function from logits and labels to each row's loss."""
    times = either_way(rng, jnp.multiply)
    return rng.choice(
        [
            optax.softmax_cross_entropy_with_integer_labels,
            lambda z, y: optax.softmax_cross_entropy(z, jax.nn.one_hot(y, classes)),
            lambda z, y: -times(jax.nn.log_softmax(z), jax.nn.one_hot(y, classes)).sum(-1),
            lambda z, y: -jnp.take_along_axis(jax.nn.log_softmax(z), y[..., None], -1)[..., 0],
            lambda z, y: (
                (total := jax.nn.logsumexp(z, -1)) - jnp.take_along_axis(z, y[..., None], -1)[..., 0] + 1e-4 * total**2
            ),
        ]
    )


def program(rng):
    classes, draw = rng.choice([1024, 1027]), np.random.default_rng(rng.randrange(2**32))
    head, each = head_of(rng), row_loss(rng, classes)
    extras = {name for name in ("shift", "hidden classes", "teacher") if rng.random() < 0.3}
    fill, allowed = rng.choice([-1e4, -1e9, -1e30]), np.arange(classes) % 7 != 3
    total = rng.choice(
        [
            lambda losses, real: jnp.where(real, losses, 0).sum() / real.sum(),
            lambda losses, real: (losses * real).mean(),
            lambda losses, real: jnp.where(real, losses, 0),
            lambda losses, real: jax.nn.softplus(jnp.diff(jnp.where(real, losses, 0).mean(1)) / 50),
        ]
    )

    def loss(p, labels, real, teacher):
        def logits(h, w):
            z = head(h, w, p["b"])
            z = jnp.where(allowed, z, fill) if "hidden classes" in extras else z
            return z[:, :-1] if "shift" in extras else z

        z, rows = logits(p["h"], p["w"]), np.s_[:, 1:] if "shift" in extras else np.s_[:]
        losses = each(z, labels[rows])
        if "teacher" in extras:
            losses -= (jax.nn.softmax(logits(*teacher)) * jax.nn.log_softmax(z)).sum(-1)
        return 64 * total(losses, real[rows])

    def normal(*shape):
        return draw.standard_normal(shape, np.float32)

    real, labels = draw.random((B, T)) < 0.8, draw.choice(np.flatnonzero(allowed), (B, T)).astype(np.int32)
    h, w = normal(B, T, D), normal(D, classes) * rng.choice([0.02, 0.3, 3]) + normal(D, 1) * rng.choice([0, 0, 5])
    h[..., 0] *= rng.choice([1, 1, 0, 20])
    h[:, :-1][~real[:, 1:] & ~real[:, :-1]] = rng.choice([0, 1, -99])
    if "hidden classes" in extras:
        w[:, ~allowed] = rng.choice([0, 999])
    return loss, {"h": h, "w": w, "b": normal(classes)}, labels, real, (normal(B, T, D), normal(D, classes) / 4)


@seeds(6)
def test_loss(rng):
    assert_contract(
        *program(rng), rule="cross-entropy", policy=rng.choice(["bf16", "f16"]), order=rng.choice([1, 1, 2])
    )


@seeds(2)
def test_logits_that_are_returned(rng):
    _, params, *_ = program(rng)
    head = head_of(rng)

    def logits(p):
        return head(jnp.tanh(p["h"] @ p["w"][:, :D]), p["w"], p["b"])

    assert_contract(logits, params, rule="centred logits")
