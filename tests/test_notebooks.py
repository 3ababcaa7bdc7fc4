import os
import pathlib

import pytest

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

ROOT = pathlib.Path(__file__).parents[1]
NEEDS = {"quick_start": ["sklearn"], "fine_tuning": ["huggingface_hub", "safetensors", "tokenizers"]}
each_notebook = pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)


@each_notebook
def test_no_outputs_are_stored(path):
    assert not any(cell.get("outputs") for cell in nbformat.read(path, 4).cells)


@pytest.mark.slow
@each_notebook
def test_runs_and_draws(path, monkeypatch):
    for module in ("ipykernel", "matplotlib", *NEEDS.get(path.stem, ())):
        pytest.importorskip(module)
    monkeypatch.setenv("MPJAX_SMALL", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "600")  # one of many days would overflow in the hub's HTTP client
    monkeypatch.delenv("MPLBACKEND", raising=False)

    notebook = nbclient.execute(nbformat.read(path, 4), cwd=str(path.parent), timeout=900)

    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in data for data in shown) >= 2
    if path.stem == "quick_start":  # its model is written in a cell, so a report names that cell
        assert any("In[2]:" in data.get("text/html", "") for data in shown)
