"""Under torchrun, ranks take a sweep's whole runs."""

import json
from pathlib import Path

import numpy as np
from sweeping import DATA
from test_checkpoint import torchrun


def test_a_sweep_on_two_ranks(tmp_path):
    printed = torchrun(tmp_path, Path(__file__).with_name("sweep_on_two_ranks.py"))
    assert printed.count("all checks passed") == 2


def test_the_sweep_command_under_torchrun(tmp_path):
    np.savez(tmp_path / "data.npz", **DATA)
    options = "--data data.npz --step-size 3 --order-seed 1 --order-seed 2 --detector knn"
    printed = torchrun(tmp_path, "-m", "ucl_fast", "sweep", *options.split())
    assert printed.count("over 2 runs") == printed.count("Report:") == 1
    paths = tmp_path.glob("runs/data-sweep/*/results.json")
    assert [json.loads(path.read_text())["config"]["ranks"] for path in paths] == [1, 1]
