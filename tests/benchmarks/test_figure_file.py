"""Tests how the benchmarks store their figures, in one file for each machine."""

import dataclasses
import importlib
import os
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT

TINY_BENCHMARK = """
import numpy as np

def test_compared(compare):
    peers = {"peer": lambda: 1, "absent": None}
    compare("Herding", "tiny", lambda: 1, peers, lambda ours, theirs: None)

def test_recorded_on_cuda(record):
    record("Start-up", "tiny", seconds={"Time": 0.123456}, values={"Count": np.int64(3)})
"""
REVIEW_PAGE_OUTPUT = """Group 1 · 49,986 images, a group that you made. Chromium 156.0.1
Open: 0.68 s
Undo: 0.25 s; 0.40 s with the tiles' images
Scroll through all: median frame 16.7 ms, 95th percentile 33.4; median script 3.1; 55 tiles
"""


@pytest.fixture
def figure_file(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("figure_file")


@pytest.fixture
def machine(figure_file):
    return figure_file.Machine(processor="A processor", instruction_set="avx2", threads=2)


def test_a_run_replaces_only_its_own_cases(figure_file, machine, tmp_path):
    def case(name, seconds, torch, on_gpu=False):
        return figure_file.Case(
            group="Scores",
            name=name,
            on_gpu=on_gpu,
            seconds={"ours": seconds},
            versions={"torch": torch},
        )

    path = tmp_path / "desk.json"
    figure_file.store(path, machine, [case("a", 1, "old"), case("b", 2, "old")])
    figure_file.store(path, machine, [case("b", 4, "new", on_gpu=True), case("a", 3, "new")])
    expected = [case("a", 3, "new"), case("b", 2, "old"), case("b", 4, "new", on_gpu=True)]
    assert figure_file.read(path) == figure_file.Figures("desk", machine, expected)


@pytest.mark.parametrize(
    "change", [{"processor": "B"}, {"instruction_set": "portable"}, {"threads": 1}, {"gpu": "C"}]
)
def test_the_file_of_another_machine_is_refused(figure_file, machine, tmp_path, change):
    path = tmp_path / "desk.json"
    figure_file.store(path, machine, [figure_file.Case(group="Scores", name="a")])
    before = path.read_bytes()
    with pytest.raises(ValueError, match="name another file"):
        figure_file.store(path, dataclasses.replace(machine, **change), [])
    assert path.read_bytes() == before


def test_a_benchmark_stores_its_figures_when_asked(figure_file, tmp_path):
    shutil.copy(ROOT / "benchmarks/conftest.py", tmp_path)
    (tmp_path / "test_tiny.py").write_text(TINY_BENCHMARK)
    options = ["--threads=1", "--figures=desk.json", "--table=run.md"]
    search_path = [str(ROOT / "benchmarks"), *filter(None, [os.environ.get("PYTHONPATH")])]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "test_tiny.py", *options],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(search_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    figures = figure_file.read(tmp_path / "desk.json")
    compared, recorded = figures.cases
    assert figures.machine.threads == 1 and "torch" in compared.versions
    assert compared.speed_up() > 0 and compared.seconds["absent"] is None and not compared.on_gpu
    assert (recorded.seconds, recorded.values) == ({"Time": 0.1235}, {"Count": 3})
    assert recorded.on_gpu
    assert "not installed" in (tmp_path / "run.md").read_text(encoding="utf-8")
    assert (tmp_path / "run.png").exists()


def test_the_review_pages_output_becomes_cases(figure_file):
    parse = importlib.import_module("record_review_page").parse
    opening, undoing, scrolling = parse(REVIEW_PAGE_OUTPUT)
    assert (opening.name, opening.seconds) == ("Open", {"Time": 0.68})
    assert (opening.values, opening.versions) == ({"Images": 49_986}, {"Chromium": "156.0.1"})
    assert list(undoing.seconds.values()) == [0.25, 0.4]
    assert list(scrolling.seconds.values()) == [0.0167, 0.0334, 0.0031]
    with pytest.raises(ValueError, match="not the output"):
        parse("")
