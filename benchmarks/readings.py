"""Compares the readings of task confidence that the paper's abstract allows, on a run's logits.

    python benchmarks/readings.py RUN

A reading removes the bias, takes the largest output, and divides it by an entropy. RUN must hold
its outputs. For the shipped runs, which do not, use paper_table.py.
"""

import argparse
import itertools
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from table import markdown
from torch import Tensor

from ucl_fast.experiment.results import compute_ood_metrics
from ucl_fast.experiment.run_folder import RunFolder, StepRecord
from ucl_fast.experiment.tables import format_number
from ucl_fast.ops.task_confidence import task_mean_norms


def mean_by_task(values: Tensor, step: StepRecord) -> Tensor:
    """Replaces each class's value by the mean over its task."""
    return task_mean_norms(values, step.knowledge.task_sizes)


def usual_logits(step: StepRecord) -> Tensor:
    """Returns each class's mean logit on its own reference rows."""
    labels, logits = step.knowledge.labels, step.knowledge.all_logits().double()
    return labels.bincount(logits[torch.arange(len(labels)), labels]) / labels.bincount()


def divide_by_class_norm(z: Tensor, step: StepRecord) -> Tensor:
    return z / step.knowledge.weight_norms


def divide_by_relative_norm(z: Tensor, step: StepRecord) -> Tensor:
    """Divides by each class's weight norm over the mean norm, which keeps the logits' scale."""
    return divide_by_class_norm(z, step) * step.knowledge.weight_norms.mean()


def to_cosines(z: Tensor, step: StepRecord) -> Tensor:
    """Divides by the weights' and the features' norms, unless the head has done so already."""
    if (step.knowledge.weight_norms == 1).all():
        return z
    cosines: Tensor = divide_by_class_norm(z, step) / step.outputs.features.norm(dim=1)[:, None]
    return cosines


BIASES: dict[str, Callable[[Tensor, StepRecord], Tensor]] = {
    "class norm": divide_by_class_norm,
    "none": lambda z, step: z,
    "class norm, same scale": divide_by_relative_norm,
    "task norm": lambda z, step: z / mean_by_task(step.knowledge.weight_norms, step),
    "cosine": to_cosines,
    "task's usual logit": lambda z, step: z - mean_by_task(usual_logits(step), step),
}
OUTPUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda z: z.softmax(1).amax(1),
    "logit": lambda z: z.amax(1),
}


def entropy(shares: Tensor) -> Tensor:
    """Returns each row's entropy as a share of the greatest possible, or 1 for a single class."""
    width = shares.shape[1]
    summed: Tensor = torch.special.entr(shares).sum(1)
    return summed / math.log(width) if width > 1 else torch.ones_like(summed)


def winning_task_entropy(z: Tensor, sizes: list[int], values: Tensor, rescaled: bool) -> Tensor:
    """Returns the entropy of the softmax of `values` over the task with the largest `z`.

    With `rescaled`, that task's part of the softmax is first made to sum to 1.
    """
    parts = (
        [part.softmax(1) for part in values.split(sizes, 1)]
        if rescaled
        else values.softmax(1).split(sizes, 1)
    )
    winner = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))[z.argmax(1)]
    return torch.stack([*map(entropy, parts)], 1)[torch.arange(len(z)), winner]


# Each takes the corrected logits, the tasks' sizes and the plain logits.
ENTROPIES: dict[str, Callable[[Tensor, list[int], Tensor], Tensor]] = {
    "task's own softmax": lambda z, sizes, plain: winning_task_entropy(z, sizes, z, True),
    "none": lambda z, sizes, plain: torch.ones(len(z)),
    "task's part of the softmax": lambda z, sizes, plain: winning_task_entropy(z, sizes, z, False),
    "task's own, uncorrected": lambda z, sizes, plain: winning_task_entropy(z, sizes, plain, True),
    "all classes": lambda z, sizes, plain: entropy(z.softmax(1)),
}
READINGS = [*itertools.product(BIASES, OUTPUTS, ENTROPIES)]
TASK_CONFIDENCE = READINGS[0]  # This is the reading that the library implements.
HEADING = "Bias removed by; largest; entropy of"


def confidence(step: StepRecord, bias: str, output: str, spread: str) -> Tensor:
    """Computes one reading, named by its keys in `BIASES`, `OUTPUTS` and `ENTROPIES`."""
    plain = step.outputs.logits.double()
    z = BIASES[bias](plain, step)
    return OUTPUTS[output](z) / (ENTROPIES[spread](z, step.knowledge.task_sizes, plain) + 1e-5)


def score_readings(step: StepRecord) -> dict[str, Tensor]:
    """Returns each reading's outlier scores, by its three keys joined with semicolons."""
    ours = -confidence(step, *TASK_CONFIDENCE)
    torch.testing.assert_close(ours, step.scores["task_confidence"], rtol=1e-4, atol=0)
    return {"; ".join(reading): -confidence(step, *reading) for reading in READINGS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run's folder")
    folder = RunFolder(parser.parse_args().run)
    scored = [index for index, step in enumerate(folder.read_results()["steps"]) if step["ood"]]
    steps = [
        compute_ood_metrics(score_readings(step), step.is_novel)
        for step in map(folder.read_step, scored)
    ]
    aurocs = {name: [step[name]["auroc"] for step in steps] for name in steps[0]}
    rows = [
        [name, *map(format_number, [*aurocs[name], np.mean(aurocs[name])])]
        for name in sorted(aurocs, key=lambda name: -np.mean(aurocs[name]))
    ]
    print(markdown([HEADING, *(f"Step {index + 1}" for index in scored), "Mean"], rows))


if __name__ == "__main__":
    main()
