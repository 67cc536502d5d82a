"""The dial and the proposals' confidence, on the command line."""

import re
from pathlib import Path

import numpy as np
import pandas
import pytest
from reviewing import make_week, nested

import ucl_fast as uf
from ucl_fast.cli import main

TABLE = Path("model/discovery.csv")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("batch.npy", nested()[0])


def regroup(fineness, *options):
    return main(["regroup", "model", "--fineness", str(fineness), *options])


def test_regroup_gives_what_a_search_at_that_fineness_gives_without_the_batch():
    assert main(["discover", "model", "batch.npy", "--fineness", "-2"]) == 0
    assert main(["observe", "fine", "batch.npy", "--fineness", "2"]) == 0
    coarse, fine = (uf.Workspace(name).last_discovery() for name in ("model", "fine"))
    assert len(coarse.new_classes) < len(fine.new_classes)
    Path("batch.npy").unlink()
    assert regroup(2) == 0
    assert pandas.read_csv(TABLE)["class"].fillna(-1).tolist() == fine.labels.tolist()
    assert "Fineness: 2." in Path("model/discovery.html").read_text("utf-8")
    assert main(["accept", "model"]) == 0
    assert sorted(uf.Learner.load("model").classes) == sorted(fine.new_classes)
    assert regroup(0) == 1
    assert main(["undo", "model"]) == regroup(-2) == 0
    assert uf.Workspace("model").last_discovery().labels.tolist() == coarse.labels.tolist()


def test_an_edited_table_stops_the_dial_or_is_kept(capsys):
    assert main(["discover", "model", "batch.npy"]) == 0
    kept = {}
    for column, copy in [("class", "discarded"), ("notes", "discarded.2")]:
        pandas.read_csv(TABLE).assign(**{column: "mine"}).to_csv(TABLE, index=False)
        edited = kept[f"discovery.{copy}.csv"] = TABLE.read_bytes()
        assert regroup(1) == 1 and "--discard-edits" in capsys.readouterr().err
        assert regroup(7, "--discard-edits") == 1 and TABLE.read_bytes() == edited
        assert regroup(1, "--discard-edits") == 0 and b"mine" not in TABLE.read_bytes()
    assert regroup(0) == 0
    assert {p.name: p.read_bytes() for p in Path("model").glob("*discarded*")} == kept


def test_confidence_is_shown_in_the_proposals_order(capsys):
    workspace = make_week(Path("model"))
    assert regroup(0) == 0
    found = workspace.last_discovery()
    wanted = [(str(label), f"{found.confidence[label]:.2f}") for label in found.new_classes]
    assert len(wanted) == 2
    assert re.findall(r"(?m)^ +(\d+) +(\d\.\d\d) ", capsys.readouterr().out) == wanted
    page = Path("model/discovery.html").read_text("utf-8")
    assert re.findall(r"Class (\d+)</h2>\s*<p>Size \d+. Confidence: (\d\.\d\d)", page) == wanted
    table = pandas.read_csv(TABLE)
    shown = table.dropna(subset="proposal_confidence")[["class", "proposal_confidence"]]
    assert {(label, f"{value:.2f}") for label, value in shown.to_numpy()} == {*wanted}
    table.assign(proposal_confidence=-1).to_csv(TABLE, index=False)
    assert main(["accept", "model"]) == 1 and "proposal_confidence is" in capsys.readouterr().err
