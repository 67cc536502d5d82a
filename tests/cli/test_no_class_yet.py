"""The commands on a folder that holds no learner, and on a learner that knows no class."""

import json
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from helpers import blobs
from PIL import Image

import ucl_fast as uf
from ucl_fast.cli import main


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = blobs(range(4), 30)
    np.save("batch.npy", x)
    np.savez("labelled.npz", x=x, y=y)


def run(*commands):
    for command in commands:
        assert main(command.split()) == 0, command


@pytest.mark.parametrize(
    "command",
    ["discover new batch.npy", "observe new batch.npy", "learn new batch.npy --n-classes 4"],
)
def test_a_new_learner_takes_its_options_and_is_announced_once(command, capsys):
    run(f"{command} --pool 300 --seed 3")
    assert f"Made a new learner in {Path('new').resolve()}" in capsys.readouterr().out
    if command.startswith("discover"):
        assert uf.Learner.load("new").classes == []
        run("accept new")
    learner, (x, y) = uf.Learner.load("new"), blobs(range(4), 10, 1)
    assert [learner.config[key] for key in ("pool", "seed", "backbone")] == [300, 3, None]
    assert len({*zip(y, learner.predict(x), strict=True)}) == len(learner.classes) == 4
    run("discover new batch.npy --seed 3")
    assert "new learner" not in capsys.readouterr().out


def test_the_table_and_the_page_have_no_scores_and_edits_are_taken(capsys):
    run("discover new batch.npy")
    for shown in (capsys.readouterr().out, Path("new/discovery.html").read_text("utf-8")):
        assert "No class was known" in shown and "Nearest" not in shown and "nan" not in shown
    table = pandas.read_csv("new/discovery.csv", dtype=str, keep_default_na=False)
    assert {*table[["novelty", "p_value", "runner_up"]].to_numpy().flat} == {""}
    table.loc[:29, "class"] = "first"
    table.to_csv("new/discovery.csv", index=False)
    run("accept new")
    learner = uf.Learner.load("new")
    assert {learner.names[c] for c in learner.predict(blobs([0], 10, 1)[0])} == {"first"}


@pytest.mark.parametrize(
    "start",
    [
        ["discover new batch.npy"],
        ["discover new batch.npy", "accept new --none"],
        ["observe new batch.npy", "undo new"],
        ["learn new labelled.npz", "undo new"],
    ],
    ids=", ".join,
)
def test_each_command_works_or_says_why_not(start, capsys):
    run(*start)
    before = Path("new/learner.json").read_bytes()
    for command in [
        "predict new batch.npy",
        "share new out --predict batch.npy",
        "evaluate new labelled.npz",
        "rebuild new out",
        "move new batch.npy --to cat",
        "classes new --name 0=cat",
    ]:
        assert main(command.split()) == 1 and "knows no class yet" in capsys.readouterr().err
    assert Path("new/learner.json").read_bytes() == before and not Path("out").exists()
    run("classes new", "history new", "embed new batch.npy")
    assert "knows no class yet" in capsys.readouterr().out
    assert np.load("embeddings.npz")["x"].shape == (120, 32)
    run("discover new batch.npy", "regroup new --fineness 0.5", "reject new 0", "accept new")
    assert len(uf.Learner.load("new").classes) == 3


def test_a_batch_of_another_kind_does_not_replace_the_one_that_waits(capsys):
    np.save("narrow.npy", blobs(range(4), 30)[0][:, :24])
    run("discover new batch.npy")
    assert main(["discover", "new", "narrow.npy"]) == 1
    assert "have 24 values; expected 32" in capsys.readouterr().err
    run("accept new", "predict new batch.npy")
    assert pandas.read_csv("predictions.csv")["class"].nunique() == 4


def test_images_are_shown_shared_and_sorted(capsys, monkeypatch):
    timm, name = pytest.importorskip("timm"), "test_vit.r160_in1k"
    torch.manual_seed(0)
    weights = timm.create_model(name).state_dict()
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", lambda *_, **__: weights)
    Path("photos").mkdir()
    random = np.random.default_rng(0)
    for number, pattern in enumerate(random.uniform(0, 255, (3, 16, 16, 3)).repeat(20, 0)):
        pixels = (pattern + random.normal(0, 25, pattern.shape)).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(f"photos/{number:02}.png")
    assert main(["discover", "new", "photos", "--backbone", "resnet32"]) == 1
    assert "frozen" in capsys.readouterr().err and not Path("new").exists()
    run(f"discover new photos --backbone timm:{name} --image-size 32 --min-size 8")
    run("regroup new --fineness -0.5")
    page = Path("new/discovery.html").read_text("utf-8")
    assert "New classes in photos" in page and page.count("data:image/jpeg") >= 24
    run(
        "share new sorted",
        "share new fifty --format fiftyone",
        "share new ls --format label-studio",
    )
    for file in ("fifty/labels.json", "ls/tasks.json"):
        text = Path(file).read_text()
        json.loads(text, parse_constant=pytest.fail)
        assert "proposal_confidence" in text and "novelty" not in text
    Path("sorted/mine").mkdir()
    for number in range(20):
        next(Path("sorted").glob(f"*/{number:02}.png")).rename(f"sorted/mine/{number:02}.png")
    run("accept new --folders sorted")
    assert [*uf.Learner.load("new").names.values()] == ["mine"]
