"""Reads the text of a file in any of the usual compressions and encodings."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from zipfile import BadZipFile, ZipFile

# Given more code pages to choose from, a detector misreads a third of short Windows-1252 files.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")


def _unzip(path: Path) -> bytes:
    """Returns the contents of the only file in a zip archive."""
    with ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not re.search("^__MACOSX/|/$", name)]
        if len(names) != 1:
            raise BadZipFile(f"it holds {len(names)} files; expected one table")
        return archive.read(names[0])


COMPRESSIONS: dict[str, Callable[[Path], bytes]] = {
    ".gz": lambda path: gzip.decompress(path.read_bytes()),
    ".bz2": lambda path: bz2.decompress(path.read_bytes()),
    ".xz": lambda path: lzma.decompress(path.read_bytes()),
    ".zip": _unzip,
}
_READ_ERRORS = OSError, EOFError, ValueError, RuntimeError, zlib.error, lzma.LZMAError, BadZipFile


def read_text(path: Path) -> str:
    """Returns the text of a file in UTF-8, UTF-16 or Windows-1252."""
    import chardet

    try:
        content = COMPRESSIONS.get(path.suffix.lower(), Path.read_bytes)(path)
    except (FileNotFoundError, PermissionError):
        raise
    except _READ_ERRORS as error:
        raise ValueError(f"{path} cannot be read: {error}") from None
    encoding = chardet.detect(
        content,
        include_encodings=_ENCODINGS,
        max_bytes=len(content) + 1,
        no_match_encoding=None,
        compat_names=False,
    )["encoding"]
    # No Western word has four accents in a row, and nearly every word of another script has.
    if encoding is None or (encoding == "cp1252" and re.search(rb"[\x80-\xff]{4}", content)):
        raise ValueError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252, or holds control characters; "
            "save it as CSV in UTF-8, without any"
        )
    return content.decode(encoding)
