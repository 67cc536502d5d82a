"""Wraps our detectors as OpenOOD post-processors."""

import copy
import functools
import importlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ucl_fast.detectors.adapters import pytorch_ood
from ucl_fast.detectors.adascale import AdaSCALE
from ucl_fast.detectors.core.base import Detector
from ucl_fast.detectors.core.features import FeaturesDetector
from ucl_fast.detectors.core.logits import LogitsDetector
from ucl_fast.detectors.core.models import call_model, device_of, evaluating
from ucl_fast.detectors.core.shared_pass import predict_together
from ucl_fast.detectors.react import ReAct
from ucl_fast.detectors.temperature_scaling import TemperatureScaling
from ucl_fast.detectors.vra import VRA

# OpenOOD fits these on images that the network was not trained on, and the others on "train".
_FITTED_ON_VAL = TemperatureScaling, ReAct, VRA, AdaSCALE


class _Adapter:
    """Implements OpenOOD's post-processor interface. OpenOOD's base class adds `inference`."""

    def __init__(self, detector: Detector, search: bool) -> None:
        super().__init__(None)  # type: ignore[call-arg]
        self.detector = detector
        self.APS_mode = search and bool(detector.hyperparameter_space)
        self.hyperparam_search_done = False
        self.args_dict = dict(detector.hyperparameter_space)
        self._needs_fit = detector.requires_fit and not detector.is_fitted
        self._fit: Callable[[], object] | None = None
        # All calls share one copy, so that the network's logits are checked only once.
        self._copy: Any = copy.copy(detector)

    def setup(self, net: nn.Module, id_loader_dict: Any, ood_loader_dict: Any) -> None:
        """Fits the detector on the loader that OpenOOD would use, unless it is fitted already."""
        if self.detector.requires_fit:
            split = "val" if isinstance(self.detector, _FITTED_ON_VAL) else "train"
            self._fit = self._make_fit(net, lambda: id_loader_dict[split])
            self._fit_if_needed()

    def _make_fit(self, net: nn.Module, loader: Callable[[], Any]) -> Callable[[], object]:
        """Returns a function that fits the detector. A search reuses the network's outputs."""
        detector: Any = self.detector
        on_features = isinstance(detector, FeaturesDetector)

        def batches() -> Iterable[tuple[Tensor, Tensor]]:
            return ((each["data"].to(device_of(net)).float(), each["label"]) for each in loader())

        def compute(x: Tensor) -> Tensor:
            with torch.no_grad():
                return self._forward(net, x)[1] if on_features else call_model(net, x).clone()

        def outputs() -> Any:
            return detector._collect_outputs(batches(), compute)

        if not on_features and not isinstance(detector, LogitsDetector):
            # Such a detector runs the network itself.
            return lambda: detector.load_state_dict(self._bind(net).fit(batches()).state_dict())
        fit = detector.fit_features if on_features else detector.fit_logits
        rows = functools.cache(outputs) if self.APS_mode else outputs
        return lambda: fit(*rows())

    def _fit_if_needed(self) -> None:
        if self._needs_fit and self._fit is not None:
            self._fit()
            self._needs_fit = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles through `as_openood`, since the class is made at run time and has no name."""
        return (
            as_openood,
            (self.detector,),
            vars(self) | {"_fit": None, "_copy": copy.copy(self.detector)},
        )

    def postprocess(self, net: nn.Module, data: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the predicted classes and the confidences, which are higher for known inputs."""
        if self._needs_fit:
            raise pytorch_ood.not_fitted_error(self.detector)
        if isinstance(self.detector, FeaturesDetector):
            logits, features = self._forward(net, data)
            return logits.argmax(1), -self.detector.predict_features(features)
        both = predict_together({"class": _Argmax(net), "score": self._bind(net)}, data)
        return both["class"], -both["score"]

    def set_hyperparam(self, hyperparam: list[Any]) -> None:
        """Sets the hyperparameters, and fits the detector again now or in the next `setup`."""
        self.detector.set_hyperparameters(**dict(zip(self.args_dict, hyperparam, strict=True)))
        self._needs_fit = self.detector.requires_fit
        self._fit_if_needed()

    def get_hyperparam(self) -> list[Any]:
        return list(self.detector.get_hyperparameters().values())

    def _bind(self, net: nn.Module) -> Any:
        """Returns a copy of the detector that runs `net`, unless it has an encoder of its own."""
        bound = self._copy
        vars(bound).update(vars(self.detector))
        bound.model = net
        if getattr(bound, "encoder", net) is None:
            bound.encoder = lambda x: net(x, return_feature=True)[1]
        return bound

    def _forward(self, net: nn.Module, data: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the network's logits, and the features that the detector scores."""
        assert isinstance(self.detector, FeaturesDetector)
        with torch.no_grad(), evaluating(net):
            if self.detector.encoder is not None:
                return call_model(net, data), self.detector._encode(data)
            logits, features = net(data, return_feature=True)
            return logits, features.clone()


class _Argmax(LogitsDetector):
    """Returns the predicted class in place of a score, so that it can share a detector's pass."""

    def score_rows(self, logits: Tensor) -> Tensor:
        return logits.argmax(1)


def as_openood(detector: Detector, *, search: bool = False) -> Any:
    """Wraps a copy of a detector as an OpenOOD post-processor.

    It scores the network that OpenOOD hands it, so the detector needs no model. A feature detector
    with no encoder uses `net(x, return_feature=True)`. A detector that is not fitted is fitted on
    the loader that OpenOOD would use: "val" for TemperatureScaling, ReAct, VRA and AdaSCALE, and
    "train" for the others.

    Args:
        detector: One of this library's detectors.
        search: Lets OpenOOD's evaluator tune the detector's `hyperparameter_space`. Each setting is
            fitted anew.

    Returns:
        An instance of OpenOOD's `BasePostprocessor`.

    Raises:
        ImportError: OpenOOD is not installed.
        TypeError: `detector` is not a `Detector`.
    """
    if not isinstance(detector, Detector):
        raise TypeError(f"detector is {detector!r}; expected one of ucl_fast's detectors")
    base = importlib.import_module("openood.postprocessors").BasePostprocessor
    adapter = type(f"{type(detector).__name__}Postprocessor", (_Adapter, base), {})
    return adapter(copy.copy(detector), search)
