"""Herding: the rows whose running mean best follows their class's mean."""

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
    not_finite,
    unit_rows,
)


def herd(features: Array, count: int, *, backend: Backend | None = None) -> Array:
    """Up to `count` row indices of `features` (n, d), as int64, in the order they are picked.

    Rows are scaled to unit length. Each pick brings the mean of the picks closest to the mean of
    all rows, and ties go to the lower index. So a smaller count gives a prefix of a larger one.
    """
    x = as_rows(features, "features")
    picks, _ = _herd_groups(x, np.arange(len(x)), np.array([len(x)]), count, backend)
    return torch.from_numpy(picks).to(x.device) if isinstance(features, Tensor) else picks


def herd_by_class(
    features: Array, labels: Array, count: int, *, backend: Backend | None = None
) -> dict[int, Array]:
    """`herd` within each class, in parallel: {label: indices into `features`}, by rising label."""
    x = as_rows(features, "features")
    classes, rows, sizes = _group(as_labels(labels, "labels", len(x)).numpy(force=True))
    picks, counts = _herd_groups(x, rows, sizes, count, backend)
    if not classes:
        return {}
    if isinstance(features, Tensor):
        groups = torch.from_numpy(picks).to(x.device).split(counts.tolist())
        return dict(zip(classes, groups, strict=True))
    ends = counts.cumsum().tolist()
    return {c: picks[a:b] for c, a, b in zip(classes, [0, *ends], ends, strict=False)}


def _group(labels: np.ndarray) -> tuple[list[int], np.ndarray, np.ndarray]:
    """The distinct labels, the rows sorted by label, and each label's number of rows."""
    if len(labels) and (low := int(labels.min())) + 65536 > int(labels.max()):
        offsets = labels - low
        sizes = np.bincount(offsets)
        (present,) = sizes.nonzero()
        small = offsets.astype(np.min_scalar_type(len(sizes) - 1))  # these get a radix sort
        return (present + low).tolist(), small.argsort(kind="stable"), sizes[present]
    classes, sizes = np.unique(labels, return_counts=True)
    return classes.tolist(), labels.argsort(kind="stable"), sizes


def _herd_groups(
    x: Tensor, rows: np.ndarray, sizes: np.ndarray, count: int, backend: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """The picks of consecutive groups of `rows`, joined, and how many each group has."""
    backend = choose_backend(backend, x.device, has_triton=False)
    counts = np.minimum(sizes, min(check_count(count, "count", least=0), len(x)))
    picks = np.empty(counts.sum(), dtype=np.int64)
    if len(x) == 0:
        return picks, counts
    if backend == "native":
        features, threads = to_dlpack(x.cpu().resolve_neg()), torch.get_num_threads()
        bad = backends.native.herd(features, rows, sizes.cumsum(), counts.cumsum(), picks, threads)
        if bad >= 0:
            raise not_finite("features", bad, x.shape)
        return picks, counts
    check_finite(x, "features")
    groups = torch.from_numpy(rows).to(x.device).split(sizes.tolist())
    chosen = [g[herd_torch(x[g], n)] for g, n in zip(groups, counts.tolist(), strict=True)]
    return torch.cat(chosen).numpy(force=True), counts


def herd_torch(features: Tensor, count: int) -> Tensor:
    """The reference: with the residual r = k * mean - (sum of picks), pick k is nearest to r."""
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
