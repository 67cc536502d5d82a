"""Times the choice of exemplars by herding beside two NumPy loops."""

import limits
import numpy as np
import pytest

import ucl_fast as uf


def herd_as_usual(unit, count):
    """Recomputes every candidate's mean at each pick."""
    mean, total, picks = unit.mean(0), np.zeros_like(unit[0]), []
    for k in range(1, count + 1):
        gaps = np.square(mean - (total + unit) / k).sum(1)
        gaps[picks] = np.inf
        picks.append(gaps.argmin())
        total += unit[picks[-1]]
    return picks


def herd_tuned(unit, count):
    """Needs one matrix-vector product for each pick."""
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
    """Allows a few classes to differ, since in float32 one near tie changes all later picks."""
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
        "Herding",
        f"{n_classes} classes of 500 x 64, {count} picks",
        lambda: uf.herd_by_class(features, labels, count),
        {
            "usual NumPy": lambda: by_class(herd_as_usual),
            "tuned NumPy": lambda: by_class(herd_tuned),
        },
        agree,
        features.size * count / limits.multiply_adds_per_second("cpu"),
    )
