import copy
import math
import pickle

import numpy as np
import pytest
import torch
from helpers import DATA_KINDS, FLOATS, all_distances, as_double, hard_data, layouts, numpy_layouts

import ucl_fast as uf
from ucl_fast.ops.backends import native
from ucl_fast.ops.neighbours import ivf, running_search


def unit(rows):
    rows = as_double(rows)
    rows = rows / np.abs(rows).max(1, keepdims=True)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def check(queries, k, bank=None, metric="euclidean"):
    """Compares with float64 by the distances to the chosen rows, so that ties pass."""
    indices, distances = uf.neighbours(queries, k, bank, metric=metric)
    pair = queries, queries if bank is None else bank
    everything = all_distances(*(map(unit, pair) if metric == "cosine" else pair))
    if bank is None:
        np.fill_diagonal(everything, np.inf)
    expected, found = np.sort(everything)[:, :k], np.array(indices.tolist())
    floor = 1e-30 * (metric == "cosine")  # the reference's own rounding of parallel rows
    np.testing.assert_allclose(np.take_along_axis(everything, found, 1), expected, 1e-4, floor)
    np.testing.assert_allclose(as_double(distances), expected, 1e-4, floor)
    assert all(len(set(row)) == k for row in found)
    return found.tolist()


def clustered(n, d=24, classes=60, seed=0):
    rng = np.random.default_rng(seed)
    means = np.random.default_rng(0).normal(size=(classes, d))
    return (means[rng.integers(classes, size=n)] + 0.6 * rng.normal(size=(n, d))).astype("f4")


def test_worked_case(backend):
    queries, bank = backend.column([0, math.nan, math.inf]), backend.column([3, -1, 2, -1, 1])
    indices, distances = uf.neighbours(queries, 4, bank)
    assert (indices[0].tolist(), distances[0].tolist()) == ([1, 3, 4, 2], [1, 1, 1, 4])
    assert distances[1:].isnan().all() and 0 <= indices.min() <= indices.max() < 5
    assert indices.dtype == torch.int64 and distances.device == queries.device


