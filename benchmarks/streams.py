"""Makes streams of batches from labelled embeddings, and judges what a learner finds in them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from sklearn.cluster import KMeans
from sklearn.metrics.cluster import contingency_matrix
from sklearn.preprocessing import normalize

import ucl_fast as uf

REPORTED_ORDERS = (1993, 2, 3)
"""The defaults are never chosen on these class orders."""


@dataclass(frozen=True)
class OrderedClasses:
    """Holds the rows of the c-th class of a class order as `train[c]` and `test[c]`."""

    train: list[np.ndarray]
    test: list[np.ndarray]

    @classmethod
    def shuffled(cls, arrays: dict[str, np.ndarray], seed: int) -> "OrderedClasses":
        """Splits the arrays by class, in the class order that the seed gives."""
        order = np.random.RandomState(seed).permutation(arrays["y_train"].max() + 1)
        splits = ((arrays[f"x_{split}"], arrays[f"y_{split}"]) for split in ("train", "test"))
        return cls(*([x[y == c].astype(np.float32) for c in order] for x, y in splits))


def concatenate_classes(parts: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Returns all rows, and as their labels the index of the part that each came from."""
    return np.concatenate(parts), np.arange(len(parts)).repeat([len(part) for part in parts])


def learn_classes(rows: list[np.ndarray]) -> uf.Learner:
    """Returns a learner that knows each array of rows as one class."""
    learner = uf.Learner(backbone=None)
    learner.learn(*concatenate_classes(rows))
    return learner


class PlainLearner:
    """Runs K-means with 10 restarts on unit rows, and predicts the nearest mean by cosine."""

    def __init__(self) -> None:
        self.means: list[np.ndarray] = []

    def learn(self, x: np.ndarray, labels: np.ndarray | None = None, n_classes: int = 0) -> None:
        units = normalize(x)
        if labels is None:
            labels = KMeans(n_classes, n_init=10, random_state=0).fit_predict(units)
        self.means += [units[labels == label].mean(0) for label in np.unique(labels)]

    def _cosines(self, x: np.ndarray) -> np.ndarray:
        return normalize(x) @ normalize(np.stack(self.means)).T

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self._cosines(x).argmax(1)

    def novelty(self, x: np.ndarray) -> np.ndarray:
        return -self._cosines(x).max(1)


def accuracy(learner: uf.Learner | PlainLearner, data: OrderedClasses) -> float:
    """Returns the accuracy on all test rows, after matching learned classes to true ones."""
    x, y = concatenate_classes(data.test)
    return uf.matched_accuracy(learner.predict(x), y)


def run_papers_protocol(
    learner: uf.Learner | PlainLearner, data: OrderedClasses
) -> tuple[float, float]:
    """Learns tasks of 10 classes, and returns the final accuracy and the mean AUROC."""
    learner.learn(*concatenate_classes(data.train[:10]))
    aurocs = []
    for first in range(10, len(data.train), 10):
        known, novel = (
            concatenate_classes(data.test[:first])[0],
            concatenate_classes(data.test[first : first + 10])[0],
        )
        aurocs.append(uf.ood_metrics(learner.novelty(known), learner.novelty(novel)).auroc)
        learner.learn(concatenate_classes(data.train[first : first + 10])[0], n_classes=10)
    return accuracy(learner, data), float(np.mean(aurocs))


class Stream(NamedTuple):
    """Describes a stream. Known classes come first, and start with 60 labelled rows each."""

    n_known: int
    n_classes: int
    batches: list[dict[int, int]]
    """Each batch maps a class to the number of rows that it asks for."""


