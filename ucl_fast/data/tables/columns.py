"""What the columns of a table are for, by their names and their cells."""

import numbers
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from ucl_fast.data.fields import LABELS, plain_name, usual
from ucl_fast.data.label_text import whole_number
from ucl_fast.data.tables.number_text import is_number

_NUMBERED = re.compile(r"(?!unnamed)((?:[^\W\d].*?)?)(\d+)")
_IDENTIFIER = re.compile(r"(.*_)?(id|idx|uid|uuid)|index|level_0|key|row(_?(no|number))?|nr\.?")
_ANNOTATION = re.compile(r"(.*_)?(label|fold|split)")
_UNNAMED = re.compile(r"unnamed:?_\d+(\.\d+)?|__index_level_\d+__|")


def numbered_series(columns: Iterable[Any]) -> dict[str, list[Any]]:
    """Returns each series of two or more columns such as e0 and e1, in order, under "e*"."""
    series = defaultdict(list)
    for column in columns:
        if numbered := _NUMBERED.fullmatch(plain_name(column)):
            series[numbered[1]].append((int(numbered[2]), column))
    bare = sorted(number for number, _ in series[""])
    if bare and bare != list(range(min(bare[0], 1), min(bare[0], 1) + len(bare))):
        del series[""]  # these are the values of a table that has no header
    return {
        f"{prefix}*": [column for _, column in sorted(pairs, key=lambda pair: pair[0])]
        for prefix, pairs in series.items()
        if len(pairs) > 1
    }


def identifies_rows(column: Any, cells: Sequence[Any]) -> bool:
    """Returns whether a column is an id by its name, or is the index that pandas writes."""
    name = plain_name(re.sub(r"(?<=[a-z])(?=I[Dd]$)", "_", str(column)))
    is_named_so = _IDENTIFIER.fullmatch(name) or _UNNAMED.fullmatch(name)
    return bool(is_named_so) and all(whole_number(str(cell).strip()) is not None for cell in cells)


def may_be_feature(column: Any, cells: Sequence[Any]) -> bool:
    """Returns whether a column is mostly numbers, and is not known as an id or an annotation."""
    filled = [cell for cell in cells if str(cell).strip() not in ("", "None", "nan", "<NA>")]
    numeric = sum(
        is_number(cell) if isinstance(cell, str) else isinstance(cell, numbers.Number)
        for cell in filled
    )
    is_annotation = usual([column], LABELS) or _ANNOTATION.fullmatch(plain_name(column))
    if 2 * numeric <= len(filled) or is_annotation or identifies_rows(column, filled):
        return False
    counted = [whole_number(str(cell).strip()) for cell in cells]
    return len(cells) < 4 or counted not in ([*range(len(cells))], [*range(1, len(cells) + 1)])
