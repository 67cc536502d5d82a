"""Scores a large batch in blocks of rows, to keep temporary tensors small."""

from collections.abc import Callable

import torch
from torch import Tensor


def in_blocks(score: Callable[..., Tensor], *arrays: Tensor, rows: int = 1024) -> Tensor:
    """Applies `score` to `rows` rows of the arrays at a time, and concatenates the results."""
    # In a compiled graph, a loop would fix the batch size.
    if torch.compiler.is_compiling() or len(arrays[0]) <= rows:
        return score(*arrays)
    blocks = zip(*(array.split(rows) for array in arrays), strict=True)
    return torch.cat([score(*block) for block in blocks])