def mixed_stream(n: int, rng: np.random.Generator) -> Stream:
    """Returns five batches, each with a fifth of the new classes and a few earlier rows."""
    batches = [
        dict.fromkeys(range(new[0]), 6) | {c: int(rng.integers(60, 131)) for c in new}
        for new in np.array_split(np.arange(n // 2, n), 5)
    ]
    return Stream(n // 2, n, batches)


ALL_ROWS = 10**6
# Each function takes the number of classes and a random generator.
STREAMS: dict[str, Callable[[int, np.random.Generator], Stream]] = {
    "Mixed": mixed_stream,
    "Trickle": lambda n, _: Stream(30, 40, [dict.fromkeys(range(40), 6)] * 10),
    "Needles": lambda n, _: Stream(50, 60, [{c: 80 if c < 50 else 25 for c in range(60)}]),
    "Few known": lambda n, _: Stream(10, n, [dict.fromkeys(range(n), ALL_ROWS)]),
    "No labels": lambda n, _: Stream(0, n, [dict.fromkeys(range(n), ALL_ROWS)]),
}


class Outcome(NamedTuple):
    """Holds the accuracy, and the found and wrong classes as shares of the new classes."""

    accuracy: float
    found: float
    wrong: float


def draw_batches(
    data: OrderedClasses, name: str, seed: int
) -> tuple[Stream, list[tuple[np.ndarray, np.ndarray]]]:
    """Returns the stream, and the shuffled rows and labels of its start and of each batch.

    A class that runs out of rows gives those that it has.
    """
    rng = np.random.default_rng(seed)
    stream, left = STREAMS[name](len(data.train), rng), [rng.permutation(x) for x in data.train]
    parts = []
    for counts in (dict.fromkeys(range(stream.n_known), 60), *stream.batches):
        x, y = concatenate_classes([rows[: counts.get(c, 0)] for c, rows in enumerate(left)])
        left = [rows[counts.get(c, 0) :] for c, rows in enumerate(left)]
        order = rng.permutation(len(x))
        parts.append((x[order], y[order]))
    return stream, parts


def feed_stream(learner: Any, data: OrderedClasses, name: str, seed: int) -> Stream:
    """Teaches the learner the stream's known classes, and lets it observe each batch."""
    stream, (start, *batches) = draw_batches(data, name, seed)
    if stream.n_known:
        learner.learn(*start)
    for x, _ in batches:
        learner.observe(x)
    return stream


def run_stream(learner: Any, data: OrderedClasses, name: str, seed: int) -> Outcome:
    """Feeds the learner the stream, and judges it on the test rows."""
    stream = feed_stream(learner, data, name, seed)
    x, y = concatenate_classes(data.test[: stream.n_classes])
    return judge(learner.predict(x), y, stream, len({*learner.classes}))


def run_stream_with_labels(data: OrderedClasses, name: str, seed: int) -> Outcome:
    """Judges a learner that is given the true labels of the new classes' rows."""
    stream, (start, *batches) = draw_batches(data, name, seed)
    parts = [start, *((x[y >= stream.n_known], y[y >= stream.n_known]) for x, y in batches)]
    (learner := uf.Learner(backbone=None)).learn(*map(np.concatenate, zip(*parts, strict=True)))
    x, y = concatenate_classes(data.test[: stream.n_classes])
    return judge(learner.predict(x), y, stream, len(learner.classes))


def found_classes(predicted: np.ndarray, truth: np.ndarray, n_known: int) -> np.ndarray:
    """Returns the new classes that were found. The true classes must be numbered from 0.

    A new class is found if one learned class takes over half of its rows, and is over half made of
    them.
    """
    table = contingency_matrix(truth, predicted)
    is_match = (2 * table > table.sum(1, keepdims=True)) & (2 * table > table.sum(0))
    return n_known + np.flatnonzero(is_match[n_known:, np.unique(predicted) >= n_known].any(1))


def judge(predicted: np.ndarray, truth: np.ndarray, stream: Stream, n_learned: int) -> Outcome:
    """Counts the new classes that were found. Every other new learned class is wrong."""
    found = len(found_classes(predicted, truth, stream.n_known))
    n_new = stream.n_classes - stream.n_known
    wrong = n_learned - stream.n_known - found
    return Outcome(uf.matched_accuracy(predicted, truth), found / n_new, wrong / n_new)


def count_false_proposals(learner: uf.Learner, known: np.ndarray) -> tuple[int, int]:
    """Counts the classes proposed for known rows, and for the 5% that look most novel."""
    worst = np.argsort(learner.novelty(known))[-len(known) // 20 :]
    return len(learner.discover(known).new_classes), len(learner.discover(known[worst]).new_classes)
