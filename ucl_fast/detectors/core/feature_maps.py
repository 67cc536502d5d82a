"""Defines the base class of the detectors that change activations and then score the logits."""

from collections.abc import Callable, Iterable
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor, nn

from ucl_fast.data.arrays import label_codes
from ucl_fast.detectors.adapters import pytorch_ood
from ucl_fast.detectors.core.base import Detector
from ucl_fast.detectors.core.features import FeaturesDetector
from ucl_fast.detectors.core.logit_checks import Needs
from ucl_fast.detectors.core.models import Model, call_model, device_of, owner_of
from ucl_fast.detectors.energy import EnergyBased
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.devices import move_to, no_autocast
from ucl_fast.ops.inputs import Array, as_rows, check_finite, like, result_dtype

Scorer: TypeAlias = Callable[[Tensor], Tensor]


def require_head(detector: Any) -> Model:
    """Returns the detector's head, or raises a `NoModelError` if it has none."""
    head: Model | None = detector.head
    if head is None:
        raise pytorch_ood.no_head_error(detector)
    return head


def apply_head(head: Model, activations: Tensor) -> Tensor:
    """Returns the head's logits for the activations.

    An `nn.Linear` gets them in its own dtype, and maps (n, d, h, w) averaged over their pixels.
    """
    if isinstance(head, nn.Linear):
        activations = activations.mean((2, 3)) if needs_pooling(head, activations) else activations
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
        activations = move_to(activations, head.weight.device).to(head.weight.dtype)
    return call_model(head, activations)


def needs_pooling(head: Model, activations: Tensor) -> bool:
    """Tells whether the activations are maps that must be averaged before this head takes them."""
    return isinstance(head, nn.Linear) and activations.ndim == 4


def apply_scorer(detector: Detector, scorer: Scorer | None, logits: Tensor) -> Tensor:
    """Scores the logits with `scorer`, or else by the energy in the detector's dtype."""
    if scorer is None:
        energy = EnergyBased(None, dtype=detector.dtype, backend=detector.backend)
        energy._needs = Needs.NOTHING  # The detector has checked its head's output already.
        scorer = energy.predict_logits
    return scorer(logits)


class ScoresItsHead(Detector):
    """Passes its head's logits to `detector`, which checks them itself, or else to the energy."""

    head: Model | None
    detector: Scorer | None
    _needs = Needs.ENERGY

    def _check_output(self, logits: Tensor, model: Model, x: Tensor) -> Tensor:
        if self.detector is not None or type(model) is nn.Linear:
            return logits
        return super()._check_output(logits, model, x)


def known_rows(z: Tensor, y: Array) -> Tensor:
    """Returns the rows with a label of 0 or more. If that is all of them, nothing is copied."""
    known = torch.from_numpy(label_codes(y, "y", len(z)) >= 0).to(z.device)
    if not known.any():
        raise ValueError("y has no label of 0 or more; expected rows of known classes")
    if known.all():
        return z
    # Checking before rows are dropped lets an error name the caller's row.
    check_finite(torch.where(known[:, None], z.flatten(1), 0), "z")
    return z[known]


def check_quantiles(bounds: Tensor, maps: Tensor) -> None:
    """Raises a ValueError for maps that are not finite, if their quantiles `bounds` show it.

    Looking at the quantiles first spares finite maps a pass over all their values.
    """
    if not bounds.isfinite().all():
        check_finite(maps.flatten(1), "z")


