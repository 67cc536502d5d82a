"""Implements ODIN.

The paper is Liang et al., "Enhancing The Reliability of Out-of-distribution Image Detection in
Neural Networks" (ICLR 2018):
https://arxiv.org/abs/1706.02690

With p(x) = max softmax(model(x) / temperature), the score is:

    -p(x + eps * sign(the gradient of log p(x)))
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ucl_fast.detectors.core.base import Detector
from ucl_fast.detectors.core.logit_checks import Needs
from ucl_fast.detectors.core.models import Model, call_model
from ucl_fast.detectors.core.registry import register
from ucl_fast.detectors.max_softmax import MaxSoftmax
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.inputs import Array, check_real, like


@register("odin", eps=0.001, temperature=1000.0)  # These are He and Zhu's settings.
class ODIN(Detector):
    """Scores inputs by minus the max softmax at a high temperature, after a step that raises it.

    It takes its own gradient, so it also works under `no_grad` and `inference_mode`. The inputs
    must be floating-point. Logits (n, classes, h, w) give a score at each pixel.

    The paper is Liang et al. 2018: https://arxiv.org/abs/1706.02690

    Args:
        model: Maps inputs to logits, differentiably.
        criterion: The loss that the step lowers, as a function of (logits / temperature, predicted
            classes). The default is the cross-entropy.
        eps: The length of the step in each input value.
        temperature: The temperature that the logits are divided by.
        norm_std: The standard deviation that each channel of the inputs was divided by. The step is
            divided by it too.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.
    """

    hyperparameter_space = {  # noqa: RUF012
        "temperature": [1, 10, 100, 1000],
        "eps": [0.0014, 0.0028],
    }
    _pytorch_ood_base = "GradientDetector"
    _needs = Needs.SOFTMAX

    def __init__(
        self,
        model: Model | None,
        criterion: Callable[[Tensor, Tensor], Tensor] | None = None,
        eps: float = 0.0014,
        temperature: float = 1000.0,
        norm_std: Sequence[float] | None = None,
        *,
        dtype: Any = None,
        backend: Backend | None = None,
    ) -> None:
        super().__init__(dtype=dtype, backend=backend)
        self.model, self.criterion, self.norm_std = model, criterion, norm_std
        self.eps = check_real(eps, "eps", zero=True)
        self.temperature = check_real(temperature, "temperature")

    def predict(self, x: Array) -> Array:
        with torch.inference_mode(False), torch.enable_grad():
            inputs = differentiable_copy(self._to_device(x, "x"))
            scores = self._score_from(inputs, call_model(self._require_model(), inputs.clone()))
        return like(scores, x)

    def _score_from(self, inputs: Tensor, logits: Tensor) -> Tensor:
        """Returns the scores, given a forward pass that kept its graph."""
        self._check_output(logits, self._require_model(), inputs)
        if self.eps != 0:
            stepped = inputs.detach() + self._step(inputs, logits)
            with torch.no_grad():
                logits = call_model(self._require_model(), stepped)
        scorer = MaxSoftmax(None, self.temperature, dtype=self.dtype, backend=self.backend)
        scorer._needs = Needs.NOTHING
        scores: Tensor = scorer.predict_logits(logits.detach())
        return scores

    def _step(self, inputs: Tensor, logits: Tensor) -> Tensor:
        """Returns the change to the inputs that raises the largest softmax probability."""
        if not logits.requires_grad:
            raise ValueError("the model's logits have no gradient; ODIN needs one by the input")
        scaled = logits.to(torch.promote_types(logits.dtype, torch.float32)) / self.temperature
        predicted = logits.argmax(1, keepdim=True)
        if self.criterion is None:
            # Only the sign counts, so take log p_max's gradient without its factor (1 - p_max) / T,
            # which vanishes for confident rows and in half precision.
            rivals = scaled.detach().scatter(1, predicted, -torch.inf)
            direction = (-rivals.softmax(1).nan_to_num(0)).scatter(1, predicted, 1.0)
            if logits.ndim > 2:
                # An image's pixels share one gradient, so the ratios of their factors must stay.
                log_factors = rivals.logsumexp(1, True) - scaled.detach().logsumexp(1, True)
                largest = log_factors.amax(tuple(range(2, logits.ndim)), keepdim=True)
                direction = direction * (log_factors - largest).exp().nan_to_num(0)
            (ascent,) = torch.autograd.grad(logits, inputs, direction, retain_graph=True)
        else:
            loss = self.criterion(scaled, predicted[:, 0])
            (ascent,) = torch.autograd.grad(-loss, inputs, retain_graph=True)
        step = self.eps * ascent.sign()
        if self.norm_std is None:
            return step
        std = torch.as_tensor(self.norm_std, dtype=step.dtype, device=step.device).flatten()
        if len(std) not in (1, step.shape[1]) or not (std > 0).all():
            raise ValueError(
                f"norm_std is {self.norm_std}; expected a number above 0 for each of the "
                f"{step.shape[1]} channels"
            )
        return step / std.view(-1, *[1] * (step.ndim - 2))


def differentiable_copy(x: Tensor) -> Tensor:
    """Returns a copy of `x` that is the leaf of a new graph."""
    if not x.is_floating_point():
        raise TypeError(f"x has dtype {x.dtype}; ODIN expects floating-point inputs")
    return x.detach().clone().requires_grad_()
