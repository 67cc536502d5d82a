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
