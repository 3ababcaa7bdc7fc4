"""Times mpjax's tree, batch and convolution functions beside their nearest rivals.

Run `python benchmarks/trees.py`, with `--leaves 20000` for a larger tree. It needs jmp. "first" is the process CPU time
of a call on empty caches, so it includes compiling. "warm" is the best wall time of interleaved repeats, each of which
waits for its result.
"""

import argparse
import time

import chex
import jax
import jax.numpy as jnp
import jmp
import numpy as np
from flax import linen
from rich.console import Console
from rich.table import Table

import mpjax
from mpjax import conv

JMP = jmp.get_policy("p=f32,c=bfloat16,o=f32")


def make_tree(leaves, shapes=200):
    """Returns float32 layers of a kernel and a bias each, with `shapes` distinct shapes among them."""
    kinds = [(i // 2) % (shapes // 2) for i in range(0, leaves, 2)]
    layers = [{"kernel": np.ones((4 + k % 10, 8 + k), np.float32), "bias": np.ones(8 + k, np.float32)} for k in kinds]
    return jax.device_put({f"layer_{i}": layer for i, layer in enumerate(layers)})


def tree_cases(tree, jitted):
    """Yields a name, a rival's name, both functions and their argument."""
    device = jax.devices()[0]
    half, on_host = mpjax.to(tree, "bf16"), jax.device_get(tree)

    def chex_check(tree):
        chex.assert_type(jax.tree.leaves(tree), jnp.float32)
        chex.assert_tree_is_on_device(tree, device=device)

    yield "to(bf16)", "jmp", lambda t: mpjax.to(t, "bf16"), JMP.cast_to_compute, tree
    yield "Policy.cast_to_compute", "jmp", mpjax.Policy().cast_to_compute, JMP.cast_to_compute, tree
    yield "to_reduced_precision", "jmp", mpjax.to_reduced_precision, JMP.cast_to_compute, tree
    yield "to_full_precision", "jmp", mpjax.to_full_precision, JMP.cast_to_param, half
    yield "to(f32), no change", "jmp", lambda t: mpjax.to(t, "f32"), JMP.cast_to_param, tree
    yield (
        "to(device), from NumPy",
        "device_put",
        lambda t: mpjax.to(t, device),
        lambda t: jax.device_put(t, device),
        on_host,
    )
    yield "check_params", "chex", lambda t: mpjax.check_params(t, "f32", device), chex_check, tree
    yield "all_finite", "jmp", mpjax.all_finite, jmp.all_finite, tree
    if jitted:
        yield "jit to(bf16)", "jmp", jax.jit(lambda t: mpjax.to(t, "bf16")), jax.jit(JMP.cast_to_compute), tree
        yield "jit all_finite", "jmp", jax.jit(mpjax.all_finite), jax.jit(jmp.all_finite), tree


def batch_cases(rows):
    batch = {"image": jnp.ones((rows, 32, 32, 3)), "label": jnp.ones(rows, jnp.int32)}

    def pad(batch):
        padded = jax.tree.map(lambda x: jnp.pad(x, [(0, -rows % 8)] + [(0, 0)] * (x.ndim - 1)), batch)
        return padded, jnp.arange(rows + -rows % 8) < rows

    def same_size(batch):
        chex.assert_equal_shape_prefix(jax.tree.leaves(batch), 1)

    yield "check_batch_sizes", "chex", mpjax.check_batch_sizes, same_size, batch
    yield "pad_batch", "jnp.pad", lambda b: mpjax.pad_batch(b, 8), pad, batch
    yield "jit pad_batch", "jnp.pad", jax.jit(lambda b: mpjax.pad_batch(b, 8)), jax.jit(pad), batch


def conv_cases(shape):
    x, key, features = jnp.ones(shape), jax.random.key(0), shape[-1]
    spec, up = conv.Spec(features, 3), conv.Spec(features, 3, strides=2, transposed=True)
    params, window = conv.init(key, spec, x), ((3, 3), (2, 2), "SAME")
    flax, flax_up = linen.Conv(features, (3, 3)), linen.ConvTranspose(features, (3, 3), 2, transpose_kernel=True)
    yield "conv.init", "flax", lambda x: conv.init(key, spec, x), lambda x: flax.init(key, x), x[:1, :3, :3]
    for name, ours, theirs in [
        ("conv.apply", lambda x: conv.apply(spec, params, x), lambda x: flax.apply({"params": params}, x)),
        ("transposed", lambda x: conv.apply(up, params, x), lambda x: flax_up.apply({"params": params}, x)),
        ("max_pool", lambda x: conv.max_pool(x, *window), lambda x: linen.max_pool(x, *window)),
        ("avg_pool", lambda x: conv.avg_pool(x, *window), lambda x: linen.avg_pool(x, *window, False)),
    ]:
        yield name, "flax", ours, theirs, x
        yield f"jit {name}", "flax", jax.jit(ours), jax.jit(theirs), x


def seconds(fun, arg, clock):
    start = clock()
    result = jax.block_until_ready(fun(arg))
    elapsed = clock() - start
    del result
    return elapsed


def compare(title, cases, only):
    table = Table("call", "rival", "first ms", "rival's", "ratio", "warm ms", "rival's", "ratio", title=title)
    for name, rival, *functions, arg in cases:
        if only not in name:
            continue
        first = []
        for fun in functions:
            jax.clear_caches()
            first.append(seconds(fun, arg, time.process_time))
        rounds, deadline = [], time.perf_counter() + 0.5
        while len(rounds) < 20 or time.perf_counter() < deadline:
            rounds.append([seconds(fun, arg, time.perf_counter) for fun in functions])
        cells = [(f"{a * 1e3:.4g}", f"{b * 1e3:.4g}", f"{b / a:.1f}x") for a, b in (first, np.min(rounds, 0))]
        table.add_row(name, rival, *cells[0], *cells[1])
    if table.rows:
        Console(width=120).print(table)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--leaves", type=int, default=2000, help="the size of the large tree")
    parser.add_argument("--only", default="", help="time only the calls whose names contain this")
    args = parser.parse_args()
    print(f"jax {jax.__version__}, {jax.device_count()} x {jax.devices()[0].device_kind}")
    for leaves in (4, args.leaves):
        compare(f"{leaves} leaves", tree_cases(make_tree(leaves), jitted=leaves <= 2000), args.only)
    for rows in (5, 1021):
        compare(f"{rows} rows", batch_cases(rows), args.only)
    for shape in ((1, 8, 8, 4), (16, 56, 56, 64)):
        compare(f"input {shape}", conv_cases(shape), args.only)


if __name__ == "__main__":
    main()
