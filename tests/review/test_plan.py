"""After random steps and an Apply, the learner holds row for row what the dialog listed."""

import random
import re
import shutil

import pytest
from reviewing import held

import ucl_fast as uf
from ucl_fast.learner.state.ledger import JUNK, POOL, REJECTED
from ucl_fast.review import responses
from ucl_fast.review.draft_view import DraftView
from ucl_fast.review.session import ReviewSession

STATUSES = {POOL: "pool", JUNK: "junk", REJECTED: "rejected"}
NAMES = ["1", "2", "-2", "5", "junk", "id:3", "owl", "fox"]


def take_a_step(draw, session):
    view = session.state.view
    bucket = draw.choice([key for key in view.buckets if view.count_rows(key)] + [*view.groups] * 3)
    rows = [*map(str, view.list_rows(bucket))]
    request = {
        "action": draw.choice(["move"] * 4 + ["verdict", "name", "group", "split", "put back"]),
        "bucket": bucket,
        "rows": draw.choice([None, draw.sample(rows, draw.randint(1, len(rows)))]),
        "to": draw.choice([*view.buckets, *view.groups, "removed", "removed"]),
        "verdict": draw.choice(["learn", "later", "later", "reject", "junk"]),
        "name": draw.choice([*NAMES, f"name {draw.random()}"]),
        "parts": 2,
    }
    try:
        if draw.random() < 0.1:
            session.undo_step(session.state.revision)
        else:
            session.take_step(session.state.revision, request)
    except ValueError:
        return


def kept_buckets(session):
    """Returns the rows and the verdict of each group that waits, and the rows that are removed."""
    view = session.state.view
    waiting = {key: bucket for key, bucket in view.groups.items() if bucket.verdict == "later"}
    return {key: (waiting.get(key), {*view.list_rows(key)}) for key in (*waiting, "removed")}


@pytest.mark.parametrize("seed", range(12))
def test_the_learner_holds_what_the_dialog_listed(week, tmp_path, seed):
    workspace, draw = uf.Workspace(shutil.copytree(week, tmp_path / "model")), random.Random(seed)
    session = ReviewSession(workspace)
    for _ in range(3):
        while len(session.state.draft.steps) < 8:
            take_a_step(draw, session)
        cached = session.state.view
        replayed = DraftView(cached.initial, session.state.draft.steps)
        assert cached.buckets == replayed.buckets
        assert all(cached.list_rows(key) == replayed.list_rows(key) for key in cached.buckets)
        for key, _ in session.state.plan.problems:
            request = {"action": "name", "bucket": key, "name": f"mended {draw.random()}"}
            session.take_step(session.state.revision, request)
        plan, shown, waiting = (
            session.state.plan,
            responses.describe_review(session.state, "")["plan"],
            kept_buckets(session),
        )
        names = session.state.learner.names | plan.names | STATUSES
        expected = dict.fromkeys(map(str, session.state.found.rows), "pool") | held(workspace)
        for (_, text), item in zip(shown, plan.items, strict=True):
            expected |= dict.fromkeys(map(str, item.rows), names.get(item.label, item.label))
            if not text.startswith(("Leave", "Drop")):
                assert re.search(rf"\b{len(item.rows)} image", text)
        for is_again in (False, True):
            if is_again:
                session.undo_change(session.state.revision)
            session.apply(session.state.revision)
            assert held(workspace) == expected
            assert kept_buckets(ReviewSession(workspace))["removed"][1] >= waiting["removed"][1]
            assert kept_buckets(session) | {"removed": None} == waiting | {"removed": None}
            assert len(session.state.view.groups) == len(waiting) - 1
        with pytest.raises(ValueError, match="nothing to apply"):
            session.apply(session.state.revision)
    workspace.accept()
    assert held(workspace) == expected
