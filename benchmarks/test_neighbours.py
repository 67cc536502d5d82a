"""Times exact search on noise, and the approximate graph of the files that --rows names."""

import time

import gpu
import limits
import numpy as np
import pytest
import torch
from figure_file import OURS
from peers import optional

import ucl_fast as uf

faiss = optional("faiss")
K, RECALL = 10, 0.95


def noise(n, d, seed):
    return torch.randn(n, d, generator=torch.Generator().manual_seed(seed))


def recall(found, exact):
    """Returns the share of the exact neighbours that were found."""
    found, exact = (torch.as_tensor(indices).cpu() for indices in (found, exact))
    return float((found[:, :, None] == exact[:, None, :]).any(1).double().mean())


def agree(ours, theirs):
    """Allows a few other neighbours, since the peers' rounded products swap near ties."""
    assert recall(theirs, ours) >= 0.99


@pytest.mark.parametrize("n", [10_000, 16, 1])
def test_exact_cpu(compare, n):
    """With many queries, the bank's preparation is timed too, for us and for faiss."""
    queries, rows = noise(n, 384, 0), noise(200_000, 384, 1)

    def flat_index():
        index = faiss.IndexFlatL2(384)
        index.add(rows.numpy())
        return index

    bank, index = (uf.NeighbourBank(rows), faiss and flat_index()) if n <= 16 else (rows, None)
    compare(
        "Exact neighbours",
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
        "Exact neighbours",
        f"{n:,} in {m:,} x {d}, float16" + ", prepared" * (n <= 16),
        lambda: uf.neighbours(queries, K, bank)[0],
        {"FlashLib": flash and (lambda: flash.flash_knn(queries, rows, K)[1])},
        agree,
        n * m * d / limits.multiply_adds_per_second(gpu.DEVICE, torch.float16) if n > 16 else None,
    )


def without_self(found, own):
    """Returns the first K neighbours in each list that are not the list's own row."""
    return np.take_along_axis(found, np.argsort(found == own[:, None], 1, kind="stable"), 1)[:, :K]


class PeerGraphs:
    """Times the peers' graphs of `x`. Each attempt gives its seconds and its recall.

    The search for the least effort that reaches `RECALL` is not timed.
    """

    def __init__(self, x, sample, exact):
        self.x, self.sample, self.exact = x, sample, exact

    def recall_of(self, found):
        return recall(without_self(found, self.sample), self.exact)

    def time_search(self, index, build_seconds):
        """Times the search on the sample, scales it to all rows, and adds the building."""
        start = time.perf_counter()
        found = index.search(self.x[self.sample], K + 1)[1]
        seconds = (time.perf_counter() - start) * len(self.x) / len(self.sample)
        return build_seconds + seconds, self.recall_of(found)

    def ivf(self, share):
        """Times an index with `share` * sqrt(n) cells, probing as few of them as will do."""
        (n, d), start = self.x.shape, time.perf_counter()
        index = faiss.IndexIVFFlat(faiss.IndexFlatL2(d), d, round(share * n**0.5))
        index.cp.max_points_per_centroid, index.cp.min_points_per_centroid = 32, 1
        index.cp.niter = 5  # The default takes several times as long, and gains little.
        index.train(self.x)
        index.add(self.x)
        build_seconds = time.perf_counter() - start
        order = index.quantizer.search(self.x[self.sample], index.nlist)[1]
        neighbour_cells = index.quantizer.search(self.x[self.exact.ravel()], 1)[1].reshape(-1, K)
        places = np.take_along_axis(order.argsort(1), neighbour_cells, 1)
        index.nprobe = int(np.quantile(places, RECALL, method="higher")) + 1
        return self.time_search(index, build_seconds)

    def hnsw(self):
        """Yields attempts with an ever wider search."""
        start, index = time.perf_counter(), faiss.IndexHNSWFlat(self.x.shape[1], 16)
        index.add(self.x)
        build_seconds = time.perf_counter() - start
        for index.hnsw.efSearch in (11, 16, 24, 32, 48, 64, 128, 256, 512, 1024, 2048):
            yield self.time_search(index, build_seconds)

    def nn_descent(self, pynndescent):
        """Yields attempts with ever more neighbours, after a small one that makes numba compile."""
        threads = torch.get_num_threads()
        pynndescent.NNDescent(self.x[:3000], n_neighbors=K + 1, n_jobs=threads)
        for count in (11, 15, 30, 60, 120):
            start = time.perf_counter()
            found = pynndescent.NNDescent(self.x, n_neighbors=count, n_jobs=threads).neighbor_graph
            yield time.perf_counter() - start, self.recall_of(found[0][self.sample])

    def measure(self, time_limit):
        """Returns the `seconds` and `values` of the peers.

        A peer that is still short of the recall after `time_limit` seconds stops. Its time is then
        a value, so that no ratio is taken from it.
        """
        pynndescent = optional("pynndescent")
        tries = {
            "faiss IVF": faiss and [min(self.ivf(share) for share in (1, 3))],
            "faiss HNSW": faiss and self.hnsw(),
            "PyNNDescent": pynndescent and self.nn_descent(pynndescent),
        }
        seconds, values = {}, {}
        for name, attempts in tries.items():
            spent, reached = None, 1
            for spent, reached in attempts or ():
                if reached >= RECALL or spent > time_limit:
                    break
            if reached >= RECALL:
                seconds[name] = spent
            else:
                values[f"{name} stopped after, s"] = round(spent)
                values[f"{name} recall by then"] = round(reached, 2)
        return seconds, values


def pytest_generate_tests(metafunc):
    if "path" in metafunc.fixturenames:
        metafunc.parametrize("path", metafunc.config.getoption("--rows"), ids=str)


def test_graph_cpu(benchmark, record, path):
    """Times the graph, building included. The peers get their rows as float32 for free."""
    rows = np.load(path, mmap_mode="r")
    sample = np.random.default_rng(1).choice(len(rows), 1000, replace=False)
    exact = without_self(uf.neighbours(rows[sample], K + 1, rows)[0], sample)
    rounds = 5 if len(rows) < 50_000 else 1
    found = benchmark.pedantic(lambda: uf.neighbours(rows, K, exact=False)[0], rounds=rounds)
    ours, reached = benchmark.stats["median"], recall(found[sample], exact)
    assert reached >= RECALL
    graphs = PeerGraphs(np.array(rows, np.float32), sample, exact)
    seconds, values = graphs.measure(time_limit=max(10, 2 * ours))
    record(
        "The approximate neighbour graph",
        f"{len(rows):,} x {rows.shape[1]}",
        seconds={OURS: ours, **seconds},
        values={"Our recall": round(reached, 3), **values},
    )
