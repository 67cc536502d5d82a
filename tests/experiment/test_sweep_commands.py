"""The command `sweep`, and the means that `report` gives."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest
from sweeping import DATA, trained

import ucl_fast as uf
from ucl_fast.cli import main
from ucl_fast.experiment import checkpoint

OWN_CODE = """
from torch import nn
import ucl_fast as uf

class Mine(uf.Finetune):
    pass

def net():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 8), nn.ReLU())
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(checkpoint, "write_report", lambda *_: None)
    np.savez("data.npz", **DATA)


def test_all_methods_and_one_of_your_own_get_a_row_each(shapes, capsys):
    np.savez("shapes.npz", **shapes)
    Path("own.py").write_text(OWN_CODE)
    options = "--data shapes.npz --backbone own.py:net --epochs 1 --step-size 3 --order-seed 1"
    command = ["sweep", *options.split(), "--method", "own.py:Mine"]
    assert main(command) == 0
    results = Path("runs/shapes-sweep").glob("mine.*/results.json")
    first = (path := next(results)).read_bytes()  # It holds timings, which a second run changes.
    capsys.readouterr()
    assert main([*command, "--method", "all"]) == 0 and path.read_bytes() == first
    rows = re.findall(r"^ +(\w+)(?: +-?\d\.\d{3}){4} *$", capsys.readouterr().out, re.MULTILINE)
    assert " ".join(rows) == "Mine finetune distill lucir icarl wa bic der refine"
    assert main([*command, "--method", "other.py:Mine"]) == 1
    assert "two methods are called Mine" in capsys.readouterr().err


def test_other_settings_go_to_another_folder_and_report_gives_the_same_means(capsys):
    options = "--data data.npz --step-size 2 --step-size 3 --order-seed 1 --order-seed 2"
    command = ["sweep", *options.split(), "--detector", "knn"]
    assert main([*command, "--detector", "nearest_mean"]) == 0
    printed = capsys.readouterr().out
    assert "knn AUROC" in printed and "nearest_mean AUROC" in printed and "…" not in printed
    assert main(["report", "runs/data-sweep"]) == 0 and "over 2 runs" in capsys.readouterr().out
    ours, theirs = Path("runs/comparison/report/table.csv"), Path("runs/data-sweep/table.csv")
    assert ours.read_bytes() == theirs.read_bytes()
    assert main([*command, "--out", "runs/data-sweep"]) == 1
    assert "another detectors" in capsys.readouterr().err
    assert main(command) == 0 and Path("runs/data-sweep-2/table.tex").exists()


def test_a_recipe_names_the_method_and_the_order():
    Path("mine.toml").write_text('method = "wa"\norder_seed = 4\nepochs = 1\nstep_size = 3')
    assert main(["sweep", "--data", "data.npz", "--recipe", "mine.toml", "--out", "out"]) == 0
    assert [path.parent.name for path in Path("out").glob("*/results.json")] == [
        "wa-step3-order4-seed4"
    ]


def test_a_stated_order_is_run_with_three_seeds(capsys):
    options = "--data data.npz --class-order 5,4,3,2,1,0 --step-size 3 --tasks 1 --out out"
    assert main(["sweep", *options.split()]) == 0 and "over 3 runs" in capsys.readouterr().out
    assert set(pandas.read_csv("out/runs.csv").seed) == {1993, 1, 2}
    assert main(["sweep", *options.split(), "--order-seed", "1"]) == 1
    assert "expected only one of them" in capsys.readouterr().err


def test_report_averages_only_finished_repeats_of_one_experiment(capsys):
    def run(out, order_seed, seed=0, make=None, **options):
        options = {"step_size": 2, "detectors": ["energy"], "order_seed": order_seed} | options
        return uf.run((make or trained())(seed), DATA, out=Path("all", out), **options)

    def stop(task, done, total):
        if task == 3:
            raise KeyboardInterrupt

    repeats = [run("a", 1), run("b", 2), run("c", 2, seed=1)]
    shutil.copytree("all/a", "all/copy")
    with pytest.raises(KeyboardInterrupt):
        run("part", 3, progress=stop)
    run("faster", 4, make=trained(lr=0.2))
    run("labels", 5, true_labels=True)
    run("other-detector", 6, detectors=["knn"])
    run("short", 7, tasks=2)
    assert main(["report", "all", "./all/b", "--out", "out"]) == 0
    frame = pandas.read_csv("out/report/table.csv").query("metric == 'average_accuracy'")
    assert dict(zip(frame.method, frame.n, strict=True)) == {
        "finetune (tasks=3, lr=0.1)": 3,
        "finetune (tasks=3, lr=0.2)": 1,
        "finetune (tasks=3, lr=0.1) (true labels)": 1,
        "finetune (tasks=3, lr=0.1) #2": 1,
        "finetune (tasks=2, lr=0.1)": 1,
    }
    values = [results["average"]["accuracy"] for results in repeats]
    expected = np.mean(values), np.std(values, ddof=1)
    assert frame[["mean", "std"]].iloc[0].tolist() == pytest.approx(expected)
    for text in capsys.readouterr().out, Path("out/report.html").read_text(encoding="utf-8"):
        assert "part is in no mean: it has 2 of 3 tasks" in text
        assert "copy is in no mean: it is the same run as a" in text
