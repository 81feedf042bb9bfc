"""The document model that every report builds, and its text, Markdown and HTML renderers.

All text in a document is plain text. Each renderer escapes it, so a label or a GPU name cannot become markup.
"""

import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

from ramp_study.core.text import escape_unprintable

DocumentFormat = Literal["text", "markdown", "html"]

SIMULATED_WARNING = "SIMULATED: these results come from a model, not from a GPU."
_TEXT_WIDTH = 100
_MAX_NARROW_CELL = 16  # characters
_TEXT_BULLETS = {"plain": "-", "warning": "!", "advice": ">", "limit": "?"}


@dataclass(frozen=True)
class Paragraph:
    text: str
    style: Literal["plain", "lead", "note"] = "plain"


@dataclass(frozen=True)
class BulletList:
    """The style "limit" is for what the source cannot answer. An empty list is not rendered."""

    items: Sequence[str]
    style: Literal["plain", "warning", "advice", "limit"] = "plain"


@dataclass(frozen=True)
class Command:
    """A shell command, which is never wrapped."""

    text: str


@dataclass(frozen=True)
class Verdict:
    text: str
    reasons: Sequence[str]
    is_good: bool


class Cell(NamedTuple):
    """A table cell with emphasis. Only HTML shows more than `text`."""

    text: str
    detail: str = ""  # a second line
    shade: float = 0.0  # for a heat map, 0 to 1
    is_strong: bool = False


