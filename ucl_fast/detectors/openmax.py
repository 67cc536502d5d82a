"""Implements OpenMax.

The paper is Bendale and Boult, "Towards Open Set Deep Networks" (CVPR 2016):
https://arxiv.org/abs/1511.06233

For the logit z[r] of rank r = 0, ..., alpha - 1, let F[r] be its class's Weibull distribution
function at the distance between the logits and that class's mean logits. Then:

    u[r] = z[r] * F[r] * (alpha - r) / alpha
    score = the last entry of softmax([z - u, sum(u)])
"""

from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.cluster.whitening import class_means
from ucl_fast.detectors.core.blocks import in_blocks
from ucl_fast.detectors.core.direction_check import auroc, sample_evenly
from ucl_fast.detectors.core.logit_checks import Needs
from ucl_fast.detectors.core.logits import FittedOnLogits
from ucl_fast.detectors.core.models import Model
from ucl_fast.detectors.core.registry import register
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.devices import move_to, to_float64
from ucl_fast.ops.inputs import Array, check_count, check_finite, check_real, result_dtype
from ucl_fast.ops.scores import energy

_SHIFT = 10_000  # libMR shifts a tail so that its least distance is this, before it fits.
_BLOCK_VALUES = 1 << 20  # This many differences are held in memory at once.
# An unseen row may be only n / (n + offset) as confident as a training row, where n counts the
# fitted rows of one class, or of all classes. Both offsets were tuned on heads of embeddings.
_CLASS_OFFSET, _TOTAL_OFFSET = 32, 200