def test_with_no_bank_a_row_finds_its_copies_and_not_itself(backend):
    assert check(backend.column([7, 7, 0, 7]), 2) == [[1, 3], [0, 3], [0, 1], [0, 1]]


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("copies", [8, 300])
def test_of_equal_rows_the_first_are_the_nearest(backend, metric, dtype, copies):
    generator = torch.Generator().manual_seed(0)
    queries, row = (torch.randn(n, 384, generator=generator, dtype=dtype) for n in (20, 1))
    queries, bank = queries[: 160 // copies + 1].to(backend.device), row.repeat(copies, 1)
    indices, distances = uf.neighbours(queries, 2, bank.to(backend.device), metric=metric)
    assert indices.tolist() == [[0, 1]] * len(queries) and torch.equal(*distances.T)


def test_cosine_is_two_minus_twice_the_cosine(backend):
    bank = backend.tensor([[-1, 0], [0, 0], [1e-30, 0], [1e30, 3e30], [-1, 3]])
    indices, distances = uf.neighbours(backend.tensor([[5, 0], [0, 0]]), 5, bank, metric="cosine")
    assert indices.tolist() == [[2, 3, 1, 4, 0], [0, 1, 2, 3, 4]]
    side = 2 / math.sqrt(10)
    expected = [[0, 2 - side, 2, 2 + side, 4], [2] * 5]
    np.testing.assert_allclose(as_double(distances), expected, rtol=1e-6)


@pytest.mark.parametrize("kind", DATA_KINDS)
@pytest.mark.parametrize("seed", range(4))
def test_random_shapes_against_float64(backend, kind, seed):
    rng = np.random.default_rng([seed, len(kind)])
    n, m, d = rng.integers(1, 70), rng.integers(60, 2600), int(np.exp(rng.uniform(0, 5)))
    if backend.emulated:
        n, m = n // 14 + 1, m // 8 + 60
    queries, bank = (backend.tensor(rows, FLOATS[seed]) for rows in hard_data(rng, kind, n, m, d))
    for k in (1, 7, 60, m):
        check(layouts(queries)[k % 3], k, layouts(bank)[seed % 3])
    check(queries, 2, bank, "cosine")
    check(bank[: 20 if backend.emulated else 500], 9, metric="cosine" if seed % 2 else "euclidean")


def test_a_large_bank_that_is_sorted(backend):
    bank = clustered(17_000, 8)
    bank = backend.tensor(bank[bank[:, 0].argsort()])
    check(bank[:: 1000 if backend.emulated else 100] + 0.01, 2, bank)


def test_many_queries(backend):
    rows = backend.tensor(clustered(300 if backend.emulated else 5000))
    check(rows[20:], 1, rows[:20])


def test_a_bank_of_duplicates_and_outliers(backend):
    copies = 90 if backend.emulated else 900
    bank = backend.column([5] * copies + [1] * 3 + [2] * copies + [1e30])
    for k in (3, 4, copies + 4):
        found = check(backend.column([0, 4, 1e18]), k, bank)
    assert found[1][:copies] == list(range(copies))


@pytest.mark.parametrize("scale", [1e-30, 1e25])
def test_indices_are_right_where_squares_leave_float32(backend, scale):
    queries, bank = backend.column([0.9, 3.1]) * scale, backend.column([3, 1, 2]) * scale
    assert uf.neighbours(queries, 2, bank)[0].tolist() == [[1, 2], [0, 2]]


def test_mixed_types_compute_in_the_wider(backend):
    close, one = backend.column([1 - 3e-9, 1 + 1e-9], torch.float64), backend.column([1, 1.5])
    assert check(one.half(), 1, close) == [[1], [1]]
    assert uf.neighbours(close, 1, one)[1].dtype == torch.float64 and check(close, 1, one)


def test_a_bank_in_parts_and_progress(backend, monkeypatch):
    monkeypatch.setattr(running_search, "_PART_VALUES", {"cpu": 1, "other": 1})
    rows, calls = backend.tensor(clustered(2100, 4)), []
    queries = rows[: 20 if backend.emulated else 300] + 0.1
    check(queries, 3, rows)
    uf.neighbours(queries, 1, rows, progress=lambda *state: calls.append(state))
    assert len(calls) == 3 and calls == sorted(calls) and calls[-1] == (len(queries) * 2100,) * 2


def test_the_same_bits_on_any_threads(set_threads):
    rows = clustered(3000).round()  # with many ties
    answers = []
    for threads in (1, 2, 5):
        set_threads(threads)
        answers.append([*uf.neighbours(rows, 12), *uf.neighbours(rows[:3], 12, rows)])
    assert all(
        np.array_equal(*pair) for other in answers for pair in zip(answers[0], other, strict=True)
    )


def test_numpy_arrays_and_no_queries():
    rows = clustered(50)
    for view in numpy_layouts(rows):
        indices = uf.neighbours(view, 2, view)[0]
        assert isinstance(indices, np.ndarray) and indices.tolist() == check(rows, 2, rows)
    assert uf.neighbours(rows[:0], 3, rows)[0].shape == (0, 3)


@pytest.fixture
def prepared(monkeypatch):
    """Returns a list that records whether each preparation of a bank used int8 codes."""
    calls, prepare = [], native.prepare_bank
    monkeypatch.setattr(native, "prepare_bank", lambda *a: calls.append(a[3]) or prepare(*a))
    return calls


def test_a_neighbour_bank_is_prepared_once_for_each_metric(prepared):
    rows = clustered(500)
    bank = uf.NeighbourBank(rows)
    for metric in ("euclidean", "cosine") * 3:
        found = uf.neighbours(rows[:4], 3, bank, metric=metric)
    assert len(prepared) == 2
    for twin in (pickle.loads(pickle.dumps(bank)), copy.deepcopy(bank), rows):
        np.testing.assert_array_equal(uf.neighbours(rows[:4], 3, twin, metric="cosine"), found)


@pytest.mark.parametrize("name", ["KNN", "MeanAndNeighbour"])
def test_a_detector_prepares_its_bank_once_a_fit(prepared, name):
    detector = getattr(uf.detectors, name)(None, 3)
    for fits, rows in enumerate([clustered(300), clustered(300, seed=1)], 1):
        detector.fit_features(rows, np.arange(300) % 3)
        scores = [detector.predict_features(rows[:2] + 0.1) for _ in range(3)]
        assert len(prepared) == fits and np.array_equal(scores[0], scores[2])


def test_tight_classes_change_to_the_finer_codes(prepared):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(3, 64))[np.arange(3000) % 3] + rng.normal(size=(3000, 64)) / 20
    bank = uf.NeighbourBank(rows)
    first, second = (uf.neighbours(rows[:50], 5, bank) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert prepared == [True, False][: 1 + (native.active_isa() != "portable")]


def recall(found, exact):
    return (found[:, :, None] == exact[:, None, :]).any(2).mean()


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_the_approximate_graph(metric, set_threads):
    rows, calls = clustered(20_000), []
    indices, distances = uf.neighbours(
        rows, 10, metric=metric, exact=False, progress=lambda *state: calls.append(state)
    )
    assert 0.95 <= recall(indices, uf.neighbours(rows, 10, metric=metric)[0]) < 1
    x = unit(rows) if metric == "cosine" else as_double(rows)
    np.testing.assert_allclose(distances, np.square(x[:, None] - x[indices]).sum(2), rtol=1e-4)
    assert (np.diff(distances) >= 0).all() and (indices != np.arange(len(rows))[:, None]).all()
    assert calls[-1] == (len(rows), len(rows))
    set_threads(3)
    np.testing.assert_array_equal(uf.neighbours(rows, 10, metric=metric, exact=False)[0], indices)


@pytest.mark.parametrize("isa", native.supported_isas())
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_the_graph_by_descent(isa, metric, monkeypatch, set_threads, request):
    """Cells are made to look costly, so that a small graph takes this path."""
    request.addfinalizer(lambda: native.set_isa(native.supported_isas()[0]))
    native.set_isa(isa)
    real, outcomes = ivf.search_by_descent, []

    def descend(search, sample, farthest, _, progress):
        outcomes.append(real(search, sample, farthest, 1e6, progress))
        return outcomes[-1]

    monkeypatch.setattr(ivf, "search_by_descent", descend)
    monkeypatch.setattr("ucl_fast.ops.neighbours.nn_descent._TREES", 1)
    rows = np.random.default_rng(0).normal(size=(6000, 20)).astype(np.float16)
    rows[:400], rows[400] = rows[0], 0
    indices, distances = uf.neighbours(rows, 10, metric=metric, exact=False)
    exact = uf.neighbours(rows, 10, metric=metric)[1]
    assert outcomes == [True] and 0.95 <= (distances <= exact[:, -1:]).mean() < 1
    x = as_double(rows)[401:] if metric == "euclidean" else unit(rows[401:])
    inside = (indices[401:] > 400).all(1)
    reached = np.square(x[inside, None] - x[indices[401:][inside] - 401]).sum(2)
    np.testing.assert_allclose(distances[401:][inside], reached, rtol=1e-4)
    assert all(len({row, *found}) == 11 for row, found in enumerate(indices.tolist()))
    set_threads(3)
    np.testing.assert_array_equal(uf.neighbours(rows, 10, metric=metric, exact=False)[0], indices)


def test_approximate_queries_of_another_bank(backend):
    if backend.emulated:
        pytest.skip("the cells start at thousands of queries")
    queries, bank = backend.tensor(clustered(6000, seed=1)), backend.tensor(clustered(8000))
    queries[5] = math.nan
    indices, distances = uf.neighbours(queries, 5, bank, exact=False)
    assert (
        0.95
        <= recall(*(i.cpu().numpy() for i in (indices, uf.neighbours(queries, 5, bank)[0])))
        < 1
    )
    assert distances.isnan().any(1).nonzero().tolist() == [[5]]


@pytest.mark.parametrize("kind", ["noise", "copies", "outliers"])
def test_the_recall_holds_on_rows_without_classes(kind):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(9000, 64)) if kind == "noise" else clustered(9000)
    if kind == "copies":
        rows = rows[:7].repeat(1300, 0)
    if kind == "outliers":  # alone in their cells
        rows[::200] = 100 * rng.normal(size=(45, 24))
    indices, distances = uf.neighbours(rows, 10, exact=False)
    assert (distances <= uf.neighbours(rows, 10)[1][:, -1:]).mean() >= 0.95
    assert indices.max() < len(rows)


