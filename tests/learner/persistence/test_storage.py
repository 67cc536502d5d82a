"""A saved learner comes back the same, and a save replaces only what it may."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    blob_learner,
    blobs,
    same_state,
    small_backbone,
    small_learner,
    snapshot,
    task,
)

import ucl_fast as uf
from ucl_fast.cli import main
from ucl_fast.store.checksums import add_checksum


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
        patch.setattr("ucl_fast.learner.edits.accept.add_to_pool", lambda *_: 1 / 0)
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


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        ("json", lambda p: p.write_bytes(p.read_bytes()[:99]), r"learner\.json is cut short"),
        ("json", lambda p: p.write_text("[]"), "was not written by ucl_fast"),
        ("json", lambda p: edit(p, lambda v: v | {"task_sizes": [4]}), r"json was altered"),
        ("json", lambda p: edit(p, lambda v: v | {"format": 5}), r"json has format 5.*upgrade"),
        (
            "json",
            lambda p: edit(p, lambda v: add_checksum(v | {"blocks": ["../x"]})),
            "names no part",
        ),
        (
            "json",
            lambda p: edit(p, lambda v: add_checksum(v | {"catalogue": 1})),
            "json is damaged",
        ),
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


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:-1] + bytes([b[-1] ^ 1])])
@pytest.mark.parametrize("clock_step", [0, 2e9])
def test_a_save_writes_a_damaged_part_again(tmp_path, monkeypatch, is_loaded, damage, clock_step):
    monkeypatch.setattr("ucl_fast.store.store._CLOCK_STEP_NS", clock_step)
    (learner := blob_learner()).save(tmp_path)
    learner = uf.Learner.load(tmp_path) if is_loaded else learner
    learner.save(tmp_path)
    whole = contents(tmp_path)
    for path in tmp_path.glob("parts/*"):
        path.write_bytes(damage(path.read_bytes()))
        os.utime(path, (1, 1))  # since the clock may not have moved
    learner.save(tmp_path)
    assert contents(tmp_path) == whole


@pytest.mark.parametrize("command", ["undo", "clear-history"])
def test_a_save_does_not_reverse_what_others_did_to_the_folder(tmp_path, command):
    (learner := blob_learner()).save(tmp_path)
    learner.drop(4)
    learner.save(tmp_path)
    assert main([command, str(tmp_path)]) == 0
    theirs = contents(tmp_path)
    with pytest.raises(FileExistsError, match="has changed since this learner last saw it"):
        learner.save(tmp_path)
    assert contents(tmp_path) == theirs


def test_a_learner_saves_to_two_folders_in_turn_and_to_a_copy(tmp_path):
    learner = blob_learner()
    for name in "abab":
        learner.rename(0, name * len(learner.history))
        learner.save(tmp_path / name)
    shutil.copytree(tmp_path / "b", tmp_path / "c")
    learner.drop(4)
    learner.save(tmp_path / "c")
    assert uf.Learner.load(tmp_path / "c").classes == [0, 1, 2, 3]
