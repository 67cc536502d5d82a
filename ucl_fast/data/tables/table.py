"""Tables of images, paths or embeddings: CSV, Parquet, pandas and Hugging Face datasets."""

import os
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ucl_fast.data.arrays import label_vector
from ucl_fast.data.base import ArraySource, LabelOrigin, Source, some
from ucl_fast.data.fields import INPUTS, LABELS, plain_name, usual
from ucl_fast.data.items import ItemsSource
from ucl_fast.data.label_text import plain_labels
from ucl_fast.data.tables.columns import may_be_feature, numbered_series
from ucl_fast.data.tables.csv_files import is_csv, read_csv
from ucl_fast.data.tables.number_text import is_list, read_numbers, split_list
from ucl_fast.data.tables.parquet_files import folder_and_split, is_parquet, read_parquet

_STATE_IT = "name it with Table(..., {0}=NAME) or --{1}-column"


def is_table_path(path: Path) -> bool:
    """Returns whether this is a CSV or Parquet file, or a folder of Parquet parts."""
    return is_parquet(path) or (is_csv(path) and not path.is_dir())


def is_from(value: object, library: str) -> bool:
    return any(kind.__module__.partition(".")[0] == library for kind in type(value).__mro__)


class Table:
    """A table with a row for each image or embedding, whose columns need to be named.

    A learner takes the table itself where they have usual names, such as `path` and `label`.

    Args:
        table: A CSV or Parquet file, a folder of Parquet parts, a pandas `DataFrame`, or a split of
            a Hugging Face dataset.
        inputs: The column of images, paths or embeddings; or a list of an embedding's columns.
            "e*" stands for the columns e0, e1 and so on. Paths start from the file's folder.
        labels: The column of ids or names.
    """

    def __init__(
        self, table: Any, *, inputs: str | Sequence[str] | None = None, labels: str | None = None
    ) -> None:
        given = [inputs] if isinstance(inputs, str) else list(inputs or ())
        self._name, self._is_text = "the table", False
        self._roots: list[Path] = [Path()]
        self._separator: str | None = None
        self._class_names: dict[str, list[str]] = {}
        self._origin: LabelOrigin = "frame"
        if isinstance(table, str | os.PathLike):
            table = self._read(Path(table).expanduser(), given, labels)
            self._origin = "csv" if self._is_text else "file"
        self._table, self._is_split = table, is_from(table, "datasets")
        if self._is_split and isinstance(table, dict):
            raise ValueError(f"the dataset has the splits {list(table)}; give one of them")
        if not hasattr(table, "__len__") or not (self._is_split or hasattr(table, "columns")):
            raise TypeError(f"table is a {type(table).__name__}; expected a table with a length")
        self._columns = list(table.column_names if self._is_split else table.columns)
        if len(table) == 0:
            raise ValueError(f"{self._name} has no rows under its header")
        if len(set(self._columns)) < len(self._columns):
            raise ValueError(f"{self._has()}, with a name twice; give each its own")
        given = _with_series(given, self._columns)
        for column in (*given, *[labels] * (labels is not None)):
            if column not in self._columns:
                raise ValueError(f"{self._has()}, and no {column!r}")
        self._label_columns = [labels] if labels is not None else usual(self._columns, LABELS)
        self._inputs = given or self._find_inputs()

    def _read(self, path: Path, inputs: list[Any], labels: str | None) -> Any:
        self._name, self._roots = path.name or str(path), [path.parent]
        if is_parquet(path):
            if (folder := folder_and_split(path)[0]).is_dir():
                self._roots = [folder, folder.absolute().parent]
            cells, self._class_names = read_parquet(path)
        elif path.is_dir():
            raise ValueError(f"{path} is a folder, and not one of Parquet parts without images")
        else:
            self._is_text = True
            cells, self._separator = read_csv(path, lambda row: _rate_header(row, inputs, labels))
        return cells

    def _has(self) -> str:
        return f"{self._name} has the columns {some([*map(repr, self._columns)], 8)}"

    def _find_inputs(self) -> list[Any]:
        """Returns the column with a usual name, or else the one series of numbered columns."""
        others = [column for column in self._columns if column not in self._label_columns]
        series = numbered_series(others)
        choices = [[column] for column in usual(others, INPUTS)] + [*series.values()]
        if len(choices) != 1:
            raise ValueError(
                f"{self._has()}; expected a first row that names one column of inputs, such as "
                "'path' or 'embedding', or numbered ones such as e0, e1. Or "
                + _STATE_IT.format("inputs", "input")
            )
        for pattern, chosen in series.items():
            rest = {*others} - {*chosen}
            left = [repr(c) for c in others if c in rest and may_be_feature(c, self._column(c))]
            if left:
                raise ValueError(
                    f"{self._name} has numbers in {some(left)}, which may be part of the embedding "
                    f"in {chosen[0]} to {chosen[-1]}. To leave them out, give --input-column "
                    f"'{pattern}' or Table(..., inputs='{pattern}'); to read them too, name them "
                    "as further inputs; or name one with --label-column or labels="
                )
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

    def _rows(self) -> Source:
        if len(self._inputs) > 1:
            return self._embeddings([*zip(*map(self._column, self._inputs), strict=True)])
        cells = self._column(self._inputs[0])
        first = next((cell for cell in cells if not _is_blank(cell)), "")
        is_embedding = is_list(first) if isinstance(first, str) else np.ndim(first) == 1
        if blank := [row for row, cell in enumerate(cells) if _is_blank(cell)]:
            what = "embedding" if is_embedding else "path" if isinstance(first, str) else "image"
            raise ValueError(f"{self._name} has no {what} in row {blank[0]}, counted from 0")
        if not isinstance(first, str):
            return self._embeddings(cells) if is_embedding else self._images(cells)
        if odd := [row for row, cell in enumerate(cells) if not isinstance(cell, str)]:
            raise ValueError(f"{self._name} has text in some rows, and none in row {odd[0]}")
        if not is_embedding:
            return self._images([cell.strip().replace("\\", "/") for cell in cells])
        return self._embeddings(self._converted(split_list, cells), is_text=True)

    def _images(self, cells: Any) -> Source:
        first = cells[0].get("path") if isinstance(cells[0], dict) else cells[0]
        holding = [r for r in self._roots if isinstance(first, str) and os.path.lexists(r / first)]
        root = (holding or self._roots)[0]
        if isinstance(cells[0], str):
            cells = [_as_on_disk(cell, root) for cell in cells]
        return ItemsSource(cells, root=root)

    def _embeddings(self, rows: Sequence[Any], *, is_text: bool = False) -> Source:
        if not (is_text := is_text or self._is_text):
            rows = self._converted(_as_vector, rows)
        if odd := [row for row, values in enumerate(rows) if len(values) != len(rows[0])]:
            raise ValueError(
                f"{self._name} has {len(rows[odd[0]])} values in row {odd[0]}; expected "
                f"{len(rows[0])}, as in row 0"
            )
        values = read_numbers(rows, self._name, self._separator) if is_text else np.stack(rows)
        return ArraySource(values, self._name)

    def _converted(self, convert: Callable[[Any], Any], rows: Sequence[Any]) -> list[Any]:
        converted: list[Any] = []
        try:
            for row in rows:
                converted.append(convert(row))
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"{self._name} has a value that is no number in row {len(converted)}, counted "
                f"from 0 under the header: {error}"
            ) from None
        return converted

    def _source(self) -> Source:
        source = self._rows()
        source.labels = self._labels  # type: ignore[method-assign]
        source.label_cells = self._label_cells  # type: ignore[method-assign]
        source.label_origin = self._origin
        source.has_labels = bool(self._label_columns)
        if len(self._label_columns) == 1:
            (column,) = self._label_columns
            source.class_names = (
                getattr(self._table.features[column], "names", None)
                if self._is_split
                else self._class_names.get(column)
            )
        return source


