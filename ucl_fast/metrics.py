"""Measures how well scores tell known from novel, how well clusters match, and forgetting."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

from ucl_fast.ops.inputs import Array, as_labels, as_tensor


@dataclass(frozen=True)
class OODMetrics:
    """The measures of how well outlier scores separate known from novel rows, each from 0 to 1."""

    auroc: float
    """The area under the ROC curve."""
    aupr_in: float
    """The average precision with known as the positive class."""
    aupr_out: float
    """The average precision with novel as the positive class."""
    fpr95: float
    """The share of novel rows accepted when 95% of the known are."""
    fpr95_novel: float
    """The share of known rows rejected when 95% of the novel are caught."""


def ood_metrics(known_scores: Array, novel_scores: Array) -> OODMetrics:
    """Measures how well outlier scores, where higher means more novel, tell known from novel.

    Only the order of the scores counts, so infinite ones are allowed. No threshold is interpolated.

    Args:
        known_scores: The scores (n,) of rows of known classes.
        novel_scores: The scores (m,) of novel rows.

    Returns:
        A record of floats. `auroc` is the area under the ROC curve. `aupr_in` and `aupr_out` are
        the average precision with known, and with novel, as the positive class. `fpr95` is the
        share of novel rows accepted when 95% of the known are, and `fpr95_novel` the share of known
        rows rejected when 95% of the novel are caught.

    Raises:
        ValueError: If either set of scores is empty, is not a vector, or holds NaN.
        TypeError: If the scores are not real numbers.

    Examples:
        >>> import ucl_fast as uf
        >>> uf.ood_metrics([0.1, 0.4], [0.3, 0.9]).auroc
        0.75
    """
    known, novel = (
        _as_scores(known_scores, "known_scores"),
        _as_scores(novel_scores, "novel_scores"),
    )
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


def _as_scores(value: Array, name: str) -> np.ndarray:
    scores = as_tensor(value, name).detach().cpu().double().numpy()
    if scores.ndim != 1:
        raise ValueError(f"{name} has shape {scores.shape}; expected (n,)")
    if len(scores) == 0:
        raise ValueError(f"{name} is empty; expected at least one score")
    if np.isnan(scores).any():
        raise ValueError(f"{name}[{np.isnan(scores).argmax()}] is NaN; expected a number")
    return scores


def _fpr95(positive: np.ndarray, scores: np.ndarray) -> float:
    """Returns the false positive rate at the first threshold that catches 95% of the positives."""
    fpr, tpr, _ = roc_curve(positive, scores, drop_intermediate=False)
    return float(fpr[np.argmax(tpr >= 0.95)])


def matched_hits(predicted: Array, true: Array) -> np.ndarray:
    """Returns which rows are right under the best one-to-one matching of ids to true classes."""
    n_rows = len(predicted)
    if n_rows == 0:
        raise ValueError("predicted is empty; expected at least one label")
    ids, rows = _encode_labels(predicted, "predicted", n_rows)
    classes, columns = _encode_labels(true, "true", n_rows)
    counts = np.zeros((len(ids), len(classes)), dtype=np.int64)
    np.add.at(counts, (rows, columns), 1)
    matched = np.zeros_like(counts, dtype=bool)
    matched[linear_sum_assignment(counts, maximize=True)] = True
    return np.asarray(matched[rows, columns])


def _encode_labels(labels: Array, name: str, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct labels, and each row's index into them."""
    return np.unique(as_labels(labels, name, n_rows).numpy(force=True), return_inverse=True)


def matched_accuracy(predicted: Array, true: Array) -> float:
    """Measures accuracy under the best one-to-one matching of predicted ids to true classes.

    Args:
        predicted: Each row's predicted id, such as its cluster.
        true: Each row's true class, as an integer.

    Returns:
        The share of rows that are right. Rows of an id that is left unmatched are wrong.

    Raises:
        ValueError: If there are no rows, or the two are not vectors of one length.
        TypeError: If the labels are not integers.

    Examples:
        >>> import ucl_fast as uf
        >>> uf.matched_accuracy([7, 7, 3, 3], [0, 0, 0, 1])
        0.75
    """
    return float(matched_hits(predicted, true).mean())


def forgetting(accuracies: Sequence[Sequence[float]]) -> float:
    """Measures how much accuracy the earlier tasks have lost by the end.

    Args:
        accuracies: Row t holds the accuracy on tasks 0 to t after learning task t. Anything further
            right is ignored.

    Returns:
        The mean, over all tasks but the last, of a task's best earlier accuracy minus its final
        one. It is 0 after one task, and negative if the tasks improved.

    Raises:
        ValueError: If there are no rows, or a row is too short.

    Examples:
        >>> import ucl_fast as uf
        >>> uf.forgetting([[1.0], [0.75, 0.9]])
        0.25
    """
    if len(accuracies) == 0:
        raise ValueError("accuracies is empty; expected a row for each task")
    for task, row in enumerate(accuracies):
        if len(row) <= task:
            raise ValueError(f"accuracies[{task}] has {len(row)} entries; expected {task + 1}")
    *earlier, last = accuracies
    drops = [max(row[task] for row in earlier[task:]) - last[task] for task in range(len(earlier))]
    return float(sum(drops) / len(drops)) if drops else 0.0
