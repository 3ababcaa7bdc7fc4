import functools
import re
import runpy
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mpjax
from mpjax._demo.cli import main
from mpjax._demo.model import VOCABULARY, Transformer
from mpjax._demo.text import passages
from mpjax._demo.train import CONTEXT, train
from mpjax._transform.ops import fp8


def test_the_demo_ends_with_a_table_and_a_word_on_cpus(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["mpjax", "F16", "--steps", "3"])
    runpy.run_module("mpjax", run_name="__main__")
    text = " ".join(capsys.readouterr().out.split())
    assert re.search(r"held-out loss . skipped steps . step time . memory", text)
    assert re.search(r"f16 . \d\.\d{4} . 0 . [\d.]+ ms . [\d.]+ MiB", text)
    assert "A CPU gains no speed" in text


@pytest.mark.parametrize(("arguments", "message"), [(["int4"], "compute must be"), (["--steps", "0"], "at least 1")])
def test_bad_arguments(capsys, arguments, message):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err


def test_held_out_text_is_not_trained_on():
    training, held_out = ({row.tobytes() for row in rows} for rows in passages(CONTEXT + 1))
    assert len(held_out) > 200
    assert held_out.isdisjoint(training)


@functools.cache
def float32_losses():
    return [train("f32", steps=300, seed=seed).held_out_loss for seed in range(3)]


@pytest.mark.slow
def test_the_transformer_learns_more_than_pairs_of_letters():
    training, held_out = passages(CONTEXT + 1)
    counts = np.full((VOCABULARY, VOCABULARY), 0.01)
    np.add.at(counts, (training[:, :-1], training[:, 1:]), 1)
    bigram = -np.log(counts / counts.sum(1, keepdims=True))[held_out[:, :-1], held_out[:, 1:]].mean()
    assert max(float32_losses()) < bigram - 0.1


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["bf16", "f16"])
def test_half_precision_is_within_the_spread_between_seeds(policy):
    result = train(policy, steps=300)
    assert 0 < abs(result.held_out_loss - float32_losses()[0]) <= np.ptp(float32_losses())
    assert result.skipped <= 3


@pytest.mark.slow
def test_bfloat16_storage_is_within_two_percent():
    assert train(mpjax.Policy(param="bf16"), steps=300).held_out_loss == pytest.approx(float32_losses()[0], rel=0.02)


@pytest.mark.slow
def test_fp8_is_within_two_percent(monkeypatch):
    monkeypatch.setattr(fp8, "MIN_RATIO", 1)  # or this model would be too small to use it
    network, tokens = Transformer(), jnp.zeros((16, CONTEXT), int)
    shapes = jax.eval_shape(network.init, jax.random.key(0), tokens)
    program = jax.jit(mpjax.value_and_grad(lambda p: jax.nn.logsumexp(network.apply(p, tokens)), "fp8")).lower(shapes)
    assert "f8E4M3FN" in program.as_text() and "f8E5M2" in program.as_text()
    found = train("fp8", steps=300).held_out_loss
    assert found != train("bf16", steps=300).held_out_loss
    assert found == pytest.approx(float32_losses()[0], rel=0.02)
