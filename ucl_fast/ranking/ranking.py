"""Finds the detector that best suits a model and its data."""

import io
import math
import os
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from ucl_fast.data.base import shorten_list
from ucl_fast.data.progress import Progress, stage_progress
from ucl_fast.detectors.core.registry import NAMED_DETECTORS
from ucl_fast.experiment.results import Detectors, name_detectors
from ucl_fast.experiment.tables import explain_reasons
from ucl_fast.learner.learner import Learner
from ucl_fast.ops.devices import no_autocast
from ucl_fast.ops.inputs import Array, check_count
from ucl_fast.ranking.from_learner import read_learner
from ucl_fast.ranking.from_model import read_model
from ucl_fast.ranking.intervals import Interval, Sampling
from ucl_fast.ranking.plan import plan_trials
from ucl_fast.ranking.trials import MODEL_ONLY_DETECTORS, Result, measure
from ucl_fast.store.safe_files import write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


@dataclass(frozen=True)
class Ranked:
    """Holds one detector's figures. Over several folds, metrics are means and times are medians."""

    name: str
    auroc: float
    fpr95: float
    """This is the share of novel rows that are accepted when 95% of the known rows are."""
    fit_seconds: float
    seconds_per_row: float
    """This is the time to score a row. It includes the model's only if `runs_model` is True."""
    runs_model: bool
    aurocs: tuple[float, ...]
    """These are the AUROCs of the single folds."""
    interval: Interval
    """This is the AUROC's 95% interval, as (low, high)."""
    gap_interval: Interval
    """This bounds the leader's AUROC less this one, paired, allowing for the number of rivals."""

    @property
    def is_behind(self) -> bool:
        """Tells whether the leader is ahead of this detector by more than the sample explains."""
        return self.gap_interval[0] > 0


@dataclass(frozen=True, repr=False)
class Ranking:
    """Holds what `rank_detectors` found. Printing it gives the table and the notes."""

    detectors: list[Ranked]
    """These are the figures of each detector that applies, with the highest AUROC first."""
    left_out: dict[str, str] = field(default_factory=dict)
    """This gives the reason for each detector that does not apply."""
    notes: list[str] = field(default_factory=list)
    """These sentences say what the figures were measured on."""
    holds_classes_out: bool = False
    """This is True if there were no novel rows, so that known classes had to play their part."""

    @property
    def best(self) -> str:
        """Returns the name of the detector with the highest AUROC, which may lead by chance."""
        return self.detectors[0].name

    @property
    def tied(self) -> list[str]:
        """Returns the names of the other detectors that the sample cannot tell from `best`."""
        return [row.name for row in self.detectors[1:] if not row.is_behind]

    @property
    def winner(self) -> str | None:
        """Returns `best` if it is clearly ahead of every rival on novel rows, and else None."""
        is_open = self.holds_classes_out or self.tied or len(self.detectors) == 1
        return None if is_open else self.best

    @property
    def verdict(self) -> str:
        """Returns a sentence that names the winner, or says why there is none."""
        if len(self.detectors) == 1:
            return f"Only {self.best} was measured, so there is no order."
        if self.tied:
            return (
                "No winner: the order at the top is within the intervals. Paired on the same rows, "
                f"{self.best} cannot be told from {shorten_list(self.tied, 3)}."
            )
        if self.holds_classes_out:
            return (
                f"No winner: {self.best} is clearly ahead on held-out classes, but the order is "
                "often another on new ones. Give novel rows to settle it."
            )
        return f"{self.best} wins: paired on the same rows, it is clearly ahead of every other."

    def table(self) -> list[list[str]]:
        """Formats the figures as a table.

        Returns:
            Rows of text cells, with the header first. "Tied" says whether the sample cannot tell a
            detector from the first, by their paired difference. Intervals may overlap even so.
        """
        rows = [["Detector", "AUROC", "95% CI", "Tied", "FPR95", "Fit, ms", "us/row"]]
        for row in self.detectors:
            name = f"{row.name} *" if row.runs_model else row.name
            times = f"{row.fit_seconds * 1e3:,.1f}", f"{row.seconds_per_row * 1e6:,.1f}"
            low, high = row.interval  # It is rounded outwards, so that it never loses its width.
            interval = f"{math.floor(low * 1e3) / 1e3:.3f}-{math.ceil(high * 1e3) / 1e3:.3f}"
            tied = "-" if row.name == self.best else "no" if row.is_behind else "yes"
            rows.append([name, f"{row.auroc:.3f}", interval, tied, f"{row.fpr95:.3f}", *times])
        return rows

    def remarks(self) -> list[str]:
        """Collects what is printed under the table.

        Returns:
            Lines with the verdict, the notes, and the reasons why detectors were left out.
        """
        lines = [self.verdict, *self.notes, *explain_reasons(self.left_out)]
        if any(row.runs_model for row in self.detectors):
            lines.insert(0, "* Runs the model itself, and its time includes that.")
        return lines

    def plot(self, out: str | os.PathLike[str] | None = None) -> "Figure":
        """Plots the ranking.

        Args:
            out: A .png, .svg or .pdf file to write the plot to as well.

        Returns:
            A matplotlib figure.

        Raises:
            ValueError: `out` has another suffix, or its folder does not exist.
        """
        from ucl_fast.ranking.plot import plot_ranking  # Matplotlib is slow to load.

        figure = plot_ranking(self)
        if out is not None:
            path, content = check_plot_path(out), io.BytesIO()
            figure.savefig(content, format=path.suffix[1:].lower(), dpi=130)
            write_atomically(path, content.getvalue(), unlocked=True)
        return figure

    def __repr__(self) -> str:
        rows = self.table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
            for name, *cells in rows
        ]
        return "\n".join([*lines, "", *self.remarks()])


