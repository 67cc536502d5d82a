"""Which detector suits a model and its data."""

import io
import os
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from ucl_fast.data.rows import Progress, between
from ucl_fast.detectors.core.registry import NAMED_DETECTORS
from ucl_fast.experiment.results import Detectors, name_detectors
from ucl_fast.experiment.tables import left_out_lines
from ucl_fast.learner.access import snapshot_of
from ucl_fast.learner.learner import Learner
from ucl_fast.ops.devices import no_autocast
from ucl_fast.ops.inputs import Array, check_count
from ucl_fast.ranking import rows as ranking_rows
from ucl_fast.ranking import trials as ranking_trials
from ucl_fast.ranking.rows import Material
from ucl_fast.ranking.trials import UNNAMED, Result, Trial
from ucl_fast.store.files import write_whole

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMATS = (".png", ".svg", ".pdf")
_TRAINED_ON = (
    "If the model was trained on those classes, its features still set them apart, as they would "
    "not a new class. The figures then flatter all detectors, and not equally, so the order is a "
    "hint; a few hundred novel rows settle it."
)


@dataclass(frozen=True)
class Ranked:
    """One detector's figures: the means over the turns, if classes were held out."""

    name: str
    auroc: float
    fpr95: float
    """The share of novel rows accepted when 95% of the known are."""
    fit_seconds: float
    seconds_per_row: float
    """Of scoring. The model's own time counts only where `runs_model` is True."""
    runs_model: bool
    aurocs: tuple[float, ...]
    """Of each turn."""


@dataclass(frozen=True, repr=False)
class Ranking:
    """What `rank_detectors` found. Printing it gives the table and the notes."""

    detectors: list[Ranked]
    """The highest AUROC first."""
    left_out: dict[str, str] = field(default_factory=dict)
    """The reason for each detector that does not apply."""
    notes: list[str] = field(default_factory=list)
    """Sentences on what the figures were measured on."""

    @property
    def best(self) -> str:
        return self.detectors[0].name

    def table(self) -> list[list[str]]:
        """Rows of text, the header first."""
        return [["Detector", "AUROC", "FPR95", "Fit, ms", "1,000 rows, ms"]] + [
            [row.name + " *" * row.runs_model, f"{row.auroc:.3f}", f"{row.fpr95:.3f}",
             f"{row.fit_seconds * 1e3:,.1f}", f"{row.seconds_per_row * 1e6:,.1f}"]
            for row in self.detectors
        ]  # fmt: skip

    def remarks(self) -> list[str]:
        """What is printed under the table."""
        marked = any(row.runs_model for row in self.detectors)
        return [
            *["* Runs the model itself, and its time includes that."] * marked,
            *self.notes,
            *left_out_lines(self.left_out),
        ]

    def plot(self, out: str | os.PathLike[str] | None = None) -> "Figure":
        """A matplotlib figure, also written to `out` if that is given: a .png, .svg or .pdf."""
        from ucl_fast.experiment.figures import ranking  # matplotlib is slow to load

        figure = ranking(self.detectors)
        if out is not None:
            path, content = plot_file(out), io.BytesIO()
            figure.savefig(content, format=path.suffix[1:].lower(), dpi=130)
            write_whole(path, content.getvalue(), unlocked=True)
        return figure

    def __repr__(self) -> str:
        rows = self.table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
            for name, *cells in rows
        ]
        return "\n".join([*lines, "", *self.remarks()])


