"""A detector for a model that does not exist yet."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import nn

from ucl_fast.detectors.adapters.pytorch_ood import NoModelError


class ForModel:
    """Lets a learner or a run use a detector that must be made on the model or its layers.

    Args:
        make: Is given a copy of the learner's model as it then is, with `encoder` and `head`, and
            returns a detector. If that has `requires_fit`, it is fitted on the exemplars.
    """

    def __init__(self, make: Callable[[Any], Any]) -> None:
        if not callable(make):
            raise TypeError(f"make is {make!r}; expected a function from a model to a detector")
        self.make = make
        self.__name__ = getattr(make, "__name__", type(self).__name__)

    def __call__(self, x: Any) -> NoReturn:
        raise NoModelError(
            "ForModel is for a learner or a run; elsewhere, make the detector itself"
        )

    def made(self, model: nn.Module, batches: Callable[[], Iterable[Any]]) -> Any:
        """On a copy, since some detectors change a model's modes, hooks or gradients."""
        with torch.inference_mode(False):
            detector = self.make(copy.deepcopy(model).eval().requires_grad_())
            if isinstance(detector, type) or not callable(detector):
                raise TypeError(f"make returned {detector!r}; expected a detector object")
            if getattr(detector, "requires_fit", False):
                detector.fit(batches())
        return detector
