"""Tables of images, paths or embeddings: CSV, Parquet, pandas and Hugging Face datasets."""

import csv
import io
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ucl_fast.data.arrays import label_vector
from ucl_fast.data.fields import INPUTS, LABELS, usual
from ucl_fast.data.items import ItemsSource
from ucl_fast.data.label_text import plain_labels
from ucl_fast.data.source import ArraySource, Source, some
from ucl_fast.ops.inputs import InputWarning

SUFFIXES = (".csv", ".tsv", ".parquet")
_NUMBERED = re.compile(r"(?!unnamed)((?:[^\W\d].*?)?)(\d+)")
_STATE_IT = "name it with Table(..., {0}=NAME) or --{1}-column"


def is_from(value: object, library: str) -> bool:
    return any(kind.__module__.partition(".")[0] == library for kind in type(value).__mro__)


class Table:
    """A table with a row for each image or embedding, whose columns need to be named.

    A learner takes the table itself where they have usual names, such as `path` and `label`.

    Args:
        table: A CSV or Parquet file, a pandas `DataFrame`, or a split of a Hugging Face dataset.
        inputs: The column of images, paths or embeddings; or a list of an embedding's columns.
            Paths start from the file's folder.
        labels: The column of ids or names.
    """

    def __init__(
        self, table: Any, *, inputs: str | Sequence[str] | None = None, labels: str | None = None
    ) -> None:
        self._name, self._root, self._is_text = "the table", None, False
        if isinstance(table, str | os.PathLike):
            path = Path(table).expanduser()
            self._name, self._root = path.name, path.parent
            self._is_text = path.suffix.lower() != ".parquet"
            table = read_csv(path) if self._is_text else _read_parquet(path)
        self._table, self._is_split = table, is_from(table, "datasets")
        if self._is_split and isinstance(table, dict):
            raise ValueError(f"the dataset has the splits {list(table)}; give one of them")
        if not hasattr(table, "__len__") or not (self._is_split or hasattr(table, "columns")):
            raise TypeError(f"table is a {type(table).__name__}; expected a table with a length")
        self._columns = list(table.column_names if self._is_split else table.columns)
        if len(table) == 0:
            raise ValueError(f"{self._name} has no rows under its header")
        given = [inputs] if isinstance(inputs, str) else list(inputs or ())
        for column in (*given, *[labels] * (labels is not None)):
            if column not in self._columns:
                raise ValueError(f"{self._has()}, and no {column!r}")
        self._label_columns = [labels] if labels is not None else usual(self._columns, LABELS)
        self._inputs = given or self._find_inputs()

    def _has(self) -> str:
        return f"{self._name} has the columns {some([*map(repr, self._columns)], 8)}"

    def _find_inputs(self) -> list[Any]:
        """A column with a usual name, or else the one series of numbered columns."""
        others = [column for column in self._columns if column not in self._label_columns]
        series = defaultdict(list)
        for column in others:
            if numbered := _NUMBERED.fullmatch(str(column).strip().lower()):
                series[numbered[1]].append((int(numbered[2]), column))
        bare = sorted(number for number, _ in series[""])
        if bare and bare != list(range(min(bare[0], 1), min(bare[0], 1) + len(bare))):
            del series[""]  # these are the values of a table that has no header
        choices = [[column] for column in usual(others, INPUTS)]
        choices += [[c for _, c in sorted(pairs)] for pairs in series.values() if len(pairs) > 1]
        if len(choices) != 1:
            raise ValueError(
                f"{self._has()}; expected a first row that names one column of inputs, such as "
                "'path' or 'embedding', or numbered ones such as e0, e1. Or "
                + _STATE_IT.format("inputs", "input")
            )
        if len(choices[0]) > 1 and (left := [str(c) for c in others if c not in choices[0]]):
            message = (
                f"{self._name}: the columns {some(left)} are not read as part of the embedding"
            )
            warnings.warn(message, InputWarning, stacklevel=4)
        return choices[0]

    def _column(self, name: Any) -> Any:
        if not self._is_split:
            return self._table[name].tolist()
        feature, split = self._table.features[name], self._table.with_format(None)
        if type(feature).__name__ == "Image":  # left as files, to be decoded as ours are
            return split.cast_column(name, type(feature)(decode=False))[name]
        values = split.with_format("numpy", columns=[name])[:][name]
        return list(values) if values.ndim > 1 else values.tolist()

    def _label_cells(self) -> Any:
        if len(self._label_columns) != 1:
            raise ValueError(
                f"{self._has()}; expected one of labels, such as 'label'. Or "
                + _STATE_IT.format("labels", "label")
            )
        return self._column(self._label_columns[0])

    def _labels(self) -> np.ndarray:
        """Returns the labels with no learner to resolve them against, as a detector needs them."""
        labels, name = self._label_cells(), f"column {self._label_columns[0]!r} of {self._name}"
        return label_vector(
            plain_labels(labels, name) if self._is_text else labels, name, len(labels)
        )

    def _numbers(self, cells: Any, row: int) -> np.ndarray:
        """One row's embedding, from its columns or from one cell such as "[0.5, 1]"."""
        try:
            if isinstance(cells, str):
                cells = re.split(r"[\s,]+", cells.strip().strip("[]()").strip())
            elif self._is_text:
                cells = [cell.replace(",", ".") for cell in cells]
            return np.array(cells, dtype=np.float64)
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"{self._name} has a value that is no number in row {row}, counted from 0 under "
                f"the header: {error}"
            ) from None

    def _rows(self) -> Source:
        cells = self._column(self._inputs[0])
        first = cells[0]
        is_listed = isinstance(first, str) and re.fullmatch(r"\s*[\[(][^/]*[\])]\s*", first)
        if len(self._inputs) > 1:
            cells = zip(*map(self._column, self._inputs), strict=True)
        elif isinstance(first, str) and not is_listed:
            if missing := [
                i for i, c in enumerate(cells) if not isinstance(c, str) or not c.strip()
            ]:
                raise ValueError(f"{self._name} has no path in row {missing[0]}, counted from 0")
            return ItemsSource([c.strip().replace("\\", "/") for c in cells], root=self._root)
        elif not is_listed and np.ndim(first) != 1:
            return ItemsSource(cells, root=self._root)
        rows = [self._numbers(values, row) for row, values in enumerate(cells)]
        if odd := [row for row, values in enumerate(rows) if values.shape != rows[0].shape]:
            raise ValueError(
                f"{self._name} has {rows[odd[0]].size} values in row {odd[0]}; expected "
                f"{rows[0].size}, as in row 0"
            )
        return ArraySource(np.stack(rows), self._name)

    def _source(self) -> Source:
        source = self._rows()
        source.labels = self._labels  # type: ignore[method-assign]
        source.label_cells = self._label_cells  # type: ignore[method-assign]
        source.label_origin = "csv" if self._is_text else "file"
        source.has_labels = bool(self._label_columns)
        if self._is_split and len(self._label_columns) == 1:
            feature = self._table.features[self._label_columns[0]]
            source.class_names = getattr(feature, "names", None)
        return source


