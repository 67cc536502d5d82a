"""Checks a learner's settings, describes them for results, and stores them without any code."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from ucl_fast.data.images.augment import CropFlip, as_batch_augmentation
from ucl_fast.data.images.resize import MAX_SIDE, check_value_range
from ucl_fast.learner.labels.pseudo_labels import check_clusterer
from ucl_fast.learner.novelty.detectors import resolve_detector
from ucl_fast.learner.own_classifier import (
    OwnClassifier,
    check_class_names,
    check_classifier,
    check_transform,
)
from ucl_fast.learner.state.catalogue import Catalogue
from ucl_fast.learner.state.classifier_classes import ClassifierCatalogue
from ucl_fast.models import pretrained
from ucl_fast.models.prototypes import PrototypeHead
from ucl_fast.ops.inputs import check_count, check_real
from ucl_fast.store.fingerprints import describe, fingerprint_attributes, name_of
from ucl_fast.training.methods import METHODS, Method
from ucl_fast.training.schedule import Schedule, Training
from ucl_fast.training.trainer import Augment

# A component is a setting that may be an object of the user's own.
_COMPONENTS = ("backbone", "method", "clusterer", "detector", "augment", "schedule")
# These are always the user's own, and are recorded only if they were given.
_CLASSIFIER_COMPONENTS = ("classifier", "classifier_transform")


class _Capacities(NamedTuple):
    """The default numbers of rows that a learner keeps."""

    memory: int
    memory_per_class: int
    pool: int


# Features take less room than images, so a learner that keeps features keeps more.
_FEATURE_CAPACITIES = _Capacities(memory=10_000, memory_per_class=30, pool=5000)
_IMAGE_CAPACITIES = _Capacities(memory=2000, memory_per_class=20, pool=2000)


def _default_capacities(keeps_features: bool) -> _Capacities:
    return _FEATURE_CAPACITIES if keeps_features else _IMAGE_CAPACITIES


def optional(default: Any, check: Callable[[Any], Any]) -> Any:
    """Declares a setting that is recorded only where it differs from `default`.

    Folders from before the setting existed therefore still match. To add a setting, give it such a
    line in `Settings` and a parameter in `Learner`. `check` returns the checked value, or raises.
    """
    return field(default=default, metadata={"check": check})


class _RecordedMethod(NamedTuple):
    """The method as `Settings.describe` and `Settings.to_json` give it."""

    name: str | None
    json: Any


@dataclass(frozen=True)
class Settings:
    """The checked arguments of a learner, with defaults filled in. `Learner` documents them."""

    backbone: str | nn.Module | None
    method: Method
    clusterer: Any
    detector: Any
    augment: Augment | None
    memory: int
    seed: int
    holdout: float
    image_size: int | None
    training: Training
    value_range: tuple[float, float] | None = optional(None, check_value_range)
    memory_per_class: int = optional(0, lambda n: check_count(n, "memory_per_class", least=0))
    pool: int | None = optional(None, lambda n: n if n is None else check_count(n, "pool", least=0))
    undo_depth: int = optional(20, lambda n: check_count(n, "undo_depth", least=0))
    classifier: Any = optional(None, check_classifier)  # noqa: RUF009
    class_names: tuple[str, ...] | None = optional(None, check_class_names)
    classifier_transform: Any = optional(None, check_transform)  # noqa: RUF009

    def __post_init__(self) -> None:
        # The method is recorded now, because training may change its attributes.
        self._method_as_given  # noqa: B018

    @functools.cached_property
    def _method_as_given(self) -> _RecordedMethod:
        """A method that equals a registered one is recorded under that one's name."""
        attributes = fingerprint_attributes(self.method)
        names = (
            name
            for name, registered in METHODS.items()
            if type(registered) is type(self.method)
            and (fingerprint_attributes(registered) == attributes or registered == self.method)
        )
        return _RecordedMethod(next(names, describe(self.method)), _component_to_json(self.method))

    @property
    def schedule(self) -> Schedule:
        return self.training.schedule

    @property
    def own_classifier(self) -> OwnClassifier | None:
        """This is the user's classifier with its transform, or None if there is none."""
        if self.class_names is None:
            return None
        return OwnClassifier(self.classifier, self.classifier_transform, len(self.class_names))

    def add_classifier_classes(self, catalogue: Catalogue) -> Catalogue:
        """Returns the catalogue with the classes of the user's classifier, if there is one."""
        return (
            ClassifierCatalogue.of(catalogue, self.class_names) if self.class_names else catalogue
        )

    @property
    def pool_size(self) -> int:
        """This is the most unlabelled rows that the pool keeps for later discoveries."""
        return _default_capacities(self.keeps_features).pool if self.pool is None else self.pool

    def has_prototypes(self, head: nn.Module) -> bool:
        """Returns whether this head is nothing but statistics of the rows' features."""
        return not self.method.trains and isinstance(head, PrototypeHead)

    @property
    def keeps_features(self) -> bool:
        """This is true if the backbone never changes, so that features can replace the inputs."""
        return self.backbone is None or not self.method.trains

    def capacity(self, n_classes: int) -> int:
        """Returns how many exemplars the memory holds in all, given the number of classes."""
        return max(self.memory, self.memory_per_class * n_classes)

    @property
    def is_pretrained(self) -> bool:
        """This is true if the backbone is given by the name of a pretrained model."""
        return _is_pretrained(self.backbone)

    def own_components(self) -> dict[str, Any]:
        """Returns the settings that are objects of the user's own, which a file cannot hold."""
        components = self._components()
        return {name: c for name, c in components.items() if _is_own(_component_to_json(c))}

    def describe(self) -> dict[str, Any]:
        """Returns the settings as plain values for people to read, with objects by their names."""
        plain = self._plain_values()
        default = _default_capacities(self.keeps_features)
        if (self.memory, self.memory_per_class) == (default.memory, default.memory_per_class):
            del plain["memory_per_class"]  # The default memory implies it.
        names = {name: describe(component) for name, component in self._components().items()}
        return names | {"method": self._method_as_given.name} | plain

    def to_json(self) -> dict[str, Any]:
        """Returns the settings as they are saved. An object of the user's own is only named."""
        components = {
            name: _component_to_json(component)
            for name, component in self._components().items()
            if name != "method"
        }
        return components | {"method": self._method_as_given.json} | self._plain_values()

    def _components(self) -> dict[str, Any]:
        given = [name for name in _CLASSIFIER_COMPONENTS if getattr(self, name) is not None]
        return {name: getattr(self, name) for name in (*_COMPONENTS, *given)}

    def _plain_values(self) -> dict[str, Any]:
        """Returns the settings that are no components, without optional ones at their default."""
        skipped = (*_COMPONENTS, *_CLASSIFIER_COMPONENTS, "training")
        values = {}
        for setting in dataclasses.fields(self):
            value = getattr(self, setting.name)
            if setting.name not in skipped and value != setting.default:
                values[setting.name] = list(value) if isinstance(value, tuple) else value
        return values | {k: v for k, v in vars(self.training).items() if k not in skipped}


