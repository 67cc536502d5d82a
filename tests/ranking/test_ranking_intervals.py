"""The ranking's intervals: their terms, their coverage, and the verdict that follows from them."""

import numpy as np
import pytest
import torch
from helpers import blob_learner, blobs, small_learner, task
from scipy import stats
from torch import nn

import ucl_fast as uf
from ucl_fast.cli import main
from ucl_fast.ranking.intervals import Sampling, Split

X, Y = blobs(range(4), 40)
NOVEL, NOVEL_LABELS = blobs([7, 8, 9, 10], 15)


def one_split(n_known, n_novel, n_classes=0):
    novel = np.arange(n_novel) % n_classes if n_classes else np.full(n_novel, -1)
    split = Split(np.arange(n_known), n_known + np.arange(n_novel))
    return Sampling([split], np.r_[np.full(n_known, -1), novel])


def held_out(n_classes, n_rows):
    labels = np.arange(n_classes).repeat(n_rows)
    masks = [
        np.isin(labels, group) for group in np.array_split(range(n_classes), min(5, n_classes))
    ]
    return Sampling([Split(np.flatnonzero(~m), np.flatnonzero(m)) for m in masks], labels)


def draw(sampling, rng, shift, spread):
    """A row keeps its noise over the splits, and a novel one is raised by its class's shift."""
    noise = rng.normal(size=len(sampling.classes))
    shifts = shift + spread * rng.normal(size=sampling.classes.max() + 2)
    raised = noise + shifts[sampling.classes]
    return sampling.estimate([np.r_[noise[k], raised[n]] for k, n in sampling.splits])


class Column:
    """A detector whose score is one of the features."""

    def __init__(self, place):
        self.place = place

    def __call__(self, x):
        raise NotImplementedError

    def predict_features(self, features):
        return features[:, self.place]


def rank_columns(known, novel, names):
    detectors = {name: Column(place) for place, name in enumerate(names)}
    train = {"features": known, "labels": np.arange(len(known)) % 2}
    return uf.rank_detectors(None, known, novel, train=train, detectors=detectors)


def test_the_terms_are_those_of_delong_with_ties():
    rng = np.random.default_rng(0)
    known, novel = rng.integers(0, 6, 30), rng.integers(2, 8, 20)
    wins = (np.sign(novel[:, None] - known) + 1) / 2
    auroc, terms = one_split(30, 20).estimate([np.r_[known, novel]])
    assert auroc == pytest.approx(uf.ood_metrics(known, novel).auroc)
    expected = np.r_[(wins.mean(0) - auroc) / 30, (wins.mean(1) - auroc) / 20]
    np.testing.assert_allclose(terms, expected, atol=1e-12)


def test_a_row_that_recurs_counts_once():
    once, scores = one_split(30, 20), np.random.default_rng(0).normal(size=50)
    often = Sampling(once.splits * 5, once.classes)
    expected = once.interval(once.estimate([scores]))
    assert often.interval(often.estimate([scores] * 5)) == pytest.approx(expected)


def test_a_perfect_score_has_the_width_of_what_could_have_been_missed():
    rows, classes = one_split(100, 12), one_split(100, 1000, n_classes=5)
    exact = stats.binomtest(12, 12).proportion_ci()
    assert rows.interval(rows.estimate([np.arange(112)])) == pytest.approx(tuple(exact))
    assert rows.interval(rows.estimate([-np.arange(112)])) == pytest.approx((0, 1 - exact.low))
    low, high = classes.interval(classes.estimate([np.arange(1100)]))
    assert (low, high) == pytest.approx(((1 + stats.binomtest(5, 5).proportion_ci().low) / 2, 1))


@pytest.mark.parametrize(
    ("sampling", "shift", "spread"),
    [
        (one_split(200, 200), 1, 0),
        (one_split(12, 12), 3, 0),
        (one_split(100, 200, n_classes=5), 1.5, 1),
        (held_out(8, 3), 3, 1),
        (held_out(20, 20), 1, 1),
    ],
)
def test_the_intervals_cover_the_true_auroc(sampling, shift, spread):
    rng, truth = np.random.default_rng(0), stats.norm.cdf(shift / (2 + spread**2) ** 0.5)
    estimates = [draw(sampling, rng, shift, spread) for _ in range(120)]
    low, high = np.array([sampling.interval(estimate) for estimate in estimates]).T
    assert ((low <= truth) & (truth <= high)).mean() > 0.9
    if truth < 0.9:  # Away from 1, they are not much wider than the estimates' own spread.
        assert (high - low).mean() < 1.8 * 3.92 * np.std([e.auroc for e in estimates])


def test_luck_among_many_equal_detectors_leaves_the_best_tied():
    rng, sampling, n_behind = np.random.default_rng(0), one_split(150, 150), 0
    for _ in range(60):
        best, *others = (draw(sampling, rng, 1, 0) for _ in range(20))
        n_behind += sampling.gap_interval(max(others, key=lambda e: e.auroc), best, 19)[0] > 0
    assert n_behind <= 5


def test_pairing_finds_a_winner_whose_interval_overlaps_the_next(tmp_path):
    known, novel = np.random.default_rng(0).normal(size=(2, 400, 1))
    ranking = rank_columns(known.repeat(2, 1), novel + np.array([1, 0.9]), ["$a$", "_$b^$"])
    first, second = ranking.detectors
    assert first.interval[0] < second.auroc < first.auroc < second.interval[1]
    assert second.gap_interval[0] < first.auroc - second.auroc < second.gap_interval[1]
    assert (ranking.winner, ranking.tied) == ("$a$", []) and "$a$ wins" in str(ranking)
    axes = ranking.plot(tmp_path / "r.png").axes[0]
    bars = [bar.get_segments()[0][:, 0] for bar in axes.collections]
    np.testing.assert_allclose(bars, [first.interval, second.interval])


