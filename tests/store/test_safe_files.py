"""Atomic writes keep permissions, and work on shares that cannot do everything."""

import errno
import os
import stat

import pytest
from helpers import blob_learner, blobs

import ucl_fast as uf


def test_a_share_that_cannot_sync_a_folder_can_be_saved_to(tmp_path, monkeypatch):
    def failing(code):
        def sync(descriptor):
            if stat.S_ISDIR(os.fstat(descriptor).st_mode):
                raise OSError(code, os.strerror(code))

        monkeypatch.setattr(os, "fsync", sync)

    learner = blob_learner()
    failing(errno.EINVAL)
    learner.save(tmp_path / "model")
    assert uf.Learner.load(tmp_path / "model").classes == learner.classes
    failing(errno.EIO)
    with pytest.raises(OSError, match="Input/output error"):
        learner.save(tmp_path / "other")


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_save_keeps_the_permissions_also_for_new_rows(tmp_path, mode):
    def files():
        return {tmp_path / "learner.json", *tmp_path.glob("parts/*")}

    learner = blob_learner()
    learner.save(tmp_path)
    for path in (before := files()):
        path.chmod(mode)
    learner.learn(*blobs([7], 20))
    learner.save(tmp_path)
    assert files() - before and {stat.S_IMODE(path.stat().st_mode) for path in files()} == {mode}
