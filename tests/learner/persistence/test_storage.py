import errno
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    FIXTURES,
    blob_learner,
    blobs,
    same_state,
    small_backbone,
    small_learner,
    snapshot,
    task,
)
from PIL import Image

import ucl_fast as uf
from ucl_fast.store.files import locked, sealed


@pytest.mark.parametrize("method", ["distill", "lucir", "refine", "prototypes"])
def test_saving_and_loading_between_tasks_changes_nothing(shapes, tmp_path, method):
    outcomes = []
    for stored in (False, True):
        learner = small_learner(method=method, epochs=2, holdout=0.2)
        learner.learn(*task(shapes, [0, 1]))
        learner.rename(1, "é")
        for classes in ([2, 3], [4, 5], None):
            if stored:
                learner.save(tmp_path)
                learner = uf.Learner.load(tmp_path, backbone=small_backbone())
            if classes:
                learner.learn(task(shapes, classes)[0], n_classes=2)
        decided = learner.decide(shapes["x_test"], accept=0.9)
        outcomes.append(
            (snapshot(learner), np.array(decided).tolist(), learner.names, learner.config)
        )
    assert same_state(outcomes[0][0], outcomes[1][0]) and outcomes[0][1:] == outcomes[1][1:]


def test_resnet32_with_the_wide_descriptor(shapes, tmp_path):
    learner = uf.Learner(method=uf.Refine(turned=0.75), epochs=1, memory=0)
    images = shapes["x_train"][:12, :, :6]  # oblong, so a quarter turn changes the shape
    learner.learn(images, np.arange(12) % 2)
    learner.learn(images[:, ::-1], n_classes=2)
    learner.save(tmp_path)
    loaded = uf.Learner.load(tmp_path)
    assert loaded.head.weight.shape == (4, 1280) and "turned=0.75" in loaded.config["method"]
    np.testing.assert_array_equal(loaded.novelty(images), learner.novelty(images))


def test_parts_of_ones_own_are_asked_for(shapes, tmp_path):
    learner = small_learner(epochs=1)
    learner.learn(*task(shapes, [0, 1]))
    learner.save(tmp_path)
    with pytest.raises(ValueError, match=r"backbone of your own, Sequential.*backbone=\.\.\."):
        uf.Learner.load(tmp_path)
    with pytest.raises(ValueError, match="do not fit the backbone"):
        uf.Learner.load(tmp_path, backbone=small_backbone()[:4])


def test_only_its_own_earlier_state_is_replaced(tmp_path):
    blob_learner().save(tmp_path)
    blob_learner().save(tmp_path)  # the same script, run again
    with pytest.raises(FileExistsError, match=r"another seed \(0 there, 1 here\)"):
        blob_learner(seed=1).save(tmp_path)
    first, second = uf.Learner.load(tmp_path), uf.Learner.load(tmp_path)
    first.rename(0, "a")
    first.save(tmp_path)
    second.rename(1, "b")
    with pytest.raises(FileExistsError, match="other classes or weights"):
        second.save(tmp_path)
    assert uf.Learner.load(tmp_path).names == {0: "a"}
    second.save(tmp_path, overwrite=True)
    assert uf.Learner.load(tmp_path).names == {1: "b"}


def test_a_second_writer_is_told_who_holds_the_folder(tmp_path):
    with locked(tmp_path), ThreadPoolExecutor() as pool:
        error = pool.submit(blob_learner().save, tmp_path).exception()
    assert f"in use by process {os.getpid()} on" in str(error)
    blob_learner().save(tmp_path)


@pytest.mark.parametrize("failing", range(10))  # two for each of four parts and the JSON
def test_a_full_disk_leaves_the_old_state_or_the_new(tmp_path, monkeypatch, failing):
    learner, calls = blob_learner(), iter(range(99))

    def fsync(descriptor):
        if next(calls) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")

    learner.save(tmp_path)
    learner.drop(4)
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        learner.save(tmp_path)
    assert len(uf.Learner.load(tmp_path).classes) == (4 if failing == 9 else 5)
    assert not list(tmp_path.rglob(".*.partial"))
    learner.save(tmp_path)
    assert len(uf.Learner.load(tmp_path).classes) == 4


