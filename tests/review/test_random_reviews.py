"""Random drafts: after Apply, the learner holds row for row what the dialog listed."""

import random
import re
import shutil

import pytest
from reviewing import held, make_week

import ucl_fast as uf
from ucl_fast.learner.state.ledger import JUNK, POOL, REJECTED
from ucl_fast.review import answers
from ucl_fast.review.session import Desk

STATUSES = {POOL: "pool", JUNK: "junk", REJECTED: "rejected"}
NAMES = ["1", "2", "-2", "5", "junk", "id:3", "owl", "fox"]


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    return make_week(tmp_path_factory.mktemp("week") / "model").folder


def take_a_step(draw, desk):
    board = desk.view.board
    place = draw.choice([key for key in board.places if board.count(key)] + [*board.groups()] * 3)
    rows = [*map(str, board.rows(place))]
    asked = {
        "action": draw.choice(["move"] * 4 + ["verdict", "name", "group", "split", "put back"]),
        "place": place,
        "rows": draw.choice([None, draw.sample(rows, draw.randint(1, len(rows)))]),
        "to": draw.choice([*board.places, *board.groups(), "removed", "removed"]),
        "verdict": draw.choice(["learn", "later", "later", "reject", "junk"]),
        "name": draw.choice([*NAMES, f"name {draw.random()}"]),
        "parts": 2,
    }
    try:
        desk.undo(desk.view.revision) if draw.random() < 0.1 else desk.step(
            desk.view.revision, asked
        )
    except ValueError:
        return


def places(desk):
    """The rows and the verdict of each group that waits, and the rows that are removed."""
    board = desk.view.board
    waiting = {key: place for key, place in board.groups().items() if place.verdict == "later"}
    return {key: (waiting.get(key), {*board.rows(key)}) for key in (*waiting, "removed")}


@pytest.mark.parametrize("seed", range(12))
def test_the_learner_holds_what_the_dialog_listed(week, tmp_path, seed):
    workspace, draw = uf.Workspace(shutil.copytree(week, tmp_path / "model")), random.Random(seed)
    desk = Desk(workspace)
    for _ in range(3):
        while len(desk.view.draft.steps) < 8:
            take_a_step(draw, desk)
        for key, _ in desk.view.plan.problems:
            asked = {"action": "name", "place": key, "name": f"mended {draw.random()}"}
            desk.step(desk.view.revision, asked)
        plan, shown, waiting = desk.view.plan, answers.overview(desk.view, "")["plan"], places(desk)
        names = desk.view.learner.names | plan.names | STATUSES
        expected = dict.fromkeys(map(str, desk.view.found.rows), "pool") | held(workspace)
        for (_, text), line in zip(shown, plan.lines, strict=True):
            expected |= dict.fromkeys(map(str, line.rows), names.get(line.label, line.label))
            if not text.startswith(("Leave", "Drop")):
                assert re.search(rf"\b{len(line.rows)} image", text)
        for is_again in (False, True):
            if is_again:
                desk.take_back(desk.view.revision)
            desk.apply(desk.view.revision)
            assert held(workspace) == expected
            assert places(Desk(workspace))["removed"][1] >= waiting["removed"][1]
            assert places(desk) | {"removed": None} == waiting | {"removed": None}
            assert len(desk.view.board.groups()) == len(waiting) - 1
        with pytest.raises(ValueError, match="nothing to apply"):
            desk.apply(desk.view.revision)
    workspace.accept()
    assert held(workspace) == expected
