"""Scores every detector on the shipped runs, and prints the tables of docs/results.md.

    python benchmarks/paper_table.py cifar100 [RUN ...]

The first run chooses the best detector and the best reading, so the other runs judge them fairly.
"""

import argparse
import dataclasses
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import readings
import torch
from table import markdown

import ucl_fast as uf
from ucl_fast.data.datasets import Dataset, load_dataset
from ucl_fast.detectors.core.registry import NAMED_DETECTORS
from ucl_fast.experiment.evaluation import restore_step_tests
from ucl_fast.experiment.intervals import ENDS, RESAMPLES, draw_counts, resample_aurocs
from ucl_fast.experiment.published import PUBLISHED
from ucl_fast.experiment.results import name_detectors
from ucl_fast.experiment.run_folder import RunFolder, StepRecord
from ucl_fast.experiment.step_models import StepModels
from ucl_fast.experiment.tables import format_number
from ucl_fast.training.context import training_context

SHIPPED = Path(__file__).with_name("reference_runs")
PAPERS = "task_confidence"
METRICS = {"auroc": "AUROC", "aupr_in": "AUPR", "fpr95": "FPR95"}


@dataclass(frozen=True)
class Run:
    """Holds a run's steps that have novel images, with the scores of all detectors and readings."""

    name: str
    results: dict[str, Any]
    task_classes: list[np.ndarray]
    steps: list[StepRecord]

    @property
    def is_whole(self) -> bool:
        return len(self.steps) == len(self.task_classes) - 1

    def draw_classes(self, labels: np.ndarray) -> np.ndarray:
        """Returns how often each resample of whole classes, within their tasks, draws each row."""
        counts = np.zeros((RESAMPLES, max(map(max, self.task_classes)) + 1), np.uint8)
        for task, classes in enumerate(self.task_classes):
            chances = np.full(len(classes), 1 / len(classes))
            counts[:, classes] = np.random.default_rng(task).multinomial(
                len(classes), chances, RESAMPLES
            )
        return counts[:, labels]

    def auroc(self, detector: str) -> float | None:
        """Returns the mean over the steps, or None if the detector did not suit one of them."""
        if not all(detector in step.scores for step in self.steps):
            return None
        return float(np.mean([measure(step, detector)[0] for step in self.steps]))


def restore(path: Path, dataset: Dataset) -> Run:
    folder, cpu = RunFolder(path), torch.device("cpu")
    results = folder.read_results()
    models, steps = StepModels(folder, results, dataset), []
    for test in restore_step_tests(models, cpu):
        if test.is_novel.any():
            with training_context(0, cpu):
                step = test.record(name_detectors([*NAMED_DETECTORS], cpu))
            scores = step.scores | readings.score_readings(step)
            steps.append(dataclasses.replace(step, scores=scores))
    return Run(path.name, results, models.task_classes, steps)


def measure(step: StepRecord, detector: str, counts: np.ndarray | int = 1) -> list[float]:
    """Returns the `METRICS`, with each test image repeated as often as `counts` says."""
    scores, is_novel = (v.numpy().repeat(counts) for v in (step.scores[detector], step.is_novel))
    metrics = uf.ood_metrics(scores[~is_novel], scores[is_novel])
    return [getattr(metrics, key) for key in METRICS]


