"""Times the tile that kernels/tiles.py chooses beside its neighbours, and prints a table."""

import argparse
import os
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any, NamedTuple
from unittest import mock

import environment
import figure_file
import gpu
import table
import torch
from figure_file import Case
from timing import sample_times
from triton.runtime.errors import OutOfResources

import ucl_fast as uf
from ucl_fast.kernels import launch, tiles

# These are the limits of the sizes that the sweep tries.
_LEAST = {"points": 16, "centroids": 16, "features": 16, "queries": 16, "registers": 64}
_MOST = {"centroids": 128, "registers": 255}  # A key has 7 bits for its lane.
_FIXED = ("raw", "bank")  # The sweep leaves these fields of a tile alone.


class Job(NamedTuple):
    """Describes an operation on n rows of d values, against m centroids or bank rows."""

    operation: str
    n: int
    d: int
    m: int = 1
    dtype: torch.dtype = torch.float32
    device: str = gpu.DEVICE

    def chosen(self) -> tuple[str, Any]:
        """Returns the name of the function that chooses the tile, and the tile that it gives."""
        capability = launch.capability(torch.device(self.device))
        if self.operation == "energy":
            return "row_tiles.score_tile", tiles.score_tile(self.d, in_double=False, unit=4)
        if self.operation == "assign":
            tile = tiles.assign_tile(self.d, self.dtype.itemsize, 4, capability)
            return "assign.assign_tile", tile
        return "neighbours.neighbours_tile", tiles.neighbours_tile(self.d, self.n, capability)

    def make_call(self) -> Callable[[], torch.Tensor]:
        sizes = gpu.rows(self.n, 4 if self.operation == "energy" else 40), gpu.rows(self.m)
        x, y = (torch.randn(n, self.d, device=self.device).to(self.dtype) for n in sizes)
        bank = uf.NeighbourBank(y)
        return {
            "energy": lambda: uf.energy(x, backend="triton"),
            "assign": lambda: uf.assign(x, y, backend="triton")[1],
            "neighbours": lambda: uf.neighbours(x, 10, bank, backend="triton")[1],
        }[self.operation]


JOBS = [
    Job("assign", 1_000_000, 128, 1024, torch.float16),
    Job("assign", 100_000, 768, 1000, torch.float16),
    Job("neighbours", 10_000, 384, 200_000, torch.float16),
    Job("energy", 1_000_000, 100),
    Job("energy", 1024, 128_000),
]


def nearby_tiles(tile: Any) -> Iterator[Any]:
    """Yields the tile itself, and then each tile with one size a step smaller or larger."""
    yield tile
    for name, size in tile._asdict().items():
        for other in (size - 1, size + 1) if name == "num_stages" else (-(-size // 2), size * 2):
            fits = _LEAST.get(name, 1) <= other <= _MOST.get(name, other)
            # A row that is split among programs is alone in its tile.
            fits &= not (name == "rows" and size == 1)
            if fits and other != size and name not in _FIXED:
                yield tile._replace(**{name: other})


def with_tile(job: Job, tile: Any, work: Callable[[], Any]) -> Any:
    """Runs `work` with this tile in place of the chosen one. Returns None if it does not fit."""
    with mock.patch(f"ucl_fast.kernels.{job.chosen()[0]}", return_value=tile):
        try:
            return work()
        except OutOfResources:
            return None


def compile_tile(job: Job, tile: Any) -> None:
    with_tile(job, tile, job._replace(n=64).make_call())


def sweep(job: Job) -> Iterator[Case]:
    """Yields a case for each tile, after checking that its answer is the chosen tile's."""
    call, chosen = job.make_call(), job.chosen()[1]
    expected = call()

    def check_and_time() -> float:
        torch.testing.assert_close(call(), expected, rtol=1e-4, atol=1e-5)
        return statistics.median(sample_times(call))

    for tile in nearby_tiles(chosen):
        seconds = with_tile(job, tile, check_and_time)
        remark = "does not fit" if seconds is None else "chosen" if tile == chosen else ""
        yield Case(
            group="Tile sweep",
            name=f"{job.operation}, {job.n:,} x {job.d:,} by {job.m:,}, {job.dtype}: `{tile}`",
            on_gpu=True,
            seconds={"Time": seconds},
            values={"Remark": remark},
            versions=environment.loaded_versions(),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    figure_file.add_option(parser)
    path = parser.parse_args().figures
    # Compiling takes most of the time, so several processes first fill Triton's cache.
    pairs = [(job, tile) for job in JOBS for tile in nearby_tiles(job.chosen()[1])]
    with ProcessPoolExecutor(min(16, os.cpu_count() or 1), get_context("spawn")) as pool:
        list(pool.map(compile_tile, *zip(*pairs, strict=True)))
    for job in JOBS:
        cases = list(sweep(job))
        print(table.case_table(cases), flush=True)
        if path:
            figure_file.store(path, environment.this_machine(), cases)


if __name__ == "__main__":
    main()
