"""Compiles the executor's C and C++ on first use, and keeps the libraries."""

import ctypes
import functools
import hashlib
import os
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / "build" / "ptx"
COMPILERS = {"c": ["gcc"], "c++": ["g++", "-std=c++20"]}
# The machine must round each step as the PTX says, so the compiler may fuse nothing.
_FLAGS = ["-O3", "-march=native", "-ffp-contract=off", "-fwrapv"]
_FLAGS += ["-fno-math-errno", "-fno-trapping-math"]


@functools.cache
def _surroundings() -> bytes:
    """Returns what a build depends on beside its source: the headers and the processor."""
    target = subprocess.check_output(["gcc", "-march=native", "-Q", "--help=target"])
    return target + b"".join(header.read_bytes() for header in sorted(HERE.glob("*.h")))


def build(source: str, language: str, *flags: str) -> ctypes.CDLL:
    """Returns the shared library of this source, which may include the headers of this folder."""
    command = [*COMPILERS[language], *_FLAGS, *flags, "-shared", "-fPIC", "-x", language, "-"]
    key = hashlib.sha256(f"{command}{source}".encode() + _surroundings()).hexdigest()
    library = CACHE / f"{key[:24]}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")  # other processes may build it too
        command += [f"-I{HERE}", "-lm", f"-o{draft}"]
        subprocess.run(command, input=source, text=True, check=True)
        draft.replace(library)
    return ctypes.CDLL(str(library))
