"""Accept and correct read exports in the shapes of Label Studio 1.23 and FiftyOne 1.22."""

import csv
import json
import shutil
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
from annotating import NAMES, check_review, enter_copy, held, make_week, review, short
from PIL import Image

import ucl_fast as uf
from ucl_fast.cli import main
from ucl_fast.store.checksums import hash_bytes
from ucl_fast.workspace.exchange.browser_images import choose_browser_format


@pytest.fixture(scope="module")
def week(shapes, tmp_path_factory):
    return make_week(shapes, tmp_path_factory.mktemp("week"))


@pytest.fixture
def members(week, tmp_path, monkeypatch):
    return enter_copy(week, tmp_path, monkeypatch)


def share(form, *options, out="out"):
    assert main(["share", "model", out, "--format", form, *options]) == 0


def write_json(path, value):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(value))
    return path


def write_table(path, rows, separator=","):
    Path(path).parent.mkdir(exist_ok=True)
    with Path(path).open("w", encoding="utf-8") as file:
        columns = sorted({name for row in rows for name in row})
        writer = csv.DictWriter(file, columns, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC)
        writer.writeheader()
        writer.writerows(rows)
    return path


def annotated(changes, out="out"):
    """Yields each task's id, data and annotations. A change is a title, fields, or a list."""
    for number, task in enumerate(json.loads(Path(out, "tasks.json").read_text()), 1):
        (shown,) = task["predictions"][0]["result"][0]["value"]["choices"]
        given = changes.get(short(task["data"]["file"]), {})
        own = given if isinstance(given, list) else [given]
        fields = [{"class": shown} | (x if isinstance(x, dict) else {"class": x}) for x in own]
        yield number, task["data"], fields


def studio_tasks(changes, out="out"):
    def annotation(number, fields):
        result = [
            {"from_name": name, "to_name": "image", "type": kind, "value": {key: [text]}}
            for name, text in fields.items()
            for kind, key in [("choices", "choices") if name == "class" else ("textarea", "text")]
            if isinstance(text, str)
        ]
        return {"id": number, "result": result, "was_cancelled": "skipped" in fields}

    return [
        {"id": number, "data": data, "annotations": [annotation(*x) for x in enumerate(own, 1)]}
        for number, data, own in annotated(changes, out)
    ]


def studio_json(changes, out="out"):
    return write_json("export.json", studio_tasks(changes, out))


def studio_rows(changes):
    return [
        {**data, "id": number, "annotation_id": 100 + number, **fields}
        for number, data, own in annotated(changes)
        for fields in own
    ]


def labelled(changes):
    """Returns the title of each of FiftyOne's samples, by its shared file."""
    written = json.loads(Path("out/labels.json").read_text())
    files = {path.stem: path for path in Path("out/data").iterdir()}
    return {
        files[stem]: changes.get(short(own["attributes"]["file"]), written["classes"][own["label"]])
        for stem, own in written["labels"].items()
    }


def fiftyone_labels(changes):
    labels = {file.stem: title for file, title in labelled(changes).items()}
    write_json("export/labels.json", {"classes": None, "labels": labels})
    return "export"


def fiftyone_numbers(changes):
    titles = labelled(changes)
    classes = sorted({*titles.values()})
    labels = {f.stem: {"label": classes.index(t), "confidence": 0.5} for f, t in titles.items()}
    return write_json("labels.json", {"classes": classes, "labels": labels})


def fiftyone_samples(changes, tags=None, fields=("ground_truth",)):
    tagged = labelled({file: tuple(own) for file, own in (tags or {}).items()})
    samples = [
        {"filepath": f"data/{file.name}", "tags": own if isinstance(own, tuple) else []}
        | {name: {"_cls": "Classification", "tags": [], "label": title} for name in fields}
        for (file, title), own in zip(labelled(changes).items(), tagged.values(), strict=True)
    ]
    write_json("export/samples.json", {"samples": samples})
    return "export"


def fiftyone_table(changes):
    rows = [{"filepath": f.name, "ground_truth.label": t} for f, t in labelled(changes).items()]
    write_table("export/labels.csv", rows)
    return "export"


def fiftyone_tree(changes):
    for file, title in labelled(changes).items():
        Path("export", title).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, Path("export", title))
    return "export"


def accept(export, *options):
    return main(["accept", "model", "--from", export, *options])


