"""Declares the C++ kernels in `csrc/`, whose `api.h` describes the arguments.

Arrays are NumPy arrays or DLPack capsules, and outputs are filled in place. Only what guards
memory is checked here; `ucl_fast.ops` checks the user's input.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

_Array: TypeAlias = Any

def supported_isas() -> list[str]:
    """Returns the instruction sets that this processor can run, the best first."""

def active_isa() -> str: ...
def set_isa(name: str) -> None:
    """Makes all later calls use the kernels of this instruction set."""

def scores(
    logits: _Array,
    temperatures: Sequence[float],
    in_double: bool,
    out: Sequence[_Array | None],
    argmax: _Array | None,
    threads: int,
) -> None: ...
def everyday_scores(
    logits: _Array, kinds: tuple[int, ...], temperature: float, threads: int
) -> list[_Array] | None:
    """Returns new float32 scores, or None unless the call is valid and on the default backend."""

def task_confidence(
    logits: _Array, weight_norms: _Array, task_ends: _Array, out: _Array, threads: int
) -> None: ...
def assign(
    points: _Array, centroids: _Array, labels: _Array, distances: _Array, threads: int
) -> tuple[bool, bool]:
    """Fills the outputs. Returns whether all centroids are finite, and whether it pruned."""

def generalised_entropy(
    logits: _Array, largest: _Array, gamma: float, out: _Array, threads: int
) -> None: ...
def shape(rows: _Array, kept: _Array, rule: int, out: _Array, threads: int) -> None: ...
def ranked(rows: _Array, ranks: _Array, out: _Array, threads: int) -> None:
    """Fills `out` with each row's values of the given ranks. Rank 1 is the largest."""

def bank_bytes(count: int, features: int, coarse: bool) -> int:
    """Returns the size of the memory that `prepare_bank` fills."""

def prepare_bank(
    bank: _Array, ids: _Array, cosine: bool, coarse: bool, prepared: _Array, threads: int
) -> bool:
    """Encodes the rows `ids` into `prepared`, and returns whether all are finite."""

def neighbours(
    bank: _Array,
    ids: _Array,
    cosine: bool,
    coarse: bool,
    prepared: _Array,
    queries: _Array,
    at: _Array,
    others_only: bool,
    indices: _Array,
    distances: _Array,
    threads: int,
) -> int:
    """Merges the bank into the lists of the queries `at`, and counts the exact distances."""

class Csr:
    """Holds a sparse matrix of float64 values, int32 columns and int64 starts of rows."""

    def __init__(self, values: _Array, columns: _Array, starts: _Array, width: int) -> None: ...
    def squares(self, squares: _Array, threads: int) -> bool:
        """Fills each row's sum of squared values, and returns whether a row repeats a column."""

    def distances(
        self,
        row_squares: _Array,
        table: _Array,
        centroid_squares: _Array,
        labels: _Array,
        least: _Array,
        errors: _Array,
        all: _Array | None,
        threads: int,
    ) -> None: ...
    def means(
        self,
        labels: _Array,
        weights: _Array,
        spherical: bool,
        in_float: bool,
        table: _Array,
        centroid_squares: _Array,
        shifts: _Array,
        threads: int,
    ) -> None: ...

class Descent:
    """Holds an approximate neighbour graph while NN-descent builds it."""

    def __init__(self, rows: _Array, cosine: bool, threads: int) -> None: ...
    def widen(self, width: int) -> None:
        """Makes room for `width` links for each row, a multiple of 16."""

    def plant(self, n_trees: int) -> None:
        """Grows random trees, and compares the rows within each leaf."""

    def descend(self) -> None:
        """Compares each row's neighbours with one another, once."""

    def measure(self, at: _Array, indices: _Array, distances: _Array) -> None:
        """Fills the lists of the rows `at` from their nearest links, with exact distances."""

def kmeans(
    points: _Array,
    weights: _Array | None,
    starts: _Array | None,
    draws: _Array | None,
    n_clusters: int,
    n_runs: int,
    max_iter: int,
    tol: float,
    spherical: bool,
    centroids: _Array,
    labels: _Array,
    inertia: _Array,
    n_iter: _Array,
    threads: int,
) -> list[int]:
    """Returns the first row not finite or -1, the fewest filled clusters, and the pruned passes."""

def herd(
    features: _Array, rows: _Array, row_ends: _Array, pick_ends: _Array, picks: _Array, threads: int
) -> int:
    """Fills `picks`, and returns the first row that is not finite, or -1."""

def convolve(
    x: _Array,
    filters: _Array,
    bias: _Array | None,
    shortcut: _Array | None,
    relu: bool,
    y: _Array,
    y_grad: _Array | None,
    filters_grad: _Array | None,
    threads: int,
) -> None: ...
def batch_norm(
    x: _Array,
    shortcut: _Array | None,
    weight: _Array,
    bias: _Array,
    running_mean: _Array,
    running_var: _Array,
    momentum: float,
    eps: float,
    relu: bool,
    y: _Array,
    statistics: _Array,
    threads: int,
) -> None: ...
def batch_norm_gradients(
    y_grad: _Array,
    x: _Array,
    y: _Array | None,
    statistics: _Array,
    weight: _Array,
    x_grad: _Array,
    shortcut_grad: _Array | None,
    weight_grad: _Array,
    bias_grad: _Array,
    threads: int,
) -> None: ...
