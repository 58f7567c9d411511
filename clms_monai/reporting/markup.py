"""Formatting of tables as plain text, Markdown and LaTeX, with every cell escaped."""

import re
import textwrap
from collections.abc import Iterable, Sequence

from clms_monai.reporting.tables import Table

_TERMINAL_WIDTH = 120
_LATEX_ROWS_PER_PAGE = 36
_LATEX_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "−": "$-$",
    "–": "--",
    "∞": r"$\infty$",
    "²": "$^2$",
    "“": "``",
    "”": "''",
    "→": r"$\rightarrow$",
    "\n": " ",
    "\r": " ",
}
# Inline markup characters, a "<" that could open a tag, and a "]" that could close the text of a link.
_MARKDOWN_SPECIAL_PATTERN = re.compile(r"([\\`*_>|&$~]|<(?! )|\](?=\())")


def format_text_table(table: Table) -> str:
    """Format `table` as aligned columns for a terminal."""
    rows = [[" ".join(cell.split()) for cell in row] for row in (table.header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [
            cell.ljust(width) if is_text else cell.rjust(width)
            for cell, width, is_text in zip(row, widths, table.is_text_column, strict=True)
        ]
        lines.append("  ".join(cells).rstrip())
    return "\n".join([*lines, "", *textwrap.wrap(table.note, _TERMINAL_WIDTH, break_on_hyphens=False)])


def format_markdown_tables(tables: Iterable[Table]) -> str:
    """Format each table as a section with a heading."""
    lines = []
    for table in tables:
        delimiter_row = "|" + "".join(":--|" if is_text else "--:|" for is_text in table.is_text_column)
        lines += [f"## {table.caption}", "", _format_markdown_row(table.header), delimiter_row]
        lines += [_format_markdown_row(row) for row in table.rows]
        lines += ["", _escape_markdown(table.note), ""]
    return "\n".join(lines)


def format_latex_tables(tables: Iterable[Table]) -> str:
    """Format each table as floats that shrink to the line width, one float per page of rows."""
    lines = [r"% Needs \usepackage{booktabs,graphicx}"]
    for table in tables:
        column_spec = "".join("l" if is_text else "r" for is_text in table.is_text_column)
        for start in range(0, len(table.rows), _LATEX_ROWS_PER_PAGE):
            is_continuation = start > 0
            caption = f"{table.caption}, continued." if is_continuation else f"{table.caption}. {table.note}"
            rows = table.rows[start : start + _LATEX_ROWS_PER_PAGE]
            lines += [
                r"\clearpage" if is_continuation else "",  # LaTeX limits the number of pending floats
                r"\begin{table}",
                r"\centering\small",
                rf"\caption{{{_escape_latex(caption)}}}\smallskip",
                r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
                rf"\begin{{tabular}}{{{column_spec}}}",
                r"\toprule",
                _format_latex_row(map(_format_latex_heading, table.header)),
                r"\midrule",
                *(_format_latex_row(map(_escape_latex, row)) for row in rows),
                r"\bottomrule",
                r"\end{tabular}}",
                r"\end{table}",
            ]
    return "\n".join([*lines, ""])


def _format_markdown_row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(map(_escape_markdown, cells)) + " |"


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL_PATTERN.sub(r"\\\1", " ".join(text.splitlines()))


def _format_latex_row(cells: Iterable[str]) -> str:
    row = " & ".join(cells) + r" \\"
    if row.lstrip().startswith(("[", "*")):  # would be parsed as an argument of the previous row's \\
        return "{}" + row
    return row


def _format_latex_heading(text: str) -> str:
    first_line, _, second_line = map(_escape_latex, text.partition("\n"))
    return rf"\shortstack[r]{{{first_line}\\{{}}{second_line}}}" if second_line else first_line


def _escape_latex(text: str) -> str:
    return "".join(_LATEX_ESCAPES.get(character, character) for character in text)
