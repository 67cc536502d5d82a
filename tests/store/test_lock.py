"""One writer at a time holds a folder."""

import errno
import fcntl
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import blob_learner

from ucl_fast.store.lock import lock_folder

FORKS = """
import os, signal
from pathlib import Path
from ucl_fast.store.lock import lock_folder

def is_free():
    try:
        with lock_folder(Path("model")):
            return True
    except BlockingIOError:
        return False

Path("model").mkdir()
read, write = os.pipe()
with lock_folder(Path("model")):
    if (child := os.fork()) == 0:
        os.write(write, b"%d" % is_free())
        signal.pause()
    print(os.read(read, 1) == b"1")
print(is_free())  # The child is still alive.
os.kill(child, signal.SIGKILL)
if os.fork() == 0:
    with lock_folder(Path("model")):
        os.kill(os.getpid(), signal.SIGKILL)
os.wait(), os.wait()
print(is_free())
"""


def test_a_second_writer_is_told_who_holds_the_folder(tmp_path):
    with lock_folder(tmp_path), ThreadPoolExecutor() as pool:
        error = pool.submit(blob_learner().save, tmp_path).exception()
    assert f"in use by process {os.getpid()} on" in str(error)
    blob_learner().save(tmp_path)


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_where_there_is_no_flock_a_lock_file_serves(tmp_path, monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", flock)
    with lock_folder(tmp_path), ThreadPoolExecutor() as pool:
        error = pool.submit(blob_learner().save, tmp_path).exception()
    assert f"in use by process {os.getpid()}" in str(error) and ".lock.soft if" in str(error)
    blob_learner().save(tmp_path)
    assert not (tmp_path / ".lock.soft").exists()


def test_the_holder_may_lock_again_and_leaves_nothing_behind(tmp_path):
    with lock_folder(tmp_path / "new"), lock_folder(tmp_path / "new"), lock_folder(tmp_path):
        pass
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(".lock", "")]


def test_a_forked_child_does_not_hold_the_lock_and_a_kill_frees_it(python):
    assert python(FORKS).split() == ["False", "True", "True"]


def test_it_excludes_earlier_releases_which_call_flock_themselves(tmp_path):
    with (tmp_path / ".lock").open("w") as theirs:
        with lock_folder(tmp_path), pytest.raises(BlockingIOError):
            fcntl.flock(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB)
        print("process 7 on elsewhere", end="", file=theirs, flush=True)
        with (
            pytest.raises(BlockingIOError, match="by process 7 on elsewhere;"),
            lock_folder(tmp_path),
        ):
            pass
