"""Times the tile that kernels/tiles.py chooses beside its neighbours, and prints a table."""

import statistics
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from table import duration
from timing import times
from triton.runtime.errors import OutOfResources

import ucl_fast as uf
from ucl_fast.kernels import launch, tiles

SCORE_SHAPES = [(1_000_000, 100), (100_000, 1000), (1024, 128_000)]
ASSIGN_SHAPES = [
    (1_000_000, 128, 1024, torch.float16),
    (100_000, 768, 1000, torch.float16),
    (500_000, 128, 256, torch.float32),
]


def neighbours(tile: Any) -> Iterator[Any]:
    """The tile itself, and then each with one of its sizes a step down or up."""
    yield tile
    for name, size in tile._asdict().items():
        least = 16 if name in ("points", "centroids", "features") else 1
        for other in (size - 1, size + 1) if name == "num_stages" else (size // 2, size * 2):
            if other >= least:
                yield tile._replace(**{name: other})


def sweep(case: str, rule: str, chosen: Any, call: Callable[[], torch.Tensor]) -> Iterator[str]:
    """Table rows. `rule` names the function that the launcher asks for its tile."""
    expected = call()
    for tile in neighbours(chosen):
        with mock.patch(f"ucl_fast.kernels.{rule}", return_value=tile):
            try:
                torch.testing.assert_close(call(), expected, rtol=1e-4, atol=1e-5)
                result = duration(statistics.median(times(call)))
            except OutOfResources:
                result = "does not fit"
        yield f"| {case} | {tile}{' (chosen)' * (tile == chosen)} | {result} |"


def sweep_scores(n: int, classes: int, device: str) -> Iterator[str]:
    z = torch.randn(n, classes, device=device)
    tile = tiles.score_tile(classes, in_double=False)
    case = f"energy, {n:,} x {classes:,}"
    return sweep(case, "scores.score_tile", tile, lambda: uf.energy(z, backend="triton"))


def sweep_assign(n: int, d: int, k: int, dtype: torch.dtype, device: str) -> Iterator[str]:
    x, c = (torch.randn(rows, d, device=device, dtype=dtype) for rows in (n, k))
    tile = tiles.assign_tile(d, dtype.itemsize, launch.capability(x.device))
    case = f"assign, {n:,} x {d}, k = {k:,}, {dtype}"
    return sweep(case, "nearest.assign_tile", tile, lambda: uf.assign(x, c, backend="triton")[1])


if __name__ == "__main__":
    print("| Case | Tile | Time |\n|---|---|---|")
    sweeps = [(sweep_scores, s) for s in SCORE_SHAPES] + [(sweep_assign, s) for s in ASSIGN_SHAPES]
    for run, shape in sweeps:
        for line in run(*shape, "cuda"):
            print(line, flush=True)
