"""Compares a file's decisions with the library's, before the file is written."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ucl_fast.deploy.graphs import Graph, Runner

_BATCH_ROWS = 32


class Case(NamedTuple):
    """Holds some inputs, and the labels and scores that the library gives them."""

    inputs: Tensor
    labels: Tensor
    scores: Tensor
    is_tied: Tensor
    """This is True where the two best logits are so close that rounding may choose the label."""


@dataclass(frozen=True)
class Plan:
    """Describes a file to write, and the cases to check it on."""

    graph: Graph
    metadata: dict[str, Any]
    known_scores: Tensor
    cases: Iterable[Case]
    after_backbone: tuple[Graph, Iterable[Case]] | None = None
    """This checks the graph from the features on, if the held-out rows are kept as features."""


def tolerance(device: torch.device) -> float:
    """Returns the relative error that is allowed when the library ran on `device`.

    It is wider for a GPU, whose convolutions keep only 10 bits, since the file runs on the CPU.
    """
    return 1e-2 if device.type == "cpu" else 5e-2


def find_ties(logits: Tensor) -> Tensor:
    """Tells for each row whether its two best logits are within the tolerance of each other."""
    best = logits.float().topk(min(2, logits.shape[1])).values
    return (best[:, 0] - best[:, -1] <= tolerance(logits.device) * best.abs().amax(1)).cpu()


def _error_scale(scores: Tensor, known: Tensor) -> Tensor:
    """Returns each score's distance from the known scores' median, plus their spread.

    Errors are measured against this and not against a score's own size, since some detectors'
    scores are large and differ only in their last digits.
    """
    finite = known[known.isfinite()].cpu()  # The known scores are sorted.
    low, median, high = (finite[int(share * len(finite))] for share in (0.1, 0.5, 0.9))
    return (scores - median).abs() + high - low


def threshold_margin(threshold: float, known: Tensor) -> float:
    """Returns what a file adds to the threshold. It stays short of the next known score.

    The threshold is one known row's score, and the margin keeps rounding from making that row
    novel.
    """
    gaps = known[known > threshold].cpu()[:1] - threshold
    scale = _error_scale(known.new_tensor([threshold]).cpu(), known)
    return float(torch.cat([gaps / 2, 2e-5 * scale]).min())


def compare(run: Runner, graph: Graph, cases: Iterable[Case], known: Tensor) -> tuple[int, int]:
    """Runs the file on the cases, and compares its results with the library's.

    Returns:
        The number of rows compared, and the number for which rounding changed a decision.

    Raises:
        ValueError: A score or a label differs by more than rounding explains.
    """
    n_rows = n_changed = 0
    for case in cases:
        # The first row runs alone, to check a batch of one as well.
        n_full, n_left = divmod(len(case.inputs) - 1, _BATCH_ROWS)
        sizes = [1, *[_BATCH_ROWS] * n_full, n_left]
        parts = [run(batch) for batch in case.inputs.split(sizes) if len(batch)]
        labels, scores, is_novel = map(torch.cat, zip(*parts, strict=True))
        got, expected = scores.double(), case.scores.cpu().double()
        allowed = tolerance(graph.example.device) * _error_scale(expected, known)
        allowed += 16 * torch.finfo(scores.dtype).eps * expected.abs()
        is_close = ((got - expected).abs() <= allowed) & expected.isfinite()
        is_close |= (got == expected) | (got.isnan() & expected.isnan())
        is_relabelled = labels != case.labels.cpu()
        if (is_wrong := ~is_close | (is_relabelled & ~case.is_tied)).any():
            row = tuple(is_wrong.nonzero()[0])
            raise ValueError(
                f"the exported graph gives the label {int(labels[row])} and the score "
                f"{float(got[row]):.8g} where the library gives {int(case.labels.cpu()[row])} and "
                f"{float(expected[row]):.8g}, so nothing is written; a model or a detector that is "
                "random, keeps state, or depends on the batch cannot be exported"
            )
        is_changed = is_relabelled | (is_novel == (expected <= graph.threshold))
        n_rows += len(labels)
        n_changed += int(is_changed.reshape(len(labels), -1).any(1).sum())
    return n_rows, n_changed
