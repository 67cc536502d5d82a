"""Defers making a detector until a learner's model exists."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import nn

from ucl_fast.detectors.adapters.pytorch_ood import NoModelError


class ForModel:
    """Lets a learner, a run or a ranking use a detector that is made from the model or its layers.

    An example is `ForModel(lambda model: AdaSCALE(model.encoder, model.head))`. Calling the object
    itself raises a `NoModelError`.

    Args:
        make: Takes a copy of the learner's current model, which has `encoder` and `head`, and
            returns a detector. If that has `requires_fit`, it is fitted on the exemplars.

    Raises:
        TypeError: `make` is not callable.
    """

    def __init__(self, make: Callable[[Any], Any]) -> None:
        if not callable(make):
            raise TypeError(f"make is {make!r}; expected a function from a model to a detector")
        self.make = make
        self.__name__ = getattr(make, "__name__", type(self).__name__)

    def __call__(self, x: Any) -> NoReturn:
        raise NoModelError(
            "ForModel is for a learner, a run or a ranking; elsewhere, make the detector itself"
        )

    def made(self, model: nn.Module, batches: Callable[[], Iterable[Any]]) -> Any:
        """Makes the detector on a copy of the model, and fits it if it needs fitting.

        Args:
            model: The model to copy. Some detectors change a model's modes, hooks or gradients.
            batches: Returns the batches of (inputs, labels) to fit on.

        Returns:
            The detector, ready to score.

        Raises:
            TypeError: `make` did not return a detector object.
        """
        with torch.inference_mode(False):
            detector = self.make(copy.deepcopy(model).eval().requires_grad_())
            if isinstance(detector, type) or not callable(detector):
                raise TypeError(f"make returned {detector!r}; expected a detector object")
            if getattr(detector, "requires_fit", False):
                detector.fit(batches())
        return detector
