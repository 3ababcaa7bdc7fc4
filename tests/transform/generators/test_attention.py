"""Attention in shuffled spellings, with hostile values."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.transform.generators.contract import assert_contract, either_way, seeds

LOWEST = float(np.finfo(np.float32).min)
B, N, H = 2, 2, 8


def mask_of(rng, length):
    """A function from which keys are real to which are visible, and whether it hides the others from every query."""
    i, j = np.arange(length)[:, None], np.arange(length)
    band = rng.choice(
        [
            None,
            lambda: j <= i,
            lambda: jnp.tril(jnp.ones((2 * length, 2 * length), bool))[:length, :length],
            lambda: jnp.arange(length)[:, None] >= jnp.arange(length),
            lambda: (j <= i) & (i - j < 5),
            lambda: abs(i - j) < 4,
        ]
    )
    padding = rng.choice(
        [
            lambda real: real[:, None, None],
            lambda real: real[:, None, None],
            lambda real: real[:, None, None] & real[:, None, :, None],
            lambda real: (
                (ids := jnp.where(real, 1 + (j > length // 2), -1 - j))[:, None, None]
                == abs(ids)[:, None, :, None] + length * ~real[:, None, :, None]
            ),
            *[None] * bool(band),
        ]
    )
    return band, padding


def hiding(rng, band, padding, fill):
    """A function that masks scores, and whether it replaces them."""
    parts = lambda real: [*([band()] if band else []), *([padding(real)] if padding else [])]  # noqa: E731
    join = rng.choice(
        [
            either_way(rng, jnp.logical_and),
            either_way(rng, lambda a, b: jnp.minimum(a.astype(int), b.astype(int)).astype(bool)),
            either_way(rng, lambda a, b: a.astype(float) * b > 0),
        ]
    )
    add = either_way(rng, jnp.add)

    def visible(real):
        return join(*masks) if len(masks := parts(real)) > 1 else masks[0]

    def each_added(scores, real):
        for mask in parts(real):
            scores = add(scores, jnp.where(mask, 0.0, fill))
        return scores

    return rng.choice(
        [
            (lambda scores, real: jnp.where(visible(real), scores, fill), True),
            (lambda scores, real: jnp.where(~visible(real), fill, scores), True),
            (lambda scores, real: add(scores, jnp.where(visible(real), 0.0, fill)), False),
            (lambda scores, real: scores - (1.0 - visible(real)) * -fill, False),
            (each_added, False),
            (lambda scores, real: jnp.where(parts(real)[0], add(scores, fill * ~parts(real)[-1]), fill), False),
            (
                lambda scores, real: add(
                    jnp.where(parts(real)[0], scores, fill), jnp.where(parts(real)[-1], 0.0, fill)
                ),
                False,
            ),
        ][: 3 if fill == -np.inf else None]
    ), visible


def program(rng, lengths=(12, 12, 17, 24, 300), always=()):
    length, draw = rng.choice(lengths), np.random.default_rng(rng.randrange(2**32))
    band, padding = mask_of(rng, length)
    fill = rng.choice([-1e4, -1e9, -1e9, -1e20, LOWEST, LOWEST, -np.inf])
    (hide, replaces), visible = hiding(rng, band, padding, fill)
    extras = {name for name in ("cap", "bias", "sink", "where", "heads", "dropout", "dropout") if rng.random() < 0.2}
    extras = extras.union(always) - {"cap"} if always else extras
    kept = draw.random((*rng.choice([(), (), (B, N)]), length, length)) < 0.8
    drop = rng.choice([lambda w: jnp.where(kept, w / 0.8, 0), lambda w: w * (jnp.asarray(kept, float) / 0.8)])

    def attend(p, real):
        k, v = (jnp.repeat(p[name], N // p[name].shape[2], 2) for name in "kv")
        scores = jnp.einsum("bqhd,bkhd->bhqk", p["q"], k) / H**0.5
        scores = 5 * jnp.tanh(scores / 5) if "cap" in extras else scores
        scores = scores + p["bias"] if "bias" in extras else scores
        if "sink" in extras:
            sink = jnp.broadcast_to(p["sink"][:, None, None], (B, N, length, 1))
            weights = jax.nn.softmax(jnp.concatenate([hide(scores, real), sink], -1))[..., :-1]
        elif "where" in extras:
            weights = jax.nn.softmax(scores, where=visible(real))
        else:
            weights = jax.nn.softmax(hide(scores, real))
        weights = drop(weights) if "dropout" in extras else weights
        weights = jnp.einsum("bhqk,h->bhqk", weights, p["heads"]) if "heads" in extras else weights
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v)

    positions = np.arange(length)
    patterns = [positions < length - 3, positions >= 4, draw.random(length) < 0.7, positions >= 0, positions < 0]
    real = np.stack([rng.choice(patterns[:4]), rng.choice(patterns)])
    if fill == -np.inf and not extras & {"where", "sink"}:  # a fully masked row would be NaN
        real[:, 0] = True
        real |= not np.asarray(visible(real)).any(-1).all()
    heads = rng.choice([1, N])
    shapes = {"q": (B, length, N, H), "k": (B, length, heads, H), "v": (B, length, heads, H)}
    shapes |= {
        name: shape
        for name, shape in [("bias", (N, length, length)), ("sink", (N,)), ("heads", (N,))]
        if name in extras
    }
    p = {name: draw.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    if "cap" not in extras and "sink" not in extras and fill < -1e4:
        offset = rng.choice([0, 0, 3, 10])
        p |= {name: p[name] + offset * draw.standard_normal(H, np.float32) for name in "kv"}
    if padding and replaces and fill < -1e4:
        p["k"] = np.where(real[..., None, None], p["k"], np.float32(rng.choice([0, -999, 3e4])))
    return attend, p, real


@seeds(12)
def test_attention(rng):
    assert_contract(*program(rng), rule="attention", policy=rng.choice(["bf16", "f16"]), order=rng.choice([1, 1, 2]))


@seeds(6)
def test_dropout_on_a_long_sequence(rng):
    assert_contract(*program(rng, lengths=(512, 515), always={"dropout"}), rule="attention")
