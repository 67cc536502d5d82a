"""The review page's server and draft, through its HTTP interface."""

import csv
import io
import shutil
import socket
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import FIXTURES, blobs, task
from PIL import Image
from reviewing import held, make_week

import ucl_fast as uf
from ucl_fast.cli import main
from ucl_fast.data.images.resize import Framing
from ucl_fast.learner.access import snapshot_of
from ucl_fast.review.server import make_app
from ucl_fast.review.session import Desk
from ucl_fast.review.thumbnails import Thumbnails
from ucl_fast.workspace import draft

OWN = {"Origin": "http://localhost"}


class Tab:
    """One tab on a server of its own."""

    def __init__(self, workspace):
        self.client = make_app(Desk(workspace), "secret").test_client()
        self.look()

    def get(self, path):
        return self.client.get(f"/secret/{path}")

    def look(self):
        self.overview = self.get("api/overview").json
        return self.overview

    def places(self, *kinds):
        return {p["key"]: p for p in self.overview["places"] if not kinds or p["kind"] in kinds}

    def rows(self, key):
        return self.get(f"api/places/{key}").json["rows"]

    def send(self, verb, **body):
        body = {"revision": self.overview["revision"], **body}
        response = self.client.post(f"/secret/api/{verb}", json=body, headers=OWN)
        self.overview = response.json.get("overview", self.overview)
        return response

    def do(self, verb, **body):
        response = self.send(verb, **body)
        assert response.status_code == 200, response.json

    def step(self, action, place, **body):
        self.do("step", action=action, place=place, **body)


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    return make_week(tmp_path_factory.mktemp("week") / "model").folder


@pytest.fixture
def workspace(week, tmp_path):
    return uf.Workspace(shutil.copytree(week, tmp_path / "model"))


@pytest.fixture
def tab(workspace):
    return Tab(workspace)


def test_every_row_of_the_batch_is_in_one_place(tab, workspace):
    shown = [
        row for key, p in tab.places().items() if p["kind"] != "known" for row in tab.rows(key)
    ]
    assert sorted(shown) == sorted(map(str, workspace.last_discovery().rows))
    assert [p["count"] for p in tab.places("proposal").values()] == [43, 30]
    assert tab.rows("watch-1") == [*map(str, workspace.last_discovery().watch[0].rows)]
    assert tab.places()["watch-1"]["reason"] and tab.places()["known-0"]["count"] == 60
    copies = tab.get("api/places/proposal-5").json["copies"]
    assert len(copies) == 3 and len({*copies.values()}) == 1


def test_a_whole_review_is_one_change(tab, workspace):
    first, second, watched = map(tab.rows, ["proposal-5", "proposal-6", "watch-1"])
    wrong, before = tab.rows("known-1")[-1], held(workspace)
    tab.step("name", "proposal-5", name=" tiger ")
    tab.step("move", "proposal-5", rows=first[-2:], to="removed")
    tab.step("move", "proposal-5", rows=first[-3:-2], to="junk")
    tab.step("move", "proposal-5", rows=first[-4:-3], to="known-1")
    tab.step("group", "proposal-6", rows=second[:10], name="=1+1")
    tab.step("name", "watch-1", name="rare")
    tab.step("move", "known-1", rows=[wrong], to="known-2")
    assert held(workspace) == before and draft.has_edits(workspace.folder)
    n_changes = len(tab.overview["history"])
    tab.do("apply")

    now = held(workspace)
    assert [now[row] for row in first[-4:-2]] == [tab.places()["known-1"]["title"], "junk"]
    assert {now[row] for row in first[:-4]} == {"tiger"}
    assert {now[row] for row in first[-2:]} <= {"pool", "rejected"}
    assert [now[row] for row in second] == ["=1+1"] * 10 + [6] * 20
    assert {now[row] for row in watched} == {"rare"}
    assert now[wrong] == tab.places()["known-2"]["title"] != before[wrong]
    assert len(tab.overview["history"]) == n_changes + 1 and not tab.places("proposal", "made")
    assert not draft.has_edits(workspace.folder) and not tab.overview["canApply"]

    tab.do("take_back")
    assert held(workspace) == before and len(tab.overview["steps"]) == 7
    tab.do("apply")
    assert held(workspace) == now


