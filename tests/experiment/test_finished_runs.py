"""A finished run is evaluated and reported from its folder."""

import csv
import html
import re
import shutil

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
