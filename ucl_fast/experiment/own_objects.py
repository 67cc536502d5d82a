"""The entries in a run's config that tell the user's own objects from other ones."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ucl_fast.experiment.results import Detectors
from ucl_fast.learner.settings import Settings
from ucl_fast.store.fingerprints import fingerprint

OWN_OBJECTS = "own_objects"
"""This key holds the fingerprint of all the user's own objects, in a run that has any."""


def component_key(name: str) -> str:
    """Returns the key that holds the fingerprint of one setting, such as the backbone."""
    return f"{name}_checksum"


@dataclass(frozen=True)
class OwnObjects:
    """The objects that a run was given, which its folder can identify but not hold."""

    components: dict[str, Any]
    """These are the learner's, by the name of their setting."""
    detectors: list[Any]
    """These are the detectors that were given to the run as objects."""

    @staticmethod
    def collect(settings: Settings, detectors: Detectors | None) -> "OwnObjects":
        listed = detectors.values() if isinstance(detectors, Mapping) else detectors or ()
        return OwnObjects(settings.own_components(), [d for d in listed if not isinstance(d, str)])

    @property
    def everything(self) -> list[Any]:
        return [*self.components.values(), *self.detectors]

    def config_entries(self) -> dict[str, str]:
        """Returns a fingerprint of each component, so that a refusal can name it, and of all."""
        entries = {component_key(name): fingerprint(c) for name, c in self.components.items()}
        if self.everything:
            entries[OWN_OBJECTS] = fingerprint(self.everything)
        return entries
