"""evaluate, report and reproduce."""

import csv
import html
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import small_learner

import ucl_fast as uf
from ucl_fast.cli import main
from ucl_fast.detectors import KNN, ODIN

ODD_NAME = "=<b>$\\x$ é"


@pytest.fixture(scope="module")
def finished(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "first"
    detectors = {"odin": "odin", "task_confidence": "task_confidence", ODD_NAME: "knn"}
    learner = small_learner(epochs=2, device="cpu")
    return folder, uf.run(learner, shapes, step_size=2, detectors=detectors, out=folder)


def test_evaluate_gives_what_the_run_would_have(finished):
    folder, results = finished
    before = (folder / "results.json").read_bytes()
    stale = KNN(None, k=10, dtype=torch.float64).fit_features(torch.ones(10, 16), [0] * 10)
    again = uf.evaluate(
        folder, {"odin": "odin", "task_confidence": "task_confidence", ODD_NAME: stale}
    )
    assert again == results and (folder / "results.json").read_bytes() == before
    with pytest.raises(ValueError, match="odin needs the model and the images"):
        uf.evaluate(folder, {"odin": ODIN(None, eps=0.001, dtype=torch.float64)})


def test_evaluate_on_the_command_line(finished, capsys):
    assert main(["evaluate", str(finished[0])]) == 0
    auroc = uf.evaluate(finished[0], ["rmd"])["average"]["ood"]["rmd"]["auroc"]
    assert re.search(rf"rmd +{auroc:.3f}", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("results.json", b'{"format": 2, "config": {}, "steps": []}', "has format 2"),
        ("results.json", b"{", "results.json is cut short"),
        ("step-01.safetensors", b"cut", "step-01.safetensors is cut short"),
    ],
)
def test_a_damaged_folder_is_refused_by_name(finished, tmp_path, name, content, message):
    shutil.copytree(finished[0], tmp_path / "copy")
    (tmp_path / "copy" / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        uf.evaluate(tmp_path / "copy", ["energy"])


def test_the_report_is_one_file_and_names_stay_text(finished):
    folder, results = finished
    page = (folder / "report.html").read_text(encoding="utf-8")
    sources = re.findall(r'(?:src|href)="([^"]{0,22})', page)
    assert (
        sources == ["data:image/png;base64,"] * len(list(folder.glob("report/*.png"))) and sources
    )
    assert "<b>" not in page and html.escape(ODD_NAME) in page
    with (folder / "report/detectors.csv").open(encoding="utf-8-sig", newline="") as file:
        aurocs = {row["Detector"]: row["AUROC"] for row in csv.DictReader(file)}
    assert aurocs[f"'{ODD_NAME}"] == f"{results['average']['ood'][ODD_NAME]['auroc']:.3f}"


def test_a_report_compares_runs(finished, shapes, tmp_path):
    uf.run(
        small_learner(epochs=1, method="lucir"),
        shapes,
        step_size=6,
        tasks=1,
        out=tmp_path / "first",
    )
    assert main(["report", str(finished[0]), str(tmp_path / "first"), "--out", str(tmp_path)]) == 0
    differences = (tmp_path / "report/differences.csv").read_text(encoding="utf-8-sig")
    assert "method,distill,lucir" in differences and "\nseed," not in differences


def test_reproduce_skips_finished_cells(shapes, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("shapes.npz", **shapes)
    command = ["reproduce", "--data", "shapes.npz", "--epochs", "1", "--method", "lucir"]
    assert main([*command, "--step-size", "5", "--step-size", "9"]) == 1
    assert "step 1 of" not in capsys.readouterr().err  # the second cell's mistake comes first

    command += ["--step-size", "5", "--seed", "0"]
    assert main(command) == 0
    cells = [tmp_path / f"runs/reproduce/lucir-step5-seed{seed}/results.json" for seed in (0, 1)]
    first = cells[0].read_bytes()  # it holds timings, so a second run would differ
    assert main([*command, "--seed", "1"]) == 0 and cells[0].read_bytes() == first
    averages = [json.loads(cell.read_text())["average"]["ood"] for cell in cells]
    mean = np.mean([ood["task_confidence"]["auroc"] for ood in averages])
    assert re.search(rf"lucir +5 +2 +{mean:.3f} .* 0.762 / 0.963 / 0.786", capsys.readouterr().out)

    page = cells[0].with_name("report.html").read_text(encoding="utf-8")
    assert "<td>Published</td>" in page and "<td>0.762</td>" in page and "true labels" not in page
    assert main([*command, "--true-labels"]) == 0 and "Ours, true labels" in capsys.readouterr().out
    bound = cells[0].parent.with_name("lucir-step5-seed0-true-labels")
    assert main(["evaluate", str(bound), "--detector", "knn"]) == 0
    assert "an upper bound" in capsys.readouterr().out
    assert main(["report", str(cells[0].parent), str(bound), "--out", "both"]) == 0
    assert "true_labels,False,True" in Path("both/report/differences.csv").read_text("utf-8-sig")

    np.savez("shapes.npz", **{**shapes, "x_train": shapes["x_train"] // 2})
    assert main(command) == 1 and "another data_checksum" in capsys.readouterr().err
