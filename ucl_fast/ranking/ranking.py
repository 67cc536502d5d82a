"""Finds the detector that best suits a model and its data."""

import io
import os
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from ucl_fast.data.progress import Progress, stage_progress
from ucl_fast.detectors.core.registry import NAMED_DETECTORS
from ucl_fast.experiment.results import Detectors, name_detectors
from ucl_fast.experiment.tables import explain_reasons
from ucl_fast.learner.access import snapshot_of
from ucl_fast.learner.learner import Learner
from ucl_fast.ops.devices import no_autocast
from ucl_fast.ops.inputs import Array, check_count
from ucl_fast.ranking.from_learner import read_learner
from ucl_fast.ranking.from_model import read_model
from ucl_fast.ranking.samples import RankingData
from ucl_fast.ranking.trials import (
    MODEL_ONLY_DETECTORS,
    Result,
    Trial,
    can_rebuild_head,
    hold_out,
    measure,
    split_into_folds,
)
from ucl_fast.store.safe_files import write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_TRAINED_ON_NOTE = (
    "If the model was trained on those classes, its features still set them apart, as they would "
    "not a new class. The figures then flatter all detectors, and not equally, so the order is a "
    "hint; a few hundred novel rows settle it."
)
_REBUILT_HEAD_NOTE = (
    "The prototypes were made anew each time, so those classes were as new as any, unless the "
    "frozen backbone was trained on them."
)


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


@dataclass(frozen=True, repr=False)
class Ranking:
    """Holds what `rank_detectors` found. Printing it gives the table and the notes."""

    detectors: list[Ranked]
    """These are the figures of each detector that applies, with the highest AUROC first."""
    left_out: dict[str, str] = field(default_factory=dict)
    """This gives the reason for each detector that does not apply."""
    notes: list[str] = field(default_factory=list)
    """These sentences say what the figures were measured on."""

    @property
    def best(self) -> str:
        """Returns the name of the detector with the highest AUROC."""
        return self.detectors[0].name

    def table(self) -> list[list[str]]:
        """Formats the figures as a table.

        Returns:
            Rows of text cells, with the header first.
        """
        rows = [["Detector", "AUROC", "FPR95", "Fit, ms", "1,000 rows, ms"]]
        for row in self.detectors:
            name = f"{row.name} *" if row.runs_model else row.name
            times = f"{row.fit_seconds * 1e3:,.1f}", f"{row.seconds_per_row * 1e6:,.1f}"
            rows.append([name, f"{row.auroc:.3f}", f"{row.fpr95:.3f}", *times])
        return rows

    def remarks(self) -> list[str]:
        """Collects what is printed under the table.

        Returns:
            Lines with the notes, and the reasons why detectors were left out.
        """
        lines = [*self.notes, *explain_reasons(self.left_out)]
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
        from ucl_fast.experiment.figures import plot_ranking  # Matplotlib is slow to load.

        figure = plot_ranking(self.detectors)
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

    With no novel rows, the known classes are held out in folds. A held-out class loses its logit
    and its fitted rows, and its other rows count as novel. The model is not trained again, so it
    has still seen those classes, which flatters the detectors unequally. Only the head of a learner
    with prototypes is built anew.

    A binary classifier with one logit is ranked on its features alone. A compiled model runs
    uncompiled while its features are read.

    Args:
        model: A classifier that returns logits, a `Learner`, or None for stored outputs.
        known: Labelled inputs of known classes, ideally ones that the model was not trained on. A
            label below 0 marks a novel row. With no model, give features (n, d), or a mapping or an
            .npz of "features", "logits" and "labels", which may lack one of the first two. For a
            learner, the default is its held-out rows.
        novel: Inputs of other classes, in the same form. They need no labels.
        labels: The labels of `known`, if it has none of its own.
        train: Labelled inputs to fit the detectors on, in place of half of `known`. A learner's
            detectors are always fitted on its own rows.
        head: The model's last layer, whose input is the features. An `nn.Linear` is found without
            it.
        detectors: Names or objects, in a list or a dict, in place of all detectors. One that reads
            logits or features is given those of `model`, and a copy of it is fitted.
        folds: The number of folds, which is lowered if there are fewer classes.
        seed: Decides which rows are fitted on, and which classes share a fold.
        progress: Is called with the work done and the total, as the ranking proceeds.

    Returns:
        The ranking, which also says why each of the other detectors was left out.

    Raises:
        TypeError: `model` is not a classifier or a learner, or `head` is not a module of one.
        ValueError: The rows are empty, unlabelled or not finite, fewer than three classes are there
            to hold out, one of `detectors` does not apply, or no detector does.

    Examples:
        >>> import torch
        >>> import ucl_fast as uf
        >>> labels = torch.arange(90) % 3
        >>> known = torch.eye(4)[labels] + torch.randn(90, 4) / 100
        >>> novel = torch.eye(4)[[3] * 20]
        >>> ranking = uf.rank_detectors(None, known, novel, labels=labels, detectors=["knn"])
        >>> ranking.best, ranking.detectors[0].auroc
        ('knn', 1.0)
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
    trials, n_trials, notes = _make_trials(data, model, folds, seed)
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
            stage_progress(progress, 0.2, 1)(n_done, n_trials * len(named))
    rows = [_summarise(name, by_fold) for name, by_fold in results.items() if name not in left_out]
    if not rows:
        raise ValueError(f"no detector applies. {' '.join(explain_reasons(left_out))}")
    return Ranking(sorted(rows, key=lambda row: -row.auroc), left_out, notes + data.notes)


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


def _make_trials(
    data: RankingData, model: Any, folds: int, seed: int
) -> tuple[Iterable[Trial], int, list[str]]:
    """Returns the trials, their number, and the notes that describe them."""
    n_fit, n_known = len(data.fit.labels), len(data.known)
    if data.novel:
        n_novel = sum(map(len, data.novel))
        note = f"{n_known:,} known rows against {n_novel:,} novel ones, after fitting on {n_fit:,}."
        return [Trial(data)], 1, [note]
    groups = split_into_folds(data, folds, seed)
    is_rebuilt = can_rebuild_head(data) and snapshot_of(model).state.keeps_features
    notes = [
        f"With no novel rows, {sum(map(len, groups)):,} classes were held out in {len(groups)} "
        f"turns, from {n_known:,} scored rows and {n_fit:,} fitted ones. "
        + (_REBUILT_HEAD_NOTE if is_rebuilt else _TRAINED_ON_NOTE)
    ]
    return (hold_out(data, group) for group in groups), len(groups), notes


def _summarise(name: str, results: list[Result]) -> Ranked:
    """Returns a detector's figures over all trials."""
    aurocs = tuple(result.metrics.auroc for result in results)
    return Ranked(
        name=name,
        auroc=statistics.fmean(aurocs),
        fpr95=statistics.fmean(result.metrics.fpr95 for result in results),
        fit_seconds=statistics.median(result.fit_seconds for result in results),
        seconds_per_row=statistics.median(result.seconds_per_row for result in results),
        runs_model=results[0].runs_model,
        aurocs=aurocs,
    )
