"""What a save costs, and what a kill leaves."""

import pytest
import torch
from helpers import ROOT, blob_learner, blobs

import ucl_fast as uf
from ucl_fast.store.store import Store

# Forks writers that go on from what the folder holds, and kills each at a random moment.
KILLS = """
import os, random, signal, sys, time
sys.path.insert(0, {tests!r})
import numpy as np, torch, ucl_fast as uf
from helpers import blob_learner, blobs
torch.set_num_threads(1)

def step(learner):
    n = int(learner.names[0]) + 1
    with learner.one_change(str(n)):
        learner.rename(0, str(n))
        learner.learn(*blobs([1], 3, n))
        learner.remove(blobs([9], 2, n)[0], junk=True)
    return n

learner = blob_learner(undo_depth=3)
learner.rename(0, "0")
learner.save("model")
step(learner), learner.records()
random.seed(0)
landed = 0
for _ in range({kills}):
    read, write = os.pipe()
    if (child := os.fork()) == 0:
        learner = uf.Learner.load("model")
        while True:
            os.write(write, b"%8d" % step(learner))
            learner.save("model")
    os.close(write)
    said = os.read(read, 8)
    time.sleep(random.random() * 0.03)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    begun = int((said + os.read(read, 1 << 16))[-8:])
    os.close(read)
    learner = uf.Learner.load("model")
    n, records = int(learner.names[0]), learner.records()
    assert n in (begun - 1, begun) and len(records) == 400 + 5 * n
    landed += n < begun
    for back in range(min(n, 3)):
        assert learner.undo().what == str(n - back) and learner.predict(blobs([2], 1)[0]) == 2
print(landed)
"""


@pytest.mark.parametrize("kills", [15, pytest.param(500, marks=pytest.mark.slow)])
def test_a_kill_leaves_the_old_state_or_the_new(python, kills):
    in_a_save = int(python(KILLS.format(tests=str(ROOT / "tests"), kills=kills)))
    print(f"{in_a_save} of {kills} kills fell in a save")
    assert in_a_save > 0


def test_a_save_writes_what_changed(tmp_path):
    def written(change):
        before = {*tmp_path.rglob("*.safetensors")}
        change()
        learner.save(tmp_path)
        return sum(path.stat().st_size for path in {*tmp_path.rglob("*.safetensors")} - before)

    learner = uf.Learner(backbone=None, memory=100)
    whole = written(lambda: learner.learn(*blobs(range(5), 2000)))
    assert written(lambda: learner.rename(0, "a")) == 0
    assert written(lambda: learner.observe(blobs([0], 20, 1)[0])) < whole / 100
    assert written(lambda: learner.learn(*blobs([1], 20, 1))) < whole / 50


def test_a_reader_outlives_the_files_that_a_later_save_deletes(tmp_path):
    blob_learner().save(tmp_path / "model")
    reader = uf.Learner.load(tmp_path / "model")
    blob_learner(seed=1, holdout=0.2).save(tmp_path / "model", overwrite=True)
    reader.drop(0)
    reader.save(tmp_path / "copy")
    assert len(uf.Learner.load(tmp_path / "copy").records()) == 320


def test_a_reader_starts_again_if_a_writer_comes_in_between(tmp_path, monkeypatch):
    reader, writer = Store(tmp_path, "discovery"), Store(tmp_path, "discovery")
    writer.write({"n": 1}, {"x": torch.ones(1)})
    stale = [writer.read_values()]
    writer.write({"n": 2}, {"x": torch.ones(2)})
    monkeypatch.setattr(
        reader, "read_values", lambda: stale.pop() if stale else writer.read_values()
    )
    contents = reader.read()
    assert contents.values["n"] == len(contents.tensors["x"]) == 2
