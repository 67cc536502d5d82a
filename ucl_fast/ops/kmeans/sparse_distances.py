"""Computes squared distances from the rows of a SciPy sparse matrix to dense centroids, in float64.

A distance is |x|^2 + |c|^2 - 2 x.c, in C++. Where its rounding could pass 1e-5 of the result, the
distance is taken again from the differences.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from scipy import sparse

from ucl_fast.ops import backends
from ucl_fast.ops.inputs import not_finite_error, row_blocks

_RELATIVE_ERROR = 1e-5  # This is the most relative error that a distance from the product may have.
_RUN = 64  # This many squares are summed one by one; the runs are then summed pairwise.
_LARGEST = 1e150  # The square of this value still leaves room for sums.


class Centroids:
    """Holds centroids as a float64 `table` (columns, k), and their squared lengths."""

    def __init__(self, table: np.ndarray) -> None:
        self.table = table = np.ascontiguousarray(table)
        cut, k = len(table) // _RUN * _RUN, table.shape[1]
        runs, rest = table[:cut].reshape(-1, _RUN, k), table[cut:]
        parts = np.ascontiguousarray(np.einsum("rdk,rdk->rk", runs, runs).T)
        self.squares = parts.sum(1) + np.einsum("dk,dk->k", rest, rest)


class SparseRows:
    """Holds a CSR matrix, ready to be searched. With `unit`, rows are scaled to length 1.

    A wide matrix drops its unused columns. One column of zeros is added at the end, where a
    centroid keeps the length of its part in the dropped columns. That leaves every distance as it
    was.
    """

    def __init__(self, matrix: Any, name: str, *, unit: bool = False) -> None:
        self.dtype = np.float64 if matrix.dtype == np.float64 else np.float32
        self.shape = n, d = matrix.shape
        if d >= 2**31:
            raise ValueError(f"{name} has {d:,} columns; expected fewer than 2**31")
        x = sparse.csr_array((matrix.data, matrix.indices, matrix.indptr), (n, d), np.float64)
        self.squares, threads = np.empty(n), torch.get_num_threads()
        # Looking for repeated columns is far quicker than sorting them, as `sum_duplicates` does.
        if has_repeats := _as_native(x).squares(self.squares, threads):
            x = x.copy()
            x.sum_duplicates()
        if unit:
            _check_values(x, name, np.finfo(np.float64).max)
            x.data = _unit_values(x).astype(self.dtype, copy=False).astype(np.float64, copy=False)
        if has_repeats or unit:
            _as_native(x).squares(self.squares, threads)
        if not self.squares.max() <= _LARGEST**2:
            _check_values(x, name, _LARGEST)
        self.used = np.ones(d, bool)
        if x.nnz < 16 * d:  # else the centroids cost little beside the product
            self.used = np.bincount(x.indices, minlength=d) > 0
        self.width = int(self.used.sum()) + 1
        columns = x.indices
        if self.width <= d:
            columns = (self.used.cumsum(dtype=columns.dtype) - 1).take(columns)
        self.matrix = sparse.csr_array((x.data, columns, x.indptr), (n, self.width))
        self.lengths = np.diff(x.indptr)
        self._native = _as_native(self.matrix)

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
        labels, least, errors = _search(self._native, self.squares, centroids, None)
        for rows, squares in self._doubtful_rows(least, errors, centroids):
            at, centroid = (squares <= (least[rows] + 2 * errors[rows])[:, None]).nonzero()
            exact = np.full_like(squares, np.inf)
            exact[at, centroid] = self._measure_pairs(rows[at], centroids, centroid)
            labels[rows], least[rows] = exact.argmin(1), exact.min(1)
        return labels, least

    def squared_distances(self, centroids: Centroids) -> np.ndarray:
        """Returns all squared distances (n, k)."""
        result = np.empty((self.shape[0], len(centroids.squares)))
        _, least, errors = _search(self._native, self.squares, centroids, result)
        for rows, squares in self._doubtful_rows(least, errors, centroids):
            at, centroid = (squares * _RELATIVE_ERROR < errors[rows, None]).nonzero()
            result[rows[at], centroid] = self._measure_pairs(rows[at], centroids, centroid)
        return result

    def move_to_means(
        self, centroids: Centroids, labels: np.ndarray, weights: np.ndarray, spherical: bool
    ) -> float:
        """Moves the centroids to their clusters' means, and returns the sum of squared shifts.

        They are rounded to the rows' dtype, so that rows are labelled by what the caller gets.
        """
        shifts = np.empty(len(centroids.squares))
        self._native.means(
            labels,
            weights,
            spherical,
            self.dtype is np.float32,
            centroids.table,
            centroids.squares,
            shifts,
            torch.get_num_threads(),
        )
        return float(shifts.sum())

    def _doubtful_rows(
        self, least: np.ndarray, errors: np.ndarray, centroids: Centroids
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields blocks of the rows whose least distance is too rough, with all their distances."""
        doubtful, k = np.flatnonzero(least * _RELATIVE_ERROR < errors), len(centroids.squares)
        for block in row_blocks(len(doubtful), k) if len(doubtful) else ():
            rows = doubtful[block]
            squares = np.empty((len(rows), k))
            _search(_as_native(self.matrix[rows]), self.squares[rows], centroids, squares)
            yield rows, squares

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


def _as_native(x: sparse.csr_array) -> Any:
    """Returns the matrix as the C++ kernels take it."""
    return backends.native.Csr(
        np.ascontiguousarray(x.data),
        np.ascontiguousarray(x.indices, np.int32),
        np.ascontiguousarray(x.indptr, np.int64),
        x.shape[1],
    )


def _search(
    rows: Any, squares: np.ndarray, centroids: Centroids, distances: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each row's nearest centroid, the squared distance, and a bound on its rounding.

    If `distances` (n, k) is given, it gets all squared distances.
    """
    found = np.empty(len(squares), np.int64), np.empty_like(squares), np.empty_like(squares)
    threads = torch.get_num_threads()
    rows.distances(squares, centroids.table, centroids.squares, *found, distances, threads)
    return found


def unit_centroids(centroids: np.ndarray) -> np.ndarray:
    """Returns the centroids scaled to length 1, with the same rounding as `SparseRows` has."""
    rows = sparse.csr_array(centroids, dtype=np.float64)
    rows.data = _unit_values(rows)
    return np.asarray(rows.toarray(), centroids.dtype)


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
