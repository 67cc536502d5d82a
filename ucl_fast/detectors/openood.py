"""Our detectors as OpenOOD post-processors."""

import copy
import importlib
from typing import Any

import torch
from torch import Tensor, nn

from ucl_fast.detectors.base import Detector, FeaturesDetector, LogitsDetector
from ucl_fast.detectors.models import call_model, device_of, evaluating
from ucl_fast.detectors.together import predict_together


class _Adapter:
    """OpenOOD's interface. Its own base class adds `inference`."""

    def __init__(self, detector: Detector, search: bool) -> None:
        super().__init__(None)  # type: ignore[call-arg]
        self.detector = detector
        self.APS_mode = search and bool(detector.hyperparameter_space)
        self.hyperparam_search_done = False
        self.args_dict = dict(detector.hyperparameter_space)

    def setup(self, net: nn.Module, id_loader_dict: Any, ood_loader_dict: Any) -> None:
        detector: Any = self.detector
        if not detector.requires_fit or detector.is_fitted:
            return
        on_features = isinstance(detector, FeaturesDetector)

        def compute(data: Tensor) -> Tensor:
            x = data.to(device_of(net)).float()
            with torch.no_grad():
                return self._forward(net, x)[1] if on_features else call_model(net, x).clone()

        batches = ((batch["data"], batch["label"]) for batch in id_loader_dict["train"])
        fit = detector.fit_features if on_features else detector.fit_logits
        fit(*detector._gathered(batches, compute))

    def __reduce__(self) -> tuple[Any, ...]:
        """Its class is made when OpenOOD is at hand, so pickle cannot find that by name."""
        return as_openood, (self.detector,), vars(self)

    def postprocess(self, net: nn.Module, data: Tensor) -> tuple[Tensor, Tensor]:
        """The predicted classes, and confidences: higher means more known."""
        if isinstance(self.detector, FeaturesDetector):
            logits, features = self._forward(net, data)
            return logits.argmax(1), -self.detector.predict_features(features)
        bound: Any = copy.copy(self.detector)
        bound.model = net
        both = predict_together({"class": _Argmax(net), "score": bound}, data)
        return both["class"], -both["score"]

    def set_hyperparam(self, hyperparam: list[Any]) -> None:
        self.detector.set_hyperparameters(**dict(zip(self.args_dict, hyperparam, strict=True)))

    def get_hyperparam(self) -> list[Any]:
        return list(self.detector.get_hyperparameters().values())

    def _forward(self, net: nn.Module, data: Tensor) -> tuple[Tensor, Tensor]:
        assert isinstance(self.detector, FeaturesDetector)
        with torch.no_grad(), evaluating(net):
            if self.detector.encoder is not None:
                return net(data), self.detector._encode(data)
            logits, features = net(data, return_feature=True)
            return logits, features.clone()


class _Argmax(LogitsDetector):
    def score_rows(self, logits: Tensor) -> Tensor:
        return logits.argmax(1)


def as_openood(detector: Detector, *, search: bool = False) -> Any:
    """An OpenOOD `BasePostprocessor` around a copy of the detector.

    It scores the network that OpenOOD hands it, so the detector needs no model. A feature detector
    with no encoder uses `net(x, return_feature=True)`, and one that is not fitted is fitted on the
    training loader.

    Args:
        search: Lets OpenOOD's evaluator tune the detector's `hyperparameter_space`.
    """
    if not isinstance(detector, Detector):
        raise TypeError(f"detector is {detector!r}; expected one of ucl_fast's detectors")
    base = importlib.import_module("openood.postprocessors").BasePostprocessor
    adapter = type(f"{type(detector).__name__}Postprocessor", (_Adapter, base), {})
    return adapter(copy.copy(detector), search)
