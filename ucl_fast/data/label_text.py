"""Normalises and parses the text of labels, without knowing any class."""

import re
import unicodedata
from collections.abc import Sequence

_WHOLE = re.compile(r"(-?(?:0|[1-9][0-9]{0,17}))(?:[.,]0*)?")
# NumPy's savetxt writes an id in this form.
_SCIENTIFIC = re.compile(r"[0-9]([.,][0-9]+)?[eE]\+0[0-5]")
_INVISIBLE = dict.fromkeys(map(ord, "\N{ZERO WIDTH SPACE}\N{WORD JOINER}\N{SOFT HYPHEN}\ufeff"))
_PLACEHOLDERS = {"na", "n/a", "#n/a", "nan", "<na>", "nat", "none", "null", "-", "?", ""}
_SPREADSHEET_ERROR = re.compile(r"#[\w/]+[!?]|#{3,}")


def tidy_text(text: str) -> str:
    """Returns text with its spaces and accents normalised, so that what looks alike is equal."""
    return " ".join(unicodedata.normalize("NFC", text.translate(_INVISIBLE)).split())


def fold_text(text: str) -> str:
    """Returns tidied text in which case and a final full stop do not count either."""
    return tidy_text(unicodedata.normalize("NFKC", text).casefold()).rstrip(".")


def parse_whole_number(text: str) -> int | None:
    """Returns the whole number in text such as "7" or "7.0", or None. "007" is not a number."""
    text = unicodedata.normalize("NFKC", text) if text.isdecimal() else text
    if _SCIENTIFIC.fullmatch(text) and (number := float(text.replace(",", "."))).is_integer():
        return int(number)
    found = _WHOLE.fullmatch(text)
    return int(found[1]) if found else None


def is_placeholder(text: str) -> bool:
    """Returns whether programs or people write this text in place of a missing value."""
    return fold_text(text) in _PLACEHOLDERS or bool(_SPREADSHEET_ERROR.fullmatch(text.strip()))


def parse_labels(cells: Sequence[str], name: str) -> list[int] | list[str]:
    """Returns a CSV file's labels as ids if all are whole numbers, and otherwise as names.

    Raises:
        ValueError: If all are whole numbers but for placeholders such as "NA".
    """
    texts = [tidy_text(cell) for cell in cells]
    numbers = [parse_whole_number(text) for text in texts]
    others = [row for row, number in enumerate(numbers) if number is None]
    if not others:
        return [number for number in numbers if number is not None]
    if all(is_placeholder(texts[row]) for row in others):
        raise missing_label_error(name, others, texts[others[0]])
    return texts


def missing_label_error(name: str, rows: Sequence[int], value: object) -> ValueError:
    """Returns the error for rows whose label is missing. `value` is what the first one has."""
    return ValueError(
        f"{name} has no label in row {rows[0]}, counted from 0 ({value!r}; {len(rows)} such in "
        "all); give those rows a label, or leave them out"
    )
