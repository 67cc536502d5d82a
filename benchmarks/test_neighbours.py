"""k = 10. Exact search on noise; the approximate graph of the files that --rows names."""

import time

import gpu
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


@gpu.needed
@pytest.mark.parametrize(
    ("n", "m", "d"), [(10_000, 200_000, 384), (50_000, 50_000, 128), (16, 200_000, 384)]
)
def test_exact_cuda(compare, n, m, d):
    n, m = gpu.rows(n, 40), gpu.rows(m, 300)
    queries, rows = noise(n, d, 0).to(gpu.DEVICE).half(), noise(m, d, 1).to(gpu.DEVICE).half()
    bank, flash = uf.NeighbourBank(rows) if n <= 16 else rows, gpu.peer("flashlib")
    compare(
        "Neighbours, cuda",
        f"{n:,} in {m:,} x {d}, float16" + ", prepared" * (n <= 16),
        lambda: uf.neighbours(queries, K, bank)[0],
        {"FlashLib": flash and (lambda: flash.flash_knn(queries, rows, K)[1])},
        agree,
        n * m * d / limits.multiply_adds_per_second(gpu.DEVICE, torch.float16) if n > 16 else None,
    )


def others(found, own):
    """The first K of each list that are not the row itself."""
    return np.take_along_axis(found, np.argsort(found == own[:, None], 1, kind="stable"), 1)[:, :K]


class Graph:
    """Times the peers' graphs of `x`. Finding the least effort that is enough is not timed."""

    def __init__(self, x, sample, exact):
        self.x, self.sample, self.exact = x, sample, exact

    def reached(self, found):
        return recall(others(found, self.sample), self.exact)

    def searched(self, index, built):
        """The search is timed on the sample, and scaled to all rows."""
        start = time.perf_counter()
        found = index.search(self.x[self.sample], K + 1)[1]
        seconds = (time.perf_counter() - start) * len(self.x) / len(self.sample)
        return built + seconds, self.reached(found)

    def ivf(self, share):
        (n, d), start = self.x.shape, time.perf_counter()
        index = faiss.IndexIVFFlat(faiss.IndexFlatL2(d), d, round(share * n**0.5))
        index.cp.max_points_per_centroid, index.cp.min_points_per_centroid = 32, 1
        index.cp.niter = 5  # its default training takes several times as long, and gains little
        index.train(self.x), index.add(self.x)
        built = time.perf_counter() - start
        order = index.quantizer.search(self.x[self.sample], index.nlist)[1]
        homes = index.quantizer.search(self.x[self.exact.ravel()], 1)[1].reshape(-1, K)
        places = np.take_along_axis(order.argsort(1), homes, 1)
        index.nprobe = int(np.quantile(places, RECALL, method="higher")) + 1
        return self.searched(index, built)

    def hnsw(self):
        start, index = time.perf_counter(), faiss.IndexHNSWFlat(self.x.shape[1], 16)
        index.add(self.x)
        built = time.perf_counter() - start
        for index.hnsw.efSearch in (11, 16, 24, 32, 48, 64, 128, 256, 512, 1024, 2048):
            yield self.searched(index, built)

    def descent(self, pynndescent):
        threads = torch.get_num_threads()
        pynndescent.NNDescent(self.x[:3000], n_neighbors=K + 1, n_jobs=threads)  # numba compiles
        for count in (11, 15, 30, 60, 120):
            start = time.perf_counter()
            found = pynndescent.NNDescent(self.x, n_neighbors=count, n_jobs=threads).neighbor_graph
            yield time.perf_counter() - start, self.reached(found[0][self.sample])

    def peers(self, enough):
        """One that is short of the recall after `enough` seconds stops, and its name says so."""
        pynndescent = optional("pynndescent")
        tries = {
            "faiss IVF": faiss and [min(self.ivf(share) for share in (1, 3))],
            "faiss HNSW": faiss and self.hnsw(),
            "PyNNDescent": pynndescent and self.descent(pynndescent),
        }
        for name, attempts in tries.items():
            seconds, reached = None, 1
            for seconds, reached in attempts or ():
                if reached >= RECALL or seconds > enough:
                    break
            yield name + f" (stopped at recall {reached:.2f})" * (reached < RECALL), seconds


def pytest_generate_tests(metafunc):
    if "path" in metafunc.fixturenames:
        metafunc.parametrize("path", metafunc.config.getoption("--rows"), ids=str)


def test_graph_cpu(benchmark, record, path):
    """Building included. The recall is on 1,000 rows; the peers get theirs as float32 for free."""
    rows = np.load(path, mmap_mode="r")
    sample = np.random.default_rng(1).choice(len(rows), 1000, replace=False)
    exact = others(uf.neighbours(rows[sample], K + 1, rows)[0], sample)
    rounds = 5 if len(rows) < 50_000 else 1
    found = benchmark.pedantic(lambda: uf.neighbours(rows, K, exact=False)[0], rounds=rounds)
    ours, reached = benchmark.stats["median"], recall(found[sample], exact)
    assert reached >= RECALL
    peers = Graph(np.array(rows, np.float32), sample, exact).peers(enough=max(10, 2 * ours))
    case = f"{len(rows):,} x {rows.shape[1]}, recall {reached:.3f}"
    record("Approximate graph, cpu", case, ours, dict(peers))
