"""Finds the inputs and labels in a CSV, Parquet, pandas or Hugging Face table."""

import os
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ucl_fast.data.arrays import label_vector
from ucl_fast.data.base import ArraySource, LabelOrigin, Source, shorten_list
from ucl_fast.data.fields import INPUT_NAMES, LABEL_NAMES, matching_names, normalise_name
from ucl_fast.data.items import ItemsSource
from ucl_fast.data.label_text import parse_labels
from ucl_fast.data.tables.columns import find_numbered_series, may_be_feature
from ucl_fast.data.tables.csv_files import is_csv, read_csv
from ucl_fast.data.tables.number_text import is_list, read_numbers, split_list
from ucl_fast.data.tables.parquet_files import is_parquet, parse_folder_and_split, read_parquet

_COLUMN_ADVICE = "name it with Table(..., {0}=NAME) or --{1}-column"


def is_table_path(path: Path) -> bool:
    """Returns whether this is a CSV or Parquet file, or a folder of Parquet parts."""
    return is_parquet(path) or (is_csv(path) and not path.is_dir())


def is_from_library(value: object, library: str) -> bool:
    """Returns whether a value's type or a base of it is from this library, without importing it."""
    return any(kind.__module__.partition(".")[0] == library for kind in type(value).__mro__)


