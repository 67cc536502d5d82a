"""k = 10. Exact search on noise; the approximate graph of the files that --rows names."""

import time

import limits
import numpy as np
import pytest
import torch
from peers import optional

import ucl_fast as uf

faiss = optional("faiss")
K, RECALL = 10, 0.95


def noise(n, d, seed):
    return torch.randn(n, d, generator=torch.Generator().manual_seed(seed))


def recall(found, exact):
    found, exact = (torch.as_tensor(indices).cpu() for indices in (found, exact))
    return float((found[:, :, None] == exact[:, None, :]).any(1).double().mean())


def agree(ours, theirs):
    """The peers' products round, and so swap some near ties."""
    assert recall(theirs, ours) >= 0.99


@pytest.mark.parametrize("n", [10_000, 16, 1])
def test_exact_cpu(compare, n):
    """Many queries bring the bank's preparation with them, for us and for faiss."""
    queries, rows = noise(n, 384, 0), noise(200_000, 384, 1)

    def flat_index():
        index = faiss.IndexFlatL2(384)
        index.add(rows.numpy())
        return index

    bank, index = (uf.NeighbourBank(rows), faiss and flat_index()) if n <= 16 else (rows, None)
    compare(
        "Neighbours, cpu",
        f"{n:,} in 200,000 x 384" + ", prepared" * (n <= 16),
        lambda: uf.neighbours(queries, K, bank)[0],
        {"faiss flat": faiss and (lambda: (index or flat_index()).search(queries.numpy(), K)[1])},
        agree,
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("n", "m", "d"), [(10_000, 200_000, 384), (50_000, 50_000, 128), (16, 200_000, 384)]
)
def test_exact_cuda(compare, n, m, d):
    queries, rows = noise(n, d, 0).cuda().half(), noise(m, d, 1).cuda().half()
    bank, flash = uf.NeighbourBank(rows) if n <= 16 else rows, optional("flashlib")
    compare(
        "Neighbours, cuda",
        f"{n:,} in {m:,} x {d}, float16" + ", prepared" * (n <= 16),
        lambda: uf.neighbours(queries, K, bank)[0],
        {"FlashLib": flash and (lambda: flash.flash_knn(queries, rows, K)[1])},
        agree,
        n * m * d / limits.multiply_adds_per_second("cuda", torch.float16) if n > 16 else None,
    )


def others(found, own):
    """The first K of each list that are not the row itself."""
    return np.take_along_axis(found, np.argsort(found == own[:, None], 1, kind="stable"), 1)[:, :K]


def cheapest(build, efforts, x, sample, exact):
    """The seconds for a faiss index's graph, at the least search effort that reaches the recall.

    Finding that effort is not timed. The search is timed on a tenth of the rows, times ten.
    """
    start = time.perf_counter()
    index, knob, name = build()
    seconds = time.perf_counter() - start
    for effort in efforts:
        setattr(knob, name, effort)
        if recall(others(index.search(x[sample], K + 1)[1], sample), exact) >= RECALL:
            start = time.perf_counter()
            index.search(x[: len(x) // 10], K + 1)
            return seconds + 10 * (time.perf_counter() - start)
    return None


def graph_peers(x, sample, exact):
    """Each peer's best time over a few of its settings. None if it is not installed."""
    n, d = x.shape

    def ivf(cells):
        index = faiss.IndexIVFFlat(faiss.IndexFlatL2(d), d, cells)
        index.cp.max_points_per_centroid, index.cp.min_points_per_centroid = 32, 1
        index.cp.niter = 5  # its default training takes several times as long, and gains little
        index.train(x), index.add(x)
        return index, index, "nprobe"

    def hnsw(links, care):
        index = faiss.IndexHNSWFlat(d, links)
        index.hnsw.efConstruction = care
        index.add(x)
        return index, index.hnsw, "efSearch"

    def best(build, settings, efforts):
        seconds = (cheapest(lambda s=s: build(*s), efforts, x, sample, exact) for s in settings)
        return min(filter(None, seconds))

    def descent(pynndescent):
        threads = torch.get_num_threads()
        pynndescent.NNDescent(x[:3000], n_neighbors=K + 1, n_jobs=threads)  # numba compiles
        for count in (11, 15, 20, 30, 50):
            start = time.perf_counter()
            found = pynndescent.NNDescent(x, n_neighbors=count, n_jobs=threads).neighbor_graph[0]
            if recall(others(found[sample], sample), exact) >= RECALL:
                return time.perf_counter() - start
        raise AssertionError("PyNNDescent does not reach the recall")

    cells = [(round(share * n**0.5),) for share in (1, 2, 4)]
    pynndescent = optional("pynndescent")
    return {
        "faiss IVF": faiss and best(ivf, cells, [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 256]),
        "faiss HNSW": faiss and best(hnsw, [(16, 40)], [11, 16, 24, 32, 48, 64, 128, 512]),
        "PyNNDescent": pynndescent and descent(pynndescent),
    }


def pytest_generate_tests(metafunc):
    if "path" in metafunc.fixturenames:
        metafunc.parametrize("path", metafunc.config.getoption("--rows"), ids=str)


def test_graph_cpu(benchmark, record, path):
    """Building included. The recall is on 2,000 rows; the peers get theirs as float32 for free."""
    rows = np.load(path, mmap_mode="r")
    sample = np.random.default_rng(1).choice(len(rows), 2000, replace=False)
    exact = others(uf.neighbours(rows[sample], K + 1, rows)[0], sample)
    found = benchmark.pedantic(lambda: uf.neighbours(rows, K, exact=False)[0], rounds=3)
    reached = recall(found[sample], exact)
    assert reached >= RECALL
    record(
        "Approximate graph, cpu",
        f"{len(rows):,} x {rows.shape[1]}, recall {reached:.3f}",
        benchmark.stats["median"],
        graph_peers(np.array(rows, np.float32), sample, exact),
    )
