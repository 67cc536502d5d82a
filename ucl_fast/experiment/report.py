"""Writes the report of one run, of several or of a sweep, as a page that needs no network."""

import io
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas
from matplotlib.figure import Figure

from ucl_fast.experiment import figures, tables
from ucl_fast.experiment.intervals import RESAMPLES, auroc_intervals
from ucl_fast.experiment.published import published_auroc
from ucl_fast.experiment.run_folder import TRUE_LABELS, RunFolder
from ucl_fast.experiment.sweep_groups import Repeats, group_repeats
from ucl_fast.experiment.sweep_table import SweepTable
from ucl_fast.store.safe_files import write_atomically
from ucl_fast.workspace.reports.pages import Section, to_data_uri, write_page
from ucl_fast.workspace.reports.spreadsheets import write_csv

_MOST_LINES = 10  # With more runs than there are colours, only their means are plotted.


class _ReportFiles:
    """Saves each figure as PNG and each table as CSV, and returns what the page shows of them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def save_image(self, name: str, caption: str, figure: Figure) -> tuple[str, str]:
        """Writes NAME.png, and returns the caption with the image as a data URI."""
        png = io.BytesIO()
        figure.savefig(png, format="png", dpi=100)
        (self.folder / f"{name}.png").write_bytes(png.getvalue())
        return caption, to_data_uri("png", png.getvalue())

    def save_table(self, name: str, rows: list[list[str]]) -> list[list[str]]:
        """Writes NAME.csv, and returns the rows."""
        write_csv(self.folder / f"{name}.csv", rows)
        return rows

    def save_frame(self, name: str, frame: pandas.DataFrame) -> None:
        """Writes NAME.csv with every digit, and with empty cells for missing values."""
        cells = frame.astype(object).where(frame.notna(), "").to_numpy()
        self.save_table(name, [[*frame.columns], *([*map(str, row)] for row in cells)])

    def save_text(self, name: str, text: str) -> None:
        write_atomically(self.folder / name, text.encode(errors="backslashreplace"), unlocked=True)


def find_runs(folders: Sequence[str | os.PathLike[str]]) -> dict[str, RunFolder]:
    """Returns the runs by distinct names. A folder of runs, as a sweep's is, stands for them."""
    runs: dict[Path, RunFolder] = {}
    for given in map(RunFolder, folders):
        inside = [] if given.results_path.exists() else sorted(given.path.glob("*/results.json"))
        for run in [RunFolder(path.parent) for path in inside] or [given]:
            runs.setdefault(run.path.resolve(), run)
    names = [path.name for path in runs]
    if len(set(names)) < len(names):
        names = [str(run.path) for run in runs.values()]
    return dict(zip(names, runs.values(), strict=True))


def read_runs(runs: Mapping[str, RunFolder]) -> dict[str, dict[str, Any]]:
    """Returns each run's results under its name, which is marked if it had the true labels."""
    read = ((name, run.read_results()) for name, run in runs.items())
    return {tables.mark_true_labels(name, results): results for name, results in read}


def average_repeats(runs: Mapping[str, dict[str, Any]]) -> tuple[SweepTable | None, Repeats]:
    """Returns the means over the runs that repeat one another, or None if there are none."""
    repeats = group_repeats(runs)
    groups = {key: [runs[name] for name in names] for key, names in repeats.groups.items()}
    has_repeats = any(len(group) > 1 for group in groups.values())
    return SweepTable(groups) if has_repeats else None, repeats


def write_report(folders: Sequence[str | os.PathLike[str]], out: Path) -> Path:
    """Writes out/report.html, with its figures and tables in out/report/, and returns its path."""
    found = find_runs(folders)
    runs, results = [*found.values()], read_runs(found)
    names = [*results]
    out = out.expanduser()
    files = _ReportFiles(out / "report")
    table, repeats = average_repeats(results)
    summary = files.save_table("summary", tables.summary_table(results))
    upper_bounds = [name for name, run in results.items() if run["config"].get(TRUE_LABELS)]
    alert = f"{', '.join(upper_bounds)}: {tables.UPPER_BOUND}" if upper_bounds else ""
    overview = []
    if table is None or len(runs) <= _MOST_LINES:
        overview = [files.save_image("by-step", "", figures.plot_by_step(results))]
    if table is None:
        sections = [Section("Overview", images=overview, rows=summary, alert=alert)]
    else:
        members = [["Method", "Step", "Runs"]] + [
            [label, str(step), ", ".join(group)] for (label, step), group in repeats.groups.items()
        ]
        sections = [
            *_mean_sections(table, files, " ".join([alert, *repeats.excluded]).strip()),
            Section("Runs in each mean", rows=members),
            Section("Each run", images=overview, rows=summary),
        ]
    if len(runs) == 1:
        sections += _single_run_sections(runs[0], results[names[0]], files)
    else:
        aurocs = files.save_table("auroc", tables.auroc_table(results))
        differences = files.save_table("differences", tables.difference_table(results))
        sections += [
            Section("Average AUROC", rows=aurocs),
            Section("Settings that differ", rows=differences),
        ]
    title = " and ".join(names) if len(names) <= 3 else f"{len(names)} runs"
    write_page(out / "report.html", title, sections, _describe_settings(results))
    return out / "report.html"