class Table:
    """A table with a row for each image or embedding, and a choice of its columns.

    A learner takes the table itself if its columns have usual names. The inputs are then in `path`,
    `file`, `image`, `embedding` or the like, or in numbered columns such as `e0`, `e1`. The labels
    are in `label`, `class`, `target`, `category` or `y`. Case does not count. Make one of these to
    name other columns.

    Paths start from the file's folder. An embedding in one cell is a list of any length, as in
    `[0.5, 1]` or `0.5 1`. Beside numbered columns, text, ids, folds and pandas's index are left
    out. Any other column of numbers may be a feature, so it is an error until `inputs` is given.

    A CSV file is read by these rules:

    - Its name ends in `.csv`, `.tsv`, `.tab` or `.txt`, perhaps with `.gz`, `.bz2`, `.xz` or `.zip`
      after that.
    - Its encoding is UTF-8, UTF-16 or Windows-1252. Save any other as UTF-8: most files in another
      script are refused, but other Latin code pages cannot be told from Windows-1252.
    - Its separator is a comma, a semicolon, a tab or `|`, or what a `sep=` line says.
    - Its header is the line that names the inputs, within the first 200. Titles above it, repeats
      of it, a row of units, and a last row of totals that add up are skipped.
    - One decimal mark holds for the whole table: `1,234` is 1234 beside `2.5`, and 1.234 beside
      `2,5`. `(1.5)` and `1.5-` are negative.
    - If no number shows the mark, `1,234` is a decimal in a file with semicolons, and an error in
      others. `1.234` is a decimal, but an error beside whole numbers in a file with semicolons.

    Parquet needs `pip install 'ucl-fast[parquet]'`. A folder with Parquet files and no image is one
    table, whose parts are read in the order of their names. Subfolders such as `label=cat` give a
    column. If the folder holds several splits, name one, as in `FOLDER:train`. The names of a
    Hugging Face `ClassLabel` are kept.

    Args:
        table: A CSV or Parquet file, a folder of Parquet parts, a pandas `DataFrame`, or a split of
            a Hugging Face dataset.
        inputs: The column of images, paths or embeddings; or a list of an embedding's columns. "e*"
            stands for the columns e0, e1 and so on. None looks for a usual name.
        labels: The column of ids or names. None looks for a usual name.

    Raises:
        ValueError: If the table is empty or cannot be read, a named column is missing, or the
            inputs cannot be told from the other columns. A bad cell raises when the table is used.
        TypeError: If `table` is of none of these kinds.
        FileNotFoundError: If the file does not exist.
        ImportError: If the table is in Parquet, and pyarrow is not installed.

    Examples:
        >>> import pandas as pd
        >>> import ucl_fast as uf
        >>> vectors = [[1.0, 0.0], [0.9, 0.2], [0.0, 1.0], [0.2, 0.9]]
        >>> frame = pd.DataFrame({"dino": vectors, "kind": ["cat", "cat", "dog", "dog"]})
        >>> learner = uf.Learner(backbone=None, holdout=0)
        >>> _ = learner.learn(uf.Table(frame, inputs="dino", labels="kind"))
        >>> learner.names
        {0: 'cat', 1: 'dog'}
    """

    def __init__(
        self, table: Any, *, inputs: str | Sequence[str] | None = None, labels: str | None = None
    ) -> None:
        input_columns = [inputs] if isinstance(inputs, str) else list(inputs or ())
        self._name, self._is_text = "the table", False
        self._roots: list[Path] = [Path()]
        self._separator: str | None = None
        self._class_names: dict[str, list[str]] = {}
        self._origin: LabelOrigin = "frame"
        if isinstance(table, str | os.PathLike):
            table = self._read(Path(table).expanduser(), input_columns, labels)
            self._origin = "csv" if self._is_text else "file"
        self._table, self._is_hugging_face = table, is_from_library(table, "datasets")
        if self._is_hugging_face and isinstance(table, dict):
            raise ValueError(f"the dataset has the splits {list(table)}; give one of them")
        if not hasattr(table, "__len__") or not (
            self._is_hugging_face or hasattr(table, "columns")
        ):
            raise TypeError(f"table is a {type(table).__name__}; expected a table with a length")
        self._columns = list(table.column_names if self._is_hugging_face else table.columns)
        if len(table) == 0:
            raise ValueError(f"{self._name} has no rows under its header")
        if len(set(self._columns)) < len(self._columns):
            raise ValueError(f"{self._describe_columns()}, with a name twice; give each its own")
        input_columns = _expand_series(input_columns, self._columns)
        for column in input_columns if labels is None else [*input_columns, labels]:
            if column not in self._columns:
                raise ValueError(f"{self._describe_columns()}, and no {column!r}")
        self._label_columns = (
            [labels] if labels is not None else matching_names(self._columns, LABEL_NAMES)
        )
        self._inputs = input_columns or self._find_inputs()

    def _read(self, path: Path, inputs: list[Any], labels: str | None) -> Any:
        """Returns a file's cells as a DataFrame, and notes its format and where its paths start."""
        self._name, self._roots = path.name or str(path), [path.parent]
        if is_parquet(path):
            if (folder := parse_folder_and_split(path)[0]).is_dir():
                self._roots = [folder, folder.absolute().parent]
            cells, self._class_names = read_parquet(path)
        elif path.is_dir():
            raise ValueError(f"{path} is a folder, and not one of Parquet parts without images")
        else:
            self._is_text = True
            cells, self._separator = read_csv(path, lambda row: _rate_header(row, inputs, labels))
        return cells

    def _describe_columns(self) -> str:
        return f"{self._name} has the columns {shorten_list([*map(repr, self._columns)], 8)}"

    def _find_inputs(self) -> list[Any]:
        """Returns the column with a usual name, or else the one series of numbered columns."""
        others = [column for column in self._columns if column not in self._label_columns]
        series = find_numbered_series(others)
        choices = [[column] for column in matching_names(others, INPUT_NAMES)] + [*series.values()]
        if len(choices) != 1:
            raise ValueError(
                f"{self._describe_columns()}; expected a first row that names one column of "
                "inputs, such as 'path' or 'embedding', or numbered ones such as e0, e1. Or "
                + _COLUMN_ADVICE.format("inputs", "input")
            )
        for pattern, chosen in series.items():
            rest = {*others} - {*chosen}
            left_out = [repr(c) for c in others if c in rest and may_be_feature(c, self._column(c))]
            if left_out:
                raise ValueError(
                    f"{self._name} has numbers in {shorten_list(left_out)}, which may be part of "
                    f"the embedding in {chosen[0]} to {chosen[-1]}. To leave them out, give "
                    f"--input-column '{pattern}' or Table(..., inputs='{pattern}'); to read them "
                    "too, name them as further inputs; or name one with --label-column or labels="
                )
        return choices[0]

    def _column(self, name: Any) -> Any:
        """Returns a column's cells as a sequence."""
        if not self._is_hugging_face:
            return self._table[name].tolist()
        feature, split = self._table.features[name], self._table.with_format(None)
        if type(feature).__name__ == "Image":
            # Images stay undecoded, so that they are decoded as any other file is.
            return split.cast_column(name, type(feature)(decode=False))[name]
        values = split.with_format("numpy", columns=[name])[:][name]
        return list(values) if values.ndim > 1 else values.tolist()

    def _label_cells(self) -> Any:
        """Returns the cells of the one column of labels, as they are written."""
        if len(self._label_columns) != 1:
            raise ValueError(
                f"{self._describe_columns()}; expected one of labels, such as 'label'. Or "
                + _COLUMN_ADVICE.format("labels", "label")
            )
        return self._column(self._label_columns[0])

    def _labels(self) -> np.ndarray:
        """Returns the labels as ids or names by their text alone, as a detector needs them."""
        labels, name = self._label_cells(), f"column {self._label_columns[0]!r} of {self._name}"
        return label_vector(
            parse_labels(labels, name) if self._is_text else labels, name, len(labels)
        )

    def _open_inputs(self) -> Source:
        """Returns the source of the inputs: images or embeddings, as the first cell shows."""
        if len(self._inputs) > 1:
            return self._open_embeddings([*zip(*map(self._column, self._inputs), strict=True)])
        cells = self._column(self._inputs[0])
        first = next((cell for cell in cells if not _is_blank(cell)), "")
        is_embedding = is_list(first) if isinstance(first, str) else np.ndim(first) == 1
        if blank := [row for row, cell in enumerate(cells) if _is_blank(cell)]:
            what = "path" if isinstance(first, str) else "image"
            what = "embedding" if is_embedding else what
            raise ValueError(f"{self._name} has no {what} in row {blank[0]}, counted from 0")
        if not isinstance(first, str):
            return self._open_embeddings(cells) if is_embedding else self._open_images(cells)
        if not_text := [row for row, cell in enumerate(cells) if not isinstance(cell, str)]:
            raise ValueError(f"{self._name} has text in some rows, and none in row {not_text[0]}")
        if not is_embedding:
            return self._open_images([cell.strip().replace("\\", "/") for cell in cells])
        return self._open_embeddings(self._convert_rows(split_list, cells), is_text=True)

    def _open_images(self, cells: Any) -> Source:
        """Returns the source of these images. Paths start from the root that holds the first."""
        first = cells[0].get("path") if isinstance(cells[0], dict) else cells[0]
        holding = [r for r in self._roots if isinstance(first, str) and os.path.lexists(r / first)]
        root = (holding or self._roots)[0]
        if isinstance(cells[0], str):
            cells = [_as_on_disk(cell, root) for cell in cells]
        return ItemsSource(cells, root=root)

    def _open_embeddings(self, rows: Sequence[Any], *, is_text: bool = False) -> Source:
        """Returns the source of these vectors, whose values may still be text."""
        is_text = is_text or self._is_text
        if not is_text:
            rows = self._convert_rows(_as_vector, rows)
        if ragged := [row for row, values in enumerate(rows) if len(values) != len(rows[0])]:
            raise ValueError(
                f"{self._name} has {len(rows[ragged[0]])} values in row {ragged[0]}; expected "
                f"{len(rows[0])}, as in row 0"
            )
        values = read_numbers(rows, self._name, self._separator) if is_text else np.stack(rows)
        return ArraySource(values, self._name)

    def _convert_rows(self, convert: Callable[[Any], Any], rows: Sequence[Any]) -> list[Any]:
        """Applies `convert` to each row, and names the row in any error."""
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
        """Returns the source of the inputs, with this table's labels and class names attached."""
        source = self._open_inputs()
        source.labels = self._labels  # type: ignore[method-assign]
        source.label_cells = self._label_cells  # type: ignore[method-assign]
        source.label_origin = self._origin
        source.has_labels = bool(self._label_columns)
        if len(self._label_columns) == 1:
            (column,) = self._label_columns
            source.class_names = (
                getattr(self._table.features[column], "names", None)
                if self._is_hugging_face
                else self._class_names.get(column)
            )
        return source


def _expand_series(names: list[Any], columns: list[Any]) -> list[Any]:
    """Returns the names, with the columns e0, e1 and so on in place of "e*"."""
    series, known = find_numbered_series(columns) if names else {}, {*columns}
    return [
        column
        for name in names
        for column in ([name] if name in known else series.get(normalise_name(name), [name]))
    ]


def _rate_header(cells: list[str], inputs: list[Any], labels: str | None) -> int:
    """Returns 2 for a line that names inputs and labels, 1 for inputs alone, and 0 for others."""
    if inputs:
        has_inputs = bool({*_expand_series(inputs, cells)} & {*cells})
    else:
        has_inputs = bool(matching_names(cells, INPUT_NAMES) or find_numbered_series(cells))
    return has_inputs and 1 + bool(labels in cells or matching_names(cells, LABEL_NAMES))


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
    """Returns the path with its accents composed or decomposed, as the file system has them."""
    if path.isascii():
        return path
    forms = path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path)
    return next((form for form in forms if os.path.lexists(root / form)), path)
