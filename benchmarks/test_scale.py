"""Measures the learner with many rows, classes, tasks and features."""

import re
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest
import torch
from figure_file import OURS
from peers import optional
from sklearn.metrics import adjusted_rand_score
from timing import take_turns, time_once

import ucl_fast as uf

pytestmark = pytest.mark.large
LABELLED_ROWS = 30  # In discovery, each known class starts with this many rows.


def synthetic(n, d, classes, first=0):
    """Returns Gaussian clusters and their labels, which start at `first`."""
    rng, labels = np.random.default_rng(first), np.arange(n) % classes
    means = rng.standard_normal((classes, d), np.float32)
    return means[labels] + rng.standard_normal((n, d), np.float32), labels + first


def fit_learner(x, y, **settings):
    learner = uf.Learner(backbone=None, device="cpu", **settings)
    learner.learn(x, y)
    return learner


@pytest.mark.parametrize(
    ("n", "d", "classes", "rounds"), [(100_000, 128, 3000, 1), (60, 8192, 3, 3)]
)
def test_the_saved_folder(benchmark, record, tmp_path, n, d, classes, rounds):
    x, y = synthetic(n, d, classes)
    benchmark.pedantic(fit_learner, (x, y), rounds=rounds).save(tmp_path)
    size = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    record(
        "Learning and saving",
        f"{n:,} x {d:,} in {classes:,} classes",
        seconds={"Time to learn": benchmark.stats["median"]},
        values={"Saved, MB": round(size / 1e6, 1), "Input, MB": round(x.nbytes / 1e6, 1)},
    )


@pytest.mark.parametrize("detector", [None, "mean_and_neighbour", "rmd"])
def test_decide_on_one_row(benchmark, record, detector):
    x, y = synthetic(10_000, 384, 100)
    learner = fit_learner(x, y, detector=detector)
    calls = {
        name: lambda name=name: getattr(learner, name)(x[:1]) for name in ("decide", "predict")
    }
    seconds = benchmark.pedantic(take_turns, [calls])[1]
    ratio = round(seconds["decide"] / seconds["predict"], 1)
    name = f"`{detector}`" if detector else "The default detector"
    record("Deciding on one row", name, seconds=seconds, values={"decide / predict": ratio})


@pytest.mark.parametrize("d", [64, 384])
def test_one_more_row_for_a_large_class(benchmark, record, d):
    def seconds(n):
        x = synthetic(n + 205, d, 1)[0]
        learner = fit_learner(np.r_[x[:n], x[n : n + 200] + 3], np.r_[[0] * n, [1, 2] * 100])
        return np.median([time_once(learner.learn, row[None], 0)[1] for row in x[-5:]])

    large, larger = benchmark.pedantic(lambda: (seconds(50_000), seconds(100_000)))
    record(
        "One more row for a large class",
        f"{d} features",
        seconds={"A class of 50,000 rows": large, "A class of 100,000 rows": larger},
    )


@pytest.mark.parametrize("d", [64, 384])
def test_two_rows_after_many_small_calls(benchmark, record, tmp_path, d):
    x, y = synthetic(1600, d, 5)
    early, late = fit_learner(x[:500], y[:500]), fit_learner(x[:500], y[:500])
    for start in range(500, 1500, 2):
        late.learn(x[start : start + 2], y[start : start + 2])
    late.save(tmp_path)

    def median_seconds():
        pairs = [(x[start : start + 2], y[start : start + 2]) for start in range(1500, 1600, 2)]
        return np.median(
            [[time_once(each.learn, *pair)[1] for each in (early, late)] for pair in pairs], 0
        )

    first, last = benchmark.pedantic(median_seconds)
    record(
        "Many small calls",
        f"{d} features",
        seconds={"At first": first, "After 500 calls": last},
        values={"Ratio": round(last / first, 1), "Files saved": len([*tmp_path.glob("parts/*")])},
    )


@pytest.mark.parametrize("d", [384, 2048])
def test_load_after_many_tasks(benchmark, record, tmp_path, d):
    """Both learners have the same classes and rows."""
    tasks = [synthetic(150, d, 5, 5 * task) for task in range(40)]
    fit_learner(*map(np.concatenate, zip(*tasks, strict=True))).save(tmp_path / "one")
    learner = fit_learner(*tasks[0])
    for task in tasks[1:]:
        learner.learn(*task)
    learner.save(tmp_path / "forty")
    calls = {name: lambda name=name: uf.Learner.load(tmp_path / name) for name in ("one", "forty")}
    seconds = benchmark.pedantic(take_turns, [calls])[1]
    record(
        "Loading after many tasks",
        f"{d:,} features",
        seconds={"After one task": seconds["one"], "After 40 tasks": seconds["forty"]},
        values={"Time after 40 tasks / after one": round(seconds["forty"] / seconds["one"], 2)},
    )


def pytest_generate_tests(metafunc):
    if "path" in metafunc.fixturenames:
        paths = [p for p in metafunc.config.getoption("--rows") if p.with_name("y.npy").exists()]
        metafunc.parametrize("path", paths, ids=str)


def discover_and_measure(folder, threads):
    """Returns the labels, the number of proposals, the seconds, and the peak memory in GB.

    It runs in a process of its own, whose peak includes torch and the mapped file.
    """
    torch.set_num_threads(threads)
    learner = uf.Learner.load(folder, device="cpu")
    found, seconds = time_once(learner.discover, folder / "batch.npy")
    status = Path("/proc/self/status").read_text()
    peak = int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024 / 1e9
    return found.labels, len(found.new_classes), seconds, peak


def test_discover(benchmark, record, path, tmp_path):
    """A quarter of the classes are known. The batch is a mapped file of all other rows."""
    x, y = np.load(path, mmap_mode="r"), np.load(path.with_name("y.npy"))
    order, place_in_class = np.argsort(y, kind="stable"), np.empty_like(y)
    place_in_class[order] = np.arange(len(y)) - np.searchsorted(y[order], y[order])
    n_known = (y.max() + 1) // 4
    is_labelled = (y < n_known) & (place_in_class < LABELLED_ROWS)
    learner, truth = fit_learner(x[is_labelled], y[is_labelled]), y[~is_labelled]
    np.save(tmp_path / "batch.npy", x[~is_labelled])
    learner.save(tmp_path)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        work = pool.submit(discover_and_measure, tmp_path, torch.get_num_threads())
        ours, n_proposed, seconds, peak = benchmark.pedantic(work.result)
    times = {OURS: seconds}
    values = {
        "Proposed": n_proposed,
        "ARI": round(adjusted_rand_score(truth, ours), 3),  # Outliers are one cluster.
        "Peak memory, GB": round(peak, 1),
    }
    if len(y) <= 200_000 and (evoc := optional("evoc")):
        rows = np.array(x[~is_labelled], np.float32)
        evoc.EVoC().fit_predict(rows[:5000])  # This makes numba compile.
        labels, times["EVoC"] = time_once(evoc.EVoC().fit_predict, rows)
        values["EVoC's ARI"] = round(adjusted_rand_score(truth, labels), 3)
    name = f"{len(truth):,} x {x.shape[1]}, {3 * n_known:,} new classes"
    record("Discovery in a large batch", name, seconds=times, values=values)
