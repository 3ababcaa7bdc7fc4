"""What `argnums`, `keep` and the other options accept, and how they refuse the rest."""

import tomllib
from pathlib import Path

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import mpjax
from mpjax._transform.api.arguments import Call
from tests.transform.helpers import TOLERANCE, error, normal, products

W, X = normal(0, 32, 8), normal(1, 4, 32)


def loss(w, x):
    return jnp.square(x @ w).mean()


def test_the_version_is_the_project_s():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert mpjax.__version__ == project["version"]


def test_grad_takes_numpy_integers_and_returns_aux():
    grad, aux = mpjax.grad(lambda *args: (loss(*args), "aux"), argnums=np.int64(0), has_aux=True)(W, X)
    assert (aux, grad.dtype) == ("aux", jnp.float32)
    assert 0 < error(grad, jax.grad(loss)(W, X)) < TOLERANCE["bf16"]
    found = mpjax.grad(loss, "f16", argnums=np.arange(2))(W, X, loss_scale=64)
    assert error(found, jax.grad(loss, (0, 1))(W, X)) < TOLERANCE["f16"]


def test_diff_state_selects_adapters():
    def model_loss(model, x):
        return jnp.square(model(x)).mean()

    model = nnx.LoRALinear(32, 8, lora_rank=8, b_initializer=nnx.initializers.normal(1), rngs=nnx.Rngs(0))
    argnums = (nnx.DiffState(0, nnx.LoRAParam), 1)
    found, expected = mpjax.grad(model_loss, argnums=argnums)(model, X), nnx.grad(model_loss, argnums=argnums)(model, X)
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    assert error(found, expected) < TOLERANCE["bf16"]


def test_a_float_is_a_parameter_in_a_container_and_a_setting_in_a_module():
    params = {"w": W, "temperature": 2.0, "layers": 3, "dropout": eqx.nn.Dropout(0.0)}
    grads = mpjax.grad(lambda p: loss(p["w"], p["dropout"](X)[: p["layers"]]) * p["temperature"], "f32")(params)
    assert (grads["layers"], grads["dropout"].p) == (None, None)
    assert grads["temperature"] == pytest.approx(loss(W, X[:3]))


def test_weights_stored_in_bfloat16_get_unrounded_gradients():
    grad = mpjax.grad(lambda w, x: (x @ w).sum(), "p=bf16,c=bf16")(W.astype(jnp.bfloat16), jnp.ones((257, 32)))
    assert (grad.dtype, bool((grad == 257).all())) == (jnp.float32, True)


@pytest.mark.parametrize("how", ["scan", "remat", "jit"])
def test_weights_that_a_transformation_hands_back_are_not_results(how):
    def scanned(layers, x):
        return nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, layers)

    def written(layers, x):
        layers.bias[...] += 1
        return (scanned if how == "scan" else getattr(nnx, how)(scanned))(layers, x)

    layers = nnx.vmap(lambda key: nnx.Linear(32, 32, rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(0)))
    call = Call(written, (layers, X), {})
    assert [x.shape for x in jax.tree.leaves(call(*call.arrays)[1]) if hasattr(x, "shape")] == [(2, 32)]


class Translator(nn.Module):
    def setup(self):
        self.encoder, self.decoder, self.norm = nn.Dense(32), nn.Dense(32), nn.LayerNorm()

    def __call__(self, x):
        return self.decode(self.encoder(x))

    def decode(self, x):
        return self.decoder(self.norm(x))


@pytest.mark.parametrize("closed_over", [False, True])
def test_keep_may_name_a_part_that_the_call_leaves_out(closed_over):
    params = Translator().init(jax.random.key(0), X)

    def decode(keep):
        fun = (lambda _, x: Translator().apply(params, x, method="decode")) if closed_over else Translator().apply
        options = {} if closed_over else {"method": "decode"}
        return products(lambda *args: mpjax.autocast(fun, mpjax.Policy(keep=keep))(*args, **options), given, X)

    given = None if closed_over else params
    assert decode("encoder") == ["bf16"]
    for mistake in ("encodr", "norm"):
        with pytest.raises(ValueError, match="matches no matmul"):
            decode(mistake)


def test_keep_may_name_weights_that_a_loop_only_carries():
    def generate(params, x):
        decode = jax.checkpoint(lambda params, x: Translator().apply(params, x, method="decode"))
        return jax.lax.fori_loop(0, 2, lambda _, carry: (carry[0], carry[1] + decode(*carry).sum()), (params, x))[1]

    params = Translator().init(jax.random.key(0), X)
    assert products(mpjax.autocast(generate, mpjax.Policy(keep="encoder")), params, X) == ["bf16"]
    with pytest.raises(ValueError, match="matches no matmul"):
        mpjax.autocast(generate, mpjax.Policy(keep="norm"))(params, X)


MISTAKES = {
    "scaled must be True or False": lambda: mpjax.autocast(loss, "f16", scaled="no"),
    r"loss_scale must be from 2\*\*-14": lambda: mpjax.grad(loss, "f16")(W, X, loss_scale=1e-30),
    "loss_scale must be from": lambda: mpjax.grad(loss, "f16")(W, X, loss_scale=jnp.float32(1e-30)),
    "minimum must be from": lambda: mpjax.LossScale(minimum=1e-30),
    "has_aux must be True or False": lambda: mpjax.grad(loss, has_aux="no"),
    "donate must be True or False": lambda: mpjax.train_step(loss, donate="no"),
    r"value must be from 2\*\*-14": lambda: mpjax.LossScale(1e-30),
    r"got a dict. Pass mpjax.all_finite": lambda: mpjax.LossScale().adjust({"w": W}),
    "argnums takes whole numbers": lambda: mpjax.grad(loss, argnums=0.0)(W, X),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_explained(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()
