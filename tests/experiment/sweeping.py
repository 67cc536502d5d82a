"""Small embeddings and methods for the tests of sweeps."""

import numpy as np
import torch

import ucl_fast as uf


def make_data():
    """Six classes that overlap, so that every class order gives other figures."""
    rng = np.random.default_rng(0)
    centres, data = rng.normal(size=(6, 8)), {}
    for split, count in (("train", 16), ("test", 10)):
        labels = np.arange(6).repeat(count)
        data[f"x_{split}"] = (centres[labels] + rng.normal(size=(len(labels), 8))).astype("f4")
        data[f"y_{split}"] = labels
    return data


DATA = make_data()


def trained(method="finetune", **settings):
    settings = {"backbone": None, "epochs": 1, "holdout": 0, "clusterer": "cosine"} | settings
    return lambda seed: uf.Learner(method=method, seed=seed, **settings)


def sweep(methods=None, **options):
    defaults = {"detectors": ["energy"]} | ({} if "step_sizes" in options else {"step_size": 2})
    return uf.sweep({"a": trained()} if methods is None else methods, DATA, **defaults | options)


class Fussy:
    """Suits only heads of at most `widest` classes."""

    def __init__(self, widest):
        self.widest = widest

    def __call__(self, x):
        raise NotImplementedError

    def predict_logits(self, logits):
        if logits.shape[1] > self.widest:
            raise ValueError("too many classes")
        return -torch.as_tensor(logits).amax(1)
