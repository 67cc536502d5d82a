"""A learner's settings: checked once, described for results, and stored without code."""

import copy
import dataclasses
import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from ucl_fast.data.images.augment import CropFlip, for_batches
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
from ucl_fast.learner.state.classifier_classes import CatalogueAround
from ucl_fast.models import pretrained
from ucl_fast.models.prototypes import PrototypeHead
from ucl_fast.ops.inputs import check_count, check_real
from ucl_fast.store.files import digest, pack
from ucl_fast.training.method_state import attributes_of
from ucl_fast.training.methods import METHODS, Method
from ucl_fast.training.schedule import Training
from ucl_fast.training.trainer import Augment

PARTS = ("backbone", "method", "clusterer", "detector", "augment")  # may be the user's own objects
_RARE_PARTS = ("classifier", "classifier_transform")  # always theirs, and recorded only if given
# The default memory in all, and at least for each class: of features, and of images.
_MEMORY = {True: (10_000, 30), False: (2000, 20)}
_POOL = {True: 5000, False: 2000}


def optional(default: Any, check: Any) -> Any:
    """A setting that is recorded only where it is not `default`, so that older records still match.

    To add one, give it a line in `Settings` and a parameter in `Learner`.
    """
    return field(default=default, metadata={"check": check})


class _Recorded(NamedTuple):
    """A setting as `Settings.described` and `Settings.stored` give it."""

    name: str | None
    stored: Any


@dataclass(frozen=True)
class Settings:
    """`Learner` describes the fields."""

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
        self._method_as_given  # noqa: B018 - noted now, since training may change the method

    @functools.cached_property
    def _method_as_given(self) -> _Recorded:
        own = attributes_of(self.method)
        names = (
            name
            for name, usual in METHODS.items()
            if type(usual) is type(self.method)
            and (attributes_of(usual) == own or usual == self.method)
        )
        return _Recorded(next(names, describe(self.method)), _stored(self.method))

    @property
    def own_classifier(self) -> OwnClassifier | None:
        if self.class_names is None:
            return None
        return OwnClassifier(self.classifier, self.classifier_transform, len(self.class_names))

    def with_own_classes(self, catalogue: Catalogue) -> Catalogue:
        """Those of the user's classifier, if there is one."""
        return CatalogueAround.of(catalogue, self.class_names) if self.class_names else catalogue

    @property
    def _parts(self) -> tuple[str, ...]:
        return *PARTS, *(part for part in _RARE_PARTS if getattr(self, part) is not None)

    @property
    def pool_size(self) -> int:
        return _POOL[self.keeps_features] if self.pool is None else self.pool

    def has_prototypes(self, head: nn.Module) -> bool:
        """Whether this head is nothing but statistics of the rows' features."""
        return not self.method.trains and isinstance(head, PrototypeHead)

    @property
    def keeps_features(self) -> bool:
        """Whether the backbone never changes, so that features can stand in for the inputs."""
        return self.backbone is None or not self.method.trains

    def capacity(self, n_classes: int) -> int:
        return max(self.memory, self.memory_per_class * n_classes)

    @property
    def is_pretrained(self) -> bool:
        return _is_pretrained(self.backbone)

    def own_parts(self) -> dict[str, Any]:
        """The objects of the user's own."""
        return {
            part: getattr(self, part)
            for part in self._parts
            if isinstance(stored := _stored(getattr(self, part)), dict) and "own" in stored
        }

    def own_checksums(self) -> dict[str, str]:
        """Tells apart such objects that have one name, by their code or their weights."""
        return {f"{part}_checksum": _checksum(value) for part, value in self.own_parts().items()}

    def described(self) -> dict[str, Any]:
        plain = self._plain()
        if (self.memory, self.memory_per_class) == _MEMORY[self.keeps_features]:
            del plain["memory_per_class"]  # it comes with the default memory
        return {
            **{part: describe(getattr(self, part)) for part in self._parts},
            "method": self._method_as_given.name,
            **plain,
        }

    def stored(self) -> dict[str, Any]:
        """As JSON. A part of the user's own is only named, and `restored` asks for it."""
        parts = {part: _stored(getattr(self, part)) for part in self._parts if part != "method"}
        return parts | {"method": self._method_as_given.stored} | self._plain()

    def _plain(self) -> dict[str, Any]:
        values = {
            own.name: list(value) if isinstance(value, tuple) else value
            for own in dataclasses.fields(self)
            if own.name not in (*PARTS, *_RARE_PARTS, "training")
            and (value := getattr(self, own.name)) != own.default
        }
        return values | dataclasses.asdict(self.training)


