"""What the transform and the step cost the host, eagerly and jitted, beside the nearest rival.

    python -m benchmarks.calls

The models are narrow, so that the time is that of tracing and dispatch and not of arithmetic. Needs `jmp`.
"""

import timeit

import flax.linen as nn
import jax
import jax.numpy as jnp
import jmp
import optax
from flax.training.train_state import TrainState
from rich.console import Console
from rich.table import Table

import mpjax

cast = jmp.get_policy("p=f32,c=bf16,o=f32").cast_to_compute


def seconds(call):
    """The best of several warm runs."""
    timer = timeit.Timer(lambda: jax.block_until_ready(call()))
    timer.timeit(2)
    number = max(1, int(0.05 / timer.timeit(1)))
    return min(timer.repeat(7, number)) / number


def pairs(depth):
    """For each call: its name, its rival's, and the two."""
    model, x = nn.Sequential([layer for _ in range(depth) for layer in (nn.Dense(8), nn.gelu)]), jnp.ones((8, 8))
    params = model.init(jax.random.key(0), x)

    def loss(params, x):
        return jnp.square(model.apply(params, x)).mean()

    def with_jmp(params, x):
        return loss(cast(params), cast(x))

    def plain_step(state, x):
        value, grads = jax.value_and_grad(with_jmp)(state.params, x)
        return state.apply_gradients(grads=grads), value

    for how, wrap in {"eager": lambda f: f, "jitted": jax.jit}.items():
        yield f"autocast, {how}", "jmp", wrap(mpjax.autocast(loss)), wrap(with_jmp), (params, x), (params, x)
        mine, rival = wrap(mpjax.value_and_grad(loss)), wrap(jax.value_and_grad(with_jmp))
        yield f"value_and_grad, {how}", "jmp", mine, rival, (params, x), (params, x)
        rescale = wrap(lambda scale, grads: (scale.unscale(grads), scale.adjust(jnp.bool_(True))))
        scales = mpjax.LossScale(), jmp.DynamicLossScale(jnp.float32(2**16))
        yield f"LossScale, {how}", "jmp", rescale, rescale, (scales[0], params), (scales[1], params)
    state = TrainState.create(apply_fn=None, params=params, tx=optax.adamw(1e-3))
    for policy in ("bf16", "f16"):
        steps = mpjax.train_step(loss), jax.jit(plain_step)
        yield f"train_step, {policy}", "a jitted step", *steps, (mpjax.initialize(state, policy), x), (state, x)
    yield (
        "explain",
        "make_jaxpr",
        mpjax.explain(loss),
        lambda *a: jax.make_jaxpr(jax.grad(loss))(*a),
        *[(params, x)] * 2,
    )


def main():
    table = Table("call", "layers", "mpjax ms", "rival", "rival ms", "ratio")
    for depth in (3, 48):
        for name, rival_name, mine, rival, my_args, rival_args in pairs(depth):
            ours, theirs = (seconds(lambda f=f, a=a: f(*a)) for f, a in ((mine, my_args), (rival, rival_args)))
            table.add_row(
                name, str(depth), f"{ours * 1e3:.3f}", rival_name, f"{theirs * 1e3:.3f}", f"{ours / theirs:.2f}"
            )
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
