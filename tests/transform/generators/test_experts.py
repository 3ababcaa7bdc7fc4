"""Ragged dots in any axis order, with empty and lopsided groups and junk in the rows that no group has."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import mpjax
from tests.transform.generators.contract import assert_contract, rules_applied, seeds
from tests.transform.helpers import error, normal


def group_sizes(rng, groups, rows):
    total = rng.choice([rows, rows, rows - 3, rows // 2, 0])
    cuts = sorted(rng.choice([0, total, rng.randint(0, total), rng.randint(0, total)]) for _ in range(groups - 1))
    return np.diff([0, *cuts, total])


def draw(rng, mode):
    """A ragged dot, the same function by masks and an einsum, and their arguments."""
    extents = {"m": rng.choice([5, 40, 67]), "g": rng.choice([1, 3, 7]), "k": 8, "n": 6, "b": 2, "o": 3, "i": 2}
    batch, outer, inner = (rng.choice(["", label]) for label in "boi")
    rows = outer + "m" + inner
    left = rng.sample([*batch, rows, "k"], 2 + len(batch))
    right = [*batch, "g", "k", "n"] if mode == "rows" else [*batch, rows, "n"]
    left, right = "".join(left), "".join(rng.sample(right, len(right)))
    summed, result = ("k", f"{batch}{rows}n") if mode == "rows" else (rows, f"g{batch}kn")
    axes = [tuple([side.index(x) for x in labels] for side in (left, right)) for labels in (summed, batch)]
    numbers = lax.RaggedDotDimensionNumbers(tuple(axes), [left.index("m")], [right.index("g")] if "g" in right else [])

    prefix = [extents[x] for x in batch + outer]
    sizes = np.array([group_sizes(rng, extents["g"], extents["m"]) for _ in range(int(np.prod(prefix)))])
    sizes = sizes.reshape(*prefix, -1).astype(rng.choice([np.int32, np.uint8]))
    ends, row = sizes.cumsum(-1)[..., None], np.arange(extents["m"])
    member = ((ends - sizes[..., None] <= row) & (row < ends)).astype(np.float32)
    labels = f"{batch}{outer}gm"

    def used(side):
        ones = np.ones([extents[x] for x in side])
        return np.einsum(f"{labels},{side}->{side}", member, ones) > 0 if "m" in side else ones > 0

    def masked(p):
        clean = [jnp.where(used(side), x, 0) for side, x in zip((left, right), p)]
        return jnp.einsum(f"{labels},{left},{right}->{result}", member, *clean)

    junk = rng.choice([np.nan, np.inf, 1e30])
    arrays = [jnp.where(used(s), normal(rng.randrange(99), *(extents[x] for x in s)), junk) for s in (left, right)]
    return lambda p: lax.ragged_dot_general(*p, jnp.asarray(sizes), numbers), masked, arrays


@seeds(3)
@pytest.mark.parametrize("mode", ["rows", "sums"])
def test_any_spelling_to_second_order(rng, mode):
    ragged, masked, arrays = draw(rng, mode)

    def orders(fun):
        gradient = jax.grad(lambda p: jnp.square(fun(p)).sum() / 9)
        return jax.jit(lambda p: (fun(p), *jax.jvp(gradient, (p,), (p,))))(arrays)

    assert "experts" in rules_applied(ragged, arrays)
    for found, exact in zip(*(jax.tree.leaves(orders(f)) for f in (mpjax.autocast(ragged), masked))):
        assert error(found, exact) < 0.02


def experts(p, sizes):
    return lax.ragged_dot(jnp.tanh(lax.ragged_dot(p["x"], p["up"], sizes)), p["down"], sizes)


def parameters(*batch):
    return {"x": normal(0, *batch, 64, 8), "up": normal(1, *batch, 4, 8, 16) / 3, "down": normal(2, *batch, 4, 16, 8)}


@seeds(2)
def test_two_layers_keep_the_contract(rng):
    sizes = jnp.asarray(group_sizes(rng, 4, 64))
    assert_contract(experts, parameters(), sizes, rule="experts", policy=rng.choice(["bf16", "f16"]))


def gradient(fun):
    return jax.jit(jax.grad(lambda p, sizes: jnp.square(fun(p, sizes)).sum()))


def test_mapped_inside_and_outside():
    args = parameters(2), jnp.array([[0, 50, 3, 9], [64, 0, 0, 0]])
    exact = gradient(jax.vmap(experts))(*args)
    assert error(gradient(jax.vmap(mpjax.autocast(experts)))(*args), exact) < 0.02
    assert error(gradient(mpjax.autocast(jax.vmap(experts)))(*args), exact) < 0.02


def test_a_weight_gradient_is_summed_in_float32():
    grad = jax.grad(lambda w, x: mpjax.autocast(lax.ragged_dot)(x, w, jnp.array([1001, 0, 3])).sum())
    found = jax.jit(grad)(jnp.ones((3, 8, 8)), jnp.ones((1010, 8)))
    np.testing.assert_array_equal(found[:, 0, 0], [1001, 0, 3])


def test_ragged_batches_are_a_plain_dot():
    numbers = lax.RaggedDotDimensionNumbers((([2], [1]), ([0], [0])), [0], [])
    a, b = normal(0, 6, 4, 8), normal(1, 6, 8, 5)
    assert (
        1e-4
        < error(mpjax.autocast(lambda *p: lax.ragged_dot_general(*p, jnp.array([2, 4]), numbers))(a, b), a @ b)
        < 0.01
    )


@pytest.mark.parametrize(
    "specs",
    [
        {"x": P("a"), "up": P(None, None, "b"), "down": P(None, "b")},
        {"x": P("a"), "up": P("b"), "down": P(("a", "b"))},
    ],
)
def test_on_a_mesh(specs):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2)
    params, sizes = parameters(), jnp.array([3, 40, 0, 19])
    placed = {name: jax.device_put(x, jax.NamedSharding(mesh, specs[name])) for name, x in params.items()}
    assert error(gradient(mpjax.autocast(experts))(placed, sizes), gradient(experts)(params, sizes)) < 0.02


def test_each_shard_with_experts_of_its_own():
    mesh, sizes = jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Auto,)), jnp.array([3, 29, 0, 19])
    sharded = jax.shard_map(experts, mesh=mesh, in_specs=P("a"), out_specs=P("a"))
    assert error(gradient(mpjax.autocast(sharded))(parameters(), sizes), gradient(sharded)(parameters(), sizes)) < 0.02
