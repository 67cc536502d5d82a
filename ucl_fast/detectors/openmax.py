"""OpenMax: the probability of one more class, for the unknown."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.cluster.whitening import class_means
from ucl_fast.detectors.core.direction_check import auroc, evenly
from ucl_fast.detectors.core.last_layer import in_blocks
from ucl_fast.detectors.core.logit_checks import Needs
from ucl_fast.detectors.core.models import Model
from ucl_fast.detectors.core.registry import register
from ucl_fast.detectors.fitted_logits import FittedOnLogits
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.devices import in_float64, moved
from ucl_fast.ops.inputs import Array, check_count, check_finite, check_real, result_dtype
from ucl_fast.ops.scores import energy

_SHIFT = 10_000  # libMR moves a tail's least distance here before it fits
_HELD = 1 << 20  # differences in memory at once
# A row that the model has not seen may be only n / (n + this) as sure as one that it has, with n
# the fitted rows of a class, or those of all classes. Both were set on heads of embeddings.
_FOR_A_CLASS, _FOR_ALL = 32, 200


@register("openmax")
class OpenMax(FittedOnLogits):
    """The probability of an unknown class (Bendale and Boult 2016).

    Each of the `alpha` largest logits gives a share to that class, by its rank and by how far the
    logits lie from its class's mean logits. "How far" is a Weibull distribution, fitted to the
    class's `tailsize` largest distances. A class with no known row gives all that its rank allows.

    Beyond its class's tail a row gives its largest logit away, so the surer it is, the more novel
    it looks. Most known rows end up there if a class has few more rows than `tailsize`, or if the
    model fits these rows far better than new ones. Fitting tries for that, and where the order is
    backwards it drops the tails: `has_tails` is then False, and the score is d / (d + s), with d
    the distance to the winning class's mean logits and s the mean distance between such means.

    Args:
        euclid_weight: The Euclidean distance's share; the cosine distance has the rest.
        keep_tails: Never drop them, which gives pytorch-ood's values even where they are backwards.
    """

    hyperparameter_space = {  # noqa: RUF012
        "tailsize": [10, 20, 30, 40, 50],
        "alpha": [1, 3, 5, 10, 15, 20],
        "euclid_weight": [0.0, 0.25, 0.5, 0.75, 1.0],
    }
    _fitted = ("centres", "mix", "starts", "shapes", "log_scales")
    _needs = Needs.SOFTMAX | Needs.LEVEL
    keep_tails = False
    centres: Tensor
    mix: Tensor  # euclid_weight as it was in fitting
    starts: Tensor  # each tail's least distance
    shapes: Tensor  # 0 if the tails were dropped; `log_scales` then has log(s)
    log_scales: Tensor  # less log(_SHIFT); -inf for a class with no row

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
        """Whether it is fitted, and its scores are those of the Weibull tails."""
        return self.is_fitted and bool(self.shapes.any())

    def fit_logits(self, logits: Array, y: Array) -> Self:
        z, labels = self._known(logits, y)
        check_finite(z, "logits")
        z, n_classes = z.to(result_dtype(z.dtype, self.dtype)), z.shape[1]
        means, index = class_means(z, labels)
        classes, mix = labels.unique().to(means.device), means.new_tensor(self.euclid_weight)
        centres = means.new_zeros(n_classes, n_classes).index_copy_(0, classes, means)
        distances = _distances(z, labels[:, None], moved(centres, z.device).to(z), mix)[:, 0]

        order = distances.argsort(descending=True, stable=True)
        order = order[index[order].argsort(stable=True)]  # by class, the farthest first
        counts = index.bincount()[:, None]
        sizes = counts.clamp_max(self.tailsize)
        ranks = torch.arange(int(sizes.max()), device=order.device)
        tails = distances[order[counts.cumsum(0) - counts + ranks.minimum(sizes - 1)]]
        shapes, log_scales = _weibull(((tails - tails[:, -1:]) / _SHIFT).log1p(), ranks < sizes)

        def for_all(values: Tensor, absent: float) -> Tensor:
            return values.new_full((n_classes,), absent).index_copy_(0, classes, values)

        self.centres, self.mix, self.starts = centres, mix, for_all(tails[:, -1], 0)
        self.shapes, self.log_scales = for_all(shapes, 1), for_all(log_scales, -torch.inf)
        # Rows far beyond the rest of most tails are unseen ones, among rows that made the head.
        is_mixed = tails[:, 0].median() > 3 * tails[:, -1].median().maximum(distances.median())
        if not self.keep_tails and self._is_backwards(z, labels, 0.5 if is_mixed else 1):
            others = classes.roll(1)[:, None]
            apart = _distances(means, others, centres, mix).mean().clamp_min(1e-30)
            self.shapes = torch.zeros_like(self.shapes)
            self.log_scales = for_all(apart.log().expand(len(classes)), -torch.inf)
        return self

    def _is_backwards(self, z: Tensor, labels: Tensor, least: float) -> bool:
        """Tells whether known rows look more novel than copies of them that are half as sure.

        The known rows are tried as they are, and in steps down to as unsure as unseen ones may be,
        or to `least` if that is lower.
        """
        n_classes = len(labels.unique())
        rows, per_class = evenly(z, 256), len(z) / n_classes
        if n_classes < 2 or (rows.argmax(1) == evenly(labels, 256)).float().mean() < 0.5:
            return False  # the logits are sure of nothing, so there is no order to keep
        middle = rows.mean(0)
        least = min(least, per_class / (per_class + _FOR_A_CLASS), len(z) / (len(z) + _FOR_ALL))
        for sureness in (1 - (1 - least) * step / 4 for step in range(5)):
            both = torch.cat([middle + s * (rows - middle) for s in (sureness, sureness / 2)])
            if auroc(*self.score_rows(both).chunk(2)) < (0.5 if sureness == 1 else 0.3):
                return True
        return False

    def score_rows(self, logits: Tensor) -> Tensor:
        z = self._checked(logits, self.centres)
        alpha, device = min(self.alpha, z.shape[1]), self.centres.device
        tops, classes = z.topk(alpha)
        distances = _distances(z, classes, moved(self.centres, z.device).to(z), self.mix).to(device)
        at, tops = classes.to(device), tops.to(device).double()
        beyond = (1 + (distances - self.starts[at]) / _SHIFT).clamp_min(1e-30).log()
        powers = (self.shapes[at] * (beyond - self.log_scales[at])).clamp_max(10)
        ranks = torch.arange(alpha, 0, -1, device=device, dtype=torch.float64) / alpha
        given = tops * ranks * (1 - (-powers.exp()).exp())

        def rest(rows: Tensor, places: Tensor, revised: Tensor) -> Tensor:
            energies: Tensor = energy(rows.scatter(1, places, revised), backend=self.backend)
            return energies

        energies = in_blocks(rest, z, classes, moved(tops - given, z.device).to(z), rows=256)
        log_odds = given.sum(1) + energies.to(device)
        winner, distance = at[:, 0], distances[:, 0]
        plain = distance / (distance + self.log_scales[winner].exp()).clamp_min(1e-30)
        scores = torch.where(self.shapes[winner] > 0, log_odds.sigmoid(), plain)
        scores = torch.where(distance.isfinite(), scores, torch.nan)
        return scores.to(result_dtype(logits.dtype, self.dtype)).to(z.device)


def _distances(z: Tensor, classes: Tensor, centres: Tensor, mix: Tensor) -> Tensor:
    """From each row to the centres of its `classes` (n, m), in float64."""

    def gaps(rows: Tensor, at: Tensor) -> Tensor:
        differences = F.embedding(at, centres).sub_(rows[:, None])
        lengths: Tensor = torch.linalg.vector_norm(differences, dim=2)
        return lengths

    euclid = in_blocks(gaps, z, classes, rows=max(1, _HELD // (classes.shape[1] * z.shape[1])))
    a, b = torch.linalg.vector_norm(z, dim=1)[:, None], torch.linalg.vector_norm(centres, dim=1)
    euclid, a, b = in_float64(euclid), in_float64(a), in_float64(b[classes])
    by_angle = (euclid.square() - (a - b).square()) / (2 * a * b).clamp_min(1e-30)
    mix = mix.to(euclid.device)
    return mix * euclid + (1 - mix) * torch.where(a * b > 0, by_angle, 1)


def _weibull(logs: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
    """The likeliest shape and log scale for each row of log values, which fall to 0.

    The shape c makes the logs' mean, weighted by exp(c log), exceed their plain mean by 1 / c.
    That gap rises with c, so halving finds it. Equal values get the largest c, which is a step.
    """
    unit, sizes = logs[:, :1].clamp_min(1e-15), counted.sum(1, keepdim=True)
    x = logs / unit
    mean = (x * counted).sum(1, keepdim=True) / sizes
    low, high = torch.zeros_like(unit), torch.full_like(unit, 20.0)  # of log c
    for _ in range(45):
        middle = (low + high) / 2
        exponents = (middle.exp() * x).masked_fill(~counted, -torch.inf)
        is_low = (exponents.softmax(1) * x).sum(1, keepdim=True) - mean < (-middle).exp()
        low, high = torch.where(is_low, middle, low), torch.where(is_low, high, middle)
    shapes = middle.exp() / unit
    log_mean = exponents.logsumexp(1, keepdim=True) - sizes.to(x.dtype).log()
    return shapes[:, 0], (log_mean / shapes)[:, 0]
