"""CSV, Parquet, pandas and Hugging Face tables."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import blobs, small_learner, task
from PIL import Image
from torch import nn

import ucl_fast as uf
from ucl_fast.cli import main
from ucl_fast.data.open import open_source

X, Y = blobs([0, 1], 20)
NAMES = np.array(["Größe", "None"])[Y].tolist()
CLEAN = "e0,e1,label\n0.5,-1e-3,cat\n2,3.25,007\n"


def contents(given):
    source = open_source(given)
    return source.read(slice(None), None).tolist(), source.labels().tolist()


def test_embeddings_in_every_kind_of_table(tmp_path):
    datasets = pytest.importorskip("datasets")
    listed = pd.DataFrame({"Embedding": list(X), "Label": NAMES})
    wide = pd.DataFrame(X).add_prefix("f_").assign(label=NAMES).iloc[:, ::-1]
    listed.to_parquet(tmp_path / "listed.parquet")
    listed.assign(Embedding=X.tolist()).to_csv(tmp_path / "listed.csv")
    wide.to_csv(tmp_path / "wide.csv", index=False, sep=";", decimal=",")
    split = datasets.Dataset.from_dict({"embedding": X, "label": NAMES})
    for given in (listed, wide, split, split.with_format("torch"), *tmp_path.iterdir()):
        assert contents(given) == (X.tolist(), NAMES)
        knn = uf.detectors.KNN(nn.Identity(), 2).fit(given)
        expected = uf.calibrate(uf.detectors.KNN(nn.Identity(), 2).fit([(X, Y)]), X)
        assert uf.calibrate(knn, given).threshold == expected.threshold


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n,,,,\n\n"),
        '"E0","E1","Label"\n"0.5","-0.001","cat"\n"2","3.25","007"',
    ],
)
def test_a_csv_as_people_save_it(tmp_path, text):
    (tmp_path / "a.csv").write_text(text, encoding="utf-8", newline="")
    assert contents(tmp_path / "a.csv") == ([[0.5, np.float32(-1e-3)], [2, 3.25]], ["cat", "007"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("utf-32"), "save it as CSV in UTF-8"),
        (CLEAN.replace("cat", "cat,tabby"), "4 cells in line 2, and 3 in line 1"),
        (CLEAN.replace("3.25", "n/a"), "no number in row 1"),
        (CLEAN.replace("cat", ""), "no label in row 0"),
        (CLEAN.replace("label", "kind"), "--label-column"),
        (CLEAN.replace("e1", "e0"), "name twice"),
        ("a,b,label\n1,2,3\n", "--input-column"),
        ("embedding,label\n[1 2],a\n[1],b\n", "1 values in row 1; expected 2"),
        ("path,label\na.png,x\n,y\n", "no path in row 1"),
        ("path,label\n", "no rows"),
        ("0.51,0.73,5,9\n1,2,3,4\n", "expected a first row that names"),
    ],
)
def test_a_csv_that_cannot_be_read_says_why(tmp_path, content, message):
    (tmp_path / "a.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ValueError, match=message):
        contents(tmp_path / "a.csv")


@pytest.mark.filterwarnings("error")
def test_columns_that_are_plainly_no_features_are_left_out_in_silence(tmp_path):
    ids = np.random.default_rng(0).permutation(len(X)) * 7
    others = {"image_id": ids, "photoID": ids, "n": range(len(X)), "fold": Y, "remark": "fine"}
    table = pd.DataFrame(X, index=ids).assign(y=Y, **others)
    table.to_csv(tmp_path / "a.csv")
    for given in (tmp_path / "a.csv", table, pd.read_csv(tmp_path / "a.csv")):
        np.testing.assert_array_equal(np.float32(contents(given)[0]), X)


@pytest.mark.parametrize("name", ["weight", "", "e0.1", "width_id"])
def test_numbers_beside_an_embedding_are_refused_until_the_inputs_are_named(tmp_path, name):
    table = pd.DataFrame(X).add_prefix("e").assign(label=Y, **{name: X[:, 0] + 0.5})
    table.to_csv(tmp_path / "a.csv", index=False)
    for given in (tmp_path / "a.csv", table):
        with pytest.raises(ValueError, match=r"may be part of the embedding.*column 'e\*'"):
            contents(given)
        np.testing.assert_array_equal(np.float32(contents(uf.Table(given, inputs="e*"))[0]), X)
    both = contents(uf.Table(table, inputs=["e*", name]))[0]
    np.testing.assert_array_equal(both, np.c_[X, X[:, 0] + 0.5])


def test_a_frame_with_no_labels_has_the_features_that_it_would_have_with_them():
    frame = pd.DataFrame(X).add_prefix("e")
    for given in (frame, frame.reset_index(), frame.assign(**{"Unnamed: 0": range(len(X))})):
        np.testing.assert_array_equal(open_source(given).read(slice(None), None), X)
    with pytest.raises(ValueError, match="not in the order of their numbers"):
        open_source(frame.iloc[:, ::-1])


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pd.DataFrame({"embedding": [None, [1, 2]]}), "no embedding in row 0"),
        (pd.DataFrame([["a", "b"]], columns=["path", "path"]), "a name twice"),
    ],
)
def test_a_frame_that_cannot_be_read_says_why(frame, message):
    with pytest.raises(ValueError, match=message):
        open_source(frame)


def test_a_path_whose_accents_are_stored_another_way(tmp_path):
    Image.new("RGB", (5, 4)).save(tmp_path / "café.png")
    (tmp_path / "a.csv").write_text("path\ncafe\N{COMBINING ACUTE ACCENT}.png\n", encoding="utf-8")
    assert open_source(tmp_path / "a.csv").image_shape() == (3, 4, 5)


@pytest.fixture
def files(shapes, tmp_path):
    images, labels = task(shapes, [0, 1])
    (tmp_path / "pictures").mkdir()
    paths = [f"pictures/{i}.png" for i in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        Image.fromarray(image).save(tmp_path / path)
    return images, labels, paths


def test_a_table_of_paths_on_the_command_line(files, tmp_path, monkeypatch):
    _, labels, paths = files
    table = pd.DataFrame({"Bild": [p.replace("/", "\\") for p in paths], "Art": labels * 5})
    table.to_csv(tmp_path / "list.csv", index=False)
    monkeypatch.chdir(tmp_path / "pictures")
    given = ["model", "../list.csv", "--input-column", "Bild"]
    assert (
        main(
            ["learn", *given, *["--label-column", "Art", "--backbone", "resnet32", "--epochs", "1"]]
        )
        == 0
    )
    assert uf.Learner.load("model").classes == [0, 5] and main(["predict", *given]) == 0
    assert pd.read_csv("predictions.csv")["file"].tolist() == paths


def test_a_hugging_face_split_of_images(files, tmp_path):
    datasets = pytest.importorskip("datasets")
    images, labels, paths = files
    features = datasets.Features(img=datasets.Image(), label=datasets.ClassLabel(names=["a", "b"]))
    split = datasets.Dataset.from_dict(
        {"img": [str(tmp_path / path) for path in paths], "label": labels}, features
    )
    expected, learner = (small_learner(method="prototypes") for _ in range(2))
    expected.learn(images, labels), learner.learn(split)
    assert learner.names == {0: "a", 1: "b"} and torch.equal(
        learner.head.weight, expected.head.weight
    )
    embedded = pd.DataFrame(
        {"image": [{"bytes": (tmp_path / p).read_bytes(), "path": None} for p in paths]}
    )
    embedded.to_parquet(tmp_path / "split.parquet")
    transformed = split.with_transform(lambda batch: {"img": [*map(np.array, batch["img"])]})
    for given in (split, tmp_path / "split.parquet", transformed):
        np.testing.assert_array_equal(learner.novelty(given), expected.novelty(images))
    with pytest.raises(ValueError, match=r"splits \['train'\]; give one"):
        learner.predict(datasets.DatasetDict(train=split))
    with pytest.raises(ValueError, match="give it a loader"):
        uf.detectors.KNN(nn.Identity()).fit(split)
