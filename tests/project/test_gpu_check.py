"""Tries the tools behind `make gpu-check` without a GPU."""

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
    monkeypatch.setattr(sweep, "sample_times", lambda call: [0.002])
    with executor.recording() as launches:
        cases = [*sweep.sweep(sweep.Job("energy", 8, 1000, device="cpu"))]
    assert [case.seconds for case in cases if case.values["Remark"] == "chosen"] == [
        {"Time": 0.002}
    ]
    assert len(launches) == 1 + len(cases)
    assert {(each.programs, each.warps) for each in launches} == {
        (2, 4),
        (4, 2),
        (4, 4),
        (4, 8),
        (8, 4),
    }


def test_the_counts_table_names_what_binds_a_kernel(tool, executor):
    counts = tool("kernel_counts")
    (case,) = counts.count_jobs(executor, ["Five scores, 512"])
    assert (case.values["Reads of the input"], case.values["Programs"]) == (1, 256)
    assert (case.values["RTX 4090 is limited by"], case.values["RTX 4090"]) == ("memory", 1)
    job = counts.Job("", torch.randn(64, 100), lambda z: uf.energy(z, dtype=torch.float64))
    with executor.recording() as launches:
        job.run(job.values)
    assert counts.count_kernel(job, launches).values["RTX 4090 is limited by"] == "float64"


def test_a_failed_or_late_stage_is_reported_and_the_rest_go_on(tool, tmp_path):
    stages = {
        "Late": (1, [["-c", "import time; print('so far'); time.sleep(30)"]]),
        "Good": (30, [["-c", "print(6 * 7)"]]),
    }
    assert not tool("gpu_check").run_stages(stages, "A card", tmp_path / "figures.md")
    text = (tmp_path / "figures.md").read_text()
    assert "so far\nStopped after 1 s." in text and "\n42\n" in text


def test_the_stages_fit_ten_minutes_and_name_real_files(tool):
    check = tool("gpu_check")
    assert sum(seconds for seconds, _ in check.STAGES.values()) < 600
    words = [word for _, commands in check.STAGES.values() for line in commands for word in line]
    assert all((check.ROOT / word).exists() for word in words if word.endswith(".py"))


def test_the_timed_stages_store_their_figures_under_the_name_of_the_gpu(tool, monkeypatch):
    check, started = tool("gpu_check"), {}
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Imagined X1 (8GB)")
    monkeypatch.setattr(check, "run_stages", lambda stages, *_: started.update(stages))
    monkeypatch.setattr("sys.argv", ["gpu_check.py"])
    with pytest.raises(SystemExit):
        check.main()
    option = f"--figures={(ROOT / 'benchmarks/figures/imagined-x1-8gb.json').resolve()}"
    storing = {name for name, (_, commands) in started.items() if option in commands[0]}
    assert storing == {name for name in check.STAGES if name.startswith(("Benchmark", "Tile"))}
    assert tool("environment").this_machine().gpu == "Imagined X1 (8GB)"
