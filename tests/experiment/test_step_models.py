"""The models that a run keeps: scoring detectors on them, going on from them, shipping them."""

import json
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import ROOT, blobs, same_state, small_backbone, small_learner, snapshot
from sklearn.metrics import roc_auc_score

import ucl_fast as uf
from ucl_fast.cli import main
from ucl_fast.experiment import checkpoint
from ucl_fast.experiment.run_folder import RunFolder

DETECTORS = ["odin", "task_confidence", "knn"]
OWN_DETECTORS = """
from pytorch_ood.detector import ODIN
from ucl_fast.detectors import KNN, Mahalanobis

ready = KNN(None, k=3)

def theirs(model):
    return ODIN(model, eps=0.001, temperature=1000)
"""


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr(checkpoint, "write_report", lambda *_: None)


def figures(results):
    skipped = "seconds", "checksum", "model_checksum", "restored_from"
    return [{k: v for k, v in step.items() if k not in skipped} for step in results["steps"]]


def aurocs(results, name):
    return [step["ood"][name]["auroc"] for step in results["steps"] if step["ood"]]


def shuffled(data):
    orders = {
        s: np.random.default_rng(1).permutation(len(data[f"y_{s}"])) for s in ("train", "test")
    }
    return {key: values[orders[key[2:]]] for key, values in data.items()}


def resnet_learner(**settings):
    return uf.Learner(**{"epochs": 2, "batch_size": 16, "memory": 30, "holdout": 0} | settings)


def run(learner, data, **options):
    return uf.run(learner, data, **{"step_size": 2, "detectors": DETECTORS} | options)


@pytest.fixture(scope="module")
def kept(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kept")
    return folder, run(resnet_learner(), shapes, out=folder)


def embeddings():
    (x, y), (x_test, y_test) = blobs(range(6), 40), blobs(range(6), 10, seed=1)
    return {"x_train": x, "y_train": y, "x_test": x_test, "y_test": y_test}


LEARNERS = {
    "distill": lambda: small_learner(epochs=2),
    "lucir with held-out images": lambda: small_learner(epochs=2, method="lucir", holdout=0.1),
    "refine": lambda: resnet_learner(epochs=1, method="refine"),
    "a frozen backbone": lambda: small_learner(method="prototypes"),
    "embeddings": lambda: uf.Learner(backbone=None),
}


@pytest.mark.parametrize("kind", LEARNERS)
def test_a_run_goes_on_from_kept_models_as_if_it_had_trained_them(shapes, tmp_path, kind):
    data, trained = embeddings() if kind == "embeddings" else shapes, set()
    options = {"detectors": ["task_confidence", "knn"]}
    run(LEARNERS[kind](), data, tasks=2, out=tmp_path, **options)
    alone, continued = LEARNERS[kind](), LEARNERS[kind]()
    expected = run(alone, data, **options)
    got = run(
        continued, data, start_from=tmp_path, progress=lambda t, *_: trained.add(t), **options
    )
    assert trained == {3} and figures(got) == figures(expected)
    assert same_state(snapshot(continued), snapshot(alone))


def test_a_run_with_true_labels_shares_only_the_first_task(kept, shapes):
    trained = set()
    got = run(
        resnet_learner(),
        shapes,
        true_labels=True,
        start_from=kept[0],
        progress=lambda task, *_: trained.add(task),
    )
    assert trained == {2, 3}
    assert figures(got) == figures(run(resnet_learner(), shapes, true_labels=True))


def test_kept_models_do_not_follow_ones_that_were_trained_anew(kept, shapes, tmp_path):
    def stop(task, *_):
        if task == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(resnet_learner(), shuffled(shapes), out=tmp_path, progress=stop)
    got = run(resnet_learner(), shuffled(shapes), out=tmp_path, start_from=kept[0])
    assert figures(got) == figures(run(resnet_learner(), shuffled(shapes)))


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"lr": 0.5}, {}, r"another lr \(0.1 there, 0.5 here\)"),
        ({"method": "lucir"}, {}, "another method"),
        ({}, {"order_seed": 5}, "first task has other classes"),
        ({}, {"step_size": 3}, "first task has other classes"),
    ],
)
def test_a_run_does_not_start_from_one_that_learned_otherwise(
    kept, shapes, tmp_path, settings, options, message
):
    with pytest.raises(ValueError, match=message):
        run(resnet_learner(**settings), shapes, start_from=kept[0], out=tmp_path / "new", **options)
    assert not (tmp_path / "new").exists()


