"""Learners and discoveries of every format open with the same answers."""

import json
import shutil

import numpy as np
import pytest
from helpers import FIXTURES, blobs, same_state, small_backbone, snapshot
from PIL import Image

import ucl_fast as uf
from ucl_fast.learner.persistence.discovery_storage import erase_from_discovery


def n_pooled(workspace):
    return (workspace.load().records().status == "pool").sum()


def test_a_learner_of_format_1_opens_whole():
    learner = uf.Learner.load(FIXTURES / "learner-1")
    assert learner.classes == [0, 0, 2, 4] and learner.names == {0: "cat", 4: "=é"}
    assert learner.task_sizes == [3, 1] and len(learner.memory) == 32
    with np.load(FIXTURES / "learner-1.npz") as expected:
        decided = learner.decide(expected["x"], accept=0.9)
        np.testing.assert_allclose(decided.scores, expected["scores"], rtol=1e-4)
        assert decided.labels.tolist() == expected["labels"].tolist()
        assert decided.is_novel.tolist() == expected["is_novel"].tolist()
        assert learner.learn(expected["x"][-9:], n_classes=1).classes == [5]


def test_a_learner_of_format_2_opens_whole():
    learner = uf.Learner.load(FIXTURES / "learner-2", backbone=small_backbone())
    assert learner.config["value_range"] == [0, 4095] and learner.names == {0: "a", 1: "b"}
    with np.load(FIXTURES / "learner-2.npz") as expected:
        scores = learner.novelty([*map(Image.fromarray, expected["x"])])
        np.testing.assert_allclose(scores, expected["scores"], rtol=1e-3)


def test_a_format_1_learner_keeps_its_own_resizing_and_is_saved_in_format_4(tmp_path):
    folder = shutil.copytree(FIXTURES / "run-1", tmp_path / "run")
    before = uf.Learner.load(folder, backbone=small_backbone())
    before.save(folder)
    after = uf.Learner.load(folder, backbone=small_backbone())
    assert json.loads((folder / "learner.json").read_text())["format"] == 4
    assert same_state(snapshot(before), snapshot(after)) and before.config == after.config
    assert after._state.framing.transform is None and after._state.framing.value_range is None


def test_a_learner_of_format_1_takes_corrections_and_goes_back_to_what_it_was(tmp_path):
    folder = shutil.copytree(FIXTURES / "learner-1", tmp_path / "learner")
    learner, x = uf.Learner.load(folder), np.load(FIXTURES / "learner-1.npz")["x"]
    before = learner.novelty(x)
    learner.learn(x[:4], ["cat"] * 4)
    learner.drop(2)
    learner.save(folder)
    learner = uf.Learner.load(folder)
    assert learner.classes == [0, 0, 4] and not list(folder.glob("*.safetensors"))
    assert [learner.undo().what[:5] for _ in range(2)] == ["drop ", "learn"]
    np.testing.assert_array_equal(learner.novelty(x), before)


def test_a_discovery_of_format_1_is_accepted():
    learner = uf.Learner.load(FIXTURES / "discovery-1")
    found = uf.Workspace(FIXTURES / "discovery-1").last_discovery()
    assert learner.accept(found, classes=[4]).classes == [4] and learner.accept(found).classes == [
        3
    ]
    assert learner.predict(blobs([7, 8], 3, 1)[0]).tolist() == [3] * 3 + [4] * 3


def test_a_script_that_saved_in_format_1_can_be_run_again(tmp_path):
    folder = shutil.copytree(FIXTURES / "discovery-1", tmp_path / "learner")
    learner = uf.Learner(backbone=None, memory=60)
    learner.learn(*blobs(range(3), 40))
    with pytest.raises(FileExistsError, match=r"another detector \('relative_logit' there"):
        learner.save(folder)  # The default has changed since.
    learner = uf.Learner(backbone=None, memory=60, detector="relative_logit")
    learner.learn(*blobs(range(3), 40, 1))
    with pytest.raises(FileExistsError, match="other classes or weights"):
        learner.save(folder)
    learner.undo()
    learner.learn(*blobs(range(3), 40))
    learner.save(folder)


def test_a_learner_of_format_3_opens_whole():
    learner, x = uf.Learner.load(FIXTURES / "learner-3"), blobs([0, 1, 2, 7], 3, 1)[0]
    assert learner.names == {3: "new"} and learner.predict(x)[::3].tolist() == [0, 1, 2, 3]
    statuses = learner.records().status.value_counts()
    assert (statuses["junk"], statuses["pool"]) == (5, 6)
    assert [learner.undo().what for _ in range(2)] == ["mark 5 rows as junk", "name class 3: new"]


def test_a_folder_of_the_last_release_goes_on(tmp_path):
    """It has a learner of format 3, and a discovery of format 2 that waits."""
    workspace = uf.Workspace(shutil.copytree(FIXTURES / "discovery-2", tmp_path / "model"))
    assert n_pooled(workspace) == 6 and workspace.last_discovery().new_classes == []
    workspace.discover(blobs([7], 6, 3)[0])
    assert n_pooled(workspace) == 12 and workspace.accept().learned.classes == [3]
    values = json.loads((workspace.folder / "learner.json").read_text())
    learner = workspace.load()
    undone = [learner.undo().what.split()[0] for _ in range(4)]
    assert undone == ["accept", "remember", "accept", "learn"] and values["format"] == 4


def test_a_script_that_saved_in_format_3_can_be_run_again(tmp_path):
    folder = shutil.copytree(FIXTURES / "discovery-2", tmp_path / "model")
    learner = uf.Learner(backbone=None, memory=60)
    learner.learn(*blobs(range(3), 70))
    with pytest.raises(FileExistsError, match="other classes or weights"):
        learner.save(folder)
    learner.observe(blobs([7], 6, 1)[0])
    learner.save(folder)


def test_a_row_is_erased_from_a_discovery_of_format_1_and_the_rest_is_accepted(tmp_path):
    workspace = uf.Workspace(shutil.copytree(FIXTURES / "discovery-1", tmp_path / "model"))
    before = workspace.last_discovery()
    erased = before.groups[3].rows[0]
    erase_from_discovery(workspace.folder, np.array([erased]))
    found, learner = workspace.last_discovery(), workspace.load()
    assert found.token == before.token and learner.accept(found).classes == [3, 4]
    rows = {*learner.records().query("label > 2").row}
    assert rows == {*before.groups[3].rows, *before.groups[4].rows} - {erased}


def test_a_learner_of_format_4_and_its_discovery_of_format_3_open_whole(tmp_path):
    workspace = uf.Workspace(shutil.copytree(FIXTURES / "learner-4", tmp_path / "model"))
    learner, x = workspace.load(), blobs([0, 1, 2, 7], 3, 1)[0]
    assert learner.names == {0: "first"} and learner.predict(x[:9])[::3].tolist() == [0, 1, 2]
    np.testing.assert_allclose(learner.novelty(x), np.load(FIXTURES / "learner-4.npy"), rtol=1e-4)
    assert learner.accept(workspace.last_discovery()).classes == [3]
    assert learner.predict(x[9:]).tolist() == [3] * 3
    undone = [learner.undo().what.split()[0] for _ in range(4)]
    assert undone == ["accept", "remove", "name", "learn"]
