"""Writes discovery.html, which shows a contact sheet of sample images for each proposed class."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from ucl_fast.data.base import Source, shorten_list
from ucl_fast.data.images.resize import Framing
from ucl_fast.data.items import ItemsSource
from ucl_fast.learner.access import snapshot_of
from ucl_fast.learner.learner import Learner
from ucl_fast.learner.novelty.discovery import Discovery, fetch_rows
from ucl_fast.workspace.reports.pages import ContactSheet, Section, write_page
from ucl_fast.workspace.reports.pictures import TILE_SIDE, to_jpeg_uri
from ucl_fast.workspace.reports.summaries import (
    NEAREST,
    describe_proposals,
    describe_watch_list,
    is_unscored,
    summarise_discovery,
    tabulate_proposals,
)

_SAMPLES = 24
_SAMPLES_IF_WATCHED = 12
_MAX_WATCHED_GROUPS = 20


def write_discovery_page(
    path: Path,
    found: Discovery,
    learner: Learner,
    *,
    source: Source | None,
    title: str,
    drift: Mapping[int, str],
) -> None:
    """Writes the page of a discovery whose arrays are NumPy's.

    With no `source`, the pictures come from the rows' files, or from the pixels that `found` keeps.
    Embeddings have no pictures, so their rows are listed.
    """
    sampler, names = _Sampler(found, source, learner), learner.names
    advice = "These are samples. To see and correct every image, run this in the page's folder:"
    overview = Section(
        "Overview",
        f"{summarise_discovery(found)} {advice}",
        command="ucl-fast review .",
        rows=tabulate_proposals(found, names) if found.new_classes else (),
    )
    sections = [overview]
    for label, cells in zip(found.new_classes, describe_proposals(found, names), strict=True):
        note = f"Size {cells['Size']}."
        note += "".join(f" {key}: {cells[key]}." for key in ("Confidence", NEAREST) if cells[key])
        rows = found.groups[label].rows
        sheets = sampler.make_sheets("From most to least typical", rows, _SAMPLES)
        sections.append(Section(f"Class {label}", note, sheets=sheets, alert=drift.get(label, "")))
    if found.watch:
        sections.append(_show_watch_list(found, names, sampler))
    watched = [row for group in found.watch for row in group.rows]
    if len(outliers := np.flatnonzero((found.labels < 0) & ~np.isin(found.rows, watched))):
        sections.append(_show_outliers(found, outliers, sampler))
    write_page(path, title, sections, {})


def _show_watch_list(found: Discovery, names: Mapping[int, str], sampler: "_Sampler") -> Section:
    note = "Groups that are not proposed yet. Their images wait in the pool for more."
    if len(found.watch) > _MAX_WATCHED_GROUPS:
        note += f" The first {_MAX_WATCHED_GROUPS} are shown."
    sheets, groups = [], found.watch[:_MAX_WATCHED_GROUPS]
    for cells, group in zip(describe_watch_list(found, names), groups, strict=False):
        nearest = f", nearest to {cells[NEAREST]}" if cells[NEAREST] else ""
        caption = f"Size {cells['Size']}{nearest}: {group.reason}"
        sheets += sampler.make_sheets(caption, group.rows, _SAMPLES_IF_WATCHED)
    return Section("Watch list", note, sheets=sheets)


def _show_outliers(found: Discovery, outliers: np.ndarray, sampler: "_Sampler") -> Section:
    """Shows the most novel of the `outliers`, which are indices into the batch."""
    most_novel = outliers[np.argsort(-found.scores[outliers])][:_SAMPLES]
    caption = "Some of them" if is_unscored(found) else "The most novel"
    sheets = sampler.make_sheets(caption, found.rows[most_novel].tolist(), _SAMPLES)
    note = f"Size {len(outliers)}. These are not learned, and wait in the pool."
    return Section("In no group", note, sheets=sheets)


class _Sampler:
    """Makes contact sheets from samples of a discovery's rows."""

    def __init__(self, found: Discovery, source: Source | None, learner: Learner) -> None:
        self._found, self._source, self._state = found, source, snapshot_of(learner).started_state
        self._batch_index = {row: index for index, row in enumerate(found.rows.tolist())}

    def make_sheets(self, caption: str, rows: Sequence[int], limit: int) -> list[ContactSheet]:
        """Returns a sheet of the batch's images among `rows`, and one of the pool's."""
        parts = {
            caption: [row for row in rows if row in self._batch_index],
            "From the pool": [row for row in rows if row not in self._batch_index],
        }
        if not parts[caption]:
            parts = {f"{caption} (all from the pool)": list(rows)}
        return [self._make_sheet(text, part, limit) for text, part in parts.items() if part]

    def _make_sheet(self, caption: str, rows: list[int], limit: int) -> ContactSheet:
        # The sample is evenly spread, since the most typical images alone would hide a mixed class.
        count = min(limit, len(rows))
        sample = [rows[i] for i in np.linspace(0, len(rows) - 1, count).astype(int)]
        if (framing := self._state.framing) is None:
            listed = [self._name_row(row) for row in sample if row in self._batch_index]
            return f"{caption}: {shorten_list(listed, limit) or f'{len(rows)} rows'}", []
        tile = framing.for_previews(TILE_SIDE)
        images = {row: self._read_image(row, tile) for row in sample}
        readable = {row: image for row, image in images.items() if image is not None}
        if n_lacking := len(images) - len(readable):
            caption += f" ({n_lacking} not shown, for want of a readable file)"
        return caption, [(self._name_row(row), to_jpeg_uri(x)) for row, x in readable.items()]

    def _name_row(self, row: int) -> str:
        if (index := self._batch_index.get(row)) is None:
            return "/".join(Path(self._found.paths.get(row, "from the pool")).parts[-2:])
        return self._found.files[index] if self._found.files else f"row {index}"

    def _read_image(self, row: int, tile: Framing) -> Tensor | None:
        """Reads a row's image from the source, its file or its stored pixels, if any has it."""
        if self._source is not None and (index := self._batch_index.get(row)) is not None:
            return self._source.read(slice(index, index + 1), tile)
        if row in self._found.paths:
            with contextlib.suppress(ValueError):  # an earlier batch's files may have gone
                return ItemsSource([self._found.paths[row]]).read(slice(1), tile)
        if self._state.keeps_features:
            return None
        return tile(fetch_rows(self._found, self._state, [row]).values.cpu())
