"""Every loss of optax, on the result of a projection."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from optax import losses

from tests.ecosystem.helpers import assert_layer_like_float32, assert_like_float32
from tests.transform.helpers import fusions, normal

SHAPE = (6, 8)
LABELS = np.array([1, 3, 1, 7, 3, 7])
ONE_HOT = np.eye(8, dtype=np.float32)[LABELS]
SOFT = ONE_HOT * 0.6 + 0.05
TARGETS = normal(5, *SHAPE)


def against(targets, prepare=lambda x: x):
    return lambda loss, x: loss(prepare(x), targets)


def ctc(loss, x):
    """The forward probabilities hold a stand-in for minus infinity, which would dominate the comparison."""
    return jax.tree.leaves(loss(x[None], jnp.zeros((1, 6)), LABELS[None, :3], jnp.zeros((1, 3))))[0]


CASES = {
    **dict.fromkeys(["cosine_distance", "cosine_similarity", "huber_loss"], against(TARGETS)),
    **dict.fromkeys(["l2_loss", "log_cosh", "squared_error"], against(TARGETS)),
    **dict.fromkeys(["hinge_loss", "perceptron_loss"], against(2 * ONE_HOT - 1)),
    **dict.fromkeys(["binary_dice_loss", "dice_loss", "multiclass_generalized_dice_loss"], against(ONE_HOT)),
    **dict.fromkeys(["poly_loss_cross_entropy", "ranking_softmax_loss", "sparsemax_loss"], against(ONE_HOT)),
    **dict.fromkeys(["safe_softmax_cross_entropy", "softmax_cross_entropy"], against(SOFT)),
    **dict.fromkeys(["sigmoid_binary_cross_entropy", "sigmoid_focal_loss"], against(ONE_HOT)),
    **dict.fromkeys(["multiclass_hinge_loss", "multiclass_perceptron_loss"], against(LABELS)),
    **dict.fromkeys(["multiclass_sparsemax_loss", "softmax_cross_entropy_with_integer_labels"], against(LABELS)),
    **dict.fromkeys(
        ["convex_kl_divergence", "generalized_kl_divergence", "kl_divergence"], against(SOFT, jax.nn.log_softmax)
    ),
    **dict.fromkeys(["ctc_loss", "ctc_loss_with_forward_probs"], ctc),
    "kl_divergence_with_log_targets": against(np.log(SOFT), jax.nn.log_softmax),
    "make_fenchel_young_loss": lambda make, x: make(jax.nn.logsumexp)(x, SOFT),
    "ntxent": lambda loss, x: loss(x, LABELS, temperature=0.5),
    "smooth_labels": lambda smooth, x: losses.softmax_cross_entropy(x, smooth(ONE_HOT, 0.1)),
    "triplet_margin_loss": lambda loss, x: loss(x, TARGETS, -TARGETS),
}

# CTC and the multiclass losses select with one-hots, and NT-Xent asks for the highest precision.
KEPT = dict.fromkeys(["ntxent", "multiclass_hinge_loss", "multiclass_perceptron_loss"], 1)
KEPT |= dict.fromkeys(["ctc_loss", "ctc_loss_with_forward_probs", "multiclass_sparsemax_loss"], 2)


def test_every_loss_is_covered():
    assert {name for name, value in vars(losses).items() if callable(value) and name[0] != "_"} <= CASES.keys()


@pytest.mark.filterwarnings("ignore:.*convex_kl_divergence:DeprecationWarning")
@pytest.mark.parametrize("name", CASES)
def test_loss(name):
    assert_layer_like_float32(lambda _, x: CASES[name](getattr(losses, name), x), {}, SHAPE, kept=KEPT.get(name))


@pytest.mark.parametrize(
    ("name", "policy"),
    [
        ("softmax_cross_entropy_with_integer_labels", "bf16"),
        ("softmax_cross_entropy", "f16"),
        ("poly_loss_cross_entropy", "bf16"),
        ("kl_divergence", "bf16"),
    ],
)
def test_loss_over_a_vocabulary(name, policy):
    labels = np.random.default_rng(0).integers(1024, size=256)

    def forward(params, labels):
        logits = params[0] @ params[1]
        targets = labels if "integer" in name else losses.smooth_labels(jax.nn.one_hot(labels, 1024), 0.1)
        return getattr(losses, name)(jax.nn.log_softmax(logits) if "kl" in name else logits, targets)

    params = normal(0, 256, 8), normal(1, 8, 1024, scale=0.3)
    assert fusions(lambda *args: forward(*args).mean(), params, labels)
    assert_like_float32(forward, params, labels, policy=policy)
