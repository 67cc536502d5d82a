"""This is the one place where text becomes a class, and a class becomes text.

A label is a name or an id by its type. Text from a file or a command has no type, so it is resolved
here, once, against the learner's own classes. docs/guide/inputs.md lists the rules.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from ucl_fast.data.label_text import fold_text, is_placeholder, parse_whole_number, tidy_text
from ucl_fast.learner.state.ledger import JUNK

Label = int | str
"""A label is a known or proposed id, -1, JUNK, or a new class's name."""

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# This matches what a spreadsheet may have made of a cell: a number, date, time, price or boolean.
_SPREADSHEET_VALUE = re.compile(
    rf"(?=.*\d)(?:[\d\s.,:/%$€£()+e-]|{_MONTH}|[ap]m)+|true|false", re.IGNORECASE
)
_DIGITS = re.compile("[0-9]{1,18}")
# A cell that starts with one of these would be run as a formula, so it gets an apostrophe first.
_FORMULA_STARTS = tuple("=+-@\t\r")
_DECISIONS = ("known", "novel")


class Reading(NamedTuple):
    """A reading gives the most likely meaning of one label in a data set."""

    label: Label
    doubt: str = ""
    """This says what else the label may mean. Nothing is learned under a label with a doubt."""


def class_name(names: Mapping[int, str], label: int) -> str:
    """Returns a class's name, or else its id, marked as one if that number is another's name."""
    return names.get(label) or ("id:" * (str(label) in names.values()) + str(label))


def _as_number(text: str) -> float | None:
    """Returns the number that the text spells, with a decimal point or comma, or else None."""
    if not any(map(str.isdigit, text)):  # "nan" and "inf" count as words.
        return None
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return None


def _is_reserved(text: str) -> bool:
    """Returns whether the text stands for a missing label, or is "known" or "novel"."""
    return is_placeholder(text) or fold_text(text) in _DECISIONS