def test_nor_from_one_whose_own_method_had_other_attributes(shapes, tmp_path):
    class Weighted(uf.Method):
        def __init__(self, weight):
            self.weight = weight

        def loss(self, step):
            return self.weight * step.features.square().mean()

    run(small_learner(epochs=1, method=Weighted(1)), shapes, tasks=1, out=tmp_path)
    with pytest.raises(ValueError, match="another method_checksum"):
        run(small_learner(epochs=1, method=Weighted(2)), shapes, tasks=1, start_from=tmp_path)


def test_evaluate_with_the_data_gives_what_the_run_did(kept, shapes):
    folder, results = kept
    assert uf.evaluate(folder, DETECTORS, data=shapes) == results
    again = uf.evaluate(folder, DETECTORS, data=shuffled(shapes))
    assert again["average"]["accuracy"] == results["average"]["accuracy"]
    for name in DETECTORS:
        assert aurocs(again, name) == pytest.approx(aurocs(results, name), abs=1e-9)


@pytest.mark.parametrize("key", ["x_train", "y_train", "x_test", "y_test"])
def test_other_data_is_refused(kept, shapes, key):
    with pytest.raises(ValueError, match="holds other images or labels"):
        uf.evaluate(kept[0], ["energy"], data=shapes | {key: np.roll(shapes[key], 1, axis=0)})


def test_a_backbone_of_your_own_is_asked_for(shapes, tmp_path):
    results = run(small_learner(epochs=1), shapes, out=tmp_path)
    with pytest.raises(ValueError, match="saved with a backbone of your own"):
        uf.evaluate(tmp_path, DETECTORS, data=shapes)
    assert uf.evaluate(tmp_path, DETECTORS, data=shapes, backbone=small_backbone()) == results
    with pytest.raises(TypeError, match="unexpected keyword argument 'backbon'"):
        uf.evaluate(tmp_path, DETECTORS, data=shapes, backbon=small_backbone())
    with pytest.raises(ValueError, match="backbone is for the run's models; give data too"):
        uf.evaluate(tmp_path, DETECTORS, backbone=small_backbone())


def test_a_folder_that_kept_no_models_says_so(shapes):
    with pytest.raises(ValueError, match="has no model of task 1"):
        uf.evaluate(ROOT / "tests/fixtures/run-1", ["energy"], data=shapes)


def test_a_damaged_model_is_refused_by_name(kept, shapes, tmp_path):
    shutil.copytree(kept[0], tmp_path / "copy")
    shutil.copy(kept[0] / "model-01.safetensors", tmp_path / "copy/model-02.safetensors")
    with pytest.raises(ValueError, match=r"model-02\.safetensors is cut short or damaged"):
        uf.evaluate(tmp_path / "copy", ["energy"], data=shapes)


