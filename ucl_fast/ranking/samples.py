"""Defines the records of the rows that a ranking works on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from ucl_fast.detectors.core.models import Model
from ucl_fast.learner.novelty.detectors import Knowledge

Batches: TypeAlias = Callable[[], Iterator[Tensor]]
LabelledBatches: TypeAlias = Callable[[], Iterator[tuple[Tensor, Tensor]]]


@dataclass(frozen=True)
class Sample:
    """Holds a model's outputs for some rows. Missing features or logits have no columns."""

    features: Tensor
    logits: Tensor
    labels: np.ndarray | None
    inputs: Batches | None = None
    """This reads the model's inputs again, so that they need not all be held in memory."""

    def __len__(self) -> int:
        return len(self.features)

    def select(self, kept: np.ndarray) -> "Sample":
        """Returns the rows for which the mask `kept` is True."""
        mask = torch.from_numpy(kept)
        labels = None if self.labels is None else self.labels[kept]
        inputs = self.inputs and select_inputs(self.inputs, mask)
        return Sample(self.features[mask], self.logits[mask], labels, inputs)


def select_inputs(inputs: Batches, kept: Tensor) -> Batches:
    """Returns a reader of only those inputs for which the mask `kept` is True."""

    def batches() -> Iterator[Tensor]:
        start = 0
        for x in inputs():
            chosen = kept[start : start + len(x)]
            start += len(x)
            if chosen.any():
                yield x[chosen]

    return batches


def with_labels(inputs: Batches, labels: Tensor) -> LabelledBatches:
    """Returns a reader that gives each batch of `inputs` with its labels, on the CPU."""

    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        start = 0
        for x in inputs():
            yield x, labels[start : start + len(x)].cpu()
            start += len(x)

    return batches


@dataclass(frozen=True)
class RankingData:
    """Holds the rows that detectors are fitted on, and those that they must tell apart."""

    fit: Knowledge
    classes: np.ndarray
    """This gives the class that each of `fit`'s labels stands for. Merged labels share one."""
    known: Sample
    novel: list[Sample]
    head: nn.Linear | str
    """This is the last layer, or the reason why there is no linear one."""
    model: Model | None = None
    fit_inputs: LabelledBatches | None = None
    """This reads inputs to fit on, with labels as in `fit`. A learner gives its exemplars."""
    is_frozen: bool = False
    """This is True for a learner whose backbone learned nothing from its classes."""
    notes: list[str] = field(default_factory=list)
    unusable_logits: str = ""
    """This is the reason why the model's logits were set aside, if they were."""
