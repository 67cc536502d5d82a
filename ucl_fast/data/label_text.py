"""What can be told from the text of a label alone, without knowing any class."""

import re
import unicodedata
from collections.abc import Sequence

_WHOLE = re.compile(r"(-?(?:0|[1-9][0-9]{0,17}))(?:[.,]0*)?")
_SCIENTIFIC = re.compile(r"[0-9]([.,][0-9]+)?[eE]\+0[0-5]")  # as NumPy's savetxt writes an id
_INVISIBLE = dict.fromkeys(map(ord, "\N{ZERO WIDTH SPACE}\N{WORD JOINER}\N{SOFT HYPHEN}\ufeff"))
_PLACEHOLDERS = {"na", "n/a", "#n/a", "nan", "<na>", "nat", "none", "null", "-", "?", ""}
_SPREADSHEET_ERROR = re.compile(r"#[\w/]+[!?]|#{3,}")


def tidied(text: str) -> str:
    """Returns the same text for spellings that look the same, such as with a no-break space."""
    return " ".join(unicodedata.normalize("NFC", text.translate(_INVISIBLE)).split())


def folded(text: str) -> str:
    """Returns the same text for spellings that also differ in case or in a final full stop."""
    return tidied(unicodedata.normalize("NFKC", text).casefold()).rstrip(".")


def whole_number(text: str) -> int | None:
    """Returns the number that a spreadsheet would write as this text, such as 7 or 7.0."""
    text = unicodedata.normalize("NFKC", text) if text.isdecimal() else text
    if _SCIENTIFIC.fullmatch(text) and (number := float(text.replace(",", "."))).is_integer():
        return int(number)
    found = _WHOLE.fullmatch(text)
    return int(found[1]) if found else None


def is_placeholder(text: str) -> bool:
    """Returns whether programs or people write this text in place of a missing value."""
    return folded(text) in _PLACEHOLDERS or bool(_SPREADSHEET_ERROR.fullmatch(text.strip()))


def plain_labels(cells: Sequence[str], name: str) -> list[int] | list[str]:
    """Returns a CSV file's labels: as numbers if all are whole ones, and else as names."""
    texts = [tidied(cell) for cell in cells]
    numbers = [whole_number(text) for text in texts]
    others = [row for row, number in enumerate(numbers) if number is None]
    if not others:
        return [number for number in numbers if number is not None]
    if all(is_placeholder(texts[row]) for row in others):
        raise no_label(name, others, texts[others[0]])
    return texts


def no_label(name: str, rows: Sequence[int], value: object) -> ValueError:
    """Returns the error for rows whose label is missing. `value` is what the first one has."""
    return ValueError(
        f"{name} has no label in row {rows[0]}, counted from 0 ({value!r}; {len(rows)} such in "
        "all); give those rows a label, or leave them out"
    )
