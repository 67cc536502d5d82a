"""Measures how time and memory grow with the number of rows, and what the import costs."""

import ctypes
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from timing import sample_times, time_once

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


def status_bytes(key):
    """Returns one of the memory sizes in /proc/self/status."""
    return 1024 * int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_growth(call):
    """Returns how many bytes the call adds to the resident memory at its peak."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = status_bytes("VmRSS")
    call()
    return status_bytes("VmHWM") - before


@on_linux
@pytest.mark.parametrize("name", OPERATIONS)
def test_ten_times_the_rows(benchmark, record, name):
    many = np.random.default_rng(0).standard_normal((1_000_000, 128), dtype=np.float32)
    calls = [lambda x=x: OPERATIONS[name](x) for x in (many[:100_000], many)]
    benchmark.pedantic(calls[0])
    small, large = (statistics.median(sample_times(call)) for call in calls)
    small_mb, large_mb = (peak_growth(call) / 1e6 for call in calls)
    assert large_mb < many.nbytes / 1e6 / 4  # This rules out a copy, or an n x k array.
    record(
        "Time and memory at ten times the rows",
        name,
        seconds={"100,000 rows": small, "1,000,000 rows": large},
        values={
            "Ratio of the times": round(large / small, 1),
            "MB at 100,000": round(small_mb, 1),
            "MB at 1,000,000": round(large_mb, 1),
        },
    )


@on_linux
@pytest.mark.large
def test_a_mapped_array_larger_than_memory(benchmark, record, tmp_path):
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    shape = int(1.1 * memory) // 4096, 1024
    x = np.lib.format.open_memmap(tmp_path / "sparse.npy", "w+", np.float32, shape)
    x[-5:] = 1  # The rest is a hole in the file, which reads as zeros.
    x = np.load(tmp_path / "sparse.npy", mmap_mode="r")

    def score_and_cluster():
        return uf.energy(x), uf.kmeans(x, 2, init=x[[0, -1]] + 0.1, max_iter=1)

    energy, result = benchmark.pedantic(score_and_cluster)
    assert energy[-1] == pytest.approx(energy[0] - 1) and result.labels.sum() == 5
    record(
        "An array larger than memory",
        "Energy and K-means",
        seconds={"Time": benchmark.stats["median"]},
        values={"Array, GB": round(x.nbytes / 1e9, 1), "Memory, GB": round(memory / 1e9, 1)},
    )


def test_start_up(benchmark, record):
    code = "import time, torch; t = time.time(); import ucl_fast; print(time.time() - t)"
    seconds = []

    def run():
        seconds.append(float(subprocess.check_output([sys.executable, "-c", code])))

    benchmark.pedantic(run, rounds=5)
    record("Start-up", "`import ucl_fast`", seconds={"Time": statistics.median(seconds)})


@pytest.mark.parametrize("command", ["history", "classes", "undo"])
def test_a_command_that_reads_no_image(benchmark, record, tmp_path, monkeypatch, command):
    name, timm = "vit_small_patch14_dinov2.lvd142m", pytest.importorskip("timm")
    weights = timm.create_model(name).state_dict()
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", lambda *_, **__: weights)
    learner = uf.Learner(backbone=f"timm:{name}", image_size=28, device="cpu")
    learner.learn(
        np.random.default_rng(0).integers(256, size=(80, 28, 28, 3), dtype="u1"), [0, 1] * 40
    )
    for number in range(8):
        learner.rename(0, f"name {number}")
    learner.save(tmp_path)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # An installed wheel has bytecode.
    ours, torch_alone = ["-m", "ucl_fast", command, tmp_path], ["-c", "import torch"]

    def median_seconds():
        turns = [
            [
                time_once(subprocess.check_output, [sys.executable, *words])[1]
                for words in (ours, torch_alone)
            ]
            for _ in range(5)
        ]
        return np.median(turns, 0)

    seconds, least = benchmark.pedantic(median_seconds)
    record(
        "Commands that read no image",
        f"`ucl-fast {command}`",
        seconds={"Time": seconds, "`import torch`": least},
        values={"Ratio": round(seconds / least, 2)},
    )


@on_linux
@pytest.mark.large
@pytest.mark.parametrize("classes", [50, 500])
def test_a_learner_of_ten_times_the_size(benchmark, record, tmp_path, classes):
    """Learns 100 synthetic rows a class, and observes a batch with a fifth as many new classes."""
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((classes * 6 // 5, 384), dtype=np.float32)
    known = np.arange(classes).repeat(100)
    mixed = np.concatenate([known[::10], np.arange(classes, len(centres)).repeat(100)])
    x, batch = (centres[y] + rng.standard_normal((len(y), 384), np.float32) for y in (known, mixed))
    learner = uf.Learner(backbone=None, device="cpu")
    stages = {
        "learn": lambda: learner.learn(x, known),
        "observe": lambda: learner.observe(batch),
        "save and load": lambda: (learner.save(tmp_path), uf.Learner.load(tmp_path)),
    }
    seconds, values = {}, {}
    for name, call in stages.items():
        grown, seconds[name] = time_once(peak_growth, call)
        values[f"{name}, MB"] = round(grown / 1e6)
    benchmark.pedantic(learner.predict, [batch])
    record(
        "A learner of ten times the size",
        f"{len(x):,} rows in {classes} classes, then a batch of {len(batch):,}",
        seconds=seconds,
        values={**values, "New classes": classes // 5, "Proposed": len(learner.classes) - classes},
    )
