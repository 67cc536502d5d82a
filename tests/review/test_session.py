"""A review keeps its draft and its learner in step with the folder, as its server shows."""

import csv
import io

import pytest
from helpers import blobs
from reviewing import Tab, held

import ucl_fast as uf
from ucl_fast.cli import main
from ucl_fast.workspace import draft


def test_every_row_of_the_batch_is_in_one_bucket(tab, workspace):
    shown = [
        row for key, p in tab.buckets().items() if p["kind"] != "known" for row in tab.rows(key)
    ]
    assert sorted(shown) == sorted(map(str, workspace.last_discovery().rows))
    assert [p["count"] for p in tab.buckets("proposal").values()] == [43, 30]
    assert tab.rows("watch-1") == [*map(str, workspace.last_discovery().watch[0].rows)]
    assert tab.buckets()["watch-1"]["reason"] and tab.buckets()["known-0"]["count"] == 60
    copies = tab.get("api/buckets/proposal-5").json["copies"]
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
    assert [now[row] for row in first[-4:-2]] == [tab.buckets()["known-1"]["title"], "junk"]
    assert {now[row] for row in first[:-4]} == {"tiger"}
    assert {now[row] for row in first[-2:]} <= {"pool", "rejected"}
    assert [now[row] for row in second] == ["=1+1"] * 10 + [6] * 20
    assert {now[row] for row in watched} == {"rare"}
    assert now[wrong] == tab.buckets()["known-2"]["title"] != before[wrong]
    assert len(tab.overview["history"]) == n_changes + 1 and not tab.buckets("proposal", "made")
    assert not draft.has_edits(workspace.folder) and not tab.overview["canApply"]

    tab.do("undo_change")
    assert held(workspace) == before and len(tab.overview["steps"]) == 7
    tab.do("apply")
    assert held(workspace) == now


def test_a_proposal_can_wait_and_be_learned_later(tab, workspace):
    rows = tab.rows("proposal-6")
    tab.step("verdict", "proposal-6", verdict="later")
    tab.do("apply")
    assert {held(workspace)[row] for row in rows} == {"pool"}
    assert [*tab.buckets("proposal")] == ["proposal-6"]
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
    tab.step("verdict", *tab.buckets("made"), verdict="later")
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


def test_the_preview_shows_what_a_group_would_take(tab):
    assert tab.get("api/overlaps").json == {"proposal-5": [], "proposal-6": []}
    tab.step("group", "known-1", rows=tab.rows("known-1")[:30], name="half")
    [taken] = tab.get("api/overlaps").json[next(iter(tab.buckets("made")))]
    assert taken["title"] == "ant" and 0.2 < taken["share"] < 0.8


def test_steps_and_their_undo_survive_a_restart(tab, workspace):
    tab.step("name", "proposal-5", name="one")
    tab.step("name", "proposal-6", name="two")
    tab.do("undo")
    again = Tab(workspace)
    assert again.overview == tab.overview and again.buckets()["proposal-6"]["name"] == ""
    again.do("redo")
    assert again.buckets()["proposal-6"]["name"] == "two"
    draft.discard(workspace.folder)
    assert again.look()["steps"] == [] and not draft.has_edits(workspace.folder)


def test_a_tab_that_is_behind_overwrites_nothing(tab, workspace):
    other = Tab(workspace)
    tab.step("name", "proposal-5", name="first")
    for verb in ("step", "undo", "apply", "undo_change"):
        assert other.send(verb, action="name", bucket="proposal-5", name="x").status_code == 409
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


def test_the_tables_edits_join_the_draft_and_are_applied_once(workspace):
    rows = edit_table(workspace, {4: "bee", 5: "lynx", 6: "lynx", 7: "lynx", 8: "lynx"})
    tab = Tab(workspace)
    assert [(p["name"], p["count"]) for p in tab.buckets("made").values()] == [("lynx", 4)]
    assert not draft.has_edits(workspace.folder)  # accept would do the same
    tab.step("move", *tab.buckets("made"), rows=[rows[8]], to="known-3")
    edit_table(workspace, {4: "5", 9: "lynx"})
    assert len(tab.look()["steps"]) == 3 and draft.has_edits(workspace.folder)
    tab.do("apply")
    expected = [5, "lynx", "lynx", "lynx", "cat", "lynx"]
    assert [held(workspace)[row] for row in rows[4:10]] == expected
    assert tab.look()["steps"] == [] == Tab(workspace).overview["steps"]
    workspace.accept()
    assert [held(workspace)[row] for row in rows[4:10]] == expected
    tab.look()
    tab.do("undo_change")
    tab.do("undo_change")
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
    tab.do("undo_change")
    assert tab.overview["notices"] == [] and tab.buckets()["known-1"]["added"] == 1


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
    tab.do("undo_change")
    tab.do("regroup", fineness=0)


def test_a_review_of_a_learner_with_no_class(tmp_path):
    workspace = uf.Workspace(tmp_path / "model")
    found = workspace.discover(blobs(range(3), 30)[0])[1]
    tab = Tab(workspace)
    assert [(p["label"], p["confidence"], p["near"]) for p in tab.buckets("proposal").values()] == [
        (label, round(found.confidence[label], 2), None) for label in found.new_classes
    ]
    assert tab.get(f"api/rows/{tab.rows('proposal-0')[0]}").json["pValue"] is None
    assert not any(tab.get("api/overlaps").json.values())
    first = tab.rows("proposal-0")
    tab.step("move", "proposal-1", to="proposal-0")
    tab.step("split", "proposal-0", parts=2)
    [made] = tab.buckets("made")
    assert {*first} in ({*tab.rows(made)}, {*tab.rows("proposal-0")})
    tab.step("name", made, name="mine")
    tab.do("apply")
    assert len(tab.buckets("known")) == 3
    tab.do("undo_change")
    assert not tab.buckets("known") and len(tab.overview["steps"]) == 3
    tab.do("apply")
    assert [*held(workspace).values()].count("mine") == 30


def test_more_steps_can_be_undone_than_views_are_cached(tab):
    rows = tab.rows("proposal-6")
    for row in rows[:20]:
        tab.step("move", "proposal-6", rows=[row], to="removed")
    for n_removed in reversed(range(20)):
        tab.do("undo")
        assert tab.rows("proposal-6") == rows[n_removed:]


def test_an_undo_that_cannot_be_saved_can_be_tried_again(tab, monkeypatch):
    def failing(*_):
        raise OSError("the disk is full")

    tab.step("name", "proposal-5", name="one")
    tab.step("name", "proposal-5", name="two")
    with monkeypatch.context() as patch:
        patch.setattr(draft.Draft, "save", failing)
        assert tab.send("undo").status_code == 503
    tab.do("undo")
    assert tab.buckets()["proposal-5"]["name"] == "one"
