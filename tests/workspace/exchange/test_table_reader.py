"""An edit to discovery.csv is honoured or refused."""

import csv
import dataclasses
import re
import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest
from helpers import blobs

import ucl_fast as uf
from ucl_fast.cli import main
from ucl_fast.learner.labels.spelling import Spelling
from ucl_fast.workspace.exchange.table_reader import read_table

NAMES = ["apple", "007", "=sum", "1-2", "Öl, kalt"]
TABLE = Path("model/discovery.csv")
FIVE, SIX = 25, 65  # the first rows of the two proposals, after five of each known class


@pytest.fixture(scope="module")
def discovered(tmp_path_factory):
    folder = tmp_path_factory.mktemp("discovered")
    x, y = blobs(range(5), 60)
    np.savez(folder / "known.npz", x=x, y=y, class_names=NAMES)
    batch = np.concatenate([blobs(range(5), 5, 1)[0], blobs([7, 7, 8], 20)[0]])
    np.save(folder / "mixed.npy", batch)
    workspace = uf.Workspace(folder / "model")
    workspace.learn(folder / "known.npz")
    found = workspace.discover(folder / "mixed.npy")[1]
    assert found.labels[[0, 5, FIVE, SIX]].tolist() == [0, 1, 5, 6]
    return folder, found.rows.tolist()


@pytest.fixture
def ids(discovered, tmp_path, monkeypatch):
    shutil.copytree(discovered[0], tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return discovered[1]


def read():
    with TABLE.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write(rows, **dialect):
    with TABLE.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list({k: 0 for row in rows for k in row}), **dialect)
        writer.writeheader()
        writer.writerows(rows)


def edit(changes):
    write([row | changes.get(place, {}) for place, row in enumerate(read())])


def corrections():
    return uf.Workspace("model").last_discovery().corrections


def held(row):
    learner = uf.Learner.load("model")
    record = learner.records().set_index("row").loc[row]
    return learner.names.get(record.label, record.label) if record.label >= 0 else record.status


@pytest.mark.parametrize(
    ("cells", "label"),
    [
        ({"class": "apple"}, 0),
        ({"class": " Apple ", "decision": "Known"}, 0),
        ({"class": "2"}, 2),
        ({"class": "6,00"}, 6),
        ({"class": "007"}, 1),
        ({"class": "7"}, 1),  # what a spreadsheet makes of that
        ({"class": "'=sum"}, 2),
        ({"class": "O\N{COMBINING DIAERESIS}l, kalt"}, 4),
        ({"class": "tiger", "notes": "stripes"}, "tiger"),
        ({"class": "name:2024"}, "2024"),
        ({"class": ""}, -1),
        ({"class": "-1"}, -1),
        ({"class": "Junk"}, uf.JUNK),
        ({"decision": "junk"}, uf.JUNK),
    ],
)
def test_what_a_cell_means(ids, cells, label):
    edit({FIVE: cells})
    assert corrections() == {ids[FIVE]: label}


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"class": "99"}, "no class has the id or the name 99"),
        ({"class": "02-Jan"}, "a spreadsheet may have made it"),
        ({"class": "#NAME?"}, "there is no class '#NAME?'"),
        ({"class": "apple\tpie"}, "control character"),
        ({"class": "novel"}, "write name:novel"),
        ({"decision": "known"}, "write the known class under 'class'"),
        ({"decision": "known", "class": "tiger"}, "write the known class under 'class'"),
        ({"decision": "maybe"}, "expected known, novel or junk"),
        ({"novelty": "-3"}, "only class and decision can be edited"),
        ({"runner_up": "tiger"}, "runner_up was changed"),
        ({"file": "3"}, "keep each row's cells together"),
        ({"key": "k000000-25"}, "is from another discovery"),
        ({"key": "", "file": "cat.png"}, "has no file 'cat.png'"),
        ({"my label": "apple"}, "which is not read"),
    ],
)
def test_an_edit_that_cannot_be_honoured_is_refused_with_its_line(ids, capsys, cells, cause):
    edit({FIVE: cells})
    before = TABLE.read_bytes(), uf.Learner.load("model").history
    assert main(["accept", "model"]) == main(["discover", "model", "mixed.npy"]) == 1
    for line in [x for x in capsys.readouterr().err.splitlines() if "error" in x]:
        assert f"line {FIVE + 2}: " in line and cause in line
    assert (TABLE.read_bytes(), uf.Learner.load("model").history) == before


