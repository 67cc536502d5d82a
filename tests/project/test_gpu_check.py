"""The tools behind `make gpu-check`, tried without a card."""

import importlib

import pytest
import torch
from helpers import ROOT

import ucl_fast as uf


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def test_the_sweep_runs_each_tile_that_it_names(tool, executor, monkeypatch):
    sweep = tool("tile_sweep")
    monkeypatch.setattr(sweep, "times", lambda call: [0.002])
    with executor.recording() as launches:
        lines = [*sweep.sweep(sweep.Case("energy", 8, 1000, device="cpu"))]
    assert sum("(chosen) | 2 ms" in line for line in lines) == 1
    assert len(launches) == 1 + len(lines)
    assert {(each.programs, each.warps) for each in launches} == {
        (2, 4),
        (4, 2),
        (4, 4),
        (4, 8),
        (8, 4),
    }


def test_the_counts_table_names_what_binds_a_kernel(tool, executor):
    counts = tool("kernel_counts")
    (cells,) = counts.table(executor, ["Five scores, 512"])
    row = dict(zip(counts.HEADER, cells, strict=True))
    assert (row["Reads"], row["Programs"], row["RTX 4090"]) == ("1.00", "256", "memory, 1.0")
    job = counts.Job("", torch.randn(64, 100), lambda z: uf.energy(z, dtype=torch.float64))
    with executor.recording() as launches:
        job.run(job.values)
    assert counts.row(job, launches)[-1].startswith("float64")


def test_a_failed_or_late_stage_is_reported_and_the_rest_go_on(tool, tmp_path):
    stages = {
        "Late": (1, [["-c", "import time; print('so far'); time.sleep(30)"]]),
        "Good": (30, [["-c", "print(6 * 7)"]]),
    }
    assert not tool("gpu_check").check(stages, "A card", tmp_path / "figures.md")
    text = (tmp_path / "figures.md").read_text()
    assert "so far\nStopped after 1 s." in text and "\n42\n" in text


def test_the_stages_fit_ten_minutes_and_name_real_files(tool):
    check = tool("gpu_check")
    assert sum(seconds for seconds, _ in check.STAGES.values()) < 600
    words = [word for _, commands in check.STAGES.values() for line in commands for word in line]
    assert all((check.ROOT / word).exists() for word in words if word.endswith(".py"))
