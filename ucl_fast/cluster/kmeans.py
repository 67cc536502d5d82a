"""Provides scikit-learn's KMeans estimator on top of this package's kernels."""

import numbers
import warnings
from functools import partial
from typing import Any, Literal, Self

import numpy as np
import torch
from scipy import sparse
from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    ClusterMixin,
    TransformerMixin,
)
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_array, check_is_fitted, validate_data
from torch import Tensor

from ucl_fast.ops.assign import assign, squared_distances
from ucl_fast.ops.backends import Backend, choose_backend
from ucl_fast.ops.devices import widest_float
from ucl_fast.ops.inputs import (
    Array,
    as_rows,
    check_count,
    check_finite,
    like,
    result_dtype,
    row_blocks,
    unit_rows,
)
from ucl_fast.ops.kmeans.dense import as_weights, fit_kmeans
from ucl_fast.ops.kmeans.sparse import fit_sparse_kmeans
from ucl_fast.ops.kmeans.sparse_distances import SparseRows

# The default is a single run, so its start matters. Each centre gets twice scikit-learn's trials.
_SEEDING_EFFORT = 2


class KMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    """K-means with scikit-learn's parameters, defaults, attributes and methods.

    It also takes tensors, and what it fits on a tensor is a tensor on the same device. A SciPy
    sparse matrix stays sparse, and always runs in C++. There a row that shares no column with
    any starting centroid is a tie, so its first cluster may differ from a dense fit's.

    From the same start it finds scikit-learn's clusters, with two exceptions: near ties are decided
    exactly, and an empty cluster never takes another cluster's only row. The seeding uses other
    random numbers, so the same seed gives other clusters.

    Args:
        n_clusters: The number of clusters.
        init: "k-means++", "random", the starting centres (n_clusters, d), or a function `init(X,
            n_clusters, random_state)` that returns them.
        n_init: The number of runs, of which the one with the lowest inertia is kept. "auto" is 1
            for "k-means++" or given centres, and 10 otherwise.
        max_iter: The most iterations in one run.
        tol: The movement of the centres, relative to the data's variance, at which a run stops.
        verbose: If not 0, one line is printed after the fit.
        random_state: A seed or a `RandomState`. None draws a fresh seed; NumPy's global generator
            is never used.
        copy_x: Has no effect, since the input is never changed.
        algorithm: "lloyd" or "elkan". They run the same code, and so give the same clusters.
        metric: "euclidean", or "cosine" for spherical K-means: rows and centres then have unit
            length, and distances are those between the unit vectors.
        backend: "auto", "triton", "native" or "torch". None reads `UCL_FAST_BACKEND`, and otherwise
            means "auto".

    Attributes:
        cluster_centers_: The centres (n_clusters, d).
        labels_: Each row's cluster, as an int32 array or an int64 tensor.
        inertia_: The weighted sum of squared distances from the rows to their centres.
        n_iter_: The number of iterations in the best run.

    Examples:
        >>> import ucl_fast as uf
        >>> x = [[0.0, 0.0], [0.0, 2.0], [10.0, 0.0], [10.0, 2.0]]
        >>> model = uf.KMeans(2, random_state=0).fit(x)
        >>> sorted(model.cluster_centers_.tolist())
        [[0.0, 1.0], [10.0, 1.0]]
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        n_init: int | Literal["auto"] = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        verbose: int = 0,
        random_state: Any = None,
        copy_x: bool = True,
        algorithm: str = "lloyd",
        metric: Literal["euclidean", "cosine"] = "euclidean",
        backend: Backend | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.verbose = verbose
        self.random_state = random_state
        self.copy_x = copy_x
        self.algorithm = algorithm
        self.metric = metric
        self.backend = backend

    def fit(self, X: Array, y: Any = None, sample_weight: Array | None = None) -> Self:
        """Finds the clusters. It warns if there are fewer distinct ones than `n_clusters`.

        Args:
            X: The rows (n, d), as an array, a tensor, a DataFrame or a SciPy sparse matrix.
            y: Ignored, as in scikit-learn.
            sample_weight: A weight for each row, or one for all. None weighs them alike.

        Returns:
            This estimator, fitted.

        Raises:
            ValueError: If a parameter is out of range, `X` holds NaN or infinity or has fewer rows
                than clusters, or `X` is sparse and the backend is "triton".
            TypeError: If a parameter has the wrong type.
        """
        if self.algorithm not in ("lloyd", "elkan"):
            raise ValueError(f"algorithm is {self.algorithm!r}; expected 'lloyd' or 'elkan'")
        x = self._rows(X, reset=True)
        n, is_sparse = x.shape[0], sparse.issparse(x)
        if n < check_count(self.n_clusters, "n_clusters"):
            raise ValueError(f"n_samples={n} should be >= n_clusters={self.n_clusters}")
        if self.algorithm == "elkan" and self.n_clusters == 1:
            message = "with n_clusters=1, algorithm='elkan' has no distances to skip"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        seed, weights = self._seed(), self._weights(sample_weight, n)
        starts = self._starts(x if is_sparse else like(x, X), seed)
        run = fit_sparse_kmeans if is_sparse else partial(fit_kmeans, backend=self.backend)
        fits = (
            run(
                x,
                self.n_clusters,
                init=init,
                n_init=n_init,
                max_iter=self.max_iter,
                tol=self.tol,
                seed=seed,
                sample_weight=weights,
                metric=self.metric,
                seeding_effort=_SEEDING_EFFORT,
            )
            for init, n_init in starts
        )
        best, n_distinct = min(fits, key=lambda fit: float(fit[0].inertia))
        if n_distinct < self.n_clusters:
            warnings.warn(
                f"Number of distinct clusters ({n_distinct}) found smaller than n_clusters "
                f"({self.n_clusters}); X may have too few distinct rows",
                ConvergenceWarning,
                stacklevel=2,
            )
        self.cluster_centers_ = like(torch.as_tensor(best.centroids), X)
        self.labels_ = _as_labels(torch.as_tensor(best.labels), X)
        self.inertia_, self.n_iter_ = float(best.inertia), int(best.n_iter)
        self._n_features_out, self._n_init = self.n_clusters, sum(runs for _, runs in starts)
        if self.verbose:
            runs = f", the best of {self._n_init} runs" if self._n_init > 1 else ""
            print(f"K-means: inertia {self.inertia_:.6g} after {self.n_iter_} iterations{runs}.")
        return self

    def fit_predict(self, X: Array, y: Any = None, sample_weight: Array | None = None) -> Array:
        """Finds the clusters, as `fit` does, and labels the same rows.

        Args:
            X: The rows (n, d), as an array, a tensor, a DataFrame or a SciPy sparse matrix.
            y: Ignored, as in scikit-learn.
            sample_weight: A weight for each row, or one for all. None weighs them alike.

        Returns:
            Each row's cluster.
        """
        return self.fit(X, sample_weight=sample_weight).labels_

    def fit_transform(self, X: Array, y: Any = None, sample_weight: Array | None = None) -> Array:
        """Finds the clusters, as `fit` does, and measures the same rows against their centres.

        Args:
            X: The rows (n, d), as an array, a tensor, a DataFrame or a SciPy sparse matrix.
            y: Ignored, as in scikit-learn.
            sample_weight: A weight for each row, or one for all. None weighs them alike.

        Returns:
            The distance from each row to each centre, (n, n_clusters).
        """
        return self.fit(X, sample_weight=sample_weight).transform(X)

    def predict(self, X: Array) -> Array:
        """Assigns rows to the nearest centres.

        Args:
            X: Rows (n, d) with the features that `fit` was given.

        Returns:
            The index of each row's nearest centre.

        Raises:
            NotFittedError: If `fit` has not been called.
            ValueError: If `X` has another number of features, or holds NaN or infinity.
        """
        return _as_labels(self._nearest(X)[0], X)

    def score(self, X: Array, y: Any = None, sample_weight: Array | None = None) -> float:
        """Measures how well the centres fit these rows. Higher is better.

        Args:
            X: The rows (n, d), as an array, a tensor, a DataFrame or a SciPy sparse matrix.
            y: Ignored, as in scikit-learn.
            sample_weight: A weight for each row, or one for all. None weighs them alike.

        Returns:
            Minus the weighted sum of squared distances to the nearest centres.

        Raises:
            NotFittedError: If `fit` has not been called.
            ValueError: If `X` has another number of features, or holds NaN or infinity.
        """
        distances = self._nearest(X)[1][:, None]
        weights = as_weights(self._weights(sample_weight, len(distances)), distances)
        wide = distances[:, 0].to(widest_float(distances))
        return -float((wide if weights is None else wide * weights[0]).sum())

    def transform(self, X: Array) -> Array:
        """Measures the distances from rows to all centres.

        Args:
            X: Rows (n, d) with the features that `fit` was given.

        Returns:
            The distance from each row to each centre, (n, n_clusters).

        Raises:
            NotFittedError: If `fit` has not been called.
            ValueError: If `X` has another number of features, or holds NaN or infinity.
        """
        x, centres = self._rows_and_centres(X)
        if isinstance(x, SparseRows):
            squares = x.squared_distances(centres)
            return np.sqrt(squares, out=squares).astype(x.dtype, copy=False)
        check_finite(x, "X")
        wide = widest_float(x)
        distances = x.new_empty(len(x), len(centres), dtype=result_dtype(x.dtype))
        for rows in row_blocks(len(x), max(centres.shape)):
            distances[rows] = squared_distances(x[rows].to(wide), centres.to(wide)).sqrt()
        return like(distances, X)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "cluster_centers_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        tags.input_tags.sparse = True
        return tags

    def _rows(self, X: Array, *, reset: bool) -> Array:
        """Validates `X`, and returns it as a tensor or a CSR matrix.

        NaN is not looked for here, since the kernels find it as they read.
        """
        if isinstance(X, Tensor):
            x = as_rows(X, "X")
            validate_data(self, x, reset=reset, skip_check_array=True)
            return x
        types = [np.float64, np.float32, np.float16]
        x = validate_data(
            self, X, reset=reset, accept_sparse="csr", dtype=types, ensure_all_finite=False
        )
        if not sparse.issparse(x):
            return as_rows(x, "X")
        if self.backend == "triton":
            raise ValueError(
                f"backend {self.backend!r} cannot run: it reads dense rows, and X is sparse; "
                "expected backend=None"
            )
        choose_backend(self.backend or "torch", torch.device("cpu"))  # It refuses an unknown name.
        return x

    def _rows_and_centres(self, X: Array) -> tuple[Tensor | SparseRows, Any]:
        """Returns the rows in the fitted metric, and the centres in a form that matches them."""
        check_is_fitted(self)
        x, unit = self._rows(X, reset=False), self.metric == "cosine"
        centres = as_rows(self.cluster_centers_, "cluster_centers_")
        if isinstance(x, Tensor):
            return unit_rows(x) if unit else x, centres.to(x.device)
        rows = SparseRows(x, "X", unit=unit)
        return rows, rows.narrow_centroids(centres.numpy(force=True), "cluster_centers_")

    def _nearest(self, X: Array) -> tuple[Tensor, Tensor]:
        """Returns each row's nearest centre, and the squared distance to it."""
        x, centres = self._rows_and_centres(X)
        if isinstance(x, SparseRows):
            found = x.nearest(centres)
            return torch.from_numpy(found[0]), torch.from_numpy(found[1])
        labels, distances = assign(x, centres, backend=self.backend)
        if not distances.isfinite().all():
            check_finite(x, "X")
        return labels, distances

    def _weights(self, sample_weight: Array | None, n_rows: int) -> Array | None:
        if sample_weight is None or isinstance(sample_weight, Tensor):
            return sample_weight
        if isinstance(sample_weight, numbers.Real):
            return np.full(n_rows, sample_weight)
        return check_array(sample_weight, ensure_2d=False, input_name="sample_weight")

    def _seed(self) -> int | None:
        if isinstance(self.random_state, np.random.RandomState):
            return int(self.random_state.randint(2**31 - 1))
        if self.random_state is None:
            return None
        return check_count(self.random_state, "random_state", least=0)

    def _starts(self, X: Array, seed: int | None) -> list[tuple[Any, int]]:
        """Returns the `init` and `n_init` for each call of the K-means operation."""
        init, auto = self.init, isinstance(self.n_init, str) and self.n_init == "auto"
        n_init = 10 if auto else check_count(self.n_init, "n_init")
        if callable(init):
            state = np.random.RandomState(seed)
            return [
                (_dense(init(X, self.n_clusters, random_state=state)), 1) for _ in range(n_init)
            ]
        if isinstance(init, str):
            return [(init, 1 if auto and init == "k-means++" else n_init)]
        if not auto and n_init != 1:
            message = f"init gives the only start, so there is one run and not n_init={n_init}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return [(_dense(init), 1)]


def _dense(centres: Any) -> Array:
    return centres.toarray() if sparse.issparse(centres) else centres


def _as_labels(labels: Tensor, given: Array) -> Array:
    """Returns int64 labels for a tensor, as torch indexes with, and else scikit-learn's int32."""
    return labels if isinstance(given, Tensor) else like(labels.to(torch.int32), given)
