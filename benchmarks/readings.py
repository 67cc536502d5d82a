"""Compares the readings of task confidence that the paper's abstract allows, on a run's logits.

    python benchmarks/readings.py RUN

A reading removes the bias, takes the largest output, and divides it by an entropy. The best one is
chosen on the first two steps, so the later ones judge it fairly.
"""

import argparse
import itertools
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import ucl_fast as uf
from ucl_fast.experiment.run_folder import RunFolder, StepRecord
from ucl_fast.ops.task_confidence import task_mean_norms

CHOSEN_ON = 2  # The readings are ranked on this many first steps.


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


BIASES: dict[str, Callable[[Tensor, StepRecord], Tensor]] = {
    "class norm": divide_by_class_norm,
    "none": lambda z, step: z,
    "class norm, same scale": divide_by_relative_norm,
    "task norm": lambda z, step: z / mean_by_task(step.knowledge.weight_norms, step),
    "cosine": lambda z, step: (
        divide_by_class_norm(z, step) / step.outputs.features.norm(dim=1)[:, None]
    ),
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


def confidence(step: StepRecord, bias: str, output: str, spread: str) -> Tensor:
    """Computes one reading, named by its keys in `BIASES`, `OUTPUTS` and `ENTROPIES`."""
    plain = step.outputs.logits.double()
    z = BIASES[bias](plain, step)
    return OUTPUTS[output](z) / (ENTROPIES[spread](z, step.knowledge.task_sizes, plain) + 1e-5)


def auroc(step: StepRecord, reading: tuple[str, str, str]) -> float:
    scores = -confidence(step, *reading)
    return uf.ood_metrics(scores[~step.is_novel], scores[step.is_novel]).auroc


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run's folder")
    folder = RunFolder(parser.parse_args().run)
    scored = [index for index, step in enumerate(folder.read_results()["steps"]) if step["ood"]]
    steps = [*map(folder.read_step, scored)]
    for step in steps:
        ours = -step.scores["task_confidence"]
        torch.testing.assert_close(confidence(step, *TASK_CONFIDENCE), ours, rtol=1e-4, atol=0)
    table = {reading: [auroc(step, reading) for step in steps] for reading in READINGS}
    numbers = [f"Step {index + 1}" for index in scored]
    columns = ["Bias removed by", "Largest", "Entropy of", *numbers, "First two", "Others"]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for reading in sorted(table, key=lambda reading: -np.mean(table[reading][:CHOSEN_ON])):
        values = table[reading]
        means = [np.mean(part) for part in (values[:CHOSEN_ON], values[CHOSEN_ON:]) if part]
        cells = [*reading, *(f"{value:.3f}" for value in (*values, *means))]
        print("|", " | ".join(cells), "|", "(task_confidence)" * (reading == TASK_CONFIDENCE))


if __name__ == "__main__":
    main()
