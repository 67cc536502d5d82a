"""scikit-learn's KMeans, on our kernels."""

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

# The default is a single run, so its start matters: twice scikit-learn's trials for each centre.
_SEEDING_EFFORT = 2


class KMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    """K-means with scikit-learn's parameters, attributes and methods.

    It also takes tensors, and what it fits on a tensor is a tensor on the same device. A SciPy
    sparse matrix stays sparse, and runs on SciPy's products.

    Args:
        random_state: None draws a fresh seed; NumPy's global generator is never used.
        verbose: Prints one line after the fit.
        copy_x: The input is never changed, whatever this says.
        algorithm: "lloyd" and "elkan" run the same code, and so give the same clusters.
        metric: "cosine" is spherical K-means: rows and centres have unit length, and distances are
            those between the unit vectors.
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
                x, self.n_clusters, init, n_init, self.max_iter, self.tol, seed, weights,
                self.metric, seeding_effort=_SEEDING_EFFORT,
            )
            for init, n_init in starts
        )  # fmt: skip
        best, found = min(fits, key=lambda fit: float(fit[0].inertia))
        if found < self.n_clusters:
            warnings.warn(
                f"Number of distinct clusters ({found}) found smaller than n_clusters "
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
        return self.fit(X, sample_weight=sample_weight).labels_

    def fit_transform(self, X: Array, y: Any = None, sample_weight: Array | None = None) -> Array:
        return self.fit(X, sample_weight=sample_weight).transform(X)

    def predict(self, X: Array) -> Array:
        """The index of each row's nearest centre."""
        return _as_labels(self._nearest(X)[0], X)

    def score(self, X: Array, y: Any = None, sample_weight: Array | None = None) -> float:
        """Minus the weighted sum of squared distances to the nearest centres."""
        distances = self._nearest(X)[1][:, None]
        weights = as_weights(self._weights(sample_weight, len(distances)), distances)
        wide = distances[:, 0].to(widest_float(distances))
        return -float((wide if weights is None else wide * weights[0]).sum())

    def transform(self, X: Array) -> Array:
        """The distance from each row to each centre, (n, n_clusters)."""
        x, centres = self._rows_and_centres(X)
        if isinstance(x, SparseRows):
            return x.distances(centres, x.dtype)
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
        """The kernels find NaN as they read, so scikit-learn need not look for it."""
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
        if self.backend in ("native", "triton"):
            raise ValueError(
                f"backend {self.backend!r} cannot run: it reads dense rows, and X is sparse; "
                "expected backend=None"
            )
        choose_backend(self.backend or "torch", torch.device("cpu"))  # refuses an unknown name
        return x

    def _rows_and_centres(self, X: Array) -> tuple[Tensor | SparseRows, Any]:
        check_is_fitted(self)
        x, unit = self._rows(X, reset=False), self.metric == "cosine"
        centres = as_rows(self.cluster_centers_, "cluster_centers_")
        if isinstance(x, Tensor):
            return unit_rows(x) if unit else x, centres.to(x.device)
        rows = SparseRows(x, "X", unit=unit)
        return rows, rows.narrowed(centres.numpy(force=True), "cluster_centers_")

    def _nearest(self, X: Array) -> tuple[Tensor, Tensor]:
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
        """(init, n_init) for each call of the kernel."""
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
    """torch indexes with int64, and scikit-learn answers in int32."""
    return labels if isinstance(given, Tensor) else like(labels.to(torch.int32), given)
