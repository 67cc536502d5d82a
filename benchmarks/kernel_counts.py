"""Counts what each Triton kernel does on the PTX executor, beside two cards' rooflines.

    make kernel-counts ARGS="energy shaping"

These are counts, not timings. A card's two columns name the unit that would limit the kernel there,
and give that unit's least time as a multiple of the time to move the kernel's bytes once. To renew
the manual's table, add --figures benchmarks/figures/ptx-executor.json.
"""

import argparse
import os
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import figure_file
import ptx
import table
import torch
import triton
from figure_file import Case, Machine
from torch import Tensor, nn

import ucl_fast as uf
from ucl_fast.ops.generalised_entropy import generalised_entropy
from ucl_fast.ops.layers.batch_norm import batch_norm_fused
from ucl_fast.ops.shaping import quantiles, shape_rows


class Card(NamedTuple):
    """Holds the maker's peak rates, in units of 10^12 a second."""

    bytes: float
    instructions: float
    float64: float
    multiply_adds: float
    """This is the tensor cores' rate, from float16 into float32."""


CARDS = {
    "H100": Card(bytes=3.35, instructions=33.5, float64=16.7, multiply_adds=495),
    "RTX 4090": Card(bytes=1.008, instructions=41.3, float64=0.645, multiply_adds=82.6),
}
EXECUTOR = Machine(processor="counted on the CPU", instruction_set="PTX for sm_80")


class Job(NamedTuple):
    """Names a call whose kernel launches are counted."""

    name: str
    values: Tensor
    """This is the call's input. The counts are divided by its number of values."""
    run: Callable[[Tensor], object]


def _batch_norm(x: Tensor) -> None:
    y = batch_norm_fused(x.requires_grad_(), nn.BatchNorm2d(x.shape[1]), None, True, "triton")
    y.backward(x.detach())


def jobs() -> Iterator[Job]:
    generator = torch.Generator().manual_seed(0)

    def draw(*sizes: int) -> Tensor:
        return torch.randn(sizes, generator=generator)

    def confidence(z: Tensor) -> object:
        sizes = [z.shape[1] // 10] * 10
        return uf.task_confidence(z, torch.linspace(1, 2, z.shape[1]), sizes)

    for z in (3 * draw(4096, 100), 3 * draw(512, 1000), 3 * draw(4, 128_000)):
        size = f"{len(z):,} x {z.shape[1]:,}"
        yield Job(f"Five scores, {size}", z, uf.score_logits)
        yield Job(f"Energy at T = 1,000, {size}", z, lambda z: uf.energy(z, temperature=1000))
        yield Job(f"Task confidence, {size}", z, confidence)
        yield Job(f"GEN, {size}", z, generalised_entropy)
    features, maps = draw(256, 2048).relu(), draw(8, 2048 * 49).relu()
    yield Job("Shaping, 256 x 2,048", features, lambda x: shape_rows(x, 205, "sharpen"))
    yield Job(
        "Shaping, 8 x 2,048 x 7 x 7", maps, lambda x: shape_rows(x, 35_000, "scale", pixels=49)
    )
    yield Job("Quantiles, 256 x 2,048", features, lambda x: quantiles(x, [0.9]))
    yield Job("One quantile of 4,000,000", draw(1, 4_000_000), lambda x: quantiles(x, [0.9]))

    points = draw(100, 128)[torch.arange(8192) % 100] + draw(8192, 128)
    centroids, far = points[:100] + 0.5, torch.cat([points[:90], 100 + draw(10, 128)])
    size = "8,192 x 128, k = 100"
    yield Job(f"Assignment, {size}", points, lambda x: uf.assign(x, centroids))
    yield Job(
        f"Ten empty clusters, {size}", points, lambda x: uf.kmeans(x, 100, init=far, max_iter=1)
    )
    yield Job(
        f"k-means++ and two iterations, {size}", points, lambda x: uf.kmeans(x, 100, max_iter=2)
    )
    yield Job("Neighbours, 128 in 8,192 x 128", points, lambda x: uf.neighbours(x[:128] + 1, 10, x))
    activations = draw(128, 32, 32, 16).bfloat16().permute(0, 3, 1, 2)
    yield Job("Batch norm both ways, 128 x 16 x 32 x 32", activations, _batch_norm)


def multiply_adds(launch: ptx.Launch) -> int:
    """Counts the tensor cores' multiply-adds. Each of four warps does a quarter of a wgmma."""
    total = 0
    for opcode, count in launch.instructions.items():
        if found := re.match(r"(wg)?mma\..*\.m(\d+)n(\d+)k(\d+)", opcode):
            total += count * int(found[2]) * int(found[3]) * int(found[4]) // (4 if found[1] else 1)
    return total


def count_kernel(job: Job, launches: list[ptx.Launch]) -> Case:
    """Sums the launches of one kernel. ptxas removes most moves, so those are left out."""
    distinct_bytes = sum(each.distinct_bytes for each in launches)
    loaded_bytes = sum(each.bytes["ld"] + each.bytes["cp"] for each in launches)
    issued = sum(each.instructions.total() - each.count("mov", "param") for each in launches)
    work = {
        "instructions": 32 * issued,
        "float64": sum(each.float64 for each in launches),
        "multiply_adds": sum(map(multiply_adds, launches)),
    }

    size = job.values.numel()
    values: dict[str, float | str] = {
        "Launches": len(launches),
        "Programs": max(each.programs for each in launches),
        "Bytes": round(distinct_bytes / size, 2),
        "Reads of the input": round(loaded_bytes / job.values.nbytes, 2),
        "Instructions": round(work["instructions"] / size, 1),
        "In float64": round(work["float64"] / size, 1),
        "Tensor multiply-adds": round(work["multiply_adds"] / size, 1),
    }
    for name, card in CARDS.items():
        memory_time = distinct_bytes / card.bytes
        multiples = {"memory": 1.0}
        multiples |= {unit: n / getattr(card, unit) / memory_time for unit, n in work.items()}
        busiest = max(multiples, key=multiples.__getitem__)
        values[name] = round(multiples[busiest], 1)
        values[f"{name} is limited by"] = busiest.replace("multiply_adds", "tensor cores")
    return Case(
        group="Kernel counts",
        name=f"{job.name}: `{launches[0].name.removesuffix('_kernel')}`",
        values=values,
        versions={"triton": triton.__version__},
    )


def count_jobs(driver: ptx.Driver, words: list[str]) -> Iterator[Case]:
    """Yields a case for each kernel of each job whose name has one of the words, or of all."""
    for job in jobs():
        if words and not any(word.lower() in job.name.lower() for word in words):
            continue
        with driver.recording() as launches:
            job.run(job.values)
        for name in dict.fromkeys(launch.name for launch in launches):
            yield count_kernel(job, [launch for launch in launches if launch.name == name])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", help="count only the jobs with one of these words")
    figure_file.add_option(parser)
    options = parser.parse_args()
    os.environ["UCL_FAST_BACKEND"] = "triton"
    cases = list(count_jobs(ptx.install(80), options.words))
    print("Counts of the PTX for sm_80, for each value of the job's input. They are not timings.\n")
    print(table.case_table(cases))
    if options.figures:
        figure_file.store(options.figures, EXECUTOR, cases)


if __name__ == "__main__":
    main()
