"""Time and memory against the number of rows, and the cost of the import."""

import ctypes
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from table import duration
from timing import times

import ucl_fast as uf

OPERATIONS = {
    "Four scores of 128 classes": lambda x: uf.score_logits(
        x, ["max_softmax", "energy", "max_logit", "entropy"]
    ),
    "Task confidence of 128 classes": lambda x: uf.task_confidence(x, None, [16] * 8),
    "Assignment, d = 128, k = 256": lambda x: uf.assign(x, x[:256]),
    "K-means, d = 128, k = 256, 3 iterations": lambda x: uf.kmeans(
        x, 256, init=x[:256], max_iter=3
    ),
    "Herding, d = 128, classes of 500, 20 picks": lambda x: uf.herd_by_class(
        x, np.arange(len(x)) // 500, 20
    ),
}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def status(key):
    return 1024 * int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_growth(call):
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    call()
    return status("VmHWM") - before


@on_linux
@pytest.mark.parametrize("name", OPERATIONS)
def test_ten_times_the_rows(benchmark, note, name):
    many = np.random.default_rng(0).standard_normal((1_000_000, 128), dtype=np.float32)
    calls = [lambda x=x: OPERATIONS[name](x) for x in (many[:100_000], many)]
    benchmark.pedantic(calls[0])
    small, large = (statistics.median(times(call)) for call in calls)
    little, much = (peak_growth(call) / 1e6 for call in calls)
    assert much < many.nbytes / 1e6 / 4  # far from a copy, or any n x k array
    note(
        f"{name}, from 100,000 to 1,000,000 rows: {duration(small)} to {duration(large)} "
        f"({large / small:.1f}x); {little:.1f} to {much:.1f} MB beside the input, outputs included."
    )


@on_linux
@pytest.mark.large
def test_a_mapped_array_larger_than_memory(benchmark, note, tmp_path):
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    shape = int(1.1 * memory) // 4096, 1024
    x = np.lib.format.open_memmap(tmp_path / "sparse.npy", "w+", np.float32, shape)
    x[-5:] = 1  # the rest is a hole in the file, which reads as zeros
    x = np.load(tmp_path / "sparse.npy", mmap_mode="r")

    def both():
        return uf.energy(x), uf.kmeans(x, 2, init=x[[0, -1]] + 0.1, max_iter=1)

    energy, result = benchmark.pedantic(both)
    assert energy[-1] == pytest.approx(energy[0] - 1) and result.labels.sum() == 5
    note(
        f"A mapped array of {x.nbytes / 1e9:.1f} GB, with {memory / 1e9:.1f} GB of memory: scored "
        f"and clustered in {duration(benchmark.stats['median'])}."
    )


def test_start_up(benchmark, note):
    code = "import time, torch; t = time.time(); import ucl_fast; print(time.time() - t)"
    seconds = []

    def run():
        seconds.append(float(subprocess.check_output([sys.executable, "-c", code])))

    benchmark.pedantic(run, rounds=5)
    note(f"`import ucl_fast` adds {duration(statistics.median(seconds))} to `import torch`.")


@on_linux
@pytest.mark.large
@pytest.mark.parametrize("classes", [50, 500])
def test_a_learner_of_ten_times_the_size(benchmark, note, tmp_path, classes):
    """Made-up embeddings of 384 values: 100 rows a class, and a batch with a fifth as many new."""
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((classes * 6 // 5, 384), dtype=np.float32)
    known = np.arange(classes).repeat(100)
    mixed = np.concatenate([known[::10], np.arange(classes, len(centres)).repeat(100)])
    x, batch = (centres[y] + rng.standard_normal((len(y), 384), np.float32) for y in (known, mixed))
    learner, figures = uf.Learner(backbone=None, device="cpu"), []
    stages = {
        "learn": lambda: learner.learn(x, known),
        "observe": lambda: learner.observe(batch),
        "save and load": lambda: (learner.save(tmp_path), uf.Learner.load(tmp_path)),
    }
    for name, call in stages.items():
        start = time.perf_counter()
        grown = peak_growth(call)
        figures.append(f"{name} {duration(time.perf_counter() - start)}, {grown / 1e6:.0f} MB")
    benchmark.pedantic(learner.predict, [batch])
    note(
        f"{len(x):,} rows of {classes} classes, then {len(batch):,} with {classes // 5} new, and "
        f"{len(learner.classes) - classes} were found: {'; '.join(figures)}."
    )
