"""The benchmark of published models. Most of it needs the `published` extra."""

import importlib.util

import jax
import pytest

from benchmarks.published import __main__ as command
from benchmarks.published.models import MODELS
from benchmarks.steps.models import Form
from benchmarks.steps.variants import program

has_extra = importlib.util.find_spec("transformers") and importlib.util.find_spec("diffusers")
needs_extra = pytest.mark.skipif(not has_extra, reason='needs ".[published]"')
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # both libraries are retiring their Flax models


@needs_extra
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("variant", command.VARIANTS)
def test_each_step_has_half_products_and_float32_weights(name, variant):
    built = program(MODELS[name], variant, Form(small=True, depth=0))
    state, batch = built.shapes()
    assert {str(x.dtype) for x in jax.tree.leaves(state.params)} == {"float32"}
    lines = jax.jit(built.step).lower(state, batch).as_text().splitlines()
    assert any("bf16" in line for line in lines if "stablehlo.dot_general" in line or "stablehlo.convolution" in line)


@needs_extra
def test_the_gradient_of_bert_is_closer_to_float32_than_the_librarys():
    ours, theirs = command.errors(MODELS["bert"])
    assert 0 < ours < theirs < 0.1


def test_the_table_has_ratios_their_mean_and_the_worst(monkeypatch, capsys):
    figures = {MODELS["gpt2"]: ([1.0, 4.0], [1.0, 2.0]), MODELS["vit"]: ([2.0, 2.0], [1.0, 2.0])}
    monkeypatch.setattr(command, "LIBRARIES", ())
    monkeypatch.setattr(command.timing, "in_fresh_process", lambda _: ("gpu", "a card"))
    monkeypatch.setattr(command, "measured", lambda model, *_: figures[model])
    command.main(["GPT2,vit"])
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in capsys.readouterr().out.splitlines()]
    assert ["gpt2", "1.00 / 4.00 = 0.25", "1.00 / 2.00 = 0.50"] in rows
    assert ["geometric mean", "0.50", "0.50"] in rows and ["worst", "1.00", "0.50"] in rows


def test_a_missing_library_is_named(monkeypatch, capsys):
    monkeypatch.setattr(command, "LIBRARIES", ("jax", "absent_library"))
    with pytest.raises(SystemExit):
        command.main([])
    assert 'absent_library not found; pip install ".[published]"' in capsys.readouterr().err
