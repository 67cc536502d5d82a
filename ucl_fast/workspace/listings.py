"""A discovery or predictions as one entry an image, and those entries as a table."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ucl_fast.data.base import Source
from ucl_fast.data.label_text import folded
from ucl_fast.learner.labels.spelling import Spelling
from ucl_fast.learner.novelty.discover import Discovery
from ucl_fast.learner.novelty.scoring import Explained
from ucl_fast.learner.state.ledger import JUNK
from ucl_fast.store.files import digest
from ucl_fast.store.paths import from_folder

COLUMNS = ("file", "class", "novelty", "decision", "p_value", "runner_up")
KEY, CONFIDENCE = "key", "proposal_confidence"


class Entry(NamedTuple):
    file: str
    """As a person knows it. An array's rows are numbered from 0."""
    path: str | None
    row: int | None
    label: int
    is_novel: bool | None
    score: float | None = None
    p_value: float | None = None
    runner_up: int = -1
    confidence: float | None = None
    """That of its proposal."""

    @property
    def decision(self) -> str:
        return "" if self.is_novel is None else ("known", "novel")[self.is_novel]


@dataclass(frozen=True)
class Listing:
    entries: Sequence[Entry]
    known: Sequence[int]
    names: Mapping[int, str]
    proposed: Sequence[int] = ()
    token: str | None = None
    """The discovery's; None for predictions."""

    def titles(self) -> dict[int, str]:
        """Returns what each class is called in another tool, where a bare id would say little."""
        named = {i: self.names.get(i) for i in self.known}
        unused = UniqueNames(*self.names.values())
        titles = {label: name or unused.take(f"class {label}") for label, name in named.items()}
        titles |= {i: unused.take(f"proposed {i}") for i in self.proposed if i not in titles}
        return titles | {-1: unused.take("novel"), JUNK: unused.take("junk")}


class UniqueNames:
    """Gives out names that differ on every file system."""

    def __init__(self, *taken: str) -> None:
        self._counts = dict.fromkeys(map(folded, taken), 1)

    def take(self, wanted: str) -> str:
        name, key = wanted, folded(wanted)
        while folded(name) in self._counts:
            self._counts[key] += 1
            name = f"{wanted}~{self._counts[key]}"
        self._counts[folded(name)] = 1
        return name


def facts(entry: Entry, titles: Mapping[int, str]) -> dict[str, Any]:
    """Returns what a tool shows beside an image."""
    known = {
        "file": entry.path,
        "decision": entry.decision or None,
        "novelty": entry.score,
        "p_value": entry.p_value,
        CONFIDENCE: entry.confidence,
        "runner_up": titles.get(entry.runner_up) if entry.runner_up >= 0 else None,
    }
    return {name: value for name, value in known.items() if value is not None}


def class_confidence(entry: Entry) -> float | None:
    """Returns a figure from 0 to 1 that is lower where the entry's class is more in doubt."""
    if entry.label >= 0 and entry.is_novel:
        return entry.confidence
    if entry.p_value is None:
        return None
    return entry.p_value if entry.label >= 0 else 1 - entry.p_value


def discovery_entries(found: Discovery, folder: Path) -> list[Entry]:
    """Lists the batch in its order, and then the proposals' rows from the pool.

    The files of those rows are given from `folder`, which is the learner's.
    """
    rows = found.rows.tolist()
    # Version 0.1 gave no p-values, and a learner with no class gives no scores either.
    scores, p_values = (None if np.isnan(x).any() else x for x in (found.scores, found.p_values))
    sure = confidences(found)
    of_rows = np.array([*map(sure.get, found.labels.tolist())], object)
    fields = found.labels, found.is_novel, scores, p_values, found.runners_up, of_rows
    entries = _entries(found.files, map(found.paths.get, rows), rows, fields)
    in_batch = set(rows)
    for label, group in found.groups.items():
        pooled = [row for row in group.rows if row not in in_batch]
        paths = [*map(found.paths.get, pooled)]
        for row, path, near in zip(pooled, paths, from_folder(paths, folder), strict=True):
            file = near or f"pool row {row}"
            entries.append(Entry(file, path, row, label, True, confidence=sure.get(label)))
    return entries


def confidences(found: Discovery) -> dict[int, float]:
    """To the two places that are shown. An earlier version's discovery has none."""
    return {c: round(float(x), 2) for c, x in found.confidence.items() if x > 0}


def prediction_entries(explained: Explained, source: Source) -> list[Entry]:
    fields = (
        explained.labels, explained.is_novel, explained.scores, explained.p_values,
        explained.runners_up,
    )  # fmt: skip
    return _entries(source.files, source.paths() or repeat(None), repeat(None), fields)


def _entries(
    files: list[str] | None, paths: Iterable[Any], rows: Iterable[Any], fields: Sequence[Any]
) -> list[Entry]:
    columns = (repeat(None) if values is None else values.tolist() for values in fields)
    return [*map(Entry, files or map(str, range(len(fields[0]))), paths, rows, *columns)]


def prediction_table(entries: Sequence[Entry], spelling: Spelling) -> Iterator[Sequence[str]]:
    yield COLUMNS
    yield from _cells(entries, spelling.write_data)


def discovery_table(found: Discovery, spelling: Spelling, folder: Path) -> Iterator[Sequence[str]]:
    """A row's key ties it to its image and to this discovery, however the table is sorted."""
    yield (*COLUMNS, KEY, CONFIDENCE)
    prefix, entries = key_prefix(found), discovery_entries(found, folder)
    for place, cells in enumerate(_cells(entries, spelling.write_edit)):
        yield [*cells, f"{prefix}{place}", figure(entries[place].confidence)]


def key_prefix(found: Discovery) -> str:
    return f"k{digest(found.token.encode())[:6]}-"  # a letter first, so that it is never a number


def _cells(entries: Sequence[Entry], write: Callable[[int], str]) -> Iterator[list[str]]:
    shown = cache(lambda label: write(label) if label >= 0 else "")
    for e in entries:
        yield [
            e.file, shown(e.label), figure(e.score), e.decision, figure(e.p_value),
            shown(e.runner_up),
        ]  # fmt: skip


def figure(value: float | None) -> str:
    return "" if value is None else f"{value:.7g}"