def test_a_failure_in_accept_leaves_the_learner_as_it_was(monkeypatch):
    learner = blob_learner()
    found, before = learner.discover(blobs([7], 40)[0]), snapshot(learner)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("ucl_fast.learner.edits.accept.pooled", lambda *_: 1 / 0)
        learner.accept(found)
    assert same_state(snapshot(learner), before) and learner.accept(found).classes == [5]


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def test_a_folder_of_links_loads_and_is_saved_over_without_touching_their_targets(tmp_path):
    blob_learner().save(tmp_path / "links")
    for place, path in enumerate(p for p in [*(tmp_path / "links").rglob("*")] if p.is_file()):
        path.symlink_to(path.rename(tmp_path / f"blob{place}"))
    before = {path: path.read_bytes() for path in tmp_path.glob("blob*")}
    learner = uf.Learner.load(tmp_path / "links")
    learner.drop(0)
    learner.save(tmp_path / "links")
    assert uf.Learner.load(tmp_path / "links").classes == [1, 2, 3, 4]
    assert {path: path.read_bytes() for path in tmp_path.glob("blob*")} == before


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_where_there_is_no_flock_a_lock_file_serves(tmp_path, monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", flock)
    with locked(tmp_path), ThreadPoolExecutor() as pool:
        error = pool.submit(blob_learner().save, tmp_path).exception()
    assert f"in use by process {os.getpid()}" in str(error) and ".lock.soft if" in str(error)
    blob_learner().save(tmp_path)
    assert not (tmp_path / ".lock.soft").exists()


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        ("json", lambda p: p.write_bytes(p.read_bytes()[:99]), r"learner\.json is cut short"),
        ("json", lambda p: p.write_text("[]"), "was not written by ucl_fast"),
        ("json", lambda p: edit(p, lambda v: v | {"task_sizes": [4]}), r"json was altered"),
        ("json", lambda p: edit(p, lambda v: v | {"format": 5}), r"json has format 5.*upgrade"),
        ("json", lambda p: edit(p, lambda v: sealed(v | {"blocks": ["../x"]})), "names no part"),
        ("json", lambda p: edit(p, lambda v: sealed(v | {"catalogue": 1})), "json is damaged"),
        ("json", Path.unlink, "holds no saved learner"),
        ("safetensors", lambda p: p.write_bytes(p.read_bytes()[:-1]), "safetensors is cut short"),
        ("safetensors", lambda p: p.write_bytes(p.read_bytes()[:-1] + b"~"), "checksum is wrong"),
        ("safetensors", Path.unlink, "safetensors is missing"),
        ("safetensors", lambda p: (p.unlink(), p.symlink_to("gone")), "is a broken link"),
    ],
)
def test_a_damaged_file_is_refused_by_name(tmp_path, suffix, damage, message):
    blob_learner().save(tmp_path / "saved")
    values = json.loads((tmp_path / "saved/learner.json").read_text())
    parts = [f"parts/{name}" for name in (*values["parts"].values(), *values["blocks"])]
    for place, name in enumerate(["learner"] if suffix == "json" else parts):
        folder = shutil.copytree(tmp_path / "saved", tmp_path / str(place))
        damage(folder / f"{name}.{suffix}")
        with pytest.raises((ValueError, OSError), match=message):
            uf.Learner.load(folder)


def test_the_json_as_a_windows_editor_saves_it(tmp_path):
    blob_learner().save(tmp_path)
    path = tmp_path / "learner.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert uf.Learner.load(tmp_path).classes == [0, 1, 2, 3, 4]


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


def test_a_run_of_format_1_opens_whole(shapes, tmp_path):
    from ucl_fast.cli import main

    folder = shutil.copytree(FIXTURES / "run-1", tmp_path / "run")
    results = json.loads((folder / "results.json").read_text())
    again = uf.evaluate(folder, list(results["config"]["detectors"]))["average"]["ood"]
    for name, metrics in results["average"]["ood"].items():
        assert again[name] == pytest.approx(metrics)
    assert main(["report", str(folder)]) == 0
    learner = uf.Learner.load(folder, backbone=small_backbone())
    with torch.no_grad():
        predicted = learner.predict(shapes["x_test"])
    assert uf.matched_accuracy(predicted, shapes["y_test"]) == results["steps"][-1]["accuracy"]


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
