"""What all detectors share. The methods are those of pytorch-ood's detectors."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from ucl_fast.data.arrays import label_codes, label_vector
from ucl_fast.data.open import labelled_batches
from ucl_fast.detectors.adapters import pytorch_ood
from ucl_fast.detectors.core.logit_checks import Needs, are_plainly_logits, check_logits
from ucl_fast.detectors.core.models import Model, call_model, device_of, owner_of
from ucl_fast.detectors.core.pooling import doubt_the_channel_axis, pooled
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.devices import kept_on, moved, no_autocast
from ucl_fast.ops.inputs import (
    Array,
    as_labels,
    as_rows,
    as_tensor,
    check_finite,
    like,
    result_dtype,
)


def _noting_the_fit(fit: Callable[..., Any]) -> Callable[..., Any]:
    """So that a subclass need not say that it is fitted, or which of its tensors that made."""

    @functools.wraps(fit)
    def noted(self: "Detector", *arguments: Any, **options: Any) -> Any:
        before = dict(vars(self))
        result = fit(self, *arguments, **options)
        if self.requires_fit and not type(self)._fitted:
            made = (
                k for k, v in vars(self).items() if isinstance(v, Tensor) and v is not before.get(k)
            )
            self._fitted, self._was_fitted = tuple(dict.fromkeys([*self._fitted, *made])), True
        return result

    return noted


class Detector(ABC):
    """Gives outlier scores: higher means more novel.

    Every detector also takes `dtype` and `backend`, which mean what they do for the operations.
    """

    requires_fit: ClassVar[bool] = False
    hyperparameter_space: dict[str, list[Any]] = {}  # noqa: RUF012 - a search sets its own
    _pytorch_ood_base: ClassVar[str] = "Detector"
    _model_attribute: ClassVar[str] = "model"
    _fitted: tuple[str, ...] = ()  # the tensors that fitting sets; found out if not given
    _was_fitted = False
    _needs = Needs.NOTHING

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        own = vars(cls)
        for hook in ("score_rows", "fit_rows"):  # the first release had these with an underscore
            if function := own.get(hook) or own.get(f"_{hook}"):
                setattr(cls, hook, function)
                setattr(cls, f"_{hook}", function)
        for name in own.keys() & {"fit", "fit_logits", "fit_features"}:
            setattr(cls, name, _noting_the_fit(own[name]))

    def __init__(self, *, dtype: Any = None, backend: Backend | None = None) -> None:
        self.dtype = dtype
        self.backend = backend
        self._device: torch.device | None = None
        vars(self).update(dict.fromkeys(self._fitted))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # isinstance reads this before it answers for an abstract class. So the answer is right
        # whether pytorch-ood was imported before this detector was made, or after.
        if not torch.compiler.is_compiling():
            pytorch_ood.register(type(self), self._pytorch_ood_base)
        return type(self)

    @abstractmethod
    def predict(self, x: Array) -> Array:
        """Outlier scores of a batch of the model's inputs."""

    def __call__(self, x: Array) -> Array:
        return self.predict(x)

    def fit(self, data_loader: Iterable[Any]) -> Self:
        """Fits on batches of (inputs, labels), if this detector needs fitting."""
        return self

    @property
    def device(self) -> torch.device | None:
        """The model's device, or else the one last given to `to`."""
        return device_of(getattr(self, self._model_attribute, None)) or self._device

    def to(self, device: str | torch.device) -> Self:
        """Moves the model and what was fitted."""
        self._device = torch.device(device)
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                setattr(self, name, kept_on(value, self._device))
            elif (module := owner_of(value)) is not None:
                module.to(device)
        return self

    @property
    def is_fitted(self) -> bool:
        if not self._fitted:
            return self._was_fitted or not self.requires_fit
        return all(getattr(self, name) is not None for name in self._fitted)

    def state_dict(self) -> dict[str, Tensor]:
        """What was fitted, without the model."""
        return {name: getattr(self, name) for name in self._fitted} if self.is_fitted else {}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> Self:
        if self.requires_fit and not type(self)._fitted:
            self._fitted = tuple(state)
        if set(state) != set(self._fitted):
            raise ValueError(
                f"state has {sorted(state)}; {type(self).__name__} expects {sorted(self._fitted)}"
            )
        for name in state:
            value = as_tensor(state[name], name)
            setattr(self, name, kept_on(value, self.device or value.device).clone())
        return self

    def get_hyperparameters(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.hyperparameter_space}

    def set_hyperparameters(self, **kwargs: Any) -> Self:
        if unknown := kwargs.keys() - self.hyperparameter_space.keys():
            raise ValueError(
                f"{type(self).__name__} has no hyperparameter {', '.join(sorted(unknown))}; "
                f"expected one of {list(self.hyperparameter_space)}"
            )
        vars(self).update(kwargs)
        return self

    def _model(self) -> Model:
        model: Model | None = getattr(self, self._model_attribute)
        if model is None:
            raise pytorch_ood.no_model(self)
        return model

    def _gathered(
        self, data_loader: Iterable[Any], compute: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, list[Any]]:
        """What `compute` makes of each batch's inputs, joined; and the labels."""
        outputs, labels = [], []
        for x, y in labelled_batches(data_loader):
            if y is None:
                raise ValueError("data_loader gave no labels; expected batches of (inputs, labels)")
            outputs.append(compute(x))
            labels += y.tolist() if hasattr(y, "tolist") else y
        if not outputs:
            raise ValueError("data_loader gave no batch; expected batches of (inputs, labels)")
        with no_autocast(outputs[0].device):
            return torch.cat(outputs), labels

    def _checked_output(self, logits: Tensor, model: Model, x: Tensor) -> Tensor:
        """Returns the logits that `model` made of `x`, if they are what this detector needs."""
        check_logits(self, logits, self._needs, lambda: call_model(model, torch.zeros_like(x)))
        return logits

    def _placed(self, value: Array, name: str) -> Tensor:
        tensor, device = as_tensor(value, name), self.device
        return tensor if device is None else moved(tensor, device)


