"""The searches for many centroids skip work, and must give the bits of those that do not."""

import numpy as np
import pytest
import torch
from helpers import all_distances

import ucl_fast as uf
from ucl_fast.ops.backends import native

ROWS, CLUSTERS = 20_000, 256


@pytest.fixture(autouse=True, params=native.supported_isas())
def isa(request):
    native.set_isa(request.param)
    yield
    native.set_isa(native.supported_isas()[0])


@pytest.fixture
def pruned(monkeypatch):
    """Lists what each call of a kernel says about its pruning."""
    reports = []

    def watch(kernel):
        def call(*arguments):
            report = kernel(*arguments)
            reports.append(report[-1])
            return report

        return call

    for name in ("assign", "kmeans"):
        monkeypatch.setattr(native, name, watch(getattr(native, name)))
    return reports


def embeddings(n=ROWS, d=131, rank=20, noise=0.1, classes=150):
    """Returns classes whose means and spread lie near a few directions."""
    rng = np.random.default_rng(0)
    latent = rng.normal(size=(classes, rank))[rng.integers(classes, size=n)]
    latent += 0.7 * rng.normal(size=(n, rank))
    rows = latent @ np.linalg.qr(rng.normal(size=(d, rank)))[0].T
    return torch.from_numpy(rows + noise * rng.normal(size=(n, d))).float()


def in_small_batches(x, centroids):
    """Assigns too few rows at a time for the pruned search."""
    return map(torch.cat, zip(*(uf.assign(part, centroids) for part in x.split(4000)), strict=True))


CASES = {
    "plain": lambda: embeddings(),
    "no rest": lambda: embeddings(noise=0),
    "far from the origin": lambda: embeddings() + 3000,
    "huge": lambda: embeddings() * 1e25,
    "tiny": lambda: embeddings() * 1e-25,
    "ties": lambda: embeddings(noise=0).mul(1.5).round(),
    "half": lambda: embeddings().half(),
    "double": lambda: embeddings().double() * 1e100,
    "strided": lambda: embeddings().T.contiguous().T,
}


@pytest.mark.parametrize("case", CASES)
def test_assignment_gives_the_bits_of_the_plain_search(case, pruned):
    x = CASES[case]()
    centroids = x[:CLUSTERS].clone()
    centroids[200:210] = centroids[10:20]
    labels, distances = uf.assign(x, centroids)
    expected = list(in_small_batches(x, centroids))
    assert pruned[0] or case == "ties"
    assert not any(pruned[1:])
    assert torch.equal(labels, expected[0]) and torch.equal(distances, expected[1])
    exact = all_distances(x[:200], centroids)
    np.testing.assert_allclose(exact[np.arange(200), labels[:200]], exact.min(1), rtol=1e-4)


def test_rows_that_cannot_be_encoded_are_measured_exactly(pruned):
    x = embeddings()
    centroids = x[:CLUSTERS].clone()
    x[1, 3], x[2, 0], x[3], x[4] = torch.nan, torch.inf, x[3] * 1e30, centroids.mean(0)
    labels, distances = uf.assign(x, centroids)
    expected = list(in_small_batches(x, centroids))
    assert pruned[0] and 0 <= labels.min() <= labels.max() < CLUSTERS
    assert torch.equal(labels[3:], expected[0][3:])
    torch.testing.assert_close(distances, expected[1], rtol=0, atol=0, equal_nan=True)


def test_noise_is_not_pruned(pruned):
    x = torch.randn(ROWS, 131, generator=torch.Generator().manual_seed(0))
    uf.assign(x, x[:CLUSTERS])
    uf.kmeans(x, CLUSTERS, init=x[:CLUSTERS], max_iter=3)
    assert pruned == [False, 0]


@pytest.mark.parametrize("case", ["plain", "no rest", "far from the origin", "half", "double"])
@pytest.mark.parametrize("iterations", [3, 14])
def test_each_pass_of_lloyd_finds_the_nearest_centroids(case, iterations, pruned):
    """Late passes compare most rows only with the centroids that moved."""
    x = CASES[case]()
    fit = uf.kmeans(x, CLUSTERS, init=x[:CLUSTERS], max_iter=iterations, tol=0)
    assert pruned[0] >= 3
    assert torch.equal(fit.labels, next(in_small_batches(x, fit.centroids)))


def test_lloyd_takes_the_steps_of_the_reference(pruned):
    """Some centroids start far from all rows, so empty clusters are repaired on the way."""
    x = embeddings().double()
    start = torch.cat([x[:240], 5 * x[240:CLUSTERS]])
    weights = torch.arange(ROWS) % 4
    options = {"init": start, "max_iter": 6, "tol": 0, "sample_weight": weights}
    fit, expected = (uf.kmeans(x, CLUSTERS, backend=b, **options) for b in ("native", "torch"))
    assert pruned[0] >= 3 and torch.equal(fit.labels, expected.labels)
    torch.testing.assert_close(fit.centroids, expected.centroids)


def test_restarts_and_threads_change_no_bit(pruned, set_threads):
    x, fits = embeddings(), []
    for threads in (1, 3):
        set_threads(threads)
        fits.append(uf.kmeans(x, CLUSTERS, init="random", n_init=2, max_iter=5))
    assert min(pruned) > 5 and torch.equal(fits[0].centroids, fits[1].centroids)
    assert torch.equal(fits[0].labels, next(in_small_batches(x, fits[0].centroids)))


@pytest.mark.parametrize(("d", "scale"), [(32, 1), (131, 1e-120), (400, 1e120)])
def test_screened_seeding_picks_the_centres_of_the_reference(d, scale):
    x = embeddings(1001, d).double() * scale
    x[500:600], x[7] = x[:100], x[7] * 1e3
    options = {"max_iter": 1, "sample_weight": torch.arange(1001) % 3}
    fit, expected = (uf.kmeans(x, 70, backend=b, **options) for b in ("native", "torch"))
    assert torch.equal(fit.labels, expected.labels)
