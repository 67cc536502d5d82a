"""Run folders of earlier releases open, go on, or are refused for a reason that is named."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
from helpers import FIXTURES, blobs, small_backbone, small_learner
from own_detectors import Shifted, ToCentre

import ucl_fast as uf
from ucl_fast.experiment.results import PAPER_DETECTORS
from ucl_fast.store.checksums import add_checksum

NAMES = "x_train", "y_train", "x_test", "y_test"
DATA = dict(zip(NAMES, (*blobs(range(4), 20), *blobs(range(4), 5, 1)), strict=True))


def test_a_run_of_format_1_opens_whole(shapes, tmp_path):
    from ucl_fast.cli import main

    folder = shutil.copytree(FIXTURES / "run-1", tmp_path / "run")
    results = json.loads((folder / "results.json").read_text())
    again = uf.evaluate(folder, list(results["config"]["detectors"]))["average"]["ood"]
    for name, metrics in results["average"]["ood"].items():
        assert again[name] == pytest.approx(metrics)
    assert main(["report", str(folder)]) == 0
    learner = uf.Learner.load(folder, backbone=small_backbone())
    with torch.no_grad():
        predicted = learner.predict(shapes["x_test"])
    assert uf.matched_accuracy(predicted, shapes["y_test"]) == results["steps"][-1]["accuracy"]


@pytest.mark.parametrize("number", [3, 4])
def test_a_checkpoint_is_resumed(tmp_path, number):
    arrays = (*blobs(range(6), 8),) * 2
    folder, data = tmp_path / "run", dict(zip(NAMES, arrays, strict=True))
    shutil.copytree(FIXTURES / f"checkpoint-{number}", folder)

    def losses(out):
        learner = uf.Learner(backbone=None, method="lucir", epochs=3, batch_size=8, device="cpu")
        results = uf.run(learner, data, step_size=2, detectors=["energy"], out=out)
        return [step["loss"] for step in results["steps"]]

    with pytest.warns(UserWarning, match="its last bits may differ"):
        np.testing.assert_allclose(losses(folder), losses(None), rtol=1e-3)


def test_a_checkpoint_of_the_first_release_is_resumed_only_with_the_same_backbone(tmp_path):
    folder = shutil.copytree(FIXTURES / "checkpoint-1", tmp_path / "run")
    images = np.random.RandomState(0).randint(0, 256, (32, 8, 8, 3), np.uint8)
    data = dict(zip(NAMES, (images, np.arange(32) % 4) * 2, strict=True))

    def losses(out, backbone):
        backbone[0].weight.data = torch.arange(216.0).view(8, 3, 3, 3) % 7 / 8 - 0.375
        backbone[5].weight.data = torch.arange(1152.0).view(16, 72) % 11 / 64 - 0.078125
        backbone[0].bias.data.zero_(), backbone[5].bias.data.zero_()
        learner = small_learner(backbone=backbone, epochs=2, memory=8, device="cpu")
        results = uf.run(learner, data, step_size=2, detectors=["energy"], out=out)
        return [step["loss"] for step in results["steps"]]

    other = small_backbone()
    other[2] = torch.nn.Tanh()
    with pytest.raises(FileExistsError, match="another backbone_checksum"):
        losses(folder, other)
    with pytest.warns(UserWarning, match="its last bits may differ"):
        resumed = losses(folder, small_backbone())
    np.testing.assert_allclose(resumed, losses(None, small_backbone()), rtol=1e-3)


class Column:
    def __init__(self, column):
        self.column = column

    def __call__(self, x):
        return x[:, self.column].reshape(len(x))


def run(out, detector=None, **options):
    return uf.run(
        uf.Learner(backbone=None, detector=detector), DATA, step_size=2, out=out, **options
    )


def remove_fingerprint(folder, results):
    """Leaves the folder as the first release would have written it."""
    del results["config"]["own_objects"]
    (folder / "results.json").write_text(json.dumps(add_checksum(results)))
    return add_checksum(results)


@pytest.mark.parametrize("make", [Column, lambda k: uf.detectors.KNN(None, k=k)])
def test_a_folder_with_no_fingerprint_opens_if_it_records_the_parameters(tmp_path, make):
    results = remove_fingerprint(tmp_path, run(tmp_path, detectors=[make(1)]))
    assert run(tmp_path, detectors=[make(1)]) == results
    with pytest.raises(FileExistsError, match="another detectors"):
        run(tmp_path, detectors=[make(2)])


@pytest.mark.parametrize("detector", [Column([1]), lambda x: x[:, 1]])
def test_a_folder_with_no_fingerprint_is_refused_if_it_does_not(tmp_path, detector):
    remove_fingerprint(tmp_path, run(tmp_path, detectors=[detector]))
    with pytest.raises(FileExistsError, match=r"another own_objects \('not recorded' there"):
        run(tmp_path, detectors=[detector])
    assert uf.evaluate(tmp_path, ["energy"])["average"]["ood"]


def test_a_folder_that_did_not_score_the_learners_detector_needs_its_detectors_named(tmp_path):
    results = remove_fingerprint(tmp_path, run(tmp_path, Column(1), detectors=PAPER_DETECTORS))
    with pytest.raises(FileExistsError, match="another detectors"):
        run(tmp_path, Column(1))
    assert run(tmp_path, Column(1), detectors=PAPER_DETECTORS) == results


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the hash is of 3.11's bytecode")
def test_a_folder_of_release_0_1_knows_its_own_detector_classes(tmp_path):
    results = run(tmp_path, detectors=[ToCentre(None), Shifted(None)])
    results["config"]["own_objects"] = "f4fe643839915503"  # as d6c548a computes it
    (tmp_path / "results.json").write_text(json.dumps(results := add_checksum(results)))
    assert run(tmp_path, detectors=[ToCentre(None), Shifted(None)]) == results
    other = ToCentre(None)
    other.offsets = [1]
    with pytest.raises(FileExistsError, match="another own_objects"):
        run(tmp_path, detectors=[other, Shifted(None)])
