"""The tools behind `make gpu-check`, tried without a card."""

import importlib
from pathlib import Path

import pytest
import torch


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module


def test_the_sweep_runs_each_tile_that_it_names(tool, monkeypatch):
    pytest.importorskip("triton")
    sweep, launched = tool("tile_sweep"), []
    real = sweep.launch.launch

    def record(*args, **constants):
        launched.append(constants.get("CENTROIDS") or constants.get("ROWS"))
        real(*args, **constants)

    monkeypatch.setattr(sweep.launch, "launch", record)
    monkeypatch.setattr(sweep, "times", lambda call: [0.002])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    lines = [
        *sweep.sweep(sweep.Case("energy", 3, 1000, device=device)),
        *sweep.sweep(sweep.Case("assign", 9, 20, 5, device=device)),
    ]
    assert sum("(chosen) | 2 ms" in line for line in lines) == 2
    assert {1, 2, 4, 64, 128} <= set(launched)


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
