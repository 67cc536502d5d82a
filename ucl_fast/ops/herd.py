"""Selects exemplars by herding: the rows whose running mean best follows their class's mean."""

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from ucl_fast.ops import backends
from ucl_fast.ops.backends import Backend, choose_backend
from ucl_fast.ops.devices import widest_float
from ucl_fast.ops.inputs import (
    Array,
    as_labels,
    as_rows,
    check_count,
    check_finite,
    not_finite_error,
    unit_rows,
)


def herd(features: Array, count: int, *, backend: Backend | None = None) -> Array:
    """Selects up to `count` rows whose mean is close to the mean of all rows.

    Rows are scaled to unit length. Each pick brings the mean of the picks closest to the mean of
    all rows, and ties go to the lower index. So a smaller count gives a prefix of a larger one. The
    picks are those that float64 makes.

    Args:
        features: The rows of one class, (n, d).
        count: How many rows to pick, from 0. With fewer rows than that, all are picked.
        backend: "auto", "native", "triton" or "torch". None takes `UCL_FAST_BACKEND`, or "auto".
            There is no Triton kernel: rows on a GPU are herded in C++, on a copy.

    Returns:
        The int64 row indices in the order they were picked, as a tensor if `features` is one and as
        a NumPy array otherwise.

    Raises:
        ValueError: `features` is not (n, d) or has a row that is not finite, `count` is negative,
            or the backend cannot run.
        TypeError: `features` is not a dense array of real numbers, or `count` is not an integer.

    Examples:
        >>> import torch
        >>> import ucl_fast as uf
        >>> uf.herd(torch.tensor([[1.0, 0.0], [1.0, 1.0], [0.0, 1.0]]), 2)
        tensor([1, 0])
    """
    x = as_rows(features, "features")
    picks, _ = _herd_groups(x, np.arange(len(x)), np.array([len(x)]), count, backend)
    return torch.from_numpy(picks).to(x.device) if isinstance(features, Tensor) else picks


def herd_by_class(
    features: Array, labels: Array, count: int, *, backend: Backend | None = None
) -> dict[int, Array]:
    """Selects up to `count` rows of each class by `herd`, with the classes in parallel.

    Args:
        features: The rows of all classes, (n, d).
        labels: An integer class for each row, (n,).
        count: How many rows to pick from each class. A smaller class gives all its rows.
        backend: The implementation to run, as for `herd`.

    Returns:
        A dict from each label, in rising order, to int64 indices into `features` in the order they
        were picked. These are tensors if `features` is one, and NumPy arrays otherwise.

    Raises:
        ValueError: A shape is wrong, a row is not finite, `count` is negative, or the backend
            cannot run.
        TypeError: `features` are not real numbers, or `labels` or `count` are not integers.

    Examples:
        >>> import torch
        >>> import ucl_fast as uf
        >>> features = torch.tensor([[1.0, 0.0], [1.0, 1.0], [0.0, 1.0], [-1.0, 0.0]])
        >>> uf.herd_by_class(features, torch.tensor([7, 7, 7, 2]), 1)
        {2: tensor([3]), 7: tensor([1])}
    """
    x = as_rows(features, "features")
    classes, rows, sizes = _group_by_label(as_labels(labels, "labels", len(x)).numpy(force=True))
    picks, counts = _herd_groups(x, rows, sizes, count, backend)
    if not classes:
        return {}
    if isinstance(features, Tensor):
        groups = torch.from_numpy(picks).to(x.device).split(counts.tolist())
        return dict(zip(classes, groups, strict=True))
    ends = counts.cumsum().tolist()
    return {c: picks[a:b] for c, a, b in zip(classes, [0, *ends], ends, strict=False)}


def _group_by_label(labels: np.ndarray) -> tuple[list[int], np.ndarray, np.ndarray]:
    """Returns the distinct labels, the row indices sorted by label, and each label's count."""
    if len(labels) and (low := int(labels.min())) + 65536 > int(labels.max()):
        offsets = labels - low
        sizes = np.bincount(offsets)
        (present,) = sizes.nonzero()
        small = offsets.astype(np.min_scalar_type(len(sizes) - 1))  # NumPy radix-sorts small types
        return (present + low).tolist(), small.argsort(kind="stable"), sizes[present]
    classes, sizes = np.unique(labels, return_counts=True)
    return classes.tolist(), labels.argsort(kind="stable"), sizes


def _herd_groups(
    x: Tensor, rows: np.ndarray, sizes: np.ndarray, count: int, backend: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """Herds consecutive groups of `rows`. Returns all picks, joined, and each group's number."""
    backend = choose_backend(backend, x.device, has_triton=False)
    counts = np.minimum(sizes, min(check_count(count, "count", least=0), len(x)))
    picks = np.empty(counts.sum(), dtype=np.int64)
    if len(x) == 0:
        return picks, counts
    if backend == "native":
        features, threads = to_dlpack(x.cpu().resolve_neg()), torch.get_num_threads()
        bad_row = backends.native.herd(
            features, rows, sizes.cumsum(), counts.cumsum(), picks, threads
        )
        if bad_row >= 0:
            raise not_finite_error("features", bad_row, x.shape)
        return picks, counts
    check_finite(x, "features")
    groups = torch.from_numpy(rows).to(x.device).split(sizes.tolist())
    chosen = [g[herd_torch(x[g], n)] for g, n in zip(groups, counts.tolist(), strict=True)]
    return torch.cat(chosen).numpy(force=True), counts


def herd_torch(features: Tensor, count: int) -> Tensor:
    """Herds one class in float64. This is the reference.

    With the residual r = k * mean - (sum of the earlier picks), pick k is the row nearest to r.
    """
    unit = unit_rows(features.to(widest_float(features)))
    mean, bonus = unit.mean(0), -0.5 * unit.square().sum(1)
    residual = torch.zeros_like(mean)
    picks = features.new_empty(count, dtype=torch.int64)
    for k in range(count):
        residual += mean
        gains = unit @ residual + bonus
        tied = gains >= gains.max() - 1e-12 * (1 + residual.norm())  # rounding must not break a tie
        picks[k] = pick = tied.int().argmax()
        bonus[pick] = -torch.inf
        residual -= unit[pick]
    return picks
