"""Formats results as tables. A table is a list of rows of text, and the first is its header."""

from collections.abc import Mapping
from typing import Any

from ucl_fast.experiment.intervals import Intervals
from ucl_fast.experiment.published import published_auroc
from ucl_fast.experiment.run_folder import TRUE_LABELS

UPPER_BOUND = (
    "Every task was learned from its true labels: an upper bound, not unsupervised learning."
)
DETECTOR_METRICS = {
    "auroc": "AUROC",
    "aupr_in": "AUPR in",
    "aupr_out": "AUPR out",
    "fpr95": "FPR95",
}


def format_number(value: float | None) -> str:
    """Returns a value with three decimals, or an empty cell for None."""
    return "" if value is None else f"{value:.3f}"


def step_table(results: dict[str, Any]) -> list[list[str]]:
    """Returns the accuracy, the forgetting and the pseudo labels' accuracy after each task."""
    rows = [["Task", "Classes", "Accuracy", "Forgetting", "Pseudo labels right"]]
    for task, step in enumerate(results["steps"], start=1):
        figures = step["accuracy"], step["forgetting"], step["pseudo_label_accuracy"]
        rows.append([str(task), str(step["classes"]), *map(format_number, figures)])
    return [*rows, ["Average", "", format_number(results["average"]["accuracy"]), "", ""]]


def detector_table(results: dict[str, Any]) -> list[list[str]]:
    """Returns each detector's metrics, averaged over the steps."""
    return [["Detector", *DETECTOR_METRICS.values()]] + [
        [name, *(format_number(metrics[key]) for key in DETECTOR_METRICS)]
        for name, metrics in (results["average"]["ood"] or {}).items()
    ]


def interval_table(results: dict[str, Any], intervals: Mapping[str, Intervals]) -> list[list[str]]:
    """Returns each step's AUROC and their average, with intervals, and the paper's average."""
    names, published = list(results["average"]["ood"]), published_auroc(results["config"])
    scored = [step["ood"] for step in results["steps"] if step["ood"]]
    rows = [["After task", *names]]
    for index, ood in enumerate([*scored, results["average"]["ood"]]):
        row = [str(index + 1) if index < len(scored) else "Average"]
        for name in names:
            low, high = [*intervals[name].steps, intervals[name].average][index]
            row.append(f"{ood[name]['auroc']:.3f} ({low:.3f} to {high:.3f})")
        rows.append(row)
    if published and "task_confidence" in names:
        cells = [format_number(published) if name == "task_confidence" else "" for name in names]
        rows.append(["Published", *cells])
    return rows


def mark_true_labels(name: str, results: dict[str, Any]) -> str:
    """Returns a run's name, with a remark if it learned every task from true labels."""
    return f"{name} (true labels)" if results["config"].get(TRUE_LABELS) else name


def explain_reasons(reasons: dict[str, str]) -> list[str]:
    """Returns a sentence for each distinct reason, which names the detectors left out for it."""
    return [
        f"Left out {', '.join(name for name in reasons if reasons[name] == reason)}: {reason}."
        for reason in dict.fromkeys(reasons.values())
    ]


def time_table(results: dict[str, Any]) -> list[list[str]]:
    """Returns the seconds that each stage of each task took."""
    stages = ("training", "features", "clustering", "herding", "evaluation")
    seconds = [[step["seconds"].get(stage, 0) for stage in stages] for step in results["steps"]]
    totals = [sum(column) for column in zip(*seconds, strict=True)]
    rows = [*enumerate(seconds, start=1), ("All", totals)]
    return [["Task", *map(str.capitalize, stages)]] + [
        [str(task), *(f"{value:.2f}" for value in values)] for task, values in rows
    ]


def summary_table(runs: dict[str, dict[str, Any]]) -> list[list[str]]:
    """Returns each run's data, method, progress and average accuracies."""
    rows = [["Run", "Data", "Method", "Tasks", "Accuracy", "After unlabelled tasks", "Forgetting"]]
    for name, results in runs.items():
        config, average = results["config"], results["average"]
        done = f"{len(results['steps'])} of {config['tasks']}"
        figures = (average[key] for key in ("accuracy", "unlabelled_accuracy", "forgetting"))
        rows.append([name, config["data"], config["method"], done, *map(format_number, figures)])
    return rows


def auroc_table(runs: dict[str, dict[str, Any]]) -> list[list[str]]:
    """Returns each detector's average AUROC in each run."""
    columns = [results["average"]["ood"] or {} for results in runs.values()]
    return [["Detector", *runs]] + [
        [name, *(format_number(ood[name]["auroc"] if name in ood else None) for ood in columns)]
        for name in dict.fromkeys(name for ood in columns for name in ood)
    ]


def difference_table(runs: dict[str, dict[str, Any]]) -> list[list[str]]:
    """Returns the scalar settings that are not the same in all runs."""
    configs = [results["config"] for results in runs.values()]
    configs = [{TRUE_LABELS: False} | config for config in configs]
    keys = (key for key, value in configs[0].items() if not isinstance(value, list | dict))
    rows = ([key, *(str(config.get(key)) for config in configs)] for key in keys)
    return [["Setting", *runs], *(row for row in rows if len(set(row[1:])) > 1)]


def explain_left_out(results: dict[str, Any]) -> list[str]:
    """Returns a sentence for each detector that did not suit a step, with the first reason."""
    sentences: dict[str, str] = {}
    for task, step in enumerate(results["steps"], 1):
        for name, reason in step.get("left_out", {}).items():
            sentences.setdefault(name, f"{name} was left out after task {task}: {reason}.")
    return [*sentences.values()]
