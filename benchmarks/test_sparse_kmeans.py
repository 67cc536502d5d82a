"""Times K-means on the TF-IDF of real text: SciPy's source files, in passages of 30 lines."""

from pathlib import Path

import numpy as np
import pytest
import scipy
import sklearn.cluster
from sklearn.feature_extraction.text import HashingVectorizer, TfidfVectorizer

import ucl_fast as uf

GROUP = "K-means on sparse rows"
WORDS = "[a-z]{2,}"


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


def compare_fits(compare, x, case, share, k, **options):
    """Times a fit beside both of scikit-learn's algorithms. Inertias may differ by `share`."""

    def fit(cls, **more):
        return lambda: cls(k, **options, **more).fit(x).inertia_

    def agree(ours, theirs):
        assert ours == pytest.approx(theirs, rel=share)

    peers = {
        "scikit-learn": fit(sklearn.cluster.KMeans),
        "scikit-learn, Elkan": fit(sklearn.cluster.KMeans, algorithm="elkan"),
    }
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