def _with_series(names: list[Any], columns: list[Any]) -> list[Any]:
    """Returns the names, with the columns e0, e1 and so on in place of "e*"."""
    series, known = numbered_series(columns) if names else {}, {*columns}
    return [
        column
        for name in names
        for column in ([name] if name in known else series.get(plain_name(name), [name]))
    ]


def _rate_header(cells: list[str], inputs: list[Any], labels: str | None) -> int:
    """Returns 2 for a line that names inputs and labels, 1 for inputs alone, and 0 for others."""
    if inputs:
        has_inputs = bool({*_with_series(inputs, cells)} & {*cells})
    else:
        has_inputs = bool(usual(cells, INPUTS) or numbered_series(cells))
    return has_inputs and 1 + bool(labels in cells or usual(cells, LABELS))


def _is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, float) and np.isnan(cell))


def _as_vector(cells: Any) -> np.ndarray:
    vector = np.array(cells, dtype=np.float64)
    if vector.ndim != 1:
        raise ValueError(f"it has shape {vector.shape}; expected a list of numbers")
    return vector


def _as_on_disk(path: str, root: Path) -> str:
    """Returns the path with its accents composed or apart, as the file has them."""
    if path.isascii():
        return path
    forms = path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path)
    return next((form for form in forms if os.path.lexists(root / form)), path)
