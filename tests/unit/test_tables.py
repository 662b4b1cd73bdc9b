"""The four table formats, and their escaping of users' text."""

import csv
import io

import pytest
from markdown_it import MarkdownIt

from jaxrobust.tables import Table, format_csv, format_latex, format_markdown, format_terminal

MARKUP = "[a]|<b>*x*_$\\input{y}%&"
TABLE = Table(["name", "k"], [["long name", 5], [None, 10]], "Title", ["A note."], ["k"])


def test_format_terminal_aligns_columns_between_title_and_notes():
    expected = ["Title", "name        k", "long name   5", "           10", "A note."]
    assert format_terminal(TABLE).splitlines() == expected


def test_format_terminal_keeps_indentation_without_header():
    assert format_terminal(Table([], [["all", "1.50"], ["  a", "007"]])) == "all  1.50\n  a  007"


def test_format_terminal_adds_header_rule_on_request():
    assert set(format_terminal(TABLE, header_rule=True).splitlines()[2]) == {"-", " "}


@pytest.mark.parametrize(
    "format_table", [format_terminal, format_markdown, format_latex, format_csv]
)
def test_every_format_escapes_control_characters(format_table):
    text = "a\x1b[2J"
    assert "\x1b" not in format_table(Table([text], [[text]], text, [text]))


def test_format_markdown_renders_markup_as_text():
    markdown = format_markdown(Table(["name"], [[MARKUP]], MARKUP, [MARKUP]))
    tokens = MarkdownIt().enable("table").parse(markdown)
    inline = [[(child.type, child.content) for child in token.children or ()] for token in tokens]
    assert inline.count([("text", MARKUP)]) == 3


def test_format_latex_escapes_markup():
    latex = format_latex(Table(["name"], [[MARKUP]]))
    assert r"{[}a{]}\textbar{}\ensuremath{<}b" in latex
    assert r"\_\$\textbackslash{}input\{y\}\%\&" in latex


def test_format_latex_uses_booktabs_rules_and_caption():
    latex = format_latex(TABLE)
    assert all(f"\\{name}rule" in latex for name in ("top", "mid", "bottom"))
    assert r"\caption{Title. A note.}" in latex


def test_format_csv_quotes_formulas_but_not_negative_numbers():
    text = format_csv(Table(["a", "b", "c", "d"], [["=1+2", " @x", -1.5, None]], "Title"))
    assert list(csv.reader(io.StringIO(text))) == [list("abcd"), ["'=1+2", "' @x", "-1.5", ""]]
