import math

import numpy as np
import pytest
from helpers import DATA_KINDS, FLOATS, all_distances, as_double, hard_data, layouts

from ucl_fast.ops.kth_distance import kth_distance


def check(queries, bank, k):
    expected = np.sort(all_distances(queries, bank))[:, k - 1]
    np.testing.assert_allclose(as_double(kth_distance(queries, bank, k)), expected, rtol=1e-4)


def test_worked_case(backend):
    queries, bank = backend.column([0, math.nan, math.inf]), backend.column([3, -1, 2, -1])
    for k, expected in enumerate([1, 1, 4, 9], start=1):
        got = kth_distance(queries, bank, k)
        assert got[0] == expected and got[1:].isnan().all()


@pytest.mark.parametrize("kind", DATA_KINDS)
@pytest.mark.parametrize("seed", range(4))
def test_random_shapes_against_float64(backend, kind, seed):
    rng = np.random.default_rng([seed, len(kind)])
    n, m, d = rng.integers(1, 70), rng.integers(60, 2600), int(np.exp(rng.uniform(0, 5)))
    queries, bank = (backend.tensor(rows, FLOATS[seed]) for rows in hard_data(rng, kind, n, m, d))
    for k in (1, 7, 60, m):
        check(layouts(queries)[k % 3], bank, k)


def test_a_bank_of_duplicates_and_outliers(backend):
    bank = backend.column([5] * 900 + [1] * 3 + [2] * 900 + [1e30])
    for k in (3, 4, 400, 904):
        check(backend.column([0, 4, 1e18]), bank, k)


def test_bad_input(backend):
    with pytest.raises(ValueError, match="at least k = 3 rows"):
        kth_distance(backend.column([0]), backend.column([1, 2]), 3)
    with pytest.raises(ValueError, match="bank has NaN or infinity in row 1"):
        kth_distance(backend.column([0]), backend.column([1, math.nan]), 2)