def test_accept_applies_the_edits_as_one_change(ids, capsys):
    labels = {0: "007", 1: "6", FIVE: "junk", FIVE + 1: "", FIVE + 2: "tiger", FIVE + 3: "apple"}
    edit({place: {"class": label} for place, label in labels.items()})
    assert main(["accept", "model"]) == 0 and "tiger (new)" in capsys.readouterr().out
    assert [held(ids[place]) for place in labels] == ["007", 6, "junk", "pool", "tiger", "apple"]
    assert main(["undo", "model"]) == 0 and uf.Learner.load("model").classes == [0, 1, 2, 3, 4]
    assert main(["discover", "model", "mixed.npy"]) == 1  # the edits wait again
    assert main(["accept", "model"]) == 0 and held(ids[FIVE + 2]) == "tiger"
    assert main(["discover", "model", "mixed.npy"]) == 0


@pytest.mark.parametrize("shown", ["{:.2f}", "{:.3E}", "{:.1%}", "{:.15g}"])
def test_a_table_that_was_sorted_and_saved_in_another_locale(ids, shown):
    edit({SIX: {"class": "apple"}})
    rows = sorted(read(), key=lambda row: float(row["novelty"]))
    for row in rows:
        row |= {k: shown.format(float(row[k])).replace(".", ",") for k in ("novelty", "p_value")}
    write(rows, delimiter=";", quoting=csv.QUOTE_ALL)
    assert corrections() == {ids[SIX]: 0}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("above", ["", "sep=;\n", "Week 12;;\n;;\n"])
def test_a_table_as_a_spreadsheet_saves_it(ids, encoding, above):
    edit({FIVE: {"class": "Größe"}, SIX: {"class": "Öl, kalt", "decision": "Known."}})
    rows = read()
    write([r | {"novelty": re.sub("^-(.*)", r"\1-", r["novelty"])} for r in rows], delimiter=";")
    TABLE.write_bytes((above + TABLE.read_text(encoding="utf-8")).encode(encoding))
    assert corrections() == {ids[FIVE]: "Größe", ids[SIX]: 4}
    TABLE.write_bytes(TABLE.read_text(encoding).replace(";known;", ";kown;").encode(encoding))
    with pytest.raises(ValueError, match=f"line {2 + above.count(chr(10))}: decision is"):
        corrections()


def test_a_header_that_was_sorted_in_among_the_rows_is_refused(ids):
    header, first, *others = TABLE.read_text(encoding="utf-8-sig").splitlines(keepends=True)
    TABLE.write_text("".join([first.replace("apple", "pear"), header, *others]), encoding="utf-8")
    with pytest.raises(ValueError, match="a row of data in line 1"):
        corrections()


def test_a_name_that_the_encoding_could_not_hold_is_no_new_class(ids):
    assert main(["classes", "model", "--name", "apple=яблоко"]) == 0
    assert main(["discover", "model", "mixed.npy"]) == 0
    write([{"key": row["key"], "class": row["class"]} for row in read()])
    TABLE.write_bytes(TABLE.read_text(encoding="utf-8").encode("cp1252", "replace"))
    with pytest.raises(ValueError, match=r"line 2: '\?+' lost letters"):
        corrections()


def test_a_file_whose_name_the_encoding_could_not_hold_is_known_by_its_key(ids):
    learner, found = uf.Learner.load("model"), uf.Workspace("model").last_discovery()
    found = dataclasses.replace(found, files=[f"яблоко {i}.png" for i in range(len(ids))])
    edit({place: {"file": f"?????? {place}.png"} for place in range(len(ids))})
    edit({FIVE: {"class": "apple"}})
    edits = read_table(TABLE, found, {*learner.classes}, learner.names, learner.names)
    assert edits.labels == {FIVE: 0}


def test_a_table_that_went_through_pandas(ids):
    pandas.read_csv(TABLE).to_csv(TABLE)
    assert corrections() == {}


def test_a_table_of_the_first_release(ids):
    old = {"name:007": "007", "name:=sum": "'=sum", "name:1-2": "1-2"}
    rows = [{key: row[key] for key in ("file", "class", "novelty", "decision")} for row in read()]
    assert old.keys() <= {row["class"] for row in rows}
    rows = [row | {"class": old.get(row["class"], row["class"])} for row in rows]
    rows[SIX]["class"] = "1-2"
    write(rows[::-1])
    assert corrections() == {ids[SIX]: 3}


def test_one_column_sorted_alone_is_refused(ids):
    rows = read()
    scores = sorted(row["novelty"] for row in rows)
    write([row | {"novelty": score} for row, score in zip(rows, scores, strict=True)])
    with pytest.raises(ValueError, match=r"line 2: novelty is .* more$"):
        corrections()


