"""Reads discovery.csv back. Every change to it becomes a correction or an error."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from decimal import Decimal, InvalidOperation
from functools import cached_property
from pathlib import Path

from ucl_fast.data.base import some
from ucl_fast.data.fields import plain_name
from ucl_fast.data.label_text import folded
from ucl_fast.data.tables.csv_files import read_csv
from ucl_fast.data.tables.number_text import plain_signs
from ucl_fast.learner.labels.spelling import Label, Spelling, class_name
from ucl_fast.learner.novelty.discover import Discovery
from ucl_fast.learner.state.ledger import JUNK
from ucl_fast.workspace.exchange.edits import Edits
from ucl_fast.workspace.listings import (
    COLUMNS,
    CONFIDENCE,
    KEY,
    Entry,
    discovery_entries,
    figure,
    key_prefix,
)

_OWN_NOTES = ("note", "notes", "comment", "comments", "remark", "remarks")
_MEASURED = "only class and decision can be edited, so put it back or delete the column"


def read_table(
    path: Path, found: Discovery, known: set[int], names: Mapping[int, str], then: Mapping[int, str]
) -> Edits:
    """`known` and `names` are the learner's now, and `then` its names when the table was made."""
    columns, reader = _columns(path), _Reader(found, path.parent, known, names, then)
    edits = Edits(path, reader.entries)
    for line, *values in zip(columns.pop("line"), *columns.values(), strict=True):
        cells = dict(zip(columns, values, strict=True))
        try:
            place = reader.place(cells, edits.where)
            entry = reader.entries[place]
            reader.check_letters(cells)
            reader.check_measures(cells, entry)
            label = reader.label(cells, entry)
            if place in edits.where and edits.labels.get(place, entry.label) != label:
                raise ValueError(f"it repeats {edits.where[place]} with another class")
        except ValueError as error:
            edits.problems.append(f"line {line}: {error}")
            continue
        edits.where.setdefault(place, f"line {line}")
        if label != entry.label:
            edits.labels[place] = label
    edits.check()
    return edits


def _is_header(cells: Iterable[str]) -> bool:
    names = {*map(plain_name, cells)}
    return "class" in names and bool({"file", KEY} & names)


def _columns(path: Path) -> dict[str, list[str]]:
    table = read_csv(path, _is_header).cells
    columns = {plain_name(name): table[name].tolist() for name in table.columns}
    if len(columns) < len(table.columns):
        raise ValueError(f"{path} has a column's name twice in its header")
    if not _is_header(columns):
        raise ValueError(
            f"{path} has the columns {some([*map(repr, table.columns)], 8) or 'none'}; expected "
            f"a first line that names 'class', and 'file' or '{KEY}'"
        )
    if all(map(str.isdecimal, columns.get("unnamed_0", "x"))):  # the index that pandas adds
        del columns["unnamed_0"]
    for name in columns.keys() - {*COLUMNS, KEY, CONFIDENCE, *_OWN_NOTES}:
        for line, cell in zip(table.index, columns[name], strict=True):
            if cell.strip():
                raise ValueError(
                    f"{path}, line {line}: {cell!r} is in the column {name!r}, which is not read; "
                    "put corrections under 'class', and remarks under 'notes'"
                )
    if "decision" in columns:
        columns["decision"] = [*map(folded, columns["decision"])]
    return {**columns, "line": table.index.tolist()}


