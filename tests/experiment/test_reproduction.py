"""The command that reproduces the paper's table."""

import json
import re
from pathlib import Path

import numpy as np

import ucl_fast as uf
from ucl_fast.cli import main
from ucl_fast.experiment.recipes import RECIPES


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


def test_reproduce_reuses_a_folder_as_releases_wrote_it(shapes, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("ucl_fast.experiment.checkpoint.write_report", lambda *_: None)
    np.savez(data := tmp_path / "shapes.npz", **shapes)
    recipe = RECIPES["paper"].replace(method="distill", step_size=5, seed=3, epochs=1)
    folder = tmp_path / "out/distill-step5-seed3"
    uf.run(recipe.make_learner(), data, **recipe.run_arguments(), out=folder)
    options = "--epochs 1 --method distill --step-size 5 --seed 3 --seed 3"
    assert (
        main(["reproduce", *options.split(), "--data", str(data), "--out", str(folder.parent)]) == 0
    )
    assert "Task 1" not in capsys.readouterr().err and (folder.parent / "table.tex").exists()
