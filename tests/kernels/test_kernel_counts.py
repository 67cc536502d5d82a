"""Checks the compiled Triton kernels' costs by the PTX executor's counts, with no timing."""

import numpy as np
import pytest
import torch
from helpers import all_distances
from torch.overrides import TorchFunctionMode

pytest.importorskip("triton")

import ucl_fast as uf
from ucl_fast.kernels import codes, kmeans, launch
from ucl_fast.ops.generalised_entropy import generalised_entropy
from ucl_fast.ops.shaping import RULES, quantiles, shape_rows

SMS = 132  # of an H100


def draw(*sizes, seed=0):
    return torch.randn(sizes, generator=torch.Generator().manual_seed(seed))


def blobs(n, d, k):
    return draw(k, d, seed=1)[torch.arange(n) % k] + draw(n, d)


@pytest.fixture
def launches(executor):
    """Runs a call, and returns its launches of the kernels whose names start so, or of all."""

    def run(call, start=""):
        with executor.recording() as recorded:
            call()
        chosen = [each for each in recorded if each.name.startswith(start)]
        assert chosen
        return chosen

    return run


class HostTraffic(TorchFunctionMode):
    """Lists the calls that would wait for a GPU, or copy to one."""

    NAMES = ("__bool__", "__float__", "__int__", "item", "tolist", "cpu", "numpy", "tensor")

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in self.NAMES:
            self.calls.append(func.__name__)
        return func(*args, **(kwargs or {}))


def host_traffic(call):
    with HostTraffic() as traffic:
        call()
    return traffic.calls


