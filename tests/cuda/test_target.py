"""What a lowering rule knows of its card, and what each card is given."""

import types

import jax
import jax.numpy as jnp
import pytest

from benchmarks.steps import cards
from mpjax._transform.ops.define import define
from mpjax._transform.ops.target import Target


def seen_when_lowering(sharding=None, platform="cuda"):
    seen = []
    probe = define("probe", jnp.negative, lambda x: x, backend=lambda target, _: seen.append(target))
    jax.jit(probe.bind).trace(jax.ShapeDtypeStruct((8,), "float32", sharding=sharding)).lower(
        lowering_platforms=(platform,)
    )
    return seen[0]


@pytest.mark.cuda
@pytest.mark.parametrize("card", cards.CARDS)
def test_a_lowering_sees_its_card(card):
    one = seen_when_lowering(jax.sharding.make_single_device_sharding(cards.devices(card)[0]))
    two = seen_when_lowering(jax.NamedSharding(jax.sharding.Mesh(cards.devices(card, 1, 2), "x"), jax.P("x")))
    assert one.capability == two.capability == cards.CARDS[card].capability
    assert (one.partitioned, two.partitioned) == (False, True)
    assert (9, 8) <= one.cudnn < (20,)


def test_a_program_for_another_machine_is_for_an_h100():
    if jax.default_backend() == "cpu":
        assert seen_when_lowering().capability == (9, 0)
    assert not seen_when_lowering(platform="tpu").takes_attention(64, False)


@pytest.mark.parametrize(
    ("names", "capability"),
    [(["12.0", "12.0"], (12, 0)), (["9.0", "12.0"], (8, 9)), (["9.0", "7.5"], (7, 5)), (["gfx942"], (9, 0))],
)
def test_mixed_cards_get_what_all_can_do(names, capability):
    devices = [types.SimpleNamespace(compute_capability=name) for name in names]
    assert Target.of_cards(devices, "cuda").capability == capability


@pytest.mark.parametrize(
    ("capability", "cudnn", "plain", "with_bias_gradient"),
    [
        ((7, 5), (9, 23, 0), [], []),
        ((8, 0), (9, 23, 0), [64, 128], [64, 128]),
        ((9, 0), (9, 8, 0), [64, 128, 192, 256], [64, 128, 192, 256]),
        ((9, 0), (9, 10, 1), [], []),
        ((9, 0), (), [], []),
        ((10, 0), (9, 22, 0), [64, 128], [64, 128]),
        ((10, 0), (9, 23, 0), [64, 128, 256], [64, 128]),
        ((10, 3), (9, 10, 2), [], []),
        ((12, 0), (9, 23, 0), [64, 128], [64, 128]),
    ],
)
def test_head_sizes(capability, cudnn, plain, with_bias_gradient):
    target = Target("cuda", capability, cudnn=cudnn)
    taken = [[size for size in (64, 128, 192, 256, 264) if target.takes_attention(size, g)] for g in (False, True)]
    assert taken == [plain, with_bias_gradient]


@pytest.mark.parametrize(
    ("capability", "half", "fp8", "advice"),
    [
        ((6, 0), jnp.float16, False, '"f32"'),
        ((7, 5), jnp.bfloat16, False, '7.5.*run in float32.*"f16"'),
        ((7, 5), jnp.bfloat16, True, 'or FP8.*"f16"'),
        ((8, 6), jnp.bfloat16, True, 'no FP8.*"bf16"'),
    ],
)
def test_a_card_without_the_tensor_cores_names_a_better_policy(capability, half, fp8, advice):
    with pytest.warns(UserWarning, match=advice):
        Target("cuda", capability).warn_if_unaccelerated(half, fp8)
