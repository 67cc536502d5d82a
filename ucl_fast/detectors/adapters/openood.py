"""Our detectors as OpenOOD post-processors."""

import copy
import functools
import importlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ucl_fast.detectors.adapters import pytorch_ood
from ucl_fast.detectors.adascale import AdaSCALE
from ucl_fast.detectors.clipping import VRA, ReAct
from ucl_fast.detectors.core.base import Detector, FeaturesDetector, LogitsDetector
from ucl_fast.detectors.core.models import call_model, device_of, evaluating
from ucl_fast.detectors.core.shared_pass import predict_together
from ucl_fast.detectors.fitted_logits import TemperatureScaling

# OpenOOD fits these on images that the network was not trained on, and the others on "train".
_FITTED_ON_VAL = TemperatureScaling, ReAct, VRA, AdaSCALE


class _Adapter:
    """OpenOOD's interface. Its own base class adds `inference`."""

    def __init__(self, detector: Detector, search: bool) -> None:
        super().__init__(None)  # type: ignore[call-arg]
        self.detector = detector
        self.APS_mode = search and bool(detector.hyperparameter_space)
        self.hyperparam_search_done = False
        self.args_dict = dict(detector.hyperparameter_space)
        self._needs_fit = detector.requires_fit and not detector.is_fitted
        self._fit: Callable[[], object] | None = None
        self._copy: Any = copy.copy(detector)  # one for all calls: its logits are checked once

    def setup(self, net: nn.Module, id_loader_dict: Any, ood_loader_dict: Any) -> None:
        if self.detector.requires_fit:
            split = "val" if isinstance(self.detector, _FITTED_ON_VAL) else "train"
            self._fit = self._fitting(net, lambda: id_loader_dict[split])
            self._fit_if_needed()

    def _fitting(self, net: nn.Module, loader: Callable[[], Any]) -> Callable[[], object]:
        """Returns a call that fits the detector. A search runs the network only for the first."""
        detector: Any = self.detector
        on_features = isinstance(detector, FeaturesDetector)

        def batches() -> Iterable[tuple[Tensor, Tensor]]:
            return ((each["data"].to(device_of(net)).float(), each["label"]) for each in loader())

        def compute(x: Tensor) -> Tensor:
            with torch.no_grad():
                return self._forward(net, x)[1] if on_features else call_model(net, x).clone()

        def outputs() -> Any:
            return detector._gathered(batches(), compute)

        if not on_features and not isinstance(detector, LogitsDetector):  # it runs the network
            return lambda: detector.load_state_dict(self._bound(net).fit(batches()).state_dict())
        fit = detector.fit_features if on_features else detector.fit_logits
        rows = functools.cache(outputs) if self.APS_mode else outputs
        return lambda: fit(*rows())

    def _fit_if_needed(self) -> None:
        if self._needs_fit and self._fit is not None:
            self._fit()
            self._needs_fit = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Its class is made when OpenOOD is at hand, so pickle cannot find that by name."""
        return (
            as_openood,
            (self.detector,),
            vars(self) | {"_fit": None, "_copy": copy.copy(self.detector)},
        )

    def postprocess(self, net: nn.Module, data: Tensor) -> tuple[Tensor, Tensor]:
        """The predicted classes, and confidences: higher means more known."""
        if self._needs_fit:
            raise pytorch_ood.not_fitted(self.detector)
        if isinstance(self.detector, FeaturesDetector):
            logits, features = self._forward(net, data)
            return logits.argmax(1), -self.detector.predict_features(features)
        both = predict_together({"class": _Argmax(net), "score": self._bound(net)}, data)
        return both["class"], -both["score"]

    def set_hyperparam(self, hyperparam: list[Any]) -> None:
        """A detector that needs fitting is fitted again, here or else in the next `setup`."""
        self.detector.set_hyperparameters(**dict(zip(self.args_dict, hyperparam, strict=True)))
        self._needs_fit = self.detector.requires_fit
        self._fit_if_needed()

    def get_hyperparam(self) -> list[Any]:
        return list(self.detector.get_hyperparameters().values())

    def _bound(self, net: nn.Module) -> Any:
        """Returns a copy of the detector that runs this network, or its own encoder."""
        bound = self._copy
        vars(bound).update(vars(self.detector))
        bound.model = net
        if getattr(bound, "encoder", net) is None:
            bound.encoder = lambda x: net(x, return_feature=True)[1]
        return bound

    def _forward(self, net: nn.Module, data: Tensor) -> tuple[Tensor, Tensor]:
        assert isinstance(self.detector, FeaturesDetector)
        with torch.no_grad(), evaluating(net):
            if self.detector.encoder is not None:
                return call_model(net, data), self.detector._encode(data)
            logits, features = net(data, return_feature=True)
            return logits, features.clone()


class _Argmax(LogitsDetector):
    def score_rows(self, logits: Tensor) -> Tensor:
        return logits.argmax(1)


def as_openood(detector: Detector, *, search: bool = False) -> Any:
    """An OpenOOD `BasePostprocessor` around a copy of the detector.

    It scores the network that OpenOOD hands it, so the detector needs no model. A feature detector
    with no encoder uses `net(x, return_feature=True)`, and one that is not fitted is fitted on the
    loader that OpenOOD would use: "val" for TemperatureScaling, ReAct, VRA and AdaSCALE, and
    "train" for the others.

    Args:
        search: Lets OpenOOD's evaluator tune the detector's `hyperparameter_space`. Each setting
            is fitted anew.
    """
    if not isinstance(detector, Detector):
        raise TypeError(f"detector is {detector!r}; expected one of ucl_fast's detectors")
    base = importlib.import_module("openood.postprocessors").BasePostprocessor
    adapter = type(f"{type(detector).__name__}Postprocessor", (_Adapter, base), {})
    return adapter(copy.copy(detector), search)
