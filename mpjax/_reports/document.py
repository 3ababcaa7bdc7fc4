"""Draws a report's paragraphs and tables in a terminal and in a notebook. All text stays text in both."""

import abc
import dataclasses
import html
import io
import re
import shutil
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import rich.box
import rich.console
import rich.table
import rich.text

_PROSE_WIDTH = 110
# Mid tones, which can be read on a light page and on a dark one.
_COLOURS = {"good": ("green", "#2a9150"), "note": ("yellow", "#b8790a"), "bad": ("red", "#dc4040")}
_CELL = "padding:2px 10px;vertical-align:top;text-align:"


class Paragraph(NamedTuple):
    """Running text. The tone is `"title"`, `"code"`, `"good"`, `"note"`, `"bad"` or empty."""

    text: str
    tone: str = ""


class Row(NamedTuple):
    """The cells of one line of a table, and their tone."""

    cells: Sequence[str]
    tone: str = ""


class Table(NamedTuple):
    """A table. A heading that starts with `>` aligns its column to the right."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Row]


Block = Paragraph | Table


class Report(abc.ABC):
    """The views of a dataclass that can lay itself out as blocks."""

    @abc.abstractmethod
    def _blocks(self, full: bool) -> Iterator[Block]: ...

    def text(self, *, full: bool = False) -> str:
        """The report as `print` shows it. With `full`, no rows are merged or left out."""
        page = io.StringIO()
        width = shutil.get_terminal_size((240, 24)).columns
        console = rich.console.Console(file=page, width=width, color_system=None, force_jupyter=False)
        console.print(*_to_rich(self._blocks(full), console, width))
        return "\n".join(line.rstrip() for line in page.getvalue().splitlines())

    def html(self, *, full: bool = False) -> str:
        """The report as a notebook shows it. With `full`, no rows are merged or left out."""
        return f"<div>{''.join(map(_to_html, self._blocks(full)))}</div>"

    def to_dict(self) -> dict[str, Any]:
        """The report's fields as dicts, lists, strings and numbers, as `json.dumps` takes them."""
        return _plain(self)

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return self.html()

    def __rich_console__(self, console: Any, options: Any) -> Iterator[Any]:
        return _to_rich(self._blocks(False), console, options.max_width)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return {name: _plain(item) for name, item in value._asdict().items()}
    if dataclasses.is_dataclass(value) and not hasattr(value, "compute"):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, str | int | float | None) else repr(value)


def printable(text: str) -> str:
    """A name may hold a newline or a terminal's escape code."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def _to_rich(blocks: Iterator[Block], console: Any, width: int) -> Iterator[Any]:
    def styled(text: str, tone: str) -> rich.text.Text:
        style = _COLOURS[tone][0] if tone in _COLOURS else "bold" if tone == "title" else ""
        return rich.text.Text(printable(text), style)

    for block in blocks:
        if isinstance(block, Paragraph):
            text = styled(block.text, block.tone)
            lines = (
                [styled("    ", "") + text] if block.tone == "code" else text.wrap(console, min(width, _PROSE_WIDTH))
            )
            yield rich.console.Group(*lines)
            continue
        table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for heading in block.headings:
            right = heading.startswith(">")
            table.add_column(heading.lstrip(">"), justify="right" if right else "left", overflow="fold", no_wrap=right)
        for row in block.rows:
            table.add_row(*(styled(cell, row.tone) for cell in row.cells))
        yield rich.console.Group("", styled(block.title, "title"), table)


def _to_html(block: Block) -> str:
    def element(tag: str, text: str, tone: str, style: str) -> str:
        style += f";color:{_COLOURS[tone][1]}" if tone in _COLOURS else ";font-weight:bold" * (tone == "title")
        # The classes stop Jupyter from reading text between dollar signs, as in a regex, as mathematics.
        attributes = f'class="tex2jax_ignore mathjax_ignore" style="{style}"' if "$" in text else f'style="{style}"'
        return f"<{tag} {attributes}>{html.escape(printable(text))}</{tag}>"

    if isinstance(block, Paragraph):
        style = "margin:4px 0 4px 2em;white-space:pre-wrap" if block.tone == "code" else "margin:4px 0"
        return element("pre" if block.tone == "code" else "p", block.text, block.tone, style)
    styles = [_CELL + ("right;white-space:nowrap" if h.startswith(">") else "left") for h in block.headings]
    head = "".join(element("th", h.lstrip(">"), "", style) for h, style in zip(block.headings, styles))
    body = "".join(
        f"<tr>{''.join(element('td', cell, row.tone, style) for cell, style in zip(row.cells, styles))}</tr>"
        for row in block.rows
    )
    title = element("p", block.title, "title", "margin:12px 0 2px")
    return f'{title}<table style="border-collapse:collapse"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