def write_sweep_report(table: SweepTable, runs: dict[str, dict[str, Any]], out: Path) -> None:
    """Writes a sweep's tables, plot and page beside the folders of its runs."""
    sections = [
        *_mean_sections(table, _ReportFiles(out), tables.UPPER_BOUND * table.has_true_labels),
        Section("Each run", "Its folder has its own report.", rows=tables.summary_table(runs)),
    ]
    write_page(out / "report.html", out.resolve().name, sections, _describe_settings(runs))


def _mean_sections(table: SweepTable, files: _ReportFiles, alert: str) -> list[Section]:
    """Saves the tables and the plot of the means over runs, and returns their sections."""
    files.save_frame("table", table.frame)
    files.save_frame("runs", table.runs)
    files.save_text("table.md", table.to_markdown())
    files.save_text("table.tex", table.to_latex())
    plot = files.save_image("plot", "After each task, in bands of ± one deviation", table.plot())
    note = (
        "The mean ± the sample standard deviation over the runs, which differ in their class order "
        "or seed. Average accuracy is the mean of the accuracies after each task."
    )

    def tabulate(*metrics: str) -> list[list[str]]:
        rows = table.to_rows(metrics=metrics)
        return [[cell.replace(" ± ", "\xa0±\xa0") for cell in row] for row in rows]

    accuracies = tabulate("final_accuracy", "average_accuracy", "forgetting")
    sections = [Section("Means over the runs", note, [plot], accuracies, alert=alert)]
    for key in ("auroc", "fpr95") if table.detectors else ():
        title = f"{tables.DETECTOR_METRICS[key]}, averaged over the steps"
        sections.append(Section(title, rows=tabulate(key)))
    if table.left_out:
        sections.append(Section("Detectors that were left out", " ".join(table.left_out)))
    return sections


def _describe_settings(runs: Mapping[str, dict[str, Any]]) -> dict[str, str]:
    """Returns each run's config, backends and machine as JSON."""
    return {
        name: json.dumps(
            {key: run[key] for key in ("config", "backends", "machine")},
            indent=2,
            ensure_ascii=False,
        )
        for name, run in runs.items()
    }


def _interval_section(
    run: RunFolder, results: dict[str, Any], scored: list[int], files: _ReportFiles
) -> Section:
    """Returns the section with the AUROC of the steps in `scored`, and their intervals."""
    intervals = auroc_intervals(run.read_step(index, results) for index in scored)
    note = (
        f"In brackets, the 95% interval over {RESAMPLES:,} resamples of each class's test images. "
        "It leaves out what another seed or class order would change. "
    )
    if published := published_auroc(results["config"]):
        n_steps = 100 // results["config"]["step_size"] - 1
        note += (
            f"The paper's {published:.3f} is task confidence on CIFAR-100 with this method and "
            f"step size, at 120 epochs a task, averaged over {n_steps} steps. "
            f"This run has {len(scored)}."
        )
    else:
        note += "The paper has no figure for this method and step size."
    image = files.save_image("intervals", "", figures.plot_intervals(results, intervals))
    rows = files.save_table("intervals", tables.interval_table(results, intervals))
    return Section("AUROC at each step", note, [image], rows)


def _single_run_sections(
    run: RunFolder, results: dict[str, Any], files: _ReportFiles
) -> list[Section]:
    """Returns the sections that only the report of a single run has."""
    sections = [
        Section("After each task", rows=files.save_table("steps", tables.step_table(results)))
    ]
    scored = [index for index, step in enumerate(results["steps"]) if step["ood"]]
    if results["average"]["ood"]:
        sections.append(_interval_section(run, results, scored, files))
        record = run.read_step(scored[-1], results)
        # The scores are put in the run's order, so that a detector has one colour in all plots.
        names = (name for name in results["config"]["detectors"] if name in record.scores)
        ordered = {name: record.scores[name] for name in names}
        record = replace(record, scores=ordered)
        when = f"after task {scored[-1] + 1}"
        images = [
            files.save_image("roc", f"ROC curves {when}", figures.plot_roc_curves(record)),
            files.save_image(
                "scores",
                f"Scores {when}; the outer bins hold the outer 2%",
                figures.plot_histograms(record),
            ),
        ]
        note = "Known: the test images of all tasks so far. Novel: those of the next task."
        rows = files.save_table("detectors", tables.detector_table(results))
        sections.append(Section("Detectors, averaged over the steps", note, images, rows))
    if reasons := tables.explain_left_out(results):
        sections.append(Section("Detectors that were left out", " ".join(reasons)))
    later = ((i + 1, run.read_step(i, results)) for i in range(1, len(results["steps"])))
    sheets = [
        files.save_image(f"clusters-{task:02}", f"Task {task}", figures.plot_exemplars(record))
        for task, record in later
        if record.samples.ndim == 5
    ]
    if sheets:
        sections.append(Section("Clusters", "Each column: a cluster's first exemplars.", sheets))
    seconds = files.save_table("seconds", tables.time_table(results))
    return [*sections, Section("Where the time went, in seconds", rows=seconds)]
