"""The page on which a user looks at proposed classes, and the tables of a learner's classes."""

import io
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from ucl_fast.data.framing import Framing
from ucl_fast.data.images import to_float
from ucl_fast.data.source import Source
from ucl_fast.learner.discovering import Discovery
from ucl_fast.learner.learner import Learner, engine_of
from ucl_fast.learner.scoring import Decisions
from ucl_fast.review.pages import Picture, Section, data_uri, write_page

_ROW = 12
_TILE = 128


def class_name(names: Mapping[int, str], label: int) -> str:
    """An unnamed class goes by its id, marked as one if that number is another's name."""
    return names.get(label) or ("id:" * (str(label) in names.values()) + str(label))


def class_table(learner: Learner) -> list[list[str]]:
    catalogue, held = engine_of(learner).state.catalogue, Counter(learner.memory.labels.tolist())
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
    return [["Proposed class", "Size", "Nearest known class"]] + [
        [str(label), str(len(rows)), class_name(names, found.nearest_known[label])]
        for label, rows in found.members.items()
    ]


def decision_rows(
    decided: Decisions, files: list[str] | None, names: Mapping[int, str]
) -> Iterator[list[str]]:
    """An array's rows are numbered from 0, in place of files."""
    yield ["file", "class", "novelty", "decision"]
    shown = {label: class_name(names, label) for label in np.unique(decided.labels)} | {-1: ""}
    for row, (label, score) in enumerate(zip(decided.labels, decided.scores, strict=True)):
        decision = (
            "" if decided.is_novel is None else ("known", "novel")[int(decided.is_novel[row])]
        )
        yield [files[row] if files else str(row), shown[label], f"{score:.7g}", decision]


def discovery_rows(found: Discovery, names: Mapping[int, str]) -> Iterator[list[str]]:
    return decision_rows(Decisions(found.labels, found.scores, found.is_novel), found.files, names)


def summary(found: Discovery) -> str:
    n, novel, outliers = len(found.labels), found.is_novel.sum(), (found.labels < 0).sum()
    return (
        f"Of {n}: {n - novel} known, {novel - outliers} in proposed classes, and {outliers} novel "
        "but in no group."
    )


def write_contact_sheets(
    path: Path, found: Discovery, source: Source, learner: Learner, title: str
) -> None:
    """`found` has NumPy arrays. Embeddings have no pictures, so their rows are listed."""
    framing = engine_of(learner).state.framing

    def section(heading: str, note: str, parts: Mapping[str, Sequence[int]]) -> Section:
        if framing is None:
            listed = (f"{name}: rows {', '.join(map(str, rows))}." for name, rows in parts.items())
            return Section(heading, " ".join([note, *listed]))
        tile = Framing(framing.channels, _TILE, _TILE, interpolation="bicubic")
        sheets = [
            (name, [_picture(source, row, tile) for row in rows]) for name, rows in parts.items()
        ]
        return Section(heading, note, sheets=sheets)

    table = proposal_table(found, learner.names)
    sections = [Section("Overview", summary(found), rows=table if found.members else ())]
    for (label, size, nearest), rows in zip(table[1:], found.members.values(), strict=True):
        # Evenly spread, since the most typical images alone would hide a class that is mixed.
        spread = [rows[i] for i in np.unique(np.linspace(0, len(rows) - 1, 2 * _ROW).astype(int))]
        note = f"Size {size}. Nearest known class: {nearest}."
        sections.append(section(f"Class {label}", note, {"From most to least typical": spread}))
    if len(outliers := np.flatnonzero(found.labels < 0)):
        worst = outliers[np.argsort(-found.scores[outliers])][: 2 * _ROW].tolist()
        note = f"Size {len(outliers)}. These will not be learned."
        sections.append(section("In no group", note, {"The most novel": worst}))
    write_page(path, title, sections, {})


def _picture(source: Source, row: int, tile: Framing) -> Picture:
    pixels = (to_float(source.read(slice(row, row + 1), tile))[0] * 255).round().byte()
    shown = pixels[:3] if len(pixels) >= 3 else pixels[:1].expand(3, -1, -1)
    jpeg = io.BytesIO()
    Image.fromarray(shown.permute(1, 2, 0).numpy()).save(jpeg, "JPEG", quality=85)
    return source.files[row] if source.files else f"row {row}", data_uri("jpeg", jpeg.getvalue())