def confidence(z):
    return uf.task_confidence(z, torch.linspace(1, 2, z.shape[1]), [z.shape[1] // 5] * 5)


SHAPES = [(1024, 20), (256, 100), (32, 1000), (4, 40_000)]


@pytest.mark.parametrize("sizes", SHAPES, ids=str)
@pytest.mark.parametrize(
    ("score", "most"),
    [(lambda z: uf.energy(z, temperature=1000), 2), (confidence, 4), (generalised_entropy, 2)],
    ids=["energy at T = 1000", "task confidence", "GEN"],
)
def test_scores_need_next_to_no_float64(launches, sizes, score, most):
    z = 5 * draw(*sizes)
    assert sum(each.float64 for each in launches(lambda: score(z))) <= most * z.numel()


@pytest.mark.parametrize("sizes", SHAPES, ids=str)
def test_five_scores_read_the_logits_once_in_wide_loads(launches, sizes):
    z = draw(*sizes)
    first = launches(lambda: uf.score_logits(z))[0]
    assert first.loaded["logits"] == z.nbytes == first.bytes["ld"]
    assert {opcode for opcode in first.instructions if "ld.global" in opcode} == {
        "ld.global.v4.b32"
    }


@pytest.mark.parametrize("kind", ["TaskConfidence", "AlignedConfidence"])
def test_a_built_detector_neither_reads_back_nor_uploads(executor, kind):
    z, head = draw(16, 100), torch.nn.Linear(8, 100)
    for given in ({"head": head}, {"weight_norms": torch.linspace(1, 2, 100)}):
        detector = getattr(uf.detectors, kind)(None, task_sizes=[60, 40], **given)
        detector.predict_logits(z)
        assert host_traffic(lambda detector=detector: detector.predict_logits(z)) == []
    native = getattr(uf.detectors, kind)(None, task_sizes=[60, 40], head=head, backend="native")
    assert host_traffic(lambda: native.predict_logits(z))  # which checks the norms on the host


@pytest.mark.parametrize("score", [uf.score_logits, confidence, generalised_entropy])
def test_few_wide_rows_are_split(launches, score):
    z = draw(2, 128_000)
    readers = [
        each for each in launches(lambda: score(z)) if each.loaded.get("logits", 0) > z.nbytes / 100
    ]
    assert {each.programs for each in readers} == {2 * 16}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("d", "pixels"), [(2048, 1), (512 * 49, 49)])
def test_shaping_reads_a_row_at_most_three_times(launches, rule, d, pixels):
    x = draw(2, d).relu()
    (only,) = launches(lambda: shape_rows(x, d // 3, rule, pixels=pixels))
    assert only.loaded["values"] + only.loaded.get("scratch", 0) <= 3 * x.nbytes


def test_so_it_does_for_a_row_whose_candidates_outgrow_the_registers(launches):
    x = draw(1, 256 * 56 * 56)
    (only,) = launches(lambda: shape_rows(x, x.numel() // 2, "scale"))
    assert only.loaded["values"] + only.loaded["scratch"] <= 3 * x.nbytes


def test_one_quantile_of_a_whole_matrix_takes_the_whole_gpu(launches):
    activations, labels = draw(1100, 2048).relu(), torch.zeros(1100, dtype=torch.int64)
    detector = uf.detectors.ReAct(None, torch.nn.Identity())
    passes = launches(lambda: detector.fit_feature_maps(activations, labels), "radix_count")
    assert len(passes) == 3 and all(each.programs >= SMS for each in passes)
    assert detector.threshold == float(quantiles(activations.view(1, -1), [0.9], backend="native"))


def test_four_launches_an_iteration_and_few_reads_by_the_host(launches):
    points = draw(400, 1)

    def fit(iterations):
        return uf.kmeans(points, 20, init=points[:20] / 1000, max_iter=iterations, tol=0)

    assert len(launches(lambda: fit(7))) - len(launches(lambda: fit(3))) == 16
    looks = len(host_traffic(lambda: fit(17))) - len(host_traffic(lambda: fit(3)))
    assert looks == 17 // kmeans.ITERATIONS_PER_LOOK


def test_the_centre_update_spreads_over_the_gpu(launches):
    points = draw(500, 4)
    (means,) = launches(lambda: uf.kmeans(points, 500, init=points, max_iter=1), "lloyd_means")
    assert means.programs == 32


def test_a_repair_reads_a_small_part_of_the_rows(launches):
    points = draw(40_000, 4)
    start = torch.cat([points[:2], 100 + draw(3, 4)])
    (decide,) = launches(lambda: uf.kmeans(points, 5, init=start, max_iter=1), "lloyd_decide")
    assert 0 < decide.loaded["distances"] < 0.05 * 4 * len(points)


def test_seeding_moves_a_third_of_the_bytes_of_a_pass_a_centre(launches):
    points, k = blobs(1024, 384, 100), 100
    seeding = [
        each
        for each in launches(lambda: uf.kmeans(points, k, max_iter=1))
        if each.name.startswith(("seed", "byte_codes"))
    ]
    assert len(seeding) == 3 * k + 1
    assert sum(each.distinct_bytes for each in seeding) < 0.37 * k * points.nbytes


def test_seeding_reads_nothing_back(executor):
    points = blobs(200, 4, 5)
    few, more = (host_traffic(lambda k=k: uf.kmeans(points, k, max_iter=1)) for k in (3, 9))
    assert few == more


def test_a_search_is_three_launches_that_share_out_the_bank(launches):
    bank = uf.NeighbourBank(draw(20_000, 16))
    uf.neighbours(draw(1, 16), 10, bank)
    found = launches(lambda: uf.neighbours(draw(2, 16), 10, bank))
    programs = {"encode_kernel": 1, "bounds_kernel": 157, "settle_kernel": 2}
    assert [(each.name, each.programs) for each in found] == [*programs.items()]


def test_a_grid_past_the_limit_is_refused():
    with pytest.raises(ValueError, match="at most 2147483647"):
        launch.launch(None, 2**31, torch.empty(1))


@pytest.mark.parametrize(
    ("offset", "dtype"),
    [*((offset, torch.float32) for offset in (0, 30, 100)), (1e6, torch.float64), (30, torch.half)],
)
def test_few_rows_need_a_second_distance_at_any_offset(launches, offset, dtype):
    rng = np.random.default_rng(0)
    x, c = (torch.tensor(rng.normal(size=(n, 128)) + offset).to(dtype) for n in (512, 256))
    (kernel,) = launches(lambda: uf.assign(x, c), "assign")
    assert uf.assign(x, c)[0].tolist() == all_distances(x, c).argmin(1).tolist()
    assert len(x) <= kernel.loaded["centroids"] / c[0].nbytes < 1.04 * len(x)


def test_assignment_of_float32_needs_next_to_no_float64(launches):
    x = blobs(1024, 128, 100)
    (kernel,) = launches(lambda: uf.assign(x, x[:100] + 0.5), "assign")
    assert kernel.float64 < x.numel()


def test_a_search_measures_little_more_than_k_rows(launches):
    rng = np.random.default_rng(0)
    x, bank = (torch.tensor(rng.normal(size=(n, 128)) + 100) for n in (4, 2000))
    (settle,) = launches(lambda: uf.neighbours(x, 10, bank), "settle")
    assert 40 <= settle.loaded["rows"] / bank[0].nbytes < 80


@pytest.mark.parametrize("raw", [False, True])
def test_the_codes_bound_distances_from_below_and_closely(executor, raw):
    rng = np.random.default_rng(0)
    x, c = (torch.tensor(rng.normal(size=(1, 40, 48)) + 9).half() for _ in range(2))
    frames = codes.compute_frames(c, torch.float32)
    (x_codes, x_own, _), (c_codes, c_own, _) = (
        codes.encode_matrices(x, frames),
        codes.encode_matrices(c, frames, raw=raw),
    )
    gain = frames[0, 48]
    products = (gain * x.float() if raw else x_codes.float())[0] @ c_codes[0].float().T
    shares = (x_own.T + c_own - 2 * products) / gain**2 / torch.tensor(all_distances(x[0], c[0]))
    assert 0.99 < shares.min() <= shares.max() < 1
