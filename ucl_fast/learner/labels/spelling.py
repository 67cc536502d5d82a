"""The one place where text becomes a class, and a class becomes text.

A label is a name or an id by its type. Text from a file or a command has no type, so it is resolved
here, once, against the learner's own classes. docs/guide/inputs.md lists the rules.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from ucl_fast.data.label_text import folded, is_placeholder, tidied, whole_number
from ucl_fast.learner.state.ledger import JUNK

Label = int | str  # a known or proposed id, -1, JUNK, or a new class's name

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_FIGURE = re.compile(rf"(?=.*\d)(?:[\d\s.,:/%$€£()+e-]|{_MONTH}|[ap]m)+|true|false", re.IGNORECASE)
_DIGITS = re.compile("[0-9]{1,18}")
_FORMULA = tuple("=+-@\t\r")  # what a cell may not start with, and so gets an apostrophe for
_DECISIONS = ("known", "novel")


class Reading(NamedTuple):
    """What the label of some data most likely means."""

    label: Label
    doubt: str = ""
    """What else it may mean. Nothing is learned under a label that has a doubt."""


def class_name(names: Mapping[int, str], label: int) -> str:
    """Returns a class's name, or else its id, marked as one if that number is another's name."""
    return names.get(label) or ("id:" * (str(label) in names.values()) + str(label))


def _as_number(text: str) -> float | None:
    if not any(map(str.isdigit, text)):  # "nan" and "inf" are words
        return None
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return None


def _is_no_name(text: str) -> bool:
    return is_placeholder(text) or folded(text) in _DECISIONS


class Spelling:
    """Reads and writes the classes of one learner.

    In all text, `id:7` is an id and `name:7` is a name.

    Args:
        ids: The known and the proposed ids.
        written: The names when the file was written, which classes may have lost since.
        discovered: The ids that the learner gave out itself, and a user's own files do not mean.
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
        self._exact: dict[str, set[int]] = defaultdict(set)
        self._same: dict[str, set[int]] = defaultdict(set)
        self._alike: dict[str, set[int]] = defaultdict(set)
        self._numbers: dict[float | None, set[int]] = defaultdict(set)
        self._all_names = {**(written or {}), **names}
        for label, name in [*names.items(), *(written or {}).items()]:
            if label in self._ids or name not in names.values():
                self._exact[name].add(label)
                self._same[tidied(name)].add(label)
                self._alike[folded(name)].add(label)
                if (number := _as_number(name)) is not None:
                    self._numbers[number].add(label)
        self._new: dict[str, str] = {}

    @property
    def has_numbers_as_names(self) -> bool:
        return bool(self._numbers)

    def named_by(self, number: int) -> set[int]:
        """Returns the classes whose name is this number. A spreadsheet turns 007 into 7."""
        return self._numbers.get(number, set())

    def read_name(self, name: str, beside: Collection[str] = ()) -> Label:
        """Returns the id of the class with this name, or the name of a new class.

        Args:
            beside: The other names that came with it. Among those, "a" is not a slip for "A".

        Raises:
            ValueError: If it differs from a class's name only in case.
        """
        if labels := self._exact.get(name) or self._same.get(tidied(name)):
            return self._one(labels, name)
        for label in self._alike.get(folded(name), ()):
            if (known := self._all_names[label]) not in beside:
                raise ValueError(
                    f"the label {name!r} is nearly the name of class {label}, {known!r}. Spell it "
                    "so if it is that class; if not, learn it under another name and rename it"
                )
        return self._new.setdefault(tidied(name), name)

    def read_data(self, text: str, *, is_csv: bool, beside: Collection[str] = ()) -> Reading:
        """Resolves a label of data to learn or to test on, such as a folder's name or a cell.

        A name comes before an id. A CSV file is typed by hand, so case does not count there.
        """
        if text not in self._exact:
            text = text[1:] if text[:1] == "'" and text[1:].startswith(_FORMULA) else text
        if text not in self._exact and (marked := self._marked(text)) is not None:
            return Reading(marked)
        plain = tidied(text)
        number = int(plain) if _DIGITS.fullmatch(plain) else whole_number(plain)
        if number is not None:
            return self._number_of_data(text, number, is_csv, beside)
        if plain not in self._same:
            for label in self._numbers.get(_as_number(plain), ()):
                if (name := self._all_names[label]) not in beside:
                    doubt = f"{plain} may be class {name!r}; spell it so, or write name:{plain}"
                    return Reading(label, doubt)
            title = re.fullmatch("class ([0-9]{1,18})", plain)  # as other tools are told
            if title and int(title[1]) in self._ids and int(title[1]) not in self._names:
                return Reading(int(title[1]))
        if is_csv and text not in self._exact:
            meant = self._in_any_case(plain)
            return Reading(meant, self._doubt_of_export(meant) if isinstance(meant, str) else "")
        return Reading(self.read_name(text, beside))

    def _doubt_of_export(self, name: str) -> str:
        """Returns a doubt for a new name that is what `share` tells other tools in place of one."""
        is_title = re.fullmatch(r"(junk|novel|proposed [0-9]+)(~[0-9]+)?", name)
        is_escaped = "_" in name and name in (own.replace("$", "_") for own in self._names.values())
        if not self._ids or not (is_title or is_escaped):
            return ""
        return (
            f"{name!r} may come from Label Studio or FiftyOne, and be no new class; give that "
            f"export to accept --from or to correct, or write name:{name}"
        )

    def _number_of_data(
        self, text: str, number: int, is_csv: bool, beside: Collection[str]
    ) -> Reading:
        plain, own_name = tidied(text), self._names.get(number)
        either = f"write id:{number} or name:{plain} to say which"
        spelled = self._exact.get(text) or self._same.get(plain)
        alike = {c for c in self.named_by(number) if self._all_names[c] not in beside}
        if named := spelled or alike:
            label = self._one(named, plain)
            goes_by_it = number in self._ids - self._discovered and own_name is None
            if goes_by_it or not (spelled or is_csv):
                doubt = f"{plain} may be class {label}, {self._names[label]!r}, or another"
                return Reading(label, f"{doubt}; {either}")
            return Reading(label)
        new = str(number) if is_csv and not _DIGITS.fullmatch(plain) else plain
        if number not in self._ids:
            return Reading(new)
        doubt = f"{plain} may be the id of class {class_name(self._names, number)!r}, or a new name"
        if own_name is None:
            is_sure = not (self._numbers and number in self._discovered)
            return Reading(number, "" if is_sure else f"{doubt}; {either}")
        if _as_number(own_name) is None:
            return Reading(number, "" if is_csv else f"{doubt}; {either}")
        return Reading(new, f"{doubt}; {either}" if is_csv else "")

    def write_data(self, label: int, *, is_csv: bool = True) -> str:
        """Returns the plainest text that `read_data` takes for this class."""
        name = self._names.get(label)
        marked = [f"id:{label}", f"id: {label}"]
        for text in [str(label), *marked] if name is None else [name, f"name:{name}", *marked]:
            cell = "'" * text.startswith(_FORMULA) + text.lstrip(" ")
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
        if is_quoted := text.startswith("'") and text not in self._exact:
            text = text[1:].strip()
        if (marked := self._marked(cell if cell.startswith("name:") else text)) is not None:
            return self._in_any_case(marked) if isinstance(marked, str) else self._known(marked)
        if not text:
            return -1
        if folded(text) == "junk":
            if "junk" in self._alike:
                raise ValueError(
                    "a class is called junk; write name:junk for it, or rename that class"
                )
            return JUNK
        if is_quoted and text in self._exact:
            return self._in_any_case(text)
        if (number := whole_number(text)) is not None:
            return self._numbered(number)
        is_odd = text.startswith(("=", "#")) and not is_quoted
        if folded(text) not in self._alike and (
            is_odd or _is_no_name(text) or (_FIGURE.fullmatch(text) and not is_quoted)
        ):
            raise ValueError(
                f"there is no class {text!r}, and it does not look like a name (a spreadsheet may "
                f"have made it); write name:{text} if it is one"
            )
        return self._in_any_case(text)

    def write_edit(self, label: int) -> str:
        """Returns a cell that `read_edit` takes for this class, even after a spreadsheet's save."""
        if label < 0:
            return "junk" * (label == JUNK)
        if (name := self._names.get(label)) is None:
            return "id:" * self.has_numbers_as_names + str(label)
        if name.isdecimal() and len(name) < 10 and name == str(int(name)):
            is_plain = self._by_number(int(name)) == {label}
        else:
            is_plain = not (
                _FIGURE.fullmatch(name)
                or _is_no_name(name)
                or folded(name) == "junk"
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
        if (marked := self._marked(text)) is not None:
            return marked
        if not text.isdecimal() or int(text) not in self._ids:
            return self.read_name(text)
        if self._exact.get(text, {int(text)}) != {int(text)}:
            raise ValueError(
                f"{text} is one class's id and another's name; say id:{text} or name:{text}"
            )
        return int(text)

    def _marked(self, text: str) -> Label | None:
        """Returns what `id:` or `name:` states, or None if the text starts with neither."""
        kind, colon, rest = text.partition(":")
        kind = kind.strip().lower() * bool(colon)
        if kind == "name" and rest.strip():
            labels = self._exact.get(rest) or self._same.get(tidied(rest))
            return self._one(labels, rest) if labels else rest.strip()
        return int(rest) if kind == "id" and _DIGITS.fullmatch(rest.strip()) else None

    def _known(self, label: int) -> int:
        if label not in self._ids:
            raise ValueError(f"there is no class with the id {label}")
        return label

    def _by_number(self, number: int) -> set[int]:
        return self.named_by(number) | ({number} & self._ids)

    def _numbered(self, number: int) -> int:
        if labels := self._by_number(number):
            return self._one(labels, str(number))
        if number != -1:
            raise ValueError(
                f"no class has the id or the name {number}; write name:{number} for a new class"
            )
        return -1

    def _in_any_case(self, name: str) -> Label:
        keys = (self._exact, name), (self._same, tidied(name)), (self._alike, folded(name))
        if labels := next((index[key] for index, key in keys if key in index), None):
            return self._one(labels, name)
        if any(unicodedata.category(character) == "Cc" for character in name):
            raise ValueError(f"the new name {name!r} has a line break or another control character")
        name = tidied(name)
        if (first := self._new.setdefault(folded(name), name)) != name:
            raise ValueError(f"the new class {name!r} is also spelled {first!r}; choose one")
        return name

    def _one(self, labels: set[int], text: str) -> int:
        if len(labels) > 1:
            choices = (
                f"id:{label}" + f" ({self._all_names.get(label)})" * (label in self._all_names)
                for label in sorted(labels)
            )
            raise ValueError(f"{text!r} may mean several classes; write {' or '.join(choices)}")
        if not labels <= self._ids:
            raise ValueError(f"the class {text!r} has been merged or dropped since")
        return next(iter(labels))
