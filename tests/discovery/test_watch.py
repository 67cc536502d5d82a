"""The watch list shows needles and costly proposals, and little else."""

import numpy as np
from helpers import blob_learner, blobs

import ucl_fast as uf
from ucl_fast.cli import main
from ucl_fast.learner.novelty import search


def haystack(counts, seed):
    """Twelve wide classes, and as class 12 a tight one on the edge of class 0."""
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(13, 48))
    centres[12] = centres[0] + 0.55 * rng.normal(size=48)
    y = np.arange(13).repeat(counts)
    noise = np.random.default_rng(seed).normal(size=(len(y), 48))
    return centres[y] + noise * np.where(y == 12, 0.7, 1)[:, None], y


def haystack_learner():
    learner = uf.Learner(backbone=None)
    learner.learn(*haystack([80] * 12 + [0], 1))
    return learner


def test_a_needle_that_looks_known_is_watched():
    x, y = haystack([80] * 12 + [30], 2)
    found = haystack_learner().discover(x)
    assert found.is_novel[y == 12].mean() < 0.2 and found.new_classes == []
    (group,) = found.watch
    inside = np.isin(found.rows, group.rows)
    assert inside[y == 12].mean() > 0.8 and (y[inside] == 12).mean() > 0.7
    assert group.nearest_known == 0 and "unusual part" in group.reason


def test_batches_with_nothing_new_watch_less_than_a_group_each():
    learner = haystack_learner()
    found = [learner.discover(haystack([80] * 12 + [0], seed)[0]) for seed in range(2, 8)]
    assert sum(len(each.watch) for each in found) < len(found)
    assert not any(each.new_classes for each in found)


def test_a_proposal_that_would_cost_a_labelled_class_too_much_is_watched(monkeypatch):
    learner, x = blob_learner(), blobs([7, 8], 30)[0]
    learner.observe(blobs([9], 30)[0])
    costs = [{5: 0.6, 2: 0.11}, {5: 0.5, 2: 0.1}]  # Class 5 was discovered, and 2 has labels.
    monkeypatch.setattr(search, "estimate_costs", lambda *_: costs)
    found = learner.discover(x)
    assert found.new_classes == [6] and sorted(found.labels) == [-1] * 30 + [6] * 30
    assert (found.groups[6].takes_from, found.groups[6].cost) == (5, 0.5)
    assert [group.reason for group in found.watch] == ["It would take 11% of a labelled class."]


def test_the_commands_show_what_a_proposal_would_take(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    learner = blob_learner()
    learner.rename(2, "owl")
    learner.save("model")
    np.save("batch.npy", blobs([7], 30)[0])
    monkeypatch.setattr(search, "estimate_costs", lambda *_: [{2: 0.08}])
    assert main(["discover", "model", "batch.npy"]) == 0
    assert "8% of owl" in capsys.readouterr().out
    assert "8% of owl" in (tmp_path / "model/discovery.html").read_text(encoding="utf-8")
    assert uf.Workspace("model").last_discovery().groups[5].cost == 0.08
