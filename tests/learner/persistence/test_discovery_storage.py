"""A folder keeps a discovery's batch until it is safe, erases removed rows, and hides paths."""

import errno
import os
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
from helpers import blob_learner, blobs, small_backbone, small_learner, task
from image_folders import frozen, save_shapes

import ucl_fast as uf
from ucl_fast.cli import main


@pytest.fixture
def workspace(tmp_path):
    blob_learner().save(tmp_path / "model")
    return uf.Workspace(tmp_path / "model")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def n_on_disk(folder, rows):
    content = b"".join(contents(folder).values())
    return sum(row.tobytes() in content for row in rows)


def n_pooled(workspace):
    return (workspace.load().records().status == "pool").sum()


def test_batches_that_were_never_accepted_are_pooled(workspace):
    weeks = [workspace.discover(blobs([7], 8, week)[0])[1] for week in range(3)]
    assert [len(found.new_classes) for found in weeks] == [0, 1, 1]
    assert workspace.accept().learned.classes == [5]
    assert (workspace.load().records().label == 5).sum() == 24


def test_a_batch_is_pooled_though_its_discovery_has_become_too_old(workspace):
    workspace.discover(blobs([7], 8)[0])
    workspace.learn(*blobs([9], 30))
    workspace.discover(blobs([0], 3, 1)[0])
    assert n_pooled(workspace) == 8


def test_a_batch_that_is_searched_again_is_no_change(workspace):
    for min_size in (15, 5):
        workspace.discover(blobs([7], 8)[0], min_size=min_size)
    assert len(workspace.load().history) == 1


def test_an_accepted_batch_is_not_pooled_again_after_a_drop(workspace):
    workspace.observe(blobs([7], 30)[0])
    with workspace.editing() as learner:
        learner.drop(5)
    workspace.discover(blobs([0], 3, 1)[0])
    assert n_pooled(workspace) == 0


@pytest.mark.parametrize("is_accepted", [False, True])
def test_rows_that_were_removed_since_a_discovery_do_not_come_back(workspace, is_accepted):
    x = blobs([7], 30)[0]
    workspace.observe(x[:10])
    workspace.discover(x)
    with workspace.editing() as learner:
        learner.remove(x[:4])
    workspace.accept() if is_accepted else workspace.discover(blobs([0], 3, 1)[0])
    assert len(workspace.load().records()) == 400 + 26


def test_a_damaged_discovery_does_not_stop_an_erasure(workspace):
    workspace.observe(x := blobs([7], 30)[0])
    (tensors,) = workspace.folder.glob("discovery-*")
    tensors.write_bytes(tensors.read_bytes()[:-9])
    with workspace.editing() as learner:
        learner.drop(5)
    assert workspace.clear_history() == 3 and n_on_disk(workspace.folder, x) == 0


def test_a_damaged_discovery_is_not_replaced_in_silence(workspace):
    workspace.discover(blobs([7], 8)[0])
    next(workspace.folder.glob("discovery-*")).unlink()
    with pytest.raises(FileExistsError, match="its batch cannot join the pool"):
        workspace.discover(blobs([7], 8, 1)[0])
    assert len(workspace.discover(blobs([7], 8, 1)[0], discard_edits=True)[1].rows) == 8


def test_another_learners_batch_is_not_pooled(workspace):
    workspace.discover(blobs([7], 8)[0])
    other, (x, y) = uf.Learner(backbone=None), blobs(range(3), 80)
    other.learn(x[:, :16], y)
    other.save(workspace.folder, overwrite=True)
    workspace.discover(x[:5, :16] + 1)
    assert n_pooled(workspace) == 0


def test_a_full_disk_leaves_the_last_discovery_whole(workspace, monkeypatch):
    first = workspace.discover(blobs([7], 30)[0])[1]
    before = {path: path.read_bytes() for path in workspace.folder.glob("discovery*")}
    for failing in range(99):
        folder, calls = workspace.folder.with_name(str(failing)), iter(range(99))

        def fsync(descriptor):
            is_file = not Path(f"/dev/fd/{descriptor}").is_dir()
            if is_file and next(calls) >= failing:  # noqa: B023
                raise OSError(errno.ENOSPC, "No space left on device")

        copy = uf.Workspace(shutil.copytree(workspace.folder, folder))
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            try:
                copy.discover(blobs([8], 30)[0])
                break
            except OSError:
                after = {p.name: p.read_bytes() for p in folder.glob("*discovery*")}
        assert after == {path.name: content for path, content in before.items()}
        assert copy.accept().learned.classes == first.new_classes
    assert failing >= 5 and len(before) == 5


