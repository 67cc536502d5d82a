"""A label means the same wherever it comes from, and a row has one class."""

import io
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import blob_learner, blobs, task
from image_folders import frozen, save_shapes

import ucl_fast as uf
from ucl_fast.cli import main

NO_BREAK = "\N{NO-BREAK SPACE}"
ODD_NAMES = ["1", "007", "NA", "=a", "'=a", " pad ", "id:12", "name:x", "junk", "-1", "A", "a"]


def named(names):
    """Returns a learner that knows the blobs 0, 1, ... under these labels."""
    learner, (x, y) = uf.Learner(backbone=None), blobs(range(len(names)), 30)
    for blob, label in enumerate(names):
        learner.learn(x[y == blob], label)
    return learner


def frame(labels, seed=1):
    """Returns five fresh rows for each blob in `labels`, under its label there."""
    x, y = blobs([*labels], 5, seed)
    return pd.DataFrame(x).add_prefix("e").assign(label=[labels[c] for c in y])


@pytest.fixture
def csv(tmp_path):
    def write(labels):
        frame(labels).to_csv(tmp_path / "a.csv", index=False)
        return tmp_path / "a.csv"

    return write


def test_numbered_folders_and_then_a_table_of_paths(shapes, tmp_path):
    learner, names = frozen(), {0: "1", 1: "2", 2: "3"}
    learner.learn(save_shapes(tmp_path / "first", shapes, names))
    files = sorted(save_shapes(tmp_path / "more", shapes, names, "test").glob("*/*"))
    table = pd.DataFrame({"path": files, "label": [file.parent.name for file in files]})
    table.to_csv(tmp_path / "more.csv", index=False)
    assert learner.evaluate(tmp_path / "more.csv").accuracy == 1
    assert learner.learn(tmp_path / "more.csv").labels.tolist() == [0] * 10 + [1] * 10 + [2] * 10
    assert learner.names == names


@pytest.mark.parametrize(
    ("known", "cells", "ids", "new"),
    [
        (["1", "2", "3"], {1: "2"}, [1], {}),
        (["1", "2", "3"], {0: "1.0", 3: "4.0"}, [0, 3], {3: "4"}),
        (["007", "042", "120"], {2: "120"}, [2], {}),
        (["007", "042", "120"], {0: "7", 1: "42"}, [0, 1], {}),
        (["cat", "big dog"], {0: "Cat", 1: f"big{NO_BREAK}dog "}, [0, 1], {}),
        (["cat", "big dog"], {0: "cat.", 1: "1"}, [0, 1], {}),
        (["caf\u00e9", "NA"], {0: "cafe\u0301", 1: "NA"}, [0, 1], {}),
        (["cat", "dog"], {2: "name:NA", 3: "None"}, [3, 2], {2: "None", 3: "NA"}),
        ([0, 1], {1: "1", 5: "5"}, [1, 5], {}),
        ([0, 1], {0: "0.000000000000000000e+00", 1: "1.0e+00"}, [0, 1], {}),
        ([0, 1], {1: "class 1", 2: "owl"}, [1, 2], {2: "owl"}),
        ([0, "0"], {0: "id:0", 1: "name:0"}, [0, 1], {}),
    ],
)
def test_cells_mean_the_learners_classes(csv, known, cells, ids, new):
    learner, path = named(known), csv(cells)
    before, judged = learner.names, learner.evaluate(path, accept=0.8)
    assert [*judged.classes] == [c for c in sorted(ids) if c in learner.classes]
    assert learner.learn(path).labels[::5].tolist() == ids and learner.names == before | new


@pytest.mark.parametrize(
    ("known", "cells", "message"),
    [
        ([0, 1], {0: "0", 1: "NA"}, r"no label in row 5.*'NA'"),
        ([0, 1], {0: "0", 1: "None"}, "no label in row 5"),
        ([0, 1], {1: "null"}, "no label in row 0"),
        ([0, 1], {0: "0", 1: "#DIV/0!"}, "no label in row 5"),
        (["cat", "dog"], {0: "cat", 1: "N/A"}, "write name:N/A if it is a class"),
        (["cat", "dog"], {2: "owl", 3: "Owl"}, "'owl' is also spelled 'Owl'"),
        (["1", "2", "3"], {0: "0", 1: "1"}, "0 may be the id of class '1'"),
        ([0, "0"], {0: "0"}, "write id:0 or name:0"),
        (["1.5", "2.5"], {0: "1.50"}, "1.50 may be class '1.5'"),
        (["cat", "dog"], {0: "cat", 2: "proposed 3"}, "give that export to accept --from"),
        (["sea $5", "dog"], {0: "sea _5"}, "may come from Label Studio"),
        ([0, 1], {0: "-1"}, "expected ids of 0 or more"),
    ],
)
def test_a_cell_that_may_mean_two_things_or_nothing_is_refused(csv, known, cells, message):
    learner = named(known)
    with pytest.raises(ValueError, match=message):
        learner.learn(csv(cells))
    assert len(learner.history) == len(known)