def test_an_order_within_the_intervals_has_no_winner():
    known, novel = np.random.default_rng(0).normal(size=(2, 40, 3))
    ranking = rank_columns(known, novel + np.array([1.5, 1.5, -1]), "abc")
    assert ranking.winner is None and {ranking.best, *ranking.tied} == {"a", "b"}
    assert [row[3] for row in ranking.table()] == ["Tied", "-", "yes", "no"]
    assert "within the intervals" in str(ranking) and "wins" not in str(ranking)
    assert "No winner" in ranking.plot().get_suptitle()


def test_held_out_classes_never_make_a_winner():
    detectors = {"knn": "knn", "zero": Column(32)}
    ranking = uf.rank_detectors(None, np.pad(X, [(0, 0), (0, 1)]), labels=Y, detectors=detectors)
    assert (ranking.best, ranking.tied, ranking.winner) == ("knn", [], None)
    assert "clearly ahead on held-out classes" in ranking.verdict
    assert ranking.detectors[0].auroc == 1 and ranking.detectors[0].interval[0] < 0.75


def test_labelled_novel_classes_widen_the_interval(tmp_path):
    np.savez(path := tmp_path / "novel.npz", features=NOVEL, labels=NOVEL_LABELS)
    known, labels = blobs(range(4), 40, seed=1)
    for model in (None, blob_learner()):
        rows, classes = (
            uf.rank_detectors(model, known, novel, labels=labels, detectors=["knn"])
            for novel in (NOVEL, path)
        )
        assert "these very classes" in str(rows) and "4 novel classes" in str(classes)
        assert classes.detectors[0].interval[0] < 0.75 < 0.9 < rows.detectors[0].interval[0]


@pytest.mark.parametrize(
    ("arguments", "step", "message"),
    [
        ((NOVEL[:9],), 1, "novel has 9 rows to score; expected at least 10"),
        ((NOVEL,), 10, "known has 8 rows to score; expected at least 10"),
        ((), 5, "known has 16 rows to score; holding classes out needs at least 20"),
    ],
)
def test_too_few_rows_are_refused(arguments, step, message):
    with pytest.raises(ValueError, match=message):
        uf.rank_detectors(None, X[::step], *arguments, labels=Y[::step])


def test_rows_that_a_learner_has_learned_are_not_scored():
    learner = blob_learner()
    x, y = map(np.concatenate, zip(blobs(range(5), 80), blobs(range(5), 8, 1), strict=True))
    given = uf.rank_detectors(learner, x, labels=y, detectors=["knn"])
    assert "from 40 scored rows" in str(given) and "400 rows of known were left out" in str(given)
    assert "not the AUROC on new classes" in str(given)
    refitted = str(uf.rank_detectors(learner, x[:400], labels=y[:400], detectors=["knn"]))
    assert "from 80 scored rows" in refitted and "320 rows of known were left out" in refitted
    with pytest.raises(ValueError, match="has learned every row of known"):
        uf.rank_detectors(blob_learner(method="distill", epochs=1, holdout=0), x[:400], NOVEL)


OWN_DETECTORS = """
import ucl_fast as uf

class Lowest:
    def __init__(self, model): pass
    def __call__(self, x): raise NotImplementedError
    def predict_logits(self, logits): return -logits.amax(1)

def from_model(model): return uf.detectors.KLMatching(model)
def from_part(model): return uf.detectors.MaxLogit(lambda x, w=model.weight: x @ w.T)
"""


def test_the_command_takes_a_users_own_detectors(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    (tmp_path / "own.py").write_text(OWN_DETECTORS)
    (tmp_path / "net.py").write_text("from torch import nn\nnet = nn.Linear(32, 4)")
    np.savez("known.npz", x=X, y=Y), np.save("novel.npy", NOVEL)
    blob_learner().save("learner")
    options = ["--detector=own.py:Lowest", "--detector=max_logit", "--detector=own.py:from_model"]
    for model in (["net.py:net", "known.npz"], ["learner"]):
        assert main(["rank", *model, *options]) == 0
        lines = map(str.split, capsys.readouterr().out.splitlines())
        cells = {words[0]: words[1:3] for words in lines if words}
        assert cells["Lowest"] == cells["max_logit"] and cells["from_model"][0] == "*"
    command = ["rank", "net.py:net", "known.npz", "--detector=own.py:from_part"]
    assert main(command) == 1 and "while classes are held out" in capsys.readouterr().err
    assert main([*command, "--novel=novel.npy"]) == 0


def test_a_detector_made_from_the_model_sees_no_held_out_class(shapes):
    seen = []

    class Watcher:
        requires_fit = True

        def __init__(self, model):
            self.model = model

        def fit(self, loader):
            x, y = map(torch.cat, zip(*loader, strict=True))
            seen.append((self.model(x).shape[1], y.unique().tolist(), len(list(loader)) > 0))

        def __call__(self, x):
            return -self.model(x).amax(1)

    learner = small_learner(epochs=1)
    learner.learn(*task(shapes, range(4)))
    detectors = {"own": uf.detectors.ForModel(Watcher), "ours": "max_logit"}
    for model, (x, y) in ((nn.Linear(32, 4), (X, Y)), (learner, task(shapes, range(4), "test"))):
        one, other = uf.rank_detectors(model, x, labels=y, detectors=detectors).detectors
        assert one.aurocs == pytest.approx(other.aurocs, abs=1e-3)
    assert seen == [(3, [0, 1, 2], True)] * 8
