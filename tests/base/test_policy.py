import dataclasses
import pickle
import re

import jax
import jax.numpy as jnp
import jmp
import pytest
from flax import nnx

from mpjax import Policy
from mpjax._base.paths import path_name
from mpjax._base.policy import as_policy


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (" BF16 ", Policy()),
        (jnp.float16, Policy("f16")),
        ("mixed_float16", Policy("f16")),
        ("bf16-mixed", Policy()),
        ("16-mixed", Policy("f16")),
        ("p=f32,c=bf16,o=f32", Policy(output="f32")),
        ("Params = bfloat16, Compute = half,", Policy("f16", "bf16")),
        (jmp.get_policy("p=f32,c=f16,o=f32"), Policy("f16", output="f32")),
    ],
)
def test_what_stands_for_a_policy(given, expected):
    assert as_policy(given) == expected
    assert hash(as_policy(given)) == hash(expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: as_policy("int8"), "compute must be one of"),
        (lambda: as_policy(None), "compute must be one of"),
        (lambda: as_policy("x=f32,c=f16"), "not one of p="),
        (lambda: as_policy("c=f16,c=bf16"), "second time"),
        (lambda: as_policy("p=f32"), "no compute dtype"),
        (lambda: Policy(param="f16"), "updates vanish"),
        (lambda: Policy(keep="*head"), "not a valid regex"),
        (lambda: Policy(keep=[""]), "non-empty"),
        (lambda: Policy(keep=3), "regexes"),
        (lambda: Policy(fuse="yes"), "fuse must be"),
    ],
)
def test_bad_policies(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_is_a_frozen_value():
    policy = Policy("fp8", keep=["head", re.compile("router", re.IGNORECASE)], fuse=False)
    assert policy.keep == ("head", "(?i)router")
    assert (policy.fp8, policy.half) == (True, jnp.bfloat16)
    assert pickle.loads(pickle.dumps(policy)) == policy == eval(repr(policy))
    assert dataclasses.replace(policy, compute="f16").half == jnp.float16
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.compute = "f16"


def test_casts_agree_with_jmp_and_take_a_policy_through_jit():
    text = "p=bfloat16,c=float16,o=float32"
    tree = {"a": jnp.full(2, 1 / 3), "b": jnp.full(2, 0.1, jnp.bfloat16), "n": jnp.array(257)}
    for method in ("cast_to_compute", "cast_to_param", "cast_to_output"):
        ours = jax.jit(lambda policy, tree, method=method: getattr(policy, method)(tree))(as_policy(text), tree)
        for name, theirs in getattr(jmp.get_policy(text), method)(tree).items():
            assert ours[name].dtype == theirs.dtype
            assert jnp.array_equal(ours[name], theirs)
    assert Policy().cast_to_output(tree) is tree


def test_nnx_paths_end_in_the_variable_name():
    model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    for tree in (model, nnx.state(model)):
        assert [path_name(path) for path, _ in jax.tree.leaves_with_path(tree)] == ["layers/0/bias", "layers/0/kernel"]
