"""A run takes folders, Datasets and tables, and a stated order of the classes."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import blobs, small_backbone, small_learner
from PIL import Image
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

import ucl_fast as uf
from ucl_fast.data.datasets import load_dataset
from ucl_fast.data.images import decoding
from ucl_fast.experiment import checkpoint
from ucl_fast.experiment import run as run_module
from ucl_fast.experiment.recipes import load_recipe
from ucl_fast.learner.access import snapshot_of

NAMES = np.array(["ant", "bee", "cat", "dog", "eel", "fox"])
TRAIN, TEST = blobs(range(6), 20), blobs(range(6), 6, seed=1)


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr(checkpoint, "write_report", lambda *_: None)


def run(data, learner=None, **options):
    learner = learner or uf.Learner(backbone=None)
    return uf.run(learner, data, **{"step_size": 2, "detectors": ["knn"]} | options)


def figures(results):
    keys = "accuracy", "task_accuracies", "ood", "loss", "pseudo_label_accuracy"
    return [[step[key] for key in keys] for step in results["steps"]]


def write_folder(root, shapes, scale=lambda split, name, row: 1):
    for split in ("train", "test"):
        pairs = zip(shapes[f"x_{split}"], NAMES[shapes[f"y_{split}"]], strict=True)
        for row, (image, name) in enumerate(pairs):
            (root / split / name).mkdir(parents=True, exist_ok=True)
            times = scale(split, name, row)
            large = Image.fromarray(image.repeat(times, 0).repeat(times, 1))
            large.save(root / split / name / f"{row:03}.png")
    return root


class Named(Dataset):
    """Numbers its classes in the given order, as each of torchvision's data sets does."""

    def __init__(self, split, classes):
        self.x, self.classes = split[0], list(classes)
        self.y = [self.classes.index(name) for name in NAMES[split[1]]]

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row], self.y[row]


def test_the_checksums_of_arrays_are_those_that_run_folders_hold():
    x, y = np.arange(384).reshape(8, 4, 4, 3).astype(np.uint8), np.array(list("abababab"))
    mapping = {"x_train": x, "y_train": y, "x_test": x[:2], "y_test": y[:2]}
    for data in map(load_dataset, [mapping, ((x, y), (x[:2], y[:2]))]):
        assert (data.name, data.checksum()) == ("arrays", "2175e1e6")
        assert data.unordered_checksum[:16] == "3283141200369555"


def test_a_folder_gives_what_its_images_give_as_arrays(shapes, tmp_path):
    orders = {s: shapes[f"y_{s}"].argsort(kind="stable") for s in ("train", "test")}
    arrays = {key: values[orders[key[2:]]] for key, values in shapes.items()}
    got = run(write_folder(tmp_path / "pets", shapes), small_learner(epochs=1))
    assert figures(got) == figures(run(arrays, small_learner(epochs=1)))
    assert got["config"]["data"] == "pets" and got["config"]["classes"][0] == ["ant", "cat"]


def frame(split):
    return pd.DataFrame({"embedding": list(split[0]), "label": NAMES[split[1]]})


def tensors(split):
    return TensorDataset(*map(torch.as_tensor, split))


PAIRS = {
    "tables": lambda: (frame(TRAIN), frame(TEST)),
    "Datasets": lambda: (tensors(TRAIN), tensors(TEST)),
    "other numbering": lambda: (Named(TRAIN, NAMES), Named(TEST, NAMES[::-1])),
    "a Subset": lambda: (Named(TRAIN, NAMES), Subset(Named(TEST, NAMES[::-1]), range(36))),
    "a loader": lambda: (Named(TRAIN, NAMES), DataLoader(Named(TEST, NAMES[::-1]), 7)),
    "names and numbered names": lambda: (frame(TRAIN), Named(TEST, NAMES[::-1])),
    "numbered names and ids": lambda: [Named(TRAIN, NAMES), TEST],
}


@pytest.mark.parametrize("kind", PAIRS)
def test_a_pair_of_any_inputs_is_matched_by_name(kind):
    data = load_dataset(PAIRS[kind]())
    assert (data.y_train == TRAIN[1]).all() and (data.y_test == TEST[1]).all()
    assert figures(run(data)) == figures(run((TRAIN, TEST)))


