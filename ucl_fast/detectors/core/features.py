"""Defines the base class of the detectors that score an encoder's features."""

import math
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor

from ucl_fast.data.arrays import label_codes
from ucl_fast.detectors.adapters import pytorch_ood
from ucl_fast.detectors.core.base import Detector
from ucl_fast.detectors.core.models import Model, call_model
from ucl_fast.detectors.core.pooling import check_channel_axis, pool_features
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.devices import move_to, no_autocast
from ucl_fast.ops.inputs import Array, as_rows, check_finite, like, result_dtype


class FeaturesDetector(Detector):
    """Scores an encoder's features, after fitting on labelled ones.

    A subclass writes `fit_rows` and `score_rows`. This class runs the encoder, checks the input,
    and includes the subclass's tensors in `state_dict` and `to`. The scores carry no gradient.

    Feature maps (n, d, h, w) are averaged over their pixels.

    Args:
        encoder: Maps inputs to features. It may be None if the features are passed in.
        channel_axis: Give -1 for tokens (n, t, d) and other features with the channels last, and 1
            for sequences (n, d, t). With None, a shape that could be either is refused.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.

    Raises:
        ValueError: `channel_axis` is not 1, -1 or None.

    Examples:
        >>> import torch
        >>> from ucl_fast.detectors import FeaturesDetector
        >>> class ToCentre(FeaturesDetector):
        ...     def fit_rows(self, features, labels):
        ...         self.centre = features.mean(0)
        ...
        ...     def score_rows(self, features):
        ...         return (features - self.centre).norm(dim=1)
        >>> known = torch.tensor([[-1.0, 0.0], [1.0, 0.0]])
        >>> detector = ToCentre(None).fit_features(known, [0, 1])
        >>> detector.predict_features(torch.tensor([[3.0, 4.0]]))
        tensor([5.])
    """

    requires_fit = True
    _pytorch_ood_base = "FeaturesDetector"
    _model_attribute = "encoder"
    channel_axis: int | None = None
    _keeps_features = True
    """A class whose `fit_rows` neither keeps nor changes the features clears this to skip a copy.
    """
    _width: int | None = None
    """This is the number of features in the last fit."""
    _map_shape: tuple[int, ...] = ()
    """This is the shape of one row in the last fit, if the rows were feature maps."""

    def __init__(
        self,
        encoder: Model | None,
        *,
        channel_axis: int | None = None,
        dtype: Any = None,
        backend: Backend | None = None,
    ) -> None:
        super().__init__(dtype=dtype, backend=backend)
        if channel_axis not in (None, 1, -1):
            raise ValueError(f"channel_axis is {channel_axis!r}; expected 1, -1 or None")
        self.encoder, self.channel_axis = encoder, channel_axis

    @abstractmethod
    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        """Computes the fitted state. A subclass writes this, and `fit_features` calls it.

        Args:
            features: Finite features (n, d) of known classes.
            labels: Their classes (n,), as integers of 0 or more.
        """

    @abstractmethod
    def score_rows(self, features: Tensor) -> Tensor:
        """Computes the scores. A subclass writes this, and `predict_features` calls it.

        Args:
            features: A tensor (n, d).

        Returns:
            The scores (n,). Higher means more novel.
        """

    @property
    def _n_features(self) -> int | None:
        """Returns the number of features that the fitted detector expects, if that is known."""
        return (
            int(getattr(self, self._state_names[0]).shape[1]) if self._state_names else self._width
        )

    @property
    def _state_device(self) -> torch.device | None:
        """Returns the device of the fitted tensors, or None if there is no single one."""
        if self._state_names:
            device: torch.device = getattr(self, self._state_names[0]).device
            return device
        devices = [tensor.device for tensor in self.state_dict().values()]
        return devices[0] if devices and all(other == devices[0] for other in devices) else None

    def fit(self, data_loader: Iterable[Any]) -> Self:
        self._map_shape = ()
        features, labels = self._collect_outputs(
            data_loader, lambda x: self._encode(x, fitting=True)
        )
        map_shape = self._map_shape
        self.fit_features(features, labels)
        self._map_shape = map_shape
        return self

    def fit_features(self, z: Array, y: Array) -> Self:
        """Fits the detector on features that have been computed already.

        Args:
            z: Features (n, d), or maps or tokens that are averaged to that shape.
            y: Each row's class. Rows with a label below 0 are left out.

        Returns:
            The detector itself.

        Raises:
            ValueError: No row is of a known class, a known row is not finite, or a shape is wrong.
        """
        self._map_shape = ()
        features = self._as_features(z, fitting=True)
        labels = torch.from_numpy(label_codes(y, "y", len(features))).to(features.device)
        self._width = features.shape[1]
        known = labels >= 0
        if not known.any():
            raise ValueError("y has no label of 0 or more; expected rows of known classes")
        are_all_known = bool(known.all())
        check_finite(features if are_all_known else torch.where(known[:, None], features, 0), "z")
        if self._keeps_features or not are_all_known:
            features, labels = features[known], labels[known]
        with no_autocast(features.device):
            self.fit_rows(features, labels)
        return self

    def predict(self, x: Array) -> Array:
        return like(self.predict_features(self._encode(x)), x)

    def predict_features(self, z: Array) -> Array:
        """Scores features that have been computed already.

        Args:
            z: Features (n, d), or maps or tokens that are averaged to that shape.

        Returns:
            The scores (n,). Higher means more novel.

        Raises:
            NotFittedError: The detector needs fitting and has not been fitted.
            ValueError: The number of features differs from that in fitting.
        """
        if not self.is_fitted:
            raise pytorch_ood.not_fitted_error(self)
        features = self._as_features(z)
        if self._n_features != features.shape[1] == math.prod(self._map_shape or (0,)):
            # These are maps like the fitted ones, which pytorch-ood has flattened.
            features = self._as_features(features.unflatten(1, self._map_shape))
        if self._n_features not in (None, features.shape[1]):
            raise ValueError(
                f"z has {features.shape[1]} features; expected {self._n_features}, as in fitting"
            )
        device = self._state_device or features.device
        with no_autocast(device):
            scores = self.score_rows(move_to(features, device))
        return like(scores.to(result_dtype(features.dtype, self.dtype)).to(features.device), z)

    def _encode(self, x: Array, fitting: bool = False) -> Tensor:
        """Runs the encoder on `x`, and returns a copy of the features.

        Without the copy, a class token would keep all tokens in memory, and an encoder that reuses
        its output buffer would overwrite earlier batches.
        """
        inputs = self._to_device(x, "x")
        with torch.no_grad():
            return self._as_features(
                call_model(self._require_model(), inputs), fitting, inputs
            ).clone()

    def _convert_output(self, output: Tensor, inputs: Tensor) -> Tensor:
        """Returns the encoder's output for `inputs` in the form that `predict_features` takes."""
        return self._as_features(output, inputs=inputs)

    def _as_features(self, z: Array, fitting: bool = False, inputs: Tensor | None = None) -> Tensor:
        """Returns `z` as features (n, d), averaging maps or tokens once their layout is clear.

        When `fitting`, it records the maps' shape. The encoder's `inputs` help to tell the layout.
        """
        features = self._to_device(z, "z")
        if features.ndim > 2 and features.shape[1:] != self._map_shape:
            width = self._n_features if self.is_fitted and not fitting else None
            has_channels_first = width == features.shape[1] != features.shape[-1]
            if self.channel_axis is None and not has_channels_first:
                remedy = "give the detector channel_axis=-1 if they are, as for tokens, or else 1"
                check_channel_axis(features, remedy, inputs, by_values=fitting)
            if fitting and not self._map_shape:
                self._map_shape = tuple(features.shape[1:])
        return as_rows(pool_features(features, self.channel_axis), "z")
