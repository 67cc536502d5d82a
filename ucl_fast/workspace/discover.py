"""Replaces a folder's last discovery with a new one, without losing a batch or a person's edits.

The caller of each function holds the folder's lock.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ucl_fast.data.base import Source
from ucl_fast.learner.access import remember_batch, snapshot_of
from ucl_fast.learner.learner import Learner
from ucl_fast.learner.novelty.discovery import Discovery, is_current
from ucl_fast.learner.novelty.drift import mark_drift
from ucl_fast.workspace import draft
from ucl_fast.workspace.corrections import CorrectionLog
from ucl_fast.workspace.discovery_files import DiscoveryFiles
from ucl_fast.workspace.draft import DISCARD_OPTION


def discover_and_write(
    files: DiscoveryFiles,
    learner: Learner,
    source: Source,
    options: Mapping[str, Any],
    *,
    title: str,
    discard_edits: bool,
    is_saved: bool,
    reload: Callable[[], Learner],
) -> tuple[Learner, Discovery]:
    """Adds a batch that was never accepted to the pool, then discovers and writes the result.

    Args:
        options: The options of `Learner.discover`.
        is_saved: Whether the folder holds this learner already.
        reload: Loads the learner as the folder holds it.
    """
    unpooled, is_edited = _inspect_last_discovery(files, learner, discard_edits)
    if unpooled:
        remember_batch(learner, unpooled)
    found = learner.discover(source, **options)
    drift = mark_drift(learner, found)
    if unpooled and np.isin(unpooled.rows, found.rows).all():
        learner = reload()  # the new batch includes the old one, so that need not join the pool
    elif unpooled or not is_saved:
        learner.save(files.folder)
    if is_edited:
        files.back_up_table()
    files.write(found, learner, source=source, drift=drift, title=title)
    draft.discard(files.folder)
    return learner, found


def regroup_and_write(
    files: DiscoveryFiles, learner: Learner, fineness: float, *, discard_edits: bool
) -> Discovery:
    """Groups the last discovery's batch at another fineness, and writes the result in its place."""
    found = learner.regroup(files.load(), fineness)
    if not discard_edits:
        draft.check_no_edits(files.folder)
    if (is_edited := files.is_table_changed()) and not discard_edits:
        raise FileExistsError(
            f"{files.table} was edited for the groups as they are; to set it aside "
            f"in a copy and group anew, pass {DISCARD_OPTION}"
        )
    drift, title = mark_drift(learner, found), files.read_title()
    if is_edited:
        files.back_up_table()
    files.write(found, learner, source=None, drift=drift, title=title)
    draft.discard(files.folder)
    return found


def _inspect_last_discovery(
    files: DiscoveryFiles, learner: Learner, discard_edits: bool
) -> tuple[Discovery | None, bool]:
    """Finds what replacing the last discovery would lose.

    Returns:
        The last discovery if its batch has yet to join the pool, and whether its table has, or may
        have, edits that were never applied.

    Raises:
        FileExistsError: If `discard_edits` is off and edits would be lost, or the discovery cannot
            be read.
    """
    if not discard_edits:
        draft.check_no_edits(files.folder)
    found, unpooled = None, None
    problem, remedy = "", "accept them first, or pass"
    try:
        found = files.load()
        unpooled = found if files.is_batch_unpooled(found, learner) else None
        if not is_current(found, snapshot_of(learner).started_state):
            remedy = "the learner has changed since, so to set them aside in a copy, pass"
        if count := CorrectionLog(files, found, learner).count_unapplied():
            problem = f"{files.table} has edits that were never applied ({count})"
    except (ValueError, FileNotFoundError) as error:
        if found is None and files.exists() and not discard_edits:
            raise FileExistsError(
                f"the last discovery cannot be read, so its batch cannot join the pool ({error}"
                f"); to go on without it, pass {DISCARD_OPTION}"
            ) from None
        if files.table.exists() and files.may_have_edits():
            problem = f"{files.table} may have edits that were never applied ({error})"
    if problem and not discard_edits:
        raise FileExistsError(f"{problem}; {remedy} {DISCARD_OPTION}")
    return unpooled, bool(problem)
