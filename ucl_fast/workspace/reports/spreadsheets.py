"""Writes CSV files that a spreadsheet opens correctly, and never runs as formulas."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ucl_fast.store.safe_files import write_atomically


def write_csv(path: Path, rows: Iterable[Sequence[str]]) -> None:
    """Writes UTF-8 with a byte-order mark, which spreadsheets need to detect the encoding."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_escape_formula, row) for row in rows)
    write_atomically(path, text.getvalue().encode("utf-8-sig", "backslashreplace"), unlocked=True)


def _escape_formula(cell: str) -> str:
    """Puts an apostrophe before a cell such as =A1, but not before a negative number."""
    is_number = re.fullmatch(r"-\d+(\.\d+)?(e[-+]\d+)?", cell)
    return "'" + cell if cell.startswith(tuple("=+-@\t\r")) and not is_number else cell