def test_an_image_array_keeps_its_layout_and_range(shapes):
    def pair(white):
        return [
            (uf.ImageArray(x.astype(np.uint16) * 4, channels="last", value_range=(0, white)), y)
            for x, y in ((shapes[f"x_{s}"], shapes[f"y_{s}"]) for s in ("train", "test"))
        ]

    assert run(pair(1020), small_learner(method="prototypes"))["steps"][0]["accuracy"] > 0.9
    assert load_dataset(pair(1020)).checksum() != load_dataset(pair(2000)).checksum()


def test_a_shuffling_loader_is_the_same_data_each_time_and_draws_nothing():
    def checksum(seed):
        before = torch.manual_seed(seed).get_state()
        data = load_dataset((DataLoader(tensors(TRAIN), 16, shuffle=True), TEST))
        assert torch.equal(torch.get_rng_state(), before)
        assert data.unordered_checksum == load_dataset((TRAIN, TEST)).unordered_checksum
        return data.checksum()

    with torch.random.fork_rng():
        assert checksum(1) == checksum(2)


class Noisy(Named):
    def __getitem__(self, row):
        return torch.as_tensor(self.x[row]) + torch.rand(()), self.y[row]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TRAIN, r"the train data has no labels; expected data to be \(train, test\)"),
        (
            (frame(TRAIN), frame(TEST).replace({"label": {"fox": "elk"}})),
            "train has 'fox'.*test has 'elk'",
        ),
        ((frame(TRAIN), TEST), "only train has 'ant'.*only test has '0'"),
        ((TRAIN, blobs(range(5), 4)), "same classes; only train has '5'$"),
        ((TRAIN, (TEST[0][:, :3], TEST[1])), "test data holds embeddings of 3 values"),
        ((TRAIN, (TEST[0], TEST[1][1:])), r"y_test has shape \(35,\)"),
        ((TRAIN, (TEST[0] * np.nan, TEST[1])), "finite|NaN"),
        ((Noisy(TRAIN, NAMES), TEST), "train data gives other rows each time"),
        ((TRAIN, DataLoader(Noisy(TEST, NAMES))), "test data gives other rows each time"),
    ],
)
def test_a_wrong_pair_is_refused(data, message):
    with pytest.raises(ValueError, match=message):
        load_dataset(data)


def test_a_wrong_folder_is_refused_before_training(shapes, tmp_path):
    def refuse(data, message):
        with pytest.raises(ValueError, match=message):
            run(data, small_learner(), out=tmp_path / "out")
        assert not (tmp_path / "out").exists()

    root = write_folder(tmp_path / "pets", shapes)
    refuse(root / "train", "lacks train/ and test/, and holds ant, bee")
    small = shapes["x_test"][:, :4], shapes["y_test"]
    refuse(((shapes["x_train"], shapes["y_train"]), small), r"expected \(3, 8, 8\)")
    file = next((root / "train/bee").iterdir())
    file.write_bytes(file.read_bytes()[:100])
    refuse(root, f"unreadable images: bee/{file.name}")
    (root / "test/fox").rename(root / "test/elk")
    refuse(root, "only train has 'fox', and only test has 'elk'")


def test_only_the_first_tasks_training_images_decide_framing_and_statistics(shapes, tmp_path):
    def scale(split, name, row):
        return 1 if split == "train" and name in ("eel", "fox") else 2 + row % 3

    learner = small_learner(epochs=1)
    run(write_folder(tmp_path, shapes, scale), learner, class_order=NAMES[::-1])
    state = snapshot_of(learner).state
    assert state.framing.shape == (3, 8, 8)
    expected = shapes["x_train"][shapes["y_train"] >= 4].mean((0, 1, 2)) / 255
    np.testing.assert_allclose(state.model.encoder.mean.flatten(), expected, rtol=1e-5)


def test_the_learner_gets_no_later_label_or_path_and_no_image_early(shapes, tmp_path, monkeypatch):
    data, learn = load_dataset(write_folder(tmp_path, shapes)), run_module.learn_protocol_task
    data.checksum()
    opened, given, open_image = set(), [], decoding.open_image

    def spy(learner, source, **options):
        assert source.labels() is None and source.paths() is None and source.class_names is None
        given.append((options["labels"] is None, {name for s, name in opened if s == "train"}))
        return learn(learner, source, **options)

    monkeypatch.setattr(run_module, "learn_protocol_task", spy)
    monkeypatch.setattr(
        decoding, "open_image", lambda file: opened.add(file.parts[-3:-1]) or open_image(file)
    )
    run(data, small_learner(method="prototypes"), class_order=NAMES)
    assert given == [(False, {"ant"}), (True, {*NAMES[:2]}), (True, {*NAMES[:4]})]


