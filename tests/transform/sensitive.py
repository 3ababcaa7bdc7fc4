"""Products that rounding ruins, by the rule that leaves each in float32, and layers that only look like them.

Each program takes a number of rows, and gives a function and its arguments.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from tests.transform.helpers import normal

RUINED, LAYERS = {}, {}


def ruined(rule):
    return lambda program: RUINED.setdefault(program.__name__, (rule, program))


def layer(program):
    return LAYERS.setdefault(program.__name__, program)


def unit(x):
    return x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-8)


def rms_norm(x):
    return x * lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-6)


def weights(*shape, seed=7):
    return normal(seed, *shape, scale=shape[-2] ** -0.5)


def close_points(rows):
    x = normal(0, rows, 64)
    return x, x + normal(1, rows, 64, scale=0.02)


def similarity(blur, rows):
    def loss(x, y):
        mx, my, xx, yy, xy = map(blur, (x, y, x * x, y * y, x * y))
        spread = xx - mx * mx + yy - my**2
        return 1 - (2 * mx * my + 1e-4) * (2 * (xy - mx * my) + 9e-4) / (mx * mx + my * my + 1e-4) / (spread + 9e-4)

    ramp = jnp.linspace(0, 1, 24)
    y = jnp.broadcast_to(0.75 + 0.15 * jnp.sin(3 * ramp)[:, None] * jnp.cos(2 * ramp), (rows, 1, 24, 24))
    return loss, y + normal(0, *y.shape, scale=0.01), y


BELL = np.exp(-np.square(np.arange(11, dtype=np.float32) - 5) / 4.5)
BELL /= BELL.sum()


@ruined("cancellation")
def structural_similarity(rows):
    return similarity(lambda x: lax.conv(x, np.outer(BELL, BELL)[None, None], (1, 1), "VALID"), rows)


@ruined("cancellation")
def similarity_with_a_jitted_separable_filter(rows):
    def blur(x, bell):
        across = lax.conv(x, bell.reshape(1, 1, 1, -1), (1, 1), "VALID")
        return lax.conv(across, bell.reshape(1, 1, -1, 1), (1, 1), "VALID")

    jitted, bell = jax.jit(blur), jnp.asarray(BELL)
    return similarity(lambda x: jitted(x, bell), rows)


@ruined("cancellation")
def local_moments_of_stacked_images(rows):
    def variance(x):
        stacked = jnp.pad(jnp.concatenate([x, x * x]), ((0, 0), (0, 0), (5, 5), (5, 5)), "reflect")
        mean, squares = jnp.split(lax.conv(stacked, np.outer(BELL, BELL)[None, None], (1, 1), "VALID"), 2)
        return squares - mean**2

    return variance, 0.8 + normal(0, rows, 1, 16, 16, scale=0.05)


@ruined("cancellation")
def a_laplacian(rows):
    stencil = np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]], np.float32)
    return lambda x: lax.conv(x, stencil[None, None], (1, 1), "VALID"), 80 + normal(0, rows, 1, 8, 8)


@ruined("cancellation")
def distances_to_codes_whose_norms_are_given(rows):
    codes = 5 + normal(1, 1024, 32, scale=0.1)
    return (
        lambda x, c, norms: (norms - 2 * x @ c.T).argmin(-1),
        5 + normal(0, rows, 32, scale=0.1),
        codes,
        (codes**2).sum(-1),
    )


@ruined("cancellation")
def distances_from_a_gram_matrix(rows):
    def fun(x):
        gram = x @ x.T
        return jnp.diag(gram)[:, None] - 2 * gram + jnp.diag(gram)

    return fun, 5 + normal(0, rows, 64, scale=0.02)


@ruined("cancellation")
def covariance_summed_in_a_loop(rows):
    def fun(xs):
        mean, squares = xs.mean((0, 1)), lax.scan(lambda total, x: (total + x.T @ x, None), jnp.zeros((8, 8)), xs)[0]
        return squares / (2 * rows + 16) - jnp.outer(mean, mean)

    return fun, 30 + normal(0, 2, rows + 8, 8)


@ruined("cancellation")
def distances(rows):
    return lambda x, y: jnp.sqrt(jnp.diag((x * x).sum(-1)[:, None] + (y * y).sum(-1) - 2 * x @ y.T)), *close_points(
        rows
    )


@ruined("cancellation")
def distances_from_norms(rows):
    def fun(x, y):
        squares = jnp.linalg.norm(x, axis=1, keepdims=True) ** 2 - 2 * jnp.inner(x, y)
        return jnp.diag(jnp.einsum("nd,nd->n", y, y)[None] + squares)

    return fun, *close_points(rows)


@ruined("cancellation")
def nearest_codes(rows):
    def fun(x, codes):
        return jnp.argmax(x @ codes - jnp.square(codes).sum(0) / 2, -1)

    return fun, 5 + normal(0, rows, 32, scale=0.1), 5 + normal(1, 32, 1024, scale=0.1)


@ruined("cancellation")
def nearest_directions(rows):
    return lambda x, c: jnp.argmax(unit(x) @ unit(c).T, -1), 30 + normal(0, rows, 32), 30 + normal(1, 1024, 32)


@ruined("cancellation")
def covariance(rows):
    return lambda x: x.T @ x / len(x) - jnp.outer(x.mean(0), x.mean(0)), 30 + normal(0, rows + 8, 8)


@ruined("cancellation")
def cross_covariance(rows):
    def fun(x, y):
        return jnp.einsum("ni,nj->ij", x, y) / len(x) - x.mean(0)[:, None] * y.mean(0)

    return fun, 30 + normal(0, rows + 8, 8), 30 + normal(1, rows + 8, 8)


@ruined("cancellation")
def cosine_loss(rows):
    return lambda x, y: jnp.diag(1 - unit(x) @ unit(y).T), *close_points(rows)


@ruined("cancellation")
def cosine_loss_divided_afterwards(rows):
    def fun(x, y):
        return 1 - jnp.einsum("nd,nd->n", x, y) / (jnp.linalg.norm(x, axis=1) * jnp.linalg.norm(y, axis=1) + 1e-8)

    return fun, *close_points(rows)


@ruined("cancellation")
def gram_loss(rows):
    x = 3 + normal(0, rows, 16, 8)
    return lambda x, y: optax.l2_loss(x.mT @ x / 16, y.mT @ y / 16), x, x + normal(1, *x.shape, scale=0.003)


@ruined("cancellation")
def orthogonality(_):
    return lambda w: jnp.square(w.T @ w - jnp.eye(16)), jnp.linalg.qr(normal(0, 32, 16))[0] * 1.0005


def bonds(move, rows):
    def fun(centres, offsets):
        atoms = move(centres) + offsets
        return jnp.linalg.norm(atoms[1:] - atoms[:-1], axis=-1)

    return fun, 300 + normal(0, rows + 8, 3), normal(1, rows + 8, 3, scale=0.4)


@ruined("selection")
def one_hot_coordinates(rows):
    return bonds(lambda x: jax.nn.one_hot(jnp.arange(len(x)) // 2, len(x)) @ x, rows)


@ruined("selection")
def means_of_segments(rows):
    def means(x):
        members = jax.nn.one_hot(jnp.arange(len(x)) // 2, len(x))
        return (members / jnp.maximum(members.sum(0), 1)).T @ x - 300 * members.any(0)[:, None]

    return bonds(means, rows)


@ruined("selection")
def a_stored_permutation(rows):
    return bonds(lambda x: np.eye(len(x), dtype=np.float32)[::-1].T @ x, rows)


@ruined("selection")
def a_scattered_permutation(rows):
    return bonds(lambda x: jnp.zeros((len(x),) * 2).at[jnp.arange(len(x)), x[:, 0].argsort()].set(1) @ x, rows)


@ruined("selection")
def a_permutation_of_rows_and_columns(rows):
    def fun(x, order):
        p = jnp.eye(len(x))[order]
        return p @ x @ p.T - 300

    return fun, 300 + normal(0, rows + 8, rows + 8), jnp.arange(rows + 8)[::-1]


@ruined("selection")
def a_running_sum(rows):
    return bonds(lambda x: jnp.tril(jnp.ones((len(x),) * 2)) @ x - 300 * jnp.arange(len(x))[:, None], rows)


@ruined("magnification")
def a_filter_bank(rows):
    edges = 700 * (np.geomspace(1, 1 + 8000 / 700, 42) - 1) / 8000 * 256
    bank = np.stack([np.interp(np.arange(257), edges[i : i + 3], [0, 1, 0]) for i in range(40)], 1).astype(np.float32)

    def decibels(wave):
        frames = wave.reshape(-1, 512) * np.hanning(512).astype(np.float32)
        return 10 * jnp.log10(jnp.square(abs(jnp.fft.rfft(frames))) @ bank + 1e-10)

    return decibels, 3 * (jnp.sin(0.174 * jnp.arange(512 * rows)) + normal(0, 512 * rows, scale=1e-4))


@ruined("magnification")
def a_fourier_transform_by_matmul(rows):
    angles = 2 * np.pi / 64 * np.outer(np.arange(64), np.arange(32))
    real, imaginary, bank = (x.astype(np.float32) for x in (np.cos(angles), np.sin(angles), np.eye(32, 24) / 2))

    def fun(frames):
        return jnp.log(jnp.clip(((frames @ real) ** 2 + (frames @ imaginary) ** 2) @ bank, 1e-10))

    return fun, real[:, 3] + normal(0, rows, 64, scale=1e-3)


@ruined("magnification")
def a_cosine_transform(rows):
    basis = jnp.cos(jnp.pi / 32 * jnp.outer(jnp.arange(32) + 0.5, jnp.arange(32)))
    return lambda x: jnp.log(abs(x @ basis) + 1e-3), 100 + normal(0, rows, 32, scale=0.2)


@ruined("magnification")
def fourier_features(rows):
    return lambda x, b: jnp.sin(2 * jnp.pi * x @ b), normal(0, rows, 6, scale=0.5), normal(1, 6, 64, scale=10)


@ruined("magnification")
def frozen_random_features(rows):
    return lambda x, b: jnp.cos(x @ lax.stop_gradient(b) + 1), normal(0, rows, 48), normal(1, 48, 64, scale=10)


@ruined("magnification")
def drawn_features_modulo_a_turn(rows):
    def fun(x, key):
        return jnp.sin(2 * jnp.pi * (x @ jax.random.normal(key, (48, 64)) % 1))

    return fun, normal(0, rows, 48), jax.random.key(0)


@ruined("router")
def noisy_experts_of_few_features(rows):
    def fun(x, w, key):
        return lax.top_k(x @ w + jax.random.normal(key, (rows, 64)) / 10, 2)[1]

    return fun, 20 + normal(0, rows, 32), 1 + weights(32, 64) / 9, jax.random.key(0)


@ruined("router")
def top_experts(rows):
    return lambda x, w: lax.top_k(jax.nn.softmax(x @ w), 8)[1], 20 + normal(0, rows, 256), 1 + weights(256, 64) / 9


@ruined("router")
def one_expert(rows):
    def fun(x, w):
        return jax.vmap(lambda x: jnp.argsort(-(w @ x))[0])(x)

    return fun, 20 + normal(0, rows, 64), 1 + weights(64, 8).T / 99


def slow(step, rows):
    transition = 0.999 * jnp.eye(16) + normal(1, 16, 16, scale=1e-5)
    return step, transition, 1 + normal(0, 512, rows, 16, scale=0.1)


@ruined("recurrence")
def a_linear_state(rows):
    return slow(lambda a, us: lax.scan(lambda h, u: (h @ a + u, None), 0 * us[0], us)[0], rows)


@ruined("recurrence")
def a_checkpointed_gated_state(rows):
    def fun(a, us):
        return lax.scan(jax.checkpoint(lambda h, u: (jnp.tanh(9 * u) * (a @ h.T).T + u, None)), us[0], us)[0]

    return slow(fun, rows)


@ruined("recurrence")
def a_state_in_a_while_loop(rows):
    def fun(a, us):
        return lax.while_loop(lambda s: s[0] < 512, lambda s: (s[0] + 1, s[1] @ a + us[s[0]]), (0, us[0]))[1]

    return slow(fun, rows)


@ruined("recurrence")
def a_state_in_chunks(rows):
    def fun(a, us):
        def chunk(h, us):
            return lax.scan(lambda h, u: (lax.cond(u[0, 0] > 0, lambda: h @ a + u, lambda: h), None), h, us)

        return lax.scan(chunk, us[0], us.reshape(64, 8, rows, 16))[0]

    return slow(fun, rows)


@ruined("recurrence")
def two_states_that_feed_each_other(rows):
    return slow(lambda a, us: lax.scan(lambda h, u: ((h[1] @ a + u, h[0]), None), (us[0], us[1]), us)[0], rows)


@ruined("recurrence")
def a_markov_chain(rows):
    def fun(a, us):
        def advance(p, _):
            p = p @ (a * (1 + jnp.arange(16) / 5000))
            return p / p.sum(-1, keepdims=True), None

        return lax.scan(advance, us[0], length=512)[0]

    return slow(fun, rows)


@ruined("recurrence")
def a_power_of_a_matrix(rows):
    return slow(lambda a, _: jnp.linalg.matrix_power(a, 100), rows)


@ruined("recurrence")
def an_unrolled_state(rows):
    def fun(a, us):
        h = us[0]
        for _ in range(64):
            h = h @ a.T + us[1] / 99
        return h

    return slow(fun, rows)


@ruined("recurrence")
def an_associative_scan(rows):
    def combine(first, second):
        return first[0] @ second[0], first[1] @ second[0] + second[1]

    return slow(lambda a, us: lax.associative_scan(combine, (jnp.tile(a, (64, 1, 1)), us[:64]))[1][-1], rows)


@layer
def an_embedding_by_one_hot(rows):
    def fun(table, w, tokens):
        x = jax.nn.one_hot(tokens, 64) @ table + table[0]
        return rms_norm(x + jnp.tanh(jax.nn.standardize(x) @ w)) @ table.T

    return fun, weights(64, 32), weights(32, 32), jnp.arange(rows)


@layer
def a_dispatch(rows):
    def fun(x, w, slots, gates):
        dispatch = jax.nn.one_hot(slots, 8)
        return (dispatch * gates) @ jnp.tanh(dispatch.T @ x @ w)

    return fun, normal(0, rows + 8, 32), weights(32, 32), jnp.arange(rows + 8), normal(1, rows + 8, 1)


@layer
def a_gated_cell(rows):
    def fun(wi, wh, tokens):
        def cell(h, token):
            z, n = jnp.split(jax.nn.one_hot(token, 32) @ wi + h @ wh, 2, -1)
            return jnp.tanh(n) + jax.nn.sigmoid(z) * (h - jnp.tanh(n)), None

        return lax.scan(cell, jnp.zeros((rows, 32)), tokens)[0]

    return fun, weights(32, 64), weights(32, 64), jnp.ones((20, rows), int)


@layer
def the_gradient_of_a_cell(rows):
    def loss(w, xs):
        return lax.scan(lambda h, x: (jnp.tanh(h @ w + x), None), xs[0], xs)[0].sum()

    return jax.grad(loss), weights(32, 32), normal(0, 20, rows + 8, 32)


@layer
def scanned_residual_layers(rows):
    return lambda x, ws: lax.scan(lambda x, w: (x + x @ w, None), x, ws)[0], normal(0, rows, 32), weights(20, 32, 32)


@layer
def contrastive_logits(rows):
    def loss(x, y):
        z, labels = unit(jnp.concatenate([x, y])), jnp.arange(len(x))
        both = jax.nn.logsumexp(z @ z.T / 0.1 - 1e9 * jnp.eye(len(z)), -1).mean()
        logits = unit(x) @ unit(y).T / 0.07
        return both + optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), logits.argmax(
            -1
        ) == labels

    return loss, *close_points(rows)


@layer
def norms_after_products(rows):
    def fun(x, w):
        y = rms_norm(x) * w[0]
        y = y + y @ w
        z = y @ w
        return jax.nn.standardize(z, 0) + jax.nn.standardize(y) + unit(z) - jnp.square(w).sum()

    return fun, normal(0, rows, 32), weights(32, 32)


@layer
def a_choice_of_words(rows):
    return (
        lambda x, w, v: (lax.top_k(x @ w, 4), (x @ v).argmax(-1)),
        normal(0, rows, 32),
        weights(32, 2048),
        weights(32, 256),
    )


@layer
def bytes_sampled_among_the_likeliest(rows):
    def fun(x, w, key):
        return jax.random.categorical(key, lax.top_k(x @ w, 8)[0])

    return fun, normal(0, rows, 256), weights(256, 256), jax.random.key(0)


@layer
def masked_weights_and_guidance(rows):
    def fun(x, y, w, bias):
        plain, guided = (z @ (w * jnp.tri(32)) + bias for z in (x, y))
        return plain + 2 * (guided - plain)

    return fun, normal(0, rows, 32), normal(1, rows, 32), weights(32, 32), normal(2, 32)


@layer
def a_depthwise_convolution(rows):
    def fun(x, w):
        return jax.nn.standardize(lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=8), 1)

    return fun, normal(0, rows, 8, 6, 6), weights(8, 1, 3, 3)


@layer
def a_sampled_policy(rows):
    return lambda x, w, key: jax.random.categorical(key, x @ w), normal(0, rows, 32), weights(32, 6), jax.random.key(0)


@layer
def an_adapter(rows):
    return (
        lambda x, w, a, b: x @ w + 2 * x @ a @ b,
        normal(0, rows, 32),
        weights(32, 32),
        weights(32, 8),
        weights(8, 32),
    )


@layer
def hidden_sine_layers(rows):
    frozen = weights(32, 32)
    return lambda x, w: jnp.sin(30 * jnp.sin(30 * x @ w) @ frozen), normal(0, rows, 32), weights(32, 32)


@layer
def a_gaussian_head(rows):
    return (
        lambda x, w: jnp.log(jax.nn.softplus(x @ w)) + jnp.log(jax.nn.softmax(x @ w)),
        normal(0, rows, 8),
        weights(8, 8),
    )


@layer
def spikes(rows):
    return lambda v, w: (v > 1).astype(v.dtype) @ w - v, normal(0, rows, 32), weights(32, 32)


@layer
def an_orthogonalisation(_):
    def fun(x):
        gram = x @ x.T
        return 3.4 * x + (2 * gram @ gram - 4.7 * gram) @ x

    return fun, weights(32, 32)