def make_settings(arguments: dict[str, Any]) -> Settings:
    """Checks a learner's arguments, and fills in the defaults that its backbone or method sets."""
    backbone, augment = arguments["backbone"], arguments["augment"]
    holdout, image_size = arguments["holdout"], arguments["image_size"]
    if not isinstance(backbone, str | nn.Module | None):
        raise TypeError(f"backbone is {backbone!r}; expected a name, an nn.Module or None")
    if _is_pretrained(backbone):
        pretrained.check_name(str(backbone))
    method = _resolve_method(_check_classifier_arguments(arguments), backbone)
    if not isinstance(augment, bool | None) and not callable(augment):
        raise TypeError(f"augment is {augment!r}; expected True, False or a function")
    if augment is True:
        augment = None if backbone is None else CropFlip()
    if check_real(holdout, "holdout", zero=True) > 0.5:
        raise ValueError(f"holdout is {holdout}; expected a share from 0 to 0.5")
    clusterer = method.clusterer if arguments["clusterer"] is None else arguments["clusterer"]
    detector = method.detector if arguments["detector"] is None else arguments["detector"]
    check_clusterer(clusterer)
    resolve_detector(detector)
    if image_size is not None and check_count(image_size, "image_size") > MAX_SIDE:
        raise ValueError(f"image_size is {image_size}; expected at most {MAX_SIDE}")
    if backbone is None and arguments["value_range"] is not None:
        raise ValueError("value_range is for images, and a learner with no backbone takes none")
    memory, memory_per_class, _ = _default_capacities(backbone is None or not method.trains)
    if arguments["memory"] is not None:
        memory, memory_per_class = check_count(arguments["memory"], "memory", least=0), 0
    defaults = {"memory_per_class": memory_per_class, "first_epochs": arguments["epochs"]}
    arguments = arguments | {k: default for k, default in defaults.items() if arguments[k] is None}
    return Settings(
        backbone=backbone,
        method=method,
        clusterer=clusterer,
        detector=detector,
        augment=as_batch_augmentation(augment) if augment else None,
        memory=memory,
        seed=check_count(arguments["seed"], "seed", least=0),
        holdout=float(holdout),
        image_size=None if image_size is None else int(image_size),
        training=Training(**{f.name: arguments[f.name] for f in dataclasses.fields(Training)}),
        **{
            setting.name: setting.metadata["check"](arguments[setting.name])
            for setting in dataclasses.fields(Settings)
            if "check" in setting.metadata
        },
    )


