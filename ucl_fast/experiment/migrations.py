"""Upgrades the config of a run that an earlier release started, so that it can be compared.

Only the record of the user's own objects has changed. Release 0.1 identified each of a learner's
components by a weaker checksum, and at first it recorded no fingerprint of all the objects. Later
that fingerprint also covered code that the base class added to a user's detectors.
"""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ucl_fast.detectors import Detector
from ucl_fast.experiment.own_objects import OWN_OBJECTS, OwnObjects, component_key
from ucl_fast.store.checksums import hash_bytes
from ucl_fast.store.fingerprints import class_members, fingerprint
from ucl_fast.store.tensors import pack_tensors


def upgrade_config(
    stored: Mapping[str, Any], current: Mapping[str, Any], objects: OwnObjects
) -> dict[str, Any]:
    """Returns a folder's config with today's fingerprints wherever its old record fits `objects`.

    An entry that does not fit, or that cannot be checked, still differs from `current` afterwards.

    Args:
        stored: The config in the folder.
        current: The config of the run that is asked for.
        objects: That run's own objects, before it has trained them.
    """
    config = dict(stored)
    for name, component in objects.components.items():
        key = component_key(name)
        if config.get(key) != current[key] and config.get(key) == _old_checksum(component):
            config[key] = current[key]
    if OWN_OBJECTS in current and OWN_OBJECTS not in config:
        config[OWN_OBJECTS] = current[OWN_OBJECTS] if _can_check(objects) else "not recorded"
    elif config.get(OWN_OBJECTS) == fingerprint(objects.everything, _old_class_members):
        config[OWN_OBJECTS] = current.get(OWN_OBJECTS)
    return config


def _old_checksum(component: Any) -> str:
    """Returns the hash of a module's layers and weights, a function's code, or else a repr."""
    code = getattr(component, "__code__", None)
    identity = (code.co_code, code.co_names, code.co_consts) if code else component
    text = re.sub(r" at 0x[0-9a-f]+(, file .*?line \d+)?", "", repr(identity))
    weights = pack_tensors(component.state_dict()) if isinstance(component, nn.Module) else b""
    return hash_bytes(text.encode() + weights)[:16]


def _old_class_members(kind: type) -> dict[str, Any]:
    """Returns a class's members as release 0.1 left them. It added to each detector's class."""
    members = class_members(kind)
    if Detector not in kind.__mro__:
        return members
    for name in members.keys() & {"fit", "fit_logits", "fit_features"}:
        members[name] = _old_fit_wrapper(members[name])
    hooks = [name for name in ("score_rows", "fit_rows") if name in members]
    return members | {f"_{name}": members[name] for name in hooks}


def _old_fit_wrapper(fit: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that is never called. Its bytecode is a part of old fingerprints."""

    @functools.wraps(fit)
    def noted(self: Any, *arguments: Any, **options: Any) -> Any:
        before = dict(vars(self))
        result = fit(self, *arguments, **options)
        if self.requires_fit and not type(self)._fitted:
            made = (
                k for k, v in vars(self).items() if isinstance(v, Tensor) and v is not before.get(k)
            )
            self._fitted, self._was_fitted = tuple(dict.fromkeys([*self._fitted, *made])), True
        return result

    return noted


def _can_check(objects: OwnObjects) -> bool:
    """Returns whether a config with no `own_objects` has the parameters of all these objects."""
    # The learner's own detector counts for the results only where it is also among the run's.
    components = [c for name, c in objects.components.items() if name != "detector"]
    return all(map(_checksum_has_parameters, components)) and all(
        map(_description_has_parameters, objects.detectors)
    )


def _checksum_has_parameters(component: Any) -> bool:
    if inspect.ismethod(component):
        return False
    if inspect.isfunction(component):
        return not (component.__closure__ or component.__defaults__ or component.__kwdefaults__)
    has_repr = inspect.getattr_static(component, "__repr__") is not object.__repr__
    return has_repr or not getattr(component, "__dict__", None)


def _description_has_parameters(detector: Any) -> bool:
    """A config describes our detectors fully, and other ones by their public scalar attributes."""
    if type(detector).__module__.startswith("ucl_fast."):
        return True
    if type(detector).__module__ in ("builtins", "functools"):  # It is some kind of function.
        return False
    attributes = getattr(detector, "__dict__", {})
    public = [value for name, value in attributes.items() if not name.startswith("_")]
    return all(isinstance(value, int | float | str | torch.dtype | None) for value in public)
