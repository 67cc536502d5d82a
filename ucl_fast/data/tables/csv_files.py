"""Reads the table in a CSV file, as programs, spreadsheets and people save it."""

import csv
import functools
import importlib.util
import io
import re
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ucl_fast.data.tables.number_text import is_list, is_number, read_numbers
from ucl_fast.data.tables.text_files import COMPRESSIONS, read_text

_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
_SEPARATORS = ",;\t|"
_MAX_TITLE_LINES = 200
_UNIT = re.compile(r"-+|[\[(](?!nan|inf)[^\d\s,]+[\])]")
_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt|somme):?", re.IGNORECASE)


class CsvTable(NamedTuple):
    """The rows of a CSV file, and the character that separated their cells."""

    cells: Any
    """The cells as a DataFrame of text, indexed by each row's line in the file, from 1."""
    separator: str


class _Line(NamedTuple):
    """One line of a file, split into cells. `place` is its index among the lines, from 0."""

    place: int
    separator: str
    cells: list[str]


def is_csv(path: Path) -> bool:
    """Returns whether a file's suffix is that of a table in text, compressed or not."""
    plain = Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path
    return plain.suffix.lower() in _SUFFIXES


def read_csv(path: Path, rate_header: Callable[[list[str]], int]) -> CsvTable:
    """Returns the rows under a file's header, without titles, blank lines, units and totals.

    Args:
        path: The file, which may be compressed.
        rate_header: Says how well a line's cells fit the names that are expected; 0 is not at all.

    Raises:
        ValueError: If the file is empty or malformed, or a row of data lies above its header.
    """
    import pandas

    lines = io.StringIO(read_text(path), newline=None).readlines()
    titles, header = _find_header(lines, rate_header)
    rows = _read_rows(path, lines, header)
    names = [name.strip() for name in rows.pop(next(iter(rows)))]
    for line, row in rows.items():
        if _non_blank(row[len(names) :]):
            raise ValueError(
                f"{path} has {len(row)} cells in line {line}, and {len(names)} in line "
                f"{header.place + 1}; expected that line to name the columns, and quotes around "
                f"a cell that holds {header.separator!r}"
            )
        rows[line] = (row + [""] * len(names))[: len(names)]
    rows = _data_rows(rows, names, header.separator)
    for title in titles:
        if _resembles_rows(title.cells, [*islice(rows.values(), 100)]):
            raise ValueError(
                f"{path} has a row of data in line {title.place + 1}, above the names of the "
                f"columns in line {header.place + 1}; move the names to the top"
            )
    kept = [i for i, name in enumerate(names) if name or any(r[i].strip() for r in rows.values())]
    columns = [names[place] or f"unnamed {place}" for place in kept]
    if len(set(columns)) < len(columns):
        raise ValueError(f"{path} has a column's name twice in line {header.place + 1}")
    cells: np.ndarray = np.array([*rows.values()], dtype=object).reshape(len(rows), len(names))
    table = pandas.DataFrame(cells[:, kept], [*rows], columns, dtype=object)
    return CsvTable(table, header.separator)


@functools.cache
def _csv_parser() -> Any:
    """Returns a private instance of the csv module's parser, which takes cells of any length.

    The limit on a cell is a setting of the instance, so the one that others import keeps its own.
    """
    spec = importlib.util.find_spec(csv.reader.__module__)
    assert spec is not None and spec.loader is not None
    parser = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(parser)
    parser.field_size_limit(2**31 - 1)
    return parser


