"""Parquet files, and folders of Parquet parts."""

import numpy as np
import pandas as pd
import pytest
from helpers import blobs
from PIL import Image

import ucl_fast as uf
from ucl_fast.cli import main
from ucl_fast.data.folders import SkippedFilesWarning
from ucl_fast.data.open import open_source

datasets = pytest.importorskip("datasets")
X, Y = blobs([0, 1], 24)
FRAME = pd.DataFrame({"embedding": list(X), "label": Y})


def write(path, rows=slice(None), names=("dog", "cat")):
    """Writes these rows as Hugging Face `datasets` does."""
    path.parent.mkdir(parents=True, exist_ok=True)
    split = datasets.Dataset.from_dict({"embedding": X[rows], "label": Y[rows]})
    split.cast_column("label", datasets.ClassLabel(names=list(names))).to_parquet(path)


def contents(given):
    source = open_source(given)
    return source.read(slice(None), None).tolist(), source.labels().tolist(), source.class_names


def test_a_file_and_a_folder_of_parts_keep_their_class_names(tmp_path):
    write(tmp_path / "one.parquet")
    for part in range(12):
        write(tmp_path / f"parts/part-{part}.parquet", slice(4 * part, 4 * part + 4))
    write(tmp_path / "parts/_temporary/part-0.parquet")
    (tmp_path / "parts/README.md").write_text("Animals")
    for given in (tmp_path / "one.parquet", tmp_path / "parts", uf.Table(tmp_path / "parts")):
        assert contents(given) == (X.tolist(), Y.tolist(), ["dog", "cat"])
        learner = uf.Learner(backbone=None)
        learner.learn(given)
        assert learner.names == {0: "dog", 1: "cat"}


def test_the_commands_read_one_split_of_a_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "set/data/train-00000-of-00002.parquet", slice(0, None, 2))
    write(tmp_path / "set/data/train-00001-of-00002.parquet", slice(1, None, 2))
    assert main(["learn", "model", "set", "--label-column", "label"]) == 0
    assert uf.Learner.load("model").names == {0: "dog", 1: "cat"}
    write(tmp_path / "set/data/test-00000-of-00001.parquet", slice(0, None, 4))
    assert main(["predict", "model", "set"]) == 1 and "set:train" in capsys.readouterr().err
    assert main(["predict", "model", "set:test"]) == main(["evaluate", "model", "set:test"]) == 0
    assert pd.read_csv("predictions.csv")["class"].tolist() == [["dog", "cat"][y] for y in Y[::4]]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("train", "test", "splits test, train"),
        ("train/0", "val/0", "splits train, val"),
        ("split=train/0", "split=test/0", "splits test, train"),
        ("cifar_train", "cifar_TestSet", "splits test, train"),
        ("all", "test", "splits other, test"),
        ("train-00000-of-00001", "extra-00000-of-00001", "splits extra, train"),
        ("en/train-00000-of-00001", "fr/train-00000-of-00001", "holds the subsets"),
    ],
)
def test_splits_are_not_mixed(tmp_path, first, second, message):
    write(tmp_path / f"{first}.parquet"), write(tmp_path / f"{second}.parquet")
    with pytest.raises(ValueError, match=message):
        open_source(tmp_path)


def test_parts_that_are_not_of_one_table_are_refused(tmp_path):
    write(tmp_path / "0.parquet"), write(tmp_path / "1.parquet", names=("cat", "dog"))
    with pytest.raises(ValueError, match="differ in their class names"):
        open_source(tmp_path)
    FRAME.drop(columns="label").to_parquet(tmp_path / "1.parquet")
    with pytest.raises(ValueError, match="differ in the columns 'label'"):
        open_source(tmp_path)
    (tmp_path / "1.parquet").write_bytes(b"PAR1")
    with pytest.raises(ValueError, match=r"cannot be read.*1\.parquet"):
        open_source(tmp_path)


def test_labels_that_are_in_the_names_of_folders(tmp_path):
    names = np.array(["sports car", "train"])[Y].tolist()
    FRAME.assign(label=names).to_parquet(tmp_path / "set.parquet", partition_cols=["label"])
    rows, labels, _ = contents(tmp_path / "set.parquet")
    assert sorted(zip(rows, labels, strict=True)) == sorted(zip(X.tolist(), names, strict=True))


@pytest.mark.parametrize("path", ["a.png", "../a.png"])
def test_the_paths_in_a_folder_of_parts(tmp_path, path):
    Image.new("RGB", (5, 4)).save(tmp_path / "a.png")
    (tmp_path / "parts").mkdir()
    pd.DataFrame({"path": [path]}).to_parquet(tmp_path / "parts/0.parquet")
    assert open_source(tmp_path / "parts").image_shape() == (3, 4, 5)


@pytest.mark.parametrize("name", ["a.png", "no_suffix"])
def test_a_folder_of_images_with_a_parquet_file_is_one_of_images(tmp_path, name):
    write(tmp_path / "metadata.parquet")
    (tmp_path / "cat").mkdir()
    Image.new("RGB", (4, 4)).save(tmp_path / "cat" / name, "PNG")
    with pytest.warns(SkippedFilesWarning, match="metadata.parquet"):
        assert open_source(tmp_path).files == [f"cat/{name}"]
