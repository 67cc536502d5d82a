"""Tests the PTX executor itself: well-known kernels must come out right, and faults be caught."""

import ptx
import pytest
import torch
from ptx import KernelFault, Settings, Unsupported
from ptx.decode import Kernel

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from triton.language.extra import libdevice  # noqa: E402

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.fixture(params=[80, 90], autouse=True)
def driver(request, executor):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield ptx.install(request.param)
    triton.runtime.driver.set_active(executor)


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr, MASKED: tl.constexpr = True):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    a = tl.load(x + at, at < n) if MASKED else tl.load(x + at)
    tl.store(out + at, a + tl.load(y + at, at < n), at < n)


@triton.jit
def softmax(x, out, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0) * width + columns
    z = tl.load(x + at, columns < width, -float("inf"))
    terms = tl.exp(z - tl.max(z))
    tl.store(out + at, terms / tl.sum(terms), columns < width)


@triton.jit
def matmul(a, b, c, m, n, k, am, ak, bk, bn, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    rows = tl.program_id(0) * M + tl.arange(0, M)[:, None]
    columns = tl.program_id(1) * N + tl.arange(0, N)[None, :]
    total = tl.zeros((M, N), tl.float32)
    for first in range(0, k, K):
        inner = first + tl.arange(0, K)
        left = tl.load(a + rows * am + inner[None, :] * ak, (rows < m) & (inner[None, :] < k), 0)
        right = tl.load(
            b + inner[:, None] * bk + columns * bn, (inner[:, None] < k) & (columns < n), 0
        )
        total = tl.dot(left, right, total)
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


@triton.jit
def apply(x, out, F: tl.constexpr, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(out + at, F(tl.load(x + at)))


@triton.jit
def mirror(x, scratch, out, BARRIER: tl.constexpr):
    at = tl.arange(0, 512)
    tl.store(scratch + at, tl.load(x + at))
    if BARRIER:
        tl.debug_barrier()
    tl.store(out + at, tl.load(scratch + 511 - at))


@triton.jit
def tally(total, ATOMIC: tl.constexpr):
    if ATOMIC:
        tl.atomic_add(total, tl.program_id(0), sem="relaxed")
    else:
        tl.store(total, 2 * tl.load(total) + tl.program_id(0))


def applied(function, x, dtype=None):
    out = torch.empty_like(x, dtype=dtype)
    apply[(1,)](x, out, function, len(x))
    return out


def product(a, b, tile=(64, 64, 32), **options):
    (m, k), n = a.shape, b.shape[1]
    c, grid = torch.empty(m, n), (triton.cdiv(m, tile[0]), triton.cdiv(n, tile[1]))
    matmul[grid](a, b, c, m, n, k, *a.stride(), *b.stride(), *tile, **options)
    return c


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8, torch.int64])
@pytest.mark.parametrize("n", [1, 1000, 4096])
def test_add_is_exact(dtype, n):
    x, y, out = (torch.randn(3, n) * 30).to(dtype)
    add[(triton.cdiv(n, 1024),)](x, y, out, n, 1024)
    assert torch.equal(out, x + y)


def test_counts(driver):
    x, y, out = torch.randn(3, 4096)
    with driver.recording() as launches:
        add[(4,)](x, y, out, 4096, 1024)
        product(torch.ones(64, 64).half(), torch.ones(64, 16).half(), (16, 16, 32))
        add[(4,)](x.double(), y.double(), out.double(), 4096, 1024)
    record = launches[0]
    assert record.bytes == {"ld": 2 * 16384, "st": 16384}
    assert record.sectors == {"ld": 1024, "st": 512} and record.distinct_bytes == 3 * 16384
    assert record.loaded == {"x": 16384, "y": 16384, "out": 0}
    assert record.instructions["add.f32"] == 4096 // 32
    assert launches[1].count("mma") >= 64 * 64 * 16 // 2048
    assert (record.float64, launches[2].float64) == (0, 4096)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 3e-6), (torch.float64, 1e-14)])
@pytest.mark.parametrize("width", [3, 781, 2048])
def test_softmax(dtype, error, width):
    x = torch.randn(5, width, dtype=dtype) * 3
    out = torch.empty_like(x)
    softmax[(5,)](x, out, width, triton.next_power_of_2(width))
    torch.testing.assert_close(out.double(), x.double().softmax(1), rtol=error, atol=0)


@pytest.mark.parametrize("dtype", FLOATS[:2])
@pytest.mark.parametrize("flips", [(0, 0), (0, 1), (1, 0)])
@pytest.mark.parametrize(
    ("shape", "tile", "warps"),
    [
        ((144, 80, 208), (128, 128, 64), 8),
        ((70, 33, 50), (64, 32, 16), 4),
        ((64, 64, 96), (64, 64, 32), 4),
    ],
)
def test_matmul_of_small_integers_is_exact(driver, dtype, flips, shape, tile, warps):
    m, n, k = shape
    a, b = (torch.randint(-8, 9, size).to(dtype) for size in ((m, k), (k, n)))
    a, b = (x.T.contiguous().T if flip else x for x, flip in zip((a, b), flips, strict=True))
    with driver.recording() as launches:
        assert torch.equal(product(a, b, tile, num_warps=warps), a.float() @ b.float())
    assert launches[0].count("wgmma" if driver.capability == 90 else "mma")


def test_tensor_cores_truncate(driver):
    a, b = torch.rand(64, 512).half(), torch.rand(512, 64).half()
    exact = a.double() @ b.double()
    error = product(a, b) / exact - 1
    assert error.min() > -2e-5 and error.max() < 0
    driver.settings.truncate = False
    assert (product(a, b) / exact - 1).mean().abs() < 2e-8


