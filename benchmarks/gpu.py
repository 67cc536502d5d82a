"""Chooses where the GPU benchmarks run: on a GPU, or in a rehearsal on the PTX executor.

A rehearsal runs the same code on few rows, to find its mistakes before a GPU's time is spent on
them. Its times mean nothing.
"""

import os
from types import ModuleType

import pytest
import torch
from peers import optional

IS_REHEARSAL = bool(os.environ.get("UCL_FAST_REHEARSAL"))
DEVICE = "cpu" if IS_REHEARSAL else "cuda"
needed = pytest.mark.skipif(not (IS_REHEARSAL or torch.cuda.is_available()), reason="needs a GPU")

if IS_REHEARSAL:
    import ptx

    ptx.install()
    os.environ["UCL_FAST_BACKEND"] = "triton"


def rows(count: int, in_rehearsal: int = 64) -> int:
    """Returns the number of rows to use, which a rehearsal caps at `in_rehearsal`."""
    return min(count, in_rehearsal) if IS_REHEARSAL else count


def peer(name: str) -> ModuleType | None:
    """Imports a peer that needs a real GPU. Returns None in a rehearsal, or if it is missing."""
    return None if IS_REHEARSAL else optional(name)
