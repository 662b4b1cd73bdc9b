"""One table model and its four output formats.

Tables hold users' text, such as directory and class names. Every format escapes it, so that it
cannot act as a terminal control sequence, as markup or as a spreadsheet formula.
"""

import csv
import dataclasses
import io
import re
from collections.abc import Callable, Collection, Sequence

from tabulate import LATEX_ESCAPE_RULES, tabulate

type TableCell = str | int | float | None

_LATEX_ESCAPES = LATEX_ESCAPE_RULES | {
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "∞": r"\ensuremath{\infty}",
    "ℓ": r"\ensuremath{\ell}",
    "₂": r"\ensuremath{_2}",
}
_MARKDOWN_SPECIAL_CHARACTER = re.compile(r"([\\`*_\[\]<>|&~$#])")
_FORMULA_PREFIXES = ("=", "+", "-", "@")


@dataclasses.dataclass(frozen=True)
class Table:
    """The contents of a table, independent of the output format.

    Attributes:
        header: The column names. Only `format_terminal` accepts a table without any.
        rows: One cell per column in each row. None is an empty cell.
        title: Shown above the table, or in its caption.
        notes: Lines shown below the table, or in its caption.
        right_aligned: The names of the columns that are aligned to the right.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[TableCell]]
    title: str = ""
    notes: Sequence[str] = ()
    right_aligned: Collection[str] = ()


def format_terminal(table: Table, *, header_rule: bool = False) -> str:
    """Returns the title, aligned columns and notes as plain text, without a final newline.

    Args:
        table: The table.
        header_rule: Whether a line of dashes separates the header from the rows.

    >>> print(format_terminal(Table(["k", "top-1"], [[10, "65%"]], right_aligned=["k"])))
     k  top-1
    10  65%
    """
    grid = _format_grid(table, "simple" if header_rule else "plain", escape_control_characters)
    title = escape_control_characters(table.title)
    return "\n".join(filter(None, [title, grid, *map(escape_control_characters, table.notes)]))


def format_markdown(table: Table) -> str:
    """Returns the title, a GitHub-flavored table and the notes as Markdown paragraphs."""
    grid = _format_grid(table, "github", escape_markdown)
    paragraphs = [escape_markdown(table.title), grid, *map(escape_markdown, table.notes)]
    return "\n\n".join(filter(None, paragraphs))


def format_latex(table: Table) -> str:
    """Returns a `table` float that needs booktabs. Its caption holds the title and the notes."""
    grid = _format_grid(table, "latex_raw", _escape_latex)
    for rule in ("top", "mid", "bottom"):
        grid = grid.replace("\\hline", f"\\{rule}rule", 1)
    title = f"{table.title}." if table.title else ""
    caption = _escape_latex(" ".join(filter(None, [title, *table.notes])))
    return f"\\begin{{table}}\n\\centering\n\\caption{{{caption}}}\n{grid}\n\\end{{table}}\n"


def format_csv(table: Table) -> str:
    """Returns the header and the rows as CSV with CRLF line ends. Title and notes are omitted."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(_escape_csv, row) for row in [table.header, *table.rows])
    return buffer.getvalue()


def escape_control_characters(text: str) -> str:
    """Returns `text` with a Python escape sequence in place of each unprintable character."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def escape_markdown(text: str) -> str:
    """Returns Markdown that renders as `text`."""
    return _MARKDOWN_SPECIAL_CHARACTER.sub(r"\\\1", escape_control_characters(text))


def _escape_latex(text: str) -> str:
    return "".join(_LATEX_ESCAPES.get(char, char) for char in escape_control_characters(text))


def _escape_csv(cell: TableCell) -> TableCell:
    """Prefixes a quote to text that a spreadsheet would evaluate as a formula."""
    if not isinstance(cell, str):
        return cell
    text = escape_control_characters(cell)
    return f"'{text}" if cell.lstrip().startswith(_FORMULA_PREFIXES) else text


def _format_grid(table: Table, style: str, escape: Callable[[str], str]) -> str:
    """Returns the header and the rows in one of the styles of `tabulate`."""
    rows = [table.header, *table.rows] if table.header else table.rows
    cells = [["" if cell is None else escape(str(cell)) for cell in row] for row in rows]
    alignments = ["right" if name in table.right_aligned else "left" for name in table.header]
    return tabulate(
        cells,
        headers=() if style == "plain" else "firstrow",  # tabulate pads a header by two spaces.
        tablefmt=style,
        colalign=alignments if table.right_aligned else None,
        disable_numparse=True,
        preserve_whitespace=style == "plain",
    )
