import numpy as np
import pytest
import torch
from helpers import blob_learner, blobs, same_state, small_backbone, snapshot
from PIL import Image
from torch import nn

import ucl_fast as uf

NAMES = np.array(["a", "b", "c", "d", "e", "f"])


def flat():
    return nn.Sequential(nn.AvgPool2d(2), nn.Flatten())


@pytest.fixture
def files(shapes, tmp_path):
    """Returns each class's 24 files."""
    paths = np.array([str(tmp_path / f"{row}.png") for row in range(len(shapes["x_train"]))])
    for path, image in zip(paths, shapes["x_train"], strict=True):
        Image.fromarray(image).save(path)
    return [paths[shapes["y_train"] == label].tolist() for label in range(6)]


@pytest.fixture
def learner(files):
    """Returns a learner with a merge, a drop, a move, a pool, junk and a rejected proposal."""
    learner = uf.Learner(backbone=small_backbone(), method="prototypes", holdout=0.2, seed=3)
    learner.learn([file for own in files[:4] for file in own[:20]], np.repeat([7, 2, 5, 9], 20))
    learner.learn(files[4][:10], ["gone"] * 10)
    learner.drop("gone")
    learner.rename(7, "a")
    learner.merge(2, 5)
    learner.move(files[0][:1], 9)
    found = learner.discover(files[5], accept=0.9)
    learner.reject(found, found.new_classes)
    learner.remove(files[4][10:13], junk=True)
    learner.observe(files[0][20:] + files[1][20:], accept=0.9)
    return learner


def held(learner):
    """Returns each file's class, or its status if it has none."""
    rows = learner.records().itertuples()
    return {row.file: row.label if row.label >= 0 else row.status for row in rows}


@pytest.mark.parametrize(
    "settings",
    [{"image_size": 12}, {"method": "lucir", "epochs": 8, "batch_size": 16, "augment": False}],
    ids=["frozen", "trains"],
)
def test_classes_names_and_corrections_survive(learner, files, shapes, tmp_path, settings):
    before, calls = snapshot(learner), []
    new = learner.rebuilt(backbone=flat(), progress=lambda *call: calls.append(call), **settings)
    assert {*held(learner).values()} == {2, 7, 9, "pool", "junk", "rejected"}
    assert held(new) == held(learner) and held(new)[files[0][0]] == 9
    assert new.names == {7: "a"} and sorted(new.classes) == [2, 2, 7, 9] and new.history == []
    assert new.config["seed"] == 3 and same_state(before, snapshot(learner))
    assert calls == sorted(calls) and calls[-1][0] == calls[-1][1]
    new.save(tmp_path / "new")
    new = uf.Learner.load(tmp_path / "new", backbone=flat())
    known = shapes["y_test"] < 4
    truth = np.array([7, 2, 2, 9])[shapes["y_test"][known]]
    assert np.mean(new.predict(shapes["x_test"][known]) == truth) > 0.9
    assert new.discover(files[5], accept=0.9).new_classes == []  # it was rejected
    assert new.learn(files[4][:10], ["e"] * 10).classes == [11]  # 10 was the dropped class's
    new.undo()
    assert held(new) == held(learner)


def test_a_learner_that_trained_is_rebuilt_from_all_its_files(files):
    learner = uf.Learner(epochs=1, memory=8, image_size=8)
    learner.learn(files[0] + files[1], NAMES[[0, 1]].repeat(24))
    new = learner.rebuilt(backbone=flat(), method="prototypes")
    assert held(new) == held(learner) and len(held(new)) == 48 and len(new.memory) == 8
    assert new.config["detector"] == uf.Learner(backbone=None).config["detector"]


def test_defaults_follow_the_new_settings(learner):
    config = learner.rebuilt(method="lucir", epochs=1).config
    usual = uf.Learner(backbone=small_backbone(), method="lucir", epochs=1, holdout=0.2, seed=3)
    assert config == usual.config


def test_lost_files_are_named(learner, files, tmp_path):
    Image.new("RGB", (8, 8), "red").save(files[0][1])
    for file in files[2]:  # all of one half of the merged class
        (tmp_path / file).unlink()
    learner.learn(np.full((1, 8, 8, 3), 9, np.uint8), [9])
    told = r"1 rows have no file .*; 20 files are gone .*\.png.*; 1 files have changed"
    with pytest.warns(UserWarning, match=told) as caught:
        new = learner.rebuilt(backbone=flat())
    assert files[0][1] in str(caught[0].message) and sorted(new.classes) == [2, 7, 9]
    assert held(learner).keys() - held(new).keys() == {None, files[0][1], *files[2][:20]}
    for file in files[0]:
        (tmp_path / file).unlink()
    with pytest.raises(ValueError, match="the classes a would have no image"):
        learner.rebuilt(backbone=flat())


def test_the_same_frozen_backbone_needs_no_files_and_keeps_its_saved_weights(
    learner, files, shapes, tmp_path
):
    learner.save(tmp_path / "saved")
    blank = small_backbone()
    nn.init.zeros_(blank[0].weight)
    loaded, x = uf.Learner.load(tmp_path / "saved", backbone=blank), shapes["x_test"]
    assert np.ptp(loaded.rebuilt(image_size=8).embed(x), axis=0).min() > 0
    for file in tmp_path.glob("*.png"):
        file.unlink()
    new = loaded.rebuilt(memory=8, pool=3)
    np.testing.assert_allclose(new.embed(x), learner.embed(x), atol=1e-5)
    assert len(new.memory) == 8 and [*held(new).values()].count("pool") == 3


def test_embeddings_take_other_settings():
    learner, (x, y) = blob_learner(holdout=0), blobs(range(5), 10, seed=1)
    with torch.inference_mode():
        new = learner.rebuilt(holdout=0.1)
    assert (new.decide(x).labels == y).all() and len(new.records()) == 400
    assert (learner.rebuilt(method="lucir", epochs=3).predict(x) == y).all()


def test_bad_input(learner):
    with pytest.raises(ValueError, match="holds embeddings"):
        blob_learner().rebuilt(backbone=flat())
    with pytest.raises(ValueError, match="holds images"):
        learner.rebuilt(backbone=None)
    with pytest.raises(TypeError, match="backbnoe"):
        learner.rebuilt(backbnoe=flat())
    with pytest.raises(ValueError, match="learned nothing"):
        uf.Learner().rebuilt()
