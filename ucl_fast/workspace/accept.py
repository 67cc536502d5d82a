"""Learns a folder's last discovery, with the corrections that people made to it."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ucl_fast.data.progress import Progress
from ucl_fast.learner.access import snapshot_of
from ucl_fast.learner.edits.accept import check_chosen_classes
from ucl_fast.learner.labels.spelling import Spelling
from ucl_fast.learner.learner import LearnedTask, Learner
from ucl_fast.learner.novelty.discovery import Discovery
from ucl_fast.learner.state.ledger import POOL
from ucl_fast.workspace import draft
from ucl_fast.workspace.buckets import REMOVED
from ucl_fast.workspace.corrections import CorrectionLog
from ucl_fast.workspace.discovery_files import DiscoveryFiles
from ucl_fast.workspace.exchange.open import open_annotations


class Accepted(NamedTuple):
    """`Workspace.accept` returns the learner, what it learned, and the corrections by row id."""

    learner: Learner
    learned: LearnedTask
    corrections: dict[int, int | str]


class _AcceptArguments(NamedTuple):
    """These arguments make `Learner.accept` learn the chosen proposals."""

    classes: Iterable[int] | None
    corrections: dict[int, int | str]
    names: dict[int | str, str]


def load_with_corrections(files: DiscoveryFiles, load_learner: Callable[[], Learner]) -> Discovery:
    """Loads the last discovery, with the table's edits and the review page's removals in it.

    The learner is slow to load, so it is only loaded if there may be any.
    """
    found = files.load()
    kept = draft.read_kept_buckets(files.folder, found)
    if kept and len(removed := np.array(kept[REMOVED][1])):
        labels = snapshot_of(load_learner()).started_state.ledger.labels_of(removed)
        found.corrections.update(dict.fromkeys(removed[labels == POOL].tolist(), POOL))
    if files.may_have_edits():
        log = CorrectionLog(files, found, load_learner())
        found.corrections.update(log.find_left_out_rows())
        found.corrections.update(log.read_unapplied().from_table)
    return found


def accept_last_discovery(
    files: DiscoveryFiles,
    learner: Learner,
    *,
    classes: Iterable[int] | None,
    names: Mapping[int | str, str],
    annotated: str | os.PathLike[str] | None,
    missing: str | None,
    discard_edits: bool,
    progress: Progress | None,
) -> Accepted:
    """Does the work of `Workspace.accept`, which holds the lock and describes the arguments.

    `annotated` is the sorted folders or the tool's export, if there is either.
    """
    folder, found = files.folder, files.load()
    if not discard_edits:
        draft.check_no_edits(folder)
    annotations = None
    if annotated is not None:
        annotations = open_annotations(Path(annotated).expanduser(), folder)
        if annotations.manifest.token != found.token:
            raise ValueError(
                f"{annotated} does not show the last discovery; apply its changes with correct"
            )
    log = CorrectionLog(files, found, learner)
    edits = log.read_unapplied(annotations, missing)
    left_out = log.find_left_out_rows()
    chosen = _choose_proposals(folder, found, classes)
    learned = _accept_and_rename(
        learner,
        found,
        {**chosen.names, **edits.proposal_names, **names},
        classes=chosen.classes,
        corrections=chosen.corrections | left_out | edits.labels,
        progress=progress,
    )
    log.record(edits)
    learner.save(folder)
    if discard_edits:
        draft.discard_steps(folder)
    return Accepted(learner, learned, edits.labels)


def _choose_proposals(
    folder: Path, found: Discovery, classes: Iterable[int] | None
) -> _AcceptArguments:
    """Returns the arguments that learn `classes`, given what the review page has applied.

    After an Apply, only a proposal that was left for later can be learned, and only if its id is
    given. It then has the rows and the name that the page shows for it.
    """
    if (kept := draft.read_kept_buckets(folder, found)) is None:
        return _AcceptArguments(classes, {}, {})
    chosen = [] if classes is None else check_chosen_classes(found, classes)
    postponed = {bucket.label: (bucket, rows) for bucket, rows in kept.values()}
    if settled := [label for label in chosen if label not in postponed]:
        raise ValueError(f"the review has settled the proposals {settled}; undo it to change that")
    arguments = _AcceptArguments([], {}, {})
    for label in chosen:
        bucket, rows = postponed[label]
        arguments.corrections.update(dict.fromkeys(rows, label))
        if bucket.name:
            arguments.names[label] = bucket.name
    return arguments


def _accept_and_rename(
    learner: Learner, found: Discovery, names: Mapping[int | str, str], **options: Any
) -> LearnedTask:
    """Calls `Learner.accept`, and renames the known classes among `names` in the same change."""
    ids = {*learner.classes, *found.new_classes}
    spelling = Spelling(ids, learner.names)
    renamed = {
        spelling.read_argument(label) if isinstance(label, str) else label: name
        for label, name in names.items()
    }
    proposal_names = {i: renamed.pop(i) for i in ids - {*learner.classes} if i in renamed}
    if not renamed:
        return learner.accept(found, names=proposal_names, **options)
    with learner.one_change("accept, and rename"):
        learned = learner.accept(found, names=proposal_names, **options)
        for label, name in renamed.items():
            learner.rename(label, name)
    return learned
