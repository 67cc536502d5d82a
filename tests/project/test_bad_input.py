"""Every public call that takes an array, given every kind of wrong one."""

import warnings

import numpy as np
import pytest
import torch
from helpers import ON_OUTPUTS, blob_learner, blobs, small_learner, task, unfitted
from torch.utils.data import DataLoader

import ucl_fast as uf
from ucl_fast.detectors.core.linear import linear_layer

X, Y = blobs([0, 1], 6)
WRONG = {
    "none": None,
    "text": "rows",
    "dict": {"x": X},
    "ragged": [[1.0], [1.0, 2.0]],
    "strings": X.astype(str),
    "objects": X.astype(object),
    "complex": X * 1j,
    "masked": np.ma.masked_less(X, 0),
    "sparse": torch.from_numpy(X).to_sparse(),
    "scalar": np.float32(1),
    "vector": X[0],
    "five axes": X.reshape(12, 2, 2, 2, 4),
    "no rows": X[:0],
    "no columns": X[:, :0],
    "one row": X[:1],
    "narrow": X[:, :3],
    "nan": X * np.nan,
    "infinite": X * np.inf,
    "huge": X * 1e37,
    "zeros": X * 0,
    "booleans": X > 0,
    "bytes": (X > 0).astype(np.uint8),
}
CALLS = {
    "max_softmax": uf.max_softmax,
    "energy": uf.energy,
    "score_logits": uf.score_logits,
    "task_confidence": lambda x: uf.task_confidence(x, None, [16, 16]),
    "weight_norms": lambda x: uf.task_confidence(X, x, [16, 16]),
    "assign": lambda x: uf.assign(x, X),
    "centroids": lambda x: uf.assign(X, x),
    "kmeans": lambda x: uf.kmeans(x, 2),
    "init": lambda x: uf.kmeans(X, 12, init=x),
    "sample_weight": lambda x: uf.kmeans(X, 2, sample_weight=x),
    "KMeans": lambda x: uf.KMeans(2).fit(X).predict(x),
    "herd": lambda x: uf.herd(x, 2),
    "herd_by_class": lambda x: uf.herd_by_class(x, Y, 2),
    "class labels": lambda x: uf.herd_by_class(X, x, 2),
    "ExemplarMemory": lambda x: uf.ExemplarMemory(4).add(X, Y, x),
    "ood_metrics": lambda x: uf.ood_metrics(x, X[0]),
    "matched_accuracy": lambda x: uf.matched_accuracy(Y, x),
    "calibrate": lambda x: uf.calibrate(uf.detectors.MaxLogit(None), [X, X]).forward(x),
    "run": lambda x: uf.run(
        uf.Learner(backbone=None),
        {"x_train": x, "y_train": Y, "x_test": X, "y_test": Y},
        step_size=1,
    ),
    "learn": lambda x: blob_learner().learn(x, Y + 7),
    "labels": lambda x: blob_learner().learn(X, x),
    "n_classes": lambda x: blob_learner().learn(x, n_classes=2),
}

