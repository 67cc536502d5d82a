import inspect
import pickle

import numpy as np
import pytest
import sklearn.cluster
import torch
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, normalize
from sklearn.utils.estimator_checks import parametrize_with_checks

import ucl_fast as uf

X = load_digits().data
EXCUSED = {
    f"check_sample_weight_equivalence_on_{kind}_data": "as scikit-learn's own KMeans is"
    for kind in ("dense", "sparse")
}


@parametrize_with_checks([uf.KMeans()], expected_failed_checks=lambda _: EXCUSED)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_the_signature_is_scikit_learns():
    ours, theirs = (
        inspect.signature(cls).parameters for cls in (uf.KMeans, sklearn.cluster.KMeans)
    )
    for name, parameter in theirs.items():
        assert (ours[name].default, ours[name].kind) == (parameter.default, parameter.kind)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_same_start_gives_scikit_learns_answers(dtype):
    x, weights = X.astype(dtype), np.arange(len(X)) % 4
    ours, theirs = (
        cls(10, init=x[:10] + 0.01).fit(x, sample_weight=weights)
        for cls in (uf.KMeans, sklearn.cluster.KMeans)
    )
    assert {name for name in dir(theirs) if not name.startswith("_")} <= set(dir(ours))
    np.testing.assert_array_equal(ours.labels_, theirs.labels_, strict=True)
    np.testing.assert_array_equal(ours.predict(x), ours.labels_, strict=True)
    torch.testing.assert_close(ours.cluster_centers_, theirs.cluster_centers_, rtol=1e-7, atol=1e-4)
    torch.testing.assert_close(ours.transform(x), theirs.transform(x), rtol=1e-5, atol=0)
    assert ours.n_iter_ == theirs.n_iter_ and ours.inertia_ == pytest.approx(
        theirs.inertia_, rel=1e-5
    )
    assert ours.score(x, sample_weight=weights) == pytest.approx(-ours.inertia_)


def test_its_own_seeding_is_no_worse():
    ours, theirs = (
        np.array([cls(30, random_state=seed).fit(X).inertia_ for seed in range(20)])
        for cls in (uf.KMeans, sklearn.cluster.KMeans)
    )
    assert ours.mean() <= theirs.mean()


def test_in_a_pipeline_a_grid_search_and_a_pickle():
    pipeline = make_pipeline(StandardScaler(), uf.KMeans(random_state=0))
    search = GridSearchCV(pipeline, {"kmeans__n_clusters": [2, 9]}, cv=2).fit(X)
    assert search.best_params_ == {"kmeans__n_clusters": 9}
    assert (pickle.loads(pickle.dumps(search)).predict(X) == search.predict(X)).all()


def test_data_frames():
    frame = pytest.importorskip("pandas").DataFrame(X[:, 2:5], columns=["a", "b", "c"])
    model = uf.KMeans(2, random_state=0).set_output(transform="pandas")
    assert list(model.fit_transform(frame, sample_weight=frame["a"])) == ["kmeans0", "kmeans1"]
    with pytest.raises(ValueError, match="feature names"):
        model.predict(frame[["b", "a", "c"]])


def test_tensors_stay_tensors_on_their_device(backend):
    x = backend.column([0, 1, 10, 11]).requires_grad_()
    model = uf.KMeans(2, random_state=0).fit(x)
    for value in (model.cluster_centers_, model.labels_, model.predict(x), model.transform(x)):
        assert value.device == x.device
    assert sorted(model.cluster_centers_.flatten().tolist()) == [0.5, 10.5] and model.score(x) == -1
    assert model.predict(np.array([[9.0]])).tolist() == model.labels_[2:3].tolist()
    with pytest.raises(ValueError, match="NaN or infinity in row 1"):
        model.predict(backend.column([0, torch.nan]))


def test_cosine_ignores_the_length_of_rows():
    model = uf.KMeans(10, metric="cosine", random_state=0, tol=0).fit(X)
    stretched = X * np.linspace(0.1, 50, len(X))[:, None]
    assert (model.predict(stretched) == (X @ model.cluster_centers_.T).argmax(1)).all()
    sums = np.stack([normalize(X)[model.labels_ == c].sum(0) for c in range(10)])
    np.testing.assert_allclose(model.cluster_centers_, normalize(sums), atol=1e-12)


def test_starts_and_seeds():
    calls = []

    def first_rows(x, k, random_state):
        calls.append(random_state.randint(9))
        return x[:k]

    by_function = uf.KMeans(3, init=first_rows, n_init=4, random_state=0).fit(X)
    with pytest.warns(RuntimeWarning, match="one run"):
        assert uf.KMeans(3, init=X[:3], n_init=4).fit(X).inertia_ == by_function.inertia_
    assert len(calls) == 4
    seeded = [uf.KMeans(9, random_state=np.random.RandomState(1)).fit(X).inertia_ for _ in range(2)]
    assert seeded[0] == seeded[1]


def test_errors_and_warnings(capsys):
    with pytest.raises(ValueError, match="'full'; expected 'lloyd' or 'elkan'"):
        uf.KMeans(algorithm="full").fit(X)
    with pytest.raises(TypeError, match="expected a dense tensor"):
        uf.KMeans().fit(torch.from_numpy(X).to_sparse())
    with pytest.warns(RuntimeWarning, match="no distances to skip"):
        uf.KMeans(1, algorithm="elkan").fit(X)
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(1\)"):
        uf.KMeans(2, verbose=1).fit(np.ones((5, 2)))
    assert "inertia 0" in capsys.readouterr().out
