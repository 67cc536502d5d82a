"""Results as rows of text, the header first."""

from collections.abc import Mapping
from typing import Any

from ucl_fast.experiment.intervals import Intervals
from ucl_fast.experiment.published import published_auroc
from ucl_fast.experiment.run_folder import TRUE_LABELS

UPPER_BOUND = (
    "Every task was learned from its true labels: an upper bound, not unsupervised learning."
)
_METRICS = {"auroc": "AUROC", "aupr_in": "AUPR in", "aupr_out": "AUPR out", "fpr95": "FPR95"}


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"


def step_table(results: dict[str, Any]) -> list[list[str]]:
    rows = [["Task", "Classes", "Accuracy", "Forgetting", "Pseudo labels right"]]
    for task, step in enumerate(results["steps"], start=1):
        figures = step["accuracy"], step["forgetting"], step["pseudo_label_accuracy"]
        rows.append([str(task), str(step["classes"]), *map(number, figures)])
    return [*rows, ["Average", "", number(results["average"]["accuracy"]), "", ""]]


def detector_table(results: dict[str, Any]) -> list[list[str]]:
    return [["Detector", *_METRICS.values()]] + [
        [name, *(number(metrics[key]) for key in _METRICS)]
        for name, metrics in (results["average"]["ood"] or {}).items()
    ]


def interval_table(results: dict[str, Any], intervals: Mapping[str, Intervals]) -> list[list[str]]:
    """Each step's AUROC, their average, and the paper's."""
    names, cited = list(results["average"]["ood"]), published_auroc(results["config"])
    scored = [step["ood"] for step in results["steps"] if step["ood"]]
    rows = [["After task", *names]]
    for index, ood in enumerate([*scored, results["average"]["ood"]]):
        row = [str(index + 1) if index < len(scored) else "Average"]
        for name in names:
            low, high = [*intervals[name].steps, intervals[name].average][index]
            row.append(f"{ood[name]['auroc']:.3f} ({low:.3f} to {high:.3f})")
        rows.append(row)
    if cited and "task_confidence" in names:
        rows.append(["Published", *(number(cited) * (n == "task_confidence") for n in names)])
    return rows


def marked(name: str, results: dict[str, Any]) -> str:
    return name + " (true labels)" * results["config"].get(TRUE_LABELS, False)


def left_out_lines(reasons: dict[str, str]) -> list[str]:
    """A sentence for each reason, with the detectors that it is for."""
    return [
        f"Left out {', '.join(name for name in reasons if reasons[name] == reason)}: {reason}."
        for reason in dict.fromkeys(reasons.values())
    ]


def time_table(results: dict[str, Any]) -> list[list[str]]:
    stages = ("training", "features", "clustering", "herding", "evaluation")
    seconds = [[step["seconds"].get(stage, 0) for stage in stages] for step in results["steps"]]
    totals = [sum(column) for column in zip(*seconds, strict=True)]
    rows = [*enumerate(seconds, start=1), ("All", totals)]
    return [["Task", *map(str.capitalize, stages)]] + [
        [str(task), *(f"{value:.2f}" for value in values)] for task, values in rows
    ]


def summary_table(runs: dict[str, dict[str, Any]]) -> list[list[str]]:
    rows = [["Run", "Data", "Method", "Tasks", "Accuracy", "After unlabelled tasks", "Forgetting"]]
    for name, results in runs.items():
        config, average = results["config"], results["average"]
        done = f"{len(results['steps'])} of {config['tasks']}"
        figures = (average[key] for key in ("accuracy", "unlabelled_accuracy", "forgetting"))
        rows.append([name, config["data"], config["method"], done, *map(number, figures)])
    return rows


def auroc_table(runs: dict[str, dict[str, Any]]) -> list[list[str]]:
    columns = [results["average"]["ood"] or {} for results in runs.values()]
    return [["Detector", *runs]] + [
        [name, *(number(ood[name]["auroc"] if name in ood else None) for ood in columns)]
        for name in dict.fromkeys(name for ood in columns for name in ood)
    ]


def difference_table(runs: dict[str, dict[str, Any]]) -> list[list[str]]:
    """The plain settings that are not the same in all runs."""
    configs = [results["config"] for results in runs.values()]
    configs = [{TRUE_LABELS: False} | config for config in configs]
    keys = (key for key, value in configs[0].items() if not isinstance(value, list | dict))
    rows = ([key, *(str(config.get(key)) for config in configs)] for key in keys)
    return [["Setting", *runs], *(row for row in rows if len(set(row[1:])) > 1)]


def left_out(results: dict[str, Any]) -> list[str]:
    """Returns a sentence for each detector that did not suit a step, with the first reason."""
    sentences: dict[str, str] = {}
    for task, step in enumerate(results["steps"], 1):
        for name, reason in step.get("left_out", {}).items():
            sentences.setdefault(name, f"{name} was left out after task {task}: {reason}.")
    return [*sentences.values()]