def test_a_proposal_can_wait_and_be_learned_later(tab, workspace):
    rows = tab.rows("proposal-6")
    tab.step("verdict", "proposal-6", verdict="later")
    tab.do("apply")
    assert {held(workspace)[row] for row in rows} == {"pool"}
    assert [*tab.places("proposal")] == ["proposal-6"]
    tab.step("name", "proposal-6", name="second")
    tab.do("apply")
    assert {held(workspace)[row] for row in rows} == {"second"}


def test_a_script_that_accepts_after_an_apply_leaves_the_removed_rows(tab, workspace):
    tab.step("move", "proposal-6", rows=tab.rows("proposal-6")[-2:], to="removed")
    tab.do("apply")
    (learner := workspace.load()).accept(workspace.last_discovery())
    assert (learner.records().label == 6).sum() == 28


def test_the_larger_part_of_a_split_can_wait_without_being_rejected(tab, workspace):
    rows = tab.rows("proposal-6")
    tab.step("name", "proposal-6", name="few")
    tab.step("group", "proposal-6", rows=rows[10:])
    assert "Group 1 needs a name" in tab.send("apply").json["error"]
    tab.step("verdict", *tab.places("made"), verdict="later")
    tab.do("apply")
    now = held(workspace)
    assert [now[row] for row in rows] == ["few"] * 10 + ["pool"] * 20


@pytest.mark.parametrize(("verdict", "status"), [("reject", "rejected"), ("junk", "junk")])
def test_what_is_turned_down_is_not_proposed_again(tab, workspace, verdict, status):
    rows = tab.rows("proposal-6")
    tab.step("verdict", "proposal-6", verdict=verdict)
    tab.do("apply")
    now = held(workspace)
    assert {now[row] for row in rows} == {status}
    assert workspace.discover(blobs(range(5), 5, 2)[0])[1].new_classes == []


def test_merge_and_split_find_the_two_classes_again(tab):
    first, second = tab.rows("proposal-5"), tab.rows("proposal-6")
    tab.step("move", "proposal-6", to="proposal-5")
    assert tab.rows("proposal-5") == first + second and "proposal-6" not in tab.places()
    tab.step("split", "proposal-5", parts=2)
    assert tab.rows("proposal-5") == first and {*tab.rows(*tab.places("made"))} == {*second}
    tab.step("put back", *tab.places("made"))
    assert tab.rows("proposal-6") == second and not tab.places("made")


def test_a_merge_into_a_known_class_makes_no_class(tab, workspace):
    tab.step("move", "proposal-5", to="known-1")
    tab.do("apply")
    assert Counter(held(workspace).values())["ant"] == 103 and 5 not in workspace.load().classes


def test_the_preview_shows_what_a_group_would_take(tab):
    assert tab.get("api/taken").json == {"proposal-5": [], "proposal-6": []}
    tab.step("group", "known-1", rows=tab.rows("known-1")[:30], name="half")
    [taken] = tab.get("api/taken").json[next(iter(tab.places("made")))]
    assert taken["title"] == "ant" and 0.2 < taken["share"] < 0.8


def test_steps_and_their_undo_survive_a_restart(tab, workspace):
    tab.step("name", "proposal-5", name="one")
    tab.step("name", "proposal-6", name="two")
    tab.do("undo")
    again = Tab(workspace)
    assert again.overview == tab.overview and again.places()["proposal-6"]["name"] == ""
    again.do("redo")
    assert again.places()["proposal-6"]["name"] == "two"
    draft.discard(workspace.folder)
    assert again.look()["steps"] == [] and not draft.has_edits(workspace.folder)


