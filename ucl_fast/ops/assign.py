"""Assigns each point to its nearest centroid."""

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from ucl_fast.ops import backends
from ucl_fast.ops.backends import Backend, choose_backend
from ucl_fast.ops.devices import widest_float
from ucl_fast.ops.inputs import (
    Array,
    as_rows,
    check_finite,
    check_same_device,
    like,
    result_dtype,
    row_blocks,
)
from ucl_fast.ops.operators import define_operator, needs_operator


def assign(
    points: Array, centroids: Array, *, backend: Backend | None = None
) -> tuple[Array, Array]:
    """Returns each point's nearest centroid, and the squared distance to it.

    No n x k array is held. The distance to the chosen centroid, and the distance returned, are
    within 1e-4 relative of the least one in float64. Equal distances go to the lower index. Neither
    result carries a gradient.

    Args:
        points: The rows to assign, (n, d) or (batch, n, d). Integers are converted to floats. A
            point with a NaN gets a NaN distance and a label that is in range.
        centroids: (k, d), or (batch, k, d) for a set of its own in each problem.
        backend: "auto", "native", "triton" or "torch". None takes `UCL_FAST_BACKEND`, or "auto".

    Returns:
        The int64 labels and the squared distances, each (n,) or (batch, n), as tensors if `points`
        is one and as NumPy arrays otherwise. Distances are float64 if either input is, and else
        float32.

    Raises:
        ValueError: The shapes or devices do not match, the backend cannot run, or a centroid on the
            CPU is not finite. On a GPU, which is not waited for, such a centroid makes every
            distance NaN.
        TypeError: An input is not a dense array of real numbers.

    Examples:
        >>> import torch
        >>> import ucl_fast as uf
        >>> points = torch.tensor([[0.0, 1.0], [10.0, 2.0]])
        >>> uf.assign(points, torch.tensor([[10.0, 0.0], [0.0, 0.0]]))
        (tensor([1, 0]), tensor([1., 4.]))
    """
    x, c = as_rows(points, "points", batched=True), as_rows(centroids, "centroids", batched=True)
    check_same_device(x, "points", c, "centroids")
    if c.shape[-1] != x.shape[-1] or c.shape[-2] == 0 or c.shape[:-2] not in ((), x.shape[:-2]):
        expected = ", ".join(map(str, (*x.shape[:-2], "k", x.shape[-1])))
        raise ValueError(
            f"centroids has shape {tuple(c.shape)}; expected ({expected}) with k >= 1, "
            f"for points of shape {tuple(x.shape)}"
        )
    if c.ndim < x.ndim:
        c = c.expand(x.shape[0], -1, -1)
    run = torch.ops.ucl_fast.assign if needs_operator(x) or needs_operator(c) else _run
    labels, distances = run(x, c, backend)
    return like(labels, points), like(distances, points)


def _outputs(points: Tensor, centroids: Tensor, backend: str | None) -> tuple[Tensor, Tensor]:
    """Allocates the labels and distances. It also gives torch.compile their shapes."""
    shape = points.shape[:-1]
    dtype = result_dtype(torch.promote_types(points.dtype, centroids.dtype))
    return points.new_empty(shape, dtype=torch.int64), points.new_empty(shape, dtype=dtype)


def _run(points: Tensor, centroids: Tensor, backend: str | None) -> tuple[Tensor, Tensor]:
    backend = choose_backend(backend, points.device)
    labels, distances = _outputs(points, centroids, backend)
    if backend == "native":
        packed = centroids.to(distances.dtype).contiguous()
        x, c, out_labels, out_distances = map(to_dlpack, (points, packed, labels, distances))
        threads = torch.get_num_threads()
        is_finite, _ = backends.native.assign(x, c, out_labels, out_distances, threads)
        if not is_finite:
            check_finite(centroids, "centroids")
        return labels, distances

    if points.is_cpu:
        check_finite(centroids, "centroids")
    arrays = [t if points.ndim == 3 else t[None] for t in (points, centroids, labels, distances)]
    if backend == "triton":
        from ucl_fast.kernels.assign import assign as kernel

        kernel(*arrays)
    else:
        for x, c, out_labels, out_distances in zip(*arrays, strict=True):
            out_labels[:], out_distances[:] = assign_torch(x, c)
    return labels, distances


def assign_torch(points: Tensor, centroids: Tensor) -> tuple[Tensor, Tensor]:
    """Assigns one problem's points in float64, a block at a time. This is the reference."""
    c = centroids.to(widest_float(points))
    labels, distances = [], []
    for rows in row_blocks(len(points), max(c.shape)):
        x = points[rows].to(c.dtype)
        nearest = squared_distances(x, c).nan_to_num(torch.inf, torch.inf).argmin(1)
        labels.append(nearest)
        distances.append((x - c[nearest]).square().sum(1))
    return torch.cat(labels), torch.cat(distances).masked_fill(~c.isfinite().all(), torch.nan)


def squared_distances(x: Tensor, c: Tensor) -> Tensor:
    """Returns the (n, k) squared distances from the rows of `x` to those of `c`.

    They come from a matrix product, or from differences in the rows where that may have cancelled.
    """
    origin = c[0]
    shifted_x, shifted_c = x - origin, c - origin
    x_squares, c_squares = shifted_x.square().sum(1, keepdim=True), shifted_c.square().sum(1)
    sizes = x_squares + c_squares
    result = torch.addmm(sizes, shifted_x, shifted_c.T, alpha=-2)
    error = (x.shape[1] + 4) * torch.finfo(x.dtype).eps
    doubtful = (~(result * 1e-7 >= sizes * error)).any(1).nonzero()[:, 0]
    for rows in row_blocks(len(doubtful), c.numel()):
        result[doubtful[rows]] = (x[doubtful[rows], None] - c).square().sum(2)
    return result


define_operator(
    "assign", "(Tensor points, Tensor centroids, str? backend) -> (Tensor, Tensor)", _run, _outputs
)
