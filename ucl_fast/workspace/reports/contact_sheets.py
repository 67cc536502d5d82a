"""The page on which a user looks at proposed classes, and the tables of a learner's classes."""

import contextlib
import io
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from ucl_fast.data.base import Source, some
from ucl_fast.data.images.pixels import to_float
from ucl_fast.data.images.resize import Framing
from ucl_fast.data.items import ItemsSource
from ucl_fast.learner.access import snapshot_of
from ucl_fast.learner.labels.spelling import class_name
from ucl_fast.learner.learner import Learner
from ucl_fast.learner.novelty.discover import Discovery, Group, rows_of
from ucl_fast.workspace.listings import confidences
from ucl_fast.workspace.reports.pages import Picture, Section, data_uri, write_page

_ROW = 12
_TILE = 128
_WATCHED = 20
_NEAREST = "Nearest known class"


def class_table(learner: Learner) -> list[list[str]]:
    catalogue, held = snapshot_of(learner).begun.catalogue, Counter(learner.memory.labels.tolist())
    rows = [["Name", "Id", "Origin", "Exemplars"]]
    for label in dict.fromkeys(catalogue.answers):
        parts = [
            p for p, to in zip(catalogue.learned, catalogue.answers, strict=True) if to == label
        ]
        origins = dict.fromkeys(
            "discovered" if p in catalogue.discovered else "labelled" for p in parts
        )
        count = sum(held[part] for part in parts)
        rows.append([learner.names.get(label, ""), str(label), ", ".join(origins), str(count)])
    return rows


def proposal_table(found: Discovery, names: Mapping[int, str]) -> list[list[str]]:
    return _table(_proposals(found, names))


def watch_table(found: Discovery, names: Mapping[int, str]) -> list[list[str]]:
    return _table(_watched(found, names))


def _proposals(found: Discovery, names: Mapping[int, str]) -> list[dict[str, str]]:
    sure = {label: f"{value:.2f}" for label, value in confidences(found).items()}
    facts = _facts(found, [found.groups[label] for label in found.new_classes], names)
    return [
        {"Proposed class": str(label), "Confidence": sure.get(label, ""), **own}
        for label, own in zip(found.new_classes, facts, strict=True)
    ]


def _watched(found: Discovery, names: Mapping[int, str]) -> list[dict[str, str]]:
    facts = zip(_facts(found, found.watch, names), found.watch, strict=True)
    return [own | {"Why it waits": group.reason} for own, group in facts]


def _facts(
    found: Discovery, groups: Sequence[Group], names: Mapping[int, str]
) -> list[dict[str, str]]:
    batch = {*found.rows.tolist()}
    return [
        {
            "Size": str(len(group.rows)),
            "From the pool": str(sum(row not in batch for row in group.rows)),
            _NEAREST: class_name(names, group.nearest_known) if group.nearest_known >= 0 else "",
        }
        for group in groups
    ]


