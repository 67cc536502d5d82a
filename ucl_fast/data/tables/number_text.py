"""Parses numbers as tables write them: with either decimal mark, grouped digits, or in lists."""

import re
from collections.abc import Sequence

import numpy as np

# A row's cells are matched as one text, with this after each, which is far faster than singly.
_END = "\0"
_TYPOGRAPHY = str.maketrans(
    "\N{MINUS SIGN}\N{EN DASH}\N{FULLWIDTH HYPHEN-MINUS}\N{FULLWIDTH FULL STOP}"
    "\N{FULLWIDTH COMMA}\N{RIGHT SINGLE QUOTATION MARK}"
    "\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}",
    "---.,'   ",
)
_ACCOUNTANTS_MINUS = re.compile(r"(?<![^\0])\s*(?:\(([^\0()]+)\)|([^\0]+)-)\s*(?![^\0])")
_OTHER_MARK = {".": ",", ",": "."}
_WRAPPER = re.compile(r"(?:array|tensor)\((\[.*\])[^\]]*\)", re.DOTALL)
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")
_BRACKETED = re.compile(r"[\[({][^/]*[\])}]")


def _row_pattern(decimal: str) -> re.Pattern[str]:
    """Returns the pattern of a run of cells that are numbers with this decimal mark."""
    group = f"[{_OTHER_MARK[decimal]} ']"
    whole = rf"\d+|(?!0)\d{{1,3}}(?:{group}\d{{3}})+"
    number = rf"(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?"
    return re.compile(rf"(?:\s*[-+]?(?:{number})\s*\0)*+", re.IGNORECASE)


_ROW_PATTERNS = {decimal: _row_pattern(decimal) for decimal in ".,"}


def normalise_signs(text: str) -> str:
    """Returns a number's text with ASCII marks, and with (1) or 1- written as -1."""
    text = text if text.isascii() else text.translate(_TYPOGRAPHY)
    if "(" in text or re.search(r"-\s*(?![^\0])", text):
        text = _ACCOUNTANTS_MINUS.sub(lambda found: "-" + (found[1] or found[2]), text)
    return text


def is_number(cell: str) -> bool:
    """Returns whether the text is one number, with either decimal mark."""
    return any(row.fullmatch(normalise_signs(cell) + _END) for row in _ROW_PATTERNS.values())


def is_list(cell: str) -> bool:
    """Returns whether the text is in brackets, or is several numbers."""
    cell = cell.strip()
    if _BRACKETED.fullmatch(cell) or _WRAPPER.fullmatch(cell):
        return True
    return not is_number(cell) and all(map(is_number, re.split(r"[\s,;]+", cell, maxsplit=8)[:8]))


def split_list(cell: str) -> list[str]:
    """Returns the values of a list such as "[0.5, 1]", "0.5 1" or "[0,5; 1]", still as text."""
    text = _NUMPY_SCALAR.sub(r"\1", _WRAPPER.sub(r"\1", cell)).strip().strip("[](){}").strip()
    if "..." in text:
        raise ValueError(
            "its list was cut short with '...', as NumPy prints a long array; write each "
            "embedding with tolist(), or save the table as Parquet"
        )
    if ";" in text:
        return text.split(";")
    if ", " in text and re.search(r"\d,\d", text):
        raise ValueError(
            "its list has commas with and without a space after them, so some may be within "
            "numbers; write it as in [0.5, 1234]"
        )
    if re.search(r"[^\s,]\s+[^\s,]", text) and not re.search(r",\s", text):
        return text.split()
    return text.split(",")


def read_numbers(rows: Sequence[Sequence[str]], name: str, separator: str | None) -> np.ndarray:
    """Parses rows of equal length to float64, with one decimal mark for them all.

    Args:
        rows: The cells, as text.
        name: What to call the table in a message.
        separator: What separates the cells in the table's file, if it has one.

    Raises:
        ValueError: If a cell is no number, or the decimal mark is mixed or cannot be told.
    """
    texts = [normalise_signs(_END.join(row) + _END) for row in rows]
    misfits = {decimal: _first_misfit(texts, decimal) for decimal in _ROW_PATTERNS}
    marks = [decimal for decimal, misfit in misfits.items() if misfit is None]
    if not marks:
        places = sorted(misfit for misfit in misfits.values() if misfit)
        cells = [(rows[row][column], row) for row, column in places]
        for cell, row in cells:
            if not is_number(cell):
                raise ValueError(
                    f"{name} has a value that is no number in row {row}, counted from 0 under "
                    f"the header: {cell[:40]!r}; mend it, or take the row out"
                )
        both = " and ".join(f"{cell!r} in row {row}" for cell, row in cells)
        raise ValueError(
            f"{name} has {both}, counted from 0 under the header; write all numbers with a "
            "decimal point, or all with a decimal comma"
        )
    decimal = marks[0] if len(marks) == 1 else _guess_decimal_mark(texts, name, separator)
    to_python_syntax = str.maketrans(decimal, ".", _OTHER_MARK[decimal] + " '")
    values = np.empty((len(rows), len(rows[0])))
    for row, text in enumerate(texts):
        values[row] = [*map(float, text.translate(to_python_syntax).split(_END)[:-1])]
    return values


def _first_misfit(texts: Sequence[str], decimal: str) -> tuple[int, int] | None:
    """Returns the row and the column of the first cell that is no number with this mark."""
    for row, text in enumerate(texts):
        fitting = _ROW_PATTERNS[decimal].match(text)
        assert fitting is not None
        if fitting.end() < len(text):
            return row, text.count(_END, 0, fitting.end())
    return None


def _guess_decimal_mark(texts: Sequence[str], name: str, separator: str | None) -> str:
    """Returns the decimal mark where either would fit, since all numbers are like 5 or 1,234.

    Spreadsheets separate cells with semicolons where the comma is the decimal mark. In other files
    a point is the decimal mark. So it is in a file with semicolons, if every number has one, as a
    program writes them. Any other case is an error.
    """
    cells = [(cell, row) for row, text in enumerate(texts) for cell in text.split(_END)[:-1]]
    marked = [(cell, row) for cell, row in cells if "." in cell or "," in cell]
    marks = {"." if "." in cell else "," for cell, _ in marked}
    if marks == {","} and separator == ";":
        return ","
    if not marks or (marks == {"."} and (separator != ";" or len(marked) == len(cells))):
        return "."
    cell, row = next((pair for pair in marked if "," in pair[0]), marked[0])
    raise ValueError(
        f"{name} has {cell.strip()!r} in row {row}, counted from 0 under the header, and no number "
        "shows whether that mark parts thousands or decimals; save the numbers with no mark "
        "between thousands, and with four decimal places if they have any"
    )