@triton.jit
def cumsum(x):
    return tl.cumsum(x, 0)


@triton.jit
def ordered(x):
    return tl.sort(x)


@triton.jit
def divided(x):
    return x // (x % 7 + 9) + (x >> 3) - tl.min(x)


@triton.jit
def transcendental(x):
    return tl.log(x) + tl.exp2(x) + tl.sqrt(x) + libdevice.erf(x)


@triton.jit
def exp2(x):
    return tl.exp2(x)


@triton.jit
def same(x):
    return x


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integers(dtype):
    x = torch.randint(-(2**20), 2**20, (1024,), dtype=dtype) << (20 * (dtype == torch.int64))
    assert torch.equal(applied(cumsum, x), x.cumsum(0, dtype=dtype))
    assert torch.equal(applied(ordered, x[:256]), x[:256].sort().values)
    expected = x.div(x.fmod(7) + 9, rounding_mode="trunc") + (x >> 3) - x.min()
    assert torch.equal(applied(divided, x), expected)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-6), (torch.float64, 2e-15)])
def test_library_functions_with_divergent_branches(dtype, error):
    x = torch.rand(512, dtype=dtype) * 20 + 1
    x[::7], x[1::31], x[2::13], x[3::17] = 0, -1, torch.inf, torch.finfo(dtype).tiny / 8
    expected = x.log() + x.exp2() + x.sqrt() + x.erf()
    torch.testing.assert_close(
        applied(transcendental, x), expected, rtol=error, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("target", FLOATS)
def test_conversions(source, target):
    x = (torch.randn(1024) * 10 ** (torch.randn(1024) * 4)).to(source)
    x[:3] = torch.tensor([torch.nan, torch.inf, -0.0])
    torch.testing.assert_close(
        applied(same, x, target), x.to(target), rtol=0, atol=0, equal_nan=True
    )


def test_approximations_err_to_either_side(driver):
    x = torch.rand(512)  # the results lie in [1, 2)
    for noise, low, high in [("up", 1, 2), ("down", -2, -1), ("none", -0.5, 0.5)]:
        driver.settings.noise = noise
        ulps = (applied(exp2, x) - x.double().exp2()) * 2**23
        assert low <= ulps.min() and ulps.max() <= high


def test_a_missing_mask_is_caught():
    x, y, out = (torch.randn(1000) for _ in range(3))
    with pytest.raises(KernelFault, match=r"out of bounds at byte 4\d+ of `x`.*test_ptx_executor"):
        add[(1,)](x, y, out, 1000, 1024, False)


def test_a_false_promise_of_alignment_is_caught():
    @triton.jit
    def copy(x, out, start):
        at = tl.arange(0, 512)
        tl.store(out + at, tl.load(x + tl.multiple_of(start + at, 16)))

    with pytest.raises(KernelFault, match="misaligned"):
        copy[(1,)](torch.zeros(600), torch.zeros(512), 3)


def test_a_missing_barrier_is_caught_and_changes_the_result(driver):
    def mirrored(barrier):
        out = torch.empty(512)
        mirror[(1,)](x, torch.zeros(512), out, barrier)
        return out

    x = torch.randn(512)
    assert torch.equal(mirrored(True), x.flip(0))
    with pytest.raises(KernelFault, match=r"race between warps .* `scratch`"):
        mirrored(False)
    driver.settings = Settings(warp_order="forward", raise_on_race=False)
    forward = mirrored(False)
    driver.settings.warp_order = "reverse"
    assert not torch.equal(mirrored(False), forward)


def test_a_race_between_programs_is_caught_and_changes_the_result(driver):
    def total(atomic):
        out = torch.zeros(1, dtype=torch.int32)
        tally[(5,)](out, atomic, num_warps=1)
        return int(out)

    assert total(True) == 10
    with pytest.raises(KernelFault, match="race between programs"):
        total(False)
    driver.settings = Settings(program_order="forward", raise_on_race=False)
    forward = total(False)
    driver.settings.program_order = "reverse"
    assert total(False) != forward


@pytest.mark.parametrize(
    ("removed", "fault"),
    [("bar.sync", "race|uninitialised"), ("cp.async.wait_group", "uninitialised")],
)
def test_ptx_without_its_synchronisation_is_caught(driver, monkeypatch, removed, fault):
    def load_binary(name, binary, *_):
        return name, Kernel(binary.decode().replace(removed, "//")), 0, 0, 1024

    monkeypatch.setattr(driver, "load_binary", load_binary)
    matmul.device_caches.clear()
    with pytest.raises(KernelFault, match=fault):
        product(torch.randn(64, 256).half(), torch.randn(256, 64).half())
    matmul.device_caches.clear()


def test_a_barrier_that_one_warp_skips_is_caught():
    @triton.jit
    def skipping(out):
        thread = tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], tl.int32, True, 1)
        if thread >= 32:
            tl.debug_barrier()
        tl.store(out, 1)

    with pytest.raises(KernelFault, match="divergent barrier"):
        skipping[(1,)](torch.zeros(1))


@pytest.mark.parametrize("line", ["tex.1d.v4.f32.s32 %r1, %r2;", "add.cc.u32 %r1, %r1, %r1;"])
def test_an_unknown_instruction_is_an_error(line):
    with pytest.raises(Unsupported, match=line[:6]):
        Kernel(f".entry k()\n{{\n.reg .b32 %r<3>;\n{line}\n}}")
