"""Times K-means on the TF-IDF of real text: SciPy's source files, in passages of 30 lines."""

import gc
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import scipy
import sklearn.cluster
import torch
from peers import optional
from sklearn.feature_extraction.text import HashingVectorizer, TfidfVectorizer
from sklearn.metrics import pairwise_distances_argmin_min

import ucl_fast as uf

sparsekmeans, graphblas = optional("sparsekmeans"), optional("graphblas")
GROUP = "K-means on sparse rows"
WORDS = "[a-z]{2,}"


@pytest.fixture(autouse=True)
def cheap_collections():
    """sparsekmeans calls `gc.collect` often, which must not cost it a walk over torch's objects."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="module")
def passages():
    files = sorted(Path(scipy.__file__).parent.rglob("*.py"))
    texts = (file.read_text(encoding="utf-8").splitlines() for file in files)
    return ["\n".join(lines[at : at + 30]) for lines in texts for at in range(0, len(lines), 30)]


@pytest.fixture(scope="module")
def tfidf(passages):
    return TfidfVectorizer(token_pattern=WORDS).fit_transform(passages)


def initial_centroids(x, k):
    """Returns means of a few rows. Single rows would tie for any row that shares no word."""
    return np.vstack([np.asarray(x[i::k][:50].mean(0)) for i in range(k)])


def fit_sparsekmeans(cls, x, k, init=None, n_init=1, random_state=None, **options):
    """Returns the best centroids of `n_init` fits. It has no option for a start or for restarts."""

    class FromStart(cls):
        def _initialize_centroids(self, _):
            return graphblas.Matrix.from_dense(init.astype(np.float64), missing_value=0)

    fits = []
    for seed in range(n_init):
        model = (cls if init is None else FromStart)(
            n_clusters=k, n_threads=torch.get_num_threads(), random_state=seed, **options
        )
        labels, centroids = model.fit(x), model.centroids
        squares = centroids.ewise_mult(centroids).reduce_rowwise().new().to_dense(fill_value=0)
        fits.append((np.bincount(labels, minlength=k) @ squares, centroids))
    return max(fits, key=lambda fit: fit[0])[1]


def compare_fits(compare, x, case, share, k, **options):
    """Times a fit beside each peer's Lloyd and Elkan. Inertias may differ by `share`."""

    def fit(cls, **more):
        return lambda: cls(k, **options, **more).fit(x).cluster_centers_

    def inertia(centroids):
        dense = centroids if isinstance(centroids, np.ndarray) else centroids.to_dense(fill_value=0)
        return np.square(pairwise_distances_argmin_min(x, dense)[1], dtype=np.float64).sum()

    def agree(ours, theirs):
        assert inertia(ours) == pytest.approx(inertia(theirs), rel=share)

    peers = {
        "scikit-learn": fit(sklearn.cluster.KMeans),
        "scikit-learn, Elkan": fit(sklearn.cluster.KMeans, algorithm="elkan"),
    }
    for name, cls in (("sparsekmeans", "LloydKmeans"), ("sparsekmeans, Elkan", "ElkanKmeans")):
        peers[name] = sparsekmeans and partial(
            fit_sparsekmeans, getattr(sparsekmeans, cls), x, k, **options
        )
    compare(GROUP, f"k = {k}, {case}", fit(uf.KMeans), peers, agree)


@pytest.mark.parametrize(
    ("k", "iterations", "dtype"),
    [(3, 15, "float64"), (20, 15, "float64"), (20, 15, "float32"), (100, 5, "float64")],
)
def test_from_one_start(compare, tfidf, k, iterations, dtype):
    x, case = tfidf.astype(dtype, copy=False), f"{iterations} iterations, {dtype}"
    compare_fits(
        compare, x, case, 1e-4, k, init=initial_centroids(x, k), max_iter=iterations, tol=0
    )


@pytest.mark.parametrize("k", [8, 20])
def test_whole_fit(compare, tfidf, k):
    """Each library draws its own seeds, so the iterations differ too."""
    compare_fits(compare, tfidf, "k-means++, 3 restarts", 2e-2, k, n_init=3, random_state=0)


def test_hashed_words(compare, passages):
    x = HashingVectorizer(token_pattern=WORDS, n_features=1 << 18).transform(passages)
    compare_fits(
        compare,
        x,
        "10 iterations, 262,144 hashed words",
        1e-4,
        20,
        init=initial_centroids(x, 20),
        max_iter=10,
        tol=0,
    )


@pytest.mark.parametrize("method", ["predict", "transform"])
def test_fitted(compare, tfidf, method):
    ours, theirs = (
        getattr(cls(20, init=initial_centroids(tfidf, 20), max_iter=1).fit(tfidf), method)
        for cls in (uf.KMeans, sklearn.cluster.KMeans)
    )
    compare(
        GROUP,
        f"k = 20, {method}",
        lambda: ours(tfidf),
        {"scikit-learn": lambda: theirs(tfidf)},
        np.testing.assert_allclose,
    )