class Spelling:
    """A spelling reads and writes the classes of one learner as text.

    In all text, `id:7` is an id and `name:7` is a name.

    Args:
        ids: The known and the proposed ids.
        names: The classes' names, by id.
        written: The names at the time that the file was written, which may have changed since.
        discovered: The ids that the learner chose itself, which a user's own files do not refer to.
    """

    def __init__(
        self,
        ids: Iterable[int],
        names: Mapping[int, str],
        written: Mapping[int, str] | None = None,
        *,
        discovered: Collection[int] = (),
    ) -> None:
        self._ids, self._names, self._discovered = set(ids), names, set(discovered)
        # These map a name to its classes, each more loosely than the one before.
        self._by_name: dict[str, set[int]] = defaultdict(set)
        self._by_tidied: dict[str, set[int]] = defaultdict(set)
        self._by_folded: dict[str, set[int]] = defaultdict(set)
        self._by_number: dict[float | None, set[int]] = defaultdict(set)
        self._all_names = {**(written or {}), **names}
        for label, name in [*names.items(), *(written or {}).items()]:
            if label in self._ids or name not in names.values():
                self._by_name[name].add(label)
                self._by_tidied[tidy_text(name)].add(label)
                self._by_folded[fold_text(name)].add(label)
                if (number := _as_number(name)) is not None:
                    self._by_number[number].add(label)
        # This keeps the first spelling of each new name.
        self._new: dict[str, str] = {}

    @property
    def has_numbers_as_names(self) -> bool:
        return bool(self._by_number)

    def named_by(self, number: int) -> set[int]:
        """Returns the classes whose name is this number. A spreadsheet turns 007 into 7."""
        return self._by_number.get(number, set())

    def read_name(self, name: str, beside: Collection[str] = ()) -> Label:
        """Returns the id of the class with this name, or else the name of a new class.

        Args:
            beside: The other names in the same input. If "A" is among them, "a" is no typo for it.

        Raises:
            ValueError: If the name differs from a class's name only in case.
        """
        if labels := self._by_name.get(name) or self._by_tidied.get(tidy_text(name)):
            return self._require_one(labels, name)
        for label in self._by_folded.get(fold_text(name), ()):
            if (known := self._all_names[label]) not in beside:
                raise ValueError(
                    f"the label {name!r} is nearly the name of class {label}, {known!r}. Spell it "
                    "so if it is that class; if not, learn it under another name and rename it"
                )
        return self._new.setdefault(tidy_text(name), name)

    def read_data(self, text: str, *, is_csv: bool, beside: Collection[str] = ()) -> Reading:
        """Resolves a label of data to learn or to test on, such as a folder's name or a cell.

        A name comes before an id. A CSV file is typed by hand, so case does not count there.
        """
        if text not in self._by_name:
            text = text[1:] if text[:1] == "'" and text[1:].startswith(_FORMULA_STARTS) else text
        if text not in self._by_name and (marked := self._read_prefixed(text)) is not None:
            return Reading(marked)
        plain = tidy_text(text)
        number = int(plain) if _DIGITS.fullmatch(plain) else parse_whole_number(plain)
        if number is not None:
            return self._read_data_number(text, number, is_csv, beside)
        if plain not in self._by_tidied:
            for label in self._by_number.get(_as_number(plain), ()):
                if (name := self._all_names[label]) not in beside:
                    doubt = f"{plain} may be class {name!r}; spell it so, or write name:{plain}"
                    return Reading(label, doubt)
            # Exports to other tools call an unnamed class "class 7".
            title = re.fullmatch("class ([0-9]{1,18})", plain)
            if title and int(title[1]) in self._ids and int(title[1]) not in self._names:
                return Reading(int(title[1]))
        if is_csv and text not in self._by_name:
            meant = self._read_ignoring_case(plain)
            return Reading(meant, self._doubt_of_export(meant) if isinstance(meant, str) else "")
        return Reading(self.read_name(text, beside))

    def _doubt_of_export(self, name: str) -> str:
        """Returns a doubt if this new name looks like one that `share` wrote for another tool."""
        is_title = re.fullmatch(r"(junk|novel|proposed [0-9]+)(~[0-9]+)?", name)
        escaped = (known.replace("$", "_") for known in self._names.values())
        is_escaped = "_" in name and name in escaped
        if not self._ids or not (is_title or is_escaped):
            return ""
        return (
            f"{name!r} may come from Label Studio or FiftyOne, and be no new class; give that "
            f"export to accept --from or to correct, or write name:{name}"
        )

    def _read_data_number(
        self, text: str, number: int, is_csv: bool, beside: Collection[str]
    ) -> Reading:
        """Resolves a whole number in a data set. It may be an id, a known name or a new name."""
        plain, name_of_id = tidy_text(text), self._names.get(number)
        either = f"write id:{number} or name:{plain} to say which"
        spelled = self._by_name.get(text) or self._by_tidied.get(plain)
        alike = {label for label in self.named_by(number) if self._all_names[label] not in beside}
        if named := spelled or alike:
            label = self._require_one(named, plain)
            is_unnamed_id = number in self._ids - self._discovered and name_of_id is None
            if is_unnamed_id or not (spelled or is_csv):
                doubt = f"{plain} may be class {label}, {self._names[label]!r}, or another"
                return Reading(label, f"{doubt}; {either}")
            return Reading(label)
        new = str(number) if is_csv and not _DIGITS.fullmatch(plain) else plain
        if number not in self._ids:
            return Reading(new)
        doubt = f"{plain} may be the id of class {class_name(self._names, number)!r}, or a new name"
        if name_of_id is None:
            is_sure = not (self._by_number and number in self._discovered)
            return Reading(number, "" if is_sure else f"{doubt}; {either}")
        if _as_number(name_of_id) is None:
            return Reading(number, "" if is_csv else f"{doubt}; {either}")
        return Reading(new, f"{doubt}; {either}" if is_csv else "")

    def write_data(self, label: int, *, is_csv: bool = True) -> str:
        """Returns the plainest text that `read_data` takes for this class."""
        name = self._names.get(label)
        marked = [f"id:{label}", f"id: {label}"]
        for text in [str(label), *marked] if name is None else [name, f"name:{name}", *marked]:
            cell = "'" * text.startswith(_FORMULA_STARTS) + text.lstrip(" ")
            try:
                if self.read_data(cell if is_csv else text, is_csv=is_csv) == Reading(label):
                    return text
            except ValueError:
                continue
        return marked[0]

    def read_edit(self, cell: str) -> Label:
        """Resolves a cell of discovery.csv, which has ids and names side by side.

        Raises:
            ValueError: If the cell may mean two things or nothing. The message says why.
        """
        text = cell.strip()
        if is_quoted := text.startswith("'") and text not in self._by_name:
            text = text[1:].strip()
        if (marked := self._read_prefixed(cell if cell.startswith("name:") else text)) is not None:
            return (
                self._read_ignoring_case(marked)
                if isinstance(marked, str)
                else self._require_id(marked)
            )
        if not text:
            return -1
        if fold_text(text) == "junk":
            if "junk" in self._by_folded:
                raise ValueError(
                    "a class is called junk; write name:junk for it, or rename that class"
                )
            return JUNK
        if is_quoted and text in self._by_name:
            return self._read_ignoring_case(text)
        if (number := parse_whole_number(text)) is not None:
            return self._read_edit_number(number)
        is_odd = text.startswith(("=", "#")) and not is_quoted
        if fold_text(text) not in self._by_folded and (
            is_odd or _is_reserved(text) or (_SPREADSHEET_VALUE.fullmatch(text) and not is_quoted)
        ):
            raise ValueError(
                f"there is no class {text!r}, and it does not look like a name (a spreadsheet may "
                f"have made it); write name:{text} if it is one"
            )
        return self._read_ignoring_case(text)

    def write_edit(self, label: int) -> str:
        """Returns a cell that `read_edit` takes for this class, even after a spreadsheet's save."""
        if label < 0:
            return "junk" * (label == JUNK)
        if (name := self._names.get(label)) is None:
            return "id:" * self.has_numbers_as_names + str(label)
        if name.isdecimal() and len(name) < 10 and name == str(int(name)):
            is_plain = self._match_number(int(name)) == {label}
        else:
            is_plain = not (
                _SPREADSHEET_VALUE.fullmatch(name)
                or _is_reserved(name)
                or fold_text(name) == "junk"
                or name.startswith(tuple("'#$="))
                or name.lower().startswith(("id:", "name:"))
                or name != name.strip()
            )
        return name if is_plain else f"name:{name}"

    def read_argument(self, text: str) -> Label:
        """Resolves a class as it is typed in a command: to its id, or else to a name.

        Raises:
            ValueError: If it is one class's id and another's name.
        """
        if (marked := self._read_prefixed(text)) is not None:
            return marked
        if not text.isdecimal() or int(text) not in self._ids:
            return self.read_name(text)
        if self._by_name.get(text, {int(text)}) != {int(text)}:
            raise ValueError(
                f"{text} is one class's id and another's name; say id:{text} or name:{text}"
            )
        return int(text)

    def _read_prefixed(self, text: str) -> Label | None:
        """Returns the label that an `id:` or `name:` prefix states, or None if there is none."""
        kind, colon, rest = text.partition(":")
        kind = kind.strip().lower() * bool(colon)
        if kind == "name" and rest.strip():
            labels = self._by_name.get(rest) or self._by_tidied.get(tidy_text(rest))
            return self._require_one(labels, rest) if labels else rest.strip()
        return int(rest) if kind == "id" and _DIGITS.fullmatch(rest.strip()) else None

    def _require_id(self, label: int) -> int:
        if label not in self._ids:
            raise ValueError(f"there is no class with the id {label}")
        return label

    def _match_number(self, number: int) -> set[int]:
        """Returns the classes that have this number as their id or as their name."""
        return self.named_by(number) | ({number} & self._ids)

    def _read_edit_number(self, number: int) -> int:
        """Returns the one class with this number as its id or name, or -1 for the number -1."""
        if labels := self._match_number(number):
            return self._require_one(labels, str(number))
        if number != -1:
            raise ValueError(
                f"no class has the id or the name {number}; write name:{number} for a new class"
            )
        return -1

    def _read_ignoring_case(self, name: str) -> Label:
        """Returns the id of the class with this name in any case, or else the checked new name."""
        keys = (
            (self._by_name, name),
            (self._by_tidied, tidy_text(name)),
            (self._by_folded, fold_text(name)),
        )
        if labels := next((index[key] for index, key in keys if key in index), None):
            return self._require_one(labels, name)
        if any(unicodedata.category(character) == "Cc" for character in name):
            raise ValueError(f"the new name {name!r} has a line break or another control character")
        name = tidy_text(name)
        if (first := self._new.setdefault(fold_text(name), name)) != name:
            raise ValueError(f"the new class {name!r} is also spelled {first!r}; choose one")
        return name

    def _require_one(self, labels: set[int], text: str) -> int:
        """Returns the one class that the text matched. Raises if there are more, or it is gone."""
        if len(labels) > 1:
            choices = (
                f"id:{label}" + f" ({self._all_names.get(label)})" * (label in self._all_names)
                for label in sorted(labels)
            )
            raise ValueError(f"{text!r} may mean several classes; write {' or '.join(choices)}")
        if not labels <= self._ids:
            raise ValueError(f"the class {text!r} has been merged or dropped since")
        return next(iter(labels))
