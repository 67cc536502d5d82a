"""Times K-means beside scikit-learn, its Intel extension, faiss and FlashLib.

Every contender ends with centroids and labels, and their inertias are compared.
"""

import gpu
import limits
import numpy as np
import pytest
import sklearn.cluster
import torch
from peers import optional

import ucl_fast as uf

faiss, intelex = optional("faiss"), optional("sklearnex.cluster")


def cpu_peers(x, k, iterations, start=None, tol=0.0):
    """Returns each peer's fit. Without `start`, it runs k-means++ with 10 restarts."""
    options = {"n_init": 10, "random_state": 0} if start is None else {"init": start, "n_init": 1}

    def estimator(module, **more):
        return lambda: (
            module.KMeans(k, max_iter=iterations, tol=tol, **options, **more).fit(x).inertia_
        )

    def with_faiss():
        seeding = {"nredo": 10, "init_method": faiss.ClusteringInitMethod_KMEANS_PLUS_PLUS}
        model = faiss.Kmeans(
            x.shape[1],
            k,
            niter=iterations,
            max_points_per_centroid=len(x),
            min_points_per_centroid=1,
            **(seeding if start is None else {}),
        )
        model.train(x, init_centroids=start)
        return model.index.search(x, 1)[0].sum(dtype=np.float64)

    peers = {
        "scikit-learn": estimator(sklearn.cluster),
        "intelex": intelex and estimator(intelex),
        "faiss": faiss and with_faiss,
    }
    if k <= 100:  # Beyond that, Elkan's n x k bounds take longer than the product.
        peers["scikit-learn, Elkan"] = estimator(sklearn.cluster, algorithm="elkan")
    return peers


def within(share):
    """Returns a check that two inertias differ by at most this share."""

    def agree(ours, theirs):
        assert float(ours) == pytest.approx(float(theirs), rel=share)

    return agree


def noise(n, d):
    return np.random.default_rng(0).standard_normal((n, d), dtype=np.float32)


def compare_from_one_start(compare, group, x, k, iterations):
    (n, d), start = x.shape, x[:k].copy()

    def ours():
        result = uf.kmeans(x, k, init=start, max_iter=iterations, tol=0)
        assert result.n_iter == iterations
        return result.inertia

    limit = n * d * k * (iterations + 1) / limits.multiply_adds_per_second("cpu")
    case = f"{n:,} x {d}, k = {k:,}, {iterations} iterations"
    compare(group, case, ours, cpu_peers(x, k, iterations, start), within(1e-3), limit)


def compare_whole_fit(compare, group, x):
    compare(
        group,
        f"{len(x):,} x {x.shape[1]}, k = 10, k-means++, 10 restarts",
        lambda: uf.kmeans(x, 10, n_init=10).inertia,
        cpu_peers(x, 10, 300, tol=1e-4),
        within(1e-2),  # Each library draws its own seeds.
    )


@pytest.mark.parametrize(
    ("n", "d", "k", "iterations"),
    [
        (5000, 64, 10, 20),
        (50_000, 64, 100, 20),
        (500_000, 128, 256, 10),
        (100_000, 768, 1000, 5),
        pytest.param(2_000_000, 128, 1024, 3, marks=pytest.mark.large),
    ],
)
def test_kmeans_on_noise(compare, n, d, k, iterations):
    compare_from_one_start(compare, "K-means on noise", noise(n, d), k, iterations)


def test_whole_fit_on_noise(compare):
    compare_whole_fit(compare, "K-means on noise", noise(5000, 64))


@pytest.fixture(scope="module")
def real_rows(embeddings):
    return np.concatenate([embeddings["x_train"], embeddings["x_test"]]).astype(np.float32)


@pytest.mark.parametrize(
    ("n", "d", "k", "iterations"),
    [(5000, 64, 10, 20), (None, 64, 100, 20), (None, 128, 256, 10), (None, None, 1000, 5)],
)
def test_kmeans_on_embeddings(compare, real_rows, n, d, k, iterations):
    compare_from_one_start(
        compare, "K-means on embeddings", real_rows[:n, :d].copy(), k, iterations
    )


def test_whole_fit_on_embeddings(compare, real_rows):
    compare_whole_fit(compare, "K-means on embeddings", real_rows[:5000, :64].copy())


def inertia_of(batch, labels, centroids):
    """Returns the least inertia among a batch of clusterings."""
    nearest = centroids.take_along_dim(labels.long()[:, :, None], 1)
    return (batch - nearest).float().square().sum((1, 2)).min()


@gpu.needed
@pytest.mark.parametrize(("n", "d", "k"), [(1_000_000, 128, 1024), (100_000, 768, 1000)])
def test_kmeans_cuda(compare, n, d, k):
    """FlashLib gives no inertia, so that is worked out after the timing."""
    n, k = gpu.rows(n, 200), gpu.rows(k, 20)
    x, flash = torch.from_numpy(noise(n, d)).to(gpu.DEVICE).half(), gpu.peer("flashlib")

    def with_flash():
        return flash.flash_kmeans(x[None], k, max_iters=20, init_centroids=x[None, :k].clone())[:2]

    compare(
        "K-means on noise",
        f"{n:,} x {d}, k = {k:,}, 20 iterations, float16",
        lambda: uf.kmeans(x, k, init=x[:k], max_iter=20, tol=0).inertia,
        {"FlashLib": flash and with_flash},
        lambda ours, theirs: within(1e-2)(ours, inertia_of(x[None], *theirs)),
    )


@gpu.needed
def test_whole_fit_cuda(compare):
    """The peers have no k-means++, so they start from random rows. Their restarts are a batch."""
    x = torch.from_numpy(noise(gpu.rows(5000), 64)).to(gpu.DEVICE)
    flashlib, older = gpu.peer("flashlib"), gpu.peer("flash_kmeans")

    def peer(fit):
        batch = x.repeat(10, 1, 1)
        return lambda: inertia_of(batch, *fit(batch, 10, max_iters=300, tol=1e-4)[:2])

    compare(
        "K-means on noise",
        "5,000 x 64, k = 10, k-means++, 10 restarts",
        lambda: uf.kmeans(x, 10, n_init=10).inertia,
        {
            "FlashLib": flashlib and peer(flashlib.flash_kmeans),
            "flash-kmeans": older and peer(older.batch_kmeans_Euclid),
        },
        within(1e-2),
    )