def plot_file(out: str | os.PathLike[str]) -> Path:
    path = Path(out).expanduser()
    if path.suffix.lower() not in _FORMATS or path.is_dir() or not path.parent.is_dir():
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

    With no novel rows, the known classes are held out in turn: their logits and fitted rows are
    taken away, and their other rows count as novel. The model is not trained again, so it has still
    seen them; only the head of a learner with prototypes is made anew.

    Args:
        model: A classifier that returns logits, a `Learner`, or None for stored outputs.
        known: Labelled inputs of known classes, best ones that the model was not trained on. A
            label below 0 marks a novel row. With no model: features (n, d), or a mapping or an
            .npz of "features", "logits" and "labels", which may lack one of the first two. For a
            learner, the default is its held-out rows.
        novel: Inputs of other classes, in the same form. They need no labels.
        labels: Those of `known`, if it has none of its own.
        train: Labelled inputs to fit the detectors on, in place of half of `known`.
        head: The model's last layer, whose input is the features. It is found without this, if it
            is an `nn.Linear`.
        detectors: Names or objects, in a list or a dict, in place of all. One that reads logits or
            features is given those of `model`, and a copy of it is fitted.
        folds: The number of turns; fewer if there are fewer classes.
    """
    check_count(folds, "folds", least=2)
    check_count(seed, "seed", least=0)
    _check_arguments(model, known, train, head)
    _named(detectors, None)  # so that a wrong name shows before the model has run
    reading = between(progress, 0, 0.2)
    if isinstance(model, Learner):
        with no_autocast(model.device):
            material = ranking_rows.of_learner(model, known, novel, labels, reading)
    else:
        given = {"known": known, "novel": novel, "train": train}
        given = {name: data for name, data in given.items() if data is not None}
        material = ranking_rows.of_model(model, head, given, labels, seed, reading)
    trials, n_trials, notes = _trials(material, model, folds, seed)
    named = _named(detectors, material.known.features.device)
    results: dict[str, list[Result]] = {name: [] for name in named}
    left_out: dict[str, str] = {}
    for turn, trial in enumerate(trials):
        for place, (name, detector) in enumerate(named.items(), start=turn * len(named) + 1):
            try:
                if name not in left_out:
                    results[name].append(ranking_trials.measure(detector, trial))
            except ValueError as error:
                if detectors is not None:
                    raise ValueError(f"{name} cannot be ranked: {error}") from error
                left_out[name] = str(error)
            between(progress, 0.2, 1)(place, n_trials * len(named))
    rows = [_averaged(name, turns) for name, turns in results.items() if name not in left_out]
    if not rows:
        raise ValueError(f"no detector applies. {' '.join(left_out_lines(left_out))}")
    return Ranking(sorted(rows, key=lambda row: -row.auroc), left_out, notes + material.notes)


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


def _named(given: Detectors | None, device: Any) -> dict[str, Any]:
    """Those that are made only once the model is known stay names."""
    given = [*NAMED_DETECTORS, *UNNAMED] if given is None else given

    def is_late(detector: Any) -> bool:
        return isinstance(detector, str) and detector in UNNAMED

    if isinstance(given, Mapping):
        late = {str(name): d for name, d in given.items() if is_late(d)}
        given = {name: d for name, d in given.items() if not is_late(d)}
    elif late := {d: d for d in given if is_late(d)} if isinstance(given, list | tuple) else {}:
        given = [d for d in given if not is_late(d)]
    return (name_detectors(given, device) if given or not late else {}) | late


def _trials(
    material: Material, model: Any, folds: int, seed: int
) -> tuple[Iterable[Trial], int, list[str]]:
    """With their number, and what to say of them."""
    n_fit, n_known = len(material.fit.labels), len(material.known)
    if material.novel:
        n_novel = sum(map(len, material.novel))
        note = f"{n_known:,} known rows against {n_novel:,} novel ones, after fitting on {n_fit:,}."
        return [Trial(material)], 1, [note]
    groups = ranking_trials.held_out_classes(material, folds, seed)
    notes = [
        f"With no novel rows, {sum(map(len, groups)):,} classes were held out in {len(groups)} "
        f"turns, from {n_known:,} scored rows and {n_fit:,} fitted ones. {_TRAINED_ON}"
    ]
    if ranking_trials.can_forget(material) and snapshot_of(model).state.keeps_features:
        notes = [
            notes[0].removesuffix(_TRAINED_ON) + "The prototypes were made anew each time, so "
            "those classes were as new as any, unless the frozen backbone was trained on them."
        ]
    return (ranking_trials.without(material, group) for group in groups), len(groups), notes


def _averaged(name: str, turns: list[Result]) -> Ranked:
    aurocs = tuple(turn.metrics.auroc for turn in turns)
    return Ranked(
        name,
        statistics.fmean(aurocs),
        statistics.fmean(turn.metrics.fpr95 for turn in turns),
        statistics.median(turn.fit_seconds for turn in turns),
        statistics.median(turn.seconds_per_row for turn in turns),
        turns[0].runs_model,
        aurocs,
    )