def make_settings(given: dict[str, Any]) -> Settings:
    """Checks a learner's arguments, and fills in those that follow the backbone or the method."""
    backbone, augment, image_size = given["backbone"], given["augment"], given["image_size"]
    if not isinstance(backbone, str | nn.Module | None):
        raise TypeError(f"backbone is {backbone!r}; expected a name, an nn.Module or None")
    if _is_pretrained(backbone):
        pretrained.check_name(str(backbone))
    method = _method(_method_around_classifier(given), backbone)
    if not isinstance(augment, bool | None) and not callable(augment):
        raise TypeError(f"augment is {augment!r}; expected True, False or a function")
    if augment is True:
        augment = backbone is not None and CropFlip()
    if check_real(given["holdout"], "holdout", zero=True) > 0.5:
        raise ValueError(f"holdout is {given['holdout']}; expected a share from 0 to 0.5")
    clusterer = method.clusterer if given["clusterer"] is None else given["clusterer"]
    detector = method.detector if given["detector"] is None else given["detector"]
    check_clusterer(clusterer)
    resolve_detector(detector)
    if image_size is not None and check_count(image_size, "image_size") > MAX_SIDE:
        raise ValueError(f"image_size is {image_size}; expected at most {MAX_SIDE}")
    if backbone is None and given["value_range"] is not None:
        raise ValueError("value_range is for images, and a learner with no backbone takes none")
    memory, least = _MEMORY[backbone is None or not method.trains]
    if given["memory"] is not None:
        memory, least = check_count(given["memory"], "memory", least=0), 0
    filled = {"memory_per_class": least, "first_epochs": given["epochs"]}
    given = given | {key: value for key, value in filled.items() if given[key] is None}
    checks = {
        own.name: own.metadata["check"] for own in dataclasses.fields(Settings) if own.metadata
    }
    return Settings(
        backbone, method, clusterer, detector, for_batches(augment) if augment else None, memory,
        check_count(given["seed"], "seed", least=0), float(given["holdout"]),
        image_size and int(image_size),
        Training(**{own.name: given[own.name] for own in dataclasses.fields(Training)}),
        **{name: check(given[name]) for name, check in checks.items()},
    )  # fmt: skip


def _method_around_classifier(given: Mapping[str, Any]) -> Any:
    """The method that was asked for, once the settings for a user's classifier fit the others."""
    if given["classifier"] is None:
        if stray := [key for key in ("class_names", *_RARE_PARTS) if given[key] is not None]:
            raise ValueError(f"{stray[0]} is for a classifier of your own; give classifier too")
        return given["method"]
    if given["class_names"] is None:
        raise ValueError("classifier needs class_names: a name for each of its logits, in order")
    if given["backbone"] is None and given["classifier_transform"] is not None:
        raise ValueError(
            "classifier_transform is for images; with no backbone, the classifier gets embeddings"
        )
    method = "prototypes" if given["method"] is None else given["method"]
    if given["backbone"] == "resnet32" or _method(method, given["backbone"]).trains:
        raise ValueError(
            "a classifier needs a frozen backbone beside it: give backbone='dinov2-small', "
            "another pretrained one, a module, or None for embeddings, and no method that trains"
        )
    return method


def _method(given: Any, backbone: Any) -> Method:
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


def _storable() -> dict[str, Any]:
    """The classes whose fields are all that a file needs to hold of them."""
    kinds = [CropFlip, *map(type, METHODS.values())]
    return {kind.__name__: kind for kind in kinds if dataclasses.is_dataclass(kind)}


def describe(setting: Any) -> str | None:
    """A name for a setting that holds no address, so that it is the same in every process."""
    if setting is None or isinstance(setting, str):
        return setting
    if dataclasses.is_dataclass(setting):
        return repr(setting)
    return getattr(setting, "__name__", type(setting).__name__)


def _is_pretrained(backbone: object) -> bool:
    return isinstance(backbone, str) and backbone != "resnet32"


def _checksum(part: Any) -> str:
    """Of a module's layers and weights, a function's code, or another object's repr."""
    code = getattr(part, "__code__", None)
    seen = (code.co_code, code.co_names, code.co_consts) if code else part
    text = re.sub(r" at 0x[0-9a-f]+(, file .*?line \d+)?", "", repr(seen))
    weights = pack(part.state_dict()) if isinstance(part, nn.Module) else b""
    return digest(text.encode() + weights)[:16]


def _stored(part: Any) -> Any:
    if part is None or isinstance(part, str):
        return part
    if type(part) in _storable().values():
        given = {own.name for own in dataclasses.fields(part) if own.init}
        fields = {key: value for key, value in dataclasses.asdict(part).items() if key in given}
        return {"class": type(part).__name__, "fields": fields}
    return {"own": getattr(part, "__name__", type(part).__name__)}


def restored(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of the learner that `Settings.stored` came from."""
    arguments = dict(stored)
    for part in (*PARTS, *_RARE_PARTS):
        value: Any = stored[part] if part in PARTS else stored.get(part)
        is_own = isinstance(value, dict) and "own" in value
        if given.get(part) is not None:
            if not is_own and part in ("backbone", "method"):
                raise ValueError(f"{part} was given, but the learner was saved with one of ours")
            if not is_own and part == "classifier":
                raise ValueError("classifier was given, but the learner was saved without one")
            arguments[part] = given[part]
        elif is_own:
            raise ValueError(
                f"the learner was saved with a {part} of your own, {value['own']}, and a file "
                f"holds no code; pass it again, as in Learner.load(folder, {part}=...)"
            )
        elif isinstance(value, dict):
            if value["class"] not in _storable():
                raise ValueError(
                    f"the learner was saved with {value['class']}; import its module first"
                )
            arguments[part] = _storable()[value["class"]](**value["fields"])
    return arguments