@register("openmax")
class OpenMax(FittedOnLogits):
    """Scores logits by the probability of one more class, which stands for the unknown.

    Each of the `alpha` largest logits gives a share to that class. The share depends on the logit's
    rank, and on a Weibull distribution of the distance to its class's mean logits. A class with no
    known row gives all that its rank allows. The detector needs fitting.

    Beyond its class's tail a row gives its largest logit away, so the more confident it is, the
    more novel it looks. Most known rows end up there if a class has few more rows than `tailsize`,
    or if the model fits these rows far better than new ones. Fitting tests for that, and drops the
    tails if the order is backwards. `has_tails` is then False and the score is d / (d + s), where d
    is the distance to the winning class's mean logits and s the mean distance between such means.

    The paper is Bendale and Boult 2016: https://arxiv.org/abs/1511.06233

    Args:
        model: Maps inputs to logits. It may be None if only `predict_logits` is called.
        tailsize: How many of a class's largest distances its Weibull distribution is fitted to.
        alpha: How many of the largest logits are revised.
        euclid_weight: The Euclidean distance's share. The cosine distance has the rest.
        keep_tails: Never drop the tails, which gives pytorch-ood's values even if backwards.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.

    Raises:
        ValueError: `tailsize` or `alpha` is below 1, or `euclid_weight` is not from 0 to 1.
    """

    hyperparameter_space = {  # noqa: RUF012
        "tailsize": [10, 20, 30, 40, 50],
        "alpha": [1, 3, 5, 10, 15, 20],
        "euclid_weight": [0.0, 0.25, 0.5, 0.75, 1.0],
    }
    _state_names = ("centres", "mix", "starts", "shapes", "log_scales")
    _needs = Needs.SOFTMAX | Needs.LEVEL
    keep_tails = False
    centres: Tensor
    """These are the mean logits of each class."""
    mix: Tensor
    """This is `euclid_weight` as it was in fitting."""
    starts: Tensor
    """This is the least distance in each class's tail."""
    shapes: Tensor
    """These are the Weibull shapes, or zeros if the tails were dropped."""
    log_scales: Tensor
    """These are log(scale / _SHIFT), or log(s) without tails. A class with no row has -inf."""

    def __init__(
        self,
        model: Model | None,
        tailsize: int = 25,
        alpha: int = 10,
        euclid_weight: float = 1.0,
        *,
        keep_tails: bool = False,
        dtype: Any = None,
        backend: Backend | None = None,
    ) -> None:
        super().__init__(model, dtype=dtype, backend=backend)
        self.tailsize, self.alpha = check_count(tailsize, "tailsize"), check_count(alpha, "alpha")
        self.euclid_weight = check_real(euclid_weight, "euclid_weight", zero=True)
        if self.euclid_weight > 1:
            raise ValueError(f"euclid_weight is {euclid_weight}; expected a share from 0 to 1")
        self.keep_tails = keep_tails

    @property
    def has_tails(self) -> bool:
        """Tells whether the detector is fitted and scores with the Weibull tails."""
        return self.is_fitted and bool(self.shapes.any())

    def fit_logits(self, logits: Array, y: Array) -> Self:
        """Fits each class's mean logits, and a Weibull distribution to its largest distances.

        Args:
            logits: An array (n, classes).
            y: The index of each row's class. Rows with a label below 0 are left out.

        Returns:
            The detector itself.

        Raises:
            ValueError: No row is known, a label has no logit, or a known row is not finite.
        """
        z, labels = self._select_known(logits, y)
        check_finite(z, "logits")
        z, n_classes = z.to(result_dtype(z.dtype, self.dtype)), z.shape[1]
        means, index = class_means(z, labels)
        classes, mix = labels.unique().to(means.device), means.new_tensor(self.euclid_weight)
        centres = means.new_zeros(n_classes, n_classes).index_copy_(0, classes, means)
        distances = _distances(z, labels[:, None], move_to(centres, z.device).to(z), mix)[:, 0]

        order = distances.argsort(descending=True, stable=True)
        order = order[index[order].argsort(stable=True)]  # Each class has its farthest row first.
        counts = index.bincount()[:, None]
        sizes = counts.clamp_max(self.tailsize)
        ranks = torch.arange(int(sizes.max()), device=order.device)
        tails = distances[order[counts.cumsum(0) - counts + ranks.minimum(sizes - 1)]]
        shapes, log_scales = _fit_weibull(((tails - tails[:, -1:]) / _SHIFT).log1p(), ranks < sizes)

        def for_all_classes(values: Tensor, absent: float) -> Tensor:
            return values.new_full((n_classes,), absent).index_copy_(0, classes, values)

        self.centres, self.mix, self.starts = centres, mix, for_all_classes(tails[:, -1], 0)
        self.shapes, self.log_scales = (
            for_all_classes(shapes, 1),
            for_all_classes(log_scales, -torch.inf),
        )
        # If most tails have rows far beyond the rest, unseen rows are mixed with training rows.
        is_mixed = tails[:, 0].median() > 3 * tails[:, -1].median().maximum(distances.median())
        if not self.keep_tails and self._is_backwards(z, labels, 0.5 if is_mixed else 1):
            others = classes.roll(1)[:, None]
            centre_spacing = _distances(means, others, centres, mix).mean().clamp_min(1e-30)
            self.shapes = torch.zeros_like(self.shapes)
            self.log_scales = for_all_classes(centre_spacing.log().expand(len(classes)), -torch.inf)
        return self

    def _is_backwards(self, z: Tensor, labels: Tensor, min_confidence: float) -> bool:
        """Tells whether known rows look more novel than copies of them that are half as confident.

        The rows are tried as they are, and then shrunk towards their mean in steps. The last step
        is as unconfident as unseen rows may be, or `min_confidence` if that is lower.
        """
        n_classes = len(labels.unique())
        rows, per_class = sample_evenly(z, 256), len(z) / n_classes
        if n_classes < 2 or (rows.argmax(1) == sample_evenly(labels, 256)).float().mean() < 0.5:
            return False  # The logits predict too little for their order to matter.
        middle = rows.mean(0)
        min_confidence = min(
            min_confidence,
            per_class / (per_class + _CLASS_OFFSET),
            len(z) / (len(z) + _TOTAL_OFFSET),
        )
        for confidence in (1 - (1 - min_confidence) * step / 4 for step in range(5)):
            both = torch.cat([middle + s * (rows - middle) for s in (confidence, confidence / 2)])
            if auroc(*self.score_rows(both).chunk(2)) < (0.5 if confidence == 1 else 0.3):
                return True
        return False

    def score_rows(self, logits: Tensor) -> Tensor:
        z = self._check_for_scoring(logits, self.centres)
        alpha, device = min(self.alpha, z.shape[1]), self.centres.device
        tops, classes = z.topk(alpha)
        distances = _distances(z, classes, move_to(self.centres, z.device).to(z), self.mix).to(
            device
        )
        top_classes, tops = classes.to(device), tops.to(device).double()
        log_distances = (1 + (distances - self.starts[top_classes]) / _SHIFT).clamp_min(1e-30).log()
        powers = (
            self.shapes[top_classes] * (log_distances - self.log_scales[top_classes])
        ).clamp_max(10)
        ranks = torch.arange(alpha, 0, -1, device=device, dtype=torch.float64) / alpha
        to_unknown = tops * ranks * (1 - (-powers.exp()).exp())

        def revised_energy(rows: Tensor, places: Tensor, revised: Tensor) -> Tensor:
            energies: Tensor = energy(rows.scatter(1, places, revised), backend=self.backend)
            return energies

        energies = in_blocks(
            revised_energy, z, classes, move_to(tops - to_unknown, z.device).to(z), rows=256
        )
        log_odds = to_unknown.sum(1) + energies.to(device)
        winner, distance = top_classes[:, 0], distances[:, 0]
        without_tails = distance / (distance + self.log_scales[winner].exp()).clamp_min(1e-30)
        scores = torch.where(self.shapes[winner] > 0, log_odds.sigmoid(), without_tails)
        scores = torch.where(distance.isfinite(), scores, torch.nan)
        return scores.to(result_dtype(logits.dtype, self.dtype)).to(z.device)