def test_a_tab_that_is_behind_overwrites_nothing(tab, workspace):
    other = Tab(workspace)
    tab.step("name", "proposal-5", name="first")
    for verb in ("step", "undo", "apply", "take_back"):
        assert other.send(verb, action="name", place="proposal-5", name="x").status_code == 409
    assert other.look()["steps"] == ["Name Proposal 5 first"]


@pytest.mark.parametrize("is_learner_saved", [False, True])
def test_a_kill_while_applying_neither_loses_nor_repeats_the_draft(
    tab, workspace, monkeypatch, is_learner_saved
):
    tab.step("name", "proposal-5", name="tiger")
    save = uf.Learner.save

    def dying(learner, folder):
        if is_learner_saved:
            save(learner, folder)
        raise OSError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(uf.Learner, "save", dying)
        assert tab.send("apply").json == {"error": "the disk is full"}
    assert draft.has_edits(workspace.folder) != is_learner_saved
    assert len(Tab(workspace).overview["steps"]) == len(tab.look()["steps"]) == 1 - is_learner_saved
    assert ("tiger" in workspace.load().names.values()) == is_learner_saved


def edit_table(workspace, classes):
    path = workspace.folder / "discovery.csv"
    lines = [*csv.reader(io.StringIO(path.read_text(encoding="utf-8-sig")))]
    for number, label in classes.items():
        lines[1 + number][lines[0].index("class")] = label
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(lines)
    return [*map(str, workspace.last_discovery().rows)]


def test_a_draft_and_notes_of_format_1_go_on(tmp_path):
    """One Apply took an edit of the table and two steps, and a third step waits."""
    folder = shutil.copytree(FIXTURES / "review-1", tmp_path / "model")
    tab = Tab(workspace := uf.Workspace(folder))
    assert tab.overview["steps"] == ["Name Proposal 4 fox"]
    tab.do("apply")
    sizes = Counter(held(workspace).values())
    assert (sizes["owl"], sizes["fox"], sizes[1]) == (19, 18, 71)
    tab.do("take_back")
    tab.do("take_back")
    assert len(tab.overview["steps"]) == 4 and workspace.load().classes == [0, 1, 2]


def test_the_tables_edits_join_the_draft_and_are_applied_once(workspace):
    rows = edit_table(workspace, {4: "bee", 5: "lynx", 6: "lynx", 7: "lynx", 8: "lynx"})
    tab = Tab(workspace)
    assert [(p["name"], p["count"]) for p in tab.places("made").values()] == [("lynx", 4)]
    assert not draft.has_edits(workspace.folder)  # accept would do the same
    tab.step("move", *tab.places("made"), rows=[rows[8]], to="known-3")
    edit_table(workspace, {4: "5", 9: "lynx"})
    assert len(tab.look()["steps"]) == 3 and draft.has_edits(workspace.folder)
    tab.do("apply")
    expected = [5, "lynx", "lynx", "lynx", "cat", "lynx"]
    assert [held(workspace)[row] for row in rows[4:10]] == expected
    assert tab.look()["steps"] == [] == Tab(workspace).overview["steps"]
    workspace.accept()
    assert [held(workspace)[row] for row in rows[4:10]] == expected
    tab.look()
    tab.do("take_back")
    tab.do("take_back")
    assert len(tab.overview["steps"]) == 3


def test_an_edit_of_the_table_can_be_undone(workspace):
    rows = edit_table(workspace, {4: "bee"})
    tab = Tab(workspace)
    tab.do("undo")
    assert draft.has_edits(workspace.folder)
    tab.do("apply")
    assert held(workspace)[rows[4]] == 5 and tab.look()["steps"] == []


def test_a_stale_discovery_is_read_only_until_that_change_is_undone(tab, workspace):
    tab.step("move", "proposal-5", rows=tab.rows("proposal-5")[:1], to="known-1")
    with workspace.editing() as learner:
        learner.drop(1)
    assert len(tab.look()["notices"]) == 2 and "Move 1 image to ant" in tab.overview["notices"][0]
    assert "discover again" in tab.send("apply").json["error"]
    tab.do("take_back")
    assert tab.overview["notices"] == [] and tab.places()["known-1"]["added"] == 1


