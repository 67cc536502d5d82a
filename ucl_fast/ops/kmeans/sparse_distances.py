"""Computes squared distances from the rows of a SciPy sparse matrix to dense centroids, in float64.

A distance is |x|^2 + |c|^2 - 2 x.c, by SciPy's product. Where its rounding could pass 1e-5 of the
result, the distance is taken again from the differences. A row's sums are made by one thread in one
order, so no bit depends on the number of threads.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse

from ucl_fast.ops.inputs import not_finite_error, row_blocks

_RELATIVE_ERROR = 1e-5  # This is the most relative error that a distance from the product may have.
_RUN = 64  # This many squares are summed one by one; the runs are then summed pairwise.
_LARGEST = 1e150  # The square of this value still leaves room for sums.
_BLOCK_SIZE = 1 << 17  # So many values or distances are a megabyte, which stays in a core's cache.
_VALUES_PER_THREAD = 1 << 15  # Fewer values are done before a thread wakes.


class _Block(NamedTuple):
    """Holds a run of rows, and where they are in the whole matrix."""

    rows: slice
    matrix: sparse.csr_array


class Centroids:
    """Holds centroids as a float64 `table` (columns, k), and their squared lengths."""

    def __init__(self, table: np.ndarray) -> None:
        self.table = table
        cut, k = len(table) // _RUN * _RUN, table.shape[1]
        runs, rest = table[:cut].reshape(-1, _RUN, k), table[cut:]
        parts = np.ascontiguousarray(np.einsum("rdk,rdk->rk", runs, runs).T)
        self.squares = parts.sum(1) + np.einsum("dk,dk->k", rest, rest)


class SparseRows:
    """Holds a CSR matrix and the threads that search it. With `unit`, rows are scaled to length 1.

    A wide matrix drops its unused columns. One column of zeros is added at the end, where a
    centroid keeps the length of its part in the dropped columns. That leaves every distance as it
    was.
    """

    def __init__(self, matrix: Any, name: str, *, unit: bool = False) -> None:
        self.dtype = np.float64 if matrix.dtype == np.float64 else np.float32
        self.shape = n, d = matrix.shape
        self._threads = max(1, min(torch.get_num_threads(), matrix.nnz // _VALUES_PER_THREAD))
        self._pool = ThreadPoolExecutor(self._threads)  # its threads end when it is dropped
        x = sparse.csr_array((matrix.data, matrix.indices, matrix.indptr), (n, d), np.float64)
        if not x.has_canonical_format and any(
            self.map(_repeats_a_column, _split_rows(x, self._threads))
        ):
            x = x.copy()
            x.sum_duplicates()
        if unit:
            _check_values(x, name, np.finfo(np.float64).max)
            x.data = _unit_values(x).astype(self.dtype, copy=False).astype(np.float64, copy=False)
        blocks = _split_rows(x, max(x.nnz // _BLOCK_SIZE, self._threads))
        self.squares = np.concatenate(self.map(_squares, blocks))
        if not self.squares.max() <= _LARGEST**2:
            _check_values(x, name, _LARGEST)
        self.used, columns = np.ones(d, bool), x.indices
        if x.nnz < 16 * d:  # else the centroids cost little beside the product
            self.used = np.bincount(columns, minlength=d) > 0
            columns = (self.used.cumsum(dtype=columns.dtype) - 1).take(columns)
        self.width = int(self.used.sum()) + 1
        self.matrix = sparse.csr_array((x.data, columns, x.indptr), (n, self.width))
        self.lengths = np.diff(x.indptr)
        self._blocks: dict[int, list[_Block]] = {}

    def map(self, work: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        """Applies `work` to each item on the thread pool, and returns the results in order."""
        return list(self._pool.map(work, items) if self._threads > 1 else map(work, items))

    def narrow_centroids(self, centroids: np.ndarray, name: str) -> Centroids:
        """Converts dense centroids (k, d) to this matrix's columns. Errors call them `name`."""
        table = np.empty((self.width, len(centroids)))
        for rows in row_blocks(*centroids.shape):
            part = centroids[rows]
            rest = part.compress(~self.used, axis=1).astype(np.float64, copy=False)
            table[:-1, rows] = (part.compress(self.used, axis=1) if rest.size else part).T
            table[-1, rows] = np.sqrt(np.einsum("kd,kd->k", rest, rest))
        with np.errstate(over="ignore"):
            result = Centroids(table)
        if not np.isfinite(result.squares).all():
            _check_values(sparse.csr_array(centroids), name, _LARGEST)
        return result

    def widen_centroids(self, centroids: Centroids) -> np.ndarray:
        """Converts centroids back to (k, d), with zeros in the unused columns."""
        result = np.zeros((len(centroids.squares), self.shape[1]), self.dtype)
        result[:, self.used] = centroids.table[:-1].T
        return result

    def as_centroids(self, rows: np.ndarray) -> Centroids:
        """Returns the rows with these indices as centroids."""
        return Centroids(self.matrix[rows].T.toarray(order="C"))

    def nearest(self, centroids: Centroids) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's nearest centroid, and the squared distance to it."""
        labels, distances = np.empty(self.shape[0], np.int64), np.empty(self.shape[0])

        def search(rows: slice, partial: np.ndarray) -> None:
            each = np.arange(len(partial))
            least = partial[each, partial.argmin(1)]
            distances[rows] = found = least + self.squares[rows]
            error = self._rounding_error(rows, np.abs(found))
            # What rounding cannot tell apart is a tie, and goes to the lower index.
            close = partial <= (least + 2 * error)[:, None]
            labels[rows] = close.argmax(1)
            if len(doubtful := np.flatnonzero(found * _RELATIVE_ERROR < error)):
                at, centroid = close[doubtful].nonzero()
                doubtful += rows.start
                exact = np.full((len(doubtful), partial.shape[1]), np.inf)
                exact[at, centroid] = self._measure_pairs(doubtful[at], centroids, centroid)
                labels[doubtful], distances[doubtful] = exact.argmin(1), exact.min(1)

        self._for_each_block(centroids, search)
        return labels, distances

    def distances(self, centroids: Centroids, dtype: type = np.float64) -> np.ndarray:
        """Returns all distances (n, k). They are not squared, so that float32 can hold them."""
        result = np.empty((self.shape[0], len(centroids.squares)), dtype)

        def fill(rows: slice, partial: np.ndarray) -> None:
            partial += self.squares[rows, None]
            floors = self._rounding_error(rows, 0) / _RELATIVE_ERROR
            at, centroid = np.divmod(np.flatnonzero(partial < floors[:, None]), partial.shape[1])
            if len(at):
                partial[at, centroid] = self._measure_pairs(rows.start + at, centroids, centroid)
            np.sqrt(partial, out=result[rows])

        self._for_each_block(centroids, fill)
        return result

    def _rounding_error(self, rows: slice, distances: np.ndarray | float) -> np.ndarray:
        """Bounds each distance's rounding, from |x|^2 + |c|^2 <= 3 |x|^2 + 2 |x - c|^2."""
        steps = self.lengths[rows] + _RUN
        return steps * np.finfo(np.float64).eps * (3 * self.squares[rows] + 2 * distances)

    def _measure_pairs(
        self, rows: np.ndarray, centroids: Centroids, which: np.ndarray
    ) -> np.ndarray:
        """Returns the squared distance from each of `rows` to its centroid in `which`, exactly."""
        needed, which = np.unique(which, return_inverse=True)
        others = sparse.csr_array(centroids.table[:, needed].T)
        widest = int(np.diff(others.indptr).max() + self.lengths[rows].max())
        result = np.empty(len(rows))
        for pairs in row_blocks(len(rows), widest):
            gaps = self.matrix[rows[pairs]] - others[which[pairs]]
            result[pairs] = _reduce_rows(np.add, np.square(gaps.data), gaps.indptr)
        return result

    def _for_each_block(
        self, centroids: Centroids, work: Callable[[slice, np.ndarray], None]
    ) -> None:
        """Calls `work` with each block's slice of the rows, and its values of |c|^2 - 2 x.c."""

        def run(block: _Block) -> None:
            partial = block.matrix @ centroids.table
            partial *= -2
            partial += centroids.squares
            work(block.rows, partial)

        size = self.shape[0] * len(centroids.squares)
        count = self._threads * -(-size // (_BLOCK_SIZE * self._threads))
        if count not in self._blocks:
            self._blocks[count] = _split_rows(self.matrix, count)
        self.map(run, self._blocks[count])


def unit_centroids(centroids: np.ndarray) -> np.ndarray:
    """Returns the centroids scaled to length 1, with the same rounding as `SparseRows` has."""
    rows = sparse.csr_array(centroids, dtype=np.float64)
    rows.data = _unit_values(rows)
    return np.asarray(rows.toarray(), centroids.dtype)


def _split_rows(x: sparse.csr_array, count: int) -> list[_Block]:
    """Splits `x` into up to `count` blocks of rows that share its memory; SciPy's slices copy."""
    (n, d), blocks = x.shape, []
    count = min(count, n)
    for first, end in pairwise(n * i // count for i in range(count + 1)):
        block, values = sparse.csr_array((end - first, d)), slice(x.indptr[first], x.indptr[end])
        block.data, block.indices = x.data[values], x.indices[values]
        block.indptr = x.indptr[first : end + 1] - x.indptr[first]
        blocks.append(_Block(slice(first, end), block))
    return blocks


def _repeats_a_column(block: _Block) -> bool:
    """Returns whether any row stores a column twice.

    Adding a zero matrix merges such repeats. That is far quicker than sorting the columns, which
    text vectorisers leave unsorted.
    """
    x = block.matrix
    marks = sparse.csr_array((np.ones(x.nnz, bool), x.indices, x.indptr), x.shape)
    return bool((marks + sparse.csr_array(x.shape, dtype=bool)).nnz < x.nnz)


def _squares(block: _Block) -> np.ndarray:
    """Returns the squared length of each row."""
    with np.errstate(over="ignore"):  # The caller reports a value that overflows.
        return _reduce_rows(np.add, np.square(block.matrix.data), block.matrix.indptr)


def _reduce_rows(reduction: np.ufunc, values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Reduces the values of each CSR row, and gives 0 for an empty row."""
    result, filled = np.zeros(len(starts) - 1), np.diff(starts) > 0
    result[filled] = reduction.reduceat(values, starts[:-1][filled])
    return result


def _unit_values(x: sparse.csr_array) -> np.ndarray:
    """Returns the stored values with each row scaled to length 1."""
    lengths = np.diff(x.indptr)
    largest = _reduce_rows(np.maximum, np.abs(x.data), x.indptr)  # so that no square overflows
    values = x.data / np.where(largest == 0, 1, largest).repeat(lengths)
    norms = np.sqrt(_reduce_rows(np.add, np.square(values), x.indptr))
    return np.asarray(values / np.maximum(norms, 1).repeat(lengths))


def _check_values(x: sparse.csr_array, name: str, limit: float) -> None:
    """Raises a ValueError that names the first row with a value not finite or above `limit`."""
    if x.nnz == 0 or (-limit <= x.data.min() and x.data.max() <= limit):
        return
    at = np.flatnonzero(~(np.abs(x.data.astype(np.float64)) <= limit))[0]
    row = int(np.searchsorted(x.indptr, at, side="right")) - 1
    if not np.isfinite(x.data[at]):
        raise not_finite_error(name, row, torch.Size(x.shape))
    raise ValueError(f"{name} has {x.data[at]:g} in row {row}; expected sizes up to {limit:g}")
