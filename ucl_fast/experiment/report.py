"""A page that needs no network, for one run or to compare several, with its PNG and CSV files."""

import base64
import csv
import io
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from ucl_fast.experiment import figures, tables
from ucl_fast.experiment.run_folder import RunFolder


@dataclass(frozen=True)
class _Section:
    title: str
    note: str = ""
    images: Sequence[tuple[str, str]] = ()  # caption, and base64 of the PNG
    rows: Sequence[Sequence[str]] = ()


class _Files:
    """Saves each figure and table beside the page, and hands back what the page needs."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def image(self, name: str, caption: str, figure: Figure) -> tuple[str, str]:
        png = io.BytesIO()
        figure.savefig(png, format="png", dpi=100)
        (self.folder / f"{name}.png").write_bytes(png.getvalue())
        return caption, base64.b64encode(png.getvalue()).decode()

    def table(self, name: str, rows: list[list[str]]) -> list[list[str]]:
        with (self.folder / f"{name}.csv").open("w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file).writerows([map(_as_text, row) for row in rows])
        return rows


def _as_text(cell: str) -> str:
    """A spreadsheet would run a name such as =A1 as a formula. Negative figures stay numbers."""
    is_figure = cell.removeprefix("-").replace(".", "", 1).isdigit()
    return "'" + cell if cell.startswith(tuple("=+-@\t\r")) and not is_figure else cell


def write_report(folders: Sequence[str | os.PathLike[str]], out: Path) -> Path:
    """Writes out/report.html, and its figures and tables in out/report/."""
    runs = [RunFolder(folder) for folder in dict.fromkeys(folders)]
    names = [run.path.resolve().name for run in runs]
    if len(set(names)) < len(names):
        names = [str(run.path) for run in runs]
    results = {name: run.read_results() for name, run in zip(names, runs, strict=True)}
    out = out.expanduser()
    files = _Files(out / "report")
    overview = files.image("by-step", "", figures.by_step(results))
    summary = files.table("summary", tables.summary_table(results))
    sections = [_Section("Overview", images=[overview], rows=summary)]
    if len(runs) == 1:
        sections += _details(runs[0], results[names[0]], files)
    else:
        aurocs = files.table("auroc", tables.auroc_table(results))
        differences = files.table("differences", tables.difference_table(results))
        sections += [
            _Section("Average AUROC", rows=aurocs),
            _Section("Settings that differ", rows=differences),
        ]
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
    settings = {
        name: json.dumps(
            {key: run[key] for key in ("config", "backends", "machine")},
            indent=2,
            ensure_ascii=False,
        )
        for name, run in results.items()
    }
    page = environment.get_template("report.html").render(
        title=" and ".join(names), sections=sections, settings=settings
    )
    RunFolder(out).write("report.html", page.encode())
    return out / "report.html"


def _details(run: RunFolder, results: dict[str, Any], files: _Files) -> list[_Section]:
    sections = [_Section("After each task", rows=files.table("steps", tables.step_table(results)))]
    scored = [index for index, step in enumerate(results["steps"]) if step["ood"]]
    if scored:
        record = run.read_step(scored[-1])
        # In the run's order, so that a detector has one colour in all plots.
        ordered = {name: record.scores[name] for name in results["config"]["detectors"]}
        record = replace(record, scores=ordered)
        when = f"after task {scored[-1] + 1}"
        images = [
            files.image("roc", f"ROC curves {when}", figures.roc_curves(record)),
            files.image(
                "scores",
                f"Scores {when}; the outer bins hold the outer 2%",
                figures.histograms(record),
            ),
        ]
        note = "Known: the test images of all tasks so far. Novel: those of the next task."
        rows = files.table("detectors", tables.detector_table(results))
        sections.append(_Section("Detectors, averaged over the steps", note, images, rows))
    later = range(1, len(results["steps"]) if results["config"]["memory"] else 0)
    sheets = [
        files.image(
            f"clusters-{i + 1:02}", f"Task {i + 1}", figures.cluster_sheet(run.read_step(i))
        )
        for i in later
    ]
    if sheets:
        sections.append(_Section("Clusters", "Each column: a cluster's first exemplars.", sheets))
    seconds = files.table("seconds", tables.time_table(results))
    return [*sections, _Section("Where the time went, in seconds", rows=seconds)]