# What each call accepts. It must refuse every other input of WRONG.
EXTREME = {"huge", "zeros"}
WHOLE_NUMBERS = {"booleans", "bytes"}
FEW_ROWS = {"no rows", "one row"}
SCORED = FEW_ROWS | EXTREME | {"nan", "infinite"}  # a row that is not finite scores NaN
FITTED = EXTREME | WHOLE_NUMBERS
ANY_LOGITS = SCORED | {"narrow", "five axes"}  # a segmentation's logits have more axes
ACCEPTED = {
    "max_softmax": SCORED | {"narrow"},
    "energy": SCORED | {"narrow"},
    "score_logits": SCORED | {"narrow"},
    "task_confidence": SCORED,
    "weight_norms": {"none"},
    "assign": SCORED | WHOLE_NUMBERS,
    "centroids": FITTED | {"one row"},
    "kmeans": FITTED | {"narrow"},
    "init": FITTED,
    "sample_weight": {"none"},
    "KMeans": FITTED | {"one row", "strings", "objects", "masked"},  # as scikit-learn's does
    "herd": FITTED | FEW_ROWS | {"narrow"},
    "herd_by_class": FITTED | {"narrow"},
    "class labels": set(),
    "ExemplarMemory": FITTED | {"narrow"},
    "ood_metrics": {"vector"},
    "matched_accuracy": set(),
    "calibrate": ANY_LOGITS,
    "run": FITTED,
    "learn": FITTED,
    "labels": {"text"},  # one name for all rows
    "n_classes": FITTED - {"zeros"},
}
SCORED_BY_DETECTOR = {
    **dict.fromkeys(
        ["MaxSoftmax", "EnergyBased", "MaxLogit", "Entropy", "GEN", "TemperatureScaling"],
        ANY_LOGITS,
    ),
    **dict.fromkeys(["KLMatching", "OpenMax", "RelativeLogit"], SCORED),
    "WeightedEBO": SCORED,
}
FITTED_BY_DETECTOR = {
    **dict.fromkeys(
        ["KLMatching", "OpenMax", "RelativeLogit", "TemperatureScaling"], EXTREME | {"narrow"}
    ),
    **dict.fromkeys(["DICE", "fDBD", "NCI"], FITTED),
    **dict.fromkeys(["SHE", "ViM"], FITTED - {"zeros"}),
    **dict.fromkeys(["ReAct", "VRA"], FITTED | {"narrow", "five axes"}),
    "GMM": FITTED - {"huge"} | {"narrow"},
    "NNGuide": FITTED - {"huge"},
}


def accepted_by(call):
    """Returns the inputs that give a result. The others must raise an error that says something."""
    accepted = set()
    for name, value in WRONG.items():
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                call(value)
            accepted.add(name)
        except (ValueError, TypeError, FileNotFoundError) as error:
            assert len(str(error).split()) > 2, name
    return accepted


@pytest.mark.parametrize("name", CALLS)
def test_functions(name):
    assert accepted_by(CALLS[name]) == ACCEPTED[name]


@pytest.mark.parametrize("name", ON_OUTPUTS)
def test_detectors(name):
    head = linear_layer(torch.from_numpy(X[[0, -1]]), torch.zeros(2))
    options = {"KNN": {"k": 2}, "NNGuide": {"k": 2}, "ViM": {"d": 2}}
    detector = unfitted(name, None, head, **options.get(name, {}))
    if name == "WeightedEBO":
        detector = uf.detectors.WeightedEBO(None, torch.ones(X.shape[1]))
    kind = "logits" if hasattr(detector, "predict_logits") else "features"
    fit = getattr(detector, f"fit_{kind}")
    scored = accepted_by(getattr(fit(X, Y), f"predict_{kind}"))
    assert scored == SCORED_BY_DETECTOR.get(name, SCORED | WHOLE_NUMBERS)
    if detector.requires_fit:
        fitted = accepted_by(lambda x: fit(x, Y))
        assert fitted == FITTED_BY_DETECTOR.get(name, FITTED | {"narrow"})


@pytest.mark.parametrize("method", ["predict", "novelty", "decide", "discover"])
def test_learners(shapes, method):
    on_images = small_learner(epochs=1, holdout=0.5)
    on_images.learn(*task(shapes, [0, 1]))
    assert accepted_by(getattr(on_images, method)) == set()
    assert accepted_by(getattr(blob_learner(), method)) == FITTED | FEW_ROWS


def in_a_worker(rows):
    x = np.tile(X, (400, 1))
    return uf.kmeans(x, 2).centroids.tolist(), uf.energy(x)[:12].tolist(), uf.herd(x, 3).tolist()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_calls_from_forked_loader_workers(set_threads):
    set_threads(2)
    expected = in_a_worker(None)
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    assert list(DataLoader(range(2), collate_fn=in_a_worker, **options)) == [expected] * 2
