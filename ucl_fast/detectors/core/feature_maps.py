"""What the detectors share that change activations, and then score the head's logits."""

from collections.abc import Callable, Iterable
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor, nn

from ucl_fast.data.arrays import label_codes
from ucl_fast.detectors.adapters import pytorch_ood
from ucl_fast.detectors.core.base import Detector, FeaturesDetector
from ucl_fast.detectors.core.logit_checks import Needs
from ucl_fast.detectors.core.models import Model, call_model, device_of, owner_of
from ucl_fast.detectors.logits import EnergyBased
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.devices import moved, no_autocast
from ucl_fast.ops.inputs import Array, as_rows, check_finite, like, result_dtype

Scorer: TypeAlias = Callable[[Tensor], Tensor]


def head_of(detector: Any) -> Model:
    head: Model | None = detector.head
    if head is None:
        raise pytorch_ood.no_head(detector)
    return head


def logits_of(head: Model, activations: Tensor) -> Tensor:
    """A linear layer takes them in its own type, and as the means of maps (n, d, h, w)."""
    if isinstance(head, nn.Linear):
        activations = activations.mean((2, 3)) if pools(head, activations) else activations
        if activations.ndim == 3:
            raise ValueError(
                f"the features have shape {tuple(activations.shape)}; a linear head expects (n, d) "
                "or (n, d, h, w), so pool the tokens in the backbone or in the head"
            )
        if activations.shape[-1] != head.in_features:
            raise ValueError(
                f"the features have shape {tuple(activations.shape)}; expected "
                f"{head.in_features} channels, as the head has"
            )
        activations = moved(activations, head.weight.device).to(head.weight.dtype)
    return call_model(head, activations)


def pools(head: Model, activations: Tensor) -> bool:
    return isinstance(head, nn.Linear) and activations.ndim == 4


def scored(detector: Detector, scorer: Scorer | None, logits: Tensor) -> Tensor:
    if scorer is None:
        energy = EnergyBased(None, dtype=detector.dtype, backend=detector.backend)
        energy._needs = Needs.NOTHING  # the detector has checked its head's output
        scorer = energy.predict_logits
    return scorer(logits)


class ScoresItsHead(Detector):
    """Hands its head's logits to `detector`, which checks them itself, or else to the energy."""

    head: Model | None
    detector: Scorer | None
    _needs = Needs.ENERGY

    def _checked_output(self, logits: Tensor, model: Model, x: Tensor) -> Tensor:
        if self.detector is not None or type(model) is nn.Linear:
            return logits
        return super()._checked_output(logits, model, x)


def known_rows(z: Tensor, y: Array) -> Tensor:
    """The rows with a label of 0 or more; `z` itself, with no copy, if that is all of them."""
    known = torch.from_numpy(label_codes(y, "y", len(z)) >= 0).to(z.device)
    if not known.any():
        raise ValueError("y has no label of 0 or more; expected rows of known classes")
    if known.all():
        return z
    check_finite(torch.where(known[:, None], z.flatten(1), 0), "z")  # while a row has its number
    return z[known]


class FeatureMapsDetector(ScoresItsHead, FeaturesDetector):
    """Changes a backbone's activations, and scores the logits that `head` makes of them.

    The activations are maps (n, d, h, w), or features (n, d). The head gets them in that shape,
    but an `nn.Linear` gets the maps' means. `detector` scores the logits; the default is the
    energy. The scores carry no gradient.
    """

    requires_fit = False
    needs_head = True
    _pytorch_ood_base = "FeatureMapsDetector"

    def __init__(
        self,
        backbone: Model | None,
        head: Model | None = None,
        detector: Scorer | None = None,
        *,
        dtype: Any = None,
        backend: Backend | None = None,
    ) -> None:
        super().__init__(backbone, dtype=dtype, backend=backend)
        self.head, self.detector = head, detector

    @property
    def backbone(self) -> Model | None:
        return self.encoder

    @backbone.setter
    def backbone(self, backbone: Model | None) -> None:
        self.encoder = backbone

    @property
    def device(self) -> torch.device | None:
        return device_of(self.encoder) or device_of(self.head) or self._device

    def shaped(self, maps: Tensor) -> Tensor:
        """What the head is to get: a new tensor."""
        raise NotImplementedError

    def fit_maps(self, maps: Tensor) -> None:
        """Fits on the activations of known classes, and refuses any that are not finite."""

    def fit(self, data_loader: Iterable[Any]) -> Self:
        return super().fit(data_loader) if self.requires_fit else self

    def fit_feature_maps(self, feature_maps: Array, y: Array) -> Self:
        return self.fit_features(feature_maps, y)

    def fit_features(self, z: Array, y: Array) -> Self:
        if self.requires_fit:
            self.fit_maps(known_rows(self._rows(z), y))
        return self

    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        self.fit_maps(features)

    def predict_feature_maps(self, feature_maps: Array) -> Array:
        return self.predict_features(feature_maps)

    def predict_features(self, z: Array) -> Array:
        if not self.is_fitted:
            raise pytorch_ood.not_fitted(self)
        maps = self._rows(z)
        with torch.no_grad(), no_autocast(maps.device):
            scores = self.score_rows(maps)
        return like(scores.to(result_dtype(maps.dtype, self.dtype)).to(maps.device), z)

    def score_rows(self, features: Tensor) -> Tensor:
        return self._score_shaped(self.shaped(features), features.dtype)

    def _score_shaped(self, shaped: Tensor, given: torch.dtype) -> Tensor:
        head = head_of(self)
        if not isinstance(head, nn.Linear):
            shaped = shaped.to(_type_of(head) or given)
        logits = self._checked_output(logits_of(head, shaped), head, shaped)
        return scored(self, self.detector, logits)

    def _rows(self, z: Array, fitting: bool = False, inputs: Tensor | None = None) -> Tensor:
        maps = self._placed(z, "z")
        if maps.ndim <= 2:
            return as_rows(maps, "z")
        return maps.detach() if maps.is_floating_point() else maps.float()


def _type_of(head: Model) -> torch.dtype | None:
    """That of its weights: under the caller's autocast, the maps come in a narrower one."""
    owner = owner_of(head)
    weight = None if owner is None else next(owner.parameters(), None)
    return weight.dtype if weight is not None and weight.is_floating_point() else None
