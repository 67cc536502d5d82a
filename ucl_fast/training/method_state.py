"""What a method keeps from task to task, as tensors that can be saved and gone back to."""

import copy
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ucl_fast.store.files import section
from ucl_fast.store.identity import fingerprint
from ucl_fast.store.parts import as_bytes, from_bytes
from ucl_fast.training.methods import Method
from ucl_fast.training.trainer import CheckpointSink

_LAYOUT, _UNSAVED = "layout", "unsaved"
_BLANK = "blank"
_CONTAINERS = {"list": list, "tuple": tuple, "set": set}
_MAPPINGS = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}


def attributes_of(method: Method) -> str:
    """Returns a fingerprint of the method's attributes, and of the containers in its class."""
    shared = [
        value
        for kind in type(method).__mro__
        for name, value in vars(kind).items()
        if isinstance(value, list | dict | set | Tensor) and not name.startswith("__")
    ]
    slots = [getattr(method, name, None) for name in getattr(method, "__slots__", ())]
    return fingerprint([sorted(vars(method).items()), slots, shared], pickled=True)


class MethodState:
    """Captures and restores the state of one learner's method.

    A method with no `state_dict` of its own cannot be restored. If its attributes change, only
    their fingerprint is captured, and `check` then refuses to train on from other attributes.
    """

    def __init__(self, method: Method, device: torch.device) -> None:
        self._method, self._device = method, device
        self._is_saved = type(method).state_dict is not Method.state_dict
        self._first_attributes = attributes_of(method)
        self._first_names = {*vars(method)}
        self._lost: str | None = None
        self._first = self.capture()

    def capture(self) -> dict[str, Tensor]:
        """Returns a copy of the state on the CPU. It is empty if the method keeps nothing."""
        if not self._is_saved:
            now = self._lost or attributes_of(self._method)
            return {} if now == self._first_attributes else {_UNSAVED: as_bytes(now)}
        try:
            state = self._method.state_dict()
        except AttributeError:  # it may read an attribute that only training sets
            if attributes_of(self._method) != self._first_attributes:
                raise
            return {_BLANK: torch.empty(0)}
        tensors: dict[str, Tensor] = {}
        return {_LAYOUT: as_bytes(self._layout_of(state, tensors)), **tensors}

    @torch.inference_mode(False)
    def restore(self, captured: Mapping[str, Tensor]) -> None:
        """Gives the method the state that `capture` returned."""
        if _LAYOUT in captured:
            if not self._is_saved:
                raise ValueError(
                    f"the method had a state_dict when it was saved, and {self._name} has none"
                )
            self._method.load_state_dict(self._value_of(from_bytes(captured[_LAYOUT]), captured))
        elif _BLANK in captured:
            for name in vars(self._method).keys() - self._first_names:
                del vars(self._method)[name]
        elif not self._is_saved or _UNSAVED in captured:
            then = from_bytes(captured[_UNSAVED]) if captured else self._first_attributes
            self._lost = None if then == attributes_of(self._method) else then

    def check(self) -> None:
        """Raises a ValueError if the method lacks attributes that it had at this point."""
        if self._lost not in (None, attributes_of(self._method)):
            raise self._unsaved("so training on from here would give other results")
        self._lost = None

    def untrained(self) -> Method:
        """Returns the method as it was given, for a new learner to start with."""
        if not self._is_saved:
            if self.capture():
                raise self._unsaved("so it cannot start anew; give a new one as method")
            return self._method
        twin = MethodState(copy.deepcopy(self._method), self._device)
        twin.restore(self._first)
        return twin._method

    @property
    def _name(self) -> str:
        return type(self._method).__name__

    def _unsaved(self, consequence: str) -> ValueError:
        return ValueError(
            f"the method {self._name} changed its attributes and saves none, {consequence}. Give "
            "it state_dict and load_state_dict, which may leave out what training does not read"
        )

    def _layout_of(self, value: Any, tensors: dict[str, Tensor]) -> Any:
        """Returns the value as JSON, in which each tensor is its key in `tensors`."""
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, bool | int | float | str | None):
            return value
        if isinstance(value, Tensor | np.ndarray):
            is_array = isinstance(value, np.ndarray)
            tensor = value.detach() if isinstance(value, Tensor) else torch.from_numpy(value.copy())
            kind = "array" if is_array else "tensor" if tensor.device == self._device else "host"
            key = str(len(tensors))
            tensors[key] = tensor.cpu().clone(memory_format=torch.contiguous_format)
            is_channels_last = tensor.ndim == 4 and not tensor.is_contiguous()
            return [kind, key, is_channels_last]
        if (kind := type(value).__name__) in _MAPPINGS:
            return [kind, *(self._layout_of(pair, tensors) for pair in value.items())]
        if kind in _CONTAINERS:
            return [kind, *(self._layout_of(item, tensors) for item in value)]
        raise TypeError(
            f"the state_dict of {self._name} holds a {kind}; expected tensors, arrays, numbers "
            "and text, in plain lists and dicts. For a module, give its state_dict()"
        )

    def _value_of(self, layout: Any, tensors: Mapping[str, Tensor]) -> Any:
        if not isinstance(layout, list):
            return layout
        kind, *items = layout
        if kind in (*_MAPPINGS, *_CONTAINERS):
            values = (self._value_of(item, tensors) for item in items)
            return _MAPPINGS[kind](dict(values)) if kind in _MAPPINGS else _CONTAINERS[kind](values)
        key, is_channels_last = items
        order = torch.channels_last if is_channels_last else torch.contiguous_format
        tensor = tensors[key].clone(memory_format=order)
        if kind == "array":
            return tensor.numpy()
        return tensor.to(self._device) if kind == "tensor" else tensor


@dataclass(frozen=True)
class WithMethodState:
    """Adds the method's state to what a keeper holds of a task between its epochs."""

    keeper: CheckpointSink
    method_state: MethodState

    def recall(self) -> dict[str, Tensor]:
        kept = self.keeper.recall()
        if captured := section(kept, "method"):
            self.method_state.restore(captured)
            self.method_state.check()
        return kept

    def offer(self, state: Callable[[], dict[str, Tensor]]) -> None:
        def with_method() -> dict[str, Tensor]:
            return state() | {f"method.{k}": t for k, t in self.method_state.capture().items()}

        self.keeper.offer(with_method)
