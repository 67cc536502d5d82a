"""How well scores tell known from novel, and how much a learner keeps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

from ucl_fast.ops.inputs import Array, as_labels, as_tensor


@dataclass(frozen=True)
class OODMetrics:
    auroc: float
    aupr_in: float
    """Average precision with known as the positive class."""
    aupr_out: float
    """Average precision with novel as the positive class."""
    fpr95: float
    """The share of novel rows accepted when 95% of the known are."""
    fpr95_novel: float
    """The share of known rows rejected when 95% of the novel are caught."""


def ood_metrics(known_scores: Array, novel_scores: Array) -> OODMetrics:
    """Metrics of outlier scores, where higher means more novel. No threshold is interpolated."""
    known, novel = _scores(known_scores, "known_scores"), _scores(novel_scores, "novel_scores")
    # Every metric depends on the order alone, and ranks let infinite scores through.
    ranks = np.unique(np.concatenate([known, novel]), return_inverse=True)[1]
    is_novel = np.arange(len(ranks)) >= len(known)
    return OODMetrics(
        auroc=float(roc_auc_score(is_novel, ranks)),
        aupr_in=float(average_precision_score(~is_novel, -ranks)),
        aupr_out=float(average_precision_score(is_novel, ranks)),
        fpr95=_fpr95(~is_novel, -ranks),
        fpr95_novel=_fpr95(is_novel, ranks),
    )


def _scores(value: Array, name: str) -> np.ndarray:
    scores = as_tensor(value, name).detach().cpu().double().numpy()
    if scores.ndim != 1:
        raise ValueError(f"{name} has shape {scores.shape}; expected (n,)")
    if len(scores) == 0:
        raise ValueError(f"{name} is empty; expected at least one score")
    if np.isnan(scores).any():
        raise ValueError(f"{name}[{np.isnan(scores).argmax()}] is NaN; expected a number")
    return scores


def _fpr95(positive: np.ndarray, scores: np.ndarray) -> float:
    fpr, tpr, _ = roc_curve(positive, scores, drop_intermediate=False)
    return float(fpr[np.argmax(tpr >= 0.95)])


def matched_hits(predicted: Array, true: Array) -> np.ndarray:
    """Which rows are right under the best one-to-one matching of predicted ids to true classes."""
    n_rows = len(predicted)
    if n_rows == 0:
        raise ValueError("predicted is empty; expected at least one label")
    (ids, rows), (classes, columns) = (
        np.unique(as_labels(labels, name, n_rows).numpy(force=True), return_inverse=True)
        for labels, name in ((predicted, "predicted"), (true, "true"))
    )
    counts = np.zeros((len(ids), len(classes)), dtype=np.int64)
    np.add.at(counts, (rows, columns), 1)
    matched = np.zeros_like(counts, dtype=bool)
    matched[linear_sum_assignment(counts, maximize=True)] = True
    return np.asarray(matched[rows, columns])


def matched_accuracy(predicted: Array, true: Array) -> float:
    """Accuracy under the best one-to-one matching of predicted ids to true classes."""
    return float(matched_hits(predicted, true).mean())


def forgetting(accuracies: Sequence[Sequence[float]]) -> float:
    """The mean, over all tasks but the last, of a task's best earlier accuracy less its last.

    Row t of `accuracies` holds the accuracy on tasks 0 to t after learning task t; anything
    further right is ignored. After one task nothing is forgotten.
    """
    if len(accuracies) == 0:
        raise ValueError("accuracies is empty; expected a row for each task")
    for task, row in enumerate(accuracies):
        if len(row) <= task:
            raise ValueError(f"accuracies[{task}] has {len(row)} entries; expected {task + 1}")
    *earlier, last = accuracies
    drops = [max(row[task] for row in earlier[task:]) - last[task] for task in range(len(earlier))]
    return float(sum(drops) / len(drops)) if drops else 0.0
