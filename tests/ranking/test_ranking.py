"""rank_detectors, the rank command, and the last layer for detectors that are asked for by name."""

import copy
import re

import numpy as np
import pytest
import torch
from helpers import blob_learner, blobs, same_state, small_learner, task
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ucl_fast as uf
from ucl_fast import detectors
from ucl_fast.cli import main
from ucl_fast.detectors.core.registry import NAMED_DETECTORS

NEED_A_HEAD = {name for name, made in NAMED_DETECTORS.items() if hasattr(made.func, "needs_head")}
X, Y = (torch.from_numpy(a) for a in blobs(range(4), 40))
NOVEL = torch.from_numpy(blobs([7, 8], 15)[0])


def classifier():
    """Takes the blobs as maps (32, 1, 1), spreads them over 2 x 2 pixels, and pools them."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        encoder = nn.Sequential(
            nn.Unflatten(1, (32, 1, 1)),
            nn.ConvTranspose2d(32, 20, 2),
            nn.Softplus(4),
            nn.Dropout(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
        ).eval()
        head = nn.Linear(20, 4)
    with torch.no_grad():
        means = 3 * encoder(X).view(4, 40, 20).mean(1)
        head.weight.copy_(means), head.bias.copy_(-means.square().sum(1) / 6)
    return nn.Sequential(encoder, head)


def aurocs(ranking):
    return {row.name: row.auroc for row in ranking.detectors}


def auroc(score, known, novel):
    return uf.ood_metrics(score(known), score(novel)).auroc


@pytest.fixture(scope="module")
def noisy():
    """Known and novel rows that overlap, so that detectors differ."""
    noise = torch.randn(190, 32, generator=torch.Generator().manual_seed(0))
    return X + noise[:160], NOVEL + noise[160:]


def test_every_detector_on_a_model_gives_what_it_gives_alone(noisy):
    model, (known, novel) = classifier().train(), noisy
    before, train = copy.deepcopy(model.state_dict()), TensorDataset(X, Y)
    with torch.inference_mode():
        ranking = uf.rank_detectors(model, known, novel, train=train)
    assert model.training and same_state(model.state_dict(), before) and not ranking.left_out
    assert not any(module._forward_hooks for module in model.modules())
    got = aurocs(ranking)
    assert got.keys() == {*NAMED_DETECTORS, "adascale", "rankfeat"}
    assert [*got.values()] == sorted(got.values(), reverse=True) and ranking.best == next(iter(got))
    encoder, head = model
    alone = {
        "energy_t1": detectors.EnergyBased(model),
        "knn": detectors.KNN(encoder, 10),
        "fdbd": detectors.fDBD(encoder, head),
        "ash": detectors.ASH(encoder, head),
        "odin": detectors.ODIN(model, eps=0.001, dtype=torch.float64),
        "adascale": detectors.AdaSCALE(encoder, head),
        "rankfeat": detectors.RankFeat(encoder[:4], head),
    }
    for name, detector in alone.items():
        assert got[name] == pytest.approx(auroc(detector.fit(train), known, novel), abs=1e-3), name
    assert {r.name for r in ranking.detectors if r.runs_model} == {"odin", "adascale", "rankfeat"}


def test_a_held_out_class_loses_its_logit_its_weights_and_its_rows(noisy):
    (encoder, head), known = (model := classifier()), noisy[0]
    names = ["max_logit", "knn", "fdbd", "odin"]
    ranking = uf.rank_detectors(model, known, labels=Y, train=[(X, Y)], detectors=names)
    expected = {name: [] for name in names}
    for label in range(4):
        kept, rest = torch.arange(4) != label, nn.Linear(20, 3)
        rest.load_state_dict({name: values[kept] for name, values in head.state_dict().items()})
        less = nn.Sequential(encoder, rest)
        alone = (
            detectors.MaxLogit(less),
            detectors.KNN(encoder, 10),
            detectors.fDBD(encoder, rest),
            detectors.ODIN(less, eps=0.001, dtype=torch.float64),
        )
        for name, detector in zip(names, alone, strict=True):
            detector.fit([(X[label != Y], Y[label != Y])])
            expected[name].append(auroc(detector, known[label != Y], known[label == Y]))
    for row in ranking.detectors:
        np.testing.assert_allclose(sorted(row.aurocs), sorted(expected[row.name]), atol=1e-3)
    assert "4 classes were held out in 4 turns" in str(ranking) and "that bias" in str(ranking)


def test_stored_outputs_rank_as_the_model_does(noisy, tmp_path, capsys):
    model, known = classifier(), noisy[0]
    with torch.no_grad():
        np.savez(
            path := tmp_path / "o.npz", features=model[0](known), logits=model(known), labels=Y
        )
    names = ["gen", "rmd", "vim", "react"]
    expected = aurocs(uf.rank_detectors(model, [(known, Y)], detectors=names, folds=2))
    options = [word for name in names for word in ("--detector", name)]
    assert main(["rank", str(path), *options, "--folds=2", f"--out={tmp_path / 'r.svg'}"]) == 0
    printed = capsys.readouterr().out
    for name in names:
        figure = float(re.search(rf"{name} +([.\d]+)", printed)[1])
        assert figure == pytest.approx(expected[name], abs=2e-3)
    assert "AUROC: higher is better" in (tmp_path / "r.svg").read_text()


def test_what_does_not_apply_is_left_out_with_the_reason():
    names = np.array(["cat", "dog", "$emu", "fox"])[Y]
    features = uf.rank_detectors(None, X, NOVEL, labels=names)
    assert aurocs(features)["knn"] == 1 and "reads logits" in features.left_out["gen"]
    assert features.left_out.keys() >= NEED_A_HEAD and "the model" in features.left_out["odin"]
    model = classifier()
    bent = uf.rank_detectors(lambda x: model(x).tanh(), [(X, Y)], NOVEL)
    assert "give the model's last layer as head" in bent.left_out["knn"] and "odin" in aurocs(bent)
    told = uf.rank_detectors(lambda x: model(x), [(X, Y)], NOVEL, head=model[1], detectors=["she"])
    assert told.best == "she"
    shuffled = DataLoader(TensorDataset(X, Y), 50, shuffle=True, generator=torch.Generator())
    with pytest.raises(ValueError, match=r"odin cannot be ranked.*neither shuffles"):
        uf.rank_detectors(model, shuffled, NOVEL, detectors=["odin"])


def test_a_label_below_zero_is_novel(noisy):
    labels, names = [*Y.tolist(), *[-1] * 30], ["knn", "odin"]
    joined = uf.rank_detectors(classifier(), torch.cat(noisy), labels=labels, detectors=names)
    apart = uf.rank_detectors(classifier(), *noisy, labels=Y, detectors=names)
    assert aurocs(joined) == aurocs(apart)


def test_a_learner_is_ranked_as_it_scores(noisy):
    learner, (known, novel) = blob_learner(), noisy
    ranking = uf.rank_detectors(learner, known * 0.2 + novel[:1], novel)
    assert "a PrototypeHead is not linear" in ranking.left_out["vim"]
    for name, got in aurocs(ranking).items():
        scores = (learner.novelty(x, detector=name) for x in (known * 0.2 + novel[:1], novel))
        assert got == pytest.approx(uf.ood_metrics(*scores).auroc, abs=1e-3), name


def test_prototypes_are_made_anew_without_a_merged_class(noisy):
    learner, known = uf.Learner(backbone=None, holdout=0), noisy[0] * 0.3 + NOVEL[:1]
    learner.learn(X, Y)
    learner.merge(0, 3)
    (row,) = uf.rank_detectors(learner, known, labels=Y, detectors=["max_logit"]).detectors
    expected = []
    for group in ([0, 3], [1], [2]):
        out, other = np.isin(Y, group), uf.Learner(backbone=None, holdout=0, detector="max_logit")
        other.learn(X[~out], Y[~out])
        expected.append(auroc(other.novelty, known[~out], known[out]))
    np.testing.assert_allclose(sorted(row.aurocs), sorted(expected), atol=1e-3)


def test_the_command_on_a_learner_and_on_a_classifier(shapes, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blob_learner().save("learner")
    assert main(["rank", "learner", "--folds", "2"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "made anew" in printed and "now uses" in printed
    assert re.search(r"Left out (\w+, )*fdbd\b", printed)
    assert (tmp_path / "ranking.png").read_bytes().startswith(b"\x89PNG")
    np.savez("known.npz", x=X, y=Y), np.save("novel.npy", NOVEL)
    (tmp_path / "net.py").write_text("from torch import nn\ndef build(): return nn.Linear(32, 4)")
    assert main(["rank", "net.py:build", "known.npz", "--novel=novel.npy", "--detector=knn"]) == 0
    assert re.search(r"knn +1\.000", capsys.readouterr().out)
    for wrong, message in (
        (["net.py:other", "known.npz"], "no classifier or function called other"),
        (["net.py:build"], "known is None"),
        (["known.npz"], "expected features, logits or both"),
        (["nowhere"], "is not a learner's folder"),
        (["learner", "--out=r.txt"], "expected a .png"),
    ):
        assert main(["rank", *wrong]) == 1 and message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((None, X), {}, "known has no labels"),
        ((None, X[:80]), {"labels": Y[:80]}, "needs 3, so give novel rows"),
        ((None, X, NOVEL[:, :5]), {"labels": Y}, "novel has 5 features; expected 32"),
        ((None, X / 0), {"labels": Y}, "known's features"),
        ((None, {"logits": X[:, :3], "labels": Y}), {}, "a label is 3; expected the place"),
        ((None, X), {"labels": Y, "detectors": ["vim"]}, "vim cannot be ranked.*no logits"),
        ((None, X), {"labels": Y, "detectors": ["best"]}, "expected one of"),
        ((None, X), {"labels": Y, "detectors": [detectors.MCM(None, X[:4])]}, "of its own"),
        ((classifier(), [(X, Y)]), {"head": nn.Linear(1, 1)}, "never called head"),
    ],
)
def test_bad_input(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        uf.rank_detectors(*arguments, **options)


def test_evaluate_recovers_the_last_layer_of_a_run(shapes, tmp_path):
    names, learner = sorted(NEED_A_HEAD), small_learner(epochs=3)
    ran = uf.run(learner, shapes, step_size=3, detectors=names, out=tmp_path)["average"]["ood"]
    again = uf.evaluate(tmp_path)
    assert again["left_out"].keys() == {"odin"}
    for name in names:
        assert again["average"]["ood"][name]["auroc"] == pytest.approx(ran[name]["auroc"], abs=2e-3)
    x = task(shapes, [0])[0]
    assert np.array_equal(
        learner.novelty(x, detector="lts"),
        learner.novelty(x, detector=detectors.LTS(None, dtype=torch.float64)),
    )


def test_evaluate_names_what_needs_a_linear_layer(tmp_path, capsys):
    data = {"x_train": X, "y_train": Y, "x_test": X, "y_test": Y}
    uf.run(uf.Learner(backbone=None), data, step_size=2, out=tmp_path)
    assert main(["evaluate", str(tmp_path)]) == 0
    assert re.search("Left out.* vim.*not a linear function", capsys.readouterr().out)
    with pytest.raises(ValueError, match="needs a linear last layer"):
        uf.evaluate(tmp_path, ["vim"])
