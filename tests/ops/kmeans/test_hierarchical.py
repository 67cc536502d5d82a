import numpy as np
import pytest
import torch

import ucl_fast as uf


def blobs(n=3000, d=8):
    rng = np.random.default_rng(0)
    return (
        rng.normal(size=(60, d))[rng.integers(60, size=n)] + rng.normal(size=(n, d)) / 3
    ).astype(np.float32)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_it_costs_little_inertia_and_labels_by_the_nearest_centroid(metric, init):
    x = blobs()
    fit, flat = (uf.kmeans(x, 200, init=init, metric=metric, hierarchical=h) for h in (True, False))
    assert fit.centroids.shape == (200, 8) and fit.inertia < 1.1 * flat.inertia
    rows = x / np.linalg.norm(x, axis=1, keepdims=True) if metric == "cosine" else x
    labels, distances = uf.assign(rows, fit.centroids)
    np.testing.assert_array_equal(fit.labels, labels)
    assert fit.inertia == pytest.approx(distances.sum(), rel=1e-5)
    for field in ("labels", "centroids", "inertia", "n_iter"):
        ours, theirs = getattr(fit, field), getattr(flat, field)
        assert (type(ours), ours.dtype, ours.shape) == (type(theirs), theirs.dtype, theirs.shape)


def test_each_backend_fits(backend):
    fit = uf.kmeans(backend.column([0, 1, 10, 11, 100, 101, 110, 111]), 4, hierarchical=True)
    assert sorted(fit.centroids[:, 0].tolist()) == [0.5, 10.5, 100.5, 110.5] and fit.inertia == 2


def test_rows_of_no_weight_draw_no_centroid():
    x, weights = blobs(), np.arange(3000) % 3
    x[weights == 0] += 100
    fit = uf.kmeans(x, 50, sample_weight=weights, hierarchical=True)
    assert np.abs(fit.centroids).max() < 10
    assert fit.inertia == pytest.approx(uf.assign(x, fit.centroids)[1] @ weights, rel=1e-5)


def test_copies_of_one_row_take_few_clusters():
    x = np.concatenate([blobs(300), np.full((3000, 8), 50, np.float32)])
    fit = uf.kmeans(x, 100, hierarchical=True)
    assert len(np.unique(fit.labels)) == 100


@pytest.mark.parametrize("k", [1, 2, 40])
def test_from_one_cluster_to_one_for_each_row(k):
    assert len(np.unique(uf.kmeans(blobs(40), k, hierarchical=True).labels)) == k


def test_a_seed_gives_the_same_bits_on_any_threads(set_threads):
    x, fits, state = torch.from_numpy(blobs(40_000)), [], torch.get_rng_state()
    for threads in (1, 3):
        set_threads(threads)
        fits.append(uf.kmeans(x, 100, hierarchical=True, seed=5))
    assert torch.equal(fits[0].centroids, fits[1].centroids) and fits[0].inertia == fits[1].inertia
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("points", "options", "message"),
    [
        (blobs(40)[None], {}, "points has shape"),
        (blobs(3), {}, "n_clusters is 4"),
        (blobs(40), {"init": blobs(4)}, "init is an array"),
        (blobs(40), {"process_group": object()}, "process_group"),
        (np.where(np.arange(40)[:, None] == 17, np.nan, blobs(40)), {}, "row 17"),
    ],
)
def test_refusals(points, options, message):
    with pytest.raises(ValueError, match=message):
        uf.kmeans(points, 4, hierarchical=True, **options)
