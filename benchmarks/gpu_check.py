"""Runs the GPU tests, the GPU benchmarks and a tile sweep within 10 minutes.

    python benchmarks/gpu_check.py [LOG.md]

The timings go to a file in benchmarks/figures/ that is named after the GPU. With --rehearse no GPU
is needed, and no timings are kept. Every stage then runs on the PTX executor, on few rows, one
command at a time and for as long as it takes.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import environment
import figure_file
import torch

ROOT = Path(__file__).parents[1]
PYTEST = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
TESTS = [*PYTEST, "-n", "4", "--benchmark-disable", "-m", ""]
CHECK = ["-m", "ucl_fast", "check", "--device", "cuda"]
KERNELS = ["-k", "triton or gpu"]
BENCHMARK = [*PYTEST, "--benchmark-only", "-k", "cuda"]
TILE_SWEEP = ["benchmarks/tile_sweep.py"]
BENCHMARK_SECONDS = {"assign": 45, "neighbours": 35, "kmeans": 45, "training": 35, "scores": 90}
Stages = dict[str, tuple[float | None, list[list[str]]]]


def find_tests(*names: str) -> list[str]:
    """Returns the test files of these names, in whichever folder of tests/ they lie."""
    return [str(next(ROOT.glob(f"tests/**/test_{name}.py")).relative_to(ROOT)) for name in names]


# A stage has a time limit in seconds, and commands that run side by side, since compiling takes
# most of the tests' time. Each command is a process of its own, so a fault on the GPU ends only
# that one. The first two stages are the most informative.
STAGES: Stages = {
    "Every kernel against float64": (
        70,
        [
            CHECK,
            [*TESTS, *find_tests("cuda_graph", "batch_norm")],
        ],
    ),
    "Kernel tests": (
        110,
        [
            [*TESTS, *KERNELS, *find_tests("assign")],
            [*TESTS, *KERNELS, *find_tests("neighbours")],
            [*TESTS, *KERNELS, *find_tests("kmeans")],
            [
                *TESTS,
                *KERNELS,
                *find_tests("scores", "task_confidence", "generalised_entropy", "herd"),
            ],
            [*TESTS, *KERNELS, *find_tests("shaping")],
        ],
    ),
    **{
        f"Benchmark: {name}": (seconds, [[*BENCHMARK, f"benchmarks/test_{name}.py"]])
        for name, seconds in BENCHMARK_SECONDS.items()
    },
    "The learner and the detectors": (
        70,
        [
            [*TESTS, *find_tests("learner", "run", "discovery")],
            [*TESTS, *KERNELS, *find_tests("odin", "detectors", "kmeans_estimator")],
        ],
    ),
    "Tile sweep": (90, [TILE_SWEEP]),
}


def figures_path(gpu_name: str) -> Path:
    """Returns the file for a GPU's figures, such as figures/nvidia-h100-80gb-hbm3.json."""
    return figure_file.FOLDER / f"{'-'.join(re.findall('[a-z0-9]+', gpu_name.lower()))}.json"


def with_figures(stages: Stages, path: Path) -> Stages:
    """Makes the benchmarks and the tile sweep store their timings in this file."""

    def changed(command: list[str]) -> list[str]:
        is_timed = "--benchmark-only" in command or command == TILE_SWEEP
        return [*command, f"--figures={path}"] if is_timed else command

    return {name: (limit, [*map(changed, commands)]) for name, (limit, commands) in stages.items()}


def as_rehearsal(stages: Stages) -> Stages:
    """Removes the time limits and the parallel workers, and puts the check on the executor.

    The tests use the executor by themselves, and the benchmarks do when gpu.py is told to.
    """

    def changed(command: list[str]) -> list[str]:
        if command == CHECK:
            return ["-m", "ptx", "-m", "ucl_fast", "check", "--device", "cpu"]
        return [*command, "-n", "0"] if "-n" in command else command

    return {name: (None, [*map(changed, commands)]) for name, (_, commands) in stages.items()}


def run_python(arguments: list[str], seconds: float | None) -> tuple[bool, str]:
    """Returns whether the command succeeded in time, and its output as Markdown."""
    with tempfile.TemporaryFile("w+") as log:
        try:
            command = [sys.executable, "-u", *arguments]
            done = subprocess.run(command, cwd=ROOT, stdout=log, stderr=log, timeout=seconds)
            ending = f"Exit status {done.returncode}." if done.returncode else ""
        except subprocess.TimeoutExpired:
            ending = f"Stopped after {seconds} s."
        log.seek(0)
        return not ending, f"`python {' '.join(arguments)}`\n\n```\n{log.read()}{ending}\n```\n"


def run_stages(stages: Stages, title: str, path: Path) -> bool:
    """Runs every stage, even after a failure, and returns whether all of them passed.

    The log at `path` is written anew after each stage.
    """
    parts, passed = [f"# {title}\n"], True
    for name, (seconds, commands) in stages.items():
        with ThreadPoolExecutor(len(commands) if seconds else 1) as pool:
            outcomes = list(pool.map(run_python, commands, [seconds] * len(commands)))
        good = all(ok for ok, _ in outcomes)
        print(f"{name}: {'passed' if good else 'FAILED'}", flush=True)
        parts += [f"## {name}\n", *(text for _, text in outcomes)]
        path.write_text("\n".join(parts), encoding="utf-8")
        passed &= good
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("log", type=Path, nargs="?", default=Path("gpu-check.md"))
    parser.add_argument("--rehearse", action="store_true", help="run on the PTX executor")
    figure_file.add_option(parser)
    options = parser.parse_args()
    figures = options.figures
    if options.rehearse:
        os.environ.update(UCL_FAST_REHEARSAL="1", PYTHONPATH=str(ROOT / "tests"))
        stages = as_rehearsal(STAGES)
        title = "A rehearsal on the PTX executor: the times mean nothing"
    elif torch.cuda.is_available():
        machine = environment.this_machine()
        stages, title = STAGES, f"{machine.gpu}, torch {torch.__version__}"
        figures = figures or figures_path(machine.gpu)
        try:
            figure_file.open_for(figures, machine)
        except ValueError as error:
            sys.exit(f"{error} with --figures")
    else:
        sys.exit("gpu-check needs a CUDA GPU, and torch sees none; --rehearse runs without one")
    if figures:
        stages = with_figures(stages, figures.resolve())
    succeeded = run_stages(stages, title, options.log)
    print(f"Log: {options.log}" + (f"\nFigures: {figures}" if figures else ""))
    sys.exit(not succeeded)


if __name__ == "__main__":
    main()
