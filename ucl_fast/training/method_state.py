"""Captures what a method keeps from task to task, as tensors that can be saved and restored."""

import copy
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ucl_fast.store.fingerprints import fingerprint_attributes
from ucl_fast.store.tensors import add_prefix, json_to_tensor, select_prefix, tensor_to_json
from ucl_fast.training.methods import Method
from ucl_fast.training.trainer import CheckpointSink

# A captured state that is not empty has one of these three tensors.
_LAYOUT = "layout"  # This is the state_dict as JSON, in which keys stand for its tensors.
_UNSAVED = "unsaved"  # This is the fingerprint of a changed method that has no state_dict.
_BLANK = "blank"  # This marks an untrained method whose state_dict cannot be called yet.

_CONTAINERS = {"list": list, "tuple": tuple, "set": set}
_MAPPINGS = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}


class MethodState:
    """Captures and restores the state of one learner's method.

    A method with no `state_dict` of its own cannot be restored. If its attributes change, only
    their fingerprint is captured, and `check` then refuses to train on from other attributes.
    """

    def __init__(self, method: Method, device: torch.device) -> None:
        self._method, self._device = method, device
        self._has_state_dict = type(method).state_dict is not Method.state_dict
        self._initial_fingerprint = fingerprint_attributes(method)
        self._initial_names = {*vars(method)}
        self._unrestored: str | None = None
        """This is the fingerprint of the attributes that `restore` could not bring back."""
        self._initial_state = self.capture()

    def capture(self) -> dict[str, Tensor]:
        """Returns a copy of the state on the CPU. It is empty if the method keeps nothing."""
        if not self._has_state_dict:
            current = self._unrestored or fingerprint_attributes(self._method)
            return (
                {} if current == self._initial_fingerprint else {_UNSAVED: json_to_tensor(current)}
            )
        try:
            state = self._method.state_dict()
        except AttributeError:  # It may read an attribute that only training sets.
            if fingerprint_attributes(self._method) != self._initial_fingerprint:
                raise
            return {_BLANK: torch.empty(0)}
        tensors: dict[str, Tensor] = {}
        return {_LAYOUT: json_to_tensor(self._encode(state, tensors)), **tensors}

    @torch.inference_mode(False)
    def restore(self, captured: Mapping[str, Tensor]) -> None:
        """Gives the method the state that `capture` returned."""
        if _LAYOUT in captured:
            if not self._has_state_dict:
                raise ValueError(
                    f"the method had a state_dict when it was saved, and {self._name} has none"
                )
            self._method.load_state_dict(self._decode(tensor_to_json(captured[_LAYOUT]), captured))
        elif _BLANK in captured:
            for name in vars(self._method).keys() - self._initial_names:
                del vars(self._method)[name]
        elif not self._has_state_dict or _UNSAVED in captured:
            wanted = tensor_to_json(captured[_UNSAVED]) if captured else self._initial_fingerprint
            self._unrestored = None if wanted == fingerprint_attributes(self._method) else wanted

    def check(self) -> None:
        """Raises a ValueError if the last `restore` could not bring back the attributes."""
        if self._unrestored not in (None, fingerprint_attributes(self._method)):
            raise self._unsaved_error("so training on from here would give other results")
        self._unrestored = None

    def untrained(self) -> Method:
        """Returns the method as it was given, for a new learner to start with.

        Raises:
            ValueError: If the method has changed, and has no `state_dict` to undo that with.
        """
        if not self._has_state_dict:
            if self.capture():
                raise self._unsaved_error("so it cannot start anew; give a new one as method")
            return self._method
        duplicate = MethodState(copy.deepcopy(self._method), self._device)
        duplicate.restore(self._initial_state)
        return duplicate._method

    @property
    def _name(self) -> str:
        return type(self._method).__name__

    def _unsaved_error(self, consequence: str) -> ValueError:
        return ValueError(
            f"the method {self._name} changed its attributes and saves none, {consequence}. Give "
            "it state_dict and load_state_dict, which may leave out what training does not read"
        )

    def _encode(self, value: Any, tensors: dict[str, Tensor]) -> Any:
        """Returns the value as JSON. Each tensor moves to `tensors`, and leaves its key."""
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, bool | int | float | str | None):
            return value
        if isinstance(value, Tensor | np.ndarray):
            if isinstance(value, np.ndarray):
                tensor, kind = torch.from_numpy(value.copy()), "array"
            else:  # A "tensor" returns to the learner's device, and a "host" stays on the CPU.
                tensor, kind = value.detach(), "tensor" if value.device == self._device else "host"
            key = str(len(tensors))
            tensors[key] = tensor.cpu().clone(memory_format=torch.contiguous_format)
            is_channels_last = tensor.ndim == 4 and not tensor.is_contiguous()
            return [kind, key, is_channels_last]
        if (kind := type(value).__name__) in _MAPPINGS:
            return [kind, *(self._encode(pair, tensors) for pair in value.items())]
        if kind in _CONTAINERS:
            return [kind, *(self._encode(item, tensors) for item in value)]
        raise TypeError(
            f"the state_dict of {self._name} holds a {kind}; expected tensors, arrays, numbers "
            "and text, in plain lists and dicts. For a module, give its state_dict()"
        )

    def _decode(self, layout: Any, tensors: Mapping[str, Tensor]) -> Any:
        """Returns the value that `_encode` described."""
        if not isinstance(layout, list):
            return layout
        kind, *items = layout
        if kind in (*_MAPPINGS, *_CONTAINERS):
            values = (self._decode(item, tensors) for item in items)
            return _MAPPINGS[kind](dict(values)) if kind in _MAPPINGS else _CONTAINERS[kind](values)
        key, is_channels_last = items
        order = torch.channels_last if is_channels_last else torch.contiguous_format
        tensor = tensors[key].clone(memory_format=order)
        if kind == "array":
            return tensor.numpy()
        return tensor.to(self._device) if kind == "tensor" else tensor


@dataclass(frozen=True)
class WithMethodState:
    """A checkpoint sink that adds the method's state to the training state of another."""

    sink: CheckpointSink
    method_state: MethodState

    def recall(self) -> dict[str, Tensor]:
        """Returns the saved training state, and restores the method's state from it."""
        saved = self.sink.recall()
        if captured := select_prefix(saved, "method"):
            self.method_state.restore(captured)
            self.method_state.check()
        return saved

    def offer(self, state: Callable[[], dict[str, Tensor]]) -> None:
        """Offers the training state, with the method's, to the other sink."""

        def with_method() -> dict[str, Tensor]:
            return state() | add_prefix(self.method_state.capture(), "method")

        self.sink.offer(with_method)
