"""The manual's examples run, its links lead somewhere, and its API page is complete."""

import re
from pathlib import Path

import pytest

import mpjax

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def blocks(page):
    return list(re.finditer(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("page", sorted(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    namespace = {"__name__": "__main__"}
    for block in blocks(page):
        lines_before = block.string[: block.start(1)].count("\n")
        exec(compile("\n" * lines_before + block[1], page, "exec"), namespace)
    assert namespace["mpjax"] is mpjax


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_api_page_lists_every_public_name():
    text = (ROOT / "docs/api.md").read_text()
    names = [*mpjax.__all__, *(f"{part}.{name}" for part in ("conv", "nnx") for name in getattr(mpjax, part).__all__)]
    assert [name for name in names if not re.search(rf"`{re.escape(name)}\b", text)] == []
