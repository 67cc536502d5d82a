"""The paper's tables agree with `evaluate`, and the manual with the shipped runs."""

import dataclasses
import importlib
import re

import numpy as np
import pytest
from helpers import ROOT
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import cosine_similarity

import ucl_fast as uf
from ucl_fast.data.datasets import load_dataset
from ucl_fast.experiment.run_folder import RunFolder

SHIPPED = sorted(ROOT.glob("benchmarks/reference_runs/*/"))


@pytest.fixture(scope="module")
def script():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "benchmarks")
        yield importlib.import_module("paper_table")


@pytest.fixture(scope="module")
def folder(shapes, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    uf.run(uf.Learner(epochs=2, batch_size=16, memory=30, holdout=0), shapes, step_size=2, out=out)
    return out


@pytest.fixture(scope="module")
def run(script, folder, shapes):
    return script.restore(folder, load_dataset(shapes))


def rows_of(table):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]


def test_a_cell_has_the_runs_means_inside_their_intervals(script, run, monkeypatch):
    draw = script.draw_counts
    monkeypatch.setattr(script, "draw_counts", lambda labels: draw(labels)[:50])
    (row,) = rows_of(script.cell_table([run]))
    expected = run.results["average"]["ood"]["task_confidence"]
    for cell, key in zip(row[1:4], ["auroc", "aupr_in", "fpr95"], strict=True):
        mean, low, high = map(float, re.findall(r"[\d.]+", cell))
        assert mean == pytest.approx(expected[key], abs=5e-4) and low <= mean <= high


def test_a_step_is_split_by_the_age_of_its_known_classes(script, run):
    step, row = run.steps[1], rows_of(script.step_table([run]))[1]
    for cell, classes in zip(row[-2:], run.task_classes[1::-1], strict=True):
        kept = np.isin(step.labels, [*classes, *run.task_classes[2]])
        expected = roc_auc_score(step.is_novel[kept], step.scores["task_confidence"][kept])
        assert float(cell) == pytest.approx(expected, abs=5e-4)


def test_the_first_run_chooses_the_detector_that_the_others_report(script, run, folder):
    names = ["task_confidence", "knn"]
    ood = uf.evaluate(folder, names)["average"]["ood"]
    best, worst = sorted(names, key=lambda name: -ood[name]["auroc"])
    swapped = [
        dataclasses.replace(s, scores={best: s.scores[worst], worst: s.scores[best]})
        for s in run.steps
    ]
    other = dataclasses.replace(run, steps=swapped)
    first, second, gains = rows_of(script.ranking_table([run, other], "Detector", names))
    high, low = (ood[name]["auroc"] for name in (best, worst))
    assert high > low
    assert first == [best, f"{high:.3f}", f"{low:.3f}"] and second[0] == worst
    gain = (high - low) * (best == "knn")
    assert [float(cell.split()[0]) for cell in gains[1:]] == pytest.approx([gain, -gain], abs=5e-4)


def relabelled(run, score, **config):
    """Returns `run` as a run with true labels, whose task confidence is `score` of each step."""
    steps = [dataclasses.replace(s, scores={"task_confidence": score(s)}) for s in run.steps]
    config = run.results["config"] | {"true_labels": True} | config
    return dataclasses.replace(run, name="true", results={"config": config}, steps=steps)


def test_true_labels_gain_what_their_run_has_over_its_twin(script, run):
    perfect = relabelled(run, lambda step: step.is_novel.double())
    other_seed = relabelled(run, lambda step: -step.is_novel.double(), seed=1)
    ((name, _, gain, _),) = rows_of(script.label_table([perfect, other_seed, run]))
    mean, low, high = map(float, re.findall(r"-?[\d.]+", gain))
    expected = 1 - run.results["average"]["ood"]["task_confidence"]["auroc"]
    assert name == f"`{run.name}`" and mean == pytest.approx(expected, abs=5e-4)
    assert 0 < low < mean < high


def test_the_gain_from_true_labels_pairs_the_steps_and_the_resamples(script, run):
    same = relabelled(run, lambda step: step.scores["task_confidence"])
    (row,) = rows_of(script.label_table([run, dataclasses.replace(same, steps=same.steps[:1])]))
    assert row[1:] == ["1", "0.000 (0.000 to 0.000)", "0.000 to 0.000"]


@pytest.mark.parametrize("method", ["distill", "lucir"])
def test_the_cosine_reading_gives_the_cosines_of_either_head(script, shapes, tmp_path, method):
    learner = uf.Learner(method=method, epochs=1, batch_size=16, memory=30, holdout=0)
    uf.run(learner, shapes, step_size=2, tasks=2, out=tmp_path)
    step, head = RunFolder(tmp_path).read_step(1), learner.model.head
    cosines = cosine_similarity(step.outputs.features, head.weight.detach())
    biases = head(0 * step.outputs.features).detach()
    z = script.readings.BIASES["cosine"](step.outputs.logits - biases, step)
    assert np.corrcoef(z.flatten(), cosines.flatten())[0, 1] > 0.9999


def test_resampled_classes_stay_whole_and_in_their_tasks(run):
    labels, tasks = np.arange(12) % 6, [np.array([4, 0, 2]), np.array([1, 3, 5])]
    counts = dataclasses.replace(run, task_classes=tasks).draw_classes(labels)
    assert (counts[:, :6] == counts[:, 6:]).all() and counts.std(0).min() > 0.5
    assert all((counts[:, classes].sum(1) == 3).all() for classes in tasks)


def test_an_unfinished_run_gets_no_mean(script, run):
    unfinished = dataclasses.replace(run, steps=run.steps[:1])
    assert script.make_tables([unfinished]) == [script.step_table([unfinished])]


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.name)
def test_the_manual_gives_the_figures_of_the_shipped_weights(path):
    results, page = RunFolder(path).read_results(), (ROOT / "docs/results.md").read_text("utf-8")
    scored = [step for step in results["steps"] if step["ood"]]
    for number, step in enumerate(scored, 1):
        figures = f"{step['accuracy']:.3f} | {step['ood']['task_confidence']['auroc']:.3f}"
        assert re.search(rf"\| `{path.name}` \| {number} \|.*\| {re.escape(figures)} \|", page)
    if len(scored) == results["config"]["tasks"] - 1:
        mean = results["average"]["ood"]["task_confidence"]
        cells = (rf"{mean[key]:.3f} \(.*?\)" for key in ("auroc", "aupr_in", "fpr95"))
        assert re.search(r" \| ".join([f"`{path.name}`", *cells]), page)
        assert f"{mean['auroc']:.3f}" in (ROOT / "README.md").read_text("utf-8")
