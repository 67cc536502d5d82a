"""Images are shared as folders and for other tools, and sorted folders are read back."""

import json
import shutil
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import task
from PIL import Image

import ucl_fast as uf
from ucl_fast.cli import main

NAMES = {0: "../a/b", 1: "..\\a\\b", 2: "CON", 3: '$<b>"é'}
FOLDERS = {0: "_._a_b", 1: "_._a_b~2", 2: "_CON", 3: "$_b__é"}


def save(folder, images):
    folder.mkdir(parents=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{index}.png")


@pytest.fixture(scope="module")
def made(shapes, tmp_path_factory):
    """Every folder of the batch has a 0.png."""
    root = tmp_path_factory.mktemp("shared")
    for label in range(4):
        save(root / f"known/{label}", task(shapes, [label])[0])
        save(root / f"batch/old {label}", task(shapes, [label], "test")[0][:3])
    save(root / "batch/new", task(shapes, [4])[0])
    workspace = uf.Workspace(root / "model")
    settings = {"backbone": "resnet32", "method": "refine", "image_size": 8, "epochs": 6}
    workspace.learn(root / "known", holdout=0.25, **settings)
    with workspace.editing() as learner:
        for label, name in NAMES.items():
            learner.rename(label, name)
    found = workspace.discover(root / "batch")[1]
    assert found.new_classes == [4]
    return root, found


@pytest.fixture
def root(made, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(made[0], tmp_path / "moved"))
    return Path.cwd()


def copy_of(original, out="out"):
    (copy,) = (p for p in Path(out).glob("*/*") if p.read_bytes() == original.read_bytes())
    return copy


def move(original, folder, name=None):
    Path("out", folder).mkdir(exist_ok=True)
    copy = copy_of(original)
    copy.rename(Path("out", folder, name or copy.name))


def held(file):
    learner = uf.Learner.load("model")
    record = learner.records().set_index("file").loc[str(file)]
    return learner.names.get(record.label, record.label) if record.label >= 0 else record.status


def test_a_discovery_as_folders_and_back(root, made, capsys):
    assert main(["share", "model", "out"]) == 0
    expected = {*FOLDERS.values(), "proposed 4", "_novel", "_junk", ".ucl-fast.json"}
    assert {path.name for path in Path("out").iterdir()} == expected
    assert len({path.name for path in Path("out").glob("*/*")}) == 36
    members = [root / "batch" / made[1].files[row] for row in made[1].members[4]]
    assert {copy_of(file).parent.name for file in members} == {"proposed 4"}
    move(members[0], FOLDERS[1])
    move(members[1], "_junk", "renamed.png")
    move(members[2], "_novel")
    move(root / "batch/old 2/0.png", FOLDERS[0])
    move(members[3], "2024")
    copy_of(members[4]).unlink()
    assert main(["correct", "model", "out"]) == 1 and "use accept" in capsys.readouterr().err
    assert main(["accept", "model", "--folders", "out"]) == 1
    assert "lacks 1 of" in capsys.readouterr().err
    assert main(["accept", "model", "--folders", "out", "--missing", "leave-out"]) == 0
    assert [*map(held, members[:6])] == [NAMES[1], "junk", "pool", "2024", "pool", 4]
    assert held(root / "batch/old 2/0.png") == NAMES[0]


def test_a_folders_name_names_its_proposal(root, capsys):
    assert main(["share", "model", "out"]) == 0
    Path("out/proposed 4").rename("out/proposed 4 = castle")
    assert main(["learn", "model", "out"]) == 1 and "accept --folders" in capsys.readouterr().err
    assert main(["accept", "model", "--folders", "out"]) == 0
    assert uf.Learner.load("model").names == NAMES | {4: "castle"}


def test_predictions_as_folders_and_back(root, capsys):
    assert main(["share", "model", "out", "--predict", str(root / "batch"), "--link"]) == 0
    assert copy_of(root / "batch/new/0.png").parent.name == "_novel"
    before = uf.Learner.load("model").history
    assert main(["correct", "model", "out"]) == 0 and "No image" in capsys.readouterr().out
    files = [root / "batch" / name for name in ("new/0.png", "old 1/0.png", "old 3/0.png")]
    for file, folder in zip(files, ("tiger", FOLDERS[2], "_junk"), strict=True):
        move(file, folder)
    assert main(["correct", "model", "out"]) == 0
    assert [*map(held, files)] == ["tiger", "CON", "junk"]
    assert uf.Learner.load("model").history[:-1] == before


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda file: shutil.copy(file, "out/_junk"), "keep one of the two"),
        (lambda file: file.rename("out/loose.png"), "loose.png: expected it directly in a class"),
        (lambda _: Image.new("RGB", (8, 8)).save("out/_junk/x.png"), "none of the images"),
        (lambda _: Path("out/.ucl-fast.json").unlink(), "has no .ucl-fast.json"),
    ],
)
def test_folders_that_cannot_be_honoured_are_refused(root, capsys, mistake, cause):
    assert main(["share", "model", "out"]) == 0
    mistake(copy_of(root / "batch/new/0.png"))
    assert main(["accept", "model", "--folders", "out"]) == 1 and cause in capsys.readouterr().err
    assert uf.Learner.load("model").classes == [0, 1, 2, 3]


