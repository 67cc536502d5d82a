"""Defines the base class of all detectors, whose methods are those of pytorch-ood's detectors."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from ucl_fast.data.open import labelled_batches
from ucl_fast.detectors.adapters import pytorch_ood
from ucl_fast.detectors.core.logit_checks import Needs, check_logits
from ucl_fast.detectors.core.models import Model, call_model, device_of, owner_of
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.devices import move_losslessly, move_to, no_autocast
from ucl_fast.ops.inputs import Array, as_tensor

_FIT_METHODS = {"fit", "fit_logits", "fit_blocks", "fit_features"}


def _all_or_nothing(fit: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a fit method, so that it either marks the detector as fitted or changes nothing."""

    @functools.wraps(fit)
    def guarded_fit(self: "Detector", *arguments: Any, **options: Any) -> Any:
        backup = self.__dict__.copy()
        try:
            result = fit(self, *arguments, **options)
        except BaseException:
            self.__dict__ = backup
            raise
        if self._has_undeclared_state:
            self._was_fitted = True
        return result

    return guarded_fit


class Detector(ABC):
    """Gives each input a novelty score. A higher score means more novel.

    To write a detector, subclass `LogitsDetector` or `FeaturesDetector`. Subclass this class only
    for a detector that runs the model itself, as ODIN does.

    A detector runs its model in evaluation mode, and leaves the model's modes, statistics and
    gradients as they were. It works under `no_grad`, `inference_mode` and autocast. NumPy inputs
    give NumPy scores, and a tensor gives a tensor.

    A fit that raises or is interrupted leaves every attribute as it was, in a subclass too. For
    that, a fit must assign new values and not change the old ones in place.

    Args:
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.
    """

    requires_fit: ClassVar[bool] = False
    """This is True if the detector must be fitted before it can score."""
    hyperparameter_space: dict[str, list[Any]] = {}  # noqa: RUF012
    """These are the values that a search tries for each hyperparameter."""
    _pytorch_ood_base: ClassVar[str] = "Detector"
    """The detector counts as an instance of the class of this name in `pytorch_ood.api`."""
    _model_attribute: ClassVar[str] = "model"
    """The model is kept in the attribute of this name."""
    _state_names: tuple[str, ...] = ()
    """These attributes hold the fitted tensors. If none is listed, every tensor attribute does."""
    _was_fitted = False
    """This records a finished fit, for a class that leaves `_state_names` empty."""
    _needs = Needs.NOTHING
    """These bits say what the detector assumes of the logits."""

    def __init_subclass__(cls, **options: Any) -> None:
        """Wraps the subclass's fit methods, so that they need no bookkeeping of their own."""
        super().__init_subclass__(**options)
        for name in _FIT_METHODS.intersection(vars(cls)):
            setattr(cls, name, _all_or_nothing(vars(cls)[name]))

    def __init__(self, *, dtype: Any = None, backend: Backend | None = None) -> None:
        self.dtype = dtype
        self.backend = backend
        self._device: torch.device | None = None
        for name in self._state_names:
            setattr(self, name, None)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # `isinstance` reads this property before it checks an abstract class's registry. So
        # registering here works even if pytorch-ood is imported after this detector was made.
        if not torch.compiler.is_compiling():
            pytorch_ood.register(type(self), self._pytorch_ood_base)
        return type(self)

    @abstractmethod
    def predict(self, x: Array) -> Array:
        """Runs the model on a batch and scores it. Calling the detector does the same.

        Args:
            x: A batch of the model's inputs.

        Returns:
            One score for each input. Higher means more novel.

        Raises:
            NoModelError: The detector has no model.
            NotFittedError: The detector needs fitting and has not been fitted.
            ValueError: The model's output has the wrong shape or does not suit this detector.
        """

    def __call__(self, x: Array) -> Array:
        return self.predict(x)

    def fit(self, data_loader: Iterable[Any]) -> Self:
        """Fits the detector on known data. A detector that needs no fitting ignores the data.

        Args:
            data_loader: Batches of (inputs, labels), or a labelled dataset, folder or file. Rows
                with a label below 0 are left out.

        Returns:
            The detector itself.

        Raises:
            NoModelError: The detector has no model.
            ValueError: There are no labelled rows of known classes, or their outputs are not
                finite.
        """
        return self

    @property
    def device(self) -> torch.device | None:
        """Returns the model's device, or else the one last given to `to`."""
        return device_of(getattr(self, self._model_attribute, None)) or self._device

    def to(self, device: str | torch.device) -> Self:
        """Moves the model and the fitted tensors, in place.

        Args:
            device: The device to move them to.

        Returns:
            The detector itself.
        """
        self._device = torch.device(device)
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                setattr(self, name, move_losslessly(value, self._device))
            elif (module := owner_of(value)) is not None:
                module.to(device)
        return self

    @property
    def is_fitted(self) -> bool:
        """Tells whether the detector can score: it has been fitted, or needs no fitting."""
        if not self._state_names:
            return self._was_fitted or not self.requires_fit
        return all(getattr(self, name) is not None for name in self._state_names)

    def state_dict(self) -> dict[str, Tensor]:
        """Returns what fitting has computed, without the model.

        Returns:
            The fitted tensors by name, or an empty dict before fitting. For a subclass of your own
            that needs fitting, these are all of its tensor attributes.
        """
        if not self.is_fitted:
            return {}
        if self._has_undeclared_state:
            return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        return {name: getattr(self, name) for name in self._state_names}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> Self:
        """Restores a fit by copying its tensors to the detector's device.

        Args:
            state: What `state_dict` returned for a detector made with the same arguments.

        Returns:
            The detector itself.

        Raises:
            ValueError: The keys are not those of this detector's state.
        """
        expected = sorted(self._state_names)
        if not self._has_undeclared_state and set(state) != set(expected):
            raise ValueError(f"state has {sorted(state)}; {type(self).__name__} expects {expected}")
        tensors = {name: as_tensor(value, name) for name, value in state.items()}
        for name, value in tensors.items():
            setattr(self, name, move_losslessly(value, self.device or value.device).clone())
        if self._has_undeclared_state and state:
            self._was_fitted = True
        return self

    def get_hyperparameters(self) -> dict[str, Any]:
        """Reads the hyperparameters that `hyperparameter_space` lists.

        Returns:
            The current value of each, by name.
        """
        return {name: getattr(self, name) for name in self.hyperparameter_space}

    def set_hyperparameters(self, **kwargs: Any) -> Self:
        """Sets hyperparameters. It does not fit the detector again.

        Args:
            **kwargs: New values, under names that `hyperparameter_space` lists.

        Returns:
            The detector itself.

        Raises:
            ValueError: A name is not in `hyperparameter_space`.
        """
        if unknown := kwargs.keys() - self.hyperparameter_space.keys():
            raise ValueError(
                f"{type(self).__name__} has no hyperparameter {', '.join(sorted(unknown))}; "
                f"expected one of {list(self.hyperparameter_space)}"
            )
        vars(self).update(kwargs)
        return self

    @property
    def _has_undeclared_state(self) -> bool:
        """Tells whether the class needs fitting and does not list the tensors that this sets."""
        return self.requires_fit and not self._state_names

    def _require_model(self) -> Model:
        """Returns the model, or raises a `NoModelError` if there is none."""
        model: Model | None = getattr(self, self._model_attribute)
        if model is None:
            raise pytorch_ood.no_model_error(self)
        return model

    def _collect_outputs(
        self, data_loader: Iterable[Any], compute: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, list[Any]]:
        """Returns the concatenated results of `compute` on each batch's inputs, and the labels."""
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

    def _check_output(self, logits: Tensor, model: Model, x: Tensor) -> Tensor:
        """Returns the logits that `model` gave for `x`, after checking that they suit `_needs`."""
        check_logits(self, logits, self._needs, lambda: call_model(model, torch.zeros_like(x)))
        return logits

    def _to_device(self, value: Array, name: str) -> Tensor:
        """Returns `value` as a tensor on the detector's device. Errors call it `name`."""
        tensor, device = as_tensor(value, name), self.device
        return tensor if device is None else move_to(tensor, device)