def check_plot_path(out: str | os.PathLike[str]) -> Path:
    """Returns `out` as a path, or raises a ValueError if no plot can be written there."""
    path = Path(out).expanduser()
    if path.suffix.lower() not in _PLOT_SUFFIXES or path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"out is {path}; expected a .png, .svg or .pdf in a folder that exists")
    return path


def rank_detectors(
    model: Any,
    known: Any = None,
    novel: Any = None,
    *,
    labels: Array | None = None,
    train: Any = None,
    head: nn.Module | None = None,
    detectors: Detectors | None = None,
    folds: int = 5,
    seed: int = 0,
    progress: Progress | None = None,
) -> Ranking:
    """Fits and scores every detector that applies, and sorts them by AUROC.

    Each AUROC has a 95% interval, which allows for the sample of rows, and for that of the novel
    classes if their labels show three or more. It takes the model and the fitted rows as given.

    With no novel rows, the known classes are held out in folds. A held-out class loses its logit
    and its fitted rows, and its other rows count as novel. The model is not trained again, so it
    has still seen those classes, which flatters the detectors unequally. Only the head of a learner
    with prototypes is built anew. The figures are then not those of new classes, and no winner is
    named.

    A binary classifier with one logit is ranked on its features alone. A compiled model runs
    uncompiled while its features are read.

    Args:
        model: A classifier that returns logits, a `Learner`, or None for stored outputs.
        known: Labelled inputs of known classes, ideally ones that the model was not trained on. A
            label below 0 marks a novel row. With no model, give features (n, d), or a mapping or an
            .npz of "features", "logits" and "labels", which may lack one of the first two. For a
            learner, the default is some of its own, and rows that it holds as learned are
            left out.
        novel: Inputs of other classes, in the same form. Labels only serve the intervals.
        labels: The labels of `known`, if it has none of its own.
        train: Labelled inputs to fit the detectors on, in place of half of `known`. A learner's
            detectors are always fitted on its own rows.
        head: The model's last layer, whose input is the features. An `nn.Linear` is found without
            it.
        detectors: Names or objects, in a list or a dict, in place of all detectors. One that reads
            logits or features is given those of `model`, and a copy of it is fitted. A
            `ForModel` is made from a copy of the classifier, or of the learner's model.
        folds: The number of folds, which is lowered if there are fewer classes.
        seed: Decides which rows are fitted on, and which classes share a fold.
        progress: Is called with the work done and the total, as the ranking proceeds.

    Returns:
        The ranking, which also says why each of the other detectors was left out.

    Raises:
        TypeError: `model` is not a classifier or a learner, or `head` is not a module of one.
        ValueError: The rows are empty, unlabelled or not finite, there are fewer than 10 known or
            10 novel rows to score, or fewer than 3 classes or 20 rows to hold out, one of
            `detectors` does not apply, or no detector does.

    Examples:
        >>> import torch
        >>> import ucl_fast as uf
        >>> labels = torch.arange(90) % 3
        >>> known = torch.eye(4)[labels] + torch.randn(90, 4) / 100
        >>> novel = torch.eye(4)[[3] * 20]
        >>> ranking = uf.rank_detectors(None, known, novel, labels=labels, detectors=["knn"])
        >>> ranking.best, ranking.detectors[0].auroc
        ('knn', 1.0)
        >>> ranking.table()[1][:3]
        ['knn', '1.000', '0.831-1.000']
    """
    check_count(folds, "folds", least=2)
    check_count(seed, "seed", least=0)
    _check_arguments(model, known, train, head)
    _resolve_detectors(detectors, None)  # This refuses a wrong name before the model has run.
    reading_progress = stage_progress(progress, 0, 0.2)
    if isinstance(model, Learner):
        with no_autocast(model.device):
            data = read_learner(model, known, novel, labels, reading_progress)
    else:
        arguments = {"known": known, "novel": novel, "train": train}
        datasets = {name: rows for name, rows in arguments.items() if rows is not None}
        data = read_model(model, head, datasets, labels, seed, reading_progress)
    trials, sampling, notes = plan_trials(data, folds, seed)
    named = _resolve_detectors(detectors, data.known.features.device)
    results: dict[str, list[Result]] = {name: [] for name in named}
    left_out: dict[str, str] = {}
    for fold, trial in enumerate(trials):
        for n_done, (name, detector) in enumerate(named.items(), start=fold * len(named) + 1):
            try:
                if name not in left_out:
                    results[name].append(measure(detector, trial))
            except ValueError as error:
                if detectors is not None:
                    raise ValueError(f"{name} cannot be ranked: {error}") from error
                left_out[name] = str(error)
            stage_progress(progress, 0.2, 1)(n_done, len(sampling.splits) * len(named))
    results = {name: by_fold for name, by_fold in results.items() if name not in left_out}
    if not results:
        raise ValueError(f"no detector applies. {' '.join(explain_reasons(left_out))}")
    return Ranking(
        detectors=_summarise(results, sampling),
        left_out=left_out,
        notes=notes + data.notes,
        holds_classes_out=not data.novel,
    )


