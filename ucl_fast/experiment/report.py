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
from ucl_fast.experiment.intervals import RESAMPLES, auroc_intervals
from ucl_fast.experiment.published import published_auroc
from ucl_fast.experiment.run_folder import TRUE_LABELS, RunFolder
from ucl_fast.workspace.reports.pages import Section, data_uri, write_page
from ucl_fast.workspace.reports.spreadsheets import write_csv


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
    read = [run.read_results() for run in runs]
    names = [*map(tables.marked, names, read)]
    results = dict(zip(names, read, strict=True))
    out = out.expanduser()
    files = _Files(out / "report")
    overview = files.image("by-step", "", figures.by_step(results))
    summary = files.table("summary", tables.summary_table(results))
    bounds = [name for name, run in results.items() if run["config"].get(TRUE_LABELS)]
    alert = f"{', '.join(bounds)}: {tables.UPPER_BOUND}" if bounds else ""
    sections = [Section("Overview", images=[overview], rows=summary, alert=alert)]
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


def _with_intervals(
    run: RunFolder, results: dict[str, Any], scored: list[int], files: _Files
) -> Section:
    intervals = auroc_intervals(map(run.read_step, scored))
    note = (
        f"In brackets, the 95% interval over {RESAMPLES:,} resamples of each class's test images. "
        "It leaves out what another seed or class order would change. "
    )
    if cited := published_auroc(results["config"]):
        n_steps = 100 // results["config"]["step_size"] - 1
        note += (
            f"The paper's {cited:.3f} is task confidence on CIFAR-100 with this method and step "
            f"size, at 120 epochs a task, averaged over {n_steps} steps. "
            f"This run has {len(scored)}."
        )
    else:
        note += "The paper has no figure for this method and step size."
    image = files.image("intervals", "", figures.with_intervals(results, intervals))
    rows = files.table("intervals", tables.interval_table(results, intervals))
    return Section("AUROC at each step", note, [image], rows)


def _details(run: RunFolder, results: dict[str, Any], files: _Files) -> list[Section]:
    sections = [Section("After each task", rows=files.table("steps", tables.step_table(results)))]
    scored = [index for index, step in enumerate(results["steps"]) if step["ood"]]
    if results["average"]["ood"]:
        sections.append(_with_intervals(run, results, scored, files))
        record = run.read_step(scored[-1])
        # In the run's order, so that a detector has one colour in all plots.
        names = (name for name in results["config"]["detectors"] if name in record.scores)
        ordered = {name: record.scores[name] for name in names}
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
    if reasons := tables.left_out(results):
        sections.append(Section("Detectors that were left out", " ".join(reasons)))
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
