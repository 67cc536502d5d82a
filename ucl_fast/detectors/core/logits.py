"""Defines the base classes of the detectors that score a model's logits."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor

from ucl_fast.data.arrays import label_vector
from ucl_fast.detectors.adapters import pytorch_ood
from ucl_fast.detectors.core.base import Detector
from ucl_fast.detectors.core.logit_checks import Needs, are_plainly_logits, check_logits
from ucl_fast.detectors.core.models import Model, call_model
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.inputs import (
    Array,
    as_labels,
    as_logits,
    check_finite,
    check_real,
    like,
    result_dtype,
)
from ucl_fast.ops.scores import score_logits


class LogitsDetector(Detector):
    """Scores a model's logits: (n, classes), or (n, classes, h, w) for a score at each pixel.

    A subclass writes `score_rows`. If it must be fitted, it also sets `requires_fit = True` and
    writes `fit_logits`. The scores keep the logits' gradient.

    The built-in detectors refuse logits that they would score without meaning: probabilities,
    log-probabilities if the score depends on the logits' size, and a single logit if it depends on
    the softmax. For a binary classifier's logit z, give `torch.cat([-z, z], 1) / 2`. The values are
    read only until a batch shows real logits, and never in a compiled or captured graph. Without
    the model, one row or a few confident ones may be too little to tell.

    Args:
        model: Maps inputs to logits. It may be None if only `predict_logits` is called.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.

    Examples:
        >>> import torch
        >>> from ucl_fast.detectors import LogitsDetector
        >>> class Margin(LogitsDetector):
        ...     def score_rows(self, logits):
        ...         first, second = logits.topk(2).values.T
        ...         return second - first
        >>> Margin(None).predict_logits(torch.tensor([[5.0, 1.0], [2.0, 1.0]])).tolist()
        [-4.0, -1.0]
    """

    _pytorch_ood_base = "LogitsDetector"

    def __init__(
        self, model: Model | None, *, dtype: Any = None, backend: Backend | None = None
    ) -> None:
        super().__init__(dtype=dtype, backend=backend)
        self.model = model

    @abstractmethod
    def score_rows(self, logits: Tensor) -> Tensor:
        """Computes the scores. A subclass writes this, and `predict_logits` calls it.

        Args:
            logits: A tensor (n, classes).

        Returns:
            The scores (n,). Higher means more novel.
        """

    def predict(self, x: Array) -> Array:
        return like(self.predict_logits(self._run_model(x)), x)

    def predict_logits(self, logits: Array) -> Array:
        """Scores logits that have been computed already.

        Args:
            logits: An array (n, classes), or (n, classes, h, w).

        Returns:
            The scores (n,), or (n, h, w). Higher means more novel.

        Raises:
            NotFittedError: The detector needs fitting and has not been fitted.
            ValueError: The logits have the wrong shape or do not suit this detector.
        """
        z = self._to_device(logits, "logits")
        check_logits(self, z, self._needs)
        if z.ndim <= 2:
            return like(self.score_rows(z), logits)
        scores = self.score_rows(z.movedim(1, -1).flatten(0, -2))
        return like(scores.view(z.shape[0], *z.shape[2:]), logits)

    def fit_logits(self, logits: Array, y: Array) -> Self:
        """Fits the detector on known logits. A detector that needs no fitting ignores them.

        Args:
            logits: An array (n, classes).
            y: The index of each row's class. Rows with a label below 0 are left out.

        Returns:
            The detector itself.
        """
        return self

    def fit_blocks(self, blocks: Iterable[tuple[Tensor, Tensor]]) -> Self:
        """Fits the detector on logits that come in blocks, as a learner gives them.

        By default it joins the blocks and calls `fit_logits`. Override it to hold only one block at
        a time.

        Args:
            blocks: Pairs of (logits, labels).

        Returns:
            The detector itself.
        """
        return self.fit_logits(*map(torch.cat, zip(*blocks, strict=True)))

    def fit(self, data_loader: Iterable[Any]) -> Self:
        if not self.requires_fit:
            return self

        def logits(x: Tensor) -> Tensor:
            with torch.no_grad():
                return self._run_model(x).clone()

        z, labels = self._collect_outputs(data_loader, logits)
        y = as_labels(label_vector(labels, "labels", len(z)), "labels", len(z))
        return self.fit_logits(z, y.to(z.device))

    def _score_once(self, logits: Array) -> Array:
        """Scores logits with a detector that was made for this one call.

        Such a detector cannot remember that it has checked the values. So it skips that check on a
        GPU, where each call would wait for it, and where a few values settle the matter.
        """
        if isinstance(logits, Tensor) and (not logits.is_cpu or are_plainly_logits(logits)):
            self._needs &= Needs.TWO_CLASSES
        return self.predict_logits(logits)

    def _run_model(self, x: Array) -> Tensor:
        """Runs the model on `x`, and returns its checked logits."""
        inputs = self._to_device(x, "x")
        return self._convert_output(call_model(self._require_model(), inputs), inputs)

    def _convert_output(self, output: Tensor, inputs: Tensor) -> Tensor:
        """Returns the model's output for `inputs` in the form that `predict_logits` takes."""
        return self._check_output(output, self._require_model(), inputs)