def test_a_column_of_numbers_is_read_as_a_whole(tmp_path):
    learner = named(["1", "2", "3"])
    frame({0: 1, 1: 2, 2: 3}).to_parquet(tmp_path / "names.parquet")
    for table in (tmp_path / "names.parquet", frame({0: 0, 1: 1, 2: 2}, 2)):
        assert learner.learn(table).labels[::5].tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="1 may be an id, or the class of that name"):
        learner.learn(some := frame({0: 1, 1: 2}, 3))
    some.to_parquet(tmp_path / "some.parquet")
    assert learner.evaluate(some, accept=0.8).accuracy == 1
    assert learner.learn(tmp_path / "some.parquet").labels[::5].tolist() == [0, 1]


def test_a_file_of_labels_is_read_as_a_files_own_labels_are(tmp_path):
    named(["1", "2", "3"]).save(model := tmp_path / "model")
    x, y = blobs(range(4), 5, 1)
    np.save(tmp_path / "x.npy", x), np.save(tmp_path / "y.npy", y + 1)
    assert main(["learn", str(model), f"{tmp_path}/x.npy", "--labels", f"{tmp_path}/y.npy"]) == 0
    learner = uf.Learner.load(model)
    assert learner.names[3] == "4" and learner.predict(x).tolist() == y.tolist()


def test_in_a_program_the_type_decides():
    learner = blob_learner()
    assert learner.learn(blobs([7], 20)[0], "2").classes == [5]
    assert learner.learn(blobs([2, 7], 1, 1)[0], [2, "2"]).labels.tolist() == [2, 5]
    found = learner.discover(blobs([8, 9], 20)[0])
    learner.accept(found, labels=["3"] * 20 + ["-2"] * 20)
    assert sorted(learner.names.values()) == ["-2", "2", "3"]


def test_ids_in_an_array_of_text_are_still_ids():
    learner = blob_learner()
    found = learner.discover(blobs([8, 9], 20)[0])
    labels = np.where(np.arange(40) < 20, "owl", found.labels.astype(str))
    assert learner.accept(found, labels=labels).labels[-1] == found.labels[-1]
    assert [*learner.names.values()] == ["owl"]


def test_a_name_in_another_case_is_refused_unless_both_come_together():
    learner, x = named(["cat", "big dog"]), blobs([0, 1], 1, 1)[0]
    for call in (learner.learn, learner.move, learner.evaluate):
        with pytest.raises(ValueError, match="'Cat' is nearly the name of class 0"):
            call(x, "Cat")
    assert learner.learn(x[1:], f"big{NO_BREAK}dog").labels.tolist() == [1]
    assert learner.learn(x, ["cat", "Cat"]).classes == [2]
    with pytest.raises(ValueError, match="class 1 is called"):
        learner.rename(0, "big  dog")
    with pytest.raises(ValueError, match="no label in row 1"):
        learner.learn(x, [0, "NA"])


def test_numbered_folders_mean_numbered_classes(shapes, tmp_path):
    learner = frozen()
    learner.learn(*task(shapes, [0, 1]))
    folders = save_shapes(tmp_path, shapes, {0: "0", 1: "1"}, "test")
    assert learner.learn(folders).classes == []
    learner.rename(0, "cat")
    with pytest.raises(ValueError, match="0 may be the id of class 'cat', or a new name"):
        learner.learn(folders)


def test_listed_names_beside_unnamed_ids_are_refused(tmp_path):
    learner, (x, y) = blob_learner(), blobs([0, 1], 5, 1)
    np.savez(tmp_path / "a.npz", x=x, y=y, class_names=["cat", "dog"])
    assert learner.evaluate(tmp_path / "a.npz").accuracy == 1
    with pytest.raises(ValueError, match="'cat' has the number 0 in its data set"):
        learner.learn(tmp_path / "a.npz")


