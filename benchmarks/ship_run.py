"""Copies a run's finished steps to a folder that is small enough to commit.

    python benchmarks/ship_run.py runs/distill benchmarks/reference_runs/distill-step20 cifar100

The copy has each step's model, with its matrices and filters in float16, and no images or outputs.
Its results.json holds the figures that those rounded weights give.
"""

import argparse
from pathlib import Path

from torch import Tensor

import ucl_fast as uf
from ucl_fast.experiment.run_folder import MODEL_CHECKSUM, RunFolder
from ucl_fast.store.checksums import add_checksum


def to_float16(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rounds the matrices and filters. Batch norm's vectors stay, since variances can be tiny."""
    return {
        name: t.half() if name.startswith(("encoder.", "head.blocks")) and t.ndim in (2, 4) else t
        for name, t in tensors.items()
    }


def ship(run: Path, out: Path, data: str) -> None:
    """Writes the rounded models to `out`, and evaluates the run's detectors on them again."""
    source, copy = RunFolder(run), RunFolder(out)
    results = source.read_results()
    out.mkdir(parents=True, exist_ok=True)
    for index, step in enumerate(results["steps"]):
        step[MODEL_CHECKSUM] = copy.write_model(index, to_float16(source.read_model(index)))
        del step["checksum"]  # It covers the step's outputs, which the copy leaves out.
    copy.write_results(add_checksum(results))
    copy.write_results(uf.evaluate(out, list(results["config"]["detectors"]), data=data))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path, help="the run's folder")
    parser.add_argument("out", type=Path, help="the folder for the copy")
    parser.add_argument("data", help="the run's data: digits, cifar100 or an .npz file")
    ship(**vars(parser.parse_args()))
