"""Tells what the columns of a table are for, from their names and their cells."""

import numbers
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from ucl_fast.data.fields import LABEL_NAMES, matching_names, normalise_name
from ucl_fast.data.label_text import parse_whole_number
from ucl_fast.data.tables.number_text import is_number

_NUMBERED = re.compile(r"(?!unnamed)((?:[^\W\d].*?)?)(\d+)")
_IDENTIFIER = re.compile(r"(.*_)?(id|idx|uid|uuid)|index|level_0|key|row(_?(no|number))?|nr\.?")
_ANNOTATION = re.compile(r"(.*_)?(label|fold|split)")
_UNNAMED = re.compile(r"unnamed:?_\d+(\.\d+)?|__index_level_\d+__|")


def find_numbered_series(columns: Iterable[Any]) -> dict[str, list[Any]]:
    """Returns each series of two or more columns such as e0 and e1, in order, under "e*"."""
    series = defaultdict(list)
    for column in columns:
        if numbered := _NUMBERED.fullmatch(normalise_name(column)):
            series[numbered[1]].append((int(numbered[2]), column))
    bare_numbers = sorted(number for number, _ in series[""])
    # Bare numbers are names only if they count up from 0 or 1. Others are a first row of values.
    first = min(bare_numbers[0], 1) if bare_numbers else 0
    if bare_numbers != list(range(first, first + len(bare_numbers))):
        del series[""]
    return {
        f"{prefix}*": [column for _, column in sorted(pairs, key=lambda pair: pair[0])]
        for prefix, pairs in series.items()
        if len(pairs) > 1
    }


def identifies_rows(column: Any, cells: Sequence[Any]) -> bool:
    """Returns whether a column is an id by its name, or is the index that pandas writes."""
    name = normalise_name(re.sub(r"(?<=[a-z])(?=I[Dd]$)", "_", str(column)))
    has_id_name = _IDENTIFIER.fullmatch(name) or _UNNAMED.fullmatch(name)
    return bool(has_id_name) and all(
        parse_whole_number(str(cell).strip()) is not None for cell in cells
    )


def may_be_feature(column: Any, cells: Sequence[Any]) -> bool:
    """Returns whether a column is mostly numbers, and is not known as an id or an annotation."""
    filled = [cell for cell in cells if str(cell).strip() not in ("", "None", "nan", "<NA>")]
    numeric = sum(
        is_number(cell) if isinstance(cell, str) else isinstance(cell, numbers.Number)
        for cell in filled
    )
    is_annotation = matching_names([column], LABEL_NAMES) or _ANNOTATION.fullmatch(
        normalise_name(column)
    )
    if 2 * numeric <= len(filled) or is_annotation or identifies_rows(column, filled):
        return False
    # A column that only counts the rows is an index, whatever its name.
    counted = [parse_whole_number(str(cell).strip()) for cell in cells]
    return len(cells) < 4 or counted not in ([*range(len(cells))], [*range(1, len(cells) + 1)])
