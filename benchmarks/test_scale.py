"""The learner with many rows, classes, tasks and features."""

import dataclasses
import re
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest
import timing
import torch
from peers import optional
from sklearn.metrics import adjusted_rand_score

import ucl_fast as uf

pytestmark = pytest.mark.large
LABELLED = 30  # rows of each known class


def made_up(n, d, classes, first=0):
    rng, labels = np.random.default_rng(first), np.arange(n) % classes
    means = rng.standard_normal((classes, d), np.float32)
    return means[labels] + rng.standard_normal((n, d), np.float32), labels + first


def learned(x, y, **settings):
    learner = uf.Learner(backbone=None, device="cpu", **settings)
    learner.learn(x, y)
    return learner


def timed(call, *arguments):
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def megabytes(learner, folder):
    learner.save(folder)
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def test_the_saved_folder(benchmark, note, tmp_path):
    x, y = made_up(100_000, 128, 3000)
    size = megabytes(benchmark.pedantic(learned, (x, y)), tmp_path)
    note(
        f"100,000 x 128, 3,000 classes: {size:.0f} MB saved, for {x.nbytes / 1e6:.0f} MB of input."
    )


def test_wide_features(benchmark, note, tmp_path):
    size = megabytes(benchmark.pedantic(learned, made_up(60, 8192, 3), rounds=3), tmp_path)
    note(f"60 x 8,192: learned in {benchmark.stats['median']:.3f} s, and {size:.1f} MB saved.")


@pytest.mark.parametrize("detector", [None, "mean_and_neighbour", "rmd"])
def test_decide_on_one_row(benchmark, note, detector):
    x, y = made_up(10_000, 384, 100)
    learner = learned(x, y, detector=detector)
    calls = {
        name: lambda name=name: getattr(learner, name)(x[:1]) for name in ("decide", "predict")
    }
    seconds = benchmark.pedantic(timing.take_turns, [calls])[1]
    ratio = seconds["decide"] / seconds["predict"]
    note(f"decide on one row, {detector or 'by default'}: {ratio:.1f}x the time of predict.")


@pytest.mark.parametrize("d", [64, 384])
def test_one_more_row_for_a_large_class(benchmark, note, d):
    def seconds(n):
        x = made_up(n + 205, d, 1)[0]
        learner = learned(np.r_[x[:n], x[n : n + 200] + 3], np.r_[[0] * n, [1, 2] * 100])
        return np.median([timed(learner.learn, row[None], 0) for row in x[-5:]])

    large, larger = benchmark.pedantic(lambda: (seconds(50_000), seconds(100_000)))
    note(f"One more row for a class of 50,000 x {d}: {large:.2f} s; of 100,000: {larger:.2f} s.")


@pytest.mark.parametrize("d", [64, 384])
def test_two_rows_after_many_small_calls(benchmark, note, tmp_path, d):
    x, y = made_up(1600, d, 5)
    early, late = learned(x[:500], y[:500]), learned(x[:500], y[:500])
    for start in range(500, 1500, 2):
        late.learn(x[start : start + 2], y[start : start + 2])
    late.save(tmp_path)

    def both():
        pairs = [(x[start : start + 2], y[start : start + 2]) for start in range(1500, 1600, 2)]
        return np.median(
            [[timed(each.learn, *pair) for each in (early, late)] for pair in pairs], 0
        )

    first, last = benchmark.pedantic(both)
    note(
        f"A learn of 2 x {d}: {1e3 * first:.0f} ms at first, and {1e3 * last:.0f} ms after 500 of "
        f"them ({last / first:.1f}x), with {len([*tmp_path.glob('parts/*')])} files."
    )


@pytest.mark.parametrize("d", [384, 2048])
def test_load_after_many_tasks(benchmark, note, tmp_path, d):
    """Both learners have the same classes and rows."""
    tasks = [made_up(150, d, 5, 5 * task) for task in range(40)]
    learned(*map(np.concatenate, zip(*tasks, strict=True))).save(tmp_path / "one")
    learner = learned(*tasks[0])
    for task in tasks[1:]:
        learner.learn(*task)
    learner.save(tmp_path / "forty")
    calls = {name: lambda name=name: uf.Learner.load(tmp_path / name) for name in ("one", "forty")}
    seconds = benchmark.pedantic(timing.take_turns, [calls])[1]
    ratio = seconds["forty"] / seconds["one"]
    note(f"load after 40 tasks of {d} features: {ratio:.2f}x the time after one.")


def pytest_generate_tests(metafunc):
    if "path" in metafunc.fixturenames:
        paths = [p for p in metafunc.config.getoption("--rows") if p.with_name("y.npy").exists()]
        metafunc.parametrize("path", paths, ids=str)


def discover_alone(folder, threads):
    """In a process of its own, whose peak memory, in GB, includes torch and the mapped file."""
    torch.set_num_threads(threads)
    learner, start = uf.Learner.load(folder, device="cpu"), time.perf_counter()
    found = learner.discover(folder / "batch.npy")
    seconds, status = time.perf_counter() - start, Path("/proc/self/status").read_text()
    peak = int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024 / 1e9
    return dataclasses.replace(found, _rows=None, _search={}), seconds, peak


def test_discover(benchmark, record, note, path, tmp_path):
    """A quarter of the classes are known. The batch is a mapped file of all other rows."""
    x, y = np.load(path, mmap_mode="r"), np.load(path.with_name("y.npy"))
    order, place = np.argsort(y, kind="stable"), np.empty_like(y)
    place[order] = np.arange(len(y)) - np.searchsorted(y[order], y[order])
    n_known = (y.max() + 1) // 4
    first = (y < n_known) & (place < LABELLED)
    learner, truth = learned(x[first], y[first]), y[~first]
    np.save(tmp_path / "batch.npy", x[~first])
    learner.save(tmp_path)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        work = pool.submit(discover_alone, tmp_path, torch.get_num_threads())
        found, seconds, peak = benchmark.pedantic(work.result)
    case, peers = f"{len(truth):,} rows, {3 * n_known:,} new classes", {}
    ari = adjusted_rand_score(truth, found.labels)  # with the outliers as one cluster
    text = f"{case}: {len(found.new_classes):,} proposed, ARI {ari:.3f}, at most {peak:.1f} GB."
    if len(y) <= 200_000 and (evoc := optional("evoc")):
        rows = np.array(x[~first], np.float32)
        evoc.EVoC().fit_predict(rows[:5000])  # numba compiles
        start = time.perf_counter()
        labels = evoc.EVoC().fit_predict(rows)
        peers["EVoC"] = time.perf_counter() - start
        text += f" EVoC's ARI is {adjusted_rand_score(truth, labels):.3f}."
    record("Discovery, cpu", case, seconds, peers)
    note(text)
