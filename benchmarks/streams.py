"""Streams of classes made from labelled embeddings, and the plain baseline for each."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from sklearn.cluster import KMeans
from sklearn.preprocessing import normalize

import ucl_fast as uf


@dataclass(frozen=True)
class Data:
    """`train[c]` and `test[c]` are the rows of the c-th class of the order."""

    train: list[np.ndarray]
    test: list[np.ndarray]

    @classmethod
    def ordered(cls, arrays: dict[str, np.ndarray], seed: int) -> "Data":
        order = np.random.RandomState(seed).permutation(arrays["y_train"].max() + 1)
        splits = ((arrays[f"x_{split}"], arrays[f"y_{split}"]) for split in ("train", "test"))
        return cls(*([x[y == c].astype(np.float32) for c in order] for x, y in splits))


def joined(parts: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The rows, and the index of each one's part."""
    return np.concatenate(parts), np.arange(len(parts)).repeat([len(part) for part in parts])


class Plain:
    """K-means with 10 restarts on unit rows, then the nearest class mean by cosine."""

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


def accuracy(learner: uf.Learner | Plain, data: Data) -> float:
    x, y = joined(data.test)
    return uf.matched_accuracy(learner.predict(x), y)


def papers_protocol(learner: uf.Learner | Plain, data: Data) -> tuple[float, float]:
    """The final accuracy and the average AUROC, for tasks of 10 classes."""
    learner.learn(*joined(data.train[:10]))
    aurocs = []
    for first in range(10, len(data.train), 10):
        known, novel = joined(data.test[:first])[0], joined(data.test[first : first + 10])[0]
        aurocs.append(uf.ood_metrics(learner.novelty(known), learner.novelty(novel)).auroc)
        learner.learn(joined(data.train[first : first + 10])[0], n_classes=10)
    return accuracy(learner, data), float(np.mean(aurocs))


def mixed_batches(data: Data, seed: int) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    """After 50 classes of 100 rows: five shuffled batches, which rows are new, and their classes.

    Each has 6 to 14 new classes of 60 to 150 rows, and 10 unseen rows of every known class.
    """
    rng, used = np.random.default_rng(seed), [100] * 50
    while (counts := rng.integers(6, 15, 5)).sum() != 50:
        pass
    for count in counts.tolist():
        sizes = rng.integers(60, 151, count).tolist()
        old = [rows[start : start + 10] for rows, start in zip(data.train, used, strict=False)]
        new = [rows[:size] for rows, size in zip(data.train[len(old) :], sizes, strict=False)]
        x, part = joined(old + new)
        used, order = [start + 10 for start in used] + sizes, rng.permutation(len(x))
        yield x[order], part[order] >= len(old), count


def false_classes(learner: uf.Learner, known: np.ndarray) -> tuple[int, int]:
    """The classes proposed for known rows, and for the 5% of them that look most novel."""
    worst = np.argsort(learner.novelty(known))[-len(known) // 20 :]
    return len(learner.discover(known).new_classes), len(learner.discover(known[worst]).new_classes)