class LogitsDetector(Detector):
    """Scores a model's logits: (n, classes), or (n, classes, h, w) for a score at each pixel."""

    _pytorch_ood_base = "LogitsDetector"

    def __init__(
        self, model: Model | None, *, dtype: Any = None, backend: Backend | None = None
    ) -> None:
        super().__init__(dtype=dtype, backend=backend)
        self.model = model

    @abstractmethod
    def score_rows(self, logits: Tensor) -> Tensor:
        """Outlier scores of logits (n, classes)."""

    def predict(self, x: Array) -> Array:
        return like(self.predict_logits(self._logits_of(x)), x)

    def predict_logits(self, logits: Array) -> Array:
        z = self._placed(logits, "logits")
        check_logits(self, z, self._needs)
        if z.ndim <= 2:
            return like(self.score_rows(z), logits)
        scores = self.score_rows(z.movedim(1, -1).flatten(0, -2))
        return like(scores.view(z.shape[0], *z.shape[2:]), logits)

    def fit_logits(self, logits: Array, y: Array) -> Self:
        """Override this, and set `requires_fit`, for a detector that needs fitting."""
        return self

    def fit_blocks(self, blocks: Iterable[tuple[Tensor, Tensor]]) -> Self:
        """`fit_logits` on blocks of (logits, labels). Override it to hold only one at a time."""
        return self.fit_logits(*map(torch.cat, zip(*blocks, strict=True)))

    def fit(self, data_loader: Iterable[Any]) -> Self:
        if not self.requires_fit:
            return self

        def logits(x: Tensor) -> Tensor:
            with torch.no_grad():
                return self._logits_of(x).clone()

        z, labels = self._gathered(data_loader, logits)
        return self.fit_logits(
            z, as_labels(label_vector(labels, "labels", len(z)), "labels", len(z)).to(z.device)
        )

    def _score_once(self, logits: Array) -> Array:
        """For a detector that is made anew for each call, and so cannot keep what a look showed."""
        if isinstance(logits, Tensor) and (not logits.is_cpu or are_plainly_logits(logits)):
            self._needs &= Needs.TWO_CLASSES
        return self.predict_logits(logits)

    def _logits_of(self, x: Array) -> Tensor:
        inputs = self._placed(x, "x")
        return self._from_model(call_model(self._model(), inputs), inputs)

    def _from_model(self, output: Tensor, inputs: Tensor) -> Tensor:
        return self._checked_output(output, self._model(), inputs)


