"""The text of a file, whichever usual compression and encoding it has."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from zipfile import BadZipFile, ZipFile

# Given more code pages to choose from, detectors misread many short Western files.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_CAPITAL = "À-ÖØ-ÞŠŽŒŸ"
_LETTER = f"A-Za-z{_CAPITAL}ß-öø-ÿšžœ"
_SIGN = "ƒˆ˜†‡‰¤¦§¨¬¯¶¸±÷¢£¥¹¼½¾‚"  # noqa: RUF001
# Nearly any bytes decode as Windows-1252. These are what those of other encodings turn into.
_GARBLED = re.compile(
    rf"""
    [À-ÿ]{{4}} | (?<![A-Za-z])[À-ÿ]{{3}}(?![A-Za-z]) | [¡-ÿ]{{5}}  # another script
    | [{_LETTER}][{_SIGN}¡¿] | [{_SIGN}][{_LETTER}·] | [€™][a-z]  # a sign in a word
    | [{_LETTER}][©®³¬•™„][{_LETTER}]
    | [a-z][{_CAPITAL}] | [A-Z][{_CAPITAL}][a-z]  # a capital in a word
    | þ\b | \bð  # Turkish; Icelandic has these letters in other places
    | [ÂÃ][¡-¿] | â€  # UTF-8
    """,
    re.VERBOSE,
)
_REMEDY = "save it as CSV in UTF-8"


def _unzip(path: Path) -> bytes:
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
_DAMAGE = OSError, EOFError, ValueError, RuntimeError, zlib.error, lzma.LZMAError, BadZipFile


def read_text(path: Path) -> str:
    """Returns the text of a file in UTF-8, UTF-16 or Windows-1252, and refuses any other."""
    import chardet

    try:
        content = COMPRESSIONS.get(path.suffix.lower(), Path.read_bytes)(path)
    except (FileNotFoundError, PermissionError):
        raise
    except _DAMAGE as error:
        raise ValueError(f"{path} cannot be read: {error}") from None
    encoding = chardet.detect(
        content,
        include_encodings=_ENCODINGS,
        max_bytes=len(content) + 1,
        no_match_encoding=None,
        compat_names=False,
    )["encoding"]
    try:
        text = content.decode(encoding) if encoding else None
    except UnicodeError:
        text = None
    if text is None or "\0" in text:
        raise ValueError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252, or holds control characters; "
            f"{_REMEDY}, without any"
        )
    if encoding == "cp1252" and not text.isascii() and (garbled := _GARBLED.search(text)):
        line = text.count("\n", 0, garbled.start()) + 1
        raise ValueError(
            f"the encoding of {path} cannot be told: it is not UTF-8, and as Windows-1252 line "
            f"{line} would have {garbled[0]!r}; {_REMEDY}"
        )
    return text