@pytest.mark.parametrize(
    "export",
    [
        studio_json,
        lambda changes: write_json("export.json", studio_rows(changes)),
        lambda changes: write_table("export.csv", studio_rows(changes)),
        lambda changes: write_table("export.tsv", studio_rows(changes), "\t"),
    ],
    ids=["JSON", "JSON-MIN", "CSV", "TSV"],
)
def test_a_review_in_label_studio_is_learned(members, export):
    share("label-studio")
    titles, expected = review(members)
    changes = {file: {"new_class": t} if t == "2024" else t for file, t in titles.items()}
    assert accept(export(changes | {members[4][-1]: {"proposal_name": "castle"}})) == 0
    check_review(expected)


@pytest.mark.parametrize(
    "export", [fiftyone_labels, fiftyone_numbers, fiftyone_samples, fiftyone_table, fiftyone_tree]
)
def test_a_review_in_fiftyone_is_learned(members, export):
    share("fiftyone", "--link")
    titles, expected = review(members)
    assert accept(export(titles | {members[4][-1]: "proposed 4 = castle"})) == 0
    check_review(expected)


def test_typed_titles_make_no_class(members):
    share("label-studio")
    typed = ["sea _5", "Junk", "NOVEL ", "Proposed 5", "SEA $5", "name:junk"]
    changes = {file: {"new_class": text} for file, text in zip(members[4], typed, strict=False)}
    assert accept(studio_json(changes)) == 0
    assert [*map(held().get, changes)] == ["sea $5", "junk", "pool", 5, "sea $5", "junk"]
    records = uf.Learner.load("model").records()
    assert (records.status == "junk").sum() == 1
    assert uf.Learner.load("model").names == NAMES | {6: "junk"}


def test_tags_that_are_classes_count_and_others_do_not(members, capsys):
    share("fiftyone")
    first, second, third = members[4][:3]
    assert accept(fiftyone_samples({first: "007"}, {first: ["junk"]})) == 1
    assert "its label and its tags" in capsys.readouterr().err
    assert accept(fiftyone_samples({}, fields=("ground_truth", "mine"))) == 1
    assert "fields ground_truth, mine" in capsys.readouterr().err
    tags = {first: ["junk"], second: ["seen", "name:bed"], third: ["seen"]}
    assert accept(fiftyone_samples({}, tags)) == 0
    assert [*map(held().get, tags)] == ["junk", "bed", 4]


@pytest.mark.parametrize(("name", "n_classes"), [("castle", 5), ("007", 4), ("junk", 4)])
def test_one_name_joins_proposals(members, name, n_classes):
    share("label-studio")
    changes = {members[c][0]: {"proposal_name": name} for c in (4, 5)}
    unseen = {file: [] for file in members[4][1:]}
    assert accept(studio_json(changes | unseen), "--missing", "keep") == 0
    assert {*map(held().get, members[4] + members[5])} == {name}
    assert len(uf.Learner.load("model").classes) == n_classes


def test_a_name_and_the_tables_edits_go_together(members):
    share("label-studio")
    with Path("model/discovery.csv").open(encoding="utf-8-sig") as file:
        rows = {short(row["file"]): row for row in csv.DictReader(file)}
    rows[members[4][1]]["class"], rows[members[5][0]]["class"] = "junk", "id:4"
    write_table("model/discovery.csv", [*rows.values()])
    assert accept(studio_json({members[4][0]: {"proposal_name": "007"}})) == 0
    assert [*map(held().get, [*members[4][:3], *members[5][:2]])] == [
        "007",
        "junk",
        "007",
        "007",
        5,
    ]


@pytest.mark.parametrize(
    "gap", [[], {"class": "junk", "skipped": True}, {"class": None}], ids=["none", "skip", "empty"]
)
def test_a_task_without_an_annotation_is_missing_until_it_has_one(members, capsys, gap):
    share("label-studio")
    file = members[4][0]
    assert accept(export := studio_json({file: gap, "old 0/#0 é.x.heic": gap})) == 1
    assert "lacks 1 of" in capsys.readouterr().err
    assert accept(export, "--missing", "leave-out") == 0 and held()[file] == "pool"
    assert accept(studio_json({})) == 0 and held()[file] == 4


