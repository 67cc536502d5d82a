"""Builds the JSON that the server sends to the page.

Row ids are sent as text, since they have more digits than a JavaScript number holds.
"""

import math
import operator
from collections.abc import Mapping
from itertools import compress, count
from typing import Any

from ucl_fast.learner.access import snapshot_of
from ucl_fast.review.draft_view import DraftView
from ucl_fast.review.session import ReviewState
from ucl_fast.review.thumbnails import SMALL_SIDE
from ucl_fast.workspace.reports.summaries import is_unscored


def describe_review(state: ReviewState, title: str) -> dict[str, Any]:
    """Returns the overview, from which the page draws everything but the images."""
    view, draft, plan = state.view, state.draft, state.plan
    shown = [key for key, b in view.buckets.items() if not b.is_group or view.count_rows(key)]
    table_problems = [(None, state.table_problem)] if state.table_problem else []
    return {
        "title": title,
        "revision": state.revision,
        "batch": len(state.found.rows),
        "buckets": [_describe_bucket(view, key) for key in shown],
        "notices": _list_notices(state),
        "isCurrent": state.is_current,
        "isPending": state.is_pending,
        "canApply": state.is_current and bool(state.is_pending or plan.items),
        "fineness": state.found.fineness,
        "canRegroup": state.can_regroup,
        "hasWork": draft.has_work,
        "tableBackup": state.table_backup,
        "isScored": not is_unscored(state.found),
        "plan": [(item.key, item.text) for item in plan.items],
        "problems": [*plan.problems, *table_problems],
        "steps": [step.what for step in draft.steps],
        "redo": draft.undone[-1].what if draft.undone else None,
        "history": [{"what": c.what, "time": c.time} for c in state.learner.history],
        "undoWarning": _warn_of_undo(state),
        "changeToRedo": state.change_to_redo,
    }


def describe_rows(state: ReviewState, key: str) -> dict[str, Any]:
    """Returns a bucket's `rows`, the range of those that were `moved` in, and their `copies`.

    `copies` maps each near-copy to the row that it is stacked with.
    """
    rows = state.view.list_rows(key)
    return {"rows": [*map(str, rows)], **_describe_tiles(state, key, rows)}


def describe_row_changes(before: ReviewState, after: ReviewState, key: str) -> dict[str, Any]:
    """Returns what `describe_rows` would, but only with the rows that differ from `before`.

    The `rows` replace those from `start` to `end` of the earlier list. That spares a step on a few
    images from sending a list of tens of thousands.
    """
    old, new = before.view.list_rows(key), after.view.list_rows(key)
    start = _count_common(old, new)
    n_last = _count_common(old[start:][::-1], new[start:][::-1])
    return {
        "start": start,
        "end": len(old) - n_last,
        "rows": [*map(str, new[start : len(new) - n_last])],
        **_describe_tiles(after, key, new),
    }


def describe_row(state: ReviewState, row: int) -> dict[str, Any]:
    """Returns the details that the page shows for the image under the cursor."""
    initial, index = state.view.initial, state.thumbnails.batch_index.get(row)
    p_values, file = state.found.p_values, initial.files.get(row)
    p_value = math.nan if index is None or p_values is None else float(p_values[index])
    is_moved = row in state.view.moved
    return {
        "caption": state.thumbnails.make_caption(row),
        "file": file and file.encode(errors="replace").decode(),
        "problem": state.thumbnails.render(row, SMALL_SIDE).problem,
        "isInBatch": index is not None,
        "pValue": None if math.isnan(p_value) else p_value,
        "movedFrom": initial.buckets[initial.key_of[row]].title if is_moved else None,
    }


def describe_overlaps(
    state: ReviewState, overlaps: Mapping[str, Mapping[int, float]]
) -> dict[str, Any]:
    """Returns, by group, the known classes that it would take rows from, the most first."""
    return {
        key: [
            {"title": state.view.buckets[f"known-{label}"].title, "share": float(share)}
            for label, share in sorted(shares.items(), key=lambda pair: -pair[1])
            if share > 0
        ]
        for key, shares in overlaps.items()
    }


def _count_common(first: list[int], second: list[int]) -> int:
    """Returns how many leading rows two lists have in common."""
    differing = compress(count(), map(operator.ne, first, second))
    return next(differing, min(len(first), len(second)))


def _describe_tiles(state: ReviewState, key: str, rows: list[int]) -> dict[str, Any]:
    """Returns which of a bucket's rows are near-copies, and which were moved in."""
    copies, n_moved = state.found.copies, len(state.view.list_moved_in(key))
    first_moved = len(rows) - n_moved if state.view.buckets[key].is_group else 0
    return {
        "copies": {str(row): str(copies[row]) for row in copies.keys() & rows},
        "moved": [first_moved, first_moved + n_moved],
    }


def _describe_bucket(view: DraftView, key: str) -> dict[str, Any]:
    bucket = view.buckets[key]
    return vars(bucket) | {
        "key": key,
        "displayName": bucket.display_name,
        "count": view.count_rows(key),
        "added": len(view.list_moved_in(key)),
        "cover": str(view.list_rows(key)[0]) if bucket.is_group else None,
    }


def _list_notices(state: ReviewState) -> list[str]:
    """Returns the warnings for the top of the page."""
    notices = [
        f"The learner has changed under this step, so it is left out: {what}."
        for what in state.view.skipped_steps
    ]
    if not state.is_current:
        notices.append(
            "The learner has changed since this discovery, so nothing can be applied. Undo that "
            "change under History, or run discover again."
        )
    if state.table_problem:
        notices.append(f"Nothing can be applied until this is mended: {state.table_problem}")
    return notices


def _warn_of_undo(state: ReviewState) -> str | None:
    """Says what undoing the learner's last change would lose, or None if it would lose nothing."""
    snapshot = snapshot_of(state.learner)
    if not snapshot.history:
        return None
    last = snapshot.history[-1]
    if any(applied.change == last.change.id for applied in state.draft.rounds):
        return None  # its steps return to the draft
    if last.change.id in state.draft.replaced:
        return (
            "A later discovery has replaced that review, so it cannot come back: its images, names "
            "and corrections leave the learner."
        )
    if {*snapshot.remembered} - {*last.remembered} == {state.found.token}:
        return None  # it accepted this discovery, which returns to the page
    return "This review did not make that change. Whatever it taught leaves the learner."