class FeatureMapsDetector(ScoresItsHead, FeaturesDetector):
    """Changes a backbone's activations, and scores the logits that `head` makes of them.

    The activations are maps (n, d, h, w) or features (n, d). A subclass writes `shaped`. If it must
    be fitted, it also sets `requires_fit = True` and writes `fit_maps`. The scores carry no
    gradient.

    Args:
        backbone: Maps inputs to feature maps or features. It may be None if those are passed in.
        head: The layers from the activations to the logits. It gets them in their own shape, except
            that an `nn.Linear` gets the maps' means. A learner supplies its own if that is linear.
        detector: Scores the resulting logits. The default is the energy.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.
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
        """Returns the backbone, which is another name for `encoder`."""
        return self.encoder

    @backbone.setter
    def backbone(self, backbone: Model | None) -> None:
        self.encoder = backbone

    @property
    def device(self) -> torch.device | None:
        """Returns the backbone's device, or the head's, or else the one last given to `to`."""
        return device_of(self.encoder) or device_of(self.head) or self._device

    def shaped(self, maps: Tensor) -> Tensor:
        """Transforms the activations before the head gets them. A subclass writes this.

        Args:
            maps: Activations (n, d, h, w) or (n, d), which must not be changed in place.

        Returns:
            A new tensor for the head.
        """
        raise NotImplementedError

    def fit_maps(self, maps: Tensor) -> None:
        """Computes the fitted state. A subclass that needs fitting writes this.

        Args:
            maps: The activations of known classes. The subclass must refuse any that are not
                finite.
        """

    def fit(self, data_loader: Iterable[Any]) -> Self:
        return super().fit(data_loader) if self.requires_fit else self

    def fit_feature_maps(self, feature_maps: Array, y: Array) -> Self:
        """Fits the detector on activations that have been computed already, if it needs fitting.

        Args:
            feature_maps: Activations (n, d, h, w) or (n, d).
            y: Each row's class. Rows with a label below 0 are left out.

        Returns:
            The detector itself.

        Raises:
            ValueError: No row is of a known class, or a known row is not finite.
        """
        return self.fit_features(feature_maps, y)

    def fit_features(self, z: Array, y: Array) -> Self:
        """Does the same as `fit_feature_maps`.

        Args:
            z: Activations (n, d, h, w) or (n, d).
            y: Each row's class. Rows with a label below 0 are left out.

        Returns:
            The detector itself.
        """
        if self.requires_fit:
            self.fit_maps(known_rows(self._as_features(z), y))
        return self

    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        self.fit_maps(features)

    def predict_feature_maps(self, feature_maps: Array) -> Array:
        """Scores activations that have been computed already.

        Args:
            feature_maps: Activations (n, d, h, w) or (n, d).

        Returns:
            The scores (n,), or (n, h, w) if the head gives logits for each pixel.

        Raises:
            NoModelError: The detector has no head.
            NotFittedError: The detector needs fitting and has not been fitted.
            ValueError: The activations' shape does not suit the head or the fit.
        """
        return self.predict_features(feature_maps)

    def predict_features(self, z: Array) -> Array:
        """Does the same as `predict_feature_maps`.

        Args:
            z: Activations (n, d, h, w) or (n, d).

        Returns:
            The scores. Higher means more novel.
        """
        if not self.is_fitted:
            raise pytorch_ood.not_fitted_error(self)
        maps = self._as_features(z)
        with torch.no_grad(), no_autocast(maps.device):
            scores = self.score_rows(maps)
        return like(scores.to(result_dtype(maps.dtype, self.dtype)).to(maps.device), z)

    def score_rows(self, features: Tensor) -> Tensor:
        return self._score_shaped(self.shaped(features), features.dtype)

    def _score_shaped(self, shaped: Tensor, input_dtype: torch.dtype) -> Tensor:
        """Runs the head on transformed activations, and scores its logits."""
        head = require_head(self)
        if not isinstance(head, nn.Linear):
            shaped = shaped.to(_weight_dtype(head) or input_dtype)
        logits = self._check_output(apply_head(head, shaped), head, shaped)
        return apply_scorer(self, self.detector, logits)

    def _as_features(self, z: Array, fitting: bool = False, inputs: Tensor | None = None) -> Tensor:
        """Returns `z` as floating-point activations, without averaging maps."""
        maps = self._to_device(z, "z")
        if maps.ndim <= 2:
            return as_rows(maps, "z")
        return maps.detach() if maps.is_floating_point() else maps.float()


def _weight_dtype(head: Model) -> torch.dtype | None:
    """Returns the dtype of the head's weights. Under autocast, maps arrive in a narrower one."""
    owner = owner_of(head)
    weight = None if owner is None else next(owner.parameters(), None)
    return weight.dtype if weight is not None and weight.is_floating_point() else None
