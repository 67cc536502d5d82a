import math

import numpy as np
import pytest
import torch
from helpers import FLOATS, all_distances, as_double, hard_data, layouts, numpy_layouts
from sklearn.cluster import KMeans

import ucl_fast as uf
from ucl_fast.ops.kmeans.seeding import seeding_draws


def blobs(seed, n, k, d, spread=0.5):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(k, d))[rng.integers(k, size=n)] + spread * rng.normal(size=(n, d))


def sizes(result):
    return sorted(result.labels.bincount().tolist())


def test_worked_case(backend):
    result = uf.kmeans(backend.column([0, 1, 10, 11]), 2)
    assert sorted(result.centroids[:, 0].tolist()) == [0.5, 10.5]
    assert result.inertia == 1 and result.labels.dtype == torch.int64


def test_an_empty_cluster_is_repaired(backend):
    result = uf.kmeans(backend.column([10, 11, 20, 21]), 3, init=backend.column([10.5, 20.5, 1000]))
    assert sizes(result) == [1, 1, 2] and result.inertia == 0.5


def test_many_repairs_take_the_rows_that_the_reference_takes(backend):
    """The furthest rows lie in many parts; some are tied, have no weight, or end up alone."""
    rng = np.random.default_rng(0)
    points = rng.normal(size=(1500, 2))
    points[[7, 900]], points[[300, 1400]] = [[200, 0], [210, 0]], [[0, -50], [0, 50]]
    start = np.concatenate([[[0, 0], [150, 0]], 1000 + rng.normal(size=(20, 2))])
    options = {"init": start, "max_iter": 1, "sample_weight": np.arange(1500) % 5 != 1}
    expected = uf.kmeans(points, 22, backend="torch", **options).centroids
    got = uf.kmeans(backend.tensor(points), 22, **options).centroids
    np.testing.assert_allclose(as_double(got), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_of_equal_centroids_the_first_gets_the_rows(backend, dtype):
    points = backend.tensor(blobs(0, 100, 1, 384), dtype)
    result = uf.kmeans(points, 4, init=(points[:1] * 1.1).expand(4, -1), max_iter=1)
    expected = uf.kmeans(
        points.cpu(), 4, init=(points[:1].cpu() * 1.1).expand(4, -1), max_iter=1, backend="torch"
    )
    torch.testing.assert_close(result.centroids.cpu(), expected.centroids)


def test_repair_is_scikit_learns_where_no_cluster_would_lose_its_last_row():
    compared = 0
    for seed in range(40):
        rng = np.random.default_rng(seed)
        points, start = rng.normal(size=(100, 2)), rng.normal(size=(8, 2)) * 4
        labels, distances = uf.assign(points, start)
        members = np.bincount(labels, minlength=8)
        taken = np.bincount(labels[np.argsort(-distances)[: (members == 0).sum()]], minlength=8)
        if taken.any() and (taken < members)[members > 0].all():
            compared += 1
            theirs = KMeans(8, init=start, max_iter=1).fit(points).inertia_
            assert uf.kmeans(points, 8, init=start, max_iter=1).inertia == pytest.approx(theirs)
    assert compared > 20


def test_repair_never_takes_the_last_row_of_a_cluster(backend):
    start = backend.column([0.5, 60, 1e3, 1e30])
    assert sizes(uf.kmeans(backend.column([0, 1, 2, 100]), 4, init=start)) == [1, 1, 1, 1]


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_duplicates(backend, init):
    points = backend.tensor([[1, 1]] * 99 + [[2, 2]])
    for seed in range(20):
        assert sizes(uf.kmeans(points, 2, seed=seed, init=init)) == [1, 99]
    with pytest.raises(ValueError, match="n_clusters is 101; expected at most the 100 rows"):
        uf.kmeans(points, 101)


@pytest.mark.parametrize(("value", "dtype"), [(1, torch.float32), (0.1, torch.float64)])
def test_fewer_distinct_rows_than_clusters(backend, value, dtype):
    points = backend.tensor([[value, value]] * 99 + [[2, 2]], dtype)
    with pytest.warns(uf.EmptyClustersWarning, match="only 2 of its 3"):
        result = uf.kmeans(points, 3, tol=0)
    assert result.centroids.isfinite().all() and result.inertia < 1e-25 and result.n_iter < 5


@pytest.mark.parametrize("seed", range(8))
def test_from_the_same_start_it_is_scikit_learns_lloyd(backend, seed):
    rng = np.random.default_rng(seed)
    dtype = FLOATS[seed % 4]
    most = 600 if backend.emulated else 3000
    n, k, d = int(rng.integers(20, most)), int(rng.integers(2, 14)), int(rng.integers(2, 70))
    points = backend.tensor(blobs(seed, n, k, d), dtype)
    weights = rng.uniform(0.1, 3, n) if seed % 3 == 0 else None
    options = {"max_iter": [3, 300][seed % 2], "tol": [0, 1e-2, 1e-4][seed % 3]}
    start = as_double(points[:k]) + 0.01
    ours = uf.kmeans(points, k, init=start, sample_weight=weights, **options)
    theirs = KMeans(k, init=start, **options).fit(as_double(points), sample_weight=weights)
    assert ours.labels.tolist() == theirs.labels_.tolist() and ours.n_iter == theirs.n_iter_
    np.testing.assert_allclose(as_double(ours.centroids), theirs.cluster_centers_, atol=1e-6)
    np.testing.assert_allclose(float(ours.inertia), theirs.inertia_, rtol=1e-5)


@pytest.mark.parametrize("max_iter", [1, 7, 300])
@pytest.mark.parametrize("offset", [0, 3000])
def test_labels_are_those_of_assign_whatever_ends_the_fit(backend, max_iter, offset):
    points = backend.tensor(blobs(0, 300 if backend.emulated else 4000, 3, 3, spread=1) + offset)
    result = uf.kmeans(points, 25, max_iter=max_iter, tol=0)
    labels, distances = uf.assign(points, result.centroids)
    assert torch.equal(result.labels, labels)
    np.testing.assert_allclose(float(result.inertia), as_double(distances).sum(), rtol=1e-6)


def test_the_same_bits_for_a_seed_on_any_number_of_threads(backend, set_threads):
    if backend.name == "torch":
        pytest.skip("promised for the C++ and Triton backends")
    n, fits = (600, 3) if backend.emulated else (6000, 10)
    points = backend.tensor(blobs(0, n, 9, 24, spread=2))
    results = []
    for fit in range(fits):
        set_threads([1, 2, 3][fit % 3])
        results.append(uf.kmeans(points, 9, n_init=2, seed=5, max_iter=8))
    for result in results[1:]:
        assert all(torch.equal(value, vars(results[0])[key]) for key, value in vars(result).items())


def test_points_too_many_for_the_code_cache():
    points = torch.from_numpy(blobs(0, 3000, 5, 3)).float()
    many = points.repeat(800, 1)  # 32 bytes of codes a row or more, against 32 MB
    few, more = (uf.kmeans(x, 5, init=points[:5], max_iter=6) for x in (points, many))
    assert torch.equal(more.labels, few.labels.repeat(800))


def test_an_outlier_that_passes_through_leaves_no_trace(backend):
    points = backend.column([0.1, 0.2, 0.4, 1e14, 1.2e14], torch.float64)
    start = backend.column([0.9e14, 1.2e14], torch.float64)  # 1e14 first joins the small numbers
    result = uf.kmeans(points, 2, init=start, tol=0)
    assert result.labels.tolist() == [0, 0, 0, 1, 1]
    assert float(result.centroids[0]) == pytest.approx(0.7 / 3, rel=1e-12)


def test_seeding_follows_the_same_draws_on_every_backend(backend):
    n, k = 300, 8
    points = backend.tensor(blobs(1, n, 8, 5))
    weights = np.random.default_rng(0).integers(0, 3, n)
    for seed, weight in enumerate([None, weights]):
        options = {"seed": seed, "max_iter": 1, "n_init": 2, "sample_weight": weight}
        expected = uf.kmeans(points.cpu().double(), k, backend="torch", **options)
        assert uf.kmeans(points, k, **options).labels.tolist() == expected.labels.tolist()


@pytest.mark.parametrize("kind", ["plain", "offset", "tight", "uneven", "on_centroids"])
@pytest.mark.parametrize("d", [3, 200])
def test_screened_seeding_picks_the_centres_that_exact_costs_pick(triton_device, kind, d):
    """With twice the usual effort, the candidates take two products and share their flags."""
    points = torch.from_numpy(hard_data(np.random.default_rng(d), kind, 600, 30, d)[0]).float()
    draws, x = seeding_draws(np.random.default_rng(0), 2, 25, 2), points[None].to(triton_device)
    from ucl_fast.kernels.codes import compute_frames
    from ucl_fast.kernels.seeding import kmeans_plusplus

    rows = kmeans_plusplus(
        x, None, torch.from_numpy(draws).to(x.device), compute_frames(x, x.dtype)
    )
    for run, own_draws in zip(rows[0].tolist(), draws, strict=True):
        costs = all_distances(points, points[run[:1]])[:, 0]
        for row, uniform in zip(run[1:], own_draws[1:], strict=True):
            candidates = costs.cumsum().searchsorted(uniform * costs.sum(), side="right")
            after = np.minimum(all_distances(points, points[candidates]), costs[:, None])
            assert row in candidates[after.sum(0) <= after.sum(0).min() * (1 + 1e-6)]
            costs = after[:, candidates.tolist().index(row)]


@pytest.mark.parametrize("scale", [1e-25, 1, 1e22])
def test_seeding_finds_small_far_clusters_at_any_scale(backend, scale):
    points = np.concatenate([blobs(0, 900, 1, 2, 0.01), [[50, 0]], [[0, 50]]]) * scale
    for seed in range(5):
        labels = uf.kmeans(backend.tensor(points), 3, seed=seed, max_iter=1).labels
        assert sorted(labels.bincount().tolist()) == [1, 1, 900]


def test_restarts_keep_the_best():
    points = blobs(0, 600, 20, 4)
    inertias = [uf.kmeans(points, 20, n_init=runs).inertia for runs in (1, 2, 5, 30)]
    assert inertias == sorted(inertias, reverse=True) and inertias[-1] < inertias[0]


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_a_batch_is_its_problems_one_by_one(backend, init):
    points = backend.tensor(np.stack([blobs(seed, 30, 3, 4) for seed in range(4)]))
    options = {"init": init, "n_init": 3, "max_iter": 3}
    together = uf.kmeans(points, 3, **options)
    for index, problem in enumerate(points):
        alone = uf.kmeans(problem, 3, **options)
        assert torch.equal(together.labels[index], alone.labels)
        assert torch.equal(together.centroids[index], alone.centroids)


def test_more_problems_than_a_grid_axis_holds(backend):
    if backend.emulated or backend.name == "torch":
        pytest.skip("too slow one program at a time")
    points = backend.column([0, 2]).expand(65_536, 2, 1)
    assert (uf.kmeans(points, 1).centroids == 1).all()


def test_weights_count_as_repeats(backend):
    points, repeats = backend.tensor(blobs(0, 30, 3, 2)), np.arange(30) % 3
    many = points.repeat_interleave(backend.tensor(repeats, torch.int64), dim=0)
    weighted = uf.kmeans(points, 3, sample_weight=repeats, tol=0)
    torch.testing.assert_close(weighted.centroids, uf.kmeans(many, 3, tol=0).centroids)


def test_cosine_ignores_length(backend):
    points = backend.tensor([[1, 0], [90, 9], [0, 2], [-5, 50], [0, 0]])
    result = uf.kmeans(points, 2, init=backend.tensor([[9, 1], [1, 3]]), metric="cosine")
    assert result.labels[:4].tolist() == [0, 0, 1, 1]
    angle = math.atan(0.1) / 2
    expected = [[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]]
    np.testing.assert_allclose(as_double(result.centroids), expected, atol=1e-6)


def test_strides(backend):
    points = backend.tensor(blobs(0, 40, 3, 19))
    expected = uf.kmeans(points, 3, max_iter=2).centroids
    for view in layouts(points):
        assert torch.equal(uf.kmeans(view, 3, max_iter=2).centroids, expected)


def test_numpy_in_gives_numpy_out_and_is_not_changed():
    points = blobs(0, 40, 3, 19).astype(np.float32)
    for view in numpy_layouts(points):
        start = points[:3].copy()
        result = uf.kmeans(view, 3, init=start)
        assert result.labels.tolist() == all_distances(points, result.centroids).argmin(1).tolist()
        assert isinstance(result.centroids, np.ndarray) and isinstance(result.inertia, float)
        assert (view == points).all() and (start == points[:3]).all()


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_row_that_is_not_finite_is_named(backend, bad, metric):
    points = backend.tensor(np.ones((2, 5, 2)))
    points[1, 3, 0] = bad
    with pytest.raises(ValueError, match="points has NaN or infinity in row 3;"):
        uf.kmeans(points[1], 1, metric=metric)
    with pytest.raises(ValueError, match="row 3 of problem 1"):
        uf.kmeans(points, 1, metric=metric)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"n_clusters": 0}, ValueError, "n_clusters is 0"),
        ({"n_clusters": 2.0}, TypeError, "n_clusters is 2.0"),
        ({"init": "forgy"}, ValueError, "init is 'forgy'"),
        ({"init": np.ones((3, 2))}, ValueError, r"init has shape \(3, 2\); expected \(2, 2\)"),
        ({"init": np.eye(2), "n_init": 3}, ValueError, "n_init is 3"),
        ({"init": np.full((2, 2), np.nan)}, ValueError, "init has NaN"),
        ({"tol": -1}, ValueError, "tol is -1"),
        ({"metric": "l1"}, ValueError, "metric is 'l1'"),
        ({"sample_weight": [1, -1, 1]}, ValueError, "negative"),
        ({"sample_weight": [0, 0, 0]}, ValueError, "all zero"),
        ({"sample_weight": [1]}, ValueError, "sample_weight has shape"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        uf.kmeans(np.eye(3, 2), **{"n_clusters": 2, **options})