@dataclass(frozen=True)
class Table:
    """A table without rows is not rendered, and neither is a column whose cells are all empty.

    Attributes:
        layout: "grouped" turns the first column into subheadings, except in Markdown. A "matrix" keeps its columns
            on a narrow screen.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]
    title: str = ""
    caption: str = ""
    layout: Literal["plain", "grouped", "matrix"] = "plain"

    @property
    def is_wide(self) -> bool:
        """Whether a narrow screen must show each row as a block."""
        rows = [row[1:] if self.layout == "grouped" else row for row in self.get_cells()[1]]
        has_long_value = any(len(cell.text) > _MAX_NARROW_CELL for row in rows for cell in row[1:])
        return self.layout != "matrix" and len(rows[0]) > (2 if has_long_value else 3)

    def get_cells(self) -> tuple[list[str], list[list[Cell]]]:
        """Return the header and the rows of the columns that are rendered."""
        rows = [[cell if isinstance(cell, Cell) else Cell(cell) for cell in row] for row in self.rows]
        kept = [index for index in range(len(self.header)) if any(row[index].text for row in rows)]
        return [self.header[index] for index in kept], [[row[index] for index in kept] for row in rows]


class LegendEntry(NamedTuple):
    label: str
    colour: str
    symbol: str  # a CSS border style, "area" or "marker"


class Image(NamedTuple):
    svg: str
    legend: Sequence[LegendEntry]


@dataclass(frozen=True)
class Plot:
    """Only HTML shows a plot, and so calls `render`."""

    title: str
    caption: str
    render: Callable[[], Image]
    is_wide: bool = False


@dataclass(frozen=True)
class Details:
    """Collapsed blocks, which only HTML shows."""

    title: str
    blocks: "Sequence[Block]"


@dataclass(frozen=True, eq=False)
class Section:
    """A section with nothing to show in a format is not rendered. HTML lists the top-level ones as its contents."""

    title: str
    blocks: "Sequence[Block]"


Block = Paragraph | BulletList | Command | Verdict | Table | Plot | Details | Section


@dataclass(frozen=True)
class Document:
    title: str
    blocks: Sequence[Block]
    is_simulated: bool = False


def render_document(document: Document, document_format: DocumentFormat) -> str:
    blocks = list(_select_visible(document.blocks, document_format))
    if document_format == "html":
        return _render_html(document, blocks)
    if document_format == "markdown":
        warnings = [f"**{SIMULATED_WARNING}**"] if document.is_simulated else []
        return "\n\n".join([f"# {_escape_markdown(document.title)}", *warnings, *_render_markdown(blocks, 2)]) + "\n"
    heading = [SIMULATED_WARNING] if document.is_simulated else []
    lines = [*heading, document.title, *_render_text(blocks)]
    return "\n".join(map(escape_unprintable, lines)).strip("\n")


def _select_visible(blocks: Sequence[Block], document_format: DocumentFormat) -> Iterator[Block]:
    for block in blocks:
        match block:
            case Plot() | Details() if document_format != "html":
                pass
            case Paragraph(text="") | BulletList(items=[]) | Table(rows=[]):
                pass
            case Section() | Details():
                if children := list(_select_visible(block.blocks, document_format)):
                    yield type(block)(block.title, children)
            case _:
                yield block


def _render_text(blocks: Sequence[Block]) -> Iterator[str]:
    """Yield lines. A list stays attached to the heading, paragraph or list before it."""
    for previous, block in zip([None, *blocks], blocks, strict=False):
        is_attached = isinstance(block, BulletList | Command) and not isinstance(previous, Table | Section)
        if isinstance(block, Section) or (previous and not is_attached):
            yield ""
        match block:
            case Section():
                yield block.title
                yield from _render_text(block.blocks)
            case Paragraph():
                yield from _wrap_text(block.text)
            case BulletList():
                yield from _render_text_bullets(block.items, _TEXT_BULLETS[block.style])
            case Command():
                yield f"  {block.text}"
            case Verdict():
                yield from _wrap_text(block.text)
                yield from _render_text_bullets(block.reasons, "-")
            case Table():
                yield from _wrap_text(block.title)
                yield from _render_text_table(block)
                yield from _wrap_text(block.caption)


def _wrap_text(text: str, first_indent: str = "", indent: str = "") -> list[str]:
    wrapper = textwrap.TextWrapper(_TEXT_WIDTH, first_indent, indent, break_on_hyphens=False, break_long_words=False)
    return wrapper.wrap(escape_unprintable(text))


def _render_text_bullets(items: Sequence[str], bullet: str) -> list[str]:
    return [line for item in items for line in _wrap_text(item, f"  {bullet} ", "    ")]


def _render_text_table(table: Table) -> Iterator[str]:
    header, cells = table.get_cells()
    rows = [[escape_unprintable(text) for text in row] for row in (header, *([c.text for c in row] for row in cells))]
    groups = [row.pop(0) if table.layout == "grouped" else "" for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for index, row in enumerate(rows):
        if table.layout == "grouped" and index and (index == 1 or groups[index] != groups[index - 1]):
            yield groups[index]
        yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#~$@])", r"\\\1", escape_unprintable(text))


def _render_markdown(blocks: Sequence[Block], level: int) -> Iterator[str]:
    """Yield chunks, to be separated by blank lines."""
    for block in blocks:
        match block:
            case Section():
                yield f"{'#' * level} {_escape_markdown(block.title)}"
                yield from _render_markdown(block.blocks, level + 1)
            case Paragraph():
                yield _escape_markdown(block.text)
            case BulletList(style="warning"):
                yield from (f"**{_escape_markdown(item)}**" for item in block.items)
            case BulletList():
                yield _render_markdown_bullets(block.items)
            case Command():
                yield f"    {escape_unprintable(block.text)}"
            case Verdict():
                yield f"**{_escape_markdown(block.text)}**"
                if block.reasons:
                    yield _render_markdown_bullets(block.reasons)
            case Table():
                if block.title:
                    yield f"**{_escape_markdown(block.title)}**"
                header, cells = block.get_cells()
                rows = [header, ["---"] * len(header), *([cell.text for cell in row] for row in cells)]
                yield "\n".join(f"| {' | '.join(map(_escape_markdown, row))} |" for row in rows)
                if block.caption:
                    yield _escape_markdown(block.caption)


def _render_markdown_bullets(items: Sequence[str]) -> str:
    return "\n".join(f"- {_escape_markdown(item)}" for item in items)


def _group_by_kind(blocks: Sequence[Block]) -> list[tuple[str, list[Block]]]:
    """Return runs of blocks of one type, so that neighbouring plots and matrices can share a row."""

    def get_kind(block: Block) -> str:
        return "Matrix" if isinstance(block, Table) and block.layout == "matrix" else type(block).__name__

    return [(kind, list(group)) for kind, group in groupby(blocks, get_kind)]


def _render_html(document: Document, blocks: Sequence[Block]) -> str:
    import jinja2  # imported here, so that only HTML pays for it

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # Markup, which is a subclass of str, is already rendered.
        finalize=lambda value: escape_unprintable(value) if type(value) is str else value,
    )
    return environment.get_template("document.html").render(
        title=document.title,
        warning=SIMULATED_WARNING if document.is_simulated else None,
        blocks=blocks,
        sections=[block for block in blocks if isinstance(block, Section)],
        group_by_kind=_group_by_kind,
    )
