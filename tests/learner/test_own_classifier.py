"""A learner keeps the answers of a user's own classifier, and adds classes beside it."""

import copy
import pickle
import runpy
from types import SimpleNamespace

import numpy as np
import pandas
import pytest
import torch
from helpers import ROOT, blob_learner, blobs
from PIL import Image
from sklearn.linear_model import LogisticRegression
from torch import nn

import ucl_fast as uf

NAMES = ["ant", "bee", "cat", "dog", "eel", "fox"]
KNOWN, TRUTH = blobs(range(6), 30, seed=5)
NEW = blobs([9], 60, seed=5)[0]


class Swapping(nn.Module):
    """Calls some bees cats, as no nearest mean would. In training mode, it changes itself."""

    def __init__(self):
        super().__init__()
        x, y = blobs(range(6), 50, seed=9)
        means = torch.from_numpy(np.stack([x[y == label].mean(0) for label in range(6)]))
        self.means, self.norm = nn.Parameter(means), nn.BatchNorm1d(32)

    def forward(self, x):
        logits = -torch.cdist(self.norm(x), self.means)
        return torch.where(x[:, :1] > self.means[1, 0], logits[:, [0, 2, 1, 3, 4, 5]], logits)


def own(x):
    with torch.no_grad():
        return Swapping().eval()(torch.from_numpy(x)).numpy()


ANSWERS = own(KNOWN).argmax(1)


def around(**settings):
    return uf.Learner(
        **{"classifier": Swapping(), "class_names": NAMES, "backbone": None} | settings
    )


@pytest.fixture
def learner():
    """Returns a learner that has seen no fox, and has learned the later class 6."""
    learner = around()
    learner.learn(*blobs(range(5), 80))
    learner.learn(blobs([9], 80)[0], ["owl"] * 80)
    return learner


def test_its_answers_stay_everywhere(learner):
    assert (ANSWERS != TRUTH).sum() > 5 and 5 in ANSWERS
    assert learner.names == dict(enumerate([*NAMES, "owl"]))
    explained = learner.explain(KNOWN)
    for labels in (learner.predict(KNOWN), learner.decide(KNOWN).labels, explained.labels):
        assert np.array_equal(labels, ANSWERS)
    assert np.array_equal(explained.runners_up, own(KNOWN).argsort(1)[:, -2])
    assert explained.is_novel[TRUTH == 5].mean() > 0.9 > 0.15 > explained.is_novel[TRUTH < 5].mean()
    assert (learner.predict(NEW) == 6).mean() > 0.85
    found = learner.discover(KNOWN)
    assert (~found.is_novel).sum() > 120
    assert np.array_equal(found.labels[~found.is_novel], ANSWERS[~found.is_novel])
    for labels in (TRUTH, np.array(NAMES)[TRUTH]):
        result = learner.evaluate(KNOWN, labels)
        assert result.accuracy == (ANSWERS == TRUTH).mean() and result.classes[5].accuracy == 1
    assert learner.predict(KNOWN[:0]).shape == (0,)


def test_a_later_class_spares_a_class_with_no_rows():
    learner, (x, y) = around(), blobs([0, 3, 9], 80)
    learner.learn(x, y)
    nearest = np.array(learner.classes)[learner.model(torch.from_numpy(KNOWN)).argmax(1)]
    assert (nearest == 9).sum() > 10 and np.array_equal(learner.predict(KNOWN), ANSWERS)


def test_it_is_not_changed_or_copied():
    model = Swapping().train()
    model.__deepcopy__ = lambda memo: pytest.fail("copied")
    before, learner = copy.deepcopy(model.state_dict()), around(classifier=model)
    learner.learn(blobs(range(6), 80)[0])
    learner.observe(np.concatenate([KNOWN, NEW]))
    assert np.array_equal(learner.rebuilt(memory=300).predict(KNOWN), ANSWERS)
    assert model.training and model.norm.training and model.means.grad is None
    assert all(torch.equal(before[name], value) for name, value in model.state_dict().items())


def test_no_labels_are_its_predictions_and_new_classes_follow_its_ids():
    x, y = blobs(range(6), 80)
    model = LogisticRegression().fit(x, y)
    learner = around(classifier=model.predict_proba)
    assert np.array_equal(learner.learn(x[y < 4]).labels, model.predict(x[y < 4]))
    assert learner.observe(np.concatenate([KNOWN[TRUTH < 4], NEW])).new_classes == [6]
    learner.move(x[:1], "dog")
    again = learner.learn(np.concatenate([x[:1], x[y == 5], blobs([9], 10, seed=1)[0]])).labels
    assert again.tolist() == [3] + [5] * 80 + [6] * 10


