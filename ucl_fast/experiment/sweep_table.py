"""The means and deviations over runs that differ only in their class order and seed."""

import dataclasses
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import pandas
from matplotlib.figure import Figure

from ucl_fast.experiment import figures, markup
from ucl_fast.experiment.run_folder import TRUE_LABELS
from ucl_fast.experiment.tables import DETECTOR_METRICS
from ucl_fast.ops.inputs import check_count

Groups: TypeAlias = Mapping[tuple[str, int], Sequence[dict[str, Any]]]
"""These are the results of finished runs, by their method's name and their step size."""

_LEARNER_METRICS = {
    "final_accuracy": "Final accuracy",
    "average_accuracy": "Average accuracy",
    "forgetting": "Forgetting",
    "pseudo_label_accuracy": "Pseudo labels right",
}
_DETECTOR_METRICS = DETECTOR_METRICS | {"fpr95_novel": "FPR95 novel"}
_DEFAULT_METRICS = ("final_accuracy", "average_accuracy", "forgetting", "auroc")
_MISSING = "\N{EN DASH}"


class _Mean(NamedTuple):
    """A mean over runs, with their sample standard deviation and their number."""

    mean: float = math.nan
    std: float = math.nan
    n: int = 0

    @staticmethod
    def of(values: Sequence[float]) -> "_Mean":
        """Returns no mean if a value is missing, since the other runs may be the easier ones."""
        if any(map(math.isnan, values)):
            return _Mean()
        std = statistics.stdev(values) if len(values) > 1 else math.nan
        return _Mean(statistics.fmean(values), std, len(values))

    def format(self, digits: int) -> str:
        if self.n == 0:
            return _MISSING
        return f"{self.mean:z.{digits}f}" + f" ± {self.std:.{digits}f}" * (self.n > 1)


