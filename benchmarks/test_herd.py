import limits
import numpy as np
import pytest

import ucl_fast as uf


def usual(unit, count):
    """Recomputes every candidate's mean at each pick."""
    mean, total, picks = unit.mean(0), np.zeros_like(unit[0]), []
    for k in range(1, count + 1):
        gaps = np.square(mean - (total + unit) / k).sum(1)
        gaps[picks] = np.inf
        picks.append(gaps.argmin())
        total += unit[picks[-1]]
    return picks


def tuned(unit, count):
    """One matrix-vector product a pick."""
    mean, taken, picks = unit.mean(0), np.zeros(len(unit), unit.dtype), []
    residual = mean.copy()
    for _ in range(count):
        gains = unit @ residual
        gains += taken
        picks.append(pick := gains.argmax())
        taken[pick] = -np.inf
        residual += mean - unit[pick]
    return picks


def agree(ours, theirs):
    """In float32 a near tie may go the other way, and the class's later picks then differ."""
    assert np.mean([np.array_equal(ours[label], theirs[label]) for label in ours]) >= 0.8


@pytest.mark.parametrize(("n_classes", "count"), [(10, 200), (100, 20)])
def test_herd(compare, n_classes, count):
    rng = np.random.default_rng(0)
    features = np.abs(rng.standard_normal((500 * n_classes, 64), dtype=np.float32))
    labels = rng.permutation(np.arange(len(features)) % n_classes)

    def by_class(loop):
        unit = features / np.sqrt(np.einsum("ij,ij->i", features, features))[:, None]
        groups = labels.astype(np.uint8).argsort(kind="stable").reshape(n_classes, -1)
        return {label: rows[loop(unit[rows], count)] for label, rows in enumerate(groups)}

    compare(
        "Herding, cpu",
        f"{n_classes} classes of 500 x 64, {count} picks",
        lambda: uf.herd_by_class(features, labels, count),
        {"usual NumPy": lambda: by_class(usual), "tuned NumPy": lambda: by_class(tuned)},
        agree,
        features.size * count / limits.multiply_adds_per_second("cpu"),
    )