def _distances(z: Tensor, classes: Tensor, centres: Tensor, mix: Tensor) -> Tensor:
    """Returns the mixed distances in float64 from each row to the centres of `classes` (n, m)."""

    def gaps(rows: Tensor, at: Tensor) -> Tensor:
        differences = F.embedding(at, centres).sub_(rows[:, None])
        lengths: Tensor = torch.linalg.vector_norm(differences, dim=2)
        return lengths

    euclid = in_blocks(
        gaps, z, classes, rows=max(1, _BLOCK_VALUES // (classes.shape[1] * z.shape[1]))
    )
    a, b = torch.linalg.vector_norm(z, dim=1)[:, None], torch.linalg.vector_norm(centres, dim=1)
    euclid, a, b = to_float64(euclid), to_float64(a), to_float64(b[classes])
    by_angle = (euclid.square() - (a - b).square()) / (2 * a * b).clamp_min(1e-30)
    mix = mix.to(euclid.device)
    return mix * euclid + (1 - mix) * torch.where(a * b > 0, by_angle, 1)


def _fit_weibull(logs: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the maximum-likelihood shape and log scale for each row of `logs`.

    Each row falls to 0, and `counted` marks its valid entries. The shape c makes the logs' mean,
    weighted by exp(c log), exceed their plain mean by 1 / c. That gap rises with c, so bisection
    finds it. Equal values get the largest c, which makes the distribution a step.
    """
    unit, sizes = logs[:, :1].clamp_min(1e-15), counted.sum(1, keepdim=True)
    x = logs / unit
    mean = (x * counted).sum(1, keepdim=True) / sizes
    low, high = torch.zeros_like(unit), torch.full_like(unit, 20.0)  # These bound log c.
    for _ in range(45):
        middle = (low + high) / 2
        exponents = (middle.exp() * x).masked_fill(~counted, -torch.inf)
        is_low = (exponents.softmax(1) * x).sum(1, keepdim=True) - mean < (-middle).exp()
        low, high = torch.where(is_low, middle, low), torch.where(is_low, high, middle)
    shapes = middle.exp() / unit
    log_mean = exponents.logsumexp(1, keepdim=True) - sizes.to(x.dtype).log()
    return shapes[:, 0], (log_mean / shapes)[:, 0]