class TemperatureDetector(LogitsDetector):
    """Scores logits that are divided by a fixed temperature `t`."""

    def __init__(
        self,
        model: Model | None,
        t: float = 1.0,
        *,
        dtype: Any = None,
        backend: Backend | None = None,
    ) -> None:
        super().__init__(model, dtype=dtype, backend=backend)
        self.t = check_real(float(t) if isinstance(t, Tensor) else t, "t")

    @classmethod
    def score(cls, logits: Array, t: float = 1.0) -> Array:
        """Scores logits without setting up a detector.

        Args:
            logits: An array (n, classes), or (n, classes, h, w).
            t: The temperature.

        Returns:
            The scores (n,), or (n, h, w). Higher means more novel.
        """
        return cls(None, t)._score_once(logits)


class ParameterlessDetector(LogitsDetector):
    """Scores logits by a formula that has no parameters."""

    @classmethod
    def score(cls, logits: Array) -> Array:
        """Scores logits without setting up a detector.

        Args:
            logits: An array (n, classes), or (n, classes, h, w).

        Returns:
            The scores (n,), or (n, h, w). Higher means more novel.
        """
        return cls(None)._score_once(logits)

    def _named_score(self, logits: Tensor, name: str) -> Tensor:
        """Computes the score that `score_logits` calls `name`."""
        scores: Tensor = score_logits(logits, [name], dtype=self.dtype, backend=self.backend)[name]
        return scores


class FittedOnLogits(LogitsDetector):
    """Provides the input checks for detectors that are fitted on logits."""

    requires_fit = True
    _needs = Needs.SOFTMAX

    def _select_known(
        self, logits: Array, y: Array, *, as_classes: bool = True
    ) -> tuple[Tensor, Tensor]:
        """Checks a fit's input, and returns the logits and labels of the rows labelled 0 or more.

        With `as_classes`, each label must be the index of a logit.
        """
        z = as_logits(self._to_device(logits, "logits")).detach()
        check_logits(self, z, self._needs)
        labels = as_class_indices(y, len(z)).to(z.device)
        known = labels >= 0
        if not known.any() or (as_classes and labels.max() >= z.shape[1]):
            raise ValueError(f"y must have labels from 0 to {z.shape[1] - 1}, one for each logit")
        # Only the largest logit must be finite, since -inf may mask a class.
        check_finite(torch.where(known, z.amax(1), 0)[:, None], "logits")
        return (z, labels) if known.all() else (z[known], labels[known])

    def _check_for_scoring(self, logits: Tensor, per_class: Tensor | None) -> Tensor:
        """Checks logits for scoring, and returns them in the scores' dtype or a wider one.

        `per_class` is a fitted tensor whose last axis must have one entry for each logit.
        """
        if not self.is_fitted:
            raise pytorch_ood.not_fitted_error(self)
        z = as_logits(logits)
        if per_class is not None and z.shape[1] != per_class.shape[-1]:
            raise ValueError(f"logits has {z.shape[1]} classes; expected {per_class.shape[-1]}")
        return z.to(torch.promote_types(z.dtype, result_dtype(z.dtype, self.dtype)))


def as_class_indices(y: Array, n_rows: int) -> Tensor:
    """Returns the labels `y` as a vector of `n_rows` integers."""
    is_integer_tensor = isinstance(y, Tensor) and not y.is_floating_point()
    return as_labels(y if is_integer_tensor else label_vector(y, "y", n_rows), "y", n_rows)