@dataclasses.dataclass(frozen=True, repr=False)
class SweepTable:
    """What `sweep` returns: each metric's mean and deviation over each method's runs.

    A learner's metrics are "final_accuracy", after the last task; "average_accuracy", the mean of
    the accuracies after each task, which papers call average incremental accuracy; "forgetting",
    after the last task; and "pseudo_label_accuracy", averaged over the unlabelled tasks. A
    detector's are those of `ood_metrics`, such as "auroc", averaged over a run's steps.
    """

    results: Groups
    """These are the runs' results, as `run` returns them, by method and step size."""

    @property
    def frame(self) -> pandas.DataFrame:
        """Returns a row for each method, step_size, detector and metric, with mean, std and n.

        The detector is "" for a learner's metric. `std` is the sample standard deviation, and NaN
        for one run. A detector that was left out of any step of any run has NaN, and an `n` of 0.
        """
        rows = [
            (*group, *column, *mean)
            for group, means in self._compute_means().items()
            for column, mean in means.items()
        ]
        keys = ["method", "step_size", "detector", "metric"]
        return pandas.DataFrame(rows, columns=[*keys, *_Mean._fields])

    @property
    def runs(self) -> pandas.DataFrame:
        """Returns each run's own value of each metric, with its order_seed and its seed."""
        rows = [
            (*group, run["config"].get("order_seed"), run["config"]["seed"], *column, value)
            for group, runs in self.results.items()
            for run in runs
            for column, value in _measure(run).items()
        ]
        keys = ["method", "step_size", "order_seed", "seed", "detector", "metric", "value"]
        return pandas.DataFrame(rows, columns=keys)

    @property
    def left_out(self) -> list[str]:
        """Returns a sentence for each detector that has no mean for a method, with the reason."""
        sentences: dict[tuple[str, int, str], str] = {}
        for (method, step_size), runs in self.results.items():
            for step in (step for run in runs for step in run["steps"]):
                for name, reason in step.get("left_out", {}).items():
                    sentence = (
                        f"{name} has no mean for {method} at step size {step_size}: {reason}."
                    )
                    sentences.setdefault((method, step_size, name), sentence)
        return [*sentences.values()]

    @property
    def has_true_labels(self) -> bool:
        """Returns whether all runs learned every task from its true labels."""
        return all(run["config"].get(TRUE_LABELS) for runs in self.results.values() for run in runs)

    @property
    def detectors(self) -> list[str]:
        """Returns the names of the detectors that were scored, or left out, in any run."""
        columns = (column for means in self._compute_means().values() for column in means)
        return [*dict.fromkeys(detector for detector, metric in columns if metric == "auroc")]

    @property
    def main_detector(self) -> str | None:
        """Returns the detector with a mean for the most methods. The paper's wins a tie."""
        groups = self._compute_means().values()

        def merit(name: str) -> tuple[int, bool]:
            whole = sum(means.get((name, "auroc"), _Mean()).n > 0 for means in groups)
            return whole, name == "task_confidence"

        return max(self.detectors, key=merit, default=None)

    def to_rows(
        self,
        *,
        metrics: Iterable[str] = _DEFAULT_METRICS,
        detectors: Iterable[str] | None = None,
        digits: int = 3,
    ) -> list[list[str]]:
        """Lays the means out as text, with a row for each method and step size.

        Args:
            metrics: The columns. A detector's metric gives one for each detector.
            detectors: The detectors to show. The default is all.
            digits: The number of decimals.

        Returns:
            The header and the rows. A cell is "mean ± deviation", the value of a single run, or a
            dash where there is no mean.

        Raises:
            ValueError: If a metric or a detector is unknown.
        """
        digits = check_count(digits, "digits", least=0)
        metrics = _check_names(metrics, "metrics", [*_LEARNER_METRICS, *_DETECTOR_METRICS])
        known = self.detectors
        detectors = known if detectors is None else _check_names(detectors, "detectors", known)
        columns = {("", key): _LEARNER_METRICS[key] for key in metrics if key in _LEARNER_METRICS}
        columns |= {
            (name, key): f"{name} {_DETECTOR_METRICS[key]}"
            for name in detectors
            for key in metrics
            if key in _DETECTOR_METRICS
        }
        has_steps = len({step_size for _, step_size in self.results}) > 1
        first = "Method" + " (true labels)" * self.has_true_labels
        rows = [[first, *["Step"] * has_steps, "Runs", *columns.values()]]
        for (method, step_size), means in self._compute_means().items():
            n_runs = len(self.results[method, step_size])
            cells = (means.get(column, _Mean()).format(digits) for column in columns)
            rows.append([method, *[str(step_size)] * has_steps, str(n_runs), *cells])
        return rows

    def to_markdown(self, **options: Any) -> str:
        """Formats the table as Markdown.

        Args:
            **options: The `metrics`, `detectors` and `digits` of `to_rows`.

        Returns:
            A pipe table, in which names are escaped.
        """
        return markup.format_markdown(self.to_rows(**options))

    def to_latex(self, **options: Any) -> str:
        """Formats the table as LaTeX.

        Args:
            **options: The `metrics`, `detectors` and `digits` of `to_rows`.

        Returns:
            A `tabular`, in which names are escaped. It needs the package booktabs.
        """
        return markup.format_latex(self.to_rows(**options))

    def plot(self, *, detector: str | None = None) -> Figure:
        """Plots the mean accuracy, forgetting and AUROC after each task, in bands of ± a deviation.

        Args:
            detector: The detector whose AUROC is shown. The default is `main_detector`.

        Returns:
            A Matplotlib figure, with a row of plots for each step size.

        Raises:
            ValueError: If the detector is unknown.
        """
        if detector is not None:
            _check_names([detector], "detector", self.detectors)
        return figures.plot_bands(self.results, detector or self.main_detector)

    def __repr__(self) -> str:
        return self.to_markdown()

    def _compute_means(self) -> dict[tuple[str, int], dict[tuple[str, str], _Mean]]:
        """Returns each group's means, by detector and metric."""
        means = {}
        for group, runs in self.results.items():
            values = [_measure(run) for run in runs]
            means[group] = {
                column: _Mean.of([of_run.get(column, math.nan) for of_run in values])
                for column in dict.fromkeys(column for of_run in values for column in of_run)
            }
        return means


def _measure(run: dict[str, Any]) -> dict[tuple[str, str], float]:
    """Returns a run's figures by detector and metric, with NaN for one left out of a step."""
    steps, average = run["steps"], run["average"]
    values = {
        ("", "final_accuracy"): steps[-1]["accuracy"],
        ("", "average_accuracy"): average["accuracy"],
        ("", "forgetting"): average["forgetting"],
    }
    pseudo = [step["pseudo_label_accuracy"] for step in steps]
    if pseudo := [accuracy for accuracy in pseudo if accuracy is not None]:
        values["", "pseudo_label_accuracy"] = statistics.fmean(pseudo)
    for name in run["config"]["detectors"] if len(steps) > 1 else ():
        metrics = (average["ood"] or {}).get(name, {})
        values |= {(name, key): metrics.get(key, math.nan) for key in _DETECTOR_METRICS}
    return values


def _check_names(given: Iterable[str], argument: str, known: list[str]) -> list[str]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise TypeError(f"{argument} is {given!r}; expected a list of names")
    names = list(given)
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"{argument} has {unknown[0]!r}; expected one of {', '.join(known)}")
    return names
