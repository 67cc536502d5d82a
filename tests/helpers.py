import copy
import linecache
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import ucl_fast as uf

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
PACKAGE = str(Path(uf.__file__).parent)
FLOATS = [torch.float32, torch.float16, torch.bfloat16, torch.float64]


def as_double(values):
    return torch.as_tensor(values).detach().cpu().double().numpy()


def assert_exact(got, expected):
    """Within 1e-5, relative or absolute."""
    got, expected = as_double(got), np.asarray(expected, dtype=np.float64)
    assert got.shape == expected.shape
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(got[~finite], expected[~finite])
    error = np.abs(got[finite] - expected[finite]) / np.maximum(1, np.abs(expected[finite]))
    assert (error <= 1e-5).all(), error.max()


def all_distances(points, centroids):
    x, c = as_double(points), as_double(centroids)
    return np.stack([np.square(x - centroid).sum(1) for centroid in c], axis=1)


def layouts(x):
    """Views with the values of the matrix `x` and other strides."""
    wide = x.new_zeros(len(x), 2 * x.shape[1] + 3)
    wide[:, 1 : 2 * x.shape[1] : 2] = x
    padded = torch.cat([x, x[:, :1]], dim=1)
    return [x.T.contiguous().T, wide[:, 1 : 2 * x.shape[1] : 2], padded[:, :-1]]


def numpy_layouts(x):
    read_only = x.copy()
    read_only.flags.writeable = False
    swapped = x.astype(x.dtype.newbyteorder())
    return [read_only, x[::-1, ::-1].copy()[::-1, ::-1], np.asfortranarray(x), swapped]


def small_backbone():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return nn.Sequential(
            nn.Conv2d(3, 8, 3, stride=2),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.Flatten(),
            nn.Dropout(0.1),
            nn.Linear(72, 16),
        )


def small_learner(**settings):
    defaults = {
        "epochs": 6,
        "batch_size": 16,
        "lr": 0.03,
        "memory": 60,
        "holdout": 0,
        "augment": uf.CropFlip(1, False),
    }
    return uf.Learner(**{"backbone": small_backbone(), **defaults, **settings})


def task(data, classes, split="train"):
    rows = np.isin(data[f"y_{split}"], classes)
    return data[f"x_{split}"][rows], data[f"y_{split}"][rows]


def snapshot(learner):
    state = {**learner.model.state_dict(), "x": learner.memory.images, "y": learner.memory.labels}
    return {name: value.clone() for name, value in state.items()}


