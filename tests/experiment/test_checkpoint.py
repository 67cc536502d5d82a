"""Runs that are killed, stopped or shared among processes."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, same_state, small_learner, snapshot

import ucl_fast as uf
from ucl_fast.cli import main
from ucl_fast.experiment import checkpoint

# Each child is forked from one process that has done the imports, and is killed at its n-th
# chance: a step of training, or a call that changes a file.
KILLED = """
import itertools, os, signal, sys
sys.path.insert(0, {tests!r})
import numpy as np, torch
import ucl_fast as uf
from helpers import small_learner
from ucl_fast.experiment import checkpoint
torch.set_num_threads(1)
checkpoint.INTERVAL = 0
checkpoint.write_report = lambda *_: None

def run(out, progress=None):
    learner = small_learner(method={method!r}, epochs=3, device="cpu")
    uf.run(learner, "shapes.npz", step_size=2, detectors=["odin"], out=out, progress=progress)

run("alone")
rng = np.random.default_rng(0)
for kills in itertools.count():
    # Later children live longer, since the last save has over twice as many chances.
    chances, last = itertools.count(), rng.integers({most} + 4 * max(0, kills - 30))
    if os.fork() == 0:
        def chance(*_):
            if next(chances) == last:
                os.kill(os.getpid(), signal.SIGKILL)
        for name in ("fsync", "replace", "unlink"):
            setattr(os, name, lambda *a, call=getattr(os, name), **k: (chance(), call(*a, **k)))
        run("killed", chance)
        os._exit(0)
    status = os.wait()[1]
    if status != signal.SIGKILL:
        break
print(status, kills)
"""


def figures(folder):
    """All of a run but its timings. The checksums cover every weight, exemplar and score."""
    results, saved = (
        json.loads((folder / f"{n}.json").read_text()) for n in ("results", "learner")
    )
    steps = [{**step, "seconds": None} for step in results["steps"]]
    return steps, results["average"], saved["checksum"]


@pytest.mark.parametrize(
    "method", ["lucir", *(pytest.param(m, marks=pytest.mark.slow) for m in ("distill", "refine"))]
)
def test_a_run_killed_again_and_again_ends_as_one_left_alone(shapes, tmp_path, python, method):
    np.savez(tmp_path / "shapes.npz", **shapes)
    code = KILLED.format(tests=str(ROOT / "tests"), method=method, most=24)
    status, kills = map(int, python(code).split())
    print(kills, "kills")
    assert status == 0 and kills >= 15
    assert figures(tmp_path / "killed") == figures(tmp_path / "alone")
    assert {p.name for p in tmp_path.glob("killed/*")} == {p.name for p in tmp_path.glob("alone/*")}


@pytest.mark.parametrize("method", ["distill", "refine"])
def test_a_resumed_run_repeats_no_saved_epoch(shapes, tmp_path, monkeypatch, method):
    monkeypatch.setattr(checkpoint, "INTERVAL", 0)
    monkeypatch.setattr(checkpoint, "write_report", lambda *_: None)
    seen = []

    def progress(task, done, total):
        seen.append((task, done))
        if len(seen) == 15 + 19:  # 5 steps an epoch in the first task, and 9 in the second
            raise KeyboardInterrupt

    def run(**options):
        learner = small_learner(method=method, epochs=3)
        uf.run(learner, shapes, step_size=3, detectors=["energy"], **options)
        return snapshot(learner)

    with pytest.raises(KeyboardInterrupt):
        run(out=tmp_path, progress=progress)
    with pytest.raises(FileExistsError, match=r"another epochs \(3 there, 4 here\)"):
        uf.run(small_learner(method=method, epochs=4), shapes, step_size=3, out=tmp_path)
    resumed, finished = run(out=tmp_path, progress=progress), run(out=tmp_path, progress=progress)
    assert seen[34:] == [(2, done) for done in range(19, 28)]
    assert same_state(resumed, run()) and same_state(resumed, finished)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_cleanly_and_says_how_to_go_on(tmp_path, monkeypatch, capsys, number):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(checkpoint.Checkpoint, "recall", lambda _: os.kill(os.getpid(), number))
    for _ in range(2):
        assert main(["run"]) == 128 + number
        assert "stopped: the same command goes on" in capsys.readouterr().err
    assert [path.name for path in tmp_path.glob("runs/*")] == ["digits-distill"]


def test_a_run_does_not_replace_a_saved_learner(shapes, tmp_path):
    learner = small_learner(epochs=1)
    learner.learn(shapes["x_test"], shapes["y_test"])
    learner.save(tmp_path)
    with pytest.raises(FileExistsError, match="holds a saved learner"):
        uf.run(small_learner(), shapes, step_size=3, out=tmp_path)


def torchrun(folder, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    loopback = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = str(ROOT / "tests")
    done = subprocess.run(
        [*command, *loopback, "--local-addr", "127.0.0.1", *arguments],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_two_ranks(shapes, tmp_path):
    np.savez(tmp_path / "shapes.npz", **shapes)
    printed = torchrun(tmp_path, Path(__file__).with_name("two_ranks.py"))
    assert printed.count("all checks passed") == 2
    assert figures(tmp_path / "resumed") == figures(tmp_path / "alone")


def test_the_command_under_torchrun(shapes, tmp_path):
    np.savez(tmp_path / "shapes.npz", **shapes)
    options = "--data shapes.npz --step-size 3 --epochs 1 --method refine"
    assert torchrun(tmp_path, "-m", "ucl_fast", "run", *options.split()).count("Results:") == 1
    (path,) = tmp_path.glob("runs/*/results.json")
    results = json.loads(path.read_text())
    assert results["config"]["ranks"] == 2 and len(results["steps"]) == 2
