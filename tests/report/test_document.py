import re
from collections import Counter
from html.parser import HTMLParser

import pytest

from ramp_study.report.document import (
    BulletList,
    Cell,
    Command,
    Details,
    Document,
    Paragraph,
    Plot,
    Section,
    Table,
    Verdict,
    render_document,
)
from ramp_study.report.plots import make_plot

MARKUP = '"><script>alert(1)</script>|[x](y)\x1b[2J$\\frac$\n# z'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tag_counts, self.targets, self.ids = Counter(), [], set()
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tag_counts[tag] += 1
        self.targets += [value for name, value in attributes if name.endswith(("href", "src"))]
        self.ids |= {value for name, value in attributes if name == "id"}


def make_markup_document():
    table = Table([MARKUP] * 3, [[MARKUP, MARKUP, Cell(MARKUP, MARKUP)]], MARKUP, MARKUP, "grouped")
    plot = make_plot(MARKUP, MARKUP, "x", "$\\frac$ <script>", lambda axes: axes.plot([0, 1], label=MARKUP))
    lists = [BulletList([MARKUP], style) for style in ("plain", "warning")]
    blocks = [Paragraph(MARKUP), *lists, Verdict(MARKUP, [MARKUP], True), table, plot, Details(MARKUP, [table])]
    return Document(MARKUP, [Section(MARKUP, blocks) for _ in range(3)])


def test_html_escapes_every_text_and_links_each_section():
    text = render_document(make_markup_document(), "html")
    page = Page(text)
    assert (page.tag_counts["script"], page.tag_counts["svg"], "\x1b" in text) == (0, 3, False)
    sections = [target[1:] for target in page.targets if target.startswith("#section")]
    assert len(set(sections)) == 3
    assert set(sections) <= page.ids


def test_markdown_escapes_every_text():
    text = render_document(make_markup_document(), "markdown")
    assert not re.search(r"(?<!\\)[<\[$]|^# z|\x1b", text, re.MULTILINE)
    assert {len(re.findall(r"(?<!\\)\|", line)) for line in text.splitlines() if line.startswith("|")} == {4}


def test_text_escapes_control_characters():
    text = render_document(Document(MARKUP, [*make_markup_document().blocks, Command(MARKUP)]), "text")
    assert all(line.isprintable() and not line.startswith("# z") for line in text.split("\n"))


@pytest.mark.parametrize("document_format", ["text", "markdown"])
def test_render_document_omits_plots_details_and_sections_left_empty(document_format):
    html_only = [Plot("hidden", "", pytest.fail), Details("hidden", [Paragraph("hidden")])]
    empty = [BulletList([]), Table(["hidden"], [], "hidden")]
    document = Document("Title", [Section("hidden", [*html_only, *empty]), Paragraph("shown")])
    assert re.findall("[a-z]+", render_document(document, document_format).lower()) == ["title", "shown"]


def test_text_table_aligns_columns_groups_rows_and_drops_empty_columns():
    rows = [["a", "x", "", "1"], ["a", "longer", "", "2"], ["b", "x", "", "3"]]
    table = Table(["Group", "Name", "Empty", "Value"], rows, layout="grouped")
    expected = ["  Name    Value", "a", "  x       1", "  longer  2", "b", "  x       3"]
    assert render_document(Document("", [table]), "text").splitlines() == expected
