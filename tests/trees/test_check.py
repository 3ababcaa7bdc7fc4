import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import mpjax
from tests.trees.helpers import cpu, mixed_tree, reloaded_bfloat16, sharding


def failure(*args, **kwargs):
    with pytest.raises(mpjax.CheckError) as caught:
        mpjax.check_params(*args, **kwargs)
    return caught.value


def found(error):
    return [(o.path, o.kind, o.found) for o in error.offenders]


def test_every_other_float_dtype_is_reported():
    tree = {**mixed_tree(), "a": jnp.ones(1, jnp.bfloat16), "b": np.ones(1), "c": jnp.ones(1, jnp.float8_e4m3fn)}
    assert found(failure(tree)) == [
        ("a", "dtype", "bfloat16"),
        ("b", "dtype", "float64"),
        ("c", "dtype", "float8_e4m3fn"),
    ]
    assert mpjax.check_params(mpjax.to(tree, "f32")) is None


def test_dtype_and_placement_are_reported_apart_with_their_fixes():
    tree = {"n": jax.device_put(1, cpu(2)), "w": jax.device_put(jnp.ones(2, jnp.float16), cpu(1))}
    error = failure(tree, device="cpu:2")
    assert found(error) == [("w", "dtype", "float16"), ("w", "placement", "cpu:1")]
    scope = {"tree": tree, "mpjax": mpjax}
    for line in str(error).splitlines():
        if line.startswith("Fix: "):
            exec(line.removeprefix("Fix: "), scope)
    assert mpjax.check_params(scope["tree"], device="cpu:2") is None


def test_the_message_is_capped_and_the_exception_complete():
    error = failure([np.ones(1, np.float16)] * 100)
    assert isinstance(error, ValueError)
    assert len(str(error).splitlines()) < 15
    assert "92 more" in str(error)
    assert len(pickle.loads(pickle.dumps(error)).offenders) == 100


def test_several_models_and_their_statistics():
    variables = linen.BatchNorm(use_running_average=False).init(jax.random.key(0), jnp.ones((2, 2)))
    models = mpjax.to([variables, nnx.BatchNorm(2, rngs=nnx.Rngs(0))], "bf16", where="mean")
    assert [o.path for o in failure(models).offenders] == ["0/batch_stats/mean", "1/mean"]
    assert mpjax.check_params(models, where=lambda path, leaf: "mean" not in path) is None


def test_placements():
    x = jax.device_put(jnp.ones((4, 4)), sharding("x"))
    for device in ("cpu", sharding("x"), sharding("x", None)):
        mpjax.check_params(x, device=device)
    for device in ("GPU", "cuda:0", "cpu:0", cpu(0), sharding(), sharding(None, "x"), sharding("x", None, None)):
        assert [o.kind for o in failure(x, device=device).offenders] == ["placement"]
    assert "pinned_host" in str(failure(mpjax.to(x, "pinned_host"), device="cpu"))
    assert "pinned_host" in str(failure(mpjax.to(x, "pinned_host"), device=sharding("x")))
    assert "NumPy" in str(failure(np.ones(1, np.int32), None, "cpu"))


def test_a_tracer_has_a_dtype_but_no_placement():
    jax.eval_shape(mpjax.check_params, jnp.ones(2))
    with pytest.raises(mpjax.CheckError, match="Cannot know the placement"):
        jax.jit(lambda x: mpjax.check_params(x, device="cpu"))(jnp.ones(2))
    assert "Cannot know" in str(failure(jax.ShapeDtypeStruct((2,), jnp.float32), device="cpu"))


def test_raw_bytes_are_reported():
    assert found(failure({"w": reloaded_bfloat16()}, "bf16")) == [("w", "dtype", "raw 2-byte void")]


def test_warns_at_the_caller():
    with pytest.warns(UserWarning, match="w: float16, expected float32") as caught:
        mpjax.check_params({"w": np.ones(1, np.float16)}, on_error="warn")
    assert caught[0].filename == __file__
    with pytest.raises(ValueError, match="on_error"):
        mpjax.check_params({}, on_error="ignore")


@pytest.mark.parametrize(
    "call", [mpjax.check_params, mpjax.all_finite, mpjax.to_full_precision, mpjax.check_batch_sizes]
)
@pytest.mark.parametrize("kind", [dataclasses.make_dataclass("Holder", ["w"]), type("Holder", (dict,), {})])
def test_arrays_that_a_walk_cannot_see_are_refused_at_any_depth(call, kind):
    with pytest.raises(TypeError, match="cannot look inside a Holder"):
        call([jnp.ones(2), kind(w=jnp.ones(3, jnp.bfloat16))])