def _check_classifier_arguments(arguments: Mapping[str, Any]) -> Any:
    """Checks that the arguments for a user's classifier fit the others, and returns the method."""
    if arguments["classifier"] is None:
        for name in ("class_names", "classifier_transform"):
            if arguments[name] is not None:
                raise ValueError(f"{name} is for a classifier of your own; give classifier too")
        return arguments["method"]
    backbone = arguments["backbone"]
    if arguments["class_names"] is None:
        raise ValueError("classifier needs class_names: a name for each of its logits, in order")
    if backbone is None and arguments["classifier_transform"] is not None:
        raise ValueError(
            "classifier_transform is for images; with no backbone, the classifier gets embeddings"
        )
    method = "prototypes" if arguments["method"] is None else arguments["method"]
    if backbone == "resnet32" or _resolve_method(method, backbone).trains:
        raise ValueError(
            "a classifier needs a frozen backbone beside it: give backbone='dinov2-small', "
            "another pretrained one, a module, or None for embeddings, and no method that trains"
        )
    return method


def _resolve_method(given: Any, backbone: Any) -> Method:
    """Returns the method for a name, an object or None, if it suits the backbone."""
    if given is None:
        given = "prototypes" if _is_pretrained(backbone) or backbone is None else "distill"
    if not isinstance(given, Method) and given not in list(METHODS):
        error = ValueError if isinstance(given, str) else TypeError
        raise error(f"method is {given!r}; expected {', '.join(sorted(METHODS))} or a Method")
    method: Method = copy.deepcopy(METHODS[given]) if isinstance(given, str) else given
    if backbone == "resnet32" and not method.trains:
        raise ValueError(f"method is {given!r}, which trains nothing; give a pretrained backbone")
    if backbone is None and method.needs_images:
        raise ValueError(f"method is {given!r}, which needs images; embeddings need another")
    return method


def _is_pretrained(backbone: object) -> bool:
    return isinstance(backbone, str) and backbone != "resnet32"


def _storable_classes() -> dict[str, Any]:
    """Returns, by name, the dataclasses whose objects can be rebuilt from their fields."""
    classes = [CropFlip, *map(type, METHODS.values())]
    return {cls.__name__: cls for cls in classes if dataclasses.is_dataclass(cls)}


def _component_to_json(component: Any) -> Any:
    """Returns a name as it is, a storable object with its fields, and any other by name alone."""
    if component is None or isinstance(component, str):
        return component
    if type(component) in _storable_classes().values():
        values = dataclasses.asdict(component)
        fields = {f.name: values[f.name] for f in dataclasses.fields(component) if f.init}
        return {"class": type(component).__name__, "fields": fields}
    return {"own": name_of(component)}


def _is_own(stored: Any) -> bool:
    """Returns whether a stored component only names an object of the user's own."""
    return isinstance(stored, dict) and "own" in stored


def restore_arguments(stored: Mapping[str, Any], own_objects: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments of the learner whose settings were stored.

    Args:
        stored: What `Settings.to_json` returned.
        own_objects: The objects that the user gives again, by setting. None means not given.

    Raises:
        ValueError: If an object of the user's own is missing, if one is given that cannot replace
            the stored setting, or if a stored method has not been registered.
    """
    arguments = dict(stored)
    for name in (*_COMPONENTS, *_CLASSIFIER_COMPONENTS):
        value: Any = stored[name] if name in _COMPONENTS else stored.get(name)
        if own_objects.get(name) is not None:
            if not _is_own(value) and name in ("backbone", "method"):
                raise ValueError(f"{name} was given, but the learner was saved with one of ours")
            if not _is_own(value) and name == "classifier":
                raise ValueError("classifier was given, but the learner was saved without one")
            arguments[name] = own_objects[name]
        elif _is_own(value):
            raise ValueError(
                f"the learner was saved with a {name} of your own, {value['own']}, and a file "
                f"holds no code; pass it again, as in Learner.load(folder, {name}=...)"
            )
        elif isinstance(value, dict):
            if value["class"] not in _storable_classes():
                raise ValueError(
                    f"the learner was saved with {value['class']}; import its module first"
                )
            arguments[name] = _storable_classes()[value["class"]](**value["fields"])
    return arguments
