"""Presents an evaluation as a summary, as tables, and as a page with a plot and pictures."""

import io
import warnings
from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ucl_fast.data.base import Source, shorten_list
from ucl_fast.data.images.resize import Framing
from ucl_fast.learner.access import snapshot_of
from ucl_fast.learner.evaluation import ClassResult, Confusion, Evaluation
from ucl_fast.learner.labels.spelling import class_name
from ucl_fast.learner.learner import Learner
from ucl_fast.workspace.reports.pages import ContactSheet, Picture, Section, to_data_uri, write_page
from ucl_fast.workspace.reports.pictures import TILE_SIDE, to_jpeg_uri

_MAX_CONFUSIONS = 10
_MAX_PICTURES = 12
_MAX_PLOTTED_CLASSES = 100
_MAX_NAME_LENGTH = 28


def _format_percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def summarise_evaluation(evaluation: Evaluation) -> list[str]:
    """Returns the overall figures and then the evaluation's notes, as sentences."""
    lines = []
    if evaluation.n_known:
        line = f"Images of known classes: {evaluation.n_known:,}."
        line += f" Accuracy: {_format_percent(evaluation.accuracy)}."
        if evaluation.false_alarms is not None:
            line += f" False alarms: {_format_percent(evaluation.false_alarms)}."
        lines.append(line)
    if evaluation.n_unknown:
        line = f"Images of unknown classes: {evaluation.n_unknown:,}."
        if evaluation.flagged is not None:
            line += f" Flagged as novel: {_format_percent(evaluation.flagged)}."
        lines.append(line)
    return lines + evaluation.notes


def _sort_worst_first(evaluation: Evaluation) -> list[ClassResult]:
    return sorted(evaluation.classes.values(), key=lambda c: (c.accuracy, -(c.false_alarms or 0)))


def tabulate_evaluation(
    evaluation: Evaluation, names: Mapping[int, str]
) -> dict[str, list[list[str]]]:
    """Returns tables with headers, by title. Empty tables and columns are left out."""
    known = [["Class", "Images", "Accuracy", "False alarms"]] + [
        [
            class_name(names, c.label),
            f"{c.n_images:,}",
            *map(_format_percent, (c.accuracy, c.false_alarms)),
        ]
        for c in _sort_worst_first(evaluation)
    ]
    confused = [["Class", "Taken for", "Images", "Share of the class"]] + [
        [
            class_name(names, c.label),
            class_name(names, c.predicted),
            f"{c.n_images:,}",
            _format_percent(c.share),
        ]
        for c in evaluation.confusions[:_MAX_CONFUSIONS]
    ]
    unknown = [["Label", "Images", "Flagged as novel", "Nearest known class", "Its share"]] + [
        [
            c.name,
            f"{c.n_images:,}",
            _format_percent(c.flagged),
            class_name(names, c.nearest_known),
            _format_percent(c.nearest_share),
        ]
        for c in evaluation.unknown
    ]
    titled = {"Known classes": known, "Main confusions": confused, "Unknown classes": unknown}
    return {
        title: [[cell for cell, first in zip(row, rows[1], strict=True) if first] for row in rows]
        for title, rows in titled.items()
        if rows[1:]
    }


def write_evaluation(path: Path, evaluation: Evaluation, learner: Learner, source: Source) -> None:
    """Writes the page of an evaluation of `source`. Embeddings are listed in place of pictures."""
    if len(source) != (n_images := evaluation.n_known + evaluation.n_unknown):
        raise ValueError(f"source has {len(source)} images; the evaluation is of {n_images}")
    names, framing = learner.names, snapshot_of(learner).state.framing
    rows = tabulate_evaluation(evaluation, names)
    sections = [Section("Overview", " ".join(summarise_evaluation(evaluation)))]
    if evaluation.classes:
        note = "The least accurate first. A false alarm is a known image flagged as novel."
        if len(evaluation.classes) > _MAX_PLOTTED_CLASSES:
            note += f" The plot has the first {_MAX_PLOTTED_CLASSES}; the table at the end has all."
        sections.append(Section("By class", note, images=[("", _plot_classes(evaluation, names))]))
    if main := evaluation.confusions[:_MAX_CONFUSIONS]:
        note = f"The largest {len(main)} of {len(evaluation.confusions):,}."
        sheets = [_show_confusion(confusion, names, source, framing) for confusion in main]
        sections.append(
            Section("Main confusions", note, rows=rows["Main confusions"], sheets=sheets)
        )
    sections += [
        Section(title, rows=rows[title])
        for title in ("Unknown classes", "Known classes")
        if title in rows
    ]
    write_page(Path(path), "Evaluation", sections, {})


def _show_confusion(
    confusion: Confusion, names: Mapping[int, str], source: Source, framing: Framing | None
) -> ContactSheet:
    """Shows the images that were most surely taken for the other class, or lists their rows."""
    true, predicted = class_name(names, confusion.label), class_name(names, confusion.predicted)
    caption, shown = f"{true} taken for {predicted}", confusion.rows[:_MAX_PICTURES]
    if framing is None:
        return f"{caption}: rows {shorten_list([*map(str, confusion.rows)], _MAX_PICTURES)}", []
    if len(shown) < confusion.n_images:
        caption += f": the {len(shown)} surest of {confusion.n_images:,}"
    return caption, [_read_picture(source, row, framing) for row in shown]


def _plot_classes(evaluation: Evaluation, names: Mapping[int, str]) -> str:
    """Plots each class's accuracy and false alarms, and returns the data URI of the SVG."""
    classes = _sort_worst_first(evaluation)[:_MAX_PLOTTED_CLASSES]
    panels = [("Accuracy", [c.accuracy for c in classes], evaluation.accuracy, "#3b6ea5")]
    if evaluation.false_alarms is not None:
        alarms = [c.false_alarms or 0 for c in classes]
        panels.append(("False alarms", alarms, evaluation.false_alarms, "#c8553d"))
    figure = Figure(figsize=(10, 1 + 0.2 * len(classes)), layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, shares, overall, colour) in zip(row, panels, strict=True):
        axes.barh(range(len(classes)), shares, color=colour)
        axes.axvline(overall, color="#1c2128", linestyle="--", linewidth=1)
        axes.set_title(
            f"{title} (dashed: {_format_percent(overall)} overall)", loc="left", fontsize=11
        )
        axes.set_xlim(0, 1 if title == "Accuracy" else min(1, max(0.1, 1.05 * max(shares))))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
    labels = [" ".join(class_name(names, c.label).split()) for c in classes]
    labels = [f"{t[: _MAX_NAME_LENGTH - 1]}…" if len(t) > _MAX_NAME_LENGTH else t for t in labels]
    row[0].set_yticks(range(len(classes)), labels, parse_math=False)
    row[0].set_ylim(len(classes) - 0.4, -0.6)
    svg = io.BytesIO()
    # As text in an SVG, names in any script are drawn with the browser's fonts.
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return to_data_uri("svg+xml", svg.getvalue())


def _read_picture(source: Source, row: int, framing: Framing) -> Picture:
    image = source.read(slice(row, row + 1), framing.for_previews(TILE_SIDE))
    return source.files[row] if source.files else f"row {row}", to_jpeg_uri(image)
