"""Runs the GPU tests, the GPU benchmarks and a tile sweep within 10 minutes, and keeps the figures.

    python benchmarks/gpu_check.py [FILE.md]

With --rehearse it needs no GPU. Every stage then runs on the PTX executor, on few rows, one command
at a time and for as long as it takes.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
PYTEST = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
TESTS = [*PYTEST, "-n", "4", "--benchmark-disable", "-m", ""]
CHECK = ["-m", "ucl_fast", "check", "--device", "cuda"]
KERNELS = ["-k", "triton or gpu"]
BENCHMARK = [*PYTEST, "--benchmark-only", "-k", "cuda"]
BENCHMARKS = {"assign": 45, "neighbours": 35, "kmeans": 45, "training": 35, "scores": 90}
Stages = dict[str, tuple[float | None, list[list[str]]]]


def files(*names: str) -> list[str]:
    """Returns the test files of these names, in whichever folder of tests/ they lie."""
    return [str(next(ROOT.glob(f"tests/**/test_{name}.py")).relative_to(ROOT)) for name in names]


# Seconds, and commands that run side by side, since compiling takes most of the tests' time. Each
# is a process of its own, so a fault on the GPU ends only that one. The first two tell the most.
STAGES: Stages = {
    "Every kernel against float64": (
        70,
        [
            CHECK,
            [*TESTS, *files("cuda_graph", "batch_norm")],
        ],
    ),
    "Kernel tests": (
        110,
        [
            [*TESTS, *KERNELS, *files("assign")],
            [*TESTS, *KERNELS, *files("neighbours")],
            [*TESTS, *KERNELS, *files("kmeans")],
            [*TESTS, *KERNELS, *files("scores", "task_confidence", "generalised_entropy", "herd")],
            [*TESTS, *KERNELS, *files("shaping")],
        ],
    ),
    **{
        f"Benchmark: {name}": (seconds, [[*BENCHMARK, f"benchmarks/test_{name}.py"]])
        for name, seconds in BENCHMARKS.items()
    },
    "The learner and the detectors": (
        70,
        [
            [*TESTS, *files("learner", "protocol", "discovery")],
            [*TESTS, *KERNELS, *files("odin", "detectors", "kmeans_estimator")],
        ],
    ),
    "Tile sweep": (90, [["benchmarks/tile_sweep.py"]]),
}


def rehearsed(stages: Stages) -> Stages:
    """The tests take the executor by themselves, and the benchmarks where gpu.py is told to."""

    def changed(command: list[str]) -> list[str]:
        if command == CHECK:
            return ["-m", "ptx", "-m", "ucl_fast", "check", "--device", "cpu"]
        return [*command, "-n", "0"] if "-n" in command else command

    return {name: (None, [*map(changed, commands)]) for name, (_, commands) in stages.items()}


def run(arguments: list[str], seconds: float | None) -> tuple[bool, str]:
    """Whether Python ended well and in time, and all that it had printed."""
    with tempfile.TemporaryFile("w+") as log:
        try:
            command = [sys.executable, "-u", *arguments]
            done = subprocess.run(command, cwd=ROOT, stdout=log, stderr=log, timeout=seconds)
            ending = f"Exit status {done.returncode}." if done.returncode else ""
        except subprocess.TimeoutExpired:
            ending = f"Stopped after {seconds} s."
        log.seek(0)
        return not ending, f"`python {' '.join(arguments)}`\n\n```\n{log.read()}{ending}\n```\n"


def check(stages: Stages, title: str, path: Path) -> bool:
    """Writes the file after each stage, and goes on after a failure."""
    parts, passed = [f"# {title}\n"], True
    for name, (seconds, commands) in stages.items():
        with ThreadPoolExecutor(len(commands) if seconds else 1) as pool:
            outcomes = list(pool.map(run, commands, [seconds] * len(commands)))
        good = all(ok for ok, _ in outcomes)
        print(f"{name}: {'passed' if good else 'FAILED'}", flush=True)
        parts += [f"## {name}\n", *(text for _, text in outcomes)]
        path.write_text("\n".join(parts), encoding="utf-8")
        passed &= good
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path, nargs="?", default=Path("gpu-check.md"))
    parser.add_argument("--rehearse", action="store_true", help="run on the PTX executor")
    options = parser.parse_args()
    if options.rehearse:
        os.environ.update(UCL_FAST_REHEARSAL="1", PYTHONPATH=str(ROOT / "tests"))
        stages, title = rehearsed(STAGES), "A rehearsal on the PTX executor: the times mean nothing"
    elif torch.cuda.is_available():
        stages, title = STAGES, f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    else:
        sys.exit("gpu-check needs a CUDA GPU, and torch sees none; --rehearse runs without one")
    succeeded = check(stages, title, options.out)
    print(f"Figures: {options.out}")
    sys.exit(not succeeded)
