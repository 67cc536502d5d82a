"""An evaluation as a summary, as tables, and as a page with a plot and pictures."""

import io
import warnings
from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from PIL import Image

from ucl_fast.data.base import Source, some
from ucl_fast.data.images.pixels import to_float
from ucl_fast.data.images.resize import Framing
from ucl_fast.learner.access import snapshot_of
from ucl_fast.learner.evaluation import ClassResult, Evaluation
from ucl_fast.learner.labels.spelling import class_name
from ucl_fast.learner.learner import Learner
from ucl_fast.workspace.reports.pages import Picture, Section, data_uri, write_page

_CONFUSIONS = 10
_PICTURES = 12
_PLOTTED = 100
_TILE = 128
_LONGEST_NAME = 28


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def summary(evaluation: Evaluation) -> list[str]:
    """The overall figures, and then the evaluation's notes, as sentences."""
    lines = []
    if evaluation.n_known:
        alarms = evaluation.false_alarms
        lines.append(
            f"Images of known classes: {evaluation.n_known:,}. Accuracy: "
            f"{_percent(evaluation.accuracy)}."
            + f" False alarms: {_percent(alarms)}."
            * (alarms is not None)
        )
    if evaluation.n_unknown:
        lines.append(
            f"Images of unknown classes: {evaluation.n_unknown:,}."
            + f" Flagged as novel: {_percent(evaluation.flagged)}."
            * (evaluation.flagged is not None)
        )
    return lines + evaluation.notes


def _worst_first(evaluation: Evaluation) -> list[ClassResult]:
    return sorted(evaluation.classes.values(), key=lambda c: (c.accuracy, -(c.false_alarms or 0)))


def tables(evaluation: Evaluation, names: Mapping[int, str]) -> dict[str, list[list[str]]]:
    """By title, each with its header. Tables and columns that would be empty are left out."""
    known = [["Class", "Images", "Accuracy", "False alarms"]] + [
        [
            class_name(names, c.label),
            f"{c.n_images:,}",
            *map(_percent, (c.accuracy, c.false_alarms)),
        ]
        for c in _worst_first(evaluation)
    ]
    confused = [["Class", "Taken for", "Images", "Share of the class"]] + [
        [class_name(names, c.label), class_name(names, c.predicted), f"{c.n_images:,}",
         _percent(c.share)]
        for c in evaluation.confusions[:_CONFUSIONS]
    ]  # fmt: skip
    unknown = [["Label", "Images", "Flagged as novel", "Nearest known class", "Its share"]] + [
        [c.name, f"{c.n_images:,}", _percent(c.flagged), class_name(names, c.nearest_known),
         _percent(c.nearest_share)]
        for c in evaluation.unknown
    ]  # fmt: skip
    titled = {"Known classes": known, "Main confusions": confused, "Unknown classes": unknown}
    return {
        title: [[cell for cell, own in zip(row, rows[1], strict=True) if own] for row in rows]
        for title, rows in titled.items()
        if rows[1:]
    }


def write_evaluation(path: Path, evaluation: Evaluation, learner: Learner, source: Source) -> None:
    """`source` is the input that was evaluated. Embeddings have no pictures, so rows are listed."""
    if len(source) != (n_images := evaluation.n_known + evaluation.n_unknown):
        raise ValueError(f"source has {len(source)} images; the evaluation is of {n_images}")
    names, framing = learner.names, snapshot_of(learner).state.framing
    rows = tables(evaluation, names)
    sections = [Section("Overview", " ".join(summary(evaluation)))]
    if evaluation.classes:
        note = "The least accurate first. A false alarm is a known image flagged as novel."
        if len(evaluation.classes) > _PLOTTED:
            note += f" The plot has the first {_PLOTTED}; the table at the end has all."
        sections.append(Section("By class", note, images=[("", _plot(evaluation, names))]))
    if main := evaluation.confusions[:_CONFUSIONS]:
        note = f"The largest {len(main)} of {len(evaluation.confusions):,}."
        sheets = []
        for confusion in main:
            shown = confusion.rows[:_PICTURES]
            caption = (
                f"{class_name(names, confusion.label)} taken for "
                f"{class_name(names, confusion.predicted)}"
            )
            if framing is None:
                caption += f": rows {some([*map(str, confusion.rows)], _PICTURES)}"
            elif len(shown) < confusion.n_images:
                caption += f": the {len(shown)} surest of {confusion.n_images:,}"
            pictures = [_picture(source, row, framing) for row in shown] if framing else []
            sheets.append((caption, pictures))
        sections.append(
            Section("Main confusions", note, rows=rows["Main confusions"], sheets=sheets)
        )
    sections += [
        Section(title, rows=rows[title])
        for title in ("Unknown classes", "Known classes")
        if title in rows
    ]
    write_page(Path(path), "Evaluation", sections, {})


def _plot(evaluation: Evaluation, names: Mapping[int, str]) -> str:
    classes = _worst_first(evaluation)[:_PLOTTED]
    panels = [("Accuracy", [c.accuracy for c in classes], evaluation.accuracy, "#3b6ea5")]
    if evaluation.false_alarms is not None:
        alarms = [c.false_alarms or 0 for c in classes]
        panels.append(("False alarms", alarms, evaluation.false_alarms, "#c8553d"))
    figure = Figure(figsize=(10, 1 + 0.2 * len(classes)), layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, shares, overall, colour) in zip(row, panels, strict=True):
        axes.barh(range(len(classes)), shares, color=colour)
        axes.axvline(overall, color="#1c2128", linestyle="--", linewidth=1)
        axes.set_title(f"{title} (dashed: {_percent(overall)} overall)", loc="left", fontsize=11)
        axes.set_xlim(0, 1 if title == "Accuracy" else min(1, max(0.1, 1.05 * max(shares))))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
    labels = [" ".join(class_name(names, c.label).split()) for c in classes]
    labels = [f"{t[: _LONGEST_NAME - 1]}…" if len(t) > _LONGEST_NAME else t for t in labels]
    row[0].set_yticks(range(len(classes)), labels, parse_math=False)
    row[0].set_ylim(len(classes) - 0.4, -0.6)
    svg = io.BytesIO()
    # As text in an SVG, names in any script are drawn with the browser's fonts.
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return data_uri("svg+xml", svg.getvalue())


def _picture(source: Source, row: int, framing: Framing) -> Picture:
    tile = framing.tile(_TILE)
    pixels = (to_float(source.read(slice(row, row + 1), tile))[0] * 255).round().byte().cpu()
    shown = pixels[:3] if len(pixels) >= 3 else pixels[:1].expand(3, -1, -1)
    jpeg = io.BytesIO()
    Image.fromarray(shown.permute(1, 2, 0).numpy()).save(jpeg, "JPEG", quality=85)
    return source.files[row] if source.files else f"row {row}", data_uri("jpeg", jpeg.getvalue())