@pytest.mark.parametrize(
    ("asked", "reason"),
    [
        ({"action": "name", "name": "cat"}, "cat is a known class"),
        ({"action": "name", "name": "taken"}, "another group is called taken"),
        ({"action": "name", "name": "a" * 201}, "201 characters"),
        ({"action": "name", "name": "a\x00"}, "control character"),
        ({"action": "name", "name": 3}, "expected text"),
        ({"action": "name", "name": "x", "place": "known-0"}, "not a group"),
        ({"action": "verdict", "verdict": "maybe"}, "expected one of"),
        ({"action": "verdict", "verdict": "reject", "place": "watch-1"}, "only a proposal"),
        ({"action": "move", "to": "nowhere"}, "no group or class 'nowhere'"),
        ({"action": "move", "to": "outliers"}, "cannot be moved"),
        ({"action": "move", "to": "junk", "rows": ["12"]}, "not in Proposal 5"),
        ({"action": "move", "to": "junk", "rows": [12]}, "ids as text"),
        ({"action": "move", "to": "junk", "rows": []}, "no image"),
        ({"action": "split", "parts": 1}, "cannot be split in 1"),
        ({"action": "put back"}, "none of these"),
        ({"action": "paint"}, "no action 'paint'"),
    ],
)
def test_a_bad_step_is_refused(tab, asked, reason):
    tab.step("name", "proposal-6", name="taken")
    response = tab.send("step", **{"place": "proposal-5", **asked})
    assert response.status_code == 400 and reason in response.json["error"]
    assert len(tab.look()["steps"]) == 1


def test_the_token_the_host_and_the_origin_are_checked(tab):
    row, client = tab.rows("proposal-5")[0], tab.client
    for path in ("", "static/main.js", "api/overview", f"images/{row}"):
        response = tab.get(path)
        assert response.status_code == 200
        assert "default-src 'none'" in response.headers["Content-Security-Policy"]
        refused = [
            client.get(f"/{path}"),
            client.get(f"/secrét/{path}"),
            client.get(f"/secret/{path}", headers={"Host": "localhost.example"}),
            client.get(f"/secret/{path}", headers={"Origin": "http://localhost:1"}),
        ]
        assert [response.status_code for response in refused] == [403] * 4
    body = {"revision": tab.overview["revision"]}
    for headers in ({}, {"Origin": "null"}, {"Origin": "http://site.example"}):
        assert client.post("/secret/api/apply", json=body, headers=headers).status_code == 403
    assert client.post("/secret/api/apply", data=body, headers=OWN).status_code == 415
    assert tab.look()["isPending"]


def test_only_known_rows_and_the_pages_own_files_are_served(tab):
    for path in ("images/1", "images/learner.json", "api/rows/1", "static/..%2Fserver.py"):
        assert tab.get(path).status_code == 404
    tile = tab.get(f"images/{tab.rows('outliers')[0]}")
    assert tile.mimetype == "image/svg+xml" and b">row " in tile.data


def test_images_come_from_files_or_else_from_stored_pixels(shapes, tmp_path):
    workspace, batch = uf.Workspace(tmp_path / "model"), tmp_path / "batch"
    settings = {"backbone": "resnet32", "method": "refine", "epochs": 1, "memory": 8}
    known = task(shapes, [0, 1])
    workspace.learn(*known, **settings, holdout=0.25, image_size=8)
    batch.mkdir()
    for number, image in enumerate(task(shapes, [4])[0]):
        Image.fromarray(image).resize((640, 320)).save(batch / f"<b>{number}.png")
    with pytest.warns(UserWarning, match="held out"):
        found = workspace.discover(batch)[1]
    tab, (first, second, third) = Tab(workspace), found.rows[:3].tolist()

    def picture(path):
        return Image.open(io.BytesIO(tab.get(f"images/{path}").data))

    assert picture(first).size == (256, 128) and picture(f"{first}?large").size == (640, 320)
    exemplar = np.asarray(picture(tab.rows("known-0")[0]))
    assert (known[0] == exemplar).all((1, 2, 3)).any()
    assert b"no image" in b"".join(tab.get(f"images/{row}").data for row in tab.rows("known-0"))
    assert "exemplars only" in tab.send("step", action="move", place="known-0", to="junk").text
    Path(found.paths[second]).unlink()
    Path(found.paths[third]).write_text("no picture")
    for row, problem in ((second, "missing"), (third, "unreadable")):
        assert problem in tab.get(f"api/rows/{row}").json["problem"] and picture(row).size == (8, 8)


