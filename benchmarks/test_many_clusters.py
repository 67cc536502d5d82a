"""Times K-means with thousands of clusters beside SuperKMeans, and a search in the same rows.

The rows are the first 200,000 of a file that --rows names, or else made up here.
"""

import numpy as np
import pytest
import torch
from figure_file import OURS
from peers import optional
from timing import take_turns

import ucl_fast as uf

superkmeans, faiss = optional("superkmeans"), optional("faiss")
ROWS, ITERATIONS = 200_000, 10


def made_up_rows():
    """Returns 3,000 classes in 384 features, whose variances fall off as embeddings' do."""
    rng, scales = np.random.default_rng(0), np.arange(8, 392, dtype=np.float32) ** -0.75
    means, rows = (rng.standard_normal((n, 384), np.float32) for n in (3000, ROWS))
    rows += 0.8 * means[rng.integers(3000, size=ROWS)]
    return rows * scales @ np.linalg.qr(rng.standard_normal((384, 384), np.float32))[0]


@pytest.fixture(scope="module")
def rows(pytestconfig):
    files = (np.load(path, mmap_mode="r") for path in pytestconfig.getoption("--rows"))
    given = next((x for x in files if len(x) >= ROWS), None)
    return made_up_rows() if given is None else np.array(given[:ROWS], np.float32)


def fit_peer(x, k, **options):
    """Returns SuperKMeans and its centroids. It samples nothing, and never stops early."""
    model = superkmeans.SuperKMeans(
        k,
        x.shape[1],
        sampling_fraction=1,
        max_points_per_cluster=len(x),
        early_termination=False,
        n_threads=torch.get_num_threads(),
        **options,
    )
    return model, model.train(x)


def label_with_peer(x, k, **options):
    model, centroids = fit_peer(x, k, **options)
    model.assign(x, centroids)
    return centroids


def race(benchmark, record, group, x, k, ours, **peer_options):
    """Times both fits. The peer is not timed for the labels that our time includes."""
    calls = {OURS: lambda: ours().centroids}
    if superkmeans:
        calls["SuperKMeans"] = lambda: fit_peer(x, k, **peer_options)[1]
        if peer_options["hierarchical"]:  # Here the labels are a large part of the time.
            calls["SuperKMeans, with exact labels"] = lambda: label_with_peer(x, k, **peer_options)
    centroids, seconds = benchmark.pedantic(take_turns, [calls])
    inertia = {name: uf.assign(x, c)[1].sum(dtype=np.float64) for name, c in centroids.items()}
    ratio = inertia[OURS] / inertia.get("SuperKMeans", inertia[OURS])
    assert ratio < 1.01
    name = f"{len(x):,} x {x.shape[1]}, k = {k:,}"
    if quantizer := peer_options.get("quantizer"):
        name += f", the peer on {quantizer} codes"
    values = {"Our inertia / theirs": round(ratio, 3)} if superkmeans else {}
    record(group, name, seconds={"SuperKMeans": None} | seconds, values=values)


def race_flat(benchmark, record, x, k, **more):
    def ours():
        return uf.kmeans(x, k, init="random", max_iter=ITERATIONS, tol=0)

    options = {"hierarchical": False, "iters": ITERATIONS, **more}
    group = "K-means beside a quantised peer" if more else "K-means with many clusters"
    race(benchmark, record, group, x, k, ours, **options)


@pytest.mark.parametrize("k", [1024, 4096])
def test_ten_iterations(benchmark, record, rows, k):
    race_flat(benchmark, record, rows, k)


def test_ten_iterations_on_embeddings(benchmark, record, embeddings):
    x = np.concatenate([embeddings["x_train"], embeddings["x_test"]]).astype(np.float32)
    race_flat(benchmark, record, x, 1000)


def test_beside_a_quantised_peer(benchmark, record, rows):
    race_flat(benchmark, record, rows, 4096, quantizer="rabitq")


def test_hierarchical(benchmark, record, rows):
    """Both start from random rows, and take five iterations in each region."""

    def ours():
        return uf.kmeans(rows, 4096, init="random", max_iter=5, hierarchical=True)

    race(benchmark, record, "Hierarchical K-means", rows, 4096, ours, hierarchical=True)


def test_seeding(benchmark, record, rows):
    """The time of k-means++ is what it adds to one iteration from given centroids."""
    calls = {
        "seeded": lambda: uf.kmeans(rows, 1024, max_iter=1),
        "given": lambda: uf.kmeans(rows, 1024, init=rows[:1024], max_iter=1),
    }
    seconds = benchmark.pedantic(take_turns, [calls])[1]
    time = seconds["seeded"] - seconds["given"]
    record("Seeding", f"{ROWS:,} x {rows.shape[1]}, k = 1,024", seconds={"Time": time})


def test_exact_neighbours(compare, rows):
    queries, bank = rows[:3000], rows[3000:120_000]

    def with_faiss():
        index = faiss.IndexFlatL2(bank.shape[1])
        index.add(bank)
        return index.search(queries, 10)[1]

    def agree(ours, theirs):
        assert (ours == theirs).mean() > 0.99  # The peer's rounded products swap near ties.

    compare(
        "Exact neighbours",
        f"3,000 in 117,000 x {bank.shape[1]}, embeddings",
        lambda: uf.neighbours(queries, 10, bank)[0],
        {"faiss flat": faiss and with_faiss},
        agree,
    )