def _read_parquet(path: Path) -> Any:
    import pandas

    try:
        return pandas.read_parquet(path)
    except ImportError:
        raise ImportError(f"{path} needs pyarrow: pip install 'ucl-fast[parquet]'") from None
    except ValueError as error:
        raise ValueError(f"{path} cannot be read: {error}") from None


def read_csv(path: Path) -> Any:
    """Every cell as text, without the rows that are blank. The index is each row's line, from 1."""
    import pandas

    try:
        text = path.read_text(encoding="utf-8-sig")
        if "\0" in text:
            raise UnicodeError
        delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
        lines = csv.reader(
            io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        numbered = ((lines.line_num, row) for row in lines)
        filled = {line: row for line, row in numbered if any(map(str.strip, row))}
        header, *rows = filled.values() or [[]]
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as CSV in UTF-8") from None
    except csv.Error as error:
        raise ValueError(f"{path} cannot be read: {error}") from None
    for index, row in enumerate(rows):
        if any(map(str.strip, row[len(header) :])):
            raise ValueError(
                f"{path} has {len(row)} cells in row {index} under its first line, which has "
                f"{len(header)}; expected that line to name the columns"
            )
    names = [name.strip() or f"unnamed {place}" for place, name in enumerate(header)]
    if len(set(names)) < len(names):
        raise ValueError(f"{path} has a column's name twice in its first line")
    table = pandas.DataFrame(
        [(row + [""] * len(names))[: len(names)] for row in rows], [*filled][1:], names
    )
    blank = [name for name in names if name.startswith("unnamed ") and not table[name].any()]
    return table.drop(columns=blank)