def test_a_missing_file_without_stored_pixels_is_a_placeholder(workspace):
    view = Desk(workspace).view
    state = replace(
        snapshot_of(view.learner).state, framing=Framing(3, 8, 8)
    )  # a frozen backbone's
    tile = Thumbnails(state, view.found, {1: str(workspace.folder / "<b>.png")}).of(1, 256)
    assert b">missing<" in tile.content and b">&lt;b&gt;.png<" in tile.content


def test_the_command_says_what_it_lacks(workspace, tmp_path, monkeypatch, capsys):
    def error(*arguments):
        assert main(["review", *map(str, arguments)]) == 1
        return capsys.readouterr().err

    assert "no saved learner" in error(tmp_path)
    uf.Workspace(tmp_path / "new").learn(*blobs(range(2), 30))
    assert "run discover first" in error(tmp_path / "new")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"cannot listen on port {port}" in error(workspace.folder, "--port", port)
    (workspace.folder / draft.FILE).write_text("{")
    assert "delete it to begin" in error(workspace.folder)
    monkeypatch.delitem(sys.modules, "ucl_fast.review.server")
    monkeypatch.setitem(sys.modules, "flask", None)
    assert "ucl-fast[review]" in error(workspace.folder)


def test_the_dial_discards_only_work_that_the_page_has_shown(tab, workspace):
    other = Tab(workspace)
    tab.step("name", "proposal-5", name="tiger")
    assert other.send("regroup", fineness=1, discard=True).status_code == 409
    assert "the review page has work" in tab.send("regroup", fineness=1).json["error"]
    assert main(["regroup", str(workspace.folder), "--fineness", "1"]) == 1
    for wrong in ("1", None, True, 3):
        assert tab.send("regroup", fineness=wrong, discard=True).status_code == 400
    assert tab.look()["steps"] == ["Name Proposal 5 tiger"] and tab.overview["fineness"] == 0
    tab.do("regroup", fineness=1, discard=True)
    assert tab.overview["steps"] == [] and workspace.last_discovery().fineness == 1
    tab.do("apply")
    assert not tab.overview["canRegroup"] and tab.send("regroup", fineness=0).status_code == 400
    tab.do("take_back")
    tab.do("regroup", fineness=0)


def test_a_review_of_a_learner_with_no_class(tmp_path):
    workspace = uf.Workspace(tmp_path / "model")
    found = workspace.discover(blobs(range(3), 30)[0])[1]
    tab = Tab(workspace)
    assert [(p["label"], p["confidence"], p["near"]) for p in tab.places("proposal").values()] == [
        (label, round(found.confidence[label], 2), None) for label in found.new_classes
    ]
    assert tab.get(f"api/rows/{tab.rows('proposal-0')[0]}").json["pValue"] is None
    assert not any(tab.get("api/taken").json.values())
    first = tab.rows("proposal-0")
    tab.step("move", "proposal-1", to="proposal-0")
    tab.step("split", "proposal-0", parts=2)
    [made] = tab.places("made")
    assert {*first} in ({*tab.rows(made)}, {*tab.rows("proposal-0")})
    tab.step("name", made, name="mine")
    tab.do("apply")
    assert len(tab.places("known")) == 3
    tab.do("take_back")
    assert not tab.places("known") and len(tab.overview["steps"]) == 3
    tab.do("apply")
    assert [*held(workspace).values()].count("mine") == 30
