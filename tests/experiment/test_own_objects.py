"""A run's folder is taken for this run only if the user's own objects are the same."""

import functools
import json

import numpy as np
import pytest
import torch
from helpers import blobs

import ucl_fast as uf
from ucl_fast.cli import main
from ucl_fast.experiment import figures

DATA = dict(
    zip(
        ("x_train", "y_train", "x_test", "y_test"),
        (*blobs(range(4), 20), *blobs(range(4), 5, seed=1)),
        strict=True,
    )
)


class Mine:
    def __init__(self, w):
        self.options = {"w": np.array([w])}

    def __call__(self, x):
        return x[:, int(self.options["w"][0])]


def closure(w):
    return lambda x: x[:, w]


def by_default(w):
    return lambda x, w=w: x[:, w]


def partial(w):
    return functools.partial(torch.select, dim=1, index=w)


def run(out, **options):
    detectors = options.pop("detectors", None)
    learner = uf.Learner(backbone=None, **options)
    return uf.run(learner, DATA, step_size=2, out=out, detectors=detectors)


@pytest.mark.parametrize("make", [Mine, closure, by_default, partial, lambda w: Mine(w).__call__])
@pytest.mark.parametrize("place", ["detector", "detectors"])
def test_another_value_is_another_run(tmp_path, make, place):
    def options(w):
        return {place: make(w) if place == "detector" else {"mine": make(w)}}

    assert run(tmp_path, **options(1)) == run(tmp_path, **options(1))
    with pytest.raises(FileExistsError, match=r"another .*own_objects"):
        run(tmp_path, **options(5))


def test_the_learners_own_detector_is_scored(tmp_path):
    assert "Mine" in run(tmp_path, detector=Mine(1))["average"]["ood"]


@pytest.mark.parametrize(("line", "method"), [('method = "lucir"', "lucir"), ("", "prototypes")])
def test_a_recipes_method_stands_for_embeddings(tmp_path, monkeypatch, line, method):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", **DATA)
    (tmp_path / "a.toml").write_text(f"epochs = 1\nstep_size = 2\n{line}")
    assert main(["run", "--data", "data.npz", "--recipe", "a.toml", "--out", "out"]) == 0
    assert json.loads((tmp_path / "out/results.json").read_text())["config"]["method"] == method


def test_runs_that_share_no_detector_each_show_their_own():
    runs = {name: run(None, detectors=[d]) for name, d in (("a", "energy"), ("b", "knn"))}
    labels = figures.plot_by_step(runs).axes[2].get_legend_handles_labels()[1]
    assert labels == ["a: energy", "b: knn", "chance"]