def test_a_loaded_learner_does_not_depend_on_its_files(workspace):
    learner, x = workspace.load(), blobs(range(5), 3, 1)[0]
    for path in workspace.folder.glob("parts/*"):
        path.write_bytes(b"")  # as cp does, before it writes
    learner.drop(0)
    learner.undo()
    assert learner.novelty(x).tolist() == blob_learner().novelty(x).tolist()


@pytest.mark.parametrize("depth", [0, 2])
def test_removed_rows_leave_the_disk_once_no_undo_needs_them(tmp_path, depth):
    learner, (x, y) = blob_learner(undo_depth=depth), blobs(range(5), 80)
    learner.save(tmp_path)
    learner.remove(x[:3])
    learner.drop(4)
    for step, needed in enumerate([83, 80, 0] if depth else [0]):
        learner.save(tmp_path)
        assert n_on_disk(tmp_path, x) == 317 + needed
        learner = uf.Learner.load(tmp_path)
        learner.rename(0, str(step))
    learner.move(x[y == 1], 2)
    assert len(learner.records()) == 317


def test_clear_history_erases_pixels_and_paths(shapes, tmp_path):
    learner, folder = small_learner(epochs=1, memory=100), tmp_path / "model"
    learner.learn(save_shapes(tmp_path / "images", shapes, {0: "a", 1: "b"}))
    learner.remove(secret := tmp_path / "images/a/0-3.png")
    pixels = task(shapes, [0])[0][3].transpose(2, 0, 1)
    for is_held in (True, False):
        learner.save(folder)
        assert (n_on_disk(folder, [pixels]), secret.name in stored_paths(folder)) == (is_held,) * 2
        learner.clear_history()
    assert uf.Learner.load(folder, backbone=small_backbone()).history == []


def stored_paths(folder):
    parts = map(safetensors.torch.load_file, folder.glob("parts/*"))
    return str([zlib.decompress(p["files"].numpy().tobytes()) for p in parts if "files" in p])


def test_the_command_erases_rows_from_the_last_discovery_too(workspace):
    pooled, new, other = blobs([7], 10)[0], blobs([7], 20, 1)[0], blobs([8], 20)[0]
    workspace.observe(pooled)
    workspace.discover(np.r_[new, other])
    with workspace.editing() as learner:
        learner.remove(pooled[:4])
    assert n_on_disk(workspace.folder, pooled) == 10
    assert main(["clear-history", str(workspace.folder)]) == 0
    assert n_on_disk(workspace.folder, pooled) == 6
    learner = workspace.accept().learner
    assert len(learner.records().query("label > 4")) == 46
    with workspace.editing() as learner:
        learner.drop(*learner.predict(new[:1]))
    assert workspace.clear_history() == 2
    assert n_on_disk(workspace.folder, np.r_[pooled, new, other]) == 20


def test_a_learner_moves_with_its_images_and_shows_no_whole_path(shapes, tmp_path):
    home, learner = tmp_path / "private-home", frozen()
    learner.learn(save_shapes(home / "images", shapes, {0: "a", 1: "b"}))
    learner.save(home / "model")
    assert (
        "../images/a/0-3.png" in (paths := stored_paths(home / "model"))
        and "private-home" not in paths
    )
    home = home.rename(tmp_path / "elsewhere")
    learner = uf.Learner.load(home / "model", backbone=small_backbone())
    learner.save(tmp_path / "deeper/still/model")
    for folder in (home / "model", tmp_path / "deeper/still/model"):
        files = uf.Learner.load(folder, backbone=small_backbone()).records().file
        assert sorted(map(Path, files)) == sorted(home.glob("images/*/*"))


def test_a_discovery_shows_no_whole_path(shapes, tmp_path):
    workspace, batch = uf.Workspace(tmp_path / "private-home/model"), tmp_path / "private-home/week"
    settings = {"backbone": "resnet32", "method": "refine", "image_size": 8, "epochs": 6}
    workspace.learn(*task(shapes, range(4)), holdout=0.25, **settings)
    workspace.observe(save_shapes(batch / "1", shapes, {4: "x"}, "test"))
    workspace.discover(save_shapes(batch / "2", shapes, {4: "x"}))
    assert not any(b"private-home" in content for content in contents(workspace.folder).values())
    assert "../week/1/x/4-0.png" in (workspace.folder / "discovery.csv").read_text()


def test_paths_hold_through_a_link_above_the_folder_and_one_beside_it(shapes, tmp_path):
    save_shapes(tmp_path / "disk", shapes, {0: "a", 1: "b"})
    (tmp_path / "real").mkdir()
    (tmp_path / "real/images").symlink_to(tmp_path / "disk")
    (tmp_path / "link").symlink_to("real")
    (learner := frozen()).learn(tmp_path / "link/images")
    learner.save(tmp_path / "link/model")
    assert '"../images/a/0-3.png"' in stored_paths(tmp_path / "real/model")
