"""Lays out a discovery or predictions as the rows of a table, with one row for each image."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

from ucl_fast.learner.labels.spelling import Spelling
from ucl_fast.learner.novelty.discovery import Discovery
from ucl_fast.store.checksums import hash_bytes
from ucl_fast.workspace.entries import Entry, list_discovery_entries

COLUMNS = ("file", "class", "novelty", "decision", "p_value", "runner_up")
# Only a discovery's table has these two columns.
KEY, CONFIDENCE = "key", "proposal_confidence"


def tabulate_predictions(entries: Sequence[Entry], spelling: Spelling) -> Iterator[Sequence[str]]:
    """Yields the header and the rows of a table of predictions."""
    yield COLUMNS
    yield from _format_rows(entries, spelling.write_data)


def tabulate_discovery(
    found: Discovery, spelling: Spelling, folder: Path
) -> Iterator[Sequence[str]]:
    """Yields the header and the rows of discovery.csv.

    A row's key ties it to its image and to this discovery, however the table is sorted.
    """
    yield (*COLUMNS, KEY, CONFIDENCE)
    prefix, entries = make_key_prefix(found), list_discovery_entries(found, folder)
    for index, cells in enumerate(_format_rows(entries, spelling.write_edit)):
        yield [*cells, f"{prefix}{index}", format_number(entries[index].confidence)]


def make_key_prefix(found: Discovery) -> str:
    """Returns the start of this discovery's keys. Its "k" keeps them from being read as numbers."""
    return f"k{hash_bytes(found.token.encode())[:6]}-"


def format_number(value: float | None) -> str:
    return "" if value is None else f"{value:.7g}"


def _format_rows(entries: Sequence[Entry], spell: Callable[[int], str]) -> Iterator[list[str]]:
    """Yields each entry's cells for `COLUMNS`."""
    format_label = cache(lambda label: spell(label) if label >= 0 else "")
    for entry in entries:
        yield [
            entry.file,
            format_label(entry.label),
            format_number(entry.score),
            entry.decision,
            format_number(entry.p_value),
            format_label(entry.runner_up),
        ]