def test_the_command_scores_detectors_from_a_file(kept, shapes, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.savez("shapes.npz", **shuffled(shapes))
    Path("mine.py").write_text(OWN_DETECTORS)
    given = "mine.py:ready", "mine.py:Mahalanobis", "mine.py:theirs", "odin"
    command = ["evaluate", str(kept[0]), "--data", "shapes.npz"]
    assert main([*command, *(f"--detector={each}" for each in given)]) == 0
    printed = capsys.readouterr().out
    ours = {
        "ready": uf.detectors.KNN(None, k=3),
        "Mahalanobis": uf.detectors.Mahalanobis(None),
        "odin": "odin",
    }
    for name, metrics in uf.evaluate(kept[0], ours)["average"]["ood"].items():
        assert re.search(rf"{name} +{metrics['auroc']:.3f}", printed)
    assert re.search(r"theirs +[01]\.\d{3}", printed)
    assert main([*command, "--detector=mine.py:absent"]) == 1
    assert "mine.py has no detector or function called absent" in capsys.readouterr().err


def test_a_shipped_copy_has_halved_weights_and_their_figures(kept, shapes, tmp_path):
    runpy.run_path(ROOT / "benchmarks/ship_run.py")["ship"](kept[0], tmp_path, shapes)
    models = sorted(tmp_path.glob("model-*"))
    assert {path.name for path in tmp_path.iterdir()} == {"results.json", *(m.name for m in models)}
    for model in models:
        assert model.stat().st_size < 0.55 * (kept[0] / model.name).stat().st_size
        tensors = safetensors.torch.load_file(model).values()
        assert all(t.ndim == 1 for t in tensors if t.dtype == torch.uint8)  # so none is an image
    shipped = json.loads((tmp_path / "results.json").read_text())
    assert len(models) == 3 and uf.evaluate(tmp_path, DETECTORS, data=shapes) == shipped
    assert figures(run(resnet_learner(), shapes, start_from=tmp_path)) == figures(shipped)
    with pytest.raises(ValueError, match="without their outputs; give evaluate the run's data"):
        uf.evaluate(tmp_path)


def test_the_example_detector(kept, capsys):
    expected = []
    for record in map(RunFolder(kept[0]).read_step, range(2)):
        ordered = record.outputs.logits.sort(1).values
        expected.append(roc_auc_score(record.is_novel, ordered[:, -2] - ordered[:, -1]))
    example = f"{ROOT / 'examples/own_detector.py'}:Margin"
    assert main(["evaluate", str(kept[0]), "--detector", example]) == 0
    assert re.search(rf"Margin +{np.mean(expected):.3f}", capsys.readouterr().out)


def test_the_reference_runs_are_whole_and_have_the_papers_settings():
    folders = [*ROOT.glob("benchmarks/reference_runs/*/")]
    assert folders
    for folder in map(RunFolder, folders):
        results = folder.read_results()
        config = results["config"]
        assert (config["epochs"], config["schedule"], config["order_seed"]) == (120, "step", 1993)
        for step in range(len(results["steps"])):
            model = folder.read_model(step)
            assert model["head.blocks.0"].dtype == torch.float16
            assert len(model["stored.images"]) > 0.97 * config["memory"]


def test_pytorch_oods_detectors_are_scored_on_the_kept_weights(kept, shapes):
    theirs = pytest.importorskip("pytorch_ood.detector")
    folder, results = kept
    detectors = {
        "ODIN": uf.detectors.ForModel(lambda model: theirs.ODIN(model, eps=0.001)),
        "KNN": uf.detectors.ForModel(lambda model: theirs.KNN(model.encoder, k=3)),
        "Mahalanobis": theirs.Mahalanobis(None),
        "EnergyBased": theirs.EnergyBased(None),
        "energy_t1": "energy_t1",
    }
    got = uf.evaluate(folder, detectors, data=shapes)
    assert aurocs(got, "EnergyBased") == pytest.approx(aurocs(got, "energy_t1"), abs=0.01)
    # A learner that has just trained the first task must score as the kept model does.
    learner = resnet_learner()
    first = run(learner, shapes, tasks=1)["config"]["classes"][0]
    tested = np.isin(shapes["y_test"].astype(str), results["config"]["classes"][:2])
    is_novel = ~np.isin(shapes["y_test"][tested].astype(str), first)
    for name in ("ODIN", "KNN", "Mahalanobis"):
        scores = learner.novelty(shapes["x_test"][tested], detector=detectors[name])
        assert len(np.unique(scores)) > 10
        assert aurocs(got, name)[0] == pytest.approx(roc_auc_score(is_novel, scores), abs=0.01)


def test_the_example_of_pytorch_oods_detectors(kept, shapes, tmp_path, capsys):
    np.savez(tmp_path / "shapes.npz", **shapes)
    file = ROOT / "examples/pytorch_ood_detectors.py"
    given = [f"--detector={file}:{name}" for name in ("odin", "knn")]
    assert main(["evaluate", str(kept[0]), "--data", str(tmp_path / "shapes.npz"), *given]) == 0
    assert len(re.findall(r"(odin|knn) +[01]\.\d{3}", capsys.readouterr().out)) == 2
