"""The distance to the k-th nearest row of a bank."""

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from ucl_fast.ops import backends
from ucl_fast.ops.assign import assign, squared_distances
from ucl_fast.ops.backends import Backend, choose_backend
from ucl_fast.ops.inputs import (
    Array,
    as_rows,
    check_count,
    check_finite,
    check_same_device,
    like,
    result_dtype,
    widest_float,
)
from ucl_fast.ops.operators import define_operator, needs_operator

_BLOCK = 2048  # the twin holds this many queries by this many rows of the bank


def kth_distance(queries: Array, bank: Array, k: int, *, backend: Backend | None = None) -> Array:
    """The squared distance from each query (n, d) to its k-th nearest row of `bank` (m, d).

    A query that is not finite gets NaN. There is no Triton kernel for k above 1: a CUDA tensor then
    takes the twin, on its card.
    """
    x, rows = as_rows(queries, "queries"), as_rows(bank, "bank")
    check_same_device(x, "queries", rows, "bank")
    if rows.shape[1] != x.shape[1] or len(rows) < check_count(k, "k"):
        raise ValueError(
            f"bank has shape {tuple(rows.shape)}; expected at least k = {k} rows of {x.shape[1]}"
        )
    run = torch.ops.ucl_fast.kth_distance if needs_operator(x) or needs_operator(rows) else _run
    return like(run(x, rows, int(k), backend), queries)


def _output(queries: Tensor, bank: Tensor, k: int, backend: str | None) -> Tensor:
    dtype = result_dtype(torch.promote_types(queries.dtype, bank.dtype))
    return queries.new_empty(queries.shape[0], dtype=dtype)


def _run(queries: Tensor, bank: Tensor, k: int, backend: str | None) -> Tensor:
    output = _output(queries, bank, k, backend)
    chosen = choose_backend(backend, queries.device, has_triton=not queries.is_cpu)
    if chosen == "native":
        x, rows, out = map(to_dlpack, (queries, bank.to(output.dtype).contiguous(), output))
        if not backends.native.kth_distance(x, rows, k, out, torch.get_num_threads()):
            check_finite(bank, "bank")
        return output
    check_finite(bank, "bank")
    if chosen == "triton" and k == 1:
        output[:] = assign(queries, bank, backend="triton")[1]
    else:
        for block, out in zip(queries.split(_BLOCK), output.split(_BLOCK), strict=True):
            out[:] = kth_distance_torch(block, bank, k)
    return output.masked_fill_(~queries.isfinite().all(1), torch.nan)


def kth_distance_torch(queries: Tensor, bank: Tensor, k: int) -> Tensor:
    """The plain twin, in float64, a block of the bank at a time."""
    x = queries.to(widest_float(queries))
    nearest = x.new_full((len(x), k), torch.inf)
    for rows in bank.split(_BLOCK):
        both = torch.cat([nearest, squared_distances(x, rows.to(x.dtype))], dim=1)
        nearest = both.topk(k, largest=False, sorted=False).values
    return nearest.amax(1)


define_operator(
    "kth_distance",
    "(Tensor queries, Tensor bank, int k, str? backend) -> Tensor",
    _run,
    _output,
    waits=True,
)
