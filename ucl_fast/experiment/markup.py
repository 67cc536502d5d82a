"""Writes a table as Markdown or LaTeX, in which a user's text stays text."""

import re
from collections.abc import Sequence

_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    # After a row's end, LaTeX would read these three as its options.
    | {character: "{" + character + "}" for character in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "\N{EN DASH}": "--",
    }
)


def format_markdown(rows: Sequence[Sequence[str]]) -> str:
    """Returns a pipe table. The first row is its header, and the first column is set left."""
    # An underscore inside a word is no emphasis, so that such names stay easy to read.
    special = r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])"
    header, *body = _align([[re.sub(special, r"\\\g<0>", cell) for cell in row] for row in rows])
    first, *others = ("-" * (len(cell) - 1) for cell in header)
    rule = [f":{first}", *(f"{dashes}:" for dashes in others)]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *body))


def format_latex(rows: Sequence[Sequence[str]]) -> str:
    """Returns a `tabular` for the package booktabs. The first row is its header."""
    escaped = [[re.sub(r"^-(?=\d)", "$-$", cell.translate(_LATEX)) for cell in row] for row in rows]
    header, *body = (" & ".join(row) + r" \\" for row in _align(escaped))
    begin = r"\begin{tabular}{l" + "r" * (len(rows[0]) - 1) + "}"
    lines = begin, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"
    return "\n".join(lines) + "\n"


def _align(rows: list[list[str]]) -> list[list[str]]:
    """Puts each cell on one line, and pads it to its column's width."""
    rows = [[re.sub(r"[\s\x00-\x1f\x7f]+", " ", cell) for cell in row] for row in rows]
    first, *others = (max(3, *map(len, column)) for column in zip(*rows, strict=True))
    return [[row[0].ljust(first), *map(str.rjust, row[1:], others)] for row in rows]
