"""The k nearest rows of a bank."""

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
from ucl_fast.ops.neighbours.running_search import Kept, Search
from ucl_fast.ops.operators import define_operator, needs_operator


class NeighbourBank:
    """Rows (m, d) that are searched more than once: give this to `neighbours` as the bank.

    The first search prepares them, and later ones use that. The prepared form takes one or two
    bytes a value, or four without AVX2. The rows are not copied, so they must not change.
    """

    def __init__(self, rows: Array) -> None:
        self.rows: Tensor = as_rows(rows, "bank")
        self._parts: Kept = {}

    def __len__(self) -> int:
        return len(self.rows)

    def __getstate__(self) -> dict[str, Any]:
        return {"rows": self.rows, "_parts": {}}  # the prepared form is for this processor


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
    """The indices (n, k) of each query's k nearest rows of `bank`, and the squared distances.

    The nearest comes first, and equal distances go to the lower index. A query that is not finite
    gets NaN distances. Neither result carries a gradient.

    Args:
        queries: (n, d).
        bank: (m, d), or a `NeighbourBank`. None finds each query's nearest other queries.
        metric: "cosine" measures between the rows scaled to length 1, which gives 2 - 2 cos. A
            zero row has cosine 0 with every other.
        exact: False searches only as much of the bank as finds 95% of the neighbours or more,
            judged on a sample of the queries. The distances returned are exact either way.
        progress: Called with the work done and the work in all.
    """
    x = as_rows(queries, "queries")
    rows, kept = None, None
    if isinstance(bank, NeighbourBank):
        rows, kept = bank.rows, bank._parts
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
        found = _run(x, rows, k, metric == "cosine", exact, backend, kept, progress)
    return like(found[0], queries), like(found[1], queries)


def _outputs(queries: Tensor, bank: Tensor | None, k: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = queries.shape[0], k
    return (
        queries.new_empty(shape, dtype=torch.int64),
        queries.new_empty(shape, dtype=_dtype(queries, bank)),
    )


def _dtype(queries: Tensor, bank: Tensor | None) -> torch.dtype:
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
    kept: Kept | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> tuple[Tensor, Tensor]:
    search = Search(queries, bank, k, cosine, choose_backend(backend, queries.device), kept)
    if exact:
        search.everywhere(torch.arange(len(queries), device=queries.device), progress)
    else:
        search_near_cells(search, progress)
    return search.lists.indices, search.lists.distances.to(_dtype(queries, bank))


define_operator(
    "neighbours",
    "(Tensor queries, Tensor? bank, int k, bool cosine, bool exact, str? backend)"
    " -> (Tensor, Tensor)",
    _run,
    _outputs,
    waits=True,
)
# Programs that were exported with KNN in them name this operator.
define_operator(
    "kth_distance",
    "(Tensor queries, Tensor bank, int k, str? backend) -> Tensor",
    lambda x, bank, k, backend: _run(x, bank, k, False, True, backend)[1][:, -1].clone(),
    lambda x, bank, k, backend: x.new_empty(x.shape[0], dtype=_dtype(x, bank)),
    waits=True,
)
