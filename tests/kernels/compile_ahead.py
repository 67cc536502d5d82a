"""Compiles every tile choice for one card, with no GPU, and prints what it found as JSON.

The real launchers run on CPU tensors, and Triton's own JIT specialises their arguments; only the
launch is left out. It replaces Triton's driver, so it needs a process of its own:

    python tests/compile_ahead.py 90
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from ucl_fast.kernels import batch_norm, launch, quantiles, shaping, tiles
from ucl_fast.kernels.assign import assign
from ucl_fast.kernels.codes import compute_frames
from ucl_fast.kernels.generalised_entropy import generalised_entropy
from ucl_fast.kernels.kmeans import lloyd
from ucl_fast.kernels.moments import moments
from ucl_fast.kernels.neighbours import TritonPart
from ucl_fast.kernels.scores import scores
from ucl_fast.kernels.seeding import kmeans_plusplus
from ucl_fast.kernels.task_confidence import task_confidence

CARD = int(sys.argv[1])
HALVES = torch.float16, torch.bfloat16
found = {}
hashes = []


class Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", CARD, 32)


def compile_only(kernel, programs, *args, **constants):
    compiled = kernel.warmup(*args, grid=(programs,), **(launch.OPTIONS | constants))
    hashes.append(compiled.hash)
    if compiled.hash in found:
        return
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ptx = compiled.asm["ptx"]
    found[compiled.hash] = {
        "kernel": compiled.name,
        "input": str(args[0].dtype),
        "constants": {key: str(value) for key, value in constants.items()},
        "shared": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "products": sorted(set(re.findall(r"\b(wgmma|mma|tcgen05)\.(?:mma|sync)", ptx))),
        "operands": sorted(set(re.findall(r"mma\S*(?:\.f32\.|::)(b?f16|tf32)\b", ptx))),
        "dots": compiled.asm["ttir"].count("tt.dot "),
        "async_copies": "cp.async.cg" in ptx,
        "float_atomics": bool(re.search(r"\b(atom|red)\.\S*\.f(16|32|64)", ptx)),
    }


def one_for_each(tile_of, sizes):
    """Returns, for each tile, the largest of the sizes that get it."""
    return list({tile_of(size): size for size in sizes}.values())


def run_scores(n, classes, dtype, in_double=False, temperatures=(1.0, 1.0, 1.0)):
    logits = torch.empty(n, classes, dtype=dtype)
    outputs = [torch.empty(n) for _ in range(4)] + [torch.empty(n, dtype=torch.int64)]
    scores(logits, list(temperatures), in_double, outputs)


def run_assign(n, k, d, dtype):
    distances = torch.empty(1, n, dtype=torch.promote_types(dtype, torch.float32))
    points, centroids = torch.zeros(1, n, d, dtype=dtype), torch.zeros(1, k, d, dtype=dtype)
    assign(points, centroids, torch.empty(1, n, dtype=torch.int64), distances)


def run_lloyd(n, k, d, dtype, spherical=False, n_runs=2):
    points, real = torch.ones(1, n, d, dtype=dtype), torch.promote_types(dtype, torch.float32)
    frames, weights = compute_frames(points, real), torch.ones(1, n).double() if spherical else None
    tolerances, sizes = moments(points)
    with mock.patch.object(torch.Tensor, "gather", return_value=points):  # nothing was drawn
        kmeans_plusplus(points, weights, torch.zeros(n_runs, min(k, 2), k % 5 + 2).double(), frames)
    starts = torch.zeros(1, n_runs, k, d, dtype=real)
    lloyd(points, weights, starts, 1, tolerances, spherical, frames, sizes)


def run_neighbours(n, m, k, d, dtype, cosine=False):
    part = TritonPart(torch.empty(m, d, dtype=dtype), torch.arange(m), cosine)
    lists = torch.empty(n, k, dtype=torch.int64), torch.empty(n, k, dtype=torch.float64)
    part.search(torch.empty(n, d, dtype=dtype), torch.arange(n), n == m, *lists)


def run_batch_norm(channels):
    x, norm = torch.empty(2, channels, 1, 1, dtype=torch.bfloat16), torch.nn.BatchNorm2d(channels)
    y, statistics = batch_norm.forward(x, x, norm, True)
    batch_norm.backward(x, x, y, statistics, norm.weight, True)


def run_shaping(d, dtype, rules, pixels=1):
    rows, counts = torch.empty(2, d, dtype=dtype), torch.ones(2, dtype=torch.int64)
    real = torch.promote_types(dtype, torch.float32)
    quantiles.ranked(rows, counts, torch.empty(2, 2, dtype=real))
    for rule in rules:
        shaping.shape(rows, counts, rule, torch.empty(2, d // pixels, dtype=real))


def run_two_passes(classes, dtype):
    logits, output = torch.empty(2, classes), torch.empty(2, dtype=dtype)
    tasks = torch.zeros(classes, 2, dtype=torch.int32)
    task_confidence(logits, torch.ones(classes).double(), tasks, output)
    generalised_entropy(logits, logits if dtype == torch.float32 else logits[:, :1], 0.1, output)


def compile_every_tile():
    run_shaping(2048, torch.float32, range(5))
    run_shaping(64, torch.float16, [2])
    run_shaping(2048 * 49, torch.float32, [2], pixels=49)
    run_shaping(200_000, torch.float64, [2])
    for channels in (16, 24, 64):
        run_batch_norm(channels)
    # A thread has as many values in every tile, so these differ only in how a row is reduced: by
    # one thread, within a warp, across warps, and across programs.
    for classes in (10, 100, 1000, 128_000):
        run_scores(2, classes, torch.float32, temperatures=(1.0, 1000.0, 1.0))
        run_two_passes(classes, torch.float32)
    for classes in (10, 128_000):
        run_scores(2, classes, torch.float32, in_double=True)
        run_two_passes(classes, torch.float64)
    for dtype in HALVES:
        run_scores(2, 1000, dtype, temperatures=(1.0, 2.0, 3.0))

    features = [16, 32, 64, 128, 768]
    for dtype in (torch.float32, torch.float16, torch.float64):

        def tile_of(d, size=dtype.itemsize):
            tile = tiles.assign_tile(d, size, max(4, size), CARD)
            return tile, d <= tile.features  # whether the points are loaded only once

        assert {tile_of(d) for d in range(1, 4096)} == set(map(tile_of, features))
        for d in one_for_each(tile_of, features):
            run_assign(100, 10, d, dtype)
    run_assign(100, 10, 128, torch.bfloat16)
    run_assign(100, 10, 17, torch.float32)
    run_lloyd(100, 10, 768, torch.float16, spherical=True)
    run_lloyd(100, 10, 16, torch.float64)
    for n, m, k in [(1, 100_000, 10), (100, 100_000, 10), (100, 100_000, 50), (100, 2000, 1000)]:
        run_neighbours(n, m, k, 384, torch.float16)
    run_neighbours(100, 1000, 10, 17, torch.float64, cosine=True)


def count_variants(run, shapes):
    """Returns how many kernels the later shapes compile that the first did not."""
    hashes.clear()
    run(*shapes[0])
    first = set(hashes)
    for shape in shapes[1:]:
        run(*shape)
    return len(set(hashes) - first)


triton.runtime.driver.set_active(Driver())
launch.launch, launch.capability = compile_only, lambda device: CARD
compile_every_tile()
sizes = [(100, 10), (1, 1), (16, 16), (4097, 257), (1024, 1000)]
recompiles = {
    "assign": count_variants(lambda n, k: run_assign(n, k, 768, torch.float32), sizes),
    "kmeans": count_variants(
        lambda n, k: run_lloyd(n, k, 768, torch.float32, n_runs=k % 3 + 1), sizes
    ),
    "widths": count_variants(
        lambda d: run_lloyd(100, 10, d, torch.float32), [(768,), (132,), (384,), (2048,)]
    ),
    "neighbours": count_variants(
        lambda n, k: run_neighbours(n + 40, 300_000 + n, k % 31 + 1, 384, torch.float16), sizes
    ),
    "scores": count_variants(
        lambda n, _: run_scores(n, 100, torch.float32, False, (1, 1e3, 1)), sizes
    ),
}
print(json.dumps({"kernels": list(found.values()), "recompiles": recompiles}))