def _table(rows: Sequence[Mapping[str, str]]) -> list[list[str]]:
    """Without the columns that are empty throughout."""
    columns = [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
    return [columns, *([row[name] for name in columns] for row in rows)]


def summary(found: Discovery) -> str:
    n, novel, outliers = len(found.labels), found.is_novel.sum(), (found.labels < 0).sum()
    if _is_unscored(found):
        counts = f"{n - outliers} in proposed classes, and {outliers} in none. No class was known."
    else:
        counts = (
            f"{n - novel} known, {novel - outliers} in proposed classes, and {outliers} novel but "
            "in no proposed class."
        )
    return f"Of {n}: {counts}" + f" Fineness: {found.fineness:g}." * bool(found.fineness)


def _is_unscored(found: Discovery) -> bool:
    return bool(np.isnan(found.scores).any())


def write_contact_sheets(
    path: Path,
    found: Discovery,
    source: Source | None,
    learner: Learner,
    title: str,
    drift: Mapping[int, str],
) -> None:
    """`found` has NumPy arrays. Embeddings have no pictures, so their rows are listed.

    With no `source`, the pictures come from the rows' files, or from the pixels that `found` keeps.
    """
    sheets = _Sheets(found, source, learner)
    proposals = _proposals(found, learner.names)
    advice = "These are samples. To see and correct every image, run this in the page's folder:"
    sections = [
        Section(
            "Overview",
            f"{summary(found)} {advice}",
            command="ucl-fast review .",
            rows=_table(proposals) if proposals else (),
        )
    ]
    for label, facts in zip(found.new_classes, proposals, strict=True):
        note = f"Size {facts['Size']}."
        note += "".join(f" {key}: {facts[key]}." for key in ("Confidence", _NEAREST) if facts[key])
        shown = sheets.of("From most to least typical", found.groups[label].rows, 2 * _ROW)
        sections.append(Section(f"Class {label}", note, sheets=shown, alert=drift.get(label, "")))
    if found.watch:
        note = "Groups that are not proposed yet. Their images wait in the pool for more."
        note += f" The first {_WATCHED} are shown." * (len(found.watch) > _WATCHED)
        shown = []
        for facts, group in zip(
            _watched(found, learner.names), found.watch[:_WATCHED], strict=False
        ):
            nearest = f", nearest to {facts[_NEAREST]}" * bool(facts[_NEAREST])
            shown += sheets.of(f"Size {facts['Size']}{nearest}: {group.reason}", group.rows, _ROW)
        sections.append(Section("Watch list", note, sheets=shown))
    watched = [row for group in found.watch for row in group.rows]
    if len(outliers := np.flatnonzero((found.labels < 0) & ~np.isin(found.rows, watched))):
        worst = found.rows[outliers[np.argsort(-found.scores[outliers])][: 2 * _ROW]].tolist()
        note = f"Size {len(outliers)}. These are not learned, and wait in the pool."
        shown = sheets.of(
            "Some of them" if _is_unscored(found) else "The most novel", worst, 2 * _ROW
        )
        sections.append(Section("In no group", note, sheets=shown))
    write_page(path, title, sections, {})


class _Sheets:
    def __init__(self, found: Discovery, source: Source | None, learner: Learner) -> None:
        self._found, self._source, self._state = found, source, snapshot_of(learner).begun
        self._places = {row: place for place, row in enumerate(found.rows.tolist())}

    def of(
        self, caption: str, rows: Sequence[int], most: int
    ) -> list[tuple[str, Sequence[Picture]]]:
        """A sheet of the batch's images among `rows`, and one of the pool's."""
        parts = {
            caption: [row for row in rows if row in self._places],
            "From the pool": [row for row in rows if row not in self._places],
        }
        if not parts[caption]:
            parts = {f"{caption} (all from the pool)": list(rows)}
        return [self._sheet(name, own, most) for name, own in parts.items() if own]

    def _sheet(self, caption: str, rows: list[int], most: int) -> tuple[str, Sequence[Picture]]:
        # Evenly spread, since the most typical images alone would hide a class that is mixed.
        count = min(most, len(rows))
        spread = [rows[i] for i in np.linspace(0, len(rows) - 1, count).astype(int)]
        if (framing := self._state.framing) is None:
            listed = [self._name(row) for row in spread if row in self._places]
            return f"{caption}: {some(listed, most) or f'{len(rows)} rows'}", []
        tile = framing.tile(_TILE)
        images = {row: self._image(row, tile) for row in spread}
        if lacking := sum(image is None for image in images.values()):
            caption += f" ({lacking} not shown, for want of a readable file)"
        return caption, [(self._name(r), _jpeg(x)) for r, x in images.items() if x is not None]

    def _name(self, row: int) -> str:
        if (place := self._places.get(row)) is None:
            return "/".join(Path(self._found.paths.get(row, "from the pool")).parts[-2:])
        return self._found.files[place] if self._found.files else f"row {place}"

    def _image(self, row: int, tile: Framing) -> Tensor | None:
        if self._source is not None and (place := self._places.get(row)) is not None:
            return self._source.read(slice(place, place + 1), tile)
        if row in self._found.paths:
            with contextlib.suppress(ValueError):  # an earlier week's files may have gone
                return ItemsSource([self._found.paths[row]]).read(slice(1), tile)
        if self._state.keeps_features:
            return None
        return tile(rows_of(self._found, self._state, [row]).values.cpu())


def _jpeg(image: Tensor) -> str:
    pixels = (to_float(image)[0] * 255).round().byte().cpu()
    shown = pixels[:3] if len(pixels) >= 3 else pixels[:1].expand(3, -1, -1)
    jpeg = io.BytesIO()
    Image.fromarray(shown.permute(1, 2, 0).numpy()).save(jpeg, "JPEG", quality=85)
    return data_uri("jpeg", jpeg.getvalue())
