"""Provides the eigendecomposition that ViM and pNML share."""

import torch
from torch import Tensor

# pytorch-ood's pseudo-inverses drop singular values below the largest one times this, times the
# matrix's longer side. Its scores depend on that, so ours drop the same ones.
PINV_CUTOFF = torch.finfo(torch.float32).eps


def eigendecompose(matrix: Tensor, top: int | None = None) -> tuple[Tensor, Tensor]:
    """Returns a symmetric matrix's eigenvalues in ascending order, and its vectors as columns.

    With `top`, it returns only that many of the largest.
    """
    size = len(matrix)
    first = 0 if top is None else size - top
    if not matrix.is_cpu or size < 512:
        values, vectors = torch.linalg.eigh(matrix)
    else:  # SciPy is about twice as fast here, and can compute only the top vectors.
        from scipy.linalg import eigh

        if top and top <= size // 4:
            top_pairs = eigh(matrix.numpy(), subset_by_index=(first, size - 1))
            return torch.from_numpy(top_pairs[0]), torch.from_numpy(top_pairs[1])
        values, vectors = map(torch.from_numpy, eigh(matrix.numpy(), driver="evd"))
    return values[first:], vectors[:, first:]
