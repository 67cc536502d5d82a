"""Lists a discovery or predictions as one entry for each image, for tables and for other tools."""

from collections.abc import Iterable, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ucl_fast.data.base import Source
from ucl_fast.learner.novelty.discovery import Discovery
from ucl_fast.learner.novelty.scoring import Explained
from ucl_fast.store.paths import make_relative


class Entry(NamedTuple):
    """Describes one image, and what the learner made of it."""

    file: str
    """This is the name that a person knows the image by. An array's rows are numbered from 0."""
    path: str | None
    row: int | None
    """This is the row's id in a discovery. Predictions have none."""
    label: int
    is_novel: bool | None
    score: float | None = None
    p_value: float | None = None
    runner_up: int = -1
    confidence: float | None = None
    """This is the confidence of the proposal that the image is in."""

    @property
    def decision(self) -> str:
        """Returns "known" or "novel", or "" if the learner has no threshold."""
        if self.is_novel is None:
            return ""
        return "novel" if self.is_novel else "known"


def list_discovery_entries(found: Discovery, folder: Path) -> list[Entry]:
    """Lists the batch in its order, and then the proposals' rows from the pool.

    The files of the pool's rows are given relative to `folder`, which is the learner's.
    """
    rows, confidences = found.rows.tolist(), round_confidences(found)
    # Scores and p-values are NaN where the discovery has none, as when no class was known.
    scores, p_values = (None if np.isnan(x).any() else x for x in (found.scores, found.p_values))
    row_confidences = np.array([*map(confidences.get, found.labels.tolist())], object)
    columns = found.labels, found.is_novel, scores, p_values, found.runners_up, row_confidences
    entries = _zip_entries(found.files, map(found.paths.get, rows), rows, columns)
    in_batch = set(rows)
    for label, group in found.groups.items():
        pooled = [row for row in group.rows if row not in in_batch]
        paths = [*map(found.paths.get, pooled)]
        entries += [
            Entry(
                file=relative or f"pool row {row}",
                path=path,
                row=row,
                label=label,
                is_novel=True,
                confidence=confidences.get(label),
            )
            for row, path, relative in zip(pooled, paths, make_relative(paths, folder), strict=True)
        ]
    return entries


def list_prediction_entries(explained: Explained, source: Source) -> list[Entry]:
    """Lists the images of `source` in their order."""
    columns = (
        explained.labels,
        explained.is_novel,
        explained.scores,
        explained.p_values,
        explained.runners_up,
    )
    return _zip_entries(source.files, source.paths() or repeat(None), repeat(None), columns)


def round_confidences(found: Discovery) -> dict[int, float]:
    """Returns the confidence of each proposal that has one, to the two decimals that are shown."""
    return {label: round(float(value), 2) for label, value in found.confidence.items() if value > 0}


def _zip_entries(
    files: list[str] | None, paths: Iterable[Any], rows: Iterable[Any], columns: Sequence[Any]
) -> list[Entry]:
    """Builds entries. `columns` has an array or None for each field of `Entry` from `label` on."""
    values = (repeat(None) if column is None else column.tolist() for column in columns)
    return [*map(Entry, files or map(str, range(len(columns[0]))), paths, rows, *values)]