def _non_blank(cells: Sequence[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def _split_line(place: int, line: str, separators: str) -> _Line:
    """Splits a line at whichever of the separators fits it best."""
    sniffer = csv.Sniffer()
    sniffer.preferred = []  # With no preference, the most frequent separator wins.
    try:
        separator = sniffer.sniff(line[:1000].strip("\n"), separators).delimiter
    except csv.Error:  # The line has only one cell.
        separator = separators[0]
    cells = next(_csv_parser().reader([line], delimiter=separator, skipinitialspace=True))
    return _Line(place, separator, [cell.strip() for cell in cells])


def _find_header(lines: list[str], rate: Callable[[list[str]], int]) -> tuple[list[_Line], _Line]:
    """Returns the lines above the header, and the header: the first line with expected names.

    A title such as "Images" may have such a name too, so a line of a word or two gives way to a
    later one that fits better. If no line fits, the first with several cells is the header.
    """
    stated = re.fullmatch(r'"?sep=(.)"?[\s,;]*', lines[0], re.IGNORECASE) if lines else None
    separators = stated[1] if stated else _SEPARATORS
    seen: list[_Line] = []
    header, best = None, (0, 0)
    for place in range(bool(stated), min(len(lines), _MAX_TITLE_LINES)):
        line = _split_line(place, lines[place], separators)
        if not (filled := _non_blank(line.cells)):
            continue
        rating = 0 if _is_data(filled, seen) else rate(line.cells)
        seen.append(line)
        if rating and (rating, len(filled)) > best:
            header, best = line, (rating, len(filled))
            if len(filled) > 2 or any(map(is_number, filled)):
                break
    if header is None:
        wide = [line for line in seen if len(_non_blank(line.cells)) > 1]
        return [], (wide or seen or [_Line(len(lines), ",", [])])[0]
    above = (line for line in seen if line.place < header.place)
    return [_split_line(line.place, lines[line.place], header.separator) for line in above], header


def _is_data(filled: list[str], above: list[_Line]) -> bool:
    """Returns whether a line holds values, and so cannot be the header.

    Numbers such as 0, 1, 2 may be the names of columns, but only if every line above is narrower.
    """
    if any(re.search(r"(^|[;\t|])\[\s*[-\d]", cell) for cell in filled):
        return True
    has_wider_line_above = any(len(_non_blank(line.cells)) >= len(filled) for line in above)
    return has_wider_line_above and any(_cell_kind(cell) != "text" for cell in filled)


def _read_rows(path: Path, lines: list[str], header: _Line) -> dict[int, list[str]]:
    """Returns the header and the rows that are not blank, each by the line on which it starts."""
    reader = _csv_parser().reader(
        lines[header.place :], delimiter=header.separator, skipinitialspace=True, strict=True
    )
    rows, line = {}, header.place + 1
    try:
        for row in reader:
            if any(map(str.strip, row)):
                rows[line] = row
            line = header.place + reader.line_num + 1
    except _csv_parser().Error as error:
        raise ValueError(
            f"{path} cannot be read from line {line} on: {error}; check that row's quotes"
        ) from None
    if not rows:
        raise ValueError(f"{path} is empty; expected a line that names the columns, and rows")
    return rows


def _data_rows(
    rows: dict[int, list[str]], names: list[str], separator: str
) -> dict[int, list[str]]:
    """Removes repeats of the header, a first row of units, a closing code fence, and totals."""
    rows = {
        line: row
        for line, row in rows.items()
        if any(cell.strip() != name for cell, name in zip(row, names, strict=True))
    }
    if rows and all(map(_UNIT.fullmatch, _non_blank(rows[min(rows)]))):
        del rows[min(rows)]
    if rows and _non_blank(rows[max(rows)]) == ["```"]:
        del rows[max(rows)]
    if len(rows) > 2 and _ends_with_totals([*rows.values()], separator):
        del rows[max(rows)]
    return rows


def _ends_with_totals(rows: list[list[str]], separator: str) -> bool:
    """Returns whether the last row has a word such as "Total", and otherwise only column sums."""
    places = [place for place, cell in enumerate(rows[-1]) if cell.strip()]
    summed = [place for place in places if not _TOTAL.fullmatch(rows[-1][place].strip())]
    if not summed or len(summed) != len(places) - 1:
        return False
    try:
        values = read_numbers([[r[i].strip() or "0" for i in summed] for r in rows], "", separator)
    except ValueError:
        return False
    return bool((abs(values[:-1].sum(0) - values[-1]) <= 1e-3 * abs(values[:-1]).sum(0)).all())


def _resembles_rows(cells: list[str], rows: list[list[str]]) -> bool:
    """Returns whether most of a line's cells are of a kind that their columns hold."""
    columns = [*zip(*rows, strict=True)]
    alike = [
        bool(cell) and any(_cell_kind(cell) == _cell_kind(other) for other in _non_blank(column))
        for cell, column in zip(cells, columns, strict=False)
    ]
    return 2 * sum(alike) > sum(any(map(str.strip, column)) for column in columns)


def _cell_kind(cell: str) -> str:
    """Returns what a cell looks like: "number", "list", "file" or "text"."""
    if is_number(cell):
        return "number"
    if is_list(cell):
        return "list"
    return "file" if re.search(r"\.[A-Za-z]\w{1,3}$", cell) else "text"
