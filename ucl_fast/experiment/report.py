"""A page that needs no network, for one run or to compare several, with its PNG and CSV files."""

import io
import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ucl_fast.experiment import figures, tables
from ucl_fast.experiment.run_folder import RunFolder
from ucl_fast.review.pages import Section, data_uri, write_page
from ucl_fast.review.spreadsheets import write_csv


class _Files:
    """Saves each figure and table beside the page, and hands back what the page needs."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def image(self, name: str, caption: str, figure: Figure) -> tuple[str, str]:
        png = io.BytesIO()
        figure.savefig(png, format="png", dpi=100)
        (self.folder / f"{name}.png").write_bytes(png.getvalue())
        return caption, data_uri("png", png.getvalue())

    def table(self, name: str, rows: list[list[str]]) -> list[list[str]]:
        write_csv(self.folder / f"{name}.csv", rows)
        return rows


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
    sections = [Section("Overview", images=[overview], rows=summary)]
    if len(runs) == 1:
        sections += _details(runs[0], results[names[0]], files)
    else:
        aurocs = files.table("auroc", tables.auroc_table(results))
        differences = files.table("differences", tables.difference_table(results))
        sections += [
            Section("Average AUROC", rows=aurocs),
            Section("Settings that differ", rows=differences),
        ]
    settings = {
        name: json.dumps(
            {key: run[key] for key in ("config", "backends", "machine")},
            indent=2,
            ensure_ascii=False,
        )
        for name, run in results.items()
    }
    write_page(out / "report.html", " and ".join(names), sections, settings)
    return out / "report.html"


def _details(run: RunFolder, results: dict[str, Any], files: _Files) -> list[Section]:
    sections = [Section("After each task", rows=files.table("steps", tables.step_table(results)))]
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
        sections.append(Section("Detectors, averaged over the steps", note, images, rows))
    later = ((index + 1, run.read_step(index)) for index in range(1, len(results["steps"])))
    sheets = [
        files.image(f"clusters-{task:02}", f"Task {task}", figures.cluster_sheet(record))
        for task, record in later
        if record.samples.ndim == 5
    ]
    if sheets:
        sections.append(Section("Clusters", "Each column: a cluster's first exemplars.", sheets))
    seconds = files.table("seconds", tables.time_table(results))
    return [*sections, Section("Where the time went, in seconds", rows=seconds)]
