"""Wraps other libraries' clustering, at their defaults, in a learner with a head like ours."""

from collections.abc import Callable

import numpy as np
from peers import optional
from sklearn.cluster import HDBSCAN
from sklearn.preprocessing import normalize

import ucl_fast as uf

Cluster = Callable[[np.ndarray], np.ndarray]


def installed_clusterers() -> dict[str, Cluster]:
    """Returns each installed peer's function from rows to labels, in which -1 is noise."""
    found: dict[str, Cluster] = {}
    if evoc := optional("evoc"):
        found["EVoC"] = lambda x: evoc.EVoC(random_state=0).fit_predict(x)
    if umap := optional("umap"):
        found["UMAP + HDBSCAN"] = lambda x: HDBSCAN().fit_predict(
            umap.UMAP(random_state=0).fit_transform(x)
        )
    return found


class PeerLearner:
    """Clusters each batch with the known rows.

    A cluster is a new class if it has 15 rows of the batch, and under a fifth of it is known rows.
    """

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.head = cluster, uf.Learner(backbone=None)
        self.rows: list[np.ndarray] = []
        self.predict = self.head.predict

    @property
    def classes(self) -> list[int]:
        return self.head.classes

    def learn(self, x: np.ndarray, labels: np.ndarray) -> None:
        self.head.learn(x, labels)
        self.rows.append(x)

    def observe(self, x: np.ndarray) -> None:
        labels = self.cluster(normalize(np.concatenate([x, *self.rows]))) + 1  # Now 0 is noise.
        batch_labels = labels[: len(x)]
        sizes = np.bincount(labels)
        from_batch = np.bincount(batch_labels, minlength=len(sizes))
        is_new_cluster = (from_batch >= 15) & (from_batch > 0.8 * sizes)
        is_new = is_new_cluster[batch_labels] & (batch_labels > 0)
        if is_new.any():
            self.learn(x[is_new], batch_labels[is_new] + max(self.classes, default=0))
