import json
import os
import re
from unittest import mock

import numpy as np
import pytest

from ucl_fast.cli import main
from ucl_fast.experiment.recipes import RECIPES, load_recipe


@pytest.fixture(autouse=True)
def folder(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("shapes.npz", **shapes)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "shapes.npz").read_bytes()[:999])
    return tmp_path


def test_the_main_job(folder, capsys):
    assert main(["run", "--device", "cpu"]) == 0
    results = json.loads((folder / "runs/digits-distill/results.json").read_text())
    assert set(results["backends"].values()) == {"native"} and len(results["steps"]) >= 3
    assert results["average"]["accuracy"] >= 0.80
    assert max(metrics["auroc"] for metrics in results["average"]["ood"].values()) >= 0.75
    auroc = results["average"]["ood"]["task_confidence"]["auroc"]
    assert re.search(rf"task_confidence +{auroc:.3f}", capsys.readouterr().out)


def test_the_main_jobs_scores_and_kmeans_on_the_compiled_triton_kernels(executor, folder):
    """The clusters, and so the training, must come out as they do in C++."""

    def results(backend):
        with mock.patch.dict(os.environ, UCL_FAST_BACKEND=backend):
            assert main(["run", "--epochs", "2", "--out", backend]) == 0
        return json.loads((folder / backend / "results.json").read_text())

    with executor.recording() as launches:
        ours, native = results("triton"), results("native")
    used = {"scores", "task_confidence", "seed_screen", "assign", "lloyd_means"}
    assert {f"{name}_kernel" for name in used} <= {each.name for each in launches}
    assert ours["backends"]["kmeans"] == ours["backends"]["scores"] == "triton"
    for step, expected in zip(ours["steps"], native["steps"], strict=True):
        for key in ("pseudo_label_accuracy", "loss", "accuracy"):
            assert step[key] == expected[key]
        for name, metrics in (step["ood"] or {}).items():
            assert metrics == pytest.approx(expected["ood"][name], abs=1e-4)


def test_options_change_the_recipe_and_a_second_run_gets_its_own_folder(folder):
    main(["run", "--data", "shapes.npz", "--method", "lucir", "--step-size", "5", "--epochs", "1"])
    options = "--recipe paper --method lucir --step-size 2 --tasks 2 --epochs 1 --order-seed 3"
    assert main(["run", "--data", "shapes.npz", *options.split()]) == 0
    config = json.loads((folder / "runs/shapes-lucir-2/results.json").read_text())["config"]
    expected = {
        "method": "lucir",
        "schedule": "step",
        "first_epochs": 1,
        "tasks": 2,
        "order_seed": 3,
    }
    assert {key: config[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--sed 1", "No such option: --sed"),
        ("--epochs many", "Invalid value for '--epochs'"),
        ("--epochs 0", "epochs is 0"),
        ("--seed -1", "seed is -1"),
        ("--method ewc", "method is 'ewc'"),
        ("--recipe quick", "'quick' is neither a file nor one of paper, short"),
        ("--data missing.npz", "missing.npz does not exist"),
        ("--data cut.npz", "cut.npz is not an .npz file, or is cut short"),
        ("--data shapes.npz", "the first task has 10 classes and the data 6"),
        ("--tasks 9", "tasks is 9"),
        ("--out shapes.npz", "shapes.npz"),
        ("--device gpu", "device is 'gpu'"),
    ],
)
def test_a_mistake_gets_one_line_before_any_training(folder, capsys, arguments, message):
    assert main(["run", *arguments.split()]) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("ucl-fast: error:") and message in line
    assert not (folder / "runs").exists()


def test_the_papers_recipe():
    config = RECIPES["paper"].make_learner().config
    keys = "epochs", "first_epochs", "batch_size", "lr", "momentum", "weight_decay", "memory"
    assert [config[key] for key in keys] == [120, 120, 128, 0.1, 0.9, 5e-4, 2000]


def test_a_recipe_as_a_windows_editor_saves_it(folder):
    (folder / "r.toml").write_bytes(
        '\ufeffbase = "paper"\r\nlr = 1  # é\r\nflip = false\r\n'.encode()
    )
    assert load_recipe("r.toml") == RECIPES["paper"].replace(lr=1, flip=False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"epoch = 3", "unknown key 'epoch'; the nearest known one is 'epochs'"),
        (b'epochs = "3"', "epochs is '3'; expected a whole number"),
        (b"", "holds no settings"),
        (b"flip = 0", "expected true or false"),
        (b"lr = 0,1", "not valid TOML.*line 1"),
        (b'base = "long"', "base is 'long'"),
        ("lr = 1".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_wrong_recipe_names_the_cause(folder, text, message):
    (folder / "r.toml").write_bytes(text)
    with pytest.raises(ValueError, match=message):
        load_recipe("r.toml")