def test_rows_that_contradict_each_other(ids):
    rows = read()
    write([*rows, rows[FIVE] | {"class": "apple"}])
    with pytest.raises(ValueError, match=f"line 87: it repeats line {FIVE + 2}"):
        corrections()
    edit({FIVE: {"class": "Tiger"}, 85: {"class": "tiger"}})
    with pytest.raises(ValueError, match="also spelled 'Tiger'"):
        corrections()


@pytest.mark.parametrize(("missing", "fate"), [("keep", 5), ("leave-out", "pool")])
def test_deleted_rows(ids, capsys, missing, fate):
    rows = read()
    write(rows[FIVE:])  # known images are not learned in any case
    assert corrections() == {}
    write(rows[FIVE + 1 :])
    assert main(["accept", "model"]) == 1 and "lacks 1 of" in capsys.readouterr().err
    assert main(["accept", "model", "--missing", missing]) == 0 and held(ids[FIVE]) == fate
    assert main(["discover", "model", "mixed.npy"]) == 0


def test_a_class_that_was_renamed_since(ids):
    assert main(["classes", "model", "--name", "apple=pear"]) == 0
    edit({FIVE: {"class": "apple"}, SIX: {"class": "pear"}})
    assert corrections() == {ids[FIVE]: 0, ids[SIX]: 0}


def test_applied_edits_hold_and_do_not_overrule_later_changes(ids):
    edit({FIVE: {"class": "tiger"}, SIX: {"class": ""}, SIX + 1: {"class": "apple"}})
    assert main(["accept", "model", "5"]) == 0
    assert main(["classes", "model", "--name", "tiger=cat"]) == 0
    edit({SIX + 1: {"class": "6"}})
    assert main(["accept", "model", "6"]) == 0
    assert [held(ids[place]) for place in (FIVE, SIX, SIX + 1)] == ["cat", "pool", 6]


def test_discover_keeps_edits_that_wait(ids, capsys):
    edit({FIVE: {"class": "apple"}})
    edited = TABLE.read_bytes()
    for command in ("discover", "observe"):
        assert main([command, "model", "mixed.npy"]) == 1 and TABLE.read_bytes() == edited
        assert "edits that were never applied" in capsys.readouterr().err
    assert main(["predict", "model", "mixed.npy", "--out", str(TABLE)]) == 1
    assert main(["discover", "model", "known.npz", "--discard-edits"]) == 0
    assert uf.Learner.load("model").history[-1].what == "remember 85 rows"
    assert Path("model/discovery.discarded.csv").read_bytes() == edited and corrections() == {}
    TABLE.write_bytes(edited)  # as by a spreadsheet that was still open
    assert main(["accept", "model"]) == 1 and "another discovery" in capsys.readouterr().err


def test_edits_that_a_script_applied_do_not_wait(ids):
    edit({FIVE: {"class": "tiger"}, SIX: {"class": "junk"}, SIX + 1: {"class": ""}})
    workspace = uf.Workspace("model")
    with workspace.editing() as learner:
        learner.accept(workspace.last_discovery())
    assert held(ids[FIVE]) == "tiger" and main(["discover", "model", "mixed.npy"]) == 0


def test_every_class_is_read_as_it_was_written():
    odd = [
        "junk",
        "1",
        "01",
        "1.0",
        "12",
        "NA",
        "'x",
        "x",
        "X",
        " x ",
        "id:3",
        "name:x",
        "-1",
        "$a",
    ]
    spelling = Spelling(range(len(odd) + 1), dict(enumerate(odd)))
    assert [spelling.read_edit(spelling.write_edit(i)) for i in range(len(odd) + 1)] == [
        *range(len(odd) + 1)
    ]
    for doubtful in ("1", "12", "junk"):
        with pytest.raises(ValueError, match=r"write (id|name):"):
            spelling.read_edit(doubtful)


def test_edits_to_a_discovery_that_has_become_too_old(ids, capsys):
    edit({FIVE: {"class": "apple"}})
    assert main(["classes", "model", "--drop", "1-2"]) == 0
    assert main(["accept", "model"]) == main(["discover", "model", "mixed.npy"]) == 1
    assert "to set them aside in a copy" in capsys.readouterr().err
    assert main(["discover", "model", "mixed.npy", "--discard-edits"]) == 0
    assert corrections() == {}


def test_a_learner_that_keeps_no_history(ids):
    shutil.rmtree("model")
    assert main(["learn", "model", "known.npz", "--undo-depth", "0"]) == 0
    assert main(["discover", "model", "mixed.npy"]) == 0
    edit({SIX: {"class": ""}})
    assert main(["accept", "model", "5"]) == main(["accept", "model", "6"]) == 0
    assert [held(ids[SIX]), held(ids[SIX + 1])] == ["pool", 6]
