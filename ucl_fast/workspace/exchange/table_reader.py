"""Reads discovery.csv back. Every change to it becomes a correction or an error."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from decimal import Decimal, InvalidOperation
from functools import cached_property
from pathlib import Path

from ucl_fast.data.base import shorten_list
from ucl_fast.data.fields import normalise_name
from ucl_fast.data.label_text import fold_text
from ucl_fast.data.tables.csv_files import read_csv
from ucl_fast.data.tables.number_text import normalise_signs
from ucl_fast.learner.labels.spelling import Label, Spelling, class_name
from ucl_fast.learner.novelty.discovery import Discovery
from ucl_fast.learner.state.ledger import JUNK
from ucl_fast.workspace.entries import Entry, list_discovery_entries
from ucl_fast.workspace.exchange.edits import Edits
from ucl_fast.workspace.exchange.table_writer import (
    COLUMNS,
    CONFIDENCE,
    KEY,
    format_number,
    make_key_prefix,
)

_NOTE_COLUMNS = ("note", "notes", "comment", "comments", "remark", "remarks")
_READ_ONLY = "only class and decision can be edited, so put it back or delete the column"


def read_table(
    path: Path,
    found: Discovery,
    known: set[int],
    names: Mapping[int, str],
    old_names: Mapping[int, str],
) -> Edits:
    """Reads the edits to a discovery's table, which a spreadsheet may have sorted and reformatted.

    Args:
        known: The learner's classes.
        names: The learner's class names.
        old_names: The names that the classes had when the table was written.

    Raises:
        ValueError: If a change cannot be honoured. It gives the line and the cause.
    """
    columns, reader = _read_columns(path), _RowReader(found, path.parent, known, names, old_names)
    edits = Edits(path, reader.entries)
    for line, *values in zip(columns.pop("line"), *columns.values(), strict=True):
        cells = dict(zip(columns, values, strict=True))
        try:
            index = reader.find_index(cells, edits.locations)
            entry = reader.entries[index]
            reader.check_encoding(cells)
            reader.check_read_only_cells(cells, entry)
            label = reader.read_label(cells, entry)
            if index in edits.locations and edits.labels.get(index, entry.label) != label:
                raise ValueError(f"it repeats {edits.locations[index]} with another class")
        except ValueError as error:
            edits.problems.append(f"line {line}: {error}")
            continue
        edits.locations.setdefault(index, f"line {line}")
        if label != entry.label:
            edits.labels[index] = label
    edits.raise_problems()
    return edits


def _is_header(cells: Iterable[str]) -> bool:
    names = {*map(normalise_name, cells)}
    return "class" in names and bool({"file", KEY} & names)


def _read_columns(path: Path) -> dict[str, list[str]]:
    """Returns the cells by column, with the line numbers as the column "line".

    Text in an unknown column is refused, since it may be a correction that would be ignored.
    """
    table = read_csv(path, _is_header).cells
    columns = {normalise_name(name): table[name].tolist() for name in table.columns}
    if len(columns) < len(table.columns):
        raise ValueError(f"{path} has a column's name twice in its header")
    if not _is_header(columns):
        raise ValueError(
            f"{path} has the columns {shorten_list([*map(repr, table.columns)], 8) or 'none'}; "
            f"expected a first line that names 'class', and 'file' or '{KEY}'"
        )
    if all(map(str.isdecimal, columns.get("unnamed_0", "x"))):  # the index that pandas adds
        del columns["unnamed_0"]
    for name in columns.keys() - {*COLUMNS, KEY, CONFIDENCE, *_NOTE_COLUMNS}:
        for line, cell in zip(table.index, columns[name], strict=True):
            if cell.strip():
                raise ValueError(
                    f"{path}, line {line}: {cell!r} is in the column {name!r}, which is not read; "
                    "put corrections under 'class', and remarks under 'notes'"
                )
    if "decision" in columns:
        columns["decision"] = [*map(fold_text, columns["decision"])]
    return {**columns, "line": table.index.tolist()}


class _RowReader:
    """Matches a row of the table to its entry, checks it, and reads its label."""

    def __init__(
        self,
        found: Discovery,
        folder: Path,
        known: set[int],
        names: Mapping[int, str],
        old_names: Mapping[int, str],
    ) -> None:
        self.entries, self._prefix = list_discovery_entries(found, folder), make_key_prefix(found)
        self._known, self._proposed, self._old_names = known, {*found.new_classes}, old_names
        self._spelling = Spelling(known | self._proposed, names, old_names)
        labels = {label for e in self.entries for label in (e.label, e.runner_up)}
        written = Spelling(known | labels, old_names)
        self._written = {label: written.write_edit(label) for label in labels}
        self._indices_by_file = defaultdict(list)
        for index, entry in enumerate(self.entries):
            for file in {entry.file, entry.path or entry.file}:  # older tables have full paths
                self._indices_by_file[_normalise_file(file)].append(index)

    def find_index(self, cells: Mapping[str, str], taken: Mapping[int, str]) -> int:
        """Finds a row's entry by its key, or else by its file, preferring an entry not `taken`."""
        file = cells.get("file", "")
        indices = self._indices_by_file.get(_normalise_file(file), [])
        if not (key := cells.get(KEY, "").strip().lower()):
            if not indices:
                raise ValueError(f"the last discovery has no file {file!r}")
            return next((index for index in indices if index not in taken), indices[0])
        number = key.removeprefix(self._prefix)
        if number == key or not number.isdecimal() or int(number) >= len(self.entries):
            raise ValueError(f"the key {key!r} was changed, or is from another discovery")
        index = int(number)
        expected = self.entries[index].file
        is_its_file = index in indices or _normalise_file(file) == _to_windows_1252(
            _normalise_file(expected)
        )
        if "file" in cells and not is_its_file:
            raise ValueError(
                f"the file is {file!r}, and its key is that of {expected!r}; "
                "keep each row's cells together"
            )
        return index

    @cached_property
    def _garbled_names(self) -> dict[str, str]:
        """Returns the names that Windows-1252 cannot hold, by what a spreadsheet saves for them."""
        names = {*self._old_names.values(), *self._written.values()}
        lossy = {_to_windows_1252(name): name for name in names}
        return {saved: name for saved, name in lossy.items() if saved not in names}

    def check_encoding(self, cells: Mapping[str, str]) -> None:
        """Refuses a class whose letters became question marks, as it would be a new class."""
        for cell in (cells["class"].strip(), cells.get("runner_up", "").strip()):
            if cell in self._garbled_names:
                raise ValueError(
                    f"{cell!r} lost letters that the file's encoding lacks; write the name again, "
                    "and save the table as CSV in UTF-8"
                )

    def check_read_only_cells(self, cells: Mapping[str, str], entry: Entry) -> None:
        """Refuses a changed score or runner-up. That also catches a sort of only some columns."""
        measures = {"novelty": entry.score, "p_value": entry.p_value, CONFIDENCE: entry.confidence}
        for name, value in measures.items():
            if name in cells and not _matches_number(cells[name].strip(), value):
                raise ValueError(
                    f"{name} is {cells[name]!r}, not {format_number(value)!r}; {_READ_ONLY}"
                )
        runner_up = entry.runner_up
        if "runner_up" in cells and self._parse_class(cells, "runner_up", runner_up) != runner_up:
            raise ValueError(f"runner_up was changed to {cells['runner_up']!r}; {_READ_ONLY}")

    def _parse_class(self, cells: Mapping[str, str], column: str, label: int) -> Label:
        """Returns the class in a cell. `label` is the one that was written there."""
        cell = cells[column]
        if cell.strip() == self._written[label].strip():
            return label
        # A table with no keys may be from version 0.1, which put no "name:" before a name.
        if KEY not in cells and label >= 0 and cell == class_name(self._old_names, label):
            return label
        return self._spelling.read_edit(cell)

    def read_label(self, cells: Mapping[str, str], entry: Entry) -> Label:
        """Returns the label that the class and decision cells give, which must agree."""
        label = self._parse_class(cells, "class", entry.label)
        decision, is_changed = (
            fold_text(cells.get("decision", entry.decision)),
            label != entry.label,
        )
        if decision == entry.decision or (is_changed and not decision):
            return label
        if decision == "junk" and (not is_changed or label in (-1, JUNK)):
            return JUNK
        if decision not in ("known", "novel", "junk"):
            raise ValueError(f"decision is {cells['decision']!r}; expected known, novel or junk")
        is_known = label in self._known and label not in self._proposed
        if label == JUNK or (is_changed and decision == ("known" if is_known else "novel")):
            return label
        remedy = {
            "known": "write the known class under 'class'",
            "novel": "write a proposed id or a new name under 'class', or empty it",
            "junk": "change only one of the two",
        }
        raise ValueError(
            f"decision was changed to {decision}, and class is {cells['class']!r}; "
            f"{remedy[decision]}"
        )


