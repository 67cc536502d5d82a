"""What the review page is told, as JSON values. Row ids go as text: they are too long for JS."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ucl_fast.learner.access import snapshot_of
from ucl_fast.review.session import View
from ucl_fast.review.thumbnails import SMALL
from ucl_fast.workspace.places import GROUPS


def overview(view: View, title: str) -> dict[str, Any]:
    board, draft, plan = view.board, view.draft, view.plan
    places = []
    for key, place in board.places.items():
        if place.kind in GROUPS and not board.count(key):
            continue
        cover = str(board.rows(key)[0]) if place.kind in GROUPS else None
        counts = {"count": board.count(key), "added": len(board.newcomers(key))}
        places.append(vars(place) | counts | {"key": key, "shown": place.shown, "cover": cover})
    notices = [
        f"The learner has changed under this step, so it is left out: {what}."
        for what in board.misfits
    ]
    if not view.is_current:
        notices.append(
            "The learner has changed since this discovery, so nothing can be applied. Undo that "
            "change under History, or run discover again."
        )
    if view.table_problem:
        notices.append(f"Nothing can be applied until this is mended: {view.table_problem}")
    return {
        "title": title,
        "revision": view.revision,
        "batch": len(view.found.rows),
        "places": places,
        "notices": notices,
        "isCurrent": view.is_current,
        "isPending": view.is_pending,
        "canApply": view.is_current and bool(view.is_pending or plan.lines),
        "fineness": view.found.fineness,
        "canRegroup": view.can_regroup,
        "hasWork": draft.has_work,
        "spare": view.spare,
        "isScored": not np.isnan(view.found.scores).any(),
        "plan": [(line.key, line.text) for line in plan.lines],
        "problems": [*plan.problems, *[(None, view.table_problem)] * bool(view.table_problem)],
        "steps": [step.what for step in draft.steps],
        "redo": draft.undone[-1].what if draft.undone else None,
        "history": [{"what": c.what, "time": c.time} for c in view.learner.history],
        "undoLoses": _lost_by_undo(view),
        "changeToRedo": view.redo,
    }


def _lost_by_undo(view: View) -> str | None:
    """Says what undoing the learner's last change would lose, unless its steps return."""
    now = snapshot_of(view.learner)
    if not now.history or any(r.change == now.history[-1].change.id for r in view.draft.rounds):
        return None
    if now.history[-1].change.id in view.draft.replaced:
        return (
            "A later discovery has replaced that review, so it cannot come back: its images, names "
            "and corrections leave the learner."
        )
    if {*now.remembered} - {*now.history[-1].remembered} == {view.found.token}:
        return None
    return "This review did not make that change. Whatever it taught leaves the learner."


def rows_at(view: View, key: str) -> dict[str, Any]:
    """Returns a place's rows. `moved` is the range of those that were moved there."""
    rows, copies, n_moved = view.board.rows(key), view.found.copies, len(view.board.newcomers(key))
    first = len(rows) - n_moved if view.board.places[key].kind in GROUPS else 0
    return {
        "rows": [*map(str, rows)],
        "copies": {str(row): str(copies[row]) for row in copies.keys() & rows},
        "moved": [first, first + n_moved],
    }


def about(view: View, row: int) -> dict[str, Any]:
    homes, number = view.board.homes, view.thumbnails.numbers.get(row)
    p_values, file = view.found.p_values, homes.files.get(row)
    return {
        "caption": view.thumbnails.caption(row),
        "file": file and file.encode(errors="replace").decode(),
        "problem": view.thumbnails.of(row, SMALL).problem,
        "isInBatch": number is not None,
        "pValue": None if number is None or p_values is None else _finite(p_values[number]),
        "movedFrom": homes.places[homes.of[row]].title if row in view.board.moved else None,
    }


def shares(view: View, taken: Mapping[str, Mapping[int, float]]) -> dict[str, Any]:
    """The largest first."""
    return {
        key: [
            {"title": view.board.places[f"known-{label}"].title, "share": float(share)}
            for label, share in sorted(parts.items(), key=lambda pair: -pair[1])
            if share > 0
        ]
        for key, parts in taken.items()
    }


def _finite(value: Any) -> float | None:
    return float(value) if value == value else None
