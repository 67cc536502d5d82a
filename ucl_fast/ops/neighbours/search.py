"""Finds each query's k nearest rows of a bank."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from ucl_fast.ops.backends import Backend, choose_backend
from ucl_fast.ops.inputs import (
    Array,
    as_rows,
    check_count,
    check_same_device,
    like,
    result_dtype,
)
from ucl_fast.ops.neighbours.ivf import search_near_cells
from ucl_fast.ops.neighbours.running_search import PartCache, RunningSearch
from ucl_fast.ops.operators import define_operator, needs_operator


class NeighbourBank:
    """Holds rows that are searched more than once. Give it to `neighbours` as the bank.

    The first search encodes the rows, and later ones use those codes. They take one or two bytes a
    value, or four without AVX2, and are left out of a pickle.

    Args:
        rows: The bank, (m, d). Float rows are not copied, so they must not change afterwards.

    Raises:
        ValueError: `rows` is not (m, d).
        TypeError: `rows` is not a dense array of real numbers.

    Examples:
        >>> import torch
        >>> import ucl_fast as uf
        >>> bank = uf.NeighbourBank(torch.tensor([[0.0], [5.0], [9.0]]))
        >>> uf.neighbours(torch.tensor([[6.0]]), 1, bank)
        (tensor([[1]]), tensor([[1.]]))
    """

    def __init__(self, rows: Array) -> None:
        self.rows: Tensor = as_rows(rows, "bank")
        self._parts: PartCache = {}

    def __len__(self) -> int:
        return len(self.rows)

    def __getstate__(self) -> dict[str, Any]:
        return {"rows": self.rows, "_parts": {}}  # The codes suit only this processor.


def neighbours(
    queries: Array,
    k: int,
    bank: Array | NeighbourBank | None = None,
    *,
    metric: Literal["euclidean", "cosine"] = "euclidean",
    exact: bool = True,
    progress: Callable[[int, int], None] | None = None,
    backend: Backend | None = None,
) -> tuple[Array, Array]:
    """Returns each query's k nearest rows of a bank, and the squared distances to them.

    No n x m array is held, and memory-mapped and half-precision rows are read in place. Distances
    are within 1e-4 relative of float64's. The nearest row comes first, and equal distances go to
    the lower index. Neither result carries a gradient.

    Args:
        queries: The rows to search for, (n, d). One that is not finite gets NaN distances and
            indices that are in range.
        k: The number of neighbours for each query.
        bank: The rows to search, (m, d) with m >= k, or a `NeighbourBank`. None finds each query's
            nearest other queries, which must then be finite and more than k.
        metric: "euclidean", or "cosine" to measure between the rows scaled to length 1, which gives
            2 - 2 cos. A zero row has cosine 0 with every other.
        exact: False searches only as much of the bank as finds at least 95% of the true neighbours
            on average, judged by an exact search for 1,000 of the queries. It holds the codes of
            the whole bank, and its answers repeat. Where that would save little, as for a few
            thousand queries, the search is exact. The distances returned are exact either way.
        progress: Called now and then with the work done and the work in all.
        backend: "auto", "native", "triton" or "torch". None takes `UCL_FAST_BACKEND`, or "auto".

    Returns:
        The int64 indices and the squared distances, each (n, k), as tensors if `queries` is one and
        as NumPy arrays otherwise. Distances are float64 if either input is, and else float32.

    Raises:
        ValueError: The shapes or devices do not match, there are too few rows for k, an option is
            out of range, the backend cannot run, or a row of the bank is not finite; the message
            names that row.
        TypeError: An input is not a dense array of real numbers, or `k` is not an integer.

    Examples:
        >>> import torch
        >>> import ucl_fast as uf
        >>> indices, distances = uf.neighbours(torch.tensor([[0.0], [1.0], [3.0]]), 2)
        >>> indices.tolist(), distances.tolist()
        ([[1, 2], [0, 2], [1, 0]], [[1.0, 9.0], [1.0, 4.0], [4.0, 9.0]])
    """
    x = as_rows(queries, "queries")
    rows, cache = None, None
    if isinstance(bank, NeighbourBank):
        rows, cache = bank.rows, bank._parts
    elif bank is not None:
        rows = as_rows(bank, "bank")
    k = check_count(k, "k")
    if metric not in ("euclidean", "cosine"):
        raise ValueError(f"metric is {metric!r}; expected 'euclidean' or 'cosine'")
    if rows is None:
        if len(x) <= k:
            raise ValueError(f"queries has {len(x)} rows; expected more than k = {k}, with no bank")
    else:
        check_same_device(x, "queries", rows, "bank")
        if rows.shape[1] != x.shape[1] or len(rows) < k:
            raise ValueError(
                f"bank has shape {tuple(rows.shape)}; expected at least k = {k} rows of "
                f"{x.shape[1]}"
            )
    if needs_operator(x) or (rows is not None and needs_operator(rows)):
        found = torch.ops.ucl_fast.neighbours(x, rows, k, metric == "cosine", bool(exact), backend)
    else:
        found = _run(x, rows, k, metric == "cosine", exact, backend, cache, progress)
    return like(found[0], queries), like(found[1], queries)


def _outputs(queries: Tensor, bank: Tensor | None, k: int, *_: Any) -> tuple[Tensor, Tensor]:
    """Returns empty indices and distances, which give torch.compile their shapes."""
    shape = queries.shape[0], k
    return (
        queries.new_empty(shape, dtype=torch.int64),
        queries.new_empty(shape, dtype=_distance_dtype(queries, bank)),
    )


def _distance_dtype(queries: Tensor, bank: Tensor | None) -> torch.dtype:
    return result_dtype(
        torch.promote_types(queries.dtype, (queries if bank is None else bank).dtype)
    )


def _run(
    queries: Tensor,
    bank: Tensor | None,
    k: int,
    cosine: bool,
    exact: bool,
    backend: str | None,
    cache: PartCache | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> tuple[Tensor, Tensor]:
    backend = choose_backend(backend, queries.device)
    search = RunningSearch(queries, bank, k, cosine=cosine, backend=backend, cache=cache)
    if exact:
        search.search_whole_bank(torch.arange(len(queries), device=queries.device), progress)
    else:
        search_near_cells(search, progress)
    return search.lists.indices, search.lists.distances.to(_distance_dtype(queries, bank))


define_operator(
    "neighbours",
    "(Tensor queries, Tensor? bank, int k, bool cosine, bool exact, str? backend)"
    " -> (Tensor, Tensor)",
    _run,
    _outputs,
    waits=True,
)
# Saved torch.export programs with a KNN detector can name this operator, and need it to load.
define_operator(
    "kth_distance",
    "(Tensor queries, Tensor bank, int k, str? backend) -> Tensor",
    lambda x, bank, k, backend: _run(x, bank, k, False, True, backend)[1][:, -1].clone(),
    lambda x, bank, k, backend: x.new_empty(x.shape[0], dtype=_distance_dtype(x, bank)),
    waits=True,
)
