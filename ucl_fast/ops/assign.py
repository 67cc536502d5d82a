"""The nearest centroid of each point."""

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
    """Each point's nearest centroid (int64) and the squared distance to it.

    `points` is (n, d) or (batch, n, d), and `centroids` (k, d) or (batch, k, d). Equal distances go
    to the lower index. A point with a NaN gets a NaN distance. A centroid that is not finite is an
    error on the CPU; elsewhere, so as not to wait for the device, it makes every distance NaN.
    Neither result carries a gradient.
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
    shape = points.shape[:-1]
    dtype = result_dtype(torch.promote_types(points.dtype, centroids.dtype))
    return points.new_empty(shape, dtype=torch.int64), points.new_empty(shape, dtype=dtype)


def _run(points: Tensor, centroids: Tensor, backend: str | None) -> tuple[Tensor, Tensor]:
    backend = choose_backend(backend, points.device)
    labels, distances = _outputs(points, centroids, backend)
    if backend == "native":
        packed = centroids.to(distances.dtype).contiguous()
        x, c, out, far = map(to_dlpack, (points, packed, labels, distances))
        if not backends.native.assign(x, c, out, far, torch.get_num_threads()):
            check_finite(centroids, "centroids")
        return labels, distances

    if points.is_cpu:
        check_finite(centroids, "centroids")
    arrays = [t if points.ndim == 3 else t[None] for t in (points, centroids, labels, distances)]
    if backend == "triton":
        from ucl_fast.kernels.assign import assign as kernel

        kernel(*arrays)
    else:
        for x, c, out, far in zip(*arrays, strict=True):
            out[:], far[:] = assign_torch(x, c)
    return labels, distances


def assign_torch(points: Tensor, centroids: Tensor) -> tuple[Tensor, Tensor]:
    """The reference implementation for one problem, in float64, a block of rows at a time."""
    c = centroids.to(widest_float(points))
    labels, distances = [], []
    for rows in row_blocks(len(points), max(c.shape)):
        x = points[rows].to(c.dtype)
        nearest = squared_distances(x, c).nan_to_num(torch.inf, torch.inf).argmin(1)
        labels.append(nearest)
        distances.append((x - c[nearest]).square().sum(1))
    return torch.cat(labels), torch.cat(distances).masked_fill(~c.isfinite().all(), torch.nan)


def squared_distances(x: Tensor, c: Tensor) -> Tensor:
    """(n, k) by a matrix product, and by differences for rows where that may have cancelled."""
    origin = c[0]
    near_x, near_c = x - origin, c - origin
    x_squares, c_squares = near_x.square().sum(1, keepdim=True), near_c.square().sum(1)
    sizes = x_squares + c_squares
    result = torch.addmm(sizes, near_x, near_c.T, alpha=-2)
    error = (x.shape[1] + 4) * torch.finfo(x.dtype).eps
    doubtful = (~(result * 1e-7 >= sizes * error)).any(1).nonzero()[:, 0]
    for rows in row_blocks(len(doubtful), c.numel()):
        result[doubtful[rows]] = (x[doubtful[rows], None] - c).square().sum(2)
    return result


define_operator(
    "assign", "(Tensor points, Tensor centroids, str? backend) -> (Tensor, Tensor)", _run, _outputs
)
