"""Draws the reports' plots. They do not use pyplot, whose state is global."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.metrics import roc_curve

from ucl_fast.experiment.intervals import Intervals
from ucl_fast.experiment.published import published_auroc
from ucl_fast.experiment.run_folder import StepRecord

Runs: TypeAlias = Mapping[str, dict[str, Any]]


def _make_panels(count: int, width: float = 3.7) -> tuple[Figure, list[Axes]]:
    """Returns a figure with this many axes, three to a row."""
    columns = min(count, 3)
    rows = -(-count // columns)
    figure = Figure(figsize=(width * columns, 3.1 * rows), layout="constrained")
    panels = [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _escape(label: str) -> str:
    """Escapes a label, since Matplotlib reads dollars as maths and hides one that starts with _."""
    return " " * label.startswith("_") + label.replace("$", r"\$")


def _plot_line(axes: Axes, results: dict[str, Any], values: list[float | None], label: str) -> None:
    """Plots one value for each step against the number of classes learned."""
    classes = [step["classes"] for step in results["steps"]]
    axes.plot(classes, np.array(values, dtype=float), marker="o", label=_escape(label))
    axes.set_xlabel("Classes learned")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))


def plot_by_step(runs: Runs) -> Figure:
    """Plots the accuracy, the pseudo labels' accuracy and the AUROC at each step.

    A single run shows every detector. Several runs show one detector each, the same if they can.
    """
    figure, (accuracy, pseudo, auroc) = _make_panels(3)
    detectors = [list(results["average"]["ood"] or ()) for results in runs.values()]
    shared = [name for name in detectors[0] if all(name in others for others in detectors)]
    if len(runs) > 1:
        shared = ["task_confidence"] if "task_confidence" in shared else shared[:1]
    for (run, results), run_detectors in zip(runs.items(), detectors, strict=True):
        steps = results["steps"]
        _plot_line(accuracy, results, [step["accuracy"] for step in steps], run)
        _plot_line(pseudo, results, [step["pseudo_label_accuracy"] for step in steps], run)
        for name in shared or run_detectors[:1]:
            values = [step["ood"] and step["ood"][name]["auroc"] for step in steps]
            run_label = run if shared else f"{run}: {name}"
            _plot_line(auroc, results, values, name if len(runs) == 1 else run_label)
    accuracy.set(title="Accuracy, after matching", ylim=(0, 1.03))
    pseudo.set(title="Pseudo labels right", ylim=(0, 1.03))
    subject = f"{_escape(shared[0])} AUROC" if len(runs) > 1 and shared else "AUROC"
    auroc.set(title=subject, ylabel="With the next task as novel")
    auroc.axhline(0.5, color="grey", linestyle=":", label="chance")
    auroc.legend(fontsize=8, framealpha=0.7)
    if len(runs) > 1:
        accuracy.legend(fontsize=8, frameon=False)
    return figure


def plot_bands(
    groups: Mapping[tuple[str, int], Sequence[dict[str, Any]]], detector: str | None
) -> Figure:
    """Plots each method's mean at each step, in a band of one sample standard deviation.

    The runs are grouped by method and step size, and each step size has a row of plots.
    """
    methods, step_sizes = ([*dict.fromkeys(keys)] for keys in zip(*groups, strict=True))
    figure, panels = _make_panels(3 * len(step_sizes), width=4.2)
    auroc = f"{_escape(detector)} AUROC" if detector else "AUROC"
    readers: dict[str, Callable[[dict[str, Any]], float]] = {
        "Accuracy, after matching": lambda step: step["accuracy"],
        "Forgetting": lambda step: step["forgetting"],
        auroc: lambda step: (step["ood"] or {}).get(detector, {}).get("auroc", np.nan),
    }
    lines = {}
    for (method, step_size), runs in groups.items():
        place, row = methods.index(method), 3 * step_sizes.index(step_size)
        colour, marker = f"C{place % 10}", "osD^v"[place // 10 % 5]
        classes = [step["classes"] for step in runs[0]["steps"]]
        for axes, (title, read) in zip(panels[row:], readers.items(), strict=False):
            # A step that any run lacks is NaN, and so is not drawn.
            values = np.array([[read(step) for step in run["steps"]] for run in runs], dtype=float)
            mean = values.mean(0)
            (lines[method],) = axes.plot(classes, mean, color=colour, marker=marker, markersize=4)
            if len(runs) > 1:
                std = values.std(0, ddof=1)
                axes.fill_between(classes, mean - std, mean + std, color=colour, alpha=0.15, lw=0)
                if np.isfinite(mean).sum() == 1:  # A band over one point has no width.
                    axes.vlines(classes, mean - std, mean + std, color=colour, alpha=0.4)
            axes.set(title=title, xlabel="Classes learned")
            axes.xaxis.set_major_locator(
                MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)
            )
        if len(step_sizes) > 1:
            panels[row].set_ylabel(f"Step size {step_size}")
    labels = [_escape(textwrap.fill(method, 30, max_lines=3)) for method in lines]
    figure.legend(lines.values(), labels, loc="outside right center", fontsize=9, frameon=False)
    return figure


def plot_intervals(results: dict[str, Any], intervals: Mapping[str, Intervals]) -> Figure:
    """Plots the AUROC of task confidence, or else of the first detector, with its intervals."""
    figure, (axes,) = _make_panels(1, width=6)
    average, scored = results["average"]["ood"], [s["ood"] for s in results["steps"] if s["ood"]]
    name = "task_confidence" if "task_confidence" in average else next(iter(average))
    tasks, (steps, mean) = np.arange(1, len(scored) + 1), intervals[name]
    axes.plot(tasks, [ood[name]["auroc"] for ood in scored], "o", label="each step")
    axes.vlines(tasks, *steps.T)
    axes.axhline(average[name]["auroc"], linewidth=1, label="their average")
    axes.axhspan(*mean, alpha=0.15, linewidth=0)
    if name == "task_confidence" and (published := published_auroc(results["config"])):
        axes.axhline(published, color="C1", linestyle="--", label="published average,\nCIFAR-100")
    axes.set(title=f"{_escape(name)}, with 95% intervals", xlabel="After task", ylabel="AUROC")
    axes.set_xlim(0.5, len(tasks) + 0.5)
    axes.xaxis.set_major_locator(MaxNLocator(10, integer=True, min_n_ticks=1))
    figure.legend(loc="outside right center", fontsize=8, frameon=False)
    return figure


def plot_histograms(record: StepRecord) -> Figure:
    """Plots each detector's known and novel scores. The outer bins take the outer 2% too."""
    figure, panels = _make_panels(len(record.scores))
    is_novel = record.is_novel.numpy()
    for axes, (name, scores) in zip(panels, record.scores.items(), strict=True):
        values = scores.double().numpy()
        low, high = np.quantile(values, [0.02, 0.98], method="nearest").clip(-1e300, 1e300)
        edges = np.linspace(low, max(high, low + 1e-12 * max(1, abs(low))), 31).tolist()
        axes.xaxis.set_major_locator(MaxNLocator(4))
        if low < 30 * high < 0:  # Task confidence spans orders of magnitude.
            edges = np.geomspace(low, high, 31).tolist()
            axes.set_xscale("symlog", linthresh=-high)
        for label, rows in (("known", ~is_novel), ("novel", is_novel)):
            share = np.full(rows.sum(), 1 / rows.sum())
            axes.hist(values[rows].clip(low, high), edges, weights=share, alpha=0.55, label=label)
        axes.set(title=_escape(name), xlabel="Outlier score", ylabel="Share of images")
    handles = panels[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside upper center", ncols=2, frameon=False)
    return figure


def plot_roc_curves(record: StepRecord) -> Figure:
    """Plots each detector's ROC curve at one step."""
    figure, (axes,) = _make_panels(1, width=5)
    for name, scores in record.scores.items():
        ranks = scores.unique(return_inverse=True)[1]
        axes.plot(*roc_curve(record.is_novel, ranks)[:2], label=_escape(name))
    axes.plot([0, 1], [0, 1], color="grey", linestyle=":")
    axes.set(xlabel="Known images rejected", ylabel="Novel images caught", aspect="equal")
    figure.legend(loc="outside right center", fontsize=8, frameon=False)
    return figure


def plot_exemplars(record: StepRecord) -> Figure:
    """Shows a column of exemplars for each class of the task."""
    samples = record.samples.numpy()
    samples = samples[:, :, :3] if samples.shape[2] >= 3 else samples[:, :, :1].repeat(3, axis=2)
    framed = np.pad(samples, [(0, 0)] * 3 + [(1, 1)] * 2, constant_values=255)
    classes, count, _, height, width = framed.shape
    figure = Figure(figsize=(min(12, 0.6 + 0.5 * classes), 4.4), layout="constrained")
    axes = figure.subplots()
    sheet = framed.transpose(1, 3, 0, 4, 2).reshape(count * height, classes * width, 3)
    axes.imshow(sheet, extent=(0.5, classes + 0.5, count * height / width, 0))
    axes.set(yticks=[], xticks=range(1, classes + 1, 1 + classes // 25), frame_on=False)
    axes.set_xlabel("Cluster")
    return figure
