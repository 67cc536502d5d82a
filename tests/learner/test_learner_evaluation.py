import re

import numpy as np
import pytest
import torch
from helpers import blob_learner, blobs, small_backbone
from PIL import Image

import ucl_fast as uf
from ucl_fast.data.open import open_source
from ucl_fast.workspace.reports.evaluation_page import tabulate_evaluation, write_evaluation


def test_the_figures_are_those_of_decide():
    learner = blob_learner()
    x, y = blobs([0, 1, 2, 3, 7, 8], 40, seed=1)
    y[:6], y[40:42] = 2, 3  # so six of class 2 are taken for 0, and two of class 3 for 1
    calls = []
    result = learner.evaluate(x, y, accept=0.8, progress=lambda *call: calls.append(call))
    decided, known = learner.decide(x, accept=0.8), y < 5
    assert (result.n_known, result.n_unknown, result.n_learned_from) == (160, 80, 0)
    assert result.accuracy == (decided.labels == y)[known].mean() == 152 / 160
    assert result.false_alarms == pytest.approx(decided.is_novel[known].mean())
    assert result.false_alarms > 0 and result.flagged == 1 and calls[-1] == (240, 240)
    for label, own in result.classes.items():
        assert (own.n_images, own.accuracy) == (
            sum(y == label),
            np.mean(decided.labels[y == label] == label),
        )
        assert own.false_alarms == pytest.approx(decided.is_novel[y == label].mean())
    assert [(c.label, c.predicted, sorted(c.rows), c.share) for c in result.confusions] == [
        (2, 0, [*range(6)], 6 / 46),
        (3, 1, [40, 41], 2 / 42),
    ]
    assert [(own.name, own.n_images) for own in result.unknown] == [("7", 40), ("8", 40)]
    assert result.notes == ["These known classes have no image here: 4."]
    assert learner.evaluate(torch.from_numpy(x), torch.from_numpy(y), accept=0.8) == result


def test_images_that_were_learned_from_are_counted_and_the_pool_is_not():
    learner = blob_learner()
    (old, old_labels), (new, new_labels) = blobs(range(5), 80), blobs(range(5), 10, seed=1)
    learner.observe(new)
    result = learner.evaluate(np.vstack([old[::2], new]), np.r_[old_labels[::2], new_labels])
    assert result.n_learned_from == 200 and "200 of these 250" in result.notes[0]


def test_merged_classes_count_as_one():
    learner = blob_learner()
    learner.merge(1, 3)
    result = learner.evaluate(*blobs(range(5), 10, seed=1))
    assert result.accuracy == 1 and not result.unknown
    assert {c: own.n_images for c, own in result.classes.items()} == {0: 10, 1: 20, 2: 10, 4: 10}


def test_names_that_are_numbers_are_not_ids():
    learner, names = uf.Learner(backbone=None), np.array(["1", "10", "2", "0"])
    x, y = blobs(range(3), 80)
    learner.learn(x, names[y])
    x, y = blobs(range(4), 10, seed=1)
    result = learner.evaluate(x, names[y])
    assert result.accuracy == 1 and [own.name for own in result.unknown] == ["0"]
    assert learner.evaluate(x, np.char.add("id:", y.astype(str))).accuracy == 1
    assert blob_learner().evaluate(x, y.astype(str)).accuracy == 1


def test_a_discovered_class_is_judged_once_it_has_the_name():
    learner = blob_learner()
    (found,) = learner.observe(blobs([9], 60)[0]).new_classes
    x, _ = blobs([9], 20, seed=1)
    result = learner.evaluate(x, ["fox"] * 20)
    assert result.accuracy is result.false_alarms is None
    assert (result.unknown[0].nearest_known, result.unknown[0].nearest_share) == (found, 1)
    assert f"fox to class {found}" in result.notes[-1]
    by_id = learner.evaluate(x, [found] * 20)
    assert by_id.accuracy == 1 and "ids of discovered classes" in by_id.notes[0]
    learner.rename(found, "fox")
    assert learner.evaluate(x, ["fox"] * 20).accuracy == 1


def test_a_file_with_class_names_is_matched_by_name(tmp_path):
    learner, (x, y) = uf.Learner(backbone=None), blobs(range(3), 80)
    learner.learn(x, np.array(["a", "b", "c"])[y])
    x, y = blobs([7, 2], 10, seed=1)
    np.savez(tmp_path / "test.npz", x=x, y=(y == 2).astype(int), class_names=["z", "c"])
    result = learner.evaluate(tmp_path / "test.npz")
    assert (result.accuracy, [*result.classes], result.unknown[0].name) == (1, [2], "z")


def test_with_no_threshold_there_is_only_accuracy(tmp_path):
    learner, (x, y) = uf.Learner(backbone=None), blobs(range(6), 10, seed=1)
    learner.learn(*blobs(range(5), 1))
    y[0] = 1
    result = learner.evaluate(x, y)
    assert (result.accuracy, result.false_alarms, result.flagged) == (0.98, None, None)
    assert "Nothing is flagged" in result.notes[0]
    assert tabulate_evaluation(result, {})["Known classes"][0] == ["Class", "Images", "Accuracy"]
    write_evaluation(tmp_path / "page.html", result, learner, open_source(x))
    assert "1 taken for 0: rows 0" in (tmp_path / "page.html").read_text()


def test_bad_input():
    learner, (x, y) = blob_learner(holdout=0), blobs([0], 4)
    for arguments, options, message in [
        ((x,), {}, "expected labels"),
        ((x, y[:3]), {}, "labels has shape"),
        ((x[:0], y[:0]), {}, "is empty"),
        ((x[:, :5], y), {}, "have 5 values"),
        ((x, y), {"accept": 1}, "accept is 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            learner.evaluate(*arguments, **options)


def test_the_page_of_a_folder_shows_the_mistakes_and_keeps_names_as_text(shapes, tmp_path):
    names = np.array(["<b>a", "$x^", "猫", "d", "e", "f"])
    learner = uf.Learner(backbone=small_backbone(), method="prototypes", holdout=0.2)
    known = shapes["y_train"] < 5
    learner.learn(shapes["x_train"][known], names[shapes["y_train"][known]])
    labels = shapes["y_test"].copy()
    labels[wrong := np.flatnonzero(labels == 1)[:3]] = 0
    for row, (image, name) in enumerate(zip(shapes["x_test"], names[labels], strict=True)):
        (tmp_path / "test" / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "test" / name / f"{row}.png")
    result = learner.evaluate(tmp_path / "test")
    write_evaluation(tmp_path / "page.html", result, learner, open_source(tmp_path / "test"))
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "<b>" not in page and "&lt;b&gt;a taken for $x^" in page and "image/svg+xml" in page
    assert sorted(map(int, re.findall(r'title="[^"]*/(\d+).png"', page))) == wrong.tolist()
    with pytest.raises(ValueError, match="the evaluation is of 60"):
        write_evaluation(tmp_path / "page.html", result, learner, open_source(shapes["x_train"]))