def test_a_proposal_may_be_a_class_that_it_had_not_seen(learner):
    found = learner.discover(blobs([0, 5], 60, seed=2)[0])
    (label,) = found.new_classes
    assert found.nearest_known[label] == 5
    learner.accept(found, corrections=dict.fromkeys(found.groups[label].rows, "fox"))
    assert learner.classes == [0, 1, 2, 3, 4, 6, 5] and learner.names[5] == "fox"
    assert learner.decide(KNOWN[TRUTH == 5]).is_novel.mean() < 0.3


def test_renames_and_merges_outlast_saving_and_are_undone(learner, tmp_path):
    learner.rename("fox", "vixen")
    learner.merge("ant", "vixen")
    learner.merge("owl", "ant")
    learner.rename("owl", "bird")
    with pytest.raises(ValueError, match="class 6 is called 'bird'"):
        learner.rename("bee", "bird")
    with pytest.raises(ValueError, match="there is no class 5"):
        learner.rename(5, "fox")
    assert learner.learn(*blobs([5], 20)).labels.tolist() == [6] * 20
    learner.save(tmp_path)
    loaded = uf.Learner.load(tmp_path, classifier=Swapping())
    expected = np.where(np.isin(ANSWERS, [0, 5]), 6, ANSWERS)
    for each in (learner, loaded, pickle.loads(pickle.dumps(learner)), learner.rebuilt()):
        assert each.names == {1: "bee", 2: "cat", 3: "dog", 4: "eel", 6: "bird"}
        assert np.array_equal(each.predict(KNOWN), expected)
        assert each.evaluate(KNOWN, TRUTH).classes[6].n_images == 60
    for _ in range(5):
        loaded.undo()
    assert loaded.names[5] == "fox" and np.array_equal(loaded.predict(KNOWN), ANSWERS)
    loaded.undo(), loaded.undo()
    assert loaded.names == dict(enumerate(NAMES))
    assert np.array_equal(loaded.learn(KNOWN).labels, ANSWERS)


def test_a_later_class_merged_into_one_of_its_own(learner):
    learner.merge("fox", "owl")
    assert (learner.predict(NEW) == 5).mean() > 0.85 and learner.names == dict(enumerate(NAMES))


def test_drops_moves_and_removals(learner):
    with pytest.raises(ValueError, match="'cat' cannot be dropped"):
        learner.drop("owl", "cat")
    learner.drop("owl")
    assert np.array_equal(learner.predict(NEW), own(NEW).argmax(1))
    records = learner.records()
    learner.remove(records.row[records.label == 0].to_numpy())
    learner.move(records.row[records.label == 3].to_numpy(), "fox")
    assert learner.classes == [1, 2, 4, 5] and learner.names == dict(enumerate(NAMES))
    assert np.array_equal(learner.predict(KNOWN), ANSWERS)
    learner.move(records.row[records.label == 4].to_numpy(), "lamprey")
    assert learner.names[7] == "lamprey" and (learner.predict(KNOWN)[TRUTH == 4] == 7).mean() > 0.8


def test_loading_asks_for_it(learner, tmp_path):
    learner.save(tmp_path / "with")
    blob_learner().save(tmp_path / "without")
    with pytest.raises(ValueError, match=r"Swapping.*classifier=\.\.\."):
        uf.Learner.load(tmp_path / "with")
    with pytest.raises(ValueError, match="saved without one"):
        uf.Learner.load(tmp_path / "without", classifier=Swapping())
    with pytest.raises(ValueError, match=r"returned \(180, 4\); expected \(180, 6\)"):
        uf.Learner.load(tmp_path / "with", classifier=nn.Linear(32, 4)).predict(KNOWN)
    assert "classifier" not in uf.Learner.load(tmp_path / "without").config
    assert (learner.config["classifier"], learner.config["class_names"]) == ("Swapping", NAMES)
    with pytest.raises(ValueError, match="cannot gain or lose a classifier"):
        learner.rebuilt(classifier=None, class_names=None)


def corner(image):
    """Returns a corner of the image, which the backbone's crop cuts off."""
    assert image.mode == "RGB" and image.width > 40
    return torch.tensor(image.getpixel((0, 0))) / 255


def picture_learner(**settings):
    backbone = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten())
    usual = {"class_names": ["red", "green", "blue"], "backbone": backbone, "image_size": 8}
    return uf.Learner(**usual | settings)


@pytest.fixture
def pictures(tmp_path):
    rng, folder = np.random.default_rng(0), tmp_path / "images"
    folder.mkdir()
    for number in range(45):
        pixels = rng.integers(256, size=(12, 41 + number, 3), dtype=np.uint8)
        image = Image.fromarray(pixels[..., 0] if number == 7 else pixels)
        image.save(folder / f"{number:02}.png")
    files = sorted(folder.iterdir())
    return folder, files, [int(corner(Image.open(file).convert("RGB")).argmax()) for file in files]