class FeaturesDetector(Detector):
    """Scores an encoder's features, after fitting on labelled ones. A label below 0 is unknown.

    Feature maps (n, d, h, w) are averaged over their pixels. For tokens (n, t, d), and other
    features with the channels last, give `channel_axis=-1`, and for sequences (n, d, t) give 1. A
    shape that could be either is refused without that. The scores carry no gradient.
    """

    requires_fit = True
    _pytorch_ood_base = "FeaturesDetector"
    _model_attribute = "encoder"
    channel_axis: int | None = None
    _keeps_features = True  # False spares a copy, if `fit_rows` neither keeps nor changes them
    _width: int | None = None
    _map_shape: tuple[int, ...] = ()  # of one row in fitting, if it was a map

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
        """Fits on finite features (n, d) of known classes, which it may keep."""

    @abstractmethod
    def score_rows(self, features: Tensor) -> Tensor:
        """Outlier scores of features (n, d)."""

    @property
    def _n_features(self) -> int | None:
        return int(getattr(self, self._fitted[0]).shape[1]) if type(self)._fitted else self._width

    def fit(self, data_loader: Iterable[Any]) -> Self:
        self._map_shape = ()
        features, labels = self._gathered(data_loader, lambda x: self._encode(x, fitting=True))
        map_shape = self._map_shape
        self.fit_features(features, labels)
        self._map_shape = map_shape
        return self

    def fit_features(self, z: Array, y: Array) -> Self:
        self._map_shape = ()
        features = self._rows(z, fitting=True)
        labels = torch.from_numpy(label_codes(y, "y", len(features))).to(features.device)
        known, self._width = labels >= 0, features.shape[1]
        if not known.any():
            raise ValueError("y has no label of 0 or more; expected rows of known classes")
        every_row = bool(known.all())
        check_finite(features if every_row else torch.where(known[:, None], features, 0), "z")
        if self._keeps_features or not every_row:
            features, labels = features[known], labels[known]
        with no_autocast(features.device):
            self.fit_rows(features, labels)
        return self

    def predict(self, x: Array) -> Array:
        return like(self.predict_features(self._encode(x)), x)

    def predict_features(self, z: Array) -> Array:
        if not self.is_fitted:
            raise pytorch_ood.not_fitted(self)
        features = self._rows(z)
        if self._n_features != features.shape[1] == math.prod(self._map_shape or (0,)):
            features = self._rows(features.unflatten(1, self._map_shape))  # as pytorch-ood flattens
        if self._n_features not in (None, features.shape[1]):
            raise ValueError(
                f"z has {features.shape[1]} features; expected {self._n_features}, as in fitting"
            )
        device = getattr(self, self._fitted[0]).device if self._fitted else features.device
        with no_autocast(device):
            scores = self.score_rows(moved(features, device))
        return like(scores.to(result_dtype(features.dtype, self.dtype)).to(features.device), z)

    def _encode(self, x: Array, fitting: bool = False) -> Tensor:
        """A copy: a class token is a view of all the tokens, and a buffer may be filled again."""
        inputs = self._placed(x, "x")
        with torch.no_grad():
            return self._rows(call_model(self._model(), inputs), fitting, inputs).clone()

    def _from_model(self, output: Tensor, inputs: Tensor) -> Tensor:
        return self._rows(output, inputs=inputs)

    def _rows(self, z: Array, fitting: bool = False, inputs: Tensor | None = None) -> Tensor:
        features = self._placed(z, "z")
        if features.ndim > 2 and features.shape[1:] != self._map_shape:
            width = self._n_features if self.is_fitted and not fitting else None
            is_settled = width == features.shape[1] != features.shape[-1]
            if self.channel_axis is None and not is_settled:
                remedy = "give the detector channel_axis=-1 if they are, as for tokens, or else 1"
                doubt_the_channel_axis(features, remedy, inputs, by_values=fitting)
            if fitting and not self._map_shape:
                self._map_shape = tuple(features.shape[1:])
        return as_rows(pooled(features, self.channel_axis), "z")
