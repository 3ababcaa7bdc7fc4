import dataclasses
import html.parser
import io
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rich.console

import mpjax
from mpjax._reports.brevity import keep_patterns
from mpjax._reports.spectrum import Spectrum
from tests.reports.models import mlp_loss, normal, shaped, weights

ODD = '<b title="x">[bold]&amp;[/nope] $^$ \x1b[2J'
SHOWN = ODD.replace("\x1b", r"\x1b")


class Page(html.parser.HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def audited():
    params = weights(ODD, "last")
    params[ODD] *= 1e6
    return mpjax.audit(mlp_loss, "f16")(params, normal(0, 4, 16), loss_scale=1024)


@pytest.fixture
def pyplot():
    pytest.importorskip("matplotlib").use("agg")
    from matplotlib import pyplot

    yield pyplot
    pyplot.close("all")


def test_names_stay_text(audited):
    for report in (audited, mpjax.explain(mlp_loss)({ODD: shaped(16, 16)}, shaped(4, 16))):
        page = Page(report._repr_html_())
        assert SHOWN in page.texts and "b" not in page.tags
        assert SHOWN in str(report) and "\x1b" not in str(report)
        console = rich.console.Console(file=io.StringIO(), width=200)
        console.print(report)
        assert SHOWN in console.file.getvalue()


def test_hundreds_of_like_layers_fold_into_a_few_rows():
    params = {f"block_{i}": shaped(8, 8) for i in range(300)}
    report = mpjax.explain(mlp_loss, mpjax.Policy(keep="block_77$"))(params, shaped(4, 8))
    text = str(report)
    assert len(text.split("Kernels")[0].splitlines()) < 15 and "block_77 " in text and "block_{0-76,78-" in text
    assert Page(report.html(full=True).split("Kernels")[0]).tags.count("tr") == 301
    assert all(f"{name} " in report.text(full=True) for name in list(params)[::100])


def test_unlike_layers_are_cut_but_those_in_float32_stay():
    params = {a + b: shaped(8, 8) for a in "abcdefgh" for b in "abcdefgh"}
    text = str(mpjax.explain(mlp_loss, mpjax.Policy(keep="hg"))(params, shaped(4, 8)))
    assert len(text.split("Kernels")[0].splitlines()) < 45 and "\nhg " in text and "and 34 more products" in text


def test_a_narrow_terminal(audited, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    for report in (audited, mpjax.explain(mlp_loss)(weights("a"), shaped(4, 16))):
        assert max(map(len, str(report).splitlines())) <= 60


@pytest.mark.parametrize("seed", range(5))
def test_the_estimate_of_underflow_matches_real_rounding(seed):
    rng = np.random.default_rng(seed)
    x = (rng.normal(size=10_000) * np.exp(rng.normal(size=10_000)) * 10 ** rng.uniform(-9, -6)).astype(np.float32)
    spectrum = Spectrum()
    spectrum.add(x)
    for scale in (1, 4):
        real = np.linalg.norm((x * scale).astype(np.float16) - x * scale) / np.linalg.norm(x * scale)
        assert spectrum.lost(scale) == pytest.approx(real, rel=0.2)


def test_magnitudes_plot(audited, pyplot):
    figure = audited.plot()
    figure.canvas.draw()
    values, gradients = figure.axes
    assert [label.get_text() for label in values.get_yticklabels()] == [SHOWN, "last"]
    assert values.get_xlim()[0] < 6e-8 and values.get_xlim()[1] > audited.layers[0].result.high
    assert gradients.lines[0].get_xdata()[1] == pytest.approx(1024 * audited.layers[1].gradient.median)


@pytest.mark.parametrize("stacked", [False, True])
def test_loss_scale_plot(pyplot, stacked):
    steps = [(2.0, 1, 8.0), (1.5, 0, 4.0), (np.nan, 3, 4.0), (1.0, 0, 4.0)]
    infos = [mpjax.StepInfo(loss, None, reason > 0, reason, scale, 0.0) for loss, reason, scale in steps]
    figure = mpjax.plot_loss_scale(jax.tree.map(lambda *xs: jnp.array(xs), *infos) if stacked else iter(infos))
    figure.canvas.draw()
    drawn = {line.get_label(): line.get_xydata().tolist() for line in figure.axes[1].lines}
    assert drawn["overflow (1)"] == [[0, 8]] and drawn["nonfinite loss (1)"] == [[2, 4]]
    assert figure.axes[1].lines[0].get_ydata().tolist() == [8, 4, 4, 4]


@pytest.mark.parametrize("infos", [[], [1.0, 2.0], None])
def test_loss_scale_plot_refuses_other_things(infos):
    with pytest.raises(TypeError, match="StepInfo of each step"):
        mpjax.plot_loss_scale(infos)


def test_a_missing_matplotlib_names_the_extra(audited, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"mpjax\[plot\]"):
        audited.plot()


@pytest.mark.slow
def test_importing_mpjax_leaves_matplotlib_alone():
    code = "import sys, mpjax; print('matplotlib' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize("seed", range(5))
def test_keep_patterns_match_their_layers_and_no_others(seed):
    rng = np.random.default_rng(seed)
    parts = ["h_", "1", "10", "01", "/", ".", "fc", "[", "->", "$"]
    names = {"".join(rng.choice(parts, rng.integers(5))) for _ in range(300)}
    layers = [name for name in sorted(names) if rng.random() < 0.5]
    patterns = list(keep_patterns(layers, names))
    assert {name for name in names if any(re.search(pattern, name) for pattern in patterns)} == set(layers)


def test_loss_scale_plot_counts_nested_scans_but_not_replicas(pyplot):
    def info(step):
        return mpjax.StepInfo(1.0 * step, None, step % 4 == 3, (step % 4 == 3) * 1, 8.0 + 0 * step, 0.0)

    nested = info(jnp.arange(80).reshape(20, 4))
    replicated = jax.pmap(info)(jnp.tile(jnp.arange(80), (4, 1)))
    each = [jax.pmap(info)(jnp.full(4, step)) for step in range(80)]
    for infos in (nested, replicated, each, jax.device_get(each), [info(row) for row in jnp.arange(80).reshape(2, 40)]):
        assert mpjax.plot_loss_scale(infos).axes[0].get_title() == "20 of 80 steps skipped"


def test_a_deep_model_has_its_overflows_labelled_and_its_fault_marked(audited, pyplot):
    bad, good = audited.layers[0], dataclasses.replace(audited.layers[1], values_peak=1, gradient_peak=1)
    layers = [dataclasses.replace(bad if i in (70, 93, 95) else good, layer=f"h_{i}") for i in range(100)]
    leaves = [audited.gradients[0]._replace(path=f"h_{i}", error=np.inf) for i in range(100)]
    fault = dataclasses.replace(audited.fault, layer="h_70")
    report = dataclasses.replace(audited, layers=tuple(layers), gradients=tuple(leaves), fault=fault)
    figure = report.plot()
    labels = {label.get_text(): label.get_color() for label in figure.axes[0].get_yticklabels()}
    assert labels == {"h_{0-69,71-92,94,96-99}": "black", "h_70": "C3", "h_{93,95}": "C3"}
    assert "first overflow" in [text.get_text() for text in figure.legends[0].get_texts()]
    assert "100 of 100 leaves are not finite" in str(report) and "h_{70,93,95}" in str(report)