def test_a_folders_run_resumes_is_started_from_and_notices_other_images(shapes, tmp_path):
    def stop(epoch):
        if epoch.task == 2:
            raise KeyboardInterrupt

    def again(**options):
        return run(root, small_learner(epochs=1, image_size=8), class_order=NAMES[::-1], **options)

    root, out = write_folder(tmp_path / "pets", shapes, lambda *a: 1 + a[2] % 3), tmp_path / "out"
    expected, epochs = again(), []
    with pytest.raises(KeyboardInterrupt):
        again(out=out, on_epoch=stop)
    resumed = again(out=out, on_epoch=epochs.append)
    assert figures(resumed) == figures(again(start_from=out, on_epoch=stop)) == figures(expected)
    assert [(e.task, e.loss) for e in epochs] == [
        (n, expected["steps"][n - 1]["loss"][0]) for n in (2, 3)
    ]
    own = {"backbone": small_backbone()}
    moved = shutil.copytree(root, tmp_path / "moved")
    assert uf.evaluate(out, ["knn"], data=(moved / "train", moved / "test"), **own) == resumed

    Image.new("RGB", (8, 8)).save(next((root / "train/ant").iterdir()))
    with pytest.raises(FileExistsError, match="another data_checksum"):
        again(out=out)
    with pytest.raises(ValueError, match="holds other images or labels"):
        uf.evaluate(out, ["knn"], data=root, **own)


def test_an_order_by_labels_or_by_names_is_one_run(tmp_path):
    keys = "x_train", "y_train", "x_test", "y_test", "class_names"
    data = dict(zip(keys, (TRAIN[0], TRAIN[1] + 10, TEST[0], TEST[1] + 10, NAMES), strict=True))
    order = np.array([5, 0, 3, 1, 2, 4])
    results = run(data, class_order=order + 10, out=tmp_path)
    config = results["config"]
    assert config["classes"] == [["fox", "ant"], ["dog", "bee"], ["cat", "eel"]]
    assert config["class_order"] == [*NAMES[order]] and config["order_seed"] is None
    assert run(data, class_order=[*NAMES[order]], out=tmp_path) == results
    assert uf.evaluate(tmp_path, ["knn"], data=data) == results
    with pytest.raises(FileExistsError, match="class_order"):
        run(data, class_order=NAMES, out=tmp_path)
    with pytest.raises(ValueError, match="other classes; it has first_task 2 and a class_order"):
        run(data, start_from=tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_order": range(6), "order_seed": 1993}, "order_seed is 1993; expected only one"),
        ({"class_order": [0, 1, 2, 3, 4]}, "lacks '5'; expected all 6"),
        ({"class_order": [0, 1, 2, 3, 4, 4]}, "repeats '4'"),
        ({"class_order": [0, 1, 2, 3, 4, -1]}, "has -1, which is no class"),
        ({"class_order": [0, True, 2, 3, 4, 5]}, "has True; expected a name or a whole number"),
        ({"class_order": "012345"}, "expected a list"),
        ({"class_order": {*range(6)}}, "expected a list"),
        ({"order_seed": [*range(6)]}, "order_seed is"),
        ({"on_epoch": "print"}, "on_epoch is 'print'"),
    ],
)
def test_a_wrong_option_is_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run((TRAIN, TEST), **options)


def test_a_recipe_states_an_order_and_a_cosine(tmp_path):
    (file := tmp_path / "r.toml").write_text('class_order = [5,4,3,2,1,"0"]\nschedule = "cosine"')
    recipe, rates = load_recipe(str(file)).replace(step_size=3, epochs=2, method="finetune"), []
    learner = recipe.make_learner(backbone=None, augment=False)
    results = run((TRAIN, TEST), learner, **recipe.run_arguments(), on_epoch=rates.append)
    assert results["config"]["classes"] == [["5", "4", "3"], ["2", "1", "0"]]
    assert [epoch.lr for epoch in rates] == pytest.approx([0.1, 0.05] * 2)
    file.write_text('class_order = "5, 4"')
    with pytest.raises(ValueError, match="class_order is '5, 4'; expected a list"):
        load_recipe(str(file))
