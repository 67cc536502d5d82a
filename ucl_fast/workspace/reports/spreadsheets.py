"""CSV files in which users' text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ucl_fast.store.files import write_whole


def write_csv(path: Path, rows: Iterable[Sequence[str]]) -> None:
    """In UTF-8 with a byte-order mark, which spreadsheets need to read it as that."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_as_text, row) for row in rows)
    write_whole(path, text.getvalue().encode("utf-8-sig", "backslashreplace"), unlocked=True)


def _as_text(cell: str) -> str:
    """A spreadsheet would run a name such as =A1 as a formula. Negative figures stay numbers."""
    is_figure = re.fullmatch(r"-\d+(\.\d+)?(e[-+]\d+)?", cell)
    return "'" + cell if cell.startswith(tuple("=+-@\t\r")) and not is_figure else cell
