"""Atomic writes, and reads that refuse anything but a regular file."""

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def read_file(path: Path) -> bytes:
    """Returns the content of a regular file, or of the one that a link leads to.

    Raises:
        FileNotFoundError: If the file is missing or is a broken link.
        ValueError: If it is a folder, or something like a pipe, whose reading might never end.
    """
    if path.is_file():
        return path.read_bytes()
    if not path.exists():
        raise FileNotFoundError(f"{path} is {'a broken link' if path.is_symlink() else 'missing'}")
    raise ValueError(f"{path} is not a regular file")


def write_atomically(
    path: Path, content: bytes, *, unlocked: bool = False, like: Path | None = None
) -> None:
    """Writes a file so that a reader, a kill or a power cut sees the old content or all the new.

    A symbolic link is replaced, and its target is left alone.

    Args:
        path: The file to write.
        content: Its new content.
        unlocked: Whether others may write the file at the same time. The last to finish wins.
        like: The file whose permissions it takes, if that exists. The default is the one replaced.
    """
    unique = f".{secrets.token_hex(4)}" if unlocked else ""
    partial = path.with_name(f".{path.name}{unique}.partial")
    try:
        partial.unlink(missing_ok=True)
        with _create_file(partial, like or path) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, f"could not write {path}: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    _sync_folder(path.parent)


@contextlib.contextmanager
def stage_files(folder: Path, last: str, like: str = "learner.json") -> Iterator[Path]:
    """Yields a temporary folder, whose files replace those in `folder` once all are written.

    A full disk therefore changes nothing. The caller holds the folder's lock.

    Args:
        folder: The folder that gets the files.
        last: The name of the file that is moved after all the others.
        like: A file that replaces none takes the permissions of `last`, or else of this one.
    """
    stage = folder / ".staged"
    shutil.rmtree(stage, ignore_errors=True)
    stage.mkdir(0o700)
    try:
        yield stage
        for file in sorted(stage.iterdir(), key=lambda file: file.name == last):
            candidates = (folder / file.name, folder / last, folder / like)
            if template := next(filter(_has_own_permissions, candidates), None):
                with contextlib.suppress(OSError):  # Some shares have no permissions.
                    shutil.copymode(template, file)
            file.replace(folder / file.name)
        _sync_folder(folder)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _has_own_permissions(path: Path) -> bool:
    """Returns whether this is a file and no link. A link's target may belong to someone else."""
    return path.is_file() and not path.is_symlink()


def _create_file(path: Path, like: Path) -> BinaryIO:
    """Opens a new file, whose permissions are at no moment wider than those of `like`."""
    if not _has_own_permissions(like):
        return path.open("xb")
    mode = like.stat().st_mode & 0o777
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    with contextlib.suppress(OSError):  # Some shares have no permissions.
        os.fchmod(descriptor, mode)  # This restores the bits that the umask removed.
    return os.fdopen(descriptor, "wb")


def _sync_folder(folder: Path) -> None:
    """Makes the renames in a folder survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some shares cannot sync a folder.
            raise
    finally:
        os.close(descriptor)