class _Reader:
    def __init__(
        self,
        found: Discovery,
        folder: Path,
        known: set[int],
        names: Mapping[int, str],
        then: Mapping[int, str],
    ) -> None:
        self.entries, self._prefix = discovery_entries(found, folder), key_prefix(found)
        self._known, self._proposed, self._then = known, {*found.new_classes}, then
        self._spelling = Spelling(known | self._proposed, names, then)
        labels = {label for e in self.entries for label in (e.label, e.runner_up)}
        written = Spelling(known | labels, then)
        self._written = {label: written.write_edit(label) for label in labels}
        self._places = defaultdict(list)
        for place, entry in enumerate(self.entries):
            for file in {entry.file, entry.path or entry.file}:  # earlier tables have whole paths
                self._places[_file(file)].append(place)

    def place(self, cells: Mapping[str, str], taken: Mapping[int, str]) -> int:
        file = cells.get("file", "")
        places = self._places.get(_file(file), [])
        if not (key := cells.get(KEY, "").strip().lower()):
            if not places:
                raise ValueError(f"the last discovery has no file {file!r}")
            return next((place for place in places if place not in taken), places[0])
        number = key.removeprefix(self._prefix)
        if number == key or not number.isdecimal() or int(number) >= len(self.entries):
            raise ValueError(f"the key {key!r} was changed, or is from another discovery")
        is_its_file = int(number) in places or _file(file) == _in_windows_1252(
            _file(self.entries[int(number)].file)
        )
        if "file" in cells and not is_its_file:
            raise ValueError(
                f"the file is {file!r}, and its key is that of {self.entries[int(number)].file!r}; "
                "keep each row's cells together"
            )
        return int(number)

    @cached_property
    def _lossy(self) -> dict[str, str]:
        """The names that Windows-1252 cannot hold, by what a spreadsheet saves in their place."""
        names = {*self._then.values(), *self._written.values()}
        lossy = {_in_windows_1252(name): name for name in names}
        return {saved: name for saved, name in lossy.items() if saved not in names}

    def check_letters(self, cells: Mapping[str, str]) -> None:
        """Refuses a class whose letters became question marks, as it would be a new class."""
        for cell in (cells["class"].strip(), cells.get("runner_up", "").strip()):
            if cell in self._lossy:
                raise ValueError(
                    f"{cell!r} lost letters that the file's encoding lacks; write the name again, "
                    "and save the table as CSV in UTF-8"
                )

    def check_measures(self, cells: Mapping[str, str], entry: Entry) -> None:
        """They also show a sort that left some columns behind."""
        measures = {"novelty": entry.score, "p_value": entry.p_value, CONFIDENCE: entry.confidence}
        for name, value in measures.items():
            if name in cells and not _is_shown(cells[name].strip(), value):
                raise ValueError(f"{name} is {cells[name]!r}, not {figure(value)!r}; {_MEASURED}")
        if "runner_up" in cells and self._meant(cells, "runner_up", entry.runner_up) != (
            entry.runner_up
        ):
            raise ValueError(f"runner_up was changed to {cells['runner_up']!r}; {_MEASURED}")

    def _meant(self, cells: Mapping[str, str], column: str, label: int) -> Label:
        cell = cells[column]
        if cell.strip() == self._written[label].strip():
            return label
        # The first release wrote no key, and no mark before a name.
        if KEY not in cells and label >= 0 and cell == class_name(self._then, label):
            return label
        return self._spelling.read_edit(cell)

    def label(self, cells: Mapping[str, str], entry: Entry) -> Label:
        label = self._meant(cells, "class", entry.label)
        decision, is_changed = folded(cells.get("decision", entry.decision)), label != entry.label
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


def _in_windows_1252(text: str) -> str:
    """Returns the text as a spreadsheet saves it in that encoding, with "?" for other letters."""
    return text.encode("cp1252", "replace").decode("cp1252")


def _file(cell: str) -> str:
    """The same for a file and for what spreadsheets make of it. An array's rows are numbers."""
    text = unicodedata.normalize("NFC", cell.encode(errors="backslashreplace").decode())
    text = text.strip().lstrip("'").strip()
    return re.sub(r"^(\d+)[.,]0*$", r"\1", text)


def _is_shown(cell: str, value: float | None) -> bool:
    """Whether the cell is this number, to however many digits and with whichever separators."""
    if value is None or cell == figure(value):
        return cell == figure(value)
    text = re.sub(r"[\s']", "", plain_signs(cell))
    if re.sub("[.,]", "", text) == figure(value).replace(".", ""):
        return True  # where a point marks thousands, 2.306815 comes back as 2.306.815
    grouping = "." if text.rfind(",") > text.rfind(".") else ","
    try:
        shown = Decimal(text.rstrip("%").replace(grouping, "").replace(",", "."))
    except InvalidOperation:
        return False
    if not shown.is_finite():
        return False
    shown = shown.scaleb(-2 * text.endswith("%"))
    last_place = Decimal(1).scaleb(min(int(shown.as_tuple().exponent), max(shown.adjusted(), 0)))
    return abs(float(shown) - value) <= float(last_place) / 2 + 1e-6 * abs(value)
