"""Tests that the manual's tables and plot are those that the stored figures give."""

import dataclasses
import importlib
import shutil

import pytest
from helpers import ROOT


@pytest.fixture
def make_tables(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("make_tables")


@pytest.fixture
def files(make_tables):
    return make_tables.figure_file.read_all()


def test_the_committed_tables_are_up_to_date(make_tables, files):
    assert not make_tables.update(files, dry_run=True), "run python benchmarks/make_tables.py"


def test_a_new_machine_reaches_its_page_the_summary_and_the_plot(make_tables, files, tmp_path):
    docs = shutil.copytree(make_tables.DOCS, tmp_path / "docs")
    machine = make_tables.figure_file.Machine(processor="A processor", gpu="Imagined X1")
    cases = [
        make_tables.Case(
            group="Scores", name=f"{n} rows", on_gpu=True, seconds={"ours": 1, "peer": n}
        )
        for n in (2, 3, 100)
    ]
    files.append(make_tables.Figures("desk", machine, cases))
    expected = ["tables-operations.md", "performance.md", "performance.png"]
    assert make_tables.update(files, docs, dry_run=True) == expected
    assert make_tables.update(files, docs) == expected
    assert make_tables.update(files, docs) == []
    summary = (docs / "performance.md").read_text(encoding="utf-8")
    assert "| Imagined X1 | 3 | 2.0 | 3.0 | 100.0 |" in summary.replace(make_tables.table.TIMES, "")
    assert "## Method" in summary


def test_a_group_on_no_page_is_refused(make_tables, files):
    files[0].cases.append(dataclasses.replace(files[0].cases[0], group="Unlisted"))
    with pytest.raises(ValueError, match="Unlisted"):
        make_tables.update(files, dry_run=True)


def test_each_group_names_the_file_that_measures_it(make_tables):
    assert all((ROOT / "benchmarks" / g["source"]).exists() for g in make_tables.GROUPS.values())


def test_a_table_has_one_figure_in_each_cell(make_tables):
    def case(name, **figures):
        return make_tables.Case(group="Scores", name=name, **figures)

    cases = [
        case("timed", seconds={"ours": 0.002, "a": 0.006, "b": 0.001}, values={"ARI": 0.5}),
        case("ratio", seconds={"ours": 2, "b": None}, ratios={"a": 4.2}, values={"ARI": 0.125}),
    ]
    lines = make_tables.table.case_table(cases).replace(make_tables.table.TIMES, "x").splitlines()
    assert lines[0] == "| Case | Ours | Fastest peer | a / ours | b / ours | ARI |"
    assert lines[2:] == [
        "| timed | 2 ms | 1 ms | 3.0x | **0.5x** | 0.500 |",
        "| ratio | 2 s |  | **4.2x** | not installed | 0.125 |",
    ]
