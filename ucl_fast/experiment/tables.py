"""Results as rows of text, the header first."""

from typing import Any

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
    keys = (key for key, value in configs[0].items() if not isinstance(value, list | dict))
    rows = ([key, *(str(config.get(key)) for config in configs)] for key in keys)
    return [["Setting", *runs], *(row for row in rows if len(set(row[1:])) > 1)]
