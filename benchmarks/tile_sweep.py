"""Times the tile that kernels/tiles.py chooses beside its neighbours, and prints a table."""

import os
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any, NamedTuple
from unittest import mock

import gpu
import torch
from table import duration
from timing import times
from triton.runtime.errors import OutOfResources

import ucl_fast as uf
from ucl_fast.kernels import launch, tiles

_LEAST = {"points": 16, "centroids": 16, "features": 16, "queries": 16, "registers": 64}
_MOST = {"centroids": 128, "registers": 255}  # a key has 7 bits for its lane
_FIXED = ("raw", "bank")


class Case(NamedTuple):
    job: str
    n: int
    d: int
    m: int = 1
    dtype: torch.dtype = torch.float32
    device: str = gpu.DEVICE

    def chosen(self) -> tuple[str, Any]:
        """The function that the launcher asks for its tile, and its answer."""
        capability = launch.capability(torch.device(self.device))
        if self.job == "energy":
            return "row_tiles.score_tile", tiles.score_tile(self.d, in_double=False, unit=4)
        if self.job == "assign":
            tile = tiles.assign_tile(self.d, self.dtype.itemsize, 4, capability)
            return "assign.assign_tile", tile
        return "neighbours.neighbours_tile", tiles.neighbours_tile(self.d, self.n, capability)

    def call(self) -> Callable[[], torch.Tensor]:
        sizes = gpu.rows(self.n, 4 if self.job == "energy" else 40), gpu.rows(self.m)
        x, y = (torch.randn(n, self.d, device=self.device).to(self.dtype) for n in sizes)
        bank = uf.NeighbourBank(y)
        return {
            "energy": lambda: uf.energy(x, backend="triton"),
            "assign": lambda: uf.assign(x, y, backend="triton")[1],
            "neighbours": lambda: uf.neighbours(x, 10, bank, backend="triton")[1],
        }[self.job]


CASES = [
    Case("assign", 1_000_000, 128, 1024, torch.float16),
    Case("assign", 100_000, 768, 1000, torch.float16),
    Case("neighbours", 10_000, 384, 200_000, torch.float16),
    Case("energy", 1_000_000, 100),
    Case("energy", 1024, 128_000),
]


def neighbours(tile: Any) -> Iterator[Any]:
    """The tile itself, and then each with one of its sizes a step down or up."""
    yield tile
    for name, size in tile._asdict().items():
        for other in (size - 1, size + 1) if name == "num_stages" else (-(-size // 2), size * 2):
            fits = _LEAST.get(name, 1) <= other <= _MOST.get(name, other)
            # A row that is split among programs is alone in its tile.
            fits &= not (name == "rows" and size == 1)
            if fits and other != size and name not in _FIXED:
                yield tile._replace(**{name: other})


def with_tile(case: Case, tile: Any, work: Callable[[], Any]) -> Any:
    with mock.patch(f"ucl_fast.kernels.{case.chosen()[0]}", return_value=tile):
        try:
            return work()
        except OutOfResources:
            return "does not fit"


def compile_tile(case: Case, tile: Any) -> None:
    with_tile(case, tile, case._replace(n=64).call())


def sweep(case: Case) -> Iterator[str]:
    """Table rows."""
    call, chosen = case.call(), case.chosen()[1]
    expected = call()

    def timed() -> str:
        torch.testing.assert_close(call(), expected, rtol=1e-4, atol=1e-5)
        return duration(statistics.median(times(call)))

    name = f"{case.job}, {case.n:,} x {case.d:,} by {case.m:,}, {case.dtype}"
    for tile in neighbours(chosen):
        result = with_tile(case, tile, timed)
        yield f"| {name} | {tile}{' (chosen)' * (tile == chosen)} | {result} |"


if __name__ == "__main__":
    pairs = [(case, tile) for case in CASES for tile in neighbours(case.chosen()[1])]
    with ProcessPoolExecutor(min(16, os.cpu_count() or 1), get_context("spawn")) as pool:
        list(pool.map(compile_tile, *zip(*pairs, strict=True)))  # into Triton's cache
    print("| Case | Tile | Time |\n|---|---|---|")
    for case in CASES:
        for line in sweep(case):
            print(line, flush=True)
