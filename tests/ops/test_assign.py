import math

import numpy as np
import pytest
import torch
from helpers import DATA_KINDS, FLOATS, all_distances, as_double, hard_data, layouts, numpy_layouts

import ucl_fast as uf


def check(points, centroids):
    """Compares with float64 by the distance to the chosen centroid, so that ties pass."""
    labels, distances = uf.assign(points, centroids)
    everything = all_distances(points, centroids)
    least = everything.min(1)
    reached = everything[np.arange(len(least)), labels.tolist()]
    np.testing.assert_allclose(reached, least, rtol=1e-4, atol=0)
    np.testing.assert_allclose(as_double(distances), least, rtol=1e-4, atol=0)
    return labels.tolist(), distances


@pytest.mark.parametrize("centres", [[10000, 10001], [10000, 10001, -20001]])
def test_cancellation(backend, centres):
    labels, distances = check(backend.column([10000.75]), backend.column(centres))
    assert (labels, distances.tolist()) == ([1], [0.0625])


def test_more_digits_than_tf32(backend):
    assert check(backend.tensor([[1, 1 + 2**-12]]), backend.tensor([[1, 0], [0, 1]]))[0] == [1]


def test_half_precision_squares_do_not_overflow(backend):
    assert check(backend.column([390], torch.half), backend.column([300, 400], torch.half))[0] == [
        1
    ]


@pytest.mark.parametrize("d", [1, 3, 15, 17, 100, 2048])
def test_odd_widths(backend, d):
    points, centres = backend.column([0.1, 0.9]), backend.column([0, 1])
    assert check(points.repeat(1, d), centres.repeat(1, d))[0] == [0, 1]


@pytest.mark.parametrize("places", [(0, 1), (3, 299), (130, 260)])
@pytest.mark.parametrize("first", [-1, 1])
def test_equal_distances_go_to_the_lower_index(backend, places, first):
    centres = backend.column(np.arange(300) + 50)
    centres[places[0]], centres[places[1]] = first, -first
    assert check(backend.column([0]), centres)[0] == [places[0]]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("copies", [2, 3, 8])
def test_of_equal_centroids_the_first_wins(backend, dtype, copies):
    rng = np.random.default_rng(0)
    points, centre = (backend.tensor(rng.normal(size=(n, 384)), dtype) for n in (70, 1))
    assert check(points, centre.repeat(copies, 1))[0] == [0] * 70


def test_triton_orders_distances_that_float32_sums_cannot(triton_device):
    centres = torch.tensor([[1, 2e-4], [1, 1e-4], [5, 5]], device=triton_device)
    assert check(torch.zeros_like(centres[:1]), centres)[0] == [1]


def test_a_nan_row_gets_a_nan_distance_and_a_label_in_range(backend):
    points = backend.tensor([[0, 1], [math.nan, 1], [math.inf, 0], [5, 4]])
    labels, distances = uf.assign(points, backend.tensor([[5, 5], [0, 0]]))
    assert labels[[0, 3]].tolist() == [1, 0] and set(labels.tolist()) <= {0, 1}
    assert distances[[0, 3]].tolist() == [1, 1]
    assert distances[1].isnan() and not distances[2].isfinite()


def test_a_nan_centroid_is_never_passed_over(backend):
    points, centres = backend.column([0, 1]), backend.column([0, math.nan])
    if backend.device == "cpu":
        with pytest.raises(ValueError, match="centroids has NaN or infinity in row 1"):
            uf.assign(points, centres)
    else:
        assert uf.assign(points, centres)[1].isnan().all()


@pytest.mark.parametrize("kind", DATA_KINDS)
@pytest.mark.parametrize("seed", range(4))
def test_random_shapes_against_float64(backend, kind, seed):
    rng = np.random.default_rng([seed, len(kind)])
    most = 200 if backend.emulated else 700
    n, k, d = (
        rng.integers(1, most),
        int(np.exp(rng.uniform(0, 5.5))),
        int(np.exp(rng.uniform(0, 5.5))),
    )
    check(*(backend.tensor(rows, FLOATS[seed]) for rows in hard_data(rng, kind, n, k, d)))


def test_rounding_that_all_points_one_way(backend):
    """Equal features round alike, which is the worst case for the int16 screen's bound."""
    rng = np.random.default_rng(0)
    for d in range(1, 400, 57 if backend.emulated else 7):
        centres = backend.column([-50, 1, 1.001, 50]).repeat(1, d)
        check(backend.column(rng.uniform(1.0004, 1.0006, 8)).repeat(1, d), centres)


@pytest.mark.parametrize("scale", [1e-30, 1e25])
def test_labels_are_right_where_squares_leave_float32(backend, scale):
    points, centres = backend.column([0.9, 2.2, 3.1]) * scale, backend.column([3, 1, 2]) * scale
    assert uf.assign(points, centres)[0].tolist() == [1, 2, 0]


def test_outliers_of_any_size(backend):
    check(backend.column([1, 2.9, 1e18, -1e-18]), backend.column([3, 0, 1.0001e18, 1e30]))


def test_mixed_types_compute_in_the_wider(backend):
    centres = backend.column([1 - 3e-9, 1 + 1e-9], torch.float64)
    labels, distances = check(backend.column([1], torch.half), centres)
    assert labels == [1] and distances.dtype == torch.float64


@pytest.mark.parametrize("batch", [1, 5])
def test_a_batch_is_its_problems_one_by_one(backend, batch):
    rng = np.random.default_rng(0)
    x, c = (
        backend.tensor(rng.normal(size=(batch, 33, 5))),
        backend.tensor(rng.normal(size=(batch, 7, 5))),
    )
    assert uf.assign(x, c)[0].tolist() == [check(*pair)[0] for pair in zip(x, c, strict=True)]
    assert uf.assign(x, c[0])[0].tolist() == [check(one, c[0])[0] for one in x]


def test_strides(backend):
    rng = np.random.default_rng(0)
    x, c = backend.tensor(rng.normal(size=(40, 19))), backend.tensor(rng.normal(size=(7, 19)))
    for points, centroids in zip(layouts(x), layouts(c), strict=True):
        check(points, centroids)
    check(x[:1].expand(9, -1), c)


def test_numpy_arrays_and_integers():
    x = np.random.default_rng(0).integers(0, 255, (40, 3))
    expected = all_distances(x, x[:4]).min(1)
    for view in [*numpy_layouts(x.astype(np.float32)), x, x.astype(np.uint8)]:
        labels, distances = uf.assign(view, x[:4])
        assert labels.dtype == np.int64
        np.testing.assert_array_equal(distances, expected)


def test_no_points(backend):
    labels, distances = uf.assign(backend.tensor(np.zeros((0, 3))), backend.tensor(np.ones((2, 3))))
    assert labels.shape == distances.shape == (0,)


def test_points_and_centroids_on_different_devices():
    with pytest.raises(ValueError, match="points is on cpu and centroids on meta"):
        uf.assign(torch.ones(2, 3), torch.ones(2, 3, device="meta"))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_second_gpu():
    points = torch.tensor([[0.0], [9.0]], device="cuda:1")
    labels, _ = uf.assign(points, points.flip(0))
    assert labels.device == points.device and labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    "shapes", [((4, 3), (2, 5)), ((4, 3), (0, 3)), ((2, 4, 3), (3, 2, 3)), ((4, 3), (1, 2, 3))]
)
def test_shapes_that_do_not_fit(shapes):
    with pytest.raises(ValueError, match=r"centroids has shape .* for points of shape"):
        uf.assign(*map(torch.ones, shapes))
