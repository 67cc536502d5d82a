import threading
import tracemalloc

import numpy as np
import pytest
import sklearn.cluster
import torch
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import HashingVectorizer, TfidfVectorizer
from sklearn.pipeline import make_pipeline

import ucl_fast as uf


def counts(n, d, length, dtype=np.float64):
    """Returns rows of four topics. As CSR allows, columns are unsorted and some come twice."""
    rng = np.random.default_rng(0)
    columns = (rng.zipf(1.3, (n, length)) + rng.integers(4, size=(n, 1)) * (d // 4)) % d
    values = rng.uniform(0.5, 2, n * length).astype(dtype)
    return sparse.csr_array((values, columns.ravel(), np.arange(n + 1) * length), (n, d))


def same_bits(first, second):
    assert (first.inertia_, first.n_iter_) == (second.inertia_, second.n_iter_)
    np.testing.assert_array_equal(first.labels_, second.labels_, strict=True)
    np.testing.assert_array_equal(first.cluster_centers_, second.cluster_centers_, strict=True)


@pytest.mark.parametrize("vectoriser", [TfidfVectorizer, HashingVectorizer])
def test_texts(vectoriser):
    texts = ["cats purr", "cats purr and nap", "cats nap", "rain falls", "cold rain falls", "rain"]
    model = make_pipeline(vectoriser(), uf.KMeans(2, n_init=3, random_state=0)).fit(texts)
    cats, rain = model.predict(["do cats nap", "rain today"])
    assert model[-1].labels_.tolist() == [cats] * 3 + [rain] * 3 and cats != rain


@pytest.mark.parametrize("d", [40, 900])  # the wider loses its unused columns
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("init", ["k-means++", "random", "given"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_a_seed_gives_the_dense_fit(d, dtype, init, metric):
    x, weights = counts(300, d, 30, dtype), np.arange(300) % 3
    x.indices[::30] = 0  # a row that shares no column with the centres would be a tie
    options = {"init": init, "n_init": 2}
    if init == "given":  # with a part in the unused columns, and a centre that gets no row
        options = {"init": np.vstack([x[:5].toarray() + 0.01, np.full(d, -50)])}
    ours, dense = (
        uf.KMeans(6, **options, metric=metric, random_state=1).fit(rows, sample_weight=weights)
        for rows in (x, x.toarray())
    )
    np.testing.assert_array_equal(ours.labels_, dense.labels_, strict=True)
    np.testing.assert_array_equal(ours.predict(x), ours.labels_, strict=True)
    torch.testing.assert_close(ours.cluster_centers_, dense.cluster_centers_)
    assert ours.n_iter_ == dense.n_iter_ and ours.inertia_ == pytest.approx(dense.inertia_)
    assert ours.score(x, sample_weight=weights) == pytest.approx(-ours.inertia_)
    torch.testing.assert_close(ours.transform(x[:3]), dense.transform(x[:3].toarray()))


@pytest.mark.parametrize("offset", [0, 1e4])
def test_the_same_start_and_tolerance_give_scikit_learns_answers(offset):
    dense = counts(600, 200, 20).toarray()
    dense[:, 0] += offset
    x = sparse.csr_matrix(dense)
    ours, theirs, whole = (
        cls(9, init=dense[:9] + 0.01, tol=tol).fit(x)
        for cls, tol in ((uf.KMeans, 2), (sklearn.cluster.KMeans, 2), (uf.KMeans, 0))
    )
    np.testing.assert_array_equal(ours.labels_, theirs.labels_, strict=True)
    np.testing.assert_allclose(ours.cluster_centers_, theirs.cluster_centers_)
    assert ours.n_iter_ == theirs.n_iter_ < whole.n_iter_


@pytest.mark.parametrize("max_iter", [2, 300])
def test_threads_change_no_bit_and_none_is_left(set_threads, max_iter):
    x, fits, before = counts(6000, 400, 80), [], threading.enumerate()
    for threads in (1, 2, 3):
        set_threads(threads)
        fits.append(uf.KMeans(16, max_iter=max_iter, tol=0.5, random_state=0).fit(x))
        same_bits(fits[0], fits[-1])
        assert (fits[-1].predict(x) == fits[0].labels_).all()
    assert (fits[0].labels_ == cdist(x.toarray(), fits[0].cluster_centers_).argmin(1)).all()
    for thread in set(threading.enumerate()) - set(before):
        thread.join(10)
        assert not thread.is_alive()


def test_a_wide_matrix_is_never_dense():
    x = counts(4000, 200_000, 10)  # 6.4 GB if it were
    tracemalloc.start()
    try:
        model = uf.KMeans(4, random_state=0).fit(x)
        assert model.transform(x).argmin(1).tolist() == model.labels_.tolist()
        assert tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("offset", [1e3, 1e6, 1e9])
def test_a_large_column_cancels_nothing(offset):
    dense = counts(200, 30, 8).toarray()
    dense[:, 3] += offset
    x = sparse.csr_array(dense)
    model = uf.KMeans(5, random_state=0).fit(x)
    true = cdist(dense, model.cluster_centers_)
    assert (model.labels_ == true.argmin(1)).all()
    assert model.inertia_ == pytest.approx(np.square(true.min(1)).sum(), rel=1e-7)
    np.testing.assert_allclose(model.transform(x), true, rtol=1e-7)


def test_equal_distances_go_to_the_lower_index():
    centres = np.random.default_rng(0).random((20, 50)) * (np.arange(50) > 0)
    model = uf.KMeans(20, init=centres, metric="cosine").fit(sparse.csr_array(centres))
    shares_no_column_and_empty = sparse.csr_array(([3.0], [0], [0, 1, 1]), (2, 50))
    assert model.predict(shares_no_column_and_empty).tolist() == [0, 0]
    assert not model.transform(sparse.csr_array(centres)).diagonal().round(14).any()


def test_too_few_distinct_rows():
    x = sparse.csr_array([[0.1, 0, 0.3]] * 99 + [[0.2, 0, 0.7]])
    for seed in range(5):
        assert sorted(np.bincount(uf.KMeans(2, random_state=seed).fit_predict(x))) == [1, 99]
    with pytest.warns(ConvergenceWarning, match=r"\(2\)"):
        model = uf.KMeans(3, init=[[0.1, 0, 0.3], [0.2, 0, 0.7], [5, 6, 7]]).fit(x)
    assert model.cluster_centers_[2].tolist() == [5, 6, 7] and model.n_iter_ == 1
    with pytest.warns(ConvergenceWarning, match=r"\(1\)"):
        assert not uf.KMeans(2).fit(sparse.csr_array((5, 3))).cluster_centers_.any()


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_no_centre_starts_on_a_row_of_no_weight(init):
    x, weights = sparse.eye_array(12, format="csr"), np.arange(12) % 3 == 0
    model = uf.KMeans(4, init=init, max_iter=1, random_state=0).fit(x, sample_weight=weights)
    assert (model.cluster_centers_.sum(0) == weights).all() and model.inertia_ == 0


@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "lil", "dok", "bsr"])
def test_formats_and_a_start_of_sparse_rows(kind):
    x = sparse.csr_array(counts(50, 20, 6).toarray().round())
    same_bits(
        uf.KMeans(3, init=lambda x, k, random_state: x[:k]).fit(x.astype(int).asformat(kind)),
        uf.KMeans(3, init=x[:3].toarray()).fit(x),
    )


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_input_is_only_read(metric, dtype):
    for x in (counts(50, 20, 6, dtype), sparse.csr_array(counts(50, 20, 6, dtype).toarray())):
        start = x[:3].toarray()
        before = [array.copy() for array in (x.data, x.indices, x.indptr, start)]
        uf.KMeans(3, init=start, metric=metric).fit_transform(x)
        assert all(map(np.array_equal, before, (x.data, x.indices, x.indptr, start)))


def test_a_fit_on_tensors_takes_sparse_rows():
    x = counts(50, 20, 6)
    model = uf.KMeans(3, random_state=0).fit(torch.from_numpy(x.toarray()))
    assert model.predict(x).tolist() == model.labels_.tolist()


def test_bad_input():
    good = sparse.csr_array([[1.0, 0], [0, 0], [0, 2]])
    model = uf.KMeans(2).fit(good)
    for value, message in ((np.nan, "NaN or infinity"), (-np.inf, "NaN or"), (1e200, "1e.200")):
        bad = sparse.csr_array([[1.0, 0], [0, 0], [0, value]])
        for call in (uf.KMeans(2).fit, model.predict, model.transform, model.score):
            with pytest.raises(ValueError, match=f"X has {message}.* in row 2"):
                call(bad)
    for options, message in (
        ({"backend": "triton"}, "cannot run"),
        ({"backend": "quick"}, "expected one of"),
        ({"init": "first"}, "init is 'first'"),
        ({"init": np.ones((2, 3))}, "init has shape"),
        ({"init": np.full((2, 2), 1e200)}, "init has 1e.200"),
        ({"metric": "l1"}, "metric is"),
    ):
        with pytest.raises(ValueError, match=message):
            uf.KMeans(2, **options).fit(good)