def test_an_export_that_is_accepted_again_leaves_later_changes_alone(members):
    share("label-studio")
    changes = {members[4][0]: {"proposal_name": "castle"}, members[4][1]: {"new_class": "bed"}}
    assert accept(export := studio_json(changes | {members[4][2]: "class 3"})) == 0
    with uf.Workspace("model").editing() as learner:
        learner.rename("castle", "fort")
        learner.rename("bed", "cot")
    before = held()
    assert accept(export) == 0 and held() == before
    share("fiftyone", out="other")
    unchanged = shutil.copy("other/labels.json", "labels.json")
    assert accept(unchanged) == 0 and held() == before
    assert accept(studio_json(changes)) == 0 and held() == before | {members[4][2]: "fort"}


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (["junk", "novel"], {}, "(annotation 1), with another class"),
        ({"proposal_name": "bed"}, {"proposal_name": "cot"}, "and otherwise elsewhere"),
        ({"class": "007", "proposal_name": "bed"}, {}, "'007' is none"),
        ({"proposal_name": "proposed 5"}, {}, "give both one name"),
        ({"new_class": "proposed 9"}, {}, "no class or proposal that was shared"),
        ({"new_class": "?"}, {}, "write name:?"),
        ({"new_class": "bed"}, {"new_class": "Bed"}, "is also spelled"),
    ],
)
def test_annotations_that_cannot_be_honoured_are_refused(members, capsys, first, second, cause):
    share("label-studio")
    assert accept(studio_json({members[4][0]: first, members[4][1]: second})) == 1
    assert cause in " ".join(capsys.readouterr().err.split())
    assert uf.Learner.load("model").classes == [0, 1, 2, 3]


def test_what_is_no_export_of_one_share_is_refused(members):
    share("label-studio")
    share("label-studio", "--predict", "batch", out="other")
    tasks, workspace = studio_tasks({}), uf.Workspace("model")
    stranger = tasks[0] | {"data": {"image": "/data/upload/1/cat.png"}}
    Path("cut.json").write_text(json.dumps(tasks)[:500])
    causes = {
        "out": "the folder that was shared",
        "out/tasks.json": "has no annotation",
        "cut.json": "cut short",
        write_json("coco.json", {"images": []}): "not a whole export",
        write_table("own.csv", [{"path": "a.png", "label": "cat"}]): "no column of images",
        write_json("old.json", [stranger]): "share again",
        write_json("more.json", [*tasks, stranger]): "none of the images that were shared",
        write_json("two.json", tasks + studio_tasks({}, "other")): "2 shared folders",
        studio_json({}, "other"): "does not show the last discovery",
    }
    for export, cause in causes.items():
        with pytest.raises(ValueError, match=cause):
            workspace.accept(export=export)
    with pytest.raises(ValueError, match="both folders and an export"):
        workspace.accept(folders="out", export="export.json")


def test_the_shared_folder_is_found_or_asked_for(members, capsys):
    share("label-studio", out="far/away")
    export = studio_json({members[4][0]: "junk"}, "far/away")
    assert accept(export) == 1 and "move the export into" in capsys.readouterr().err
    assert accept(shutil.copy(export, "far/away")) == 0 and held()[members[4][0]] == "junk"
    assert main(["undo", "model"]) == 0
    shutil.rmtree("far")
    share("label-studio", out="again")
    assert accept(export) == 0 and held()[members[4][0]] == "junk"


def test_an_earlier_discoverys_export_goes_to_correct(members, capsys):
    share("label-studio")
    export = studio_json({members[4][0]: "proposed 5"})
    assert main(["correct", "model", export]) == 1 and "use accept" in capsys.readouterr().err
    assert main(["discover", "model", "batch/a"]) == 0
    assert accept(export) == 1 and "with correct" in capsys.readouterr().err
    assert main(["correct", "model", export]) == 1
    assert "an earlier discovery's" in capsys.readouterr().err
    assert main(["accept", "model", "4", "--name", "4=bed"]) == 0
    changes = {members[4][0]: {"proposal_name": "castle"}, members[4][1]: {"new_class": "bed"}}
    assert main(["correct", "model", studio_json(changes)]) == 0
    assert [*map(held().get, members[4][:3])] == ["castle", "bed", "castle"]


def test_corrected_predictions_are_learned_from_their_originals(members):
    share("label-studio", "--predict", "batch")
    files = ["old 0/#0 é.x.heic", "a/#0 é.x.tif", "a/#1 é.x.ppm", "old 1/#1 é.x.jpg"]
    changes = dict(zip(files, ["class 3", {"new_class": "bed"}, "junk", {}], strict=True))
    before = held()
    assert main(["correct", "model", studio_json(changes)]) == 0
    assert held() == before | dict(zip(files, [3, "bed", "junk"], strict=False))