def test_sharing_replaces_nothing_and_leaves_no_part(root, monkeypatch, capsys):
    assert main(["share", "model", "model"]) == 1 and "no empty folder" in capsys.readouterr().err
    monkeypatch.setattr("shutil.copyfile", lambda *_: Path("nowhere").read_bytes())
    assert main(["share", "model", "out"]) == 1
    assert {path.name for path in Path().iterdir()} == {"model", "known", "batch"}


def test_label_studio(root, made):
    assert main(["share", "model", "out", "--format", "label-studio"]) == 0
    config = ElementTree.parse("out/config.xml")
    choices = [choice.get("value") for choice in config.iter("Choice")]
    assert choices == [*[*NAMES.values()][:3], '_<b>"é', "proposed 4", "novel", "junk"]
    assert [c.get("alias") for c in config.iter("Choice") if c.get("alias")] == [NAMES[3]]
    tasks = json.loads(Path("out/tasks.json").read_text())
    for own, label in zip(tasks, made[1].labels, strict=True):
        image = unquote(own["data"]["image"].removeprefix("/data/local-files/?d="))
        assert Path("out", image).read_bytes() == Path(own["data"]["file"]).read_bytes()
        assert own["predictions"][0]["result"] == [
            {
                "from_name": config.find("Choices").get("name"),
                "to_name": config.find("Image").get("name"),
                "type": "choices",
                "value": {"choices": [(NAMES | {4: "proposed 4", -1: "novel"})[label]]},
            }
        ]


def test_fiftyone(root, made):
    assert main(["share", "model", "out", "--format", "fiftyone"]) == 0
    titles = NAMES | {4: "proposed 4", -1: "novel"}
    written = json.loads(Path("out/labels.json").read_text())
    for (stem, own), label in zip(written["labels"].items(), made[1].labels, strict=True):
        original = Path(own["attributes"]["file"])
        assert Path("out/data", f"{stem}.png").read_bytes() == original.read_bytes()
        assert written["classes"][own["label"]] == titles[label]


def test_learn_reads_what_embed_writes(root, capsys):
    assert main(["embed", "model", str(root / "known")]) == 0
    with np.load("embeddings.npz") as written:
        assert written["files"][24] == "1/0.png" and written["y"][24] == "1"
        alone = uf.Learner.load("model").embed(root / "known/1/0.png")
        np.testing.assert_allclose(written["x"][24], alone[0], atol=1e-4)
    assert main(["learn", "other", "embeddings.npz"]) == 0
    assert uf.Learner.load("other").names == {label: str(label) for label in range(4)}
    assert main(["embed", "other", "embeddings.npz:x"]) == 1
    assert main(["embed", "model", str(root / "batch/new")]) == 0
    assert sorted(np.load("embeddings.npz")) == ["files", "x"]
    assert "warning" not in capsys.readouterr().err


def test_move_remove_and_rebuild_by_file(root):
    files = [str(root / f"known/0/{index}.png") for index in range(3)]
    assert main(["move", "model", *files[:2], "--to", "CON"]) == 0
    assert main(["remove", "model", files[2], "--junk"]) == 0
    assert [*map(held, files)] == ["CON", "CON", "junk"]
    assert main(["rebuild", "model", "model"]) == 1
    assert main(["rebuild", "model", "new", "--epochs", "2"]) == 0
    shutil.rmtree("model")
    Path("new").rename("model")
    assert uf.Learner.load("model").names == NAMES
    assert [*map(held, files)] == ["CON", "CON", "junk"]


def test_the_page_shows_drift_and_the_pool_though_its_files_have_gone(root, monkeypatch, capsys):
    for file in Path("model").glob("discovery*"):  # or else its batch would join the pool
        file.unlink()
    images = sorted((root / "batch/new").iterdir())
    for week, files in (("first", images[:10]), ("second", images[10:])):
        Path(week).mkdir()
        for file in files:
            shutil.copy(file, week)
    assert main(["observe", "model", "first"]) == 0
    shutil.rmtree("first")
    monkeypatch.setattr(
        "ucl_fast.workspace.discover.mark_drift", lambda *_: {4: "As under <blur>."}
    )
    assert main(["discover", "model", "second"]) == 0
    assert "Class 4: As under <blur>." in capsys.readouterr().out
    assert uf.Workspace("model").drift_marks() == {4: "As under <blur>."}
    page = Path("model/discovery.html").read_text(encoding="utf-8")
    assert "As under &lt;blur&gt;." in page and "ucl-fast review ." in page
    assert page.partition("From the pool")[2].count("first/") >= 2 * 8
