"""The lock that lets one process at a time write to a folder. Readers need no lock."""

import contextlib
import errno
import os
import socket
import threading
from collections.abc import Iterator
from pathlib import Path

import filelock

# Every release locks these same files, so different releases exclude one another.
_LOCK_FILE = ".lock"
_SOFT_LOCK_FILE = ".lock.soft"

# NFS, Lustre and other shares fail with these when they are mounted without flock. The last is
# Linux's ENOTSUPP, which `errno` has no name for.
_FLOCK_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL, 524)

_holders: set[tuple[int, int, Path]] = set()
"""The process, thread and folder of each lock that is held."""


@contextlib.contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Creates the folder and keeps other writers out. The thread that holds it may lock it again.

    The system frees the lock of a process that dies. A folder that was created here and is still
    empty at the end is removed, so that a first call that fails leaves nothing behind.

    Raises:
        BlockingIOError: If another process or thread holds the folder. The message names it.
    """
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    holder = os.getpid(), threading.get_ident(), folder.resolve()
    if holder in _holders:
        yield
        return
    lock_file = folder / _LOCK_FILE
    if lock_file.is_symlink():  # A cache may make every file a link, and filelock refuses links.
        lock_file.unlink()
    try:
        with contextlib.ExitStack() as stack:
            _acquire(folder, stack)
            try:
                _holders.add(holder)
                _write_holder(lock_file, f"process {os.getpid()} on {socket.gethostname()}")
                yield
            finally:
                _holders.discard(holder)
                _write_holder(lock_file, "")
                if is_new and {p.name for p in folder.iterdir()} <= {_LOCK_FILE, _SOFT_LOCK_FILE}:
                    lock_file.unlink(missing_ok=True)
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()


def _acquire(folder: Path, stack: contextlib.ExitStack) -> None:
    """Takes the folder's lock without waiting, and holds it until `stack` closes.

    filelock's automatic switch to a soft lock is turned off. It reacts only to ENOSYS, and would
    use `.lock` as its marker, which earlier releases do not respect.
    """
    try:
        lock = filelock.FileLock(folder / _LOCK_FILE, timeout=0, fallback_to_soft=False)
        stack.enter_context(lock)
        return
    except filelock.Timeout:
        raise _in_use_error(folder) from None
    except OSError as error:
        if error.errno not in _FLOCK_UNSUPPORTED:
            raise
    try:
        stack.enter_context(filelock.SoftFileLock(folder / _SOFT_LOCK_FILE, timeout=0))
    except filelock.Timeout:
        remedy = f", or delete {folder / _SOFT_LOCK_FILE} if it has died"
        raise _in_use_error(folder, remedy) from None


def _write_holder(lock_file: Path, description: str) -> None:
    """Writes who holds the lock into its file. Only error messages use it, so this may fail."""
    with contextlib.suppress(OSError):
        descriptor = os.open(lock_file, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW)
        with os.fdopen(descriptor, "w", encoding="utf-8", errors="replace") as file:
            file.write(description)


def _in_use_error(folder: Path, remedy: str = "") -> BlockingIOError:
    holder = ""
    with contextlib.suppress(OSError):
        holder = (folder / _LOCK_FILE).read_text(encoding="utf-8", errors="replace")[:200]
    return BlockingIOError(
        f"{folder} is in use by {holder or 'another process'}; wait for it to end{remedy}"
    )
