"""The commands over a saved learner."""

import csv
import html
from pathlib import Path

import numpy as np
import pytest
from helpers import blobs, task
from PIL import Image

import ucl_fast as uf
from ucl_fast.cli import main


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = blobs(range(5), 60)
    np.savez("known.npz", x=x, y=y, class_names=["a", "b", "c", "d", "[bold]e"])
    np.save("mixed.npy", np.concatenate([blobs(range(5), 5, 1)[0], blobs([7, 7, 8], 20)[0]]))


def rows_of(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_the_loop_on_image_folders(shapes, capsys):
    for classes, split, place in [([0, 1, 2, 3], "train", "known/<i>{}"), ([4], "train", "mixed")]:
        for index, (image, label) in enumerate(zip(*task(shapes, classes, split), strict=True)):
            Path(place.format(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(Path(place.format(label), f'={index}"<b>.png'))
    Path("mixed/broken.jpg").touch()
    options = "--backbone resnet32 --method refine --image-size 8 --epochs 6 --holdout 0.25"
    assert main(["learn", "model", "known", *options.split()]) == 0
    assert main(["discover", "model", "mixed"]) == 1 and "broken.jpg" in capsys.readouterr().err
    assert main(["discover", "model", "mixed", "--skip-unreadable"]) == 0
    assert "warning: skipped unreadable images in mixed: broken.jpg" in capsys.readouterr().err
    page = Path("model/discovery.html").read_text(encoding="utf-8")
    assert "<b>" not in page and "<i>" not in page and page.count("data:image/jpeg") >= 20
    assert "Class 4" in page and f"Nearest known class: {html.escape('<i>')}" in page
    assert main(["accept", "model", "--name", "4=@new"]) == 0
    assert main(["predict", "model", "mixed", "--skip-unreadable"]) == 0
    rows = rows_of("predictions.csv")
    assert len(rows) == 24 and rows[0]["file"] == "'=0\"<b>.png"
    assert {row["class"] for row in rows} == {"'@new"}


def test_the_loop_on_embeddings(capsys):
    assert main(["learn", "model", "known.npz"]) == 0 and "[bold]e" in capsys.readouterr().out
    before = Path("model/learner.json").read_bytes()
    assert main(["discover", "model", "mixed.npy"]) == 0
    assert Path("model/learner.json").read_bytes() == before
    assert [row["class"] for row in rows_of("model/discovery.csv")[-21:-19]] == ["5", "6"]
    assert main(["accept", "model", "5", "--name", "6=left out"]) == 1
    assert Path("model/learner.json").read_bytes() == before
    assert main(["accept", "model", "5"]) == 0
    edits = ["--drop", "d", "--merge", "b=a", "--name", "5=x=y"]
    assert main(["classes", "model", *edits]) == 0
    learner = uf.Learner.load("model")
    assert learner.names == {0: "a", 2: "c", 4: "[bold]e", 5: "x=y"}
    assert main(["predict", "model", "mixed.npy", "--out", "p.csv"]) == 0
    rows, decided = rows_of("p.csv"), learner.decide("mixed.npy")
    assert [row["class"] for row in rows] == [learner.names[c] for c in decided.labels]
    assert [row["decision"] == "novel" for row in rows] == decided.is_novel.tolist()
    assert [float(row["novelty"]) for row in rows] == pytest.approx(decided.scores, rel=1e-6)
    explained = learner.explain("mixed.npy")
    assert list(rows[0]) == ["file", "class", "novelty", "decision", "p_value", "runner_up"]
    assert [float(row["p_value"]) for row in rows] == pytest.approx(explained.p_values, rel=1e-6)
    assert [row["runner_up"] for row in rows] == [learner.names[c] for c in explained.runners_up]


def test_a_class_that_trickles_in_is_watched_and_then_proposed(capsys):
    for week in (1, 2):
        np.save(
            f"{week}.npy", np.concatenate([blobs(range(5), 5, week)[0], blobs([9], 10, week)[0]])
        )
    assert main(["learn", "model", "known.npz"]) == main(["discover", "model", "1.npy"]) == 0
    said = capsys.readouterr().out
    assert "Watch list" in said and "The batch is searched again with the next one" in said
    assert "Watch list" in Path("model/discovery.html").read_text(encoding="utf-8")
    assert main(["accept", "model"]) == main(["discover", "model", "2.npy"]) == 0
    assert "warning" not in capsys.readouterr().err
    assert "From the pool: 10 rows" in Path("model/discovery.html").read_text(encoding="utf-8")
    assert [row["class"] for row in rows_of("model/discovery.csv")[25:]] == ["5"] * 20
    assert main(["accept", "model"]) == 0
    assert (uf.Learner.load("model").predict(blobs([9], 10, 3)[0]) == 5).all()


def test_each_command_is_one_change_that_undo_takes_back(capsys):
    np.save("some.npy", blobs(range(5), 60)[0][:3])
    np.save("next.npy", blobs([11], 30)[0])
    assert main(["learn", "model", "known.npz", "--undo-depth", "9", "--pool", "500"]) == 0
    assert main(["discover", "model", "mixed.npy"]) == 0
    commands = [
        "reject model 6 --junk",
        "accept model 5 --name 5=new --name a=old",
        "observe model next.npy",
        "move model some.npy --to b",
        "remove model some.npy",
        "classes model --drop c --merge d=b --split new=3 --name old=a",
    ]

    def state():
        learner = uf.Learner.load("model")
        return learner.names, learner.classes, learner.records().to_dict("list")

    states = [state()]
    for command in commands:
        assert main(command.split()) == 0 and state() != states[-1]
        states.append(state())
    assert len({*states[-1][1]}) == len({*states[-2][1]})  # two went, and two came of the split
    capsys.readouterr()
    assert main(["history", "model"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 7 and lines[-1].endswith("drop c; merge d=b; split new=3; name old=a")
    for before in states[-2::-1]:
        assert main(["undo", "model"]) == 0 and state() == before


@pytest.mark.parametrize("command", ["accept", "discover mixed.npy", "observe mixed.npy"])
def test_work_on_the_review_page_is_not_passed_over(command, monkeypatch, capsys):
    assert main(["learn", "model", "known.npz"]) == main(["discover", "model", "mixed.npy"]) == 0
    discarded = []
    monkeypatch.setattr("ucl_fast.workspace.draft.has_edits", lambda _: True)
    for name in ("discard", "discard_steps"):
        monkeypatch.setattr(f"ucl_fast.workspace.draft.{name}", discarded.append)
    verb, *rest = command.split()
    assert main([verb, "model", *rest]) == 1 and not discarded
    assert "the review page has work" in capsys.readouterr().err
    assert main([verb, "model", *rest, "--discard-edits"]) == 0 and discarded == [Path("model")]


def test_evaluate_prints_its_figures_and_writes_a_page(capsys):
    x, y = blobs([0, 1, 7], 10, 5)
    np.savez("test.npz", x=x, y=np.array([*"abcdefgh"])[y])
    assert main(["learn", "model", "known.npz"]) == main(["evaluate", "model", "test.npz"]) == 0
    for shown in (capsys.readouterr().out, Path("model/evaluation.html").read_text("utf-8")):
        assert "Accuracy: 100.0%" in shown and "Flagged as novel: 100.0%" in shown


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("learn model mixed.npy", "the input has no labels"),
        ("learn model mixed.npy --n-classes 999", "at most the 85"),
        ("learn model mixed.npy --n-classes 2 --seed 3", "another seed (0 there, 3 here)"),
        ("learn model mixed.npy --labels known.npz", "known.npz cannot be read"),
        ("learn other known.npz --backbone vgg", "backbone is 'vgg'"),
        ("learn other known.npz --backbone resnet32", "float32 of shape (300, 32)"),
        ("predict other mixed.npy", "other holds no saved learner"),
        ("regroup other --fineness 1", "other holds no saved learner"),
        ("regroup model --fineness 1", "run discover first"),
        ("discover other mixed.npy --fineness 9", "fineness is 9"),
        ("observe other mixed.npy --backbone vgg", "backbone is 'vgg'"),
        ("discover model mixed.npy --seed 3", "another seed (0 there, 3 here)"),
        ("discover model nowhere", "nowhere does not exist"),
        ("accept model", "run discover first"),
        ("predict model mixed.npy --out mixed.npy", "expected a .csv"),
        ("predict model mixed.npy --accept 95", "accept is 95"),
        ("learn model known.npz --pool 7", "another pool"),
        ("accept model 5 --none", "one or the other"),
        ("accept model --missing drop", "expected 'keep' or 'leave-out'"),
        ("move model mixed.npy --to 99", "say name:99"),
        ("share model other", "run discover first"),
        ("share model other --predict mixed.npy", "85 of the images have no file"),
        ("share model other --format coco", "expected one of folders"),
        ("embed model known.npz --out x.npy", "expected a .npz"),
        ("evaluate model", "expected evaluate MODEL IMAGES"),
        ("evaluate model known.npz --detector energy", "for a run's folder alone"),
        ("classes model --name tiger", "'tiger' has no '='"),
        ("classes model --drop a --name 9=x", "there is no class '9'"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(capsys, command, message):
    main(["learn", "model", "known.npz"])
    before, _ = Path("model/learner.json").read_bytes(), capsys.readouterr()
    assert main(command.split()) == 1 and not Path("other").exists()
    line = capsys.readouterr().err.splitlines()[-1]
    assert line.startswith("ucl-fast: error:") and message in line
    assert Path("model/learner.json").read_bytes() == before


def test_a_number_that_is_both_an_id_and_a_name(capsys):
    x, y = blobs([1, 2, 10], 1)  # too few for a threshold
    np.savez("numbered.npz", x=x, y=y.astype(str))
    assert main(["learn", "model", "numbered.npz"]) == 0
    assert main(["classes", "model", "--drop", "2"]) == 0  # both mean one class
    assert main(["classes", "model", "--drop", "1"]) == 1
    assert "say id:1 or name:1" in capsys.readouterr().err
    assert main(["classes", "model", "--name", "name:1=one"]) == 0
    assert main(["predict", "model", "numbered.npz"]) == 0
    assert "decisions are left empty" in capsys.readouterr().err
    assert [(row["class"], row["decision"]) for row in rows_of("predictions.csv")[::2]] == [
        ("one", ""),
        ("10", ""),
    ]


def test_two_predictions_to_one_file_both_end_well(monkeypatch):
    assert main(["learn", "model", "known.npz"]) == 0
    others = [["predict", "model", "known.npz"]]
    monkeypatch.setattr("os.fsync", lambda _: others and main(others.pop()))
    assert main(["predict", "model", "mixed.npy"]) == 0
    assert len(rows_of("predictions.csv")) == len(np.load("mixed.npy"))