def test_its_transform_gets_each_image_whole(pictures, tmp_path):
    folder, files, expected = pictures
    parts = {"classifier": nn.Identity(), "classifier_transform": corner}
    learner = picture_learner(**parts, image_size=72)  # so large that they are read 32 at a time
    assert learner.learn(folder).labels.tolist() == expected
    table = pandas.DataFrame({"path": [*map(str, files)]})
    assert picture_learner(**parts).learn(table).labels.tolist() == expected
    for images in (folder, files, table, [Image.open(file).copy() for file in files]):
        assert learner.predict(images).tolist() == expected
    learner.save(tmp_path / "saved")
    backbone = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten())
    with pytest.raises(ValueError, match=r"corner.*classifier_transform=\.\.\."):
        uf.Learner.load(tmp_path / "saved", backbone=backbone, classifier=nn.Identity())
    loaded = uf.Learner.load(tmp_path / "saved", backbone=backbone, **parts)
    assert loaded.rebuilt(image_size=4).predict(folder).tolist() == expected
    with pytest.raises(TypeError, match="classifier_transform returned a Image"):
        picture_learner(**parts | {"classifier_transform": lambda image: image}).learn(folder)


def test_with_no_transform_it_gets_the_pixels_as_floats(pictures):
    folder, _, expected = pictures
    learner = picture_learner(classifier=lambda x: SimpleNamespace(logits=x[:, :, 0, 0]))
    assert learner.learn(folder).labels.tolist() == expected
    images = np.random.default_rng(1).integers(256, size=(9, 20, 30, 3), dtype=np.uint8)
    floats = torch.from_numpy(images).permute(0, 3, 1, 2) / 255
    for given in (images, floats):
        assert learner.predict(given).tolist() == images[:, 0, 0].argmax(1).tolist()


def test_class_folders_are_labels(pictures):
    folder, files, expected = pictures
    for number, file in enumerate(files):
        (parent := folder / ("blue" if number < 30 else "red")).mkdir(exist_ok=True)
        file.rename(parent / file.name)
    learner = picture_learner(classifier=nn.Identity(), classifier_transform=corner)
    assert learner.learn(folder).labels.tolist() == [2] * 30 + [0] * 15
    assert learner.predict(folder).tolist() == expected


def test_a_module_gets_its_own_type_and_may_write_to_its_input():
    model, x = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(32, 6)), KNOWN.copy()
    for module in (model, copy.deepcopy(model).double()):
        labels = around(classifier=module).learn(x).labels
        assert np.array_equal(labels, model(torch.tensor(KNOWN)).argmax(1))
        assert np.array_equal(x, KNOWN)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"classifier": LogisticRegression()}, TypeError, "its predict_proba"),
        ({"classifier": None}, ValueError, "class_names is for a classifier"),
        ({"class_names": None}, ValueError, "needs class_names"),
        ({"class_names": "abcdef"}, TypeError, "not a list of text"),
        ({"class_names": set(NAMES)}, TypeError, "not a list of text"),
        ({"class_names": ["a", " "]}, ValueError, "empty name"),
        ({"class_names": ["a", "b", "a"]}, ValueError, "'a' more than once"),
        ({"classifier_transform": corner}, ValueError, "is for images"),
        ({"backbone": "resnet32"}, ValueError, "frozen backbone"),
        ({"backbone": "dinov2-small", "method": "distill"}, ValueError, "frozen backbone"),
    ],
)
def test_bad_settings(settings, error, message):
    with pytest.raises(error, match=message):
        around(**settings)


@pytest.mark.parametrize(
    ("classifier", "labels", "message"),
    [
        (lambda x: x[:, :5], TRUTH, r"returned \(1, 5\); expected \(1, 6\)"),
        (lambda x: (x, x), None, "returned a tuple"),
        (lambda x: x[:, :6] * torch.nan, None, "NaN.*row 0"),
        (
            Swapping(),
            [f"kind {c}" for c in TRUTH],
            "no row is of one of the classifier's classes",
        ),
    ],
)
def test_a_bad_first_task_leaves_nothing(classifier, labels, message):
    learner = around(classifier=classifier)
    with pytest.raises(ValueError, match=message):
        learner.learn(KNOWN, labels)
    assert learner.classes == [] and learner.history == []


def test_it_needs_usual_rows_before_it_discovers():
    with pytest.raises(ValueError, match=r"call learn\(images"):
        around().discover(KNOWN)


def test_the_example(capsys):
    with torch.random.fork_rng([]):
        values = runpy.run_path(str(ROOT / "examples/own_classifier.py"))
    assert values["same"] > 0.9 and values["found_share"] > 0.7
    assert "zero" in capsys.readouterr().out
