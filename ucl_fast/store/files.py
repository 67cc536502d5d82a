"""Files that a kill, a full disk or a second process cannot spoil."""

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import re
import secrets
import shutil
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, TextIO

import filelock
import safetensors
import safetensors.torch
from torch import Tensor

_SOFT_LOCK = ".lock.soft"
_held: set[tuple[int, int, Path]] = set()  # process, thread and folder


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder and keeps other writers out. The system frees the lock of a dead process."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    key = os.getpid(), threading.get_ident(), folder.resolve()
    if key in _held:
        yield
        return
    if (lock := folder / ".lock").is_symlink():  # as in a folder that a cache made of links
        lock.unlink()
    descriptor = os.open(lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    try:
        with (
            os.fdopen(descriptor, "r+", encoding="utf-8", errors="replace") as file,
            _exclusive(file, folder),
        ):
            try:
                _held.add(key)
                file.truncate()
                os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
                yield
            finally:
                _held.discard(key)
                file.truncate(0)
                if is_new and {path.name for path in folder.iterdir()} <= {".lock", _SOFT_LOCK}:
                    lock.unlink()
    finally:
        if is_new:
            with contextlib.suppress(OSError):  # a failed first call leaves nothing behind
                folder.rmdir()


@contextlib.contextmanager
def _exclusive(file: TextIO, folder: Path) -> Iterator[None]:
    """By flock; or, on NFS or Lustre mounted without it, by a file that only one can create."""
    with contextlib.ExitStack() as stack:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a forked child may hold the file too
        except BlockingIOError:
            raise _in_use(file, folder, "") from None
        except OSError:
            try:
                stack.enter_context(filelock.SoftFileLock(folder / _SOFT_LOCK, timeout=0))
            except filelock.Timeout:
                remedy = f", or delete {folder / _SOFT_LOCK} if it has died"
                raise _in_use(file, folder, remedy) from None
        yield


def _in_use(file: TextIO, folder: Path, remedy: str) -> BlockingIOError:
    holder = file.read(200) or "another process"
    return BlockingIOError(f"{folder} is in use by {holder}; wait for it to end{remedy}")


def write_whole(
    path: Path, content: bytes, *, unlocked: bool = False, like: Path | None = None
) -> None:
    """A reader, a kill or a power cut sees the whole old file or the whole new one.

    Args:
        unlocked: Others may write it at the same time. The last to end wins.
        like: The file whose permissions it takes, if that exists. The default is the one replaced.
    """
    own = f".{secrets.token_hex(4)}" if unlocked else ""
    partial = path.with_name(f".{path.name}{own}.partial")
    try:
        partial.unlink(missing_ok=True)
        with _created(partial, like or path) as file:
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


def _sync_folder(folder: Path) -> None:
    directory = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(directory)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some shares cannot sync a folder
            raise
    finally:
        os.close(directory)


@contextlib.contextmanager
def staged(folder: Path, last: str, like: str = "learner.json") -> Iterator[Path]:
    """Yields a place to write files, which replace those in the folder once all are whole.

    So a full disk changes nothing. The caller holds the folder's lock.

    Args:
        last: The file that is moved after the others.
        like: A file that replaces none takes the permissions of `last`, or else of this one.
    """
    stage = folder / ".staged"
    shutil.rmtree(stage, ignore_errors=True)
    stage.mkdir(0o700)
    try:
        yield stage
        for file in sorted(stage.iterdir(), key=lambda file: file.name == last):
            likes = (folder / file.name, folder / last, folder / like)
            if model := next((p for p in likes if p.is_file() and not p.is_symlink()), None):
                with contextlib.suppress(OSError):  # some shares have no permissions
                    shutil.copymode(model, file)
            file.replace(folder / file.name)
        _sync_folder(folder)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _created(path: Path, like: Path) -> BinaryIO:
    """Opens a new file, which at no moment lets in more people than `like` does.

    A link's target is not ours, and says nothing about who may read what replaces the link.
    """
    if like.is_symlink() or not like.is_file():
        return path.open("xb")
    mode = like.stat().st_mode & 0o777
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    with contextlib.suppress(OSError):  # some shares have no permissions
        os.fchmod(descriptor, mode)  # which gives back what the umask took
    return os.fdopen(descriptor, "wb")


def check_regular(path: Path) -> None:
    """A link is followed, since the checksums judge what it leads to. A pipe would never end."""
    if path.is_file():
        return
    if not path.exists():
        raise FileNotFoundError(f"{path} is {'a broken link' if path.is_symlink() else 'missing'}")
    raise ValueError(f"{path} is not a regular file")


def read_file(path: Path) -> bytes:
    check_regular(path)
    return path.read_bytes()


def read_json(path: Path, newest: int) -> dict[str, Any]:
    """An object with a `format` of at most `newest`."""
    content = read_file(path)
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is cut short or damaged: {error}") from None
    if not isinstance(value, dict) or type(value.get("format")) is not int:
        raise ValueError(f"{path} was not written by ucl_fast")
    if not 1 <= value["format"] <= newest:
        raise ValueError(
            f"{path} has format {value['format']}; this version reads up to {newest}, so upgrade it"
        )
    return value


def pack(tensors: Mapping[str, Tensor]) -> bytes:
    dense = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    return safetensors.torch.save(dense)


def unpack(path: Path, expected: str | None) -> dict[str, Tensor]:
    """The file's tensors, if its SHA-256 is the `expected` one."""
    content = read_file(path)
    if expected not in (None, digest(content)):
        raise ValueError(f"{path} is cut short or damaged: its checksum is wrong")
    try:
        return safetensors.torch.load(content)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut short or damaged: {error}") from None


def section(tensors: Mapping[str, Tensor], name: str) -> dict[str, Tensor]:
    """The tensors called NAME.REST, by their REST."""
    return {key[len(name) + 1 :]: t for key, t in tensors.items() if key.startswith(f"{name}.")}


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def sealed(
    values: Mapping[str, Any], default: Callable[[Any], Any] | None = None
) -> dict[str, Any]:
    """With a checksum of the values, so that other line ends or spacing do not break it.

    Args:
        default: Makes JSON values of other objects, as for `json.dumps`.
    """
    given = {key: value for key, value in values.items() if key != "checksum"}
    plain = json.loads(json.dumps(given, default=default))
    return {**plain, "checksum": digest(json.dumps(plain, sort_keys=True).encode())}


def check_seal(values: Mapping[str, Any], path: Path) -> None:
    if values.get("checksum") != sealed(values)["checksum"]:
        raise ValueError(f"{path} was altered or is damaged: its checksum is wrong")


class Bundle:
    """NAME.json, and the one NAME-HASH.safetensors that it points to.

    New tensors get a new file, so replacing the JSON switches from the old state to the new.
    """

    FORMATS: ClassVar = {"learner": 2, "checkpoint": 4, "discovery": 3}

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name, self.path = folder, name, folder / f"{name}.json"

    def exists(self) -> bool:
        return self.path.exists()

    def prepare(
        self, values: Mapping[str, Any], tensors: Mapping[str, Tensor]
    ) -> tuple[dict[str, Any], bytes]:
        content = pack(tensors)
        return sealed(
            {"format": self.FORMATS[self.name], **values, "tensors": digest(content)}
        ), content

    def write(self, values: Mapping[str, Any], content: bytes) -> None:
        """Takes what `prepare` gave. The caller holds the folder's lock."""
        current = self._tensors_path(values["tensors"])
        write_whole(current, content, like=self.path)
        write_whole(self.path, (json.dumps(values, indent=2) + "\n").encode())
        self.remove_tensors(but=current)

    def read_values(self) -> dict[str, Any]:
        values = read_json(self.path, self.FORMATS[self.name])
        check_seal(values, self.path)
        if not re.fullmatch("[0-9a-f]{64}", str(values.get("tensors"))):
            raise ValueError(f"{self.path} is damaged: it names no tensors")
        return values

    def read(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        while True:
            values = self.read_values()
            try:
                return values, unpack(self._tensors_path(values["tensors"]), values["tensors"])
            except FileNotFoundError:
                if self.read_values() == values:  # or else a writer came in between
                    raise

    def remove_unused(self) -> None:
        self.remove_tensors(but=self._tensors_path(self.read_values()["tensors"]))

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        self.remove_tensors(but=None)

    def _tensors_path(self, checksum: str) -> Path:
        return self.folder / f"{self.name}-{checksum[:16]}.safetensors"

    def remove_tensors(self, but: Path | None) -> None:
        ours = rf"\.?{self.name}-[0-9a-f]{{16}}\.safetensors(\.partial)?"
        for path in self.folder.iterdir():
            if path != but and re.fullmatch(ours, path.name):
                path.unlink(missing_ok=True)


def differences(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str:
    """The keys whose values differ, with those values where they are short."""
    ours, listed = json.loads(json.dumps(ours)), []
    for key in {**ours, **theirs}:
        if ours.get(key) != theirs.get(key):
            values = f" ({theirs.get(key)!r} there, {ours.get(key)!r} here)"
            listed.append(key + values * (len(values) < 80))
    return ", ".join(listed)