def _check_arguments(model: Any, known: Any, train: Any, head: Any) -> None:
    if isinstance(model, Learner):
        if train is not None or head is not None:
            raise ValueError("train and head are not for a learner, which has its own")
        return
    if model is not None and (isinstance(model, type) or not callable(model)):
        raise TypeError(
            f"model is a {type(model).__name__}; expected a classifier, a Learner, or None with "
            "features or logits as known"
        )
    if known is None:
        raise ValueError("known is None; expected labelled rows of the known classes")
    if head is not None and (model is None or not isinstance(head, nn.Module)):
        raise TypeError("head is for a model, and must be its last module, such as model.fc")


def _resolve_detectors(detectors: Detectors | None, device: Any) -> dict[str, Any]:
    """Returns the detectors by name. Those that are made from the model stay names for now."""
    detectors = [*NAMED_DETECTORS, *MODEL_ONLY_DETECTORS] if detectors is None else detectors

    def needs_model(detector: Any) -> bool:
        return isinstance(detector, str) and detector in MODEL_ONLY_DETECTORS

    deferred = {}
    if isinstance(detectors, Mapping):
        deferred = {str(name): d for name, d in detectors.items() if needs_model(d)}
        detectors = {name: d for name, d in detectors.items() if not needs_model(d)}
    elif isinstance(detectors, list | tuple):
        deferred = {d: d for d in detectors if needs_model(d)}
        detectors = [d for d in detectors if not needs_model(d)]
    if deferred and not detectors:
        return deferred
    return name_detectors(detectors, device) | deferred


def _summarise(results: Mapping[str, list[Result]], sampling: Sampling) -> list[Ranked]:
    """Returns each detector's figures over all trials, with the highest AUROC first."""
    estimates = {
        name: sampling.estimate([result.scores for result in by_fold])
        for name, by_fold in results.items()
    }
    names = sorted(results, key=lambda name: -estimates[name].auroc)
    rows: list[Ranked] = []
    for name in names:
        by_fold, estimate, leader = results[name], estimates[name], estimates[names[0]]
        gap = sampling.gap_interval(leader, estimate, len(names) - 1) if rows else (0.0, 0.0)
        row = Ranked(
            name=name,
            auroc=estimate.auroc,
            fpr95=statistics.fmean(result.metrics.fpr95 for result in by_fold),
            fit_seconds=statistics.median(result.fit_seconds for result in by_fold),
            seconds_per_row=statistics.median(result.seconds_per_row for result in by_fold),
            runs_model=by_fold[0].runs_model,
            aurocs=tuple(result.metrics.auroc for result in by_fold),
            interval=sampling.interval(estimate),
            gap_interval=gap,
        )
        rows.append(row)
    return rows