def test_bad_input(backend):
    with pytest.raises(ValueError, match="at least k = 3 rows"):
        uf.neighbours(backend.column([0]), 3, backend.column([1, 2]))
    with pytest.raises(ValueError, match="bank has NaN or infinity in row 1"):
        uf.neighbours(backend.column([0]), 2, backend.column([1, math.nan]))
    with pytest.raises(ValueError, match="queries has NaN or infinity in row 2"):
        uf.neighbours(backend.column([0, 1, math.inf]), 1, metric="cosine")
    with pytest.raises(ValueError, match="queries has 2 rows; expected more than k = 2"):
        uf.neighbours(backend.column([0, 1]), 2)
    with pytest.raises(ValueError, match="metric is 'l1'"):
        uf.neighbours(backend.column([0, 1]), 1, metric="l1")


@pytest.mark.parametrize("isa", native.supported_isas())
@pytest.mark.parametrize("d", [64, 200, 1000])
def test_byte_codes_at_their_largest_neither_saturate_nor_wrap(isa, d):
    """Rows of signs fill every code, and copies and opposites have the largest products."""
    rng = np.random.default_rng(0)
    signs = rng.choice([-1.0, 1.0], (150, d))
    signs[0], signs[1:40] = 1, signs[1:40] * (np.arange(d) // 8 % 4 < 2)
    rows = np.concatenate([signs, -signs]) + rng.normal(size=(300, d)) / 100
    native.set_isa(isa)
    try:
        found = uf.neighbours(rows, 3, rows)[0]
    finally:
        native.set_isa(native.supported_isas()[0])
    np.testing.assert_array_equal(found, uf.neighbours(rows, 3, rows, backend="torch")[0])


def test_one_large_batch_leaves_byte_codes_that_do_not_pay(monkeypatch):
    """The clusters are so tight that byte codes tell none of their rows apart."""
    generator = torch.Generator().manual_seed(0)
    rows = 1e-2 * torch.randn(3000, 32, generator=generator) + torch.eye(32)[torch.arange(3000) % 2]
    search, on_bytes = native.neighbours, []

    def counted(bank, ids, cosine, coarse, *rest):
        on_bytes.append(coarse)
        return search(bank, ids, cosine, coarse, *rest)

    monkeypatch.setattr(native, "neighbours", counted)
    found = uf.neighbours(rows[:1500], 3, rows[1500:], backend="native")[0]
    assert torch.equal(found, uf.neighbours(rows[:1500], 3, rows[1500:], backend="torch")[0])
    bytes_are_coarser = native.bank_bytes(1500, 32, True) < native.bank_bytes(1500, 32, False)
    assert on_bytes[0] and not (bytes_are_coarser and on_bytes[-1])