def _to_windows_1252(text: str) -> str:
    """Returns the text as a spreadsheet saves it in that encoding, with "?" for other letters."""
    return text.encode("cp1252", "replace").decode("cp1252")


def _normalise_file(cell: str) -> str:
    """Undoes what spreadsheets do to a file's name, or to the number of an array's row."""
    text = unicodedata.normalize("NFC", cell.encode(errors="backslashreplace").decode())
    text = text.strip().lstrip("'").strip()
    return re.sub(r"^(\d+)[.,]0*$", r"\1", text)


def _matches_number(cell: str, value: float | None) -> bool:
    """Returns whether the cell shows this number, with any rounding and any separators."""
    if value is None or cell == format_number(value):
        return cell == format_number(value)
    text = re.sub(r"[\s']", "", normalise_signs(cell))
    if re.sub("[.,]", "", text) == format_number(value).replace(".", ""):
        return True  # where a point marks thousands, 2.306815 comes back as 2.306.815
    grouping = "." if text.rfind(",") > text.rfind(".") else ","
    try:
        shown = Decimal(text.rstrip("%").replace(grouping, "").replace(",", "."))
    except InvalidOperation:
        return False
    if not shown.is_finite():
        return False
    shown = shown.scaleb(-2 * text.endswith("%"))
    last_digit = Decimal(1).scaleb(min(int(shown.as_tuple().exponent), max(shown.adjusted(), 0)))
    return abs(float(shown) - value) <= float(last_digit) / 2 + 1e-6 * abs(value)