def test_a_converted_copy_stands_in_for_an_original_that_has_gone(members):
    Path("own").mkdir()
    original = shutil.copy("batch/a/#0 é.x.tif", "own")
    uf.Workspace("model").learn([original], [3])
    share("fiftyone", "--predict", "own")
    Path(original).unlink()
    n_rows = len(uf.Learner.load("model").records())
    moved = uf.Workspace("model").correct(fiftyone_labels({short(original): "bed"}))[1]
    records = uf.Learner.load("model").records()
    assert [Path(file).suffix for file in moved] == [".png"]
    assert len(records) == n_rows and (records.label == 4).sum() == 1


@pytest.mark.parametrize("options", [[], ["--link"]])
def test_images_are_shared_as_a_browser_shows_them(members, options):
    share("label-studio", *options)
    kinds = set()
    for task in json.loads(Path("out/tasks.json").read_text()):
        copy = Path("out", unquote(task["data"]["image"].partition("?d=")[2]))
        original = Path(task["data"]["file"])
        with Image.open(copy) as shown, Image.open(original) as own:
            kinds.add((original.suffix, copy.suffix, shown.format, copy.is_symlink()))
            assert own.format == "HEIF" or np.array_equal(shown, own)
    is_link = bool(options)
    assert kinds == {
        (".heic", ".jpg", "JPEG", False),
        (".tif", ".png", "PNG", False),
        (".ppm", ".png", "PNG", False),
        (".png", ".png", "PNG", is_link),
        (".jpg", ".jpg", "JPEG", is_link),
        (".bmp", ".bmp", "BMP", is_link),
    }


def test_a_file_with_a_wrong_suffix_gets_the_right_one(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "scan.tif", "JPEG")
    assert choose_browser_format(tmp_path / "scan.tif") == (".jpg", False)


def test_deep_grey_is_shown_on_the_learners_scale(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = np.random.default_rng(0).integers(0, 4096, (8, 8, 8)).astype(np.uint16)
    for n, image in enumerate(values):
        Path(f"scans/{'ab'[n % 2]}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"scans/{'ab'[n % 2]}/{n}.png")
    settings = {"backbone": "resnet32", "image_size": 8, "epochs": 1, "holdout": 0.5}
    uf.Workspace("model").learn("scans", value_range=(0, 4095), **settings)
    share("fiftyone", "--predict", "scans", "--link", "--accept", "0.5")
    with Image.open(next(Path("out/data").glob("3-*"))) as shown:
        assert shown.mode == "L" and np.abs(np.asarray(shown) - values[3] / 4095 * 255).max() < 0.51


@pytest.mark.parametrize("options", [[], ["--predict", "batch"]])
def test_scores_say_how_sure_each_class_is(members, options):
    share("label-studio", *options, out="studio")
    share("fiftyone", *options)
    samples = json.loads(Path("out/labels.json").read_text())["labels"].values()
    for task, sample in zip(
        json.loads(Path("studio/tasks.json").read_text()), samples, strict=True
    ):
        data = task["data"]
        of_decision = data["p_value"] if data["decision"] == "known" else 1 - data["p_value"]
        expected = data.get("proposal_confidence", of_decision)
        assert task["predictions"][0]["score"] == sample["confidence"] == expected


def test_label_studios_paths_are_printed_whole(members, capsys):
    share("label-studio", out="my studio")
    printed = capsys.readouterr().out
    assert f"DOCUMENT_ROOT='{Path.cwd()}/my studio' label-studio" in printed
    assert f"path: {Path.cwd()}/my studio/images\n" in printed


def test_folders_with_a_manifest_of_format_1_are_read(members):
    original = Path("batch/a/#2 é.x.png").absolute()
    image = ["2.png", hash_bytes(original.read_bytes()), "a/2.png", str(original), None, -1]
    manifest = {"format": 1, "discovery": None, "proposed": [], "names": [*NAMES.items()]}
    manifest |= {"folders": {"_junk": -2, "_novel": -1, "_b__é, a_b": 1}, "images": [image]}
    write_json("old/.ucl-fast.json", manifest)
    Path("old/_b__é, a_b").mkdir()
    shutil.copy(original, "old/_b__é, a_b/2.png")
    assert main(["correct", "model", "old"]) == 0 and held()[short(original)] == NAMES[1]
