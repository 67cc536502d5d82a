"""Times the search for the nearest centroid beside torch, scikit-learn, faiss and FlashLib."""

import gpu
import limits
import numpy as np
import pytest
import torch
from peers import optional
from sklearn.metrics import pairwise_distances_argmin

import ucl_fast as uf

faiss = optional("faiss")


def problem(n, d, k):
    """Returns n rows of noise and k centroids."""
    x = torch.randn(n, d, generator=torch.Generator().manual_seed(0))
    return x, x[:k].roll(1, 1).contiguous()


def agree(ours, theirs, share=0.999):
    """Allows a few other labels, since the peers' rounded products decide near ties differently."""
    assert (torch.as_tensor(ours).cpu() == torch.as_tensor(theirs).cpu()).float().mean() >= share


@pytest.mark.parametrize(
    ("n", "d", "k"), [(5000, 64, 10), (50_000, 64, 100), (100_000, 128, 256), (20_000, 768, 1000)]
)
def test_assign_cpu(compare, n, d, k):
    x, c = problem(n, d, k)
    points, centroids = x.numpy(), c.numpy()
    peers = {
        "cdist + argmin": lambda: torch.cdist(x, c).argmin(1),
        "scikit-learn": lambda: pairwise_distances_argmin(points, centroids),
        "faiss": faiss and (lambda: np.ravel(faiss.knn(points, centroids, 1)[1])),
    }
    limit = n * d * k / limits.multiply_adds_per_second("cpu")
    compare(
        "Assignment",
        f"{n:,} x {d}, k = {k:,}",
        lambda: uf.assign(x, c)[0],
        peers,
        agree,
        limit,
    )


@gpu.needed
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("n", "d", "k"), [(50_000, 64, 100), (1_000_000, 128, 1024), (100_000, 768, 1000)]
)
def test_assign_cuda(compare, n, d, k, dtype):
    n, k = gpu.rows(n, 200), gpu.rows(k)
    x, c = (rows.to(gpu.DEVICE, dtype) for rows in problem(n, d, k))
    flash = gpu.peer("flashlib.primitives.kmeans.triton.assign")
    # For float32, FlashLib multiplies in TF32. It gives no distances, and ours are exact.
    peers = {
        "cdist + argmin": lambda: torch.cdist(x, c).argmin(1),
        "FlashLib": flash and (lambda: flash.euclid_assign_triton(x[None], c[None])[0]),
    }
    compare(
        "Assignment",
        f"{n:,} x {d}, k = {k:,}, {str(dtype).removeprefix('torch.')}",
        lambda: uf.assign(x, c)[0],
        peers,
        lambda ours, theirs: agree(ours, theirs, share=0.8),  # cdist rounds to float16.
        n * d * k / limits.multiply_adds_per_second(gpu.DEVICE, torch.float16),
    )