def same_state(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


DATA_KINDS = ["plain", "offset", "tight", "midway", "uneven", "on_centroids"]


def hard_data(rng, kind, n, k, d):
    x, c = rng.normal(size=(n, d)), rng.normal(size=(k, d))
    if kind == "offset":
        return x + 1000, c + 1000
    if kind == "tight":  # far groups of close centroids, with the points among them
        groups = rng.normal(size=(3, d)) * 100
        return groups[rng.integers(3, size=n)] + x / 100, groups[rng.integers(3, size=k)] + c / 100
    if kind == "midway":  # each point nearly between two centroids
        return (c[rng.integers(k, size=n)] + c[rng.integers(k, size=n)]) / 2 + x / 3000, c
    if kind == "uneven":
        return x * np.exp(2 * rng.normal(size=(n, 1))), c * np.exp(2 * rng.normal(size=(k, 1)))
    return (c[rng.integers(k, size=n)], c) if kind == "on_centroids" else (x, c)


class Classifier(nn.Module):
    """A model with batch norm and dropout, whose encoder is both a part and a method."""

    def __init__(self):
        super().__init__()
        self.encoder = small_backbone()
        self.head = nn.Linear(16, 6)
        self.head.weight.data = torch.randn(6, 16, generator=torch.Generator().manual_seed(0)) * 3
        self.head.bias.data.zero_()

    def features(self, x):
        return self.encoder(x)

    def forward(self, x):
        return self.head(self.encoder(x))


def tensors(data, split):
    images = torch.from_numpy(data[f"x_{split}"]).permute(0, 3, 1, 2).contiguous() / 255
    return images, torch.from_numpy(data[f"y_{split}"])


# test_detectors.py checks that these lists have every detector.
LOGITS_DETECTORS = ["MaxSoftmax", "EnergyBased", "MaxLogit", "Entropy", "GEN"]
OTHER_LOGITS_DETECTORS = [
    "KLMatching",
    "OpenMax",
    "RelativeLogit",
    "TemperatureScaling",
    "WeightedEBO",
]
FEATURES_DETECTORS = [
    "KNN",
    "Mahalanobis",
    "RMD",
    "NearestMean",
    "GMM",
    "LocalContrast",
    "MahalanobisPlusPlus",
    "MeanAndNeighbour",
    "RMDPlusPlus",
]
HEAD_DETECTORS = [
    "ASH",
    "DICE",
    "fDBD",
    "LTS",
    "MCM",
    "NCI",
    "NNGuide",
    "PNML",
    "ReAct",
    "SCALE",
    "SHE",
    "ViM",
    "VRA",
]
ON_OUTPUTS = [*LOGITS_DETECTORS, *OTHER_LOGITS_DETECTORS, *FEATURES_DETECTORS, *HEAD_DETECTORS]
DETECTORS = [*ON_OUTPUTS, "RankFeat", "AdaSCALE", "ODIN", "TaskConfidence", "AlignedConfidence"]


class InMaps(nn.Module):
    """Reads 16 features as maps (4, 2, 2), or such maps as features."""

    def __init__(self, part, takes_maps):
        super().__init__()
        self.part, self.takes_maps = part, takes_maps

    def forward(self, x):
        return self.part(x.flatten(1)) if self.takes_maps else self.part(x).view(-1, 4, 2, 2)


def unfitted(name, source, head, library=uf.detectors, **options):
    """With whatever this detector takes of the last layer."""
    layer = {"w": head.weight.detach(), "b": head.bias.detach()}
    needed = {
        **{key: {"head": head} for key in (*HEAD_DETECTORS, "AdaSCALE")},
        "DICE": layer | {"p": 0.7},
        "MCM": {"text_embeddings": layer["w"]},
        **{key: {"task_sizes": [4, 2]} for key in ("TaskConfidence", "AlignedConfidence")},
        "ViM": layer | {"d": head.in_features // 2},
        "WeightedEBO": {"weights": torch.linspace(0.5, 2, head.out_features)},
    }
    if name == "RankFeat" or (name in ("ASH", "SCALE") and library is not uf.detectors):
        needed[name] = {"head": InMaps(head, takes_maps=True)}  # these take maps alone
        source = source and InMaps(source, takes_maps=False)
    return getattr(library, name)(source, **needed.get(name, {}) | options)


def answered(model, x):
    """Inputs that get each of the model's classes, with those."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        plain = copy.deepcopy(model).cpu().eval()
        x, y = x[:6].clone().requires_grad_(), torch.arange(6)
        for _ in range(5):
            (slope,) = torch.autograd.grad(nn.functional.cross_entropy(plain(x), y), x)
            x = x - 0.2 * slope.sign()
    return x.detach().repeat(10, 1, 1, 1), y.repeat(10)


def make_detector(name, model, data, *, library=uf.detectors, encoder=None, **options):
    """The named detector of that library, fitted on the training split."""
    on_features = name in (*FEATURES_DETECTORS, *HEAD_DETECTORS, "RankFeat", "AdaSCALE")
    source = (encoder or model.encoder) if on_features else model
    x, y = tensors(data, "train")
    if name == "SHE":  # it needs a right answer for each class, which an untrained model lacks
        x, y = answered(model, x)
    detector = unfitted(name, source, model.head, library, **options)
    return detector.fit([(x[:50], y[:50]), (x[50:], y[50:])])


def blobs(classes, count, seed=0):
    """Embeddings of those classes, `count` of each, and their labels."""
    centres = np.random.default_rng(0).normal(size=(20, 32))
    labels = np.repeat(classes, count)
    noise = np.random.default_rng([seed, *classes]).normal(size=(len(labels), 32))
    return (centres[labels] + 0.5 * noise).astype(np.float32), labels


def blob_learner(**settings):
    """It knows the classes 0 to 4."""
    learner = uf.Learner(**{"backbone": None, "memory": 400, **settings})
    learner.learn(*blobs(range(5), 80))
    return learner


def interrupted(call, line, files=None):
    """Presses Ctrl-C at this line of ours, counted from 0. Returns whether the call came so far.

    Python looks for signals at calls and loops, and so never where a `with` block only lets go.
    """
    left = iter(range(line))

    def on_line(frame, event, _):
        source = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
        is_exit = source.startswith(("with ", "try:"))
        if event == "line" and not is_exit and next(left, None) is None:
            raise KeyboardInterrupt
        return on_line

    def on_call(frame, *_):
        name = frame.f_code.co_filename
        return on_line if name.startswith(PACKAGE) and name.endswith(files or ".py") else None

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False