def test_evaluate_takes_the_test_split_of_a_file_with_both(tmp_path):
    learner, arrays = blob_learner(), (*blobs(range(5), 80), *blobs(range(5), 3, 1))
    names = "x_train", "y_train", "x_test", "y_test"
    np.savez(tmp_path / "a.npz", **dict(zip(names, arrays, strict=True)))
    result = learner.evaluate(tmp_path / "a.npz")
    assert (result.n_known, result.n_learned_from) == (15, 0)


def test_all_of_a_class_under_another_label_moves():
    learner, (x, y) = blob_learner(), blobs(range(5), 80)
    assert learner.learn(x[y == 0], 7).classes == [7]
    assert learner.classes == [1, 2, 3, 4, 7] and learner.records().row.is_unique
    assert learner.history[-1].what.endswith("new class 7; emptied 0")


def test_rows_of_a_class_are_not_clustered_again():
    learner, x = blob_learner(), blobs([7, 8], 30)[0]
    first = learner.learn(x, n_classes=2)
    with pytest.raises(ValueError, match="60 of the 60 images are in classes already"):
        learner.learn(x, n_classes=2)
    again = learner.learn(np.concatenate([x[:3], blobs([9], 30)[0]]), n_classes=1)
    assert again.labels.tolist() == [*first.labels[:3], *[7] * 30] and again.copies == 3
    assert learner.records().row.is_unique


def test_a_row_that_comes_twice_has_one_class():
    learner, (x, y) = uf.Learner(backbone=None), blobs([0, 1], 10)
    assert learner.learn(np.r_[x, x[:1]], np.r_[y, 1]).labels[[0, -1]].tolist() == [1, 1]
    assert learner.records().groupby("row").label.nunique().max() == 1
    with pytest.raises(ValueError, match="every row of 'a' comes again under another label"):
        learner.learn(np.r_[x, x] + 1, ["a"] * 20 + ["b"] * 20)

    def by_turns(features, n_clusters):
        return np.arange(len(features)) % n_clusters

    learner = blob_learner(clusterer=by_turns)
    learner.learn(np.r_[x, x[1:2]] + 1, n_classes=2)
    assert learner.records().groupby("row").label.nunique().max() == 1


@pytest.mark.parametrize("names", [ODD_NAMES, ["1", "2", "3"], ["cat", "dog"], [0, 1, "1"]])
def test_tables_and_embeddings_that_we_wrote_read_back(tmp_path, names):
    learner, workspace = named([f"c{i}" for i in range(len(names))]), uf.Workspace(tmp_path)
    if isinstance(names[0], int):
        learner = named(names)
    for label, name in enumerate(names if isinstance(names[0], str) else []):
        learner.rename(label, name)
    learner.learn(blobs([18], 30)[0], n_classes=1)
    learner.save(tmp_path)
    x = blobs([*range(len(names)), 18], 3, 1)[0]
    predicted = workspace.predict(x, tmp_path / "predictions.csv", accept=0.8).labels.tolist()
    lines = (tmp_path / "predictions.csv").read_text("utf-8-sig")
    table = pd.read_csv(io.StringIO(lines), dtype=str, keep_default_na=False)[["class"]]
    table.join(pd.DataFrame(x).add_prefix("e")).to_csv(tmp_path / "back.csv", index=False)
    workspace.embed(tmp_path / "back.csv", tmp_path / "back.npz")
    for file in ("back.csv", "back.npz"):
        learned = workspace.load().learn(tmp_path / file)
        assert (learned.classes, learned.labels.tolist()) == ([], predicted)
    assert len({*predicted}) == len(names) + 1


def test_shared_folders_read_back(shapes, tmp_path):
    learner = uf.Learner(method="refine", epochs=6, holdout=0.3, image_size=8)
    learner.learn(*task(shapes, [0, 1, 2]))
    learner.rename(0, "a/b")
    learner.rename(1, "2")
    learner.save(tmp_path / "model")
    workspace, out = uf.Workspace(tmp_path / "model"), tmp_path / "out"
    batch = save_shapes(tmp_path / "batch", shapes, {0: "w", 1: "x", 2: "y"}, "test")
    workspace.share(out, batch, accept=0.9)
    shutil.move(next(out.glob("a_b/*")), out / "_junk")
    learned, files = learner.learn(out), uf.ImageFolder(out).files
    ids = {"a_b": 0, "2": 1, "class 2": 2, "_novel": -1, "_junk": -1}
    assert learned.classes == [] and {*learned.labels} == {-1, 0, 1, 2}
    assert learned.labels.tolist() == [ids[file.parts[0]] for file in files]
