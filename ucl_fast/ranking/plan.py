"""Decides which rows play the novel ones, and says what the figures then mean."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ucl_fast.ranking.intervals import Sampling, Split
from ucl_fast.ranking.samples import RankingData
from ucl_fast.ranking.trials import MIN_CLASSES, Trial, can_rebuild_head, hold_out, split_into_folds

# With fewer known or novel rows than this, even a perfect score's interval reaches below 0.69.
_MIN_ROWS = 10

_TRAINED_NOTE = (
    "If the model was trained on these classes, it sets them apart better than it would new ones, "
    "and not equally for all detectors. The intervals leave that bias out."
)
_FROZEN_NOTE = (
    "The prototypes were made anew in each turn. Still, new classes may lie nearer to the known "
    "ones than those do to each other, and the backbone may have been trained on the known ones."
)


class Plan(NamedTuple):
    """Holds the trials to run, how their rows were sampled, and notes that describe both."""

    trials: Iterable[Trial]
    sampling: Sampling
    notes: list[str]


def plan_trials(data: RankingData, folds: int, seed: int) -> Plan:
    """Returns the plan for these rows, or raises a ValueError if they are too few."""
    return _plan_with_novel_rows(data) if data.novel else _plan_holding_out(data, folds, seed)


def _plan_with_novel_rows(data: RankingData) -> Plan:
    """Plans one trial. The novel rows' classes count as a sample if their labels show several."""
    n_known, n_novel = len(data.known), sum(map(len, data.novel))
    for name, count in (("known", n_known), ("novel", n_novel)):
        if count < _MIN_ROWS:
            raise ValueError(
                f"{name} has {count} rows to score; expected at least {_MIN_ROWS}, since fewer "
                "cannot rank detectors"
            )
    classes = np.full(n_known + n_novel, -1)
    labels = [sample.labels.astype(str) for sample in data.novel if sample.labels is not None]
    scope = (
        "The intervals are for more rows of these very classes. With labels that show "
        f"{MIN_CLASSES} or more novel classes, they would allow for other classes too."
    )
    if len(labels) == len(data.novel):
        names, numbers = np.unique(np.concatenate(labels), return_inverse=True)
        if len(names) >= MIN_CLASSES:
            classes[n_known:] = numbers
            scope = f"The intervals take the rows and the {len(names):,} novel classes as samples."
    split = Split(known=np.arange(n_known), novel=n_known + np.arange(n_novel))
    counts = (
        f"{n_known:,} known rows against {n_novel:,} novel ones, after fitting on "
        f"{len(data.fit.labels):,}."
    )
    return Plan([Trial(data)], Sampling([split], classes), [counts, scope])


def _plan_holding_out(data: RankingData, folds: int, seed: int) -> Plan:
    """Plans a trial for each fold of the known classes, in which that fold is novel."""
    groups, labels = split_into_folds(data, folds, seed), data.known.labels
    assert labels is not None
    held_out = np.sort(np.concatenate(groups))
    is_held_out = np.isin(labels, held_out)
    # These rows serve as both the known and the novel ones.
    if is_held_out.sum() < 2 * _MIN_ROWS:
        raise ValueError(
            f"known has {is_held_out.sum()} rows to score; holding classes out needs at least "
            f"{2 * _MIN_ROWS}, so give more known rows"
        )
    masks = [np.isin(labels, group) for group in groups]
    splits = [Split(known=np.flatnonzero(~mask), novel=np.flatnonzero(mask)) for mask in masks]
    classes = np.where(is_held_out, held_out.searchsorted(labels), -1)
    notes = [
        f"With no novel rows, {len(held_out):,} classes were held out in {len(groups)} turns, from "
        f"{len(labels):,} scored rows and {len(data.fit.labels):,} fitted ones. The intervals take "
        "those rows and classes as samples.",
        "The AUROC says how well a known class is told from the others. It is not the AUROC on new "
        "classes, which only novel rows can give. "
        + (_FROZEN_NOTE if data.is_frozen and can_rebuild_head(data) else _TRAINED_NOTE),
    ]
    return Plan((hold_out(data, group) for group in groups), Sampling(splits, classes), notes)