def resample_mean(run: Run, detector: str, draw: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Returns the detector's mean AUROC over the steps, in each resample.

    A draw depends on the labels alone, so two detectors or runs on one protocol are paired.
    """
    steps = (
        dataclasses.replace(step, scores={detector: step.scores[detector]}) for step in run.steps
    )
    return resample_aurocs(steps, draw)[detector].mean(0)


def format_interval(resampled: np.ndarray) -> str:
    return "{:.3f} to {:.3f}".format(*np.quantile(resampled, ENDS))


def format_gain(run: Run, detector: str, baseline: Run) -> str:
    """Gives the detector's gain over task confidence on `baseline`, with its paired interval."""
    gains = resample_mean(run, detector, draw_counts) - resample_mean(baseline, PAPERS, draw_counts)
    return f"{run.auroc(detector) - baseline.auroc(PAPERS):.3f} ({format_interval(gains)})"


def cell_table(runs: list[Run]) -> str:
    """Gives task confidence's means with their intervals, below the published ones."""
    rows = []
    for run in runs:
        config = run.results["config"]
        published = PUBLISHED.get((config["method"], config["step_size"]), ())
        row = [f"`{config['method']}`, published", *map(format_number, published), ""]
        rows += [row] if published and row not in rows else []
        means = np.mean([measure(step, PAPERS) for step in run.steps], 0)
        resampled = [
            [measure(step, PAPERS, counts) for counts in draw_counts(step.labels.numpy())]
            for step in run.steps
        ]
        cells = [
            f"{mean:.3f} ({format_interval(values)})"
            for mean, values in zip(means, np.mean(resampled, 0).T, strict=True)
        ]
        by_class = resample_mean(run, PAPERS, run.draw_classes)
        rows.append([f"`{run.name}`", *cells, format_interval(by_class)])
    return markdown(["Run", *METRICS.values(), "AUROC with classes resampled"], rows)


def step_table(runs: list[Run]) -> str:
    """Gives each step's AUROC, also with only the latest task, or only the others, as known."""
    rows = []
    for run in runs:
        for index, step in enumerate(run.steps):
            entry, is_novel = run.results["steps"][index], step.is_novel.numpy()
            is_latest = np.isin(step.labels, run.task_classes[index])
            figures = [
                entry["pseudo_label_accuracy"],
                entry["accuracy"],
                measure(step, PAPERS)[0],
                measure(step, PAPERS, is_latest | is_novel)[0],
                measure(step, PAPERS, ~is_latest)[0] if index else None,
            ]
            rows.append([f"`{run.name}`", str(index + 1), *map(format_number, figures)])
    columns = ["Pseudo labels right", "Accuracy", "AUROC", "On the latest task", "On earlier tasks"]
    return markdown(["Run", "Step", *columns], rows)


def label_table(runs: list[Run]) -> str:
    """Gives task confidence's gain from true labels, over the steps that both runs have."""
    rows = []
    for pair in itertools.permutations(runs, 2):
        if pair[1].results["config"] != pair[0].results["config"] | {"true_labels": True}:
            continue
        count = min(len(run.steps) for run in pair)
        pseudo, true = (dataclasses.replace(run, steps=run.steps[:count]) for run in pair)
        gain, draw = format_gain(true, PAPERS, pseudo), true.draw_classes
        by_class = resample_mean(true, PAPERS, draw) - resample_mean(pseudo, PAPERS, draw)
        rows.append([f"`{pseudo.name}`", str(count), gain, format_interval(by_class)])
    header = ["Run", "Steps", "AUROC gained with true labels", "With classes resampled"]
    return markdown(header, rows)


def ranking_table(runs: list[Run], heading: str, names: list[str]) -> str:
    """Ranks by the first run's AUROC, and ends with the winner's gain over task confidence."""
    aurocs = {name: [run.auroc(name) for run in runs] for name in names}
    ranked = sorted(names, key=lambda name: -(aurocs[name][0] or 0))
    rows = [[name, *map(format_number, aurocs[name])] for name in ranked]
    gains = [
        "" if auroc is None else format_gain(run, ranked[0], run)
        for run, auroc in zip(runs, aurocs[ranked[0]], strict=True)
    ]
    header = [heading, *(f"`{run.name}`" for run in runs)]
    return markdown(header, [*rows, [f"The first one's gain over {PAPERS}", *gains]])


def make_tables(runs: list[Run]) -> list[str]:
    """Returns the tables. Only whole runs are ranked or set beside the published means."""
    if not (whole := [run for run in runs if run.is_whole]):
        return [step_table(runs)]
    return [
        cell_table(whole),
        step_table(runs),
        label_table(runs),
        ranking_table(whole, "Detector", [*NAMED_DETECTORS]),
        ranking_table(whole, readings.HEADING, [*map("; ".join, readings.READINGS)]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="the runs' data: cifar100 or an .npz file")
    parser.add_argument("runs", type=Path, nargs="*", help="the default is every shipped run")
    arguments = parser.parse_args()
    dataset = load_dataset(arguments.data)
    runs = [restore(path, dataset) for path in arguments.runs or sorted(SHIPPED.iterdir())]
    print(*make_tables(runs), sep="\n")


if __name__ == "__main__":
    main()
