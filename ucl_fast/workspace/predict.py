"""Classifies images with a folder's learner, and writes the predictions as a table."""

import warnings
from pathlib import Path

from ucl_fast.data.base import Source
from ucl_fast.data.progress import Progress
from ucl_fast.learner.access import catalogue_of
from ucl_fast.learner.labels.reading import spelling_of
from ucl_fast.learner.learner import Learner
from ucl_fast.learner.novelty.scoring import NO_THRESHOLD, Explained
from ucl_fast.workspace.entries import list_prediction_entries
from ucl_fast.workspace.exchange.table_writer import tabulate_predictions
from ucl_fast.workspace.reports.spreadsheets import write_csv


def explain_or_warn(
    learner: Learner, source: Source, accept: float, progress: Progress | None
) -> Explained:
    """Calls `Learner.explain`, and warns the caller of `Workspace` if there is no threshold."""
    explained = learner.explain(source, accept=accept, progress=progress)
    if explained.is_novel is None:
        warnings.warn(f"{NO_THRESHOLD}; so the decisions are left empty", stacklevel=3)
    return explained


def write_predictions(path: Path, learner: Learner, explained: Explained, source: Source) -> None:
    """Writes a CSV table with one row for each image of `source`."""
    entries = list_prediction_entries(explained, source)
    write_csv(path, tabulate_predictions(entries, spelling_of(catalogue_of(learner))))
