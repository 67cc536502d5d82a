"""NumPy's files and vectors of labels are read, or refused with the remedy."""

import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import blobs

import ucl_fast as uf
from ucl_fast import detectors
from ucl_fast.data import arrays


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["cat", "dog", np.nan], dtype=object),
        np.array(["cat", "dog", np.nan]),
        ["cat", "dog", float("nan")],
        ["cat", "dog", None],
        ["cat", "dog", " "],
        pd.Series(["cat", "dog", None], dtype="string"),
        pd.Series(["cat", "dog", None], dtype="category"),
        pd.Series([0, 1, None], dtype="Int64"),
        np.ma.masked_equal([0, 1, 2], 2),
        torch.tensor([0, 1, torch.nan]),
    ],
    ids=lambda labels: type(labels).__name__,
)
def test_a_missing_label_is_named(labels):
    x = blobs([0, 1, 2], 1)[0]
    for entry in (uf.Learner(backbone=None).learn, detectors.NearestMean(None).fit_features):
        with pytest.raises(ValueError, match="has no label in row 2"):
            entry(x, labels)


def test_a_pandas_column_of_names():
    x, y = blobs([0, 1], 20)
    names = pd.Series(np.array(["dog", "cat"])[y], index=np.arange(40)[::-1], dtype="category")
    learner = uf.Learner(backbone=None)
    learner.learn(pd.DataFrame(x), names)
    assert [learner.names[label] for label in learner.predict(x)] == names.tolist()
    by_name, by_id = (detectors.Mahalanobis(None).fit_features(x, given) for given in (names, y))
    np.testing.assert_allclose(by_name.predict_features(x), by_id.predict_features(x), rtol=1e-5)


def test_an_npz_of_objects_is_refused_with_the_remedy(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones((2, 3)), y=np.array(["a", "b"], dtype=object))
    with pytest.raises(ValueError, match=r"Python objects.*np.array\(column, dtype=str\)"):
        uf.Learner(backbone=None).learn(tmp_path / "a.npz")


def test_what_is_past_a_limit_is_refused_under_a_cap_on_memory(python, tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "images/huge.pbm").write_bytes(b"P4 60000 60000 " + bytes(100))
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        archive.writestr("x.npy", b"")
        archive.infolist()[0].file_size = arrays.MAX_UNPACKED + 2**30
    with (
        zipfile.ZipFile(tmp_path / "lying.npz", "w") as archive,
        archive.open("x.npy", "w") as file,
    ):
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**9, 100)}
        np.lib.format.write_array_header_1_0(file, header)
    printed = python("""
import resource
from ucl_fast.data.open import open_source
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29,) * 2)
for name in ("images", "huge.npz", "lying.npz"):
    try:
        open_source(name)
    except ValueError as error:
        print(error)
""").splitlines()
    assert "huge.pbm (Image size (3600000000 pixels) exceeds limit" in printed[0]
    assert "65 GB, past the limit of 64 GB" in printed[1] and "lying.npz:x cannot be" in printed[2]


def test_numpy_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (x, y), learner = blobs([0, 1], 10), uf.Learner(backbone=None)
    np.savez("both.npz", x_train=x, y_train=y, x_test=x[::-1], class_names=["cat", "dog"])
    np.savez_compressed("one.npz", x)
    np.save("rows.npy", np.asfortranarray(x, dtype=">f8"))
    np.save("objects.npy", np.array([{}]))
    learner.learn("both.npz")
    assert learner.names == {0: "cat", 1: "dog"}
    for name, expected in [("one.npz", y), ("rows.npy", y), ("both.npz:x_test", y[::-1])]:
        assert learner.predict(name).tolist() == expected.tolist()
    (tmp_path / "cut.npy").write_bytes((tmp_path / "rows.npy").read_bytes()[:200])
    (tmp_path / "a.png").touch()
    for name, message in [
        ("both.npz", "holds x_train, y_train, x_test, class_names; say which"),
        ("objects.npy", "objects.npy cannot be read"),
        ("cut.npy", "cut.npy cannot be read"),
        ("a.png", "an image, and this learner has no backbone"),
        ("gone", "gone does not exist"),
    ]:
        with pytest.raises((ValueError, OSError), match=message):
            learner.predict(name)


def test_a_second_input_that_counts_its_named_classes_from_0(tmp_path):
    learner = uf.Learner(backbone=None)
    for classes, names in (([0, 1], ["cat", "dog"]), ([2, 3], ["owl", "fox"])):
        x, y = blobs(classes, 5)
        np.savez(tmp_path / "task.npz", x=x, y=y % 2, class_names=names)
        learner.learn(tmp_path / "task.npz")
    assert [learner.names[c] for c in learner.predict(x)[::5]] == ["owl", "fox"]
